//! Appends a tool's schema to the error with which its server rejects the arguments. The model may
//! have seen only the tool's signature or name.

use std::sync::Arc;

use gateway_core::{
    Call, CallError, CallResult, CallTarget, Invocation, Layer, LayerStack, RawJson, catalog::Tool,
};
use gateway_protocol::{ErrorCode, build_text_block};

/// MCP has no code for an argument error in a tool result. These occur in the messages of the
/// TypeScript, Python, Go and Rust SDKs, and in most messages that servers write themselves.
const ARGUMENT_ERROR_MARKERS: [&str; 6] =
    ["-32602", "argument", "parameter", "required", "unmarshal", "validation"];
/// A larger error is the tool's own output, and is not inspected.
const MAX_INSPECTED_BYTES: usize = 16 << 10;

/// It runs after promotion, so the error of a task has the schema too.
pub struct ArgumentErrorLayer;

impl Layer for ArgumentErrorLayer {
    fn call(self: Arc<Self>, invocation: Invocation, inner: LayerStack) -> Call {
        match &invocation.target {
            CallTarget::Upstream(target) if invocation.is_generic_call => {
                let tool = target.tool.clone();
                inner.call(invocation).map(move |result| append_schema(result, &tool))
            }
            _ => inner.call(invocation),
        }
    }
}

pub fn describe_schema(tool: &Tool) -> String {
    format!("The schema of `arguments` is {}", tool.input_schema.as_text())
}

fn append_schema(result: CallResult, tool: &Tool) -> CallResult {
    match result {
        Err(CallError::Rpc(error)) if error.get_code() == Some(ErrorCode::INVALID_PARAMS) => {
            let message = format!("{}\n{}", error.get_message(), describe_schema(tool));
            Err(error.with_member("message", message).into())
        }
        Ok(mut result) if result.is_true("isError") => {
            let content = result.get("content").filter(|content| is_argument_error(content));
            if let Some(mut blocks) = content.and_then(RawJson::as_array) {
                blocks.push(build_text_block(&describe_schema(tool)));
                result.set("content", RawJson::from_items(blocks));
            }
            Ok(result)
        }
        other => other,
    }
}

fn is_argument_error(content: &RawJson) -> bool {
    let text = content.as_text();
    text.len() <= MAX_INSPECTED_BYTES && {
        let text = text.to_ascii_lowercase();
        ARGUMENT_ERROR_MARKERS.iter().any(|marker| text.contains(marker))
    }
}

#[cfg(test)]
mod tests {
    use gateway_protocol::{RpcError, build_error_result, build_text_result};
    use serde_json::json;

    use super::*;

    #[test]
    fn only_argument_errors_get_the_schema() {
        let definition = json!({ "name": "t", "inputSchema": { "required": ["path"] } });
        let tool = Tool::parse(&definition.into(), 0).unwrap();
        let has_schema = |result| match append_schema(result, &tool) {
            Ok(result) => result.to_json().as_text().contains("The schema of"),
            Err(error) => error.to_string().contains("The schema of"),
        };
        assert!(has_schema(Err(RpcError::invalid_params("missing field `path`").into())));
        assert!(has_schema(Ok(build_error_result("1 Validation error for t"))));
        assert!(!has_schema(Ok(build_error_result("No such file"))));
        assert!(!has_schema(Ok(build_text_result("Approval is required"))));
        assert!(!has_schema(Err(RpcError::method_not_found("tools/call").into())));
    }
}
