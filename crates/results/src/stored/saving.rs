//! Writes a result to the store, within the quota.

use gateway_core::UserId;
use gateway_scheduler::offload_io;
use gateway_store::StoreError;

use super::{
    BATCH_CHUNK_COUNT, StoredResults,
    queries::{ResultQueries, ResultQuota, ResultRecord},
};

#[derive(Debug, thiserror::Error)]
pub enum SaveError {
    #[error("`results.max_bytes` or `results.max_bytes_per_user` is reached")]
    QuotaExceeded,
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl StoredResults {
    /// The row comes first, and reserves the quota. No client has its id before the last chunk is
    /// written, and after an interruption it expires.
    pub(super) async fn save_result(
        &self,
        user: &UserId,
        record: &ResultRecord,
        chunks: &[Vec<u8>],
    ) -> Result<(), SaveError> {
        let settings = self.settings.load_full();
        let quota = ResultQuota {
            max_bytes: settings.max_bytes.try_into().unwrap_or(i64::MAX),
            max_bytes_per_user: settings.max_bytes_per_user.try_into().unwrap_or(i64::MAX),
        };
        while !self.store.add_result(user, record, settings.ttl_ms.as_i64(), &quota).await? {
            self.evict_results(user, record.bytes, &quota).await?;
        }
        for (index, batch) in chunks.chunks(BATCH_CHUNK_COUNT).enumerate() {
            let insert = self.store.add_result_chunks(&record.id, index * BATCH_CHUNK_COUNT, batch);
            if let Err(error) = offload_io(insert).await {
                // If this fails too, the row expires.
                let _ = self.store.delete_result(&record.id).await;
                return Err(error.into());
            }
        }
        Ok(())
    }

    /// Deletes results of `user` until `bytes` more fit, or none if that is impossible.
    async fn evict_results(
        &self,
        user: &UserId,
        bytes: i64,
        quota: &ResultQuota,
    ) -> Result<(), SaveError> {
        let (user_bytes, total_bytes) = self.store.get_result_usage(user).await?;
        let excess_bytes =
            bytes + (user_bytes - quota.max_bytes_per_user).max(total_bytes - quota.max_bytes);
        let results = self.store.list_evictable_results(user, excess_bytes).await?;
        if results.iter().map(|(_, bytes)| bytes).sum::<i64>() < excess_bytes {
            return Err(SaveError::QuotaExceeded);
        }
        for (id, _) in results {
            self.store.delete_result(&id).await?;
        }
        Ok(())
    }
}
