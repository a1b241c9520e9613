//! A tool's definition as the server sent it, and the fields that the gateway reads from it.

use std::collections::HashSet;

use serde_json::Value;

use super::digest::compute_digest;
use crate::{RawJson, RawObject, headers::ParamHeader};

const MAX_NAME_BYTES: usize = 512;
const MAX_SUMMARY_CHARS: usize = 120;
const JSON_TYPES: [&str; 7] = ["array", "boolean", "integer", "null", "number", "object", "string"];

pub struct Tool {
    pub name: String,
    /// Its index in the server's `tools/list` result.
    pub list_index: usize,
    pub description: String,
    pub input_schema: RawJson,
    /// A tool without the annotation counts as one that writes.
    pub read_only: bool,
    /// A legacy server runs it only as a native task.
    pub requires_task: bool,
    /// Only the server's MCP App may call it, so it is hidden from the model.
    pub is_app_only: bool,
    pub source: ToolSource,
    pub parameters: Vec<ToolParameter>,
    pub param_headers: Vec<ParamHeader>,
    pub definition: RawObject,
    /// Changes when the meaning of the definition does.
    pub digest: [u8; 32],
}

#[derive(Clone, Copy, PartialEq)]
pub enum ToolSource {
    Listed,
    /// Named by a caller, and absent from the catalog.
    Unlisted,
    /// Represents the tools of a server that the user has not connected.
    ConnectPlaceholder,
}

/// A top-level property of the input schema.
pub struct ToolParameter {
    pub name: String,
    pub description: String,
}

#[derive(Debug, thiserror::Error)]
pub enum ToolError {
    #[error("a tool is not an object")]
    NotAnObject,
    #[error("a tool has no name of 1 to {MAX_NAME_BYTES} bytes")]
    InvalidName,
    #[error("`{name}` has no inputSchema")]
    MissingSchema { name: String },
    #[error("the inputSchema of `{name}` is nested too deeply")]
    SchemaTooDeep { name: String },
    #[error("the inputSchema of `{name}` uses the type {type_name}, which JSON Schema lacks")]
    UnknownType { name: String, type_name: String },
}

impl Tool {
    pub fn parse(definition: &RawJson, list_index: usize) -> Result<Self, ToolError> {
        let digest = compute_digest(definition);
        let definition = definition.as_object().ok_or(ToolError::NotAnObject)?;
        let name =
            definition.get_str("name").filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len()));
        let name = name.ok_or(ToolError::InvalidName)?.into_owned();
        let input_schema = definition.get("inputSchema").filter(|schema| schema.is_object());
        let input_schema =
            input_schema.ok_or_else(|| ToolError::MissingSchema { name: name.clone() })?.clone();
        let schema: Value =
            input_schema.decode().ok_or_else(|| ToolError::SchemaTooDeep { name: name.clone() })?;
        if let Some(unknown) = find_unknown_type(&schema) {
            return Err(ToolError::UnknownType { name, type_name: unknown.to_string() });
        }
        let parameters = collect_properties(&schema).into_iter().map(|(name, property)| {
            let description = property["description"].as_str().unwrap_or_default().into();
            ToolParameter { name: name.clone(), description }
        });
        Ok(Self {
            name,
            list_index,
            description: definition.get_str("description").unwrap_or_default().into_owned(),
            input_schema,
            read_only: definition
                .get_object("annotations")
                .is_some_and(|hints| hints.is_true("readOnlyHint")),
            requires_task: definition.get_object("execution").is_some_and(|execution| {
                execution.get_str("taskSupport").is_some_and(|support| support == "required")
            }),
            is_app_only: definition
                .get_object("_meta")
                .is_some_and(|meta| is_hidden_from_model(&meta)),
            source: ToolSource::Listed,
            parameters: parameters.collect(),
            param_headers: ParamHeader::collect_from_schema(&schema),
            definition,
            digest,
        })
    }

    /// The first sentence of the description, on one line.
    pub fn get_summary(&self) -> String {
        let line = self.description.trim().lines().next().unwrap_or_default();
        let sentence = line.split_inclusive(". ").next().unwrap_or_default().trim_end();
        match sentence.char_indices().nth(MAX_SUMMARY_CHARS) {
            Some((end, _)) => format!("{}…", &sentence[..end]),
            None => sentence.into(),
        }
    }

    pub fn has_parameter(&self, name: &str) -> bool {
        self.parameters.iter().any(|parameter| parameter.name == name)
    }
}

/// Reads the visibility of MCP Apps, or else that of OpenAI's Apps SDK, from a tool's `_meta`.
fn is_hidden_from_model(meta: &RawObject) -> bool {
    match meta.get_object("ui").and_then(|ui| ui.get("visibility")?.as_array()) {
        Some(audiences) => {
            !audiences.iter().any(|audience| audience.as_str().as_deref() == Some("model"))
        }
        None => meta.get_str("openai/visibility").as_deref() == Some("private"),
    }
}

/// The properties that the arguments may have, also where the root is a reference or a combination.
fn collect_properties(root: &Value) -> Vec<(&String, &Value)> {
    let mut properties = Vec::new();
    let mut pending = vec![root];
    let mut visited_pointers = HashSet::new();
    while let Some(schema) = pending.pop() {
        properties.extend(schema["properties"].as_object().into_iter().flatten());
        pending.extend(
            ["allOf", "anyOf", "oneOf"]
                .iter()
                .filter_map(|keyword| schema[keyword].as_array())
                .flatten(),
        );
        let pointer = schema["$ref"].as_str().and_then(|reference| reference.strip_prefix('#'));
        pending.extend(
            pointer
                .filter(|pointer| visited_pointers.insert(*pointer))
                .and_then(|pointer| root.pointer(pointer)),
        );
    }
    properties
}

/// Follows only the keywords that hold schemas, because `default` or `examples` may hold anything.
fn find_unknown_type(schema: &Value) -> Option<&Value> {
    fn as_value_slice(value: &Value) -> &[Value] {
        value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
    }
    let is_known = |name: &&Value| name.as_str().is_some_and(|name| JSON_TYPES.contains(&name));
    let schema = schema.as_object()?;
    schema.iter().find_map(|(keyword, value)| match keyword.as_str() {
        "type" => as_value_slice(value).iter().find(|name| !is_known(name)),
        "properties" | "patternProperties" | "$defs" | "definitions" => {
            value.as_object()?.values().find_map(find_unknown_type)
        }
        "items" | "prefixItems" | "additionalProperties" | "anyOf" | "oneOf" | "allOf" | "not" => {
            as_value_slice(value).iter().find_map(find_unknown_type)
        }
        _ => None,
    })
}
