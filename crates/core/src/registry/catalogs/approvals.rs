//! Detecting changed tool definitions, and tracking which definitions are approved.

use std::sync::Arc;

use gateway_store::{Store, StoreError};

use super::{
    queries::{KnownTool, KnownToolQueries},
    redacted_approvals::approve_redacted_tools,
};
use crate::{
    audit::{AuditEntry, AuditLog, AuditOutcome, AuditPartition},
    catalog::Catalog,
    registry::server::{RegisteredServer, ToolApprovals},
};

pub(super) struct ApprovalTracker {
    pub store: Store,
    pub audit: Arc<AuditLog>,
}

impl ApprovalTracker {
    /// Loads `server.approvals`. Returns `true` if the set of approved tools has changed.
    pub async fn load_approvals(&self, server: &RegisteredServer) -> Result<bool, StoreError> {
        // Without the lock, a slow read could replace the result of a later one.
        let _guard = server.approvals_lock.lock().await;
        let mut approvals = ToolApprovals::default();
        for (hex_digest, is_approved) in self.store.list_known_tools(&server.name).await? {
            let digest: Option<[u8; 32]> = hex::FromHex::from_hex(hex_digest).ok();
            let digests =
                if is_approved { &mut approvals.approved } else { &mut approvals.pending };
            digests.extend(digest);
        }
        let approvals = Arc::new(approvals);
        Ok(server.approvals.swap(approvals.clone()).approved != approvals.approved)
    }

    /// Records the tools that are unknown, or that were changed or removed since `previous`.
    /// Returns `true` if the set of approved tools has changed.
    pub async fn record_tool_changes(
        &self,
        server: &RegisteredServer,
        catalog: &Catalog,
        previous: Option<&Catalog>,
    ) -> Result<bool, StoreError> {
        let known = server.approvals.load_full();
        let mut tools = Vec::new();
        for tool in &catalog.tools {
            let old = previous.and_then(|previous| previous.find_tool(&tool.name));
            let is_known =
                known.approved.contains(&tool.digest) || known.pending.contains(&tool.digest);
            if !is_known || old.is_some_and(|old| old.digest != tool.digest) {
                tools.push(KnownTool::from_tool(tool));
            }
        }
        for old in previous.map_or(&[][..], |previous| &previous.tools) {
            if catalog.find_tool(&old.name).is_none() {
                tools.push(KnownTool::from_removed_tool(old));
            }
        }
        if tools.is_empty() && previous.is_some() {
            return Ok(false);
        }
        let mut changed_names = self.store.record_tools(&server.name, &tools).await?;
        let redacted_names =
            approve_redacted_tools(&self.store, &server.config.load_full()).await?;
        changed_names.retain(|name| !redacted_names.contains(name));
        let have_approvals_changed = self.load_approvals(server).await?;
        if !changed_names.is_empty() {
            self.report_changes(server, format!("{:.2000}", changed_names.join(", ")));
        }
        Ok(have_approvals_changed)
    }

    fn report_changes(&self, server: &RegisteredServer, tool_names: String) {
        tracing::warn!(
            server = server.name,
            tools = tool_names,
            "its tools have changed; see `gateway approve`"
        );
        let outcome =
            if server.config.load().hold_changes { AuditOutcome::Held } else { AuditOutcome::Ok };
        let entry = AuditEntry {
            server: (&server.name).into(),
            ..AuditEntry::new("tools.changed", outcome)
        };
        self.audit.record_entry(AuditPartition::System, &entry.with_detail(tool_names));
    }
}
