//! Client config import: the result round-trips through TOML and `${…}` expansion.
//! The first byte of the input selects the client. Any other value enables client detection.

#![no_main]

#[allow(dead_code, unused_imports, reason = "only the import is fuzzed")]
#[path = "../../../crates/admin/src/clients/mod.rs"]
mod clients;
#[allow(dead_code, reason = "only the expansion is fuzzed")]
mod config;

use std::path::Path;

use clap::ValueEnum;
use clients::{ClientKind, ImportedServer};
use config::{
    expand::{ExpandedValues, VariableExpander},
    load::EnvironmentVariables,
};
use serde_json::{Value, json};

libfuzzer_sys::fuzz_target!(|input: &str| {
    let Some((selector, text)) = input.split_at_checked(1) else { return };
    let (client, path) = match selector {
        "t" => (None, "/a.toml"),
        "y" => (None, "/a.yml"),
        _ => (select_client(selector), "/a.json"),
    };
    if let Ok((_, servers)) = clients::import_servers(Path::new(path), text, client) {
        for server in &servers {
            check_server(server);
        }
    }
    check_text(text);
});

/// Maps `A` to the first client, `B` to the second, and so on.
fn select_client(letter: &str) -> Option<ClientKind> {
    let index = letter.as_bytes()[0].checked_sub(b'A')?;
    ClientKind::value_variants().get(usize::from(index)).copied()
}

fn check_server(server: &ImportedServer) {
    let ImportedServer { name, table, warnings, required_variables, .. } = server;
    assert!((1..=32).contains(&name.len()));
    assert!(name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)));
    // Each warning is written as a TOML comment, which a line break would end.
    assert!(warnings.iter().all(|warning| !warning.contains(char::is_control)));
    let Some(table) = table else { return };
    assert_ne!(table["command"].is_string(), table["url"].is_string());
    assert_eq!(toml::from_str::<Value>(&toml::to_string(table).unwrap()).unwrap(), *table);

    // Setting `required_variables` must be sufficient for the expansion to succeed.
    assert!(!required_variables.contains(""));
    let variables = required_variables.iter().map(|name| (name.clone(), "set".into())).collect();
    // `${instance_dir}` is not escaped on import, and is an error in most settings.
    if table["enabled"] != false && !table.to_string().contains("${instance_dir") {
        expand_value(table.clone(), &variables).unwrap();
    }
}

fn check_text(text: &str) {
    let variables = EnvironmentVariables::from([("A".into(), "${A}$".into())]);
    let expanded = expand_value(text.into(), &variables);
    assert!(text.contains("${") || expanded == Ok(text.into()));
    assert_eq!(expand_value(text.replace("${", "$${").into(), &variables), Ok(text.into()));

    // A leading NUL marks JavaScript.
    if text.starts_with('\0') {
        return;
    }
    assert_eq!(
        expand_value(import_description(ClientKind::ClaudeDesktop, text), &variables),
        Ok(text.into())
    );
    if !text.contains("${") {
        let description =
            import_description(ClientKind::Cursor, &format!("{text}${{env:A}}{text}"));
        assert_eq!(
            expand_value(description, &variables),
            Ok(format!("{text}${{A}}${text}").into())
        );
    }
}

/// Imports `text` as a `description`, because secrets are removed from the other settings.
fn import_description(client: ClientKind, text: &str) -> Value {
    let document = json!({ "mcpServers": { "a": { "command": "a", "description": text } } });
    let (_, servers) =
        clients::import_servers(Path::new(""), &document.to_string(), Some(client)).unwrap();
    servers[0].table.as_ref().unwrap()["description"].clone()
}

fn expand_value(mut value: Value, variables: &EnvironmentVariables) -> Result<Value, String> {
    let mut expander = VariableExpander {
        variables,
        config_dir: Path::new("/"),
        errors: Vec::new(),
        expanded_values: ExpandedValues::default(),
    };
    expander.expand_value(&mut vec!["servers".into(), "a".into()], &mut value);
    expander.errors.pop().map_or(Ok(value), |error| Err(error.message))
}
