//! The type of a JSON value in TypeScript's notation, inferred from a sample. It has no values.

use crate::{sample::Sample, token_budget::fits_budget};

const MAX_DEPTH: usize = 6;
const MAX_FIELD_NAME_BYTES: usize = 48;

/// Returns the deepest rendering that has at most `max_tokens`.
pub fn render_shape(sample: &Sample<'_>, max_tokens: usize) -> String {
    list_renderings(sample)
        .find(|text| fits_budget(text, max_tokens))
        .unwrap_or_else(|| "any".into())
}

/// Renders the shape at each depth, deepest first.
pub fn list_renderings(sample: &Sample<'_>) -> impl Iterator<Item = String> {
    (0..=MAX_DEPTH).rev().map(move |depth| render_union(&[sample], depth))
}

/// `depth` is the number of object levels whose fields are listed.
fn render_union(samples: &[&Sample<'_>], depth: usize) -> String {
    let objects: Vec<_> = samples.iter().copied().filter(|sample| sample.is_object()).collect();
    let arrays: Vec<_> = samples.iter().copied().filter(|sample| sample.is_array()).collect();
    let mut types = Vec::new();
    if !objects.is_empty() {
        types.push(render_objects(&objects, depth));
    }
    if !arrays.is_empty() {
        types.push(format!("{}[]", render_element_type(&collect_children(&arrays), depth)));
    }
    for name in ["string", "number", "boolean", "null"] {
        if samples.iter().any(|sample| get_type_name(sample) == name) {
            types.push(name.into());
        }
    }
    if types.is_empty() { "any".into() } else { types.join("|") }
}

fn render_element_type(elements: &[&Sample<'_>], depth: usize) -> String {
    let element_type = render_union(elements, depth);
    let is_union = elements.windows(2).any(|pair| get_type_name(pair[0]) != get_type_name(pair[1]));
    if is_union { format!("({element_type})") } else { element_type }
}

fn render_objects(objects: &[&Sample<'_>], depth: usize) -> String {
    let members = collect_children(objects);
    if depth == 0 || members.is_empty() {
        return "object".into();
    }
    let mut keys = Vec::new();
    for key in members.iter().filter_map(|member| member.key.as_deref()) {
        if !keys.contains(&key) {
            keys.push(key);
        }
    }
    // Ids, addresses and paths as keys are values, and the next result has other ones.
    if keys.iter().filter(|key| !is_field_name(key)).count() * 2 > keys.len() {
        return format!("Record<string, {}>", render_union(&members, depth - 1));
    }
    let is_incomplete = !keys.iter().all(|key| is_field_name(key))
        || objects.iter().any(|object| object.child_count > Some(object.children.len()));
    let render_field = |key: &str| {
        let has_key = |member: &&Sample<'_>| member.key.as_deref() == Some(key);
        let values: Vec<_> = members.iter().copied().filter(has_key).collect();
        let optional_mark = if values.len() < objects.len() { "?" } else { "" };
        let is_identifier = key.chars().all(|c| c.is_alphanumeric() || c == '_');
        let name = if is_identifier { key.into() } else { format!("'{key}'") };
        format!("{name}{optional_mark}: {}", render_union(&values, depth - 1))
    };
    let fields = keys.into_iter().filter(|key| is_field_name(key)).map(render_field);
    let fields: Vec<_> = fields.chain(is_incomplete.then(|| "…".into())).collect();
    format!("{{{}}}", fields.join(", "))
}

fn collect_children<'a, 'json>(containers: &[&'a Sample<'json>]) -> Vec<&'a Sample<'json>> {
    containers.iter().flat_map(|container| &container.children).collect()
}

fn get_type_name(sample: &Sample<'_>) -> &'static str {
    match sample.json.as_bytes().first() {
        Some(b'{') => "object",
        Some(b'[') => "array",
        Some(b'"') => "string",
        Some(b't' | b'f') => "boolean",
        Some(b'n') => "null",
        _ => "number",
    }
}

/// Accepts identifiers, column headings such as `Unit price` or `count(*)`, and `@type`.
fn is_field_name(key: &str) -> bool {
    let name = key.trim_start_matches(['@', '$', '_']);
    key.len() <= MAX_FIELD_NAME_BYTES
        && name.starts_with(char::is_alphabetic)
        && name.chars().all(|c| c.is_alphanumeric() || "_- ()*".contains(c))
        && name.chars().filter(char::is_ascii_digit).count() <= 3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shape_has_field_names_and_types_but_no_values() {
        for (json, expected) in [
            (
                r#"[{"id":1,"note":null},{"id":2,"note":"x","tags":[]}]"#,
                "{id: number, note: string|null, tags?: any[]}[]",
            ),
            (
                r#"{"Unit price":[1,"a"],"ok":true}"#,
                "{'Unit price': (string|number)[], ok: boolean}",
            ),
            (
                r#"{"ada@example.com":{"age":3},"U12345":{"age":4}}"#,
                "Record<string, {age: number}>",
            ),
            (r#"{"a":1,"b":2,"/home/ada":3}"#, "{a: number, b: number, …}"),
            (r#""text""#, "string"),
        ] {
            assert_eq!(render_shape(&Sample::new(json), 100), expected);
        }
    }

    #[test]
    fn shape_loses_depth_to_fit() {
        let sample = Sample::new(r#"{"rows":[{"first":1,"second":2,"third":3,"fourth":4}]}"#);
        assert_eq!(render_shape(&sample, 8), "{rows: object[]}");
    }
}
