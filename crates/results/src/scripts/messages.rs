//! The messages between the gateway and an engine: one JSON object on each line.
//!
//! The gateway sends an [`EngineConfig`], and then [`GatewayMessage`]s. It does not trust what the
//! engine sends, because a script could exploit a memory error in QuickJS.

use std::time::Duration;

use bytes::Bytes;
use gateway_base::time::Millis;
use gateway_core::{RawJson, RawObject};
use gateway_protocol::{
    MAX_REQUEST_DEPTH, MAX_RESPONSE_DEPTH, framing::replace_line_breaks, json::JsonError,
};
use serde::{Deserialize, Serialize};

/// The argument that makes the gateway's binary run as an engine, and the name of that process.
pub const ENGINE_PROCESS_NAME: &str = "mcp-script";
/// The total of a script's log lines, each counted with [`LOG_LINE_OVERHEAD_BYTES`].
pub const MAX_LOG_BYTES: usize = 1 << 20;
/// Bounds the number of log lines.
pub const LOG_LINE_OVERHEAD_BYTES: usize = 32;
pub const MAX_TOOL_NAME_BYTES: usize = 512;
pub const MAX_ERROR_BYTES: usize = 16 << 10;

#[derive(Deserialize, Serialize)]
pub struct EngineConfig {
    pub code: String,
    pub cpu_ms: u64,
    pub max_memory_bytes: usize,
    pub max_calls: usize,
    pub concurrent_calls: usize,
    pub requires_sandbox: bool,
    pub search_tool_name: String,
    pub read_result_tool_name: String,
}

/// Calls are identified by their index, in the order in which the engine sent them.
pub enum GatewayMessage {
    /// A tool's result, or the message of a call that has none.
    Response {
        call_index: usize,
        result: Result<RawObject, String>,
    },
    TimerExpired,
}

pub enum EngineMessage {
    Call {
        name: String,
        arguments: RawObject,
    },
    /// Requests a [`GatewayMessage::TimerExpired`], in place of any earlier request.
    SetTimer(Duration),
    Log(String),
    /// The response to this call arrived after the script's function had returned.
    Unawaited {
        call_index: usize,
    },
    Finished(ScriptOutcome),
}

#[derive(Default)]
pub struct ScriptOutcome {
    /// The text of the return value, as a JSON string.
    pub value: Option<RawJson>,
    pub error: Option<String>,
    /// Calls that were still waiting for `scripts.concurrent_calls`.
    pub queued_call_count: u64,
    pub pending_timer_count: u64,
    pub is_log_truncated: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum MessageError {
    #[error(transparent)]
    Json(#[from] JsonError),
    #[error("a member is missing or invalid")]
    InvalidMember,
}

impl ScriptOutcome {
    pub fn from_error(error: impl Into<String>) -> Self {
        Self { error: Some(error.into()), ..Self::default() }
    }
}

pub fn describe_cpu_limit(limit: Millis) -> String {
    format!("It used more than {limit} of CPU time (`scripts.cpu_ms`).")
}

impl EngineConfig {
    pub fn to_line(&self) -> Bytes {
        encode_line(&RawObject::from_value(self))
    }
}

impl GatewayMessage {
    pub fn into_line(self) -> Bytes {
        let Self::Response { call_index, result } = self else {
            return encode_line(&RawObject::new());
        };
        let message = RawObject::new().with_member("callIndex", call_index as u64);
        encode_line(&match result {
            Ok(result) => message.with_member("result", result),
            Err(error) => message.with_member("error", error),
        })
    }

    pub fn parse(line: Vec<u8>) -> Result<Self, MessageError> {
        let message = RawObject::parse(line, MAX_RESPONSE_DEPTH + 1)?;
        let Some(call_index) = message.decode_member("callIndex") else {
            return Ok(Self::TimerExpired);
        };
        let result = match message.decode_member("error") {
            Some(error) => Err(error),
            None => Ok(message.get_object("result").ok_or(MessageError::InvalidMember)?),
        };
        Ok(Self::Response { call_index, result })
    }
}

impl EngineMessage {
    pub fn into_line(self) -> Bytes {
        let create_message = |kind: &str| RawObject::new().with_member("type", kind);
        encode_line(&match self {
            Self::Call { name, arguments } => {
                create_message("call").with_member("name", name).with_member("arguments", arguments)
            }
            Self::SetTimer(delay) => {
                create_message("setTimer").with_member("ms", delay.as_millis() as u64)
            }
            Self::Log(text) => create_message("log").with_member("text", text),
            Self::Unawaited { call_index } => {
                create_message("unawaited").with_member("callIndex", call_index as u64)
            }
            Self::Finished(outcome) => create_message("finished")
                .with_optional_member("value", outcome.value)
                .with_optional_member("error", outcome.error)
                .with_member("queuedCallCount", outcome.queued_call_count)
                .with_member("pendingTimerCount", outcome.pending_timer_count)
                .with_member("isLogTruncated", outcome.is_log_truncated),
        })
    }

    /// The cost is linear in the size of `line`.
    pub fn parse(line: Bytes) -> Result<Self, MessageError> {
        let message = RawObject::parse(line, MAX_REQUEST_DEPTH + 1)?;
        Self::from_object(&message).ok_or(MessageError::InvalidMember)
    }

    fn from_object(message: &RawObject) -> Option<Self> {
        let get_text = |key, max_bytes| {
            message.decode_member(key).filter(|text: &String| text.len() <= max_bytes)
        };
        Some(match &*message.get_str("type")? {
            "call" => Self::Call {
                name: get_text("name", MAX_TOOL_NAME_BYTES)?,
                arguments: message.get_object("arguments")?,
            },
            "setTimer" => Self::SetTimer(Millis(message.decode_member("ms")?).get()),
            "log" => Self::Log(get_text("text", MAX_LOG_BYTES)?),
            "unawaited" => Self::Unawaited { call_index: message.decode_member("callIndex")? },
            "finished" => Self::Finished(ScriptOutcome {
                value: match message.get("value") {
                    Some(value) => Some(value.as_str().map(|_| value.clone())?),
                    None => None,
                },
                error: match message.get("error") {
                    Some(_) => Some(get_text("error", MAX_ERROR_BYTES)?),
                    None => None,
                },
                queued_call_count: message.decode_member("queuedCallCount")?,
                pending_timer_count: message.decode_member("pendingTimerCount")?,
                is_log_truncated: message.is_true("isLogTruncated"),
            }),
            _ => return None,
        })
    }
}

fn encode_line(message: &RawObject) -> Bytes {
    let line = replace_line_breaks(message.to_json().as_text().into());
    (line + "\n").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn malformed_engine_messages_are_rejected() {
        let long_name = "n".repeat(MAX_TOOL_NAME_BYTES + 1);
        let counts = r#""queuedCallCount":0,"pendingTimerCount":0"#;
        for line in [
            "[]".into(),
            r#"{"type":"other"}"#.into(),
            r#"{"type":"call","name":"a","arguments":[]}"#.into(),
            format!(r#"{{"type":"call","name":"{long_name}","arguments":{{}}}}"#),
            r#"{"type":"setTimer","ms":-1}"#.into(),
            format!(r#"{{"type":"finished","value":{{}},{counts}}}"#),
            format!(r#"{{"type":"finished","error":1,{counts}}}"#),
        ] {
            assert!(EngineMessage::parse(line.clone().into()).is_err(), "{line}");
        }
    }

    #[test]
    fn formatted_result_is_sent_on_one_line() {
        let result = RawObject::parse("{\"a\": [\r\n1\n]}", 2).unwrap();
        let line = GatewayMessage::Response { call_index: 3, result: Ok(result) }.into_line();
        assert_eq!(line, "{\"callIndex\":3,\"result\":{\"a\":[  1 ]}}\n");
    }
}
