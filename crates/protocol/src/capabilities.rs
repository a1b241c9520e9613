//! What a client has said that it can do, and so which of a server's requests it can answer.

use serde_json::{Value, json};

use super::{ErrorCode, RpcError, TASKS_EXTENSION_ID};
use crate::{RawJson, RawObject};

pub const ELICITATION_METHOD: &str = "elicitation/create";
pub const SAMPLING_METHOD: &str = "sampling/createMessage";
pub const LIST_ROOTS_METHOD: &str = "roots/list";

/// Each capability that lets a server ask something, with its optional parts.
const INPUT_CAPABILITIES: [(&str, &[&str]); 3] =
    [("elicitation", &["form", "url"]), ("sampling", &["tools", "context"]), ("roots", &[])];

/// A `ClientCapabilities` object, unopened, since most calls never look at it.
#[derive(Clone, Debug)]
pub struct Capabilities(pub RawJson);

impl Default for Capabilities {
    fn default() -> Self {
        Self(RawJson::EMPTY_OBJECT)
    }
}

impl Capabilities {
    /// Only what concerns input, and so short enough for a session id.
    pub fn from_input_capabilities(declared: &RawObject) -> Self {
        let kept = INPUT_CAPABILITIES.iter().filter_map(|(name, parts)| {
            let own = declared.get_object(name)?;
            let parts = parts.iter().filter(|part| own.get(part).is_some());
            Some((*name, parts.map(|part| (*part, json!({}))).collect::<Value>()))
        });
        Self(kept.collect::<Value>().into())
    }

    pub fn to_object(&self) -> RawObject {
        self.0.as_object().unwrap_or_default()
    }

    pub fn has_tasks(&self) -> bool {
        self.to_object()
            .get_object("extensions")
            .is_some_and(|all| all.get(TASKS_EXTENSION_ID).is_some())
    }

    /// `request` has a `method` and `params`. The error names what the client lacks.
    pub fn check_request_support(&self, request: &RawObject) -> Result<(), RpcError> {
        let (method, params) = (
            request.get_str("method").unwrap_or_default(),
            request.get_object("params").unwrap_or_default(),
        );
        let (name, part) = match &*method {
            ELICITATION_METHOD if params.get_str("mode").is_some_and(|mode| mode == "url") => {
                ("elicitation", "url")
            }
            ELICITATION_METHOD => ("elicitation", "form"),
            SAMPLING_METHOD if params.get("tools").is_some() => ("sampling", "tools"),
            SAMPLING_METHOD => ("sampling", ""),
            LIST_ROOTS_METHOD => ("roots", ""),
            other => return Err(RpcError::method_not_found(other)),
        };
        // Before there were modes, an empty object meant forms.
        let suffices = |own: RawObject| {
            part.is_empty()
                || own.get(part).is_some()
                || (part == "form" && own.get("url").is_none())
        };
        if self.to_object().get_object(name).is_some_and(suffices) {
            return Ok(());
        }
        let parts = if part.is_empty() { json!({}) } else { json!({ part: {} }) };
        let why = format!("The server asked for {name}, which this client does not offer.");
        Err(RpcError::new(ErrorCode::MISSING_REQUIRED_CLIENT_CAPABILITY, why)
            .with_member("data", json!({ "requiredCapabilities": { name: parts } })))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_input_mode_requires_declared_capability() {
        let (form, url) = (
            json!({ "method": ELICITATION_METHOD }),
            json!({ "method": ELICITATION_METHOD, "params": { "mode": "url" } }),
        );
        let with_tools = json!({ "method": SAMPLING_METHOD, "params": { "tools": [] } });
        let requests =
            [form, url, json!({ "method": SAMPLING_METHOD }), with_tools, json!({ "method": "x" })];
        for (declared, expected) in [
            (json!({}), [false; 5]),
            (
                json!({ "elicitation": {}, "sampling": {}, "x": {} }),
                [true, false, true, false, false],
            ),
            (json!({ "elicitation": { "url": {} } }), [false, true, false, false, false]),
            (json!({ "sampling": { "tools": { "a": 1 } } }), [false, false, true, true, false]),
        ] {
            let own = Capabilities::from_input_capabilities(&RawObject::from_value(&declared));
            let can = requests
                .each_ref()
                .map(|request| own.check_request_support(&RawObject::from_value(request)).is_ok());
            assert_eq!(can, expected, "{declared}");
        }
    }
}
