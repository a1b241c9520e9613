//! Settings from `GATEWAY_*` variables, where `__` nests.

use figment::error::Kind;
use serde_json::{Value, json};

use super::{
    diagnostics::{ConfigDiagnostic, ConfigError, find_closest_match, normalize_key},
    load::EnvironmentVariables,
    repair::extract_config,
};

/// Variables that other programs define, each with its equivalent setting under `[advisor]`.
const ADVISOR_VARIABLES: [(&str, &str); 18] = [
    ("SEARCH_PROVIDER", "provider"),
    ("VECTOR_SEARCH_WEIGHT", "vector_weight"),
    ("TEXT_SEARCH_WEIGHT", "text_weight"),
    ("MEILISEARCH_URL", "providers.meilisearch.url"),
    ("MEILISEARCH_API_KEY", "providers.meilisearch.api_key"),
    ("GETMCP_API_URL", "providers.getmcp.url"),
    ("COMPASS_API_URL", "providers.compass.url"),
    ("NACOS_SERVER_ADDR", "providers.nacos.server_addr"),
    ("NACOS_NAMESPACE", "providers.nacos.namespace"),
    ("NACOS_GROUP", "providers.nacos.group"),
    ("NACOS_USERNAME", "providers.nacos.username"),
    ("NACOS_PASSWORD", "providers.nacos.password"),
    ("MCP_SERVICE_NAME", "providers.nacos.service_name"),
    ("OCEANBASE_HOST", "providers.oceanbase.host"),
    ("OCEANBASE_PORT", "providers.oceanbase.port"),
    ("OCEANBASE_USER", "providers.oceanbase.user"),
    ("OCEANBASE_PASSWORD", "providers.oceanbase.password"),
    ("OCEANBASE_DATABASE", "providers.oceanbase.database"),
];

/// One tree for each variable that names a setting.
///
/// Other variables are ignored: Kubernetes sets `GATEWAY_PORT` for a service named "gateway", and
/// clients keep a key in `GATEWAY_KEY`. Only a likely typo is reported.
pub fn build_layers(
    variables: &EnvironmentVariables,
    file: &Value,
    diagnostics: &mut Vec<ConfigDiagnostic>,
) -> Vec<(String, Value)> {
    let settings = list_top_level_keys();
    let mut layers = Vec::new();
    for (name, setting) in ADVISOR_VARIABLES {
        if let Some(text) = variables.get(name).filter(|text| !text.is_empty()) {
            let tree = setting.rsplit('.').fold(json!(text), |value, key| json!({ key: value }));
            layers.push((name.into(), json!({ "advisor": tree })));
        }
    }
    for (name, text) in variables.iter().filter(|(_, text)| !text.is_empty()) {
        let Some(keys) = name.strip_prefix("GATEWAY_") else { continue };
        let keys = resolve_key_spelling(keys.split("__"), file);
        if settings.contains(&keys[0].as_str()) {
            let tree = keys
                .into_iter()
                .rev()
                .fold(parse_variable_value(text), |value, key| json!({ key: value }));
            layers.push((name.clone(), tree));
        } else if let Some(setting) = find_closest_match(&keys[0], settings.iter().copied()) {
            let message =
                format!("is not a setting; did you mean GATEWAY_{}?", setting.to_uppercase());
            let is_typo = strsim::damerau_levenshtein(&keys[0], setting) <= 2;
            if is_typo {
                let warning =
                    ConfigError { is_warning: true, ..ConfigError::new(Vec::new(), message) };
                diagnostics.push(ConfigDiagnostic::from_error(name, None, warning));
            }
        }
    }
    layers
}

/// serde's error for an unknown field lists all known ones.
fn list_top_level_keys() -> &'static [&'static str] {
    match extract_config(&json!({ "?": 0 })).map_err(|error| error.kind.clone()) {
        Err(Kind::UnknownField(_, known_keys)) => known_keys,
        _ => unreachable!("unknown keys are denied"),
    }
}

/// A variable's name has no lower case or hyphen, so each key takes the file's spelling if it has one.
fn resolve_key_spelling<'a>(
    parts: impl Iterator<Item = &'a str>,
    mut table: &Value,
) -> Vec<String> {
    let mut keys: Vec<String> = Vec::new();
    for part in parts {
        let key_in_file = table
            .as_object()
            .and_then(|table| table.keys().find(|key| normalize_key(key) == normalize_key(part)));
        let keeps_case = keys.len() == 3 && matches!(keys[2].as_str(), "env" | "headers");
        let key = key_in_file
            .cloned()
            .unwrap_or_else(|| if keeps_case { part.into() } else { part.to_lowercase() });
        table = &table[&key];
        keys.push(key);
    }
    keys
}

/// Lists and tables are written as in TOML. Anything else stays text, so that `007` keeps its zeros.
fn parse_variable_value(text: &str) -> Value {
    let structured =
        text.starts_with(['[', '{']).then(|| text.parse::<toml::Value>().ok()).flatten();
    structured.and_then(|value| serde_json::to_value(value).ok()).unwrap_or_else(|| text.into())
}
