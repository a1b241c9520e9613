//! Search over the tools of the configured servers.

mod confidence;
mod fusion;
mod generation;
mod index;
mod learning;
mod ranking;
mod segment;

use std::{sync::Arc, time::Duration};

use gateway_base::time::compute_backoff;
use gateway_core::{
    BoxFuture, UserId,
    catalog::{CatalogSnapshot, CatalogView},
    ranking::{Ranker, Ranking},
};
use gateway_scheduler::run_offloaded;
pub(crate) use generation::GenerationState;
pub(crate) use index::ToolIndex;
pub(crate) use learning::FeedbackState;
use tokio::sync::watch;

use self::{index::IndexSegments, ranking::RankingQuery, segment::IndexSegment};
use crate::{
    Advisor, AdvisorEngine,
    embedding::{Embedder, ModelName, ModelSource},
    passages::find_missing_embeddings,
    query::is_non_english,
};

/// A search embeds at most this many tools itself before it falls back to keywords, and as many
/// examples before it ranks without them.
const MAX_INLINE_EMBEDDINGS: usize = 8;
const INITIAL_RETRY_DELAY: Duration = Duration::from_secs(15);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(15);

impl Ranker for Advisor {
    fn rank_tools<'a>(
        &'a self,
        view: &'a CatalogView,
        query: &'a str,
        limit: usize,
    ) -> BoxFuture<'a, Ranking> {
        Box::pin(async move {
            let engine = self.engine.load_full();
            let segments = engine.get_segments(view.snapshot()).await;
            if view.list_targets().next().is_none() {
                return Ranking::default();
            }
            let vector = self.compute_query_vector(&engine, &segments, view, query).await;
            let degradation_reason = match &vector {
                Err(reason) => Some(format!("search is by keywords only: {reason}")),
                Ok(_) => self.embed_missing_examples(&engine, &segments, view).await.err(),
            };
            let feedback = engine.load_user_feedback(view.get_user_id()).await;
            let model = engine.identify_model().await;
            let has_endpoint = matches!(engine.settings.model, Some(ModelSource::Endpoint(_)));
            let is_english_only = model == ModelName::English && !has_endpoint;
            let view = view.clone();
            let query = RankingQuery {
                text: query.to_owned(),
                vector: vector.ok().flatten(),
                model,
                limit,
            };
            run_offloaded(move || Ranking {
                degradation_reason,
                query_vector: query.vector.clone(),
                is_language_unsupported: is_english_only && is_non_english(&query.text),
                ..ranking::rank_tools(&segments, &view, &query, &feedback)
            })
            .await
        })
    }

    fn record_search(&self, user: &UserId, ranking: &Ranking) {
        self.engine.load().record_search(user, ranking);
    }
}

impl Advisor {
    /// The query's vector, or the reason that search falls back to keywords.
    async fn compute_query_vector(
        &self,
        engine: &AdvisorEngine,
        segments: &IndexSegments,
        view: &CatalogView,
        query: &str,
    ) -> Result<Option<Arc<[f32]>>, String> {
        let Some(embedder) = &engine.embedder else { return Ok(None) };
        let mut remaining_budget =
            if embedder.get_unavailable_reason().is_none() { MAX_INLINE_EMBEDDINGS } else { 0 };
        for segment in
            segments.iter().filter(|segment| view.find_server(&segment.server.name).is_some())
        {
            // After a restart the vectors are stored, and fetching them is quick enough to wait for.
            segment.load_stored_vectors(embedder).await;
            let Some(missing_count) =
                remaining_budget.checked_sub(find_missing_embeddings(&segment.passages).len())
            else {
                self.indexing_requested.notify_one();
                return Err(embedder
                    .get_unavailable_reason()
                    .unwrap_or_else(|| "tools are still being indexed".into()));
            };
            remaining_budget = missing_count;
            embedder.embed_missing_passages(&segment.passages).await?;
        }
        embedder.embed_query(query).await
    }

    /// `Err` holds the reason that some examples of the view have no vector.
    async fn embed_missing_examples(
        &self,
        engine: &AdvisorEngine,
        segments: &IndexSegments,
        view: &CatalogView,
    ) -> Result<(), String> {
        let Some(embedder) = &engine.embedder else { return Ok(()) };
        let mut missing_count = 0;
        for segment in segments.iter().filter(|segment| !segment.example_passages.is_empty()) {
            let segment_count = find_missing_embeddings(&segment.example_passages).len();
            if segment_count == 0 || view.find_server(&segment.server.name).is_none() {
                continue;
            }
            missing_count += segment_count;
            if missing_count > MAX_INLINE_EMBEDDINGS {
                self.indexing_requested.notify_one();
                return Err("example requests are still being indexed".into());
            }
            embedder.embed_missing_passages(&segment.example_passages).await?;
        }
        Ok(())
    }

    /// Indexes each new catalog snapshot, and generates examples for its tools.
    pub async fn run_indexing_loop(
        self: Arc<Self>,
        snapshots: watch::Receiver<Arc<CatalogSnapshot>>,
    ) {
        tokio::select! {
            () = self.index_each_snapshot(snapshots) => {}
            () = self.run_generation_loop() => {}
        }
    }

    async fn index_each_snapshot(&self, mut snapshots: watch::Receiver<Arc<CatalogSnapshot>>) {
        let mut failures = 0;
        loop {
            let snapshot = snapshots.borrow_and_update().clone();
            let engine = self.engine.load_full();
            if let Err(reason) = self.index_snapshot(&snapshot).await {
                failures += 1;
                tracing::warn!(reason, "search is by keywords only");
                // New settings are tried at once.
                let reconfigured = async {
                    while snapshots.changed().await.is_ok()
                        && Arc::ptr_eq(&engine, &self.engine.load())
                    {}
                };
                let _ = tokio::time::timeout(
                    compute_backoff(failures, INITIAL_RETRY_DELAY, MAX_RETRY_DELAY),
                    reconfigured,
                )
                .await;
                continue;
            }
            failures = 0;
            drop(engine);
            tokio::select! {
                changed = snapshots.changed() => if changed.is_err() { return },
                () = self.indexing_requested.notified() => {}
            }
        }
    }

    /// Returns when every tool of the snapshot, and of any other that was searched, has its vectors.
    pub async fn index_snapshot(&self, snapshot: &Arc<CatalogSnapshot>) -> Result<(), String> {
        let engine = self.engine.load_full();
        engine.get_segments(snapshot).await;
        if let Err(reason) = self.load_generated_examples(&engine).await {
            tracing::warn!(reason, "could not load generated examples");
        }
        self.generation_requested.notify_one();
        let Some(embedder) = &engine.embedder else { return Ok(()) };
        let segments = engine.index.list_segments();
        for segment in segments.iter().filter(|segment| !segment.passages.is_empty()) {
            embedder.fetch_model().await?;
            segment.load_stored_vectors(embedder).await;
            if let tools @ 1.. = embedder.embed_missing_passages(&segment.passages).await? {
                tracing::debug!(server = segment.server.name, tools, "embedded");
            }
        }
        // Examples come last, so that they do not delay search by meaning.
        for segment in &segments {
            if let examples @ 1.. =
                embedder.embed_missing_passages(&segment.example_passages).await?
            {
                tracing::debug!(server = segment.server.name, examples, "indexed examples");
            }
        }
        Ok(())
    }
}

impl AdvisorEngine {
    /// Returns the default model for one that is unknown, such as an endpoint's.
    async fn identify_model(&self) -> ModelName {
        let Some(embedder) = &self.embedder else { return ModelName::default() };
        embedder.get_model_id().await.and_then(ModelName::from_weights_hash).unwrap_or_default()
    }

    async fn get_segments(&self, snapshot: &Arc<CatalogSnapshot>) -> IndexSegments {
        let index = self.index.clone();
        let snapshot = snapshot.clone();
        run_offloaded(move || index.get_or_build_segments(&snapshot)).await
    }
}

impl IndexSegment {
    async fn load_stored_vectors(&self, embedder: &Embedder) {
        if embedder.get_model_id().await.is_some() {
            let load_vectors = async || {
                embedder.load_stored_vectors(&self.passages).await;
                embedder.load_stored_vectors(&self.example_passages).await;
            };
            self.vectors_loaded.get_or_init(load_vectors).await;
        }
    }
}
