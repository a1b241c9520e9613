//! Stored catalogs, by server, config fingerprint and the user whose credentials read them.

use std::collections::HashMap;

use gateway_base::time::get_unix_time_ms;
use gateway_store::StoreConnection;
use gateway_store::{QueryExecutor, Result, Store};

use crate::{UserId, fingerprint::Fingerprint};

/// Several configs may share a store and a server's name, and an edit may be undone.
const MAX_RETAINED_FINGERPRINTS: usize = 8;

fn get_catalog_scope(user: Option<&UserId>) -> &str {
    user.map_or("", UserId::as_str)
}

pub trait CatalogQueries: QueryExecutor {
    /// The newest catalog that `fingerprint` matches.
    async fn get_catalog(
        &self,
        server: &str,
        fingerprint: &Fingerprint,
        user: Option<&UserId>,
    ) -> Result<Option<String>> {
        find_newest_catalog(self, server, user, |stored| fingerprint.matches(stored)).await
    }

    /// The newest catalog under any config.
    async fn get_latest_catalog(
        &self,
        server: &str,
        user: Option<&UserId>,
    ) -> Result<Option<String>> {
        find_newest_catalog(self, server, user, |_| true).await
    }

    /// For whom there is one, and when it was read.
    async fn list_catalog_timestamps(
        &self,
        server: &str,
        fingerprint: &Fingerprint,
    ) -> Result<HashMap<Option<UserId>, i64>> {
        let rows =
            list_matching_rows(&mut self.readers().acquire().await?, server, fingerprint).await?;
        let parse_scope = |scope: &str| (!scope.is_empty()).then(|| scope.into());
        // A user's newest row comes last, and replaces the others.
        Ok(rows.iter().map(|row| (parse_scope(&row.scope), row.read_at)).collect())
    }

    /// Without a document, it is removed.
    async fn save_catalog(
        &self,
        server: &str,
        fingerprint: &Fingerprint,
        user: Option<&UserId>,
        document: Option<&str>,
    ) -> Result<()> {
        let mut transaction = self.begin_access_transaction().await?;
        let scope = get_catalog_scope(user);
        let query = sqlx::query_scalar(
            "SELECT fingerprint FROM catalogs WHERE server = $1 AND scope = $2 ORDER BY read_at DESC",
        );
        let stored: Vec<String> =
            query.bind(server).bind(scope).fetch_all(&mut *transaction).await?;
        let (replaced, others): (Vec<_>, Vec<_>) =
            stored.iter().partition(|stored| fingerprint.matches(stored));
        for stored in replaced.iter().chain(others.iter().skip(MAX_RETAINED_FINGERPRINTS - 1)) {
            delete_catalog(&mut transaction, server, stored, scope).await?;
        }
        if let Some(document) = document {
            let insert = sqlx::query("INSERT INTO catalogs VALUES ($1, $2, $3, $4, $5)");
            let insert =
                insert.bind(server).bind(fingerprint.to_string()).bind(scope).bind(document);
            insert.bind(get_unix_time_ms()).execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// Gives `fingerprint` to each catalog that it matches, so that the next edit is compared with this config.
    async fn update_catalog_fingerprints(
        &self,
        server: &str,
        fingerprint: &Fingerprint,
    ) -> Result<()> {
        let current = fingerprint.to_string();
        let rows =
            list_matching_rows(&mut self.readers().acquire().await?, server, fingerprint).await?;
        if rows.iter().all(|row| row.fingerprint == current) {
            return Ok(());
        }
        let mut transaction = self.begin_access_transaction().await?;
        let mut newest_rows = HashMap::new();
        for row in list_matching_rows(&mut transaction, server, fingerprint).await? {
            if let Some(older) = newest_rows.insert(row.scope.clone(), row) {
                delete_catalog(&mut transaction, server, &older.fingerprint, &older.scope).await?;
            }
        }
        for row in newest_rows.into_values() {
            let update = sqlx::query(
                "UPDATE catalogs SET fingerprint = $1 WHERE server = $2 AND fingerprint = $3 AND scope = $4",
            );
            let update = update.bind(&current).bind(server).bind(row.fingerprint).bind(row.scope);
            update.execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }
}

impl CatalogQueries for Store {}

struct CatalogRow {
    fingerprint: String,
    scope: String,
    read_at: i64,
}

/// Oldest first.
async fn list_matching_rows(
    connection: &mut StoreConnection,
    server: &str,
    fingerprint: &Fingerprint,
) -> Result<Vec<CatalogRow>> {
    let query = sqlx::query_as(
        "SELECT fingerprint, scope, read_at FROM catalogs WHERE server = $1 ORDER BY read_at",
    );
    let rows = query.bind(server).fetch_all(connection).await?.into_iter();
    let rows = rows.map(|(fingerprint, scope, read_at)| CatalogRow { fingerprint, scope, read_at });
    Ok(rows.filter(|row| fingerprint.matches(&row.fingerprint)).collect())
}

async fn delete_catalog(
    connection: &mut StoreConnection,
    server: &str,
    fingerprint: &str,
    scope: &str,
) -> Result<()> {
    let delete =
        sqlx::query("DELETE FROM catalogs WHERE server = $1 AND fingerprint = $2 AND scope = $3");
    delete.bind(server).bind(fingerprint).bind(scope).execute(connection).await?;
    Ok(())
}

async fn find_newest_catalog(
    store: &(impl QueryExecutor + ?Sized),
    server: &str,
    user: Option<&UserId>,
    is_match: impl Fn(&str) -> bool,
) -> Result<Option<String>> {
    // One statement, so that a concurrent change of a row's fingerprint cannot hide the row.
    let query = sqlx::query_as(
        "SELECT fingerprint, document FROM catalogs WHERE server = $1 AND scope = $2 ORDER BY read_at DESC",
    );
    let rows: Vec<(String, String)> =
        query.bind(server).bind(get_catalog_scope(user)).fetch_all(store.readers()).await?;
    Ok(rows.into_iter().find(|(stored, _)| is_match(stored)).map(|(_, document)| document))
}
