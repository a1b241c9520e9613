//! The `search_feedback` table: each user's relevance feedback, without any query text.

use gateway_base::time::get_unix_time_ms;
use gateway_core::UserId;
use gateway_store::{QueryExecutor, Result, Store};
use sqlx::{FromRow, Row, any::AnyRow};

use super::vectors::{decode_vector, encode_vector};

/// The sum and count of the embeddings of the queries that led to a call of `tool`.
pub struct SearchFeedback {
    pub server: String,
    pub tool: String,
    pub vector_sum: Vec<f32>,
    pub search_count: i64,
}

impl FromRow<'_, AnyRow> for SearchFeedback {
    fn from_row(row: &AnyRow) -> sqlx::Result<Self> {
        Ok(Self {
            server: row.try_get("server")?,
            tool: row.try_get("tool")?,
            vector_sum: decode_vector(&row.try_get::<Vec<u8>, _>("vector_sum")?),
            search_count: row.try_get("searches")?,
        })
    }
}

pub trait SearchFeedbackQueries: QueryExecutor {
    /// Returns a value that changes whenever the feedback of `user` changes.
    async fn get_search_feedback_version(&self, user: &UserId, model: &str) -> Result<(i64, i64)> {
        let query = sqlx::query_as(
            "SELECT CAST(COALESCE(SUM(searches), 0) AS BIGINT), COALESCE(MAX(updated_at), 0)
             FROM search_feedback WHERE user_id = $1 AND model = $2",
        );
        Ok(query.bind(user.as_str()).bind(model).fetch_one(self.readers()).await?)
    }

    async fn list_search_feedback(
        &self,
        user: &UserId,
        model: &str,
    ) -> Result<Vec<SearchFeedback>> {
        let query = sqlx::query_as(
            "SELECT server, tool, vector_sum, searches FROM search_feedback WHERE user_id = $1 AND model = $2",
        );
        Ok(query.bind(user.as_str()).bind(model).fetch_all(self.readers()).await?)
    }

    async fn get_search_feedback(
        &self,
        user: &UserId,
        model: &str,
        server: &str,
        tool: &str,
    ) -> Result<Option<SearchFeedback>> {
        let query = sqlx::query_as(
            "SELECT server, tool, vector_sum, searches FROM search_feedback WHERE user_id = $1 AND model = $2 AND server = $3 AND tool = $4",
        );
        Ok(query
            .bind(user.as_str())
            .bind(model)
            .bind(server)
            .bind(tool)
            .fetch_optional(self.readers())
            .await?)
    }

    async fn save_search_feedback(
        &self,
        user: &UserId,
        model: &str,
        feedback: &SearchFeedback,
    ) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO search_feedback VALUES ($1, $2, $3, $4, $5, $6, $7)
             ON CONFLICT (user_id, model, server, tool) DO UPDATE SET searches = $5, updated_at = $6, vector_sum = $7",
        );
        let query =
            query.bind(user.as_str()).bind(model).bind(&feedback.server).bind(&feedback.tool);
        query
            .bind(feedback.search_count)
            .bind(get_unix_time_ms())
            .bind(encode_vector(&feedback.vector_sum))
            .execute(self.writer())
            .await?;
        Ok(())
    }

    /// Deletes the feedback of `user`, or of all users if it is `None`, and returns the row count.
    async fn delete_search_feedback(&self, user: Option<&UserId>) -> Result<u64> {
        let query = sqlx::query("DELETE FROM search_feedback WHERE $1 = '' OR user_id = $1")
            .bind(user.map_or("", UserId::as_str));
        Ok(query.execute(self.writer()).await?.rows_affected())
    }
}

impl SearchFeedbackQueries for Store {}
