//! Decides how each message from a server is redacted. Only a successful result passes unchanged.
//!
//! A connection applies it before any other code reads or truncates a message.

use gateway_protocol::{
    self as protocol, RawJson, RawObject, RpcError, URL_ELICITATION_REQUIRED,
    call::{CallError, CallResult},
    json::StringToken,
};
use gateway_redaction::{RedactionScope, Redactor};

use crate::catalog::CatalogItemKind;

/// The values of these top-level keys are matched or sent back to the server, so they never change.
const OPAQUE_KEYS: [&str; 6] =
    ["progressToken", "requestId", "requestState", "nextCursor", "taskId", "elicitationId"];

/// A client parses the values of these keys, so they are never redacted as diagnostic text.
const STRUCTURAL_KEYS: [&str; 7] =
    ["type", "resultType", "mimeType", "level", "mode", "blob", "elicitationId"];
/// In a catalog or a schema, the values of these keys must match what the server expects.
const IDENTIFIER_KEYS: [&str; 7] =
    ["name", "required", "enum", "const", "$ref", "uri", "uriTemplate"];

/// What a request's result holds.
#[derive(Clone, Copy)]
pub enum ResultKind {
    /// The handshake or a page of the catalog.
    Catalog,
    TaskStatus,
    /// A legacy server's result with the new task under `task`.
    CreatedTask,
    Other,
}

impl ResultKind {
    pub fn from_request(method: &str, params: &RawObject) -> Self {
        match method {
            "tools/call" if params.get("task").is_some() => Self::CreatedTask,
            "tools/call" => Self::Other,
            "tasks/get" | "tasks/cancel" => Self::TaskStatus,
            "initialize" | "server/discover" | "tools/list" => Self::Catalog,
            _ if CatalogItemKind::from_list_method(method).is_some() => Self::Catalog,
            _ => Self::Other,
        }
    }
}

pub fn redact_call_result(redactor: &Redactor, kind: ResultKind, result: CallResult) -> CallResult {
    match result {
        Ok(result) => Ok(redact_result(redactor, kind, result)),
        Err(CallError::Rpc(error)) => Err(redact_error(redactor, error).into()),
        Err(CallError::NotRun(cause)) => Err(CallError::NotRun(redact_cause(redactor, &cause))),
        Err(CallError::Unknown(cause)) => Err(CallError::Unknown(redact_cause(redactor, &cause))),
    }
}

/// A cause is the gateway's own text, and can have a link that must stay valid. The stderr or HTTP
/// body that it quotes was redacted in [`RedactionScope::All`] before its truncation.
pub fn redact_cause(redactor: &Redactor, cause: &str) -> String {
    redactor.redact_text(cause, RedactionScope::Distinctive)
}

pub fn redact_notification(redactor: &Redactor, method: &str, params: RawObject) -> RawObject {
    // A subscriber recognizes its resource by the URI.
    let scope = if method == protocol::RESOURCE_UPDATED_METHOD {
        RedactionScope::Distinctive
    } else {
        RedactionScope::All
    };
    redact_members(redactor, scope, params)
}

/// The schema, URL and prompt of an elicitation or a sampling request must stay usable.
pub fn redact_input_request(redactor: &Redactor, params: RawObject) -> RawObject {
    redact_members(redactor, RedactionScope::Distinctive, params)
}

fn redact_result(redactor: &Redactor, kind: ResultKind, result: RawObject) -> RawObject {
    if result.is_true("isError") {
        return redact_members(redactor, RedactionScope::All, result);
    }
    match (kind, result.get_str("resultType").as_deref()) {
        (ResultKind::Catalog, _) => redact_members(redactor, RedactionScope::Distinctive, result),
        (ResultKind::TaskStatus, _) | (_, Some("task")) => redact_task(redactor, result),
        (_, Some("input_required")) => redact_input_request(redactor, result),
        (ResultKind::CreatedTask, _) => {
            result.map_object("task", |task| redact_task(redactor, task))
        }
        (ResultKind::Other, _) => result,
    }
}

fn redact_task(redactor: &Redactor, task: RawObject) -> RawObject {
    replace_members(task, |key, value| match key {
        "result" => {
            let failed_result = value.as_object().filter(|result| result.is_true("isError"))?;
            Some(redact_members(redactor, RedactionScope::All, failed_result).into())
        }
        "error" => Some(redact_error(redactor, RpcError(value.clone())).0),
        "statusMessage" => redact_json(redactor, value, RedactionScope::All),
        "inputRequests" => redact_json(redactor, value, RedactionScope::Distinctive),
        // The gateway reads the other members, and relays none of them.
        _ => None,
    })
}

fn redact_error(redactor: &Redactor, error: RpcError) -> RpcError {
    // This error holds elicitations, with URLs that the user must open.
    let is_input_request = error.get_code() == Some(URL_ELICITATION_REQUIRED);
    let scope = if is_input_request { RedactionScope::Distinctive } else { RedactionScope::All };
    redact_json(redactor, &error.0, scope).map_or(error, RpcError)
}

/// Redacts one tool as it is redacted in a page of the catalog. `None` if it holds no secret.
pub fn redact_tool_definition(redactor: &Redactor, definition: &RawJson) -> Option<RawJson> {
    redact_json(redactor, definition, RedactionScope::Distinctive)
}

fn redact_members(redactor: &Redactor, scope: RedactionScope, object: RawObject) -> RawObject {
    replace_members(object, |key, value| {
        if OPAQUE_KEYS.contains(&key) { None } else { redact_member(redactor, key, value, scope) }
    })
}

fn redact_json(redactor: &Redactor, json: &RawJson, scope: RedactionScope) -> Option<RawJson> {
    redact_member(redactor, "", json, scope)
}

/// Returns `None` if `value`, which is the value of the member `key`, holds no secret.
fn redact_member(
    redactor: &Redactor,
    key: &str,
    value: &RawJson,
    scope: RedactionScope,
) -> Option<RawJson> {
    let search = redactor.create_search();
    if !search.can_match(value.as_text(), scope) {
        return None;
    }
    value.replace_strings(|string| {
        search.redact_json_string(string.content, narrow_scope(scope, key, &string))
    })
}

/// The scope for one `string` in the value of the member `root_key`.
fn narrow_scope(scope: RedactionScope, root_key: &str, string: &StringToken) -> RedactionScope {
    let member_key = string.key_path.last().copied().unwrap_or(root_key);
    let is_in_literal = || {
        string
            .key_path
            .windows(2)
            .any(|keys| matches!(keys, [parent, "enum" | "const"] if *parent != "properties"))
    };
    match scope {
        RedactionScope::All if string.is_key || STRUCTURAL_KEYS.contains(&member_key) => {
            RedactionScope::Distinctive
        }
        RedactionScope::Distinctive
            if string.is_key || IDENTIFIER_KEYS.contains(&member_key) || is_in_literal() =>
        {
            RedactionScope::GeneratedTokens
        }
        _ => scope,
    }
}

/// Members for which `replace` returns `None` keep sharing the received buffer.
fn replace_members(
    object: RawObject,
    replace: impl Fn(&str, &RawJson) -> Option<RawJson>,
) -> RawObject {
    let replacements: Vec<_> = object.iter().map(|(key, value)| replace(key, value)).collect();
    if replacements.iter().all(Option::is_none) {
        return object;
    }
    let members = object.iter().zip(replacements);
    members
        .map(|((key, value), replacement)| (key, replacement.unwrap_or_else(|| value.clone())))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const TEST_SECRET: &str = "token-123456";

    fn redact_test_result(method: &str, result: &Value) -> Value {
        let redactor =
            Redactor::new([TEST_SECRET, "postgres"]).with_possible_secrets(["db.example"]);
        let kind = ResultKind::from_request(method, &RawObject::new());
        let redacted =
            redact_call_result(&redactor, kind, Ok(RawObject::from_value(result))).unwrap();
        redacted.to_json().decode().unwrap()
    }

    #[test]
    fn successful_results_are_unchanged() {
        let result = json!({ "content": [{ "type": "text", "text": TEST_SECRET }] });
        assert_eq!(redact_test_result("tools/call", &result), result);
        let task = json!({ "status": "completed", "result": result });
        assert_eq!(redact_test_result("tasks/get", &task), task);
    }

    #[test]
    fn opaque_values_are_unchanged() {
        let create_result = |message: &str| {
            let requests = json!({ "a": { "params": { "message": message } } });
            json!({ "resultType": "input_required", "requestState": TEST_SECRET, "inputRequests": requests })
        };
        assert_eq!(
            redact_test_result("tools/call", &create_result(TEST_SECRET)),
            create_result("[hidden]")
        );
        let create_task = |text: &str| json!({ "taskId": TEST_SECRET, "statusMessage": text, "error": { "message": text } });
        assert_eq!(
            redact_test_result("tasks/get", &create_task(TEST_SECRET)),
            create_task("[hidden]")
        );
    }

    #[test]
    fn catalog_redacts_only_distinctive_secrets() {
        let create_page = |default: &str| {
            let description = "Queries db.example, given postgres://user:password@host/database";
            let tool =
                json!({ "name": "postgres_query", "description": description, "default": default });
            json!({ "tools": [tool], "nextCursor": TEST_SECRET })
        };
        assert_eq!(
            redact_test_result("tools/list", &create_page(TEST_SECRET)),
            create_page("[hidden]")
        );
    }

    #[test]
    fn identifiers_change_only_for_generated_tokens() {
        let create_page = |identifier: &str, text: &str| {
            let properties = json!({
                identifier: { "enum": [identifier, { "a": identifier }], "title": text },
                "const": { "const": identifier, "$ref": identifier, "description": text },
                "name": { "examples": [text] },
            });
            let schema = json!({ "properties": properties, "required": ["a", identifier] });
            let tool = json!({ "name": format!("{identifier}_search"), "inputSchema": schema });
            let resource = json!({ "uri": identifier, "uriTemplate": identifier, "title": text });
            RawObject::from_value(
                &json!({ "tools": [tool], "resources": [resource], "uri": identifier }),
            )
        };
        for (secret, expected_identifier) in [
            ("elasticsearch", "elasticsearch"),
            ("customer_id", "customer_id"),
            ("sk-proj-exampleExample", "[hidden]"),
            ("9f8e7d6c5b4a/39281706f5e4d3c2b1a0", "[hidden]"),
        ] {
            let redactor = Redactor::new([secret]);
            let page = create_page(secret, secret);
            let expected = create_page(expected_identifier, "[hidden]").to_json();
            let catalog = redact_result(&redactor, ResultKind::Catalog, page.clone());
            assert_eq!(catalog.to_json(), expected);
            assert_eq!(redact_input_request(&redactor, page).to_json(), expected);
        }
    }

    #[test]
    fn redaction_preserves_other_json_bytes() {
        let parse_json = |text: String| RawObject::parse(text, 9).unwrap().to_json();
        let redactor = Redactor::new(["op/er&ator", "resource", "nested"]);
        let template = r#"{"a":[ 12345678901234567890123, 1.0e2, "\u00e9\ud800 SECRET\nested", {"SECRET" : 1, "resource": 2, "type": "resource"} ]}"#;
        let expected = parse_json(template.replace("SECRET", "[hidden]"));
        for form in ["op/er&ator", r"op\/er\u0026ator", r"op\\/er\\u0026ator", "op/er&amp;ator"] {
            let json = parse_json(template.replace("SECRET", form));
            assert_eq!(
                redact_json(&redactor, &json, RedactionScope::All).as_ref(),
                Some(&expected)
            );
        }
        assert_eq!(redact_json(&redactor, &expected, RedactionScope::All), None);
    }
}
