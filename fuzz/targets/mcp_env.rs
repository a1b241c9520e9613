//! `MCP_ENV`: splitting matches a shell, the size limits hold, and quoted values round-trip.

#![no_main]

#[path = "../../crates/gateway-bin/src/commands/bridge/declarations.rs"]
mod declarations;

mod config {
    pub type EnvironmentVariables = std::collections::BTreeMap<String, String>;
}

use config::EnvironmentVariables;

libfuzzer_sys::fuzz_target!(|text: &str| {
    // `BIG` lets a short input exceed the size limits.
    let environment = EnvironmentVariables::from([
        ("OUT".into(), "'o' $OUT".into()),
        ("BIG".into(), "x".repeat(60 << 10)),
    ]);
    match declarations::parse_declarations(text, &environment) {
        Ok(declared) => {
            assert!(declared.values().all(|value| value.len() <= 128 << 10));
            assert!(declared.values().map(String::len).sum::<usize>() <= 2 << 20);
            assert!(split_with_shlex(text).is_none_or(|expected| declared == expected));
        }
        Err(error) => {
            let error = error.to_string();
            let (position, _) = error["at character ".len()..].split_once(':').unwrap();
            assert!((1..=text.chars().count()).contains(&position.parse().unwrap()), "{error}");
        }
    }

    let single_quoted = text.replace('\'', r"'\''");
    let double_quoted = text.replace('\\', r"\\").replace('$', r"\$").replace('"', "\\\"");
    let quoted = format!("A='{single_quoted}' B=\"{double_quoted}\" C=$A D=\"${{B}}\"");
    let declared = declarations::parse_declarations(&quoted, &environment).unwrap();
    assert_eq!(Vec::from_iter(declared.values()), [text; 4]);
});

/// Returns `None` if `text` has syntax that shlex does not support or parses differently.
fn split_with_shlex(text: &str) -> Option<EnvironmentVariables> {
    let is_unsupported = |c: char| "$\\".contains(c) || (c.is_whitespace() && !" \t\n".contains(c));
    if text.contains(is_unsupported) {
        return None;
    }
    let parse_assignment = |word: &String| {
        word.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()))
    };
    shlex::split(text)
        .expect("`parse_declarations` rejects unclosed quotes")
        .iter()
        .map(parse_assignment)
        .collect()
}
