//! A search engine that the gateway indexes with the offline provider's servers and their vectors.

use std::{collections::HashMap, sync::Arc, time::Duration};

use gateway_base::compute_sha256_hex;
use gateway_core::BoxFuture;

use crate::{
    embedding::Embedder,
    servers::{
        ProviderResponse, ServerCandidate, ServerProvider, ServerQuery, list::ListProvider,
        refreshing_cache::RefreshingCache,
    },
};

const DOCUMENTS_PER_WRITE: usize = 200;

/// Which model's vectors an index holds. Each has an index of its own, so that they never mix.
#[derive(Clone)]
pub struct EmbeddingSpace {
    suffix: String,
    pub dimensions: usize,
}

/// The name of the index or table for this space, or for no vectors at all.
pub fn format_index_name(stem: &str, space: Option<&EmbeddingSpace>) -> String {
    format!("{stem}{}", space.map_or("", |space| &space.suffix))
}

pub struct IndexDocument<'a> {
    /// A hash, because engines restrict the characters of an id.
    pub id: String,
    pub digest: String,
    pub server: &'a ServerCandidate,
    pub vector: Option<&'a [f32]>,
}

/// A whole server, as the text that an engine keeps beside what it searches.
pub fn serialize_record(server: &ServerCandidate) -> String {
    serde_json::json!(server).to_string()
}

/// Others can write to the engine too, so a record is untrusted input.
pub fn parse_record(record: &str) -> Option<ServerCandidate> {
    serde_json::from_str::<ServerCandidate>(record).ok()?.into_sanitized()
}

/// A server that an engine found, with its cosine or its text score from 0 to 1.
pub type ScoredCandidate = (ServerCandidate, f32);

pub trait SearchBackend: Send + Sync + 'static {
    /// Creates the index if it is missing, and returns the digests of the gateway's documents by
    /// id.
    fn open_index(
        &self,
        space: Option<&EmbeddingSpace>,
    ) -> impl Future<Output = Result<HashMap<String, String>, String>> + Send;
    fn write_documents(
        &self,
        space: Option<&EmbeddingSpace>,
        documents: &[IndexDocument<'_>],
    ) -> impl Future<Output = Result<(), String>> + Send;
    fn delete_documents(
        &self,
        space: Option<&EmbeddingSpace>,
        ids: &[String],
    ) -> impl Future<Output = Result<(), String>> + Send;
    fn search_by_keywords(
        &self,
        space: Option<&EmbeddingSpace>,
        query: &ServerQuery,
    ) -> impl Future<Output = Result<Vec<ScoredCandidate>, String>> + Send;
    fn search_by_vector(
        &self,
        space: &EmbeddingSpace,
        query: &ServerQuery,
        vector: &[f32],
    ) -> impl Future<Output = Result<Vec<ScoredCandidate>, String>> + Send;
}

pub struct IndexedProvider<E> {
    backend: Arc<E>,
    source: Arc<ListProvider>,
    embedder: Option<Arc<Embedder>>,
    sync_cache: RefreshingCache<Option<EmbeddingSpace>>,
}

impl<E: SearchBackend> IndexedProvider<E> {
    pub fn new(
        engine: E,
        source: Arc<ListProvider>,
        embedder: Option<Arc<Embedder>>,
        freshness: Duration,
    ) -> Self {
        Self {
            backend: Arc::new(engine),
            source,
            embedder,
            sync_cache: RefreshingCache::new(freshness),
        }
    }

    async fn ensure_index_synced(
        &self,
    ) -> Result<(Arc<Option<EmbeddingSpace>>, Option<String>), String> {
        self.sync_cache
            .get_or_load(|_| {
                sync_index(self.backend.clone(), self.source.clone(), self.embedder.clone())
            })
            .await
    }
}

/// Writes only what has changed.
async fn sync_index(
    engine: Arc<impl SearchBackend>,
    source: Arc<ListProvider>,
    embedder: Option<Arc<Embedder>>,
) -> Result<Option<EmbeddingSpace>, String> {
    let list = source.get_embedded_list().await?;
    let model = match &embedder {
        Some(embedder) => embedder.get_model_id().await,
        None => None,
    };
    let dimensions = list.passages.iter().find_map(|passage| passage.vector()).map(<[f32]>::len);
    let space = model
        .zip(dimensions)
        .map(|(model, dimensions)| EmbeddingSpace { suffix: format!("_{model:.8}"), dimensions });

    let mut stored = engine.open_index(space.as_ref()).await?;
    let mut documents = HashMap::new();
    for (server, passage) in list.servers.iter().zip(&list.passages) {
        let id = format!(
            "{:.32}",
            compute_sha256_hex(format!("{} {:?}", server.name, server.repository))
        );
        let digest = format!(
            "{:.32}",
            compute_sha256_hex(serde_json::json!([server, passage.vector().is_some()]).to_string())
        );
        documents.entry(id.clone()).or_insert(IndexDocument {
            id,
            digest,
            server,
            vector: passage.vector(),
        });
    }
    let changed: Vec<_> = documents
        .into_values()
        .filter(|document| stored.remove(&document.id).as_ref() != Some(&document.digest))
        .collect();
    let removed_ids: Vec<_> = stored.into_keys().collect();
    for documents in changed.chunks(DOCUMENTS_PER_WRITE) {
        engine.write_documents(space.as_ref(), documents).await?;
    }
    for ids in removed_ids.chunks(DOCUMENTS_PER_WRITE) {
        engine.delete_documents(space.as_ref(), ids).await?;
    }
    tracing::info!(written = changed.len(), deleted = removed_ids.len(), "filled a search engine");
    Ok(space)
}

impl<E: SearchBackend> ServerProvider for IndexedProvider<E> {
    fn search_servers<'a>(
        &'a self,
        query: &'a ServerQuery,
    ) -> BoxFuture<'a, Result<ProviderResponse, String>> {
        Box::pin(async move {
            let (space, stale) = self.ensure_index_synced().await?;
            let space = Option::as_ref(&space);
            let vector_hits = async {
                match space.zip(query.vector.as_deref()) {
                    Some((space, vector)) => {
                        self.backend.search_by_vector(space, query, vector).await.map(Some)
                    }
                    None => Ok(None),
                }
            };
            // The index may have been lost, or was filled before the model worked.
            let found =
                tokio::try_join!(self.backend.search_by_keywords(space, query), vector_hits)
                    .inspect_err(|_| self.sync_cache.mark_expired())?;
            let is_keywords_only = query.vector.is_some() && space.is_none();
            if is_keywords_only {
                self.sync_cache.mark_expired();
            }

            let (keyword_hits, vector_hits) = found;
            let score_in = |found: &[ScoredCandidate], server: &ServerCandidate| {
                found.iter().find(|(other, _)| other == server).map(|(_, score)| *score)
            };
            let mut matches: Vec<(Arc<ServerCandidate>, f32)> = Vec::new();
            for (server, _) in keyword_hits
                .iter()
                .chain(vector_hits.iter().flatten())
                .filter(|(server, _)| query.matches_filters(server))
            {
                let cosine =
                    vector_hits.as_ref().map(|found| score_in(found, server).unwrap_or(0.0));
                if matches.iter().all(|(known, _)| **known != *server) {
                    matches.push((
                        Arc::new(server.clone()),
                        query.score_candidate(
                            server,
                            cosine,
                            score_in(&keyword_hits, server).unwrap_or(0.0),
                        ),
                    ));
                }
            }
            matches.sort_by(|a, b| b.1.total_cmp(&a.1));
            Ok(ProviderResponse {
                matches,
                incomplete_reason: stale
                    .or(is_keywords_only.then(|| "it has no vectors yet".into())),
            })
        })
    }

    fn wait_until_indexed(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { drop(self.ensure_index_synced().await) })
    }
}
