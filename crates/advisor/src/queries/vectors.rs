//! Stored embeddings, by model and by the hash of their text.

use std::collections::HashMap;

use gateway_store::{QueryExecutor, Result, Store};
use sqlx::AssertSqlSafe;

/// Well below either engine's limit on bind parameters.
const MAX_KEYS_PER_QUERY: usize = 500;

pub trait VectorQueries: QueryExecutor {
    async fn load_vectors(
        &self,
        model: &str,
        text_hashes: &[&str],
    ) -> Result<HashMap<String, Vec<f32>>> {
        let mut vectors = HashMap::new();
        for hashes in text_hashes.chunks(MAX_KEYS_PER_QUERY) {
            let placeholders: Vec<_> =
                (0..hashes.len()).map(|index| format!("${}", index + 2)).collect();
            let sql = format!(
                "SELECT text_sha256, vector FROM vectors WHERE model = $1 AND text_sha256 IN ({})",
                placeholders.join(",")
            );
            let query = sqlx::query_as::<_, (String, Vec<u8>)>(AssertSqlSafe(sql))
                .persistent(false)
                .bind(model);
            let rows = hashes
                .iter()
                .fold(query, |query, hash| query.bind(*hash))
                .fetch_all(self.readers())
                .await?;
            for (hash, bytes) in rows {
                vectors.insert(hash, decode_vector(&bytes));
            }
        }
        Ok(vectors)
    }

    async fn save_vectors(&self, model: &str, vectors: &[(&str, &[f32])]) -> Result<()> {
        let mut transaction = self.writer().begin().await?;
        for (hash, vector) in vectors {
            sqlx::query("INSERT INTO vectors VALUES ($1, $2, $3) ON CONFLICT DO NOTHING")
                .bind(model)
                .bind(*hash)
                .bind(encode_vector(vector))
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }
}

impl VectorQueries for Store {}

pub(super) fn encode_vector(vector: &[f32]) -> Vec<u8> {
    vector.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub(super) fn decode_vector(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}
