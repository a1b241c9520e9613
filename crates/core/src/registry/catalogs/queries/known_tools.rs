//! The definitions of tools that the operator has accepted, and those that wait for that.

use gateway_base::time::get_unix_time_ms;
use gateway_store::{QueryExecutor, Result, Store};

use crate::catalog::Tool;

/// A server that invents tools without end must not fill the store.
const MAX_CHANGES_PER_SERVER: i64 = 10_000;

pub struct KnownTool {
    pub digest: String,
    pub name: String,
    /// Empty for a tool that was removed.
    pub definition: String,
}

impl KnownTool {
    pub fn from_tool(tool: &Tool) -> Self {
        // PostgreSQL cannot store a NUL, which a definition's JSON has only in escaped form.
        let name = tool.name.replace(char::is_control, " ");
        Self {
            digest: hex::encode(tool.digest),
            name,
            definition: tool.definition.to_json().as_text().into(),
        }
    }

    pub fn from_removed_tool(tool: &Tool) -> Self {
        let Self { digest, name, .. } = Self::from_tool(tool);
        Self { digest: format!("without {digest}"), name, definition: String::new() }
    }
}

pub struct ToolChange {
    pub server: String,
    pub current: KnownTool,
    /// The definition that was last approved under this name.
    pub previous_definition: Option<String>,
    pub detected_at: i64,
}

impl ToolChange {
    pub fn get_kind(&self) -> &'static str {
        match self.previous_definition {
            _ if self.current.definition.is_empty() => "removed",
            Some(_) => "changed",
            None => "new",
        }
    }
}

pub trait KnownToolQueries: QueryExecutor {
    /// Each digest, and whether it is approved.
    async fn list_known_tools(&self, server: &str) -> Result<Vec<(String, bool)>> {
        let query = sqlx::query_as("SELECT digest, is_approved FROM known_tools WHERE server = $1");
        let rows: Vec<(String, i64)> = query.bind(server).fetch_all(self.readers()).await?;
        Ok(rows.into_iter().map(|(digest, is_approved)| (digest, is_approved != 0)).collect())
    }

    /// Each server and tool that anybody was ever listed.
    async fn list_known_tool_names(&self) -> Result<Vec<(String, String)>> {
        Ok(sqlx::query_as("SELECT DISTINCT server, tool FROM known_tools")
            .fetch_all(self.readers())
            .await?)
    }

    /// A server's first list counts as approved. No later one does, whatever its config.
    /// Returns the names of the tools that are changes: unknown, or back at a definition that a newer one had replaced.
    async fn record_tools(&self, server: &str, tools: &[KnownTool]) -> Result<Vec<String>> {
        let mut transaction = self.begin_access_transaction().await?;
        let baseline = sqlx::query("INSERT INTO baselines VALUES ($1) ON CONFLICT DO NOTHING");
        let is_first = baseline.bind(server).execute(&mut *transaction).await?.rows_affected() > 0;
        let mut changed = Vec::new();
        for KnownTool { digest, name, definition } in tools {
            let insert = sqlx::query(
                "INSERT INTO known_tools VALUES ($1, $2, $3, $4, $5, $6)
                 ON CONFLICT (server, digest) DO UPDATE SET is_approved = $5, seen_at = $6
                 WHERE known_tools.is_approved = 1 AND EXISTS (SELECT 1 FROM known_tools newer
                     WHERE newer.server = $1 AND newer.tool = $3 AND newer.is_approved = 1 AND newer.seen_at > known_tools.seen_at)",
            );
            let insert = insert.bind(server).bind(digest).bind(name).bind(definition);
            let added = insert
                .bind(i64::from(is_first))
                .bind(get_unix_time_ms())
                .execute(&mut *transaction)
                .await?;
            changed.extend((added.rows_affected() > 0 && !is_first).then(|| name.clone()));
        }
        let prune = sqlx::query(
            "DELETE FROM known_tools WHERE server = $1 AND is_approved = 0 AND digest NOT IN
             (SELECT digest FROM known_tools WHERE server = $1 AND is_approved = 0 ORDER BY seen_at DESC LIMIT $2)",
        );
        prune.bind(server).bind(MAX_CHANGES_PER_SERVER).execute(&mut *transaction).await?;
        transaction.commit().await?;
        Ok(changed)
    }

    async fn list_tool_changes(&self) -> Result<Vec<ToolChange>> {
        let query = sqlx::query_as(
            "SELECT server, digest, tool, definition, seen_at,
                 (SELECT old.definition FROM known_tools old
                  WHERE old.server = change.server AND old.tool = change.tool AND old.is_approved = 1
                  ORDER BY old.seen_at DESC LIMIT 1)
             FROM known_tools change WHERE is_approved = 0 ORDER BY server, tool, seen_at",
        );
        let change = |(server, digest, name, definition, seen_at, before)| ToolChange {
            server,
            current: KnownTool { digest, name, definition },
            previous_definition: before,
            detected_at: seen_at,
        };
        Ok(query.fetch_all(self.readers()).await?.into_iter().map(change).collect())
    }

    /// By digest, so that nothing is approved that the operator was not shown.
    async fn approve_tools(&self, server: &str, digests: &[String]) -> Result<()> {
        let mut transaction = self.begin_access_transaction().await?;
        for digest in digests {
            for statement in [
                "DELETE FROM known_tools WHERE server = $1 AND digest = $2 AND definition = ''",
                "UPDATE known_tools SET is_approved = 1 WHERE server = $1 AND digest = $2",
            ] {
                sqlx::query(statement).bind(server).bind(digest).execute(&mut *transaction).await?;
            }
        }
        Ok(transaction.commit().await?)
    }
}

impl KnownToolQueries for Store {}
