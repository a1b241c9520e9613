//! The `generated_examples` table: what the example generator wrote for each tool definition.

use std::collections::HashMap;

use gateway_core::server::ServerConfig;
use gateway_store::{QueryExecutor, Result, Store};

/// Example requests by the hash of their tool's definition.
pub type ExamplesByHash = HashMap<String, Vec<String>>;

pub trait GeneratedExampleQueries: QueryExecutor {
    async fn load_generated_examples(&self, server_name: &str) -> Result<ExamplesByHash> {
        let query = sqlx::query_as::<_, (String, String)>(
            "SELECT definition_sha256, requests FROM generated_examples WHERE server = $1",
        );
        let rows = query.bind(server_name).fetch_all(self.readers()).await?.into_iter();
        Ok(rows.map(|(hash, text)| (hash, text.lines().map(String::from).collect())).collect())
    }

    async fn save_generated_examples(
        &self,
        server: &ServerConfig,
        definition_hash: &str,
        requests: &[String],
    ) -> Result<()> {
        sqlx::query(
            "INSERT INTO generated_examples VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
        )
        .bind(&server.name)
        .bind(definition_hash)
        .bind(requests.join("\n"))
        .bind(i64::from(server.requires_user_credential()))
        .execute(self.writer())
        .await?;
        Ok(())
    }
}

impl GeneratedExampleQueries for Store {}
