//! Export and import of the whole store as rows that are independent of the engine.

use futures_util::{Stream, TryStreamExt};
use serde::{Deserialize, Serialize};
use sqlx::{Any, AssertSqlSafe, Column, Row as _, Transaction, any::AnyRow};

use crate::{
    Result, SCHEMA_VERSION, Store, StoreError, StoreLocation, executor::INCREMENT_ACCESS_VERSION,
    migrations::apply_migrations,
};

/// A table comes after those that its foreign keys reference.
pub const BACKUP_TABLES: [&str; 15] = [
    "settings",
    "users",
    "keys",
    "credentials",
    "known_tools",
    "baselines",
    "audit",
    "catalogs",
    "vectors",
    "generated_examples",
    "search_feedback",
    "tasks",
    "results",
    "result_chunks",
    "usage",
];

/// The other tables, which describe only running processes and are not copied.
const TRANSIENT_TABLES: &[&str] = &[
    "access_version",
    "processes",
    "replica_assignments",
    "server_commands",
    "form_submissions",
    "pending_secrets",
];

/// The tables in a backup of `schema_version`. A migration that adds, drops or renames one of
/// [`BACKUP_TABLES`] adds an arm with the previous list.
fn get_backup_tables(schema_version: i64) -> &'static [&'static str] {
    match schema_version {
        1 => &[
            "settings",
            "users",
            "keys",
            "credentials",
            "known_tools",
            "baselines",
            "audit",
            "catalogs",
            "vectors",
            "lessons",
            "tasks",
            "usage",
        ],
        _ => &BACKUP_TABLES,
    }
}

/// Values by column name. NULL columns are omitted.
pub type BackupRow = std::collections::BTreeMap<String, ColumnValue>;

#[derive(Deserialize, Serialize)]
#[serde(untagged)]
pub enum ColumnValue {
    Number(i64),
    Text(String),
    Bytes { hex: String },
}

/// A consistent snapshot of the store.
pub struct StoreExport(Transaction<'static, Any>);

/// An import transaction, which is invisible to other connections until [`Self::commit`].
pub struct StoreImport {
    transaction: Transaction<'static, Any>,
    /// The version of the rows, and of the tables until the commit.
    schema_version: i64,
}

impl Store {
    pub async fn begin_export(&self, location: &StoreLocation) -> Result<StoreExport> {
        let begin_statement = match location {
            StoreLocation::Sqlite(_) => "BEGIN",
            StoreLocation::Postgres(_) => "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
        };
        Ok(StoreExport(self.readers.unlimited.begin_with(begin_statement).await?))
    }

    /// Begins an import of rows of `schema_version`, which is at least 1. Returns `None` if the
    /// store is not empty.
    pub async fn begin_import(&self, schema_version: i64) -> Result<Option<StoreImport>> {
        if schema_version > SCHEMA_VERSION {
            return Err(StoreError::UnsupportedSchemaVersion {
                found: schema_version,
                known: SCHEMA_VERSION,
            });
        }
        let mut transaction = self.writer.unlimited.begin().await?;
        sqlx::query(INCREMENT_ACCESS_VERSION).execute(&mut *transaction).await?;
        sqlx::query(
            "DELETE FROM users WHERE id = 'admin' AND id NOT IN (SELECT user_id FROM keys)",
        )
        .execute(&mut *transaction)
        .await?;
        for table in BACKUP_TABLES {
            let query = sqlx::query(AssertSqlSafe(format!("SELECT 1 FROM {table} LIMIT 1")));
            if query.fetch_optional(&mut *transaction).await?.is_some() {
                return Ok(None);
            }
        }
        let mut import = StoreImport { transaction, schema_version };
        if schema_version < SCHEMA_VERSION {
            import.recreate_tables().await?;
        }
        Ok(Some(import))
    }
}

impl StoreExport {
    pub fn stream_rows(&mut self, table: &'static str) -> impl Stream<Item = Result<BackupRow>> {
        sqlx::query(AssertSqlSafe(format!("SELECT * FROM {table}")))
            .fetch(&mut *self.0)
            .map_ok(|row| decode_backup_row(&row))
            .err_into()
    }
}

fn decode_backup_row(row: &AnyRow) -> BackupRow {
    row.columns()
        .iter()
        .filter_map(|column| Some((column.name().into(), decode_column(row, column.ordinal())?)))
        .collect()
}

/// Returns `None` for NULL.
fn decode_column(row: &AnyRow, index: usize) -> Option<ColumnValue> {
    if let Ok(number) = row.try_get::<Option<i64>, _>(index) {
        return number.map(ColumnValue::Number);
    }
    if let Ok(text) = row.try_get::<Option<String>, _>(index) {
        return text.map(ColumnValue::Text);
    }
    Some(ColumnValue::Bytes { hex: hex::encode(row.get::<Vec<u8>, _>(index)) })
}

impl StoreImport {
    /// Replaces the empty tables with those of `self.schema_version`, so that the rows pass through
    /// the same migrations as a store of that version. Both engines roll this back with the
    /// transaction.
    async fn recreate_tables(&mut self) -> Result<()> {
        for table in TRANSIENT_TABLES.iter().chain(BACKUP_TABLES.iter().rev()) {
            self.execute_statement(format!("DROP TABLE {table}")).await?;
        }
        apply_migrations(&mut self.transaction, 0, self.schema_version).await?;
        // The backup includes the rows that migrations insert, such as the admin user.
        for table in get_backup_tables(self.schema_version).iter().rev() {
            self.execute_statement(format!("DELETE FROM {table}")).await?;
        }
        Ok(())
    }

    async fn execute_statement(&mut self, statement: String) -> Result<()> {
        sqlx::raw_sql(AssertSqlSafe(statement)).execute(&mut *self.transaction).await?;
        Ok(())
    }

    pub async fn insert_row(&mut self, table: &str, row: BackupRow) -> Result<()> {
        let build_row_error = || StoreError::from(sqlx::Error::Protocol("a row is damaged".into()));
        let is_identifier =
            |name: &String| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if !get_backup_tables(self.schema_version).contains(&table)
            || !row.keys().all(is_identifier)
        {
            return Err(build_row_error());
        }
        let columns: Vec<_> = row.keys().map(String::as_str).collect();
        let placeholders: Vec<_> = (1..=row.len()).map(|index| format!("${index}")).collect();
        let mut insert = sqlx::query(AssertSqlSafe(format!(
            "INSERT INTO {table} ({}) VALUES ({})",
            columns.join(", "),
            placeholders.join(", ")
        )));
        for value in row.into_values() {
            insert = match value {
                ColumnValue::Number(number) => insert.bind(number),
                ColumnValue::Text(text) => insert.bind(text),
                ColumnValue::Bytes { hex } => {
                    insert.bind(hex::decode(hex).map_err(|_| build_row_error())?)
                }
            };
        }
        Ok(insert.execute(&mut *self.transaction).await.map(drop)?)
    }

    /// Migrates the rows to [`SCHEMA_VERSION`], and commits them.
    pub async fn commit(mut self) -> Result<()> {
        apply_migrations(&mut self.transaction, self.schema_version, SCHEMA_VERSION).await?;
        Ok(self.transaction.commit().await?)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use sqlx::{AnyConnection, Connection};

    use super::*;

    #[tokio::test]
    async fn every_table_is_copied_or_transient() {
        sqlx::any::install_default_drivers();
        let mut connection = AnyConnection::connect("sqlite::memory:").await.unwrap();
        apply_migrations(&mut connection, 0, SCHEMA_VERSION).await.unwrap();
        let query = sqlx::query_scalar("SELECT name FROM sqlite_master WHERE type = 'table'");
        let actual: Vec<String> = query.fetch_all(&mut connection).await.unwrap();
        let expected: BTreeSet<_> = BACKUP_TABLES.iter().chain(TRANSIENT_TABLES).copied().collect();
        assert_eq!(actual.iter().map(String::as_str).collect::<BTreeSet<_>>(), expected);
    }
}
