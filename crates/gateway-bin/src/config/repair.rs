//! Finds all type errors and unknown keys in one run.
//!
//! serde stops at the first error. So each one is recorded, then corrected or removed, and
//! deserialization is retried. The types remain the only description of the settings.

use figment::{Figment, error::Kind, providers::Serialized};
use serde_json::Value;

use super::{
    Config,
    diagnostics::{ConfigError, KeyPath, find_closest_match, normalize_key},
};

const MAX_CONFIG_ERRORS: usize = 200;

/// Text is converted where a number or a boolean is expected, since variables hold only text.
pub fn extract_config(tree: &Value) -> Result<Config, figment::Error> {
    Figment::from(Serialized::defaults(tree)).extract_lossy()
}

/// Leaves `tree` with nothing that fails to deserialise, apart from text that awaits `${…}` expansion.
pub fn repair_tree(tree: &mut Value, is_expanded: bool) -> Vec<ConfigError> {
    let mut errors = Vec::new();
    // One server at a time, so that the work grows with the file and not with its square.
    let servers = tree.get_mut("servers").and_then(Value::as_object_mut).map(std::mem::take);
    let mut repaired = serde_json::Map::new();
    for (name, server) in servers.into_iter().flatten() {
        let mut subtree = serde_json::json!({ "servers": { name: server } });
        repair_subtree(&mut subtree, is_expanded, &mut errors);
        repaired
            .extend(subtree["servers"].as_object_mut().map(std::mem::take).into_iter().flatten());
    }
    repair_subtree(tree, is_expanded, &mut errors);
    if !repaired.is_empty() {
        tree["servers"] = repaired.into();
    }
    errors
}

enum ConfigCorrection {
    Rename(&'static str),
    Replace(&'static str),
    Remove,
}

fn repair_subtree(tree: &mut Value, is_expanded: bool, errors: &mut Vec<ConfigError>) {
    // Values that await expansion are removed from the trial copy only, so list indexes can differ.
    let mut trial = tree.clone();
    let mut removed_from_trial = Vec::new();
    let mut removed_from_tree = Vec::new();
    while let Err(error) = extract_config(&trial) {
        let trial_path = find_existing_prefix(&trial, &error.path);
        if trial_path.is_empty() || errors.len() >= MAX_CONFIG_ERRORS {
            *tree = Value::Object(Default::default());
            errors.push(ConfigError::new(trial_path, "there may be more errors than these"));
            return;
        }
        let is_list_item = get_value_at_path(&trial, &trial_path[..trial_path.len() - 1])
            .is_some_and(Value::is_array);
        let shift_path = |removed: &[KeyPath], path: &KeyPath, sign: isize| {
            let (last, list) = path.split_last().expect("it is not empty");
            let removed_count =
                removed.iter().filter(|other| other.starts_with(list)).count() as isize;
            let shifted_key = last
                .parse::<isize>()
                .ok()
                .filter(|_| is_list_item)
                .map_or(last.clone(), |index| (index + sign * removed_count).to_string());
            [list, &[shifted_key]].concat()
        };
        let path = shift_path(&removed_from_trial, &trial_path, 1);
        if is_list_item {
            removed_from_trial.push(path.clone());
        }
        let awaits_expansion =
            !is_expanded && get_value_at_path(&trial, &trial_path).is_some_and(has_variable);
        if awaits_expansion && !matches!(error.kind, Kind::UnknownField(..)) {
            apply_correction(&mut trial, &trial_path, &ConfigCorrection::Remove);
            continue;
        }
        let (correction, message) = diagnose_error(
            &error.kind,
            get_value_at_path(&trial, &trial_path[..trial_path.len() - 1]),
        );
        apply_correction(&mut trial, &trial_path, &correction);
        apply_correction(tree, &shift_path(&removed_from_tree, &path, -1), &correction);
        if is_list_item {
            removed_from_tree.push(path.clone());
        }
        if let Some(message) = message {
            errors.push(ConfigError::new(path, message));
        }
    }
}

fn has_variable(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.contains("${"))
}

/// A different letter case or separator is not an error, so it gets no message.
fn diagnose_error(kind: &Kind, table: Option<&Value>) -> (ConfigCorrection, Option<String>) {
    let find_spelling = |word: &str, known: &'static [&'static str]| {
        known.iter().copied().find(|name| normalize_key(name) == normalize_key(word))
    };
    let is_taken = |key: &str| table.is_some_and(|table| table.get(key).is_some());
    let message = match kind {
        Kind::UnknownField(key, known) => {
            match (find_spelling(key, known), find_closest_match(key, known.iter().copied())) {
                (Some(name), _) if is_taken(name) => {
                    format!("`{name}` is set twice, in two spellings; keep one")
                }
                (Some(name), _) => return (ConfigCorrection::Rename(name), None),
                (None, Some(name)) => {
                    let correction = if is_taken(name) {
                        ConfigCorrection::Remove
                    } else {
                        ConfigCorrection::Rename(name)
                    };
                    return (correction, Some(format!("unknown key; did you mean `{name}`?")));
                }
                (None, None) => format!("unknown key; the keys here are {}", known.join(", ")),
            }
        }
        Kind::UnknownVariant(value, known) => match find_spelling(value, known) {
            Some(name) => return (ConfigCorrection::Replace(name), None),
            None => format!("must be one of \"{}\"", known.join("\", \"")),
        },
        Kind::InvalidType(_, expected) | Kind::InvalidValue(_, expected) => {
            format!("must be {}", describe_expected_type(expected))
        }
        // The URL parser's message ends with the rejected text, which may be secret.
        Kind::Message(message) if message.contains(": \"") => {
            format!("must be {}", describe_expected_type("URL"))
        }
        Kind::Message(message) if message.contains("socket address") => {
            format!("must be {}", describe_expected_type("socket address"))
        }
        Kind::Message(message) => message.clone(),
        _ => "is not valid here".into(),
    };
    (ConfigCorrection::Remove, Some(message))
}

/// Translates serde's description of the expected type for the operator.
fn describe_expected_type(expected: &str) -> &str {
    match expected {
        "a boolean" => "true or false",
        "a string" | "path string" => "text in quotes",
        "a sequence" => r#"a list, such as ["a", "b"]"#,
        "u32" | "u64" | "usize" => "a whole number, 0 or more, without a unit",
        "u16" => "a port, from 0 to 65535",
        "f32" => "a number",
        "socket address" => r#"an address and a port, such as "127.0.0.1:8080""#,
        _ if expected.contains("nonzero") => "a whole number, 1 or more",
        _ if expected.contains("URL") => r#"a whole URL, such as "https://mcp.example.com""#,
        _ if expected == "a map" || expected.starts_with("struct") => "a table",
        _ if expected.starts_with("enum") => "a word in quotes",
        _ => expected,
    }
}

pub fn get_value_at_path<'a>(tree: &'a Value, path: &[String]) -> Option<&'a Value> {
    path.iter().try_fold(tree, |value, key| {
        value.get(key).or_else(|| value.get(key.parse::<usize>().ok()?))
    })
}

fn find_existing_prefix(tree: &Value, path: &[String]) -> KeyPath {
    let length =
        (0..=path.len()).rev().find(|length| get_value_at_path(tree, &path[..*length]).is_some());
    path[..length.unwrap_or(0)].to_vec()
}

fn apply_correction(tree: &mut Value, path: &[String], correction: &ConfigCorrection) {
    let Some((key, rest)) = path.split_first() else { return };
    match tree {
        Value::Object(table) if rest.is_empty() => match (table.shift_remove(key), correction) {
            (Some(value), ConfigCorrection::Rename(name)) => {
                drop(table.insert((*name).into(), value))
            }
            (_, ConfigCorrection::Replace(text)) => drop(table.insert(key.clone(), (*text).into())),
            _ => {}
        },
        Value::Object(table) => {
            if let Some(value) = table.get_mut(key) {
                apply_correction(value, rest, correction);
            }
        }
        Value::Array(items) => {
            if let Some(index) = key.parse().ok().filter(|index| *index < items.len()) {
                items.remove(index);
            }
        }
        _ => {}
    }
}
