//! Resolves a JSON Pointer (RFC 6901) in JSON text.

use crate::{
    json::{DecodedString, compact_json, visit_children},
    sample::Sample,
    shape::render_shape,
};

/// Each token scans the text of its parent.
const MAX_POINTER_TOKENS: usize = 32;
const MAX_SHAPE_TOKENS: usize = 200;

pub enum Selection<'a> {
    /// The JSON text of an array.
    Array(&'a str),
    /// The content of a string, or any other value as compact JSON.
    Text(String),
}

pub fn select_value<'a>(json: &'a str, pointer: &str) -> Result<Selection<'a>, String> {
    if !pointer.is_empty() && !pointer.starts_with('/') {
        return Err("`path` must be a JSON Pointer, such as /rows/0/name.".into());
    }
    if pointer.matches('/').count() > MAX_POINTER_TOKENS {
        return Err(format!("`path` may have at most {MAX_POINTER_TOKENS} levels."));
    }
    let mut value = json;
    for token in pointer.split('/').skip(1) {
        value = match find_child(value, &token.replace("~1", "/").replace("~0", "~")) {
            Some(child) => child,
            // Models write the root as `/`.
            None if pointer == "/" => value,
            None => return Err(describe_missing_child(value, token)),
        };
    }
    Ok(match value.as_bytes().first() {
        Some(b'[') => Selection::Array(value),
        Some(b'"') => Selection::Text(DecodedString::from_json(value).text),
        _ => Selection::Text(compact_json(value)),
    })
}

/// The last of repeated keys counts, as in JavaScript.
fn find_child<'a>(json: &'a str, token: &str) -> Option<&'a str> {
    let expected_index = token.parse::<usize>().ok();
    let mut index = 0;
    let mut found = None;
    visit_children(json, |key, child| {
        if key.map_or(expected_index == Some(index), |key| key == token) {
            found = Some(child);
        }
        index += 1;
    });
    found
}

fn describe_missing_child(parent: &str, token: &str) -> String {
    let sample = Sample::new(parent);
    let description = match sample.child_count {
        Some(count) if sample.is_array() => format!("an array of {count} elements"),
        _ => render_shape(&sample, MAX_SHAPE_TOKENS),
    };
    format!("`path` selects nothing: there is no `{token}` in {description}.")
}
