//! Opens a stored result for a caller, and loads ranges of its body.

use std::ops::Range;

use gateway_core::{CallError, Caller, RawObject};
use gateway_protocol::{ErrorCode, RpcError};
use gateway_scheduler::{offload_io, reserve_response_bytes, run_offloaded};
use gateway_store::{Store, StoreError};

use super::{
    BATCH_CHUNK_COUNT, StoredResults,
    body::{CHUNK_BYTES, Layout, restore_result},
    queries::{ResultQueries, ResultRecord},
};

pub const RESULT_ID_BYTES: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("{NOT_FOUND_MESSAGE}")]
    NotFound,
    /// The caller can no longer use the result's tool.
    #[error("{NOT_FOUND_MESSAGE}")]
    Forbidden,
    #[error("{0}")]
    InvalidArguments(String),
    #[error("The gateway's store is not available. Retry shortly.")]
    StoreUnavailable,
}

const NOT_FOUND_MESSAGE: &str =
    "There is no such stored result. It may have expired, or you can no longer use its tool.";

impl From<StoreError> for ReadError {
    fn from(error: StoreError) -> Self {
        tracing::warn!(%error, "could not read a stored result");
        Self::StoreUnavailable
    }
}

/// A stored result that the caller may read.
pub struct OpenResult {
    store: Store,
    id: String,
    pub layout: Layout,
}

impl StoredResults {
    /// The only way to read a result. It also postpones the result's expiry.
    pub(super) async fn open_result(
        &self,
        caller: &Caller,
        id: &str,
    ) -> Result<OpenResult, ReadError> {
        if id.len() != RESULT_ID_BYTES * 2 || !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(ReadError::NotFound);
        }
        let record = self.store.get_result(caller.get_user_id(), id).await?;
        let record = record.ok_or(ReadError::NotFound)?;
        if !self.can_use_tool(caller, &record).await {
            return Err(ReadError::Forbidden);
        }
        let ttl_ms = self.settings.load().ttl_ms.as_i64();
        if let Err(error) = self.store.renew_result(id, ttl_ms).await {
            tracing::warn!(%error, "could not postpone the expiry of a stored result");
        }
        let layout = serde_json::from_str(&record.layout).map_err(|_| ReadError::NotFound)?;
        Ok(OpenResult { store: self.store.clone(), id: record.id, layout })
    }

    async fn can_use_tool(&self, caller: &Caller, record: &ResultRecord) -> bool {
        let ResultRecord { server, tool, .. } = record;
        let view = self.registry.get_view(caller);
        if view
            .find_server(server)
            .is_some_and(|entry| self.registry.is_catalog_missing(caller, entry))
        {
            // After a failure the catalog is still missing, which denies access below.
            let _ = self.registry.ensure_catalog(caller, server).await;
        }
        server.is_empty() || self.registry.get_view(caller).find_target(server, tool).is_some()
    }
}

impl OpenResult {
    /// Returns the characters that lie completely within the byte range.
    pub async fn load_text(&self, range: Range<usize>) -> Result<String, ReadError> {
        reserve_response_bytes(range.len()).await;
        let indices = range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES);
        let mut chunks = Vec::new();
        for start in indices.clone().step_by(BATCH_CHUNK_COUNT) {
            let batch = start..indices.end.min(start + BATCH_CHUNK_COUNT);
            chunks.extend(offload_io(self.store.get_result_chunks(&self.id, batch)).await?);
        }
        // The result was deleted meanwhile.
        if chunks.len() != indices.len() {
            return Err(ReadError::NotFound);
        }
        run_offloaded(move || decode_chunks(&chunks, range)).await.ok_or(ReadError::NotFound)
    }

    pub async fn load_document(&self) -> Result<String, ReadError> {
        self.load_text(0..self.layout.document_bytes).await
    }

    /// Returns the result as its tool returned it.
    pub async fn load_whole_result(self) -> Result<RawObject, ReadError> {
        let body = self.load_text(0..self.layout.envelope_range.end).await?;
        run_offloaded(move || restore_result(&body, &self.layout)).await.ok_or(ReadError::NotFound)
    }
}

/// `chunks` starts with the one that has `range.start`. Returns `None` if one is corrupt.
fn decode_chunks(chunks: &[Vec<u8>], range: Range<usize>) -> Option<String> {
    let mut bytes = vec![0; chunks.len() * CHUNK_BYTES];
    for (chunk, output) in chunks.iter().zip(bytes.chunks_mut(CHUNK_BYTES)) {
        lz4_flex::block::decompress_into(chunk, output).ok()?;
    }
    bytes.drain(..range.start % CHUNK_BYTES);
    bytes.truncate(range.len());
    Some(String::from_utf8(bytes).unwrap_or_else(|error| {
        error.as_bytes().utf8_chunks().map(|chunk| chunk.valid()).collect()
    }))
}

impl From<ReadError> for CallError {
    fn from(error: ReadError) -> Self {
        let code = match error {
            ReadError::NotFound | ReadError::Forbidden => ErrorCode::RESOURCE_NOT_FOUND,
            ReadError::InvalidArguments(_) => ErrorCode::INVALID_PARAMS,
            ReadError::StoreUnavailable => ErrorCode::INTERNAL_ERROR,
        };
        RpcError::new(code, error.to_string()).into()
    }
}
