//! Keeps a tool approved when only redaction has changed its definition.
//!
//! A definition can have been approved unredacted: by release 0.1.0, or before one of its values
//! became a secret.

use gateway_protocol::{MAX_RESPONSE_DEPTH, RawObject};
use gateway_store::{Store, StoreError};

use super::queries::{KnownToolQueries, ToolChange};
use crate::{catalog::Tool, redaction::messages::redact_tool_definition, server::ServerConfig};

/// Approves each pending change that is the redacted form of its tool's latest approved definition.
/// Returns the names of those tools.
pub(super) async fn approve_redacted_tools(
    store: &Store,
    server: &ServerConfig,
) -> Result<Vec<String>, StoreError> {
    let mut digests = Vec::new();
    let mut tool_names = Vec::new();
    for change in store.list_tool_changes().await? {
        if change.server == server.name
            && compute_redacted_digest(server, &change).as_ref() == Some(&change.current.digest)
        {
            digests.push(change.current.digest);
            tool_names.push(change.current.name);
        }
    }
    if !digests.is_empty() {
        store.approve_tools(&server.name, &digests).await?;
    }
    Ok(tool_names)
}

/// `None` if the tool has no approved definition, or if that holds no secret.
fn compute_redacted_digest(server: &ServerConfig, change: &ToolChange) -> Option<String> {
    let approved =
        RawObject::parse(change.previous_definition.clone()?, MAX_RESPONSE_DEPTH).ok()?;
    let redacted = redact_tool_definition(&server.redactor, &approved.to_json())?;
    Some(hex::encode(Tool::parse(&redacted, 0).ok()?.digest))
}
