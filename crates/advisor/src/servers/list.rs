//! A provider that downloads a whole server list and searches it locally, so no query leaves the
//! machine.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use gateway_base::run_blocking;
use gateway_core::BoxFuture;
use gateway_scheduler::run_offloaded;
use tokio::{sync::Mutex, time::timeout};

use super::{
    ProviderResponse, ServerCandidate, ServerProvider, ServerQuery,
    refreshing_cache::RefreshingCache,
};
use crate::{
    embedding::Embedder,
    lexical::{self, DocumentSelection, FieldScope, Postings},
    passages::{Passage, find_missing_embeddings, reuse_vectors},
    query::extract_query_terms,
    scoring::{compute_cosine_similarity, normalize_bm25, select_top_indices},
};

const MAX_SERVERS: usize = 200_000;
/// How long the first search waits for vectors before it uses keywords only.
const INITIAL_EMBEDDING_TIMEOUT: Duration = Duration::from_secs(3);

pub trait ServerListSource: Send + Sync + 'static {
    fn fetch_servers(&self) -> BoxFuture<'_, Result<Vec<ServerCandidate>, String>>;
}

pub struct ListProvider {
    source: Arc<dyn ServerListSource>,
    embedder: Option<Arc<Embedder>>,
    list_cache: RefreshingCache<Arc<IndexedServerList>>,
}

pub struct IndexedServerList {
    pub servers: Vec<Arc<ServerCandidate>>,
    pub passages: Vec<Passage>,
    postings: Postings,
    embedding_lock: Arc<Mutex<()>>,
}

impl ListProvider {
    pub fn new(
        feed: impl ServerListSource,
        embedder: Option<Arc<Embedder>>,
        freshness: Duration,
    ) -> Self {
        Self { source: Arc::new(feed), embedder, list_cache: RefreshingCache::new(freshness) }
    }

    pub async fn get_list(&self) -> Result<(Arc<IndexedServerList>, Option<String>), String> {
        let feed = self.source.clone();
        let embedder = self.embedder.clone();
        let load = |previous: Option<Arc<Arc<IndexedServerList>>>| async move {
            let servers = feed.fetch_servers().await?;
            let previous = previous.map(Arc::unwrap_or_clone);
            if servers.len() > MAX_SERVERS {
                return Err(format!("it lists over {MAX_SERVERS} servers"));
            }
            let list =
                run_blocking(move || IndexedServerList::reuse_or_build(previous, servers)).await;
            if let Some(embedder) = embedder {
                let _ = timeout(
                    INITIAL_EMBEDDING_TIMEOUT,
                    tokio::spawn(embed_server_list(embedder, Arc::downgrade(&list))),
                )
                .await;
            }
            Ok(list)
        };
        self.list_cache
            .get_or_load(load)
            .await
            .map(|(list, stale)| (Arc::unwrap_or_clone(list), stale))
    }

    /// The list with all its vectors, if there is a model that works.
    pub async fn get_embedded_list(&self) -> Result<Arc<IndexedServerList>, String> {
        let (list, _) = self.get_list().await?;
        if let Some(embedder) = &self.embedder {
            embed_server_list(embedder.clone(), Arc::downgrade(&list)).await;
        }
        Ok(list)
    }
}

/// It stops early if the list is replaced or its provider dropped.
async fn embed_server_list(embedder: Arc<Embedder>, list: Weak<IndexedServerList>) {
    const PASSAGES_PER_BATCH: usize = 256;
    let Some((turn, length)) =
        list.upgrade().map(|list| (list.embedding_lock.clone(), list.passages.len()))
    else {
        return;
    };
    let _guard = turn.lock().await;
    let work = async {
        embedder.fetch_model().await?;
        for (start, list) in (0..length)
            .step_by(PASSAGES_PER_BATCH)
            .map_while(|start| Some((start, list.upgrade()?)))
        {
            let passages = &list.passages[start..length.min(start + PASSAGES_PER_BATCH)];
            embedder.load_stored_vectors(passages).await;
            embedder.embed_missing_passages(passages).await?;
        }
        Ok::<_, String>(())
    };
    if let Err(why) = work.await {
        tracing::warn!(why, "servers are searched by keywords only");
    }
}

impl IndexedServerList {
    /// The previous list if nothing has changed. Otherwise only what has changed needs a new vector.
    fn reuse_or_build(previous: Option<Arc<Self>>, servers: Vec<ServerCandidate>) -> Arc<Self> {
        if let Some(is_unchanged) =
            previous.clone().filter(|old| old.servers.iter().map(|server| &**server).eq(&servers))
        {
            return is_unchanged;
        }
        let mut postings = Postings::default();
        let mut passages = Vec::new();
        for server in &servers {
            postings.add_document(&[
                &server.get_short_name(),
                &server.description,
                &[&server.categories[..], &server.tags].concat().join(" "),
                &server.name,
            ]);
            passages.push(server.to_passage());
        }
        if let Some(previous) = previous {
            reuse_vectors(&mut passages, &previous.passages);
        }
        Arc::new(Self {
            servers: servers.into_iter().map(Arc::new).collect(),
            passages,
            postings,
            embedding_lock: Arc::default(),
        })
    }

    fn search_servers(
        &self,
        query: &ServerQuery,
        vector: Option<&[f32]>,
    ) -> Vec<(Arc<ServerCandidate>, f32)> {
        let all = DocumentSelection {
            postings: &self.postings,
            candidate_indices: (0..self.servers.len()).map(Some).collect(),
        };
        let terms = extract_query_terms(&query.text);
        let text =
            lexical::score_documents(&[all], self.servers.len(), &terms, FieldScope::Definition);
        let best_bm25 = text.iter().map(|text| text.bm25).fold(0.0, f32::max);
        let score = |index: usize| {
            let cosine = vector
                .zip(self.passages[index].vector())
                .and_then(|(query, server_vector)| compute_cosine_similarity(query, server_vector));
            query.score_candidate(
                &self.servers[index],
                cosine,
                normalize_bm25(text[index].bm25, best_bm25),
            )
        };
        let scores: Vec<_> = (0..self.servers.len()).map(score).collect();
        let admitted = (0..scores.len())
            .filter(|index| scores[*index] > 0.0 && query.matches_filters(&self.servers[*index]));
        select_top_indices(admitted.collect(), ServerQuery::MAX_RESULTS, |index| scores[index])
            .into_iter()
            .map(|index| (self.servers[index].clone(), scores[index]))
            .collect()
    }
}

impl ServerProvider for ListProvider {
    fn search_servers<'a>(
        &'a self,
        query: &'a ServerQuery,
    ) -> BoxFuture<'a, Result<ProviderResponse, String>> {
        Box::pin(async move {
            let (list, stale) = self.get_list().await?;
            let is_indexing =
                query.vector.is_some() && !find_missing_embeddings(&list.passages).is_empty();
            if let Some(embedder) = self
                .embedder
                .clone()
                .filter(|_| is_indexing && list.embedding_lock.try_lock().is_ok())
            {
                // The model failed when the list was loaded, and has just embedded this query.
                tokio::spawn(embed_server_list(embedder, Arc::downgrade(&list)));
            }
            let (query, vector) = (query.clone(), query.vector.clone().filter(|_| !is_indexing));
            let matches =
                run_offloaded(move || list.search_servers(&query, vector.as_deref())).await;
            Ok(ProviderResponse {
                matches,
                incomplete_reason: stale.or(is_indexing
                    .then(|| "it is still being indexed, so it was searched by keywords".into())),
            })
        })
    }

    fn is_cacheable(&self) -> bool {
        false
    }

    fn wait_until_indexed(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { drop(self.get_embedded_list().await) })
    }
}
