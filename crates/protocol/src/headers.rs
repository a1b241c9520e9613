//! The HTTP headers that mirror parts of a message. rmcp keeps its own code for them private.

use std::borrow::Cow;

use base64::prelude::*;
use http::{HeaderMap, HeaderName, HeaderValue};
use rmcp::transport::common::http_header::{
    BASE64_HEADER_PREFIX, BASE64_HEADER_SUFFIX, HEADER_MCP_PARAM_PREFIX,
};
pub use rmcp::transport::common::http_header::{EVENT_STREAM_MIME_TYPE, JSON_MIME_TYPE};
use serde_json::Value;

use crate::{RawJson, RawObject, json::matches_case_folded};

// rmcp spells these with capitals, which `http` would have to fold on every request.
pub const SESSION_ID_HEADER: HeaderName = HeaderName::from_static("mcp-session-id");
pub const PROTOCOL_VERSION_HEADER: HeaderName = HeaderName::from_static("mcp-protocol-version");
pub const METHOD_HEADER: HeaderName = HeaderName::from_static("mcp-method");
/// The gateway's own: it tells one person's agents apart.
pub const WORKSPACE_HEADER: HeaderName = HeaderName::from_static("gateway-workspace");
pub const LAST_EVENT_ID_HEADER: HeaderName = HeaderName::from_static("last-event-id");
pub const NAME_HEADER: HeaderName = HeaderName::from_static("mcp-name");

/// What `Mcp-Name` must say for this request, if it needs one.
pub fn get_target_name<'a>(method: &str, params: &'a RawObject) -> Option<Cow<'a, str>> {
    match method {
        "tools/call" | "prompts/get" => params.get_str("name"),
        "resources/read" => params.get_str("uri"),
        "tasks/get" | "tasks/update" | "tasks/cancel" => params.get_str("taskId"),
        _ => None,
    }
}

pub fn encode_value(text: &str) -> HeaderValue {
    let is_plain = text.bytes().all(|byte| (b' '..=b'~').contains(&byte))
        && text.trim() == text
        && strip_base64_markers(text).is_none();
    let value = if is_plain {
        HeaderValue::from_str(text)
    } else {
        let wrapped = BASE64_STANDARD.encode(text);
        format!("{BASE64_HEADER_PREFIX}{wrapped}{BASE64_HEADER_SUFFIX}").try_into()
    };
    value.expect("the text is visible ASCII")
}

pub fn decode_value(value: &HeaderValue) -> Option<Cow<'_, str>> {
    let text = value.to_str().ok()?;
    match strip_base64_markers(text) {
        Some(wrapped) => {
            String::from_utf8(BASE64_STANDARD.decode(wrapped).ok()?).ok().map(Cow::Owned)
        }
        None => Some(Cow::Borrowed(text)),
    }
}

fn strip_base64_markers(text: &str) -> Option<&str> {
    text.strip_circumfix(BASE64_HEADER_PREFIX, BASE64_HEADER_SUFFIX)
}

/// A tool parameter that its schema marks with `x-mcp-header`.
#[derive(Debug, PartialEq)]
pub struct ParamHeader {
    pub name: HeaderName,
    path: Vec<PathSegment>,
    is_number: bool,
}

#[derive(Debug, PartialEq)]
struct PathSegment {
    key: String,
    /// `key`, and any case variants of it that the schema declares as separate properties.
    declared_variants: Vec<String>,
}

impl ParamHeader {
    pub fn collect_from_schema(schema: &Value) -> Vec<Self> {
        let mut found = Vec::new();
        let properties = || schema["properties"].as_object().into_iter().flatten();
        for (key, property) in properties() {
            let own = property["x-mcp-header"]
                .as_str()
                .and_then(|name| format!("{HEADER_MCP_PARAM_PREFIX}{name}").try_into().ok())
                .map(|name| Self {
                    name,
                    path: Vec::new(),
                    is_number: property["type"] != "string",
                });
            for mut header in own.into_iter().chain(Self::collect_from_schema(property)) {
                let declared_variants = properties()
                    .filter(|(other, _)| matches_case_folded(other, key))
                    .map(|(other, _)| other.clone())
                    .collect();
                header.path.insert(0, PathSegment { key: key.clone(), declared_variants });
                found.push(header);
            }
        }
        found
    }

    /// The headers for the `params` of a `tools/call`.
    pub fn build_headers(
        declared: &[Self],
        params: &RawObject,
    ) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
        declared.iter().filter_map(|header| {
            Some((
                header.name.clone(),
                encode_value(&header.extract_value(params.get("arguments")?)?),
            ))
        })
    }

    /// Whether `received` says of this parameter what the `params` of a `tools/call` do.
    pub fn matches_params(&self, received: &HeaderMap, params: &RawObject) -> bool {
        let expected = params.get("arguments").and_then(|arguments| self.extract_value(arguments));
        match (received.get(&self.name).map(decode_value), expected) {
            (None, None) => true,
            // A client may write 42.0 in one place and 42 in the other.
            (Some(Some(told)), Some(expected)) => {
                told == expected
                    || (self.is_number
                        && told.parse::<f64>().is_ok_and(|told| expected.parse() == Ok(told)))
            }
            _ => false,
        }
    }

    /// Fails if a server could read another value from the `params` of a `tools/call` than the header carries.
    pub fn check_keys(&self, params: &RawObject) -> Result<(), String> {
        let mut value = params.get("arguments").cloned();
        for segment in &self.path {
            let Some(parent) = value.filter(RawJson::is_object) else { break };
            let parent = parent.as_object().ok_or(
                "`arguments` must have at most 10,000 members, with keys that are valid Unicode.",
            )?;
            parent
                .check_keys(&segment.declared_variants)
                .map_err(|error| format!("In `arguments`, {error}."))?;
            value = parent.get(&segment.key).cloned();
        }
        Ok(())
    }

    /// The text that the header carries for these arguments, if they have the parameter.
    fn extract_value(&self, arguments: &RawJson) -> Option<String> {
        let value = self.path.iter().try_fold(arguments.clone(), |parent, segment| {
            parent.as_object()?.remove(&segment.key)
        })?;
        match value.decode::<Value>()? {
            Value::String(text) => Some(text),
            Value::Bool(_) | Value::Number(_) => Some(value.as_text().to_owned()),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn unsafe_values_round_trip_through_base64() {
        assert_eq!(encode_value("eu-north"), "eu-north");
        assert_eq!(encode_value("a\r\nb"), "=?base64?YQ0KYg==?=");
        for text in ["文件", " edge", "=?base64?x?=", ""] {
            assert_eq!(decode_value(&encode_value(text)).unwrap(), text);
        }
    }

    #[test]
    fn only_undeclared_case_variants_of_header_path_are_rejected() {
        let zone = json!({ "type": "string", "x-mcp-header": "Zone" });
        let location = json!({ "properties": { "zone": zone, "ZONE": {} } });
        let [header] = &ParamHeader::collect_from_schema(
            &json!({ "properties": { "location": location } }),
        )[..] else {
            panic!()
        };
        for (arguments, is_valid) in [
            (json!({ "location": { "zone": "a", "ZONE": "b" }, "x": 1, "X": 2 }), true),
            (json!({ "location": { "zone": "a", "Zone": "b" } }), false),
            (json!({ "Location": { "zone": "b" } }), false),
        ] {
            let params = RawObject::new().with_member("arguments", arguments);
            assert_eq!(header.check_keys(&params).is_ok(), is_valid, "{params:?}");
        }
    }

    #[test]
    fn nested_parameters_map_to_headers() {
        let zone = json!({ "type": "integer", "x-mcp-header": "Zone" });
        let schema = json!({ "properties": { "place": { "properties": { "zone": zone } } } });
        let [header] = &ParamHeader::collect_from_schema(&schema)[..] else { panic!() };
        assert_eq!(header.name, "mcp-param-zone");
        assert_eq!(header.extract_value(&json!({ "place": { "zone": 7 } }).into()).unwrap(), "7");
        assert_eq!(header.extract_value(&json!({ "place": { "zone": null } }).into()), None);
    }
}
