//! Renders a tool's input schema as a TypeScript-style signature, such as
//! `(path: string, mode?: 'fast'|'safe')`. It has types, required marks and enums, and no prose.

use gateway_core::RawJson;
use serde_json::Value;

/// Objects below this depth are rendered as `object`. The arguments themselves have depth 0.
const MAX_OBJECT_DEPTH: usize = 1;
/// Optional properties beyond this count, and enum values beyond theirs, are replaced by `…`.
const MAX_OPTIONAL_PROPERTIES: usize = 6;
const MAX_ENUM_VALUES: usize = 12;
/// The same limits for an output schema, all of whose fields a script may need.
const MAX_OUTPUT_DEPTH: usize = 5;
const MAX_OUTPUT_PROPERTIES: usize = 40;
/// Bounds the work and the recursion for cyclic or exponentially expanding references.
const MAX_VISITED_SCHEMAS: usize = 256;

pub fn render_signature(input_schema: &RawJson) -> String {
    let root: Value = input_schema.decode().unwrap_or_default();
    let mut renderer = SignatureRenderer {
        root: &root,
        max_object_depth: MAX_OBJECT_DEPTH,
        max_optional_properties: MAX_OPTIONAL_PROPERTIES,
        remaining_visits: MAX_VISITED_SCHEMAS,
    };
    let mut properties = Vec::new();
    renderer.collect_properties(&root, true, &mut properties);
    format!("({})", renderer.render_properties(&properties, 0))
}

/// Renders an output schema as a type, at each depth, deepest first.
pub fn list_type_renderings(output_schema: &RawJson) -> impl Iterator<Item = String> + use<> {
    let root: Value = output_schema.decode().unwrap_or_default();
    (0..=MAX_OUTPUT_DEPTH).rev().map(move |max_object_depth| {
        let mut renderer = SignatureRenderer {
            root: &root,
            max_object_depth,
            max_optional_properties: MAX_OUTPUT_PROPERTIES,
            remaining_visits: MAX_VISITED_SCHEMAS,
        };
        renderer.list_types(&root, 1).join("|")
    })
}

struct SignatureRenderer<'a> {
    max_object_depth: usize,
    max_optional_properties: usize,
    root: &'a Value,
    remaining_visits: usize,
}

struct Property<'a> {
    name: &'a str,
    schema: &'a Value,
    is_required: bool,
}

impl<'a> SignatureRenderer<'a> {
    fn try_visit_schema(&mut self) -> bool {
        self.remaining_visits = self.remaining_visits.saturating_sub(1);
        self.remaining_visits > 0
    }

    fn resolve_reference(&self, schema: &Value) -> Option<&'a Value> {
        self.root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
    }

    /// `is_mandatory` is false inside one of several alternatives, whose properties are optional.
    fn collect_properties(
        &mut self,
        schema: &'a Value,
        is_mandatory: bool,
        properties: &mut Vec<Property<'a>>,
    ) {
        if !self.try_visit_schema() {
            return;
        }
        for (name, schema) in schema["properties"].as_object().into_iter().flatten() {
            // A longer list could not be rendered within the visit limit.
            if properties.len() < MAX_VISITED_SCHEMAS
                && properties.iter().all(|property| property.name != name)
            {
                properties.push(Property { name, schema, is_required: false });
            }
        }
        for part in get_array(schema, "allOf").iter().chain(self.resolve_reference(schema)) {
            self.collect_properties(part, is_mandatory, properties);
        }
        for alternative in list_alternatives(schema) {
            self.collect_properties(alternative, false, properties);
        }
        let required_names = get_array(schema, "required");
        for property in properties.iter_mut().filter(|_| is_mandatory) {
            property.is_required |= required_names.iter().any(|name| name == property.name);
        }
    }

    fn render_properties(&mut self, properties: &[Property<'a>], depth: usize) -> String {
        let (required, optional): (Vec<_>, Vec<_>) =
            properties.iter().partition(|property| property.is_required);
        let mut members = Vec::new();
        for property in required.iter().chain(optional.iter().take(self.max_optional_properties)) {
            let mark = if property.is_required { "" } else { "?" };
            let mut types = self.list_types(property.schema, depth + 1);
            // Omitting an optional argument has the same effect as `null`.
            if !property.is_required && types.len() > 1 {
                types.retain(|name| name != "null");
            }
            members.push(format!("{}{mark}: {}", format_key(property.name), types.join("|")));
        }
        if optional.len() > self.max_optional_properties {
            members.push("…".into());
        }
        members.join(", ")
    }

    /// Returns the distinct members of the union type of `schema`, and at least one.
    fn list_types(&mut self, schema: &'a Value, depth: usize) -> Vec<String> {
        let mut types = Vec::new();
        if !self.try_visit_schema() {
            return vec!["any".into()];
        } else if let Some(value) = schema.get("const") {
            types.push(format_literal(value));
        } else if let Some(values) = schema["enum"].as_array() {
            types.extend(values.iter().take(MAX_ENUM_VALUES).map(format_literal));
            types.extend((values.len() > MAX_ENUM_VALUES).then(|| "…".into()));
        } else if let Some(target) = self.resolve_reference(schema) {
            return self.list_types(target, depth);
        } else if let Some(type_names) = schema.get("type") {
            let names = type_names.as_array().map_or(std::slice::from_ref(type_names), |n| n);
            for name in names.iter().filter_map(Value::as_str) {
                types.push(self.render_named_type(name, schema, depth));
            }
        } else if let [part] = get_array(schema, "allOf") {
            return self.list_types(part, depth);
        } else if schema.get("properties").or(schema.get("allOf")).is_some() {
            types.push(self.render_named_type("object", schema, depth));
        } else {
            for alternative in list_alternatives(schema) {
                for name in self.list_types(alternative, depth) {
                    if !types.contains(&name) {
                        types.push(name);
                    }
                }
            }
        }
        if types.is_empty() { vec!["any".into()] } else { types }
    }

    fn render_named_type(&mut self, name: &str, schema: &'a Value, depth: usize) -> String {
        match name {
            "array" => match &self.list_types(&schema["items"], depth)[..] {
                [item_type] => format!("{item_type}[]"),
                item_types => format!("({})[]", item_types.join("|")),
            },
            "object" if depth <= self.max_object_depth => {
                let mut properties = Vec::new();
                self.collect_properties(schema, true, &mut properties);
                if properties.is_empty() {
                    return name.into();
                }
                format!("{{{}}}", self.render_properties(&properties, depth))
            }
            _ => name.into(),
        }
    }
}

fn get_array<'a>(schema: &'a Value, keyword: &str) -> &'a [Value] {
    schema[keyword].as_array().map_or(&[], Vec::as_slice)
}

fn list_alternatives(schema: &Value) -> impl Iterator<Item = &Value> {
    get_array(schema, "anyOf").iter().chain(get_array(schema, "oneOf"))
}

fn format_key(name: &str) -> String {
    let is_identifier = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
    if is_identifier { name.into() } else { format_literal(&name.into()) }
}

/// Uses single quotes, because the signature is a JSON string, in which double quotes are escaped.
fn format_literal(value: &Value) -> String {
    match value.as_str() {
        Some(text) if !text.contains(['\'', '\\', '\n']) => format!("'{text}'"),
        _ => value.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render_property(schema: Value) -> String {
        render_signature(&json!({ "properties": { "a": schema }, "required": ["a"] }).into())
    }

    #[test]
    fn types_and_enums_are_rendered() {
        let point = json!({ "properties": { "x": { "type": "number" } }, "required": ["x"] });
        for (schema, expected) in [
            (json!({}), "any"),
            (json!(true), "any"),
            (json!({ "type": "integer" }), "integer"),
            (json!({ "type": ["string", "null"] }), "string|null"),
            (json!({ "type": "string", "enum": ["up", "it's", 3] }), r#"'up'|"it's"|3"#),
            (json!({ "const": false }), "false"),
            (json!({ "type": "array" }), "any[]"),
            (json!({ "type": "array", "items": { "enum": ["a", "b"] } }), "('a'|'b')[]"),
            (json!({ "type": "array", "items": point }), "{x: number}[]"),
            (json!({ "type": "object" }), "object"),
            (json!({ "type": "object", "properties": { "p": point } }), "{p?: object}"),
            (json!({ "oneOf": [{ "type": "string" }, { "type": "string" }] }), "string"),
            (json!({ "allOf": [{ "type": "boolean" }] }), "boolean"),
        ] {
            assert_eq!(render_property(schema), format!("(a: {expected})"));
        }
    }

    #[test]
    fn required_properties_come_first_and_are_never_omitted() {
        let nullable = json!({ "anyOf": [{ "type": "string" }, { "type": "null" }] });
        let properties: serde_json::Map<_, _> = ["a", "b", "c", "d", "e", "f", "g", "x-id"]
            .map(|name| (name.into(), nullable.clone()))
            .into_iter()
            .collect();
        assert_eq!(
            render_signature(&json!({ "properties": properties, "required": ["x-id"] }).into()),
            "('x-id': string|null, a?: string, b?: string, c?: string, d?: string, e?: string, \
             f?: string, …)"
        );
        assert_eq!(render_signature(&RawJson::EMPTY_OBJECT), "()");
    }

    #[test]
    fn root_references_and_alternatives_are_merged() {
        let build_object = |name: &str| json!({ "properties": { name: { "type": "string" } }, "required": [name] });
        let schema = json!({
            "$ref": "#/$defs/base",
            "oneOf": [build_object("id"), build_object("url")],
            "$defs": { "base": build_object("project") },
        });
        assert_eq!(
            render_signature(&schema.into()),
            "(project: string, id?: string, url?: string)"
        );
    }

    #[test]
    fn cyclic_references_terminate() {
        let reference = json!({ "$ref": "#/properties/a" });
        assert_eq!(render_property(reference.clone()), "(a: any)");
        assert_eq!(render_property(json!({ "anyOf": [reference, reference] })), "(a: any)");
        assert_eq!(render_signature(&json!({ "$ref": "#" }).into()), "()");
    }
}
