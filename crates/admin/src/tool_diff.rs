//! Compares two definitions of a tool, for an admin to review.

use gateway_core::registry::ToolChange;
use serde_json::Value;

pub struct DefinitionDiff {
    /// Such as `inputSchema.properties.path`. Empty for the whole tool.
    pub path: String,
    /// JSON with non-printable characters escaped. `None` if the definition has no such member.
    pub old_value: Option<String>,
    pub new_value: Option<String>,
}

pub fn diff_tool_definitions(change: &ToolChange) -> Vec<DefinitionDiff> {
    let parse = |text: &str| serde_json::from_str(text).ok();
    let mut diffs = Vec::new();
    diff_values(
        "",
        change.previous_definition.as_deref().and_then(parse).as_ref(),
        parse(&change.current.definition).as_ref(),
        &mut diffs,
    );
    diffs
}

fn diff_values(
    path: &str,
    old_value: Option<&Value>,
    new_value: Option<&Value>,
    diffs: &mut Vec<DefinitionDiff>,
) {
    match (old_value, new_value) {
        (Some(Value::Object(old_value)), Some(Value::Object(new_value))) => {
            for key in
                old_value.keys().chain(new_value.keys().filter(|key| !old_value.contains_key(*key)))
            {
                diff_values(
                    format!("{path}.{}", escape_nonprintable(key)).trim_start_matches('.'),
                    old_value.get(key),
                    new_value.get(key),
                    diffs,
                );
            }
        }
        _ if old_value == new_value => {}
        _ => {
            let [old_value, new_value] = [old_value, new_value]
                .map(|value| value.map(|value| escape_nonprintable(&value.to_string())));
            diffs.push(DefinitionDiff { path: path.into(), old_value, new_value });
        }
    }
}

/// A malicious description may use invisible characters.
pub fn escape_nonprintable(text: &str) -> String {
    let escape = |character: char| {
        if character.is_ascii_graphic() {
            character.to_string()
        } else {
            character.escape_debug().to_string()
        }
    };
    text.chars().map(escape).collect()
}
