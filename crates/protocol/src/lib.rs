//! Raw JSON, JSON-RPC, framing, protocol versions and the `Call` object. It does no I/O.

pub mod call;
mod capabilities;
pub mod catalog;
mod client_keys;
mod envelope;
pub mod framing;
pub mod headers;
pub mod json;
mod message;
mod param_limits;

use std::fmt;

pub use capabilities::{Capabilities, ELICITATION_METHOD, LIST_ROOTS_METHOD};
pub use envelope::{Envelope, EnvelopeScanner, MessageKind};
pub use message::{
    JsonRpcPayload, Message, MessageError, RpcError, serialize_notification, serialize_request,
    serialize_response,
};
pub use param_limits::{MAX_NAME_BYTES, MemberTooLong};
use rmcp::model::Implementation;
pub use rmcp::model::{ErrorCode, TASKS_EXTENSION_ID};

use serde::{Deserialize, Serialize};

pub use crate::json::{RawJson, RawObject};

/// How deep a client's message may nest. Many servers' parsers give up soon after this.
pub const MAX_REQUEST_DEPTH: usize = 128;
/// How deep a server's message may nest. Syntax trees and page snapshots go deep.
pub const MAX_RESPONSE_DEPTH: usize = 1024;

/// Of revision 2025-11-25: the user must visit a page, and then the request may be repeated.
pub const URL_ELICITATION_REQUIRED: ErrorCode = ErrorCode(-32042);

pub const CANCELLED_METHOD: &str = "notifications/cancelled";
pub const ELICITATION_COMPLETE_METHOD: &str = "notifications/elicitation/complete";
pub const LOG_MESSAGE_METHOD: &str = "notifications/message";
pub const PROGRESS_METHOD: &str = "notifications/progress";
pub const RESOURCE_UPDATED_METHOD: &str = "notifications/resources/updated";
pub const ROOTS_CHANGED_METHOD: &str = "notifications/roots/list_changed";
pub const SUBSCRIPTION_ACKNOWLEDGED_METHOD: &str = "notifications/subscriptions/acknowledged";

/// Keys of `_meta` in the modern protocol.
pub mod meta {
    pub const PROTOCOL_VERSION: &str = "io.modelcontextprotocol/protocolVersion";
    pub const CLIENT_CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";
    pub const CLIENT_INFO: &str = "io.modelcontextprotocol/clientInfo";
    pub const SERVER_INFO: &str = "io.modelcontextprotocol/serverInfo";
    pub const LOG_LEVEL: &str = "io.modelcontextprotocol/logLevel";
    /// Of revision 2025-11-25.
    pub const RELATED_TASK: &str = "io.modelcontextprotocol/related-task";
    pub const SUBSCRIPTION_ID: &str = "io.modelcontextprotocol/subscriptionId";
}

/// A revision of MCP, oldest first. All but the last are *legacy*: they begin with `initialize`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ProtocolVersion {
    V2024_11_05,
    V2025_03_26,
    V2025_06_18,
    V2025_11_25,
    V2026_07_28,
}

impl ProtocolVersion {
    pub const MODERN: Self = Self::V2026_07_28;
    pub const LATEST_LEGACY: Self = Self::V2025_11_25;
    pub const ALL: [Self; 5] = [
        Self::V2024_11_05,
        Self::V2025_03_26,
        Self::V2025_06_18,
        Self::V2025_11_25,
        Self::V2026_07_28,
    ];

    pub fn parse(text: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|revision| revision.as_str() == text)
    }

    pub fn as_str(self) -> &'static str {
        // rmcp lists the revisions in the same order, which a test holds it to.
        rmcp::model::ProtocolVersion::KNOWN_VERSIONS[self as usize].as_str()
    }

    pub fn is_modern(self) -> bool {
        self >= Self::MODERN
    }
}

impl fmt::Display for ProtocolVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The lists whose changes a server can announce. Templates count among the resources.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ListKind {
    Tools,
    Prompts,
    Resources,
}

impl ListKind {
    pub const ALL: [Self; 3] = [Self::Tools, Self::Prompts, Self::Resources];

    pub fn get_capability_name(self) -> &'static str {
        ["tools", "prompts", "resources"][self as usize]
    }

    /// Its key in the filter of `subscriptions/listen`.
    pub fn get_filter_key(self) -> &'static str {
        ["toolsListChanged", "promptsListChanged", "resourcesListChanged"][self as usize]
    }

    pub fn get_notification_method(self) -> &'static str {
        [
            "notifications/tools/list_changed",
            "notifications/prompts/list_changed",
            "notifications/resources/list_changed",
        ][self as usize]
    }

    pub fn from_notification_method(method: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|list| list.get_notification_method() == method)
    }
}

/// The severity of a log message, least first. rmcp's own type has no order.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Debug,
    Info,
    Notice,
    Warning,
    Error,
    Critical,
    Alert,
    Emergency,
}

/// How the gateway introduces itself, to clients and to servers.
pub fn build_implementation_info() -> RawJson {
    RawJson::from_value(&Implementation::new("gateway", env!("CARGO_PKG_VERSION")))
}

pub fn build_text_block(text: &str) -> RawJson {
    RawObject::new().with_member("type", "text").with_member("text", text).into()
}

/// Takes a key out of a message's `_meta`, and `_meta` itself if nothing else is in it.
pub fn take_meta(message: &mut RawObject, key: &str) -> Option<RawJson> {
    let mut meta = message.get_object("_meta")?;
    let taken = meta.remove(key)?;
    if meta.is_empty() {
        message.remove("_meta");
    } else {
        message.set("_meta", meta);
    }
    Some(taken)
}

pub fn with_meta(message: RawObject, key: &'static str, value: impl Into<RawJson>) -> RawObject {
    let meta = message.get_object("_meta").unwrap_or_default().with_member(key, value);
    message.with_member("_meta", meta)
}

/// A tool result of one text block.
pub fn build_text_result(text: &str) -> RawObject {
    RawObject::new().with_member("content", RawJson::from_items([build_text_block(text)]))
}

/// A tool result that tells the model what went wrong, so that it can correct itself.
pub fn build_error_result(text: &str) -> RawObject {
    build_text_result(text).with_member("isError", true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn protocol_version_string_matches_variant_name() {
        for revision in ProtocolVersion::ALL {
            assert_eq!(format!("V{revision}").replace('-', "_"), format!("{revision:?}"));
        }
    }
}
