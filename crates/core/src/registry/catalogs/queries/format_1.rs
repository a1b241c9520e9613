//! Replacing format 1's fingerprints, which are unkeyed hashes of secrets. A migration step cannot
//! do that, because only the config shows which server a hash belongs to.

use std::collections::{HashMap, HashSet};

use gateway_store::StoreConnection;
use gateway_store::{QueryExecutor, Result, Store};

use crate::fingerprint::{Fingerprint, UNIDENTIFIED};

/// Matches no config. The row stays as the previous catalog, against which changed tools are
/// detected.
const SUPERSEDED: &str = "superseded";
/// Of the catalogs without a user, only a published one begins with its tools.
const PUBLISHED_DOCUMENT_PATTERN: &str = r#"{"protocolVersion":"__________","tools":%"#;

pub(crate) trait FingerprintMigration: QueryExecutor {
    /// Erases every format-1 fingerprint. `configured` has the current fingerprint of each enabled
    /// server.
    async fn migrate_fingerprints(&self, configured: &HashMap<String, Fingerprint>) -> Result<()> {
        if list_fingerprints(&mut self.readers().acquire().await?).await?.is_empty() {
            return Ok(());
        }
        let mut transaction = self.begin_access_transaction().await?;
        let mut rows = list_fingerprints(&mut transaction).await?;
        let find_match = |server: &str, stored: &str| {
            configured.get(server).filter(|fingerprint| fingerprint.matches(stored))
        };
        // Each server keeps the catalogs of its current config, or else those of its newest.
        rows.sort_by_key(|(server, stored)| find_match(server, stored).is_none());
        let mut migrated_servers = HashSet::new();
        for (server, stored) in &rows {
            if migrated_servers.insert(server) {
                let may_be_current =
                    configured.get(server).is_none_or(Fingerprint::has_credentials);
                let (personal, common) = match find_match(server, stored) {
                    Some(fingerprint) => (fingerprint.to_string(), fingerprint.to_string()),
                    None if may_be_current => (UNIDENTIFIED.into(), SUPERSEDED.into()),
                    None => (SUPERSEDED.into(), SUPERSEDED.into()),
                };
                let insert = sqlx::query(
                    "INSERT INTO catalogs
                     SELECT server, CASE WHEN scope <> '' OR document LIKE $3 THEN $4 ELSE $5 END, scope, document, read_at
                     FROM catalogs WHERE server = $1 AND fingerprint = $2 ON CONFLICT DO NOTHING",
                );
                let insert = insert.bind(server).bind(stored).bind(PUBLISHED_DOCUMENT_PATTERN);
                insert.bind(personal).bind(common).execute(&mut *transaction).await?;
            }
            let delete = sqlx::query("DELETE FROM catalogs WHERE server = $1 AND fingerprint = $2");
            delete.bind(server).bind(stored).execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }
}

impl FingerprintMigration for Store {}

/// Each server and format-1 fingerprint, newest first. No later fingerprint has 64 characters.
async fn list_fingerprints(connection: &mut StoreConnection) -> Result<Vec<(String, String)>> {
    let query = sqlx::query_as(
        "SELECT server, fingerprint FROM catalogs WHERE LENGTH(fingerprint) = 64
         GROUP BY server, fingerprint ORDER BY MAX(read_at) DESC",
    );
    Ok(query.fetch_all(connection).await?)
}
