//! Names and URIs: header encoding and qualification round-trip, and no URI bypasses access rules.

#![no_main]

#[allow(dead_code, reason = "only `qualify_uri` and `split_qualified_uri` are fuzzed")]
#[path = "../../crates/lazy/src/uris.rs"]
mod uris;

use std::{
    path::{Component, PathBuf},
    sync::LazyLock,
};

use gateway_core::permissions::{AccessPattern, Permissions};
use gateway_protocol::headers;
use serde_json::json;
use uris::{qualify_uri, split_qualified_uri};

static ALLOW_DOCS: LazyLock<Permissions> =
    LazyLock::new(|| build_permissions(&["s/file:///docs/*.md"], &[]));
static DENY_KEYS: LazyLock<Permissions> =
    LazyLock::new(|| build_permissions(&["*"], &["s/file:///keys/*", "s/*.pem"]));

libfuzzer_sys::fuzz_target!(|text: &str| {
    assert_eq!(headers::decode_value(&headers::encode_value(text)).unwrap(), text);
    if let Some(decoded) = text.parse().ok().as_ref().and_then(headers::decode_value) {
        assert!(decoded == text || text.starts_with("=?base64?"));
    }

    assert_eq!(split_qualified_uri(&qualify_uri("s", text)), Some(("s", text.into())));
    if let Some((server, uri)) = split_qualified_uri(text) {
        assert_eq!(split_qualified_uri(&qualify_uri(server, &uri)), Some((server, uri)));
    }

    if let Some(path) = resolve_file_path(text) {
        let is_doc = path.starts_with("/docs/") && path.ends_with(".md");
        assert!(is_doc || !ALLOW_DOCS.permits_uri("s", text), "{path}");
        let is_key = path.starts_with("/keys/") || path.ends_with(".pem");
        assert!(!is_key || !DENY_KEYS.permits_uri("s", text), "{path}");
    }
    if let Some((pattern, uri)) = text.split_once(' ') {
        check_pattern(pattern, uri);
    }
});

fn check_pattern(text: &str, uri: &str) {
    let Ok(pattern) = AccessPattern::try_from(text.to_owned()) else { return };
    assert!(!build_permissions(&[text], &[]).permits_uri("s", uri) || pattern.matches("s", uri));
    // `deny` takes precedence over `allow`.
    assert!(!build_permissions(&[text], &[text]).permits_uri("s", uri));
}

fn build_permissions(allow: &[&str], deny: &[&str]) -> Permissions {
    let groups = json!({ "g": { "allow": allow, "deny": deny } });
    Permissions::from_groups(&["g".into()], &serde_json::from_value(groups).unwrap())
}

/// Returns the path that a server opens if it parses `uri` as browsers and Node.js do.
fn resolve_file_path(uri: &str) -> Option<String> {
    let url = url::Url::parse(uri).ok().filter(|url| url.scheme() == "file")?;
    let mut path = PathBuf::new();
    for component in url.to_file_path().ok()?.components() {
        match component {
            Component::ParentDir => drop(path.pop()),
            _ => path.push(component),
        }
    }
    Some(path.to_string_lossy().into())
}
