//! Canonical digests of definitions.

use gateway_base::compute_sha256;
use serde_json::Value;

use crate::RawJson;

/// Equal for definitions that differ only in the order of object keys or of set-valued arrays.
pub(super) fn compute_digest(definition: &RawJson) -> [u8; 32] {
    match definition.decode() {
        Some(mut value) => {
            canonicalize_value(&mut value, "");
            compute_sha256(value.to_string())
        }
        None => compute_sha256(definition.as_text()),
    }
}

fn canonicalize_value(value: &mut Value, key: &str) {
    match value {
        Value::Object(members) => {
            members.sort_keys();
            for (key, member) in members {
                canonicalize_value(member, key);
            }
        }
        Value::Array(items) => {
            for item in items.iter_mut() {
                canonicalize_value(item, "");
            }
            if matches!(key, "required" | "enum" | "type") {
                items.sort_by_cached_key(Value::to_string);
            }
        }
        // Python servers join a set into a default, in another order at every start.
        Value::String(text) if key == "default" && !text.contains(' ') => {
            let mut parts: Vec<_> = text.split(',').collect();
            parts.sort_unstable();
            *text = parts.join(",");
        }
        _ => {}
    }
}
