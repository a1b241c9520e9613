//! Relevance feedback: a tool's vector is blended with the queries after which a user called it.
//!
//! Feedback is per user, so no user can influence another's searches. It stores only vectors.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use dashmap::DashMap;
use gateway_core::{
    Call, CallTarget, Invocation, Layer, LayerStack, UserId, catalog::ToolTarget, ranking::Ranking,
};
use gateway_store::StoreError;
use tokio::time::Instant;

use crate::{
    Advisor, AdvisorEngine, SearchFeedback, SearchFeedbackQueries, scoring::compute_normalized_sum,
};

const ATTRIBUTION_WINDOW: Duration = Duration::from_mins(5);
const MAX_PENDING_SEARCHES: usize = 16;
const FEEDBACK_WEIGHT: f32 = 0.6;

#[derive(Default)]
pub struct FeedbackState {
    /// Each user's latest searches that no call has credited yet, oldest first.
    pending_searches: DashMap<UserId, VecDeque<PendingSearch>>,
    /// Each entry has the store's version, which detects changes by another process.
    user_cache: DashMap<UserId, ((i64, i64), Arc<UserFeedback>)>,
    write_lock: tokio::sync::Mutex<()>,
}

struct PendingSearch {
    searched_at: Instant,
    vector: Arc<[f32]>,
    matched_targets: Vec<ToolTarget>,
}

/// Keyed by server name and tool name.
#[derive(Default)]
pub struct UserFeedback(HashMap<String, HashMap<String, ToolFeedback>>);

pub struct ToolFeedback(SearchFeedback);

impl UserFeedback {
    pub fn get_tool_feedback(&self, server: &str, tool: &str) -> Option<&ToolFeedback> {
        self.0.get(server)?.get(tool)
    }
}

impl ToolFeedback {
    pub fn adjust_vector(&self, vector: &[f32]) -> Option<Vec<f32>> {
        compute_normalized_sum([
            (1.0, vector),
            (FEEDBACK_WEIGHT / (self.0.search_count as f32).sqrt(), &self.0.vector_sum[..]),
        ])
    }
}

impl AdvisorEngine {
    pub(super) fn record_search(&self, user: &UserId, ranking: &Ranking) {
        if let Some(vector) = ranking.query_vector.clone().filter(|_| self.settings.learning) {
            let mut searches = self.feedback.pending_searches.entry(user.clone()).or_default();
            if searches.len() == MAX_PENDING_SEARCHES {
                searches.pop_front();
            }
            searches.push_back(PendingSearch {
                searched_at: Instant::now(),
                vector,
                matched_targets: ranking
                    .get_relevant_hits()
                    .iter()
                    .map(|hit| hit.target.clone())
                    .collect(),
            });
        }
    }

    /// The user's most recent search that returned this tool. Each search is credited once.
    fn take_pending_search(&self, user: &UserId, target: &ToolTarget) -> Option<Arc<[f32]>> {
        let mut searches = self.feedback.pending_searches.get_mut(user)?;
        searches.retain(|search| search.searched_at.elapsed() < ATTRIBUTION_WINDOW);
        let index = searches.iter().rposition(|search| search.matched_targets.contains(target))?;
        // Earlier searches did not lead to the tool, so repeated calls must not credit them.
        for earlier_search in searches.iter_mut().take(index) {
            earlier_search.matched_targets.retain(|other| other != target);
        }
        searches.remove(index).map(|search| search.vector)
    }

    async fn record_feedback(
        &self,
        user: &UserId,
        target: &ToolTarget,
        query: &[f32],
    ) -> Result<(), StoreError> {
        let Some(embedder) = &self.embedder else { return Ok(()) };
        let Some(model) = embedder.get_model_id().await else { return Ok(()) };
        let _write_guard = self.feedback.write_lock.lock().await;
        let server = target.server.name.clone();
        let tool = target.tool.name.clone();
        let existing = embedder.store.get_search_feedback(user, model, &server, &tool).await?;
        let mut feedback = existing.unwrap_or_else(|| SearchFeedback {
            server,
            tool,
            vector_sum: vec![0.0; query.len()],
            search_count: 0,
        });
        for (sum, value) in feedback.vector_sum.iter_mut().zip(query) {
            *sum += value;
        }
        feedback.search_count += 1;
        embedder.store.save_search_feedback(user, model, &feedback).await
    }

    /// Returns no feedback while the store is unavailable, so that search still works.
    pub(super) async fn load_user_feedback(&self, user: &UserId) -> Arc<UserFeedback> {
        let load = async {
            let embedder = self.embedder.as_ref().filter(|_| self.settings.learning)?;
            let store = &embedder.store;
            let model = embedder.get_model_id().await?;
            let version = store.get_search_feedback_version(user, model).await.ok()?;
            if let Some(existing) =
                self.feedback.user_cache.get(user).filter(|existing| existing.0 == version)
            {
                return Some(existing.1.clone());
            }
            let mut user_feedback = UserFeedback::default();
            for feedback in store.list_search_feedback(user, model).await.ok()? {
                user_feedback
                    .0
                    .entry(feedback.server.clone())
                    .or_default()
                    .insert(feedback.tool.clone(), ToolFeedback(feedback));
            }
            Some(
                self.feedback
                    .user_cache
                    .entry(user.clone())
                    .insert((version, Arc::new(user_feedback)))
                    .1
                    .clone(),
            )
        };
        tokio::time::timeout(Duration::from_secs(1), load).await.ok().flatten().unwrap_or_default()
    }
}

impl Advisor {
    /// Returns the write that credits the search behind a successful call, if there is one.
    pub fn record_success(
        &self,
        user: &UserId,
        target: &ToolTarget,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let engine = self.engine.load_full();
        let query = engine.take_pending_search(user, target)?;
        let user = user.clone();
        let target = target.clone();
        Some(async move {
            if let Err(error) = engine.record_feedback(&user, &target, &query).await {
                tracing::warn!(%error, "could not store search feedback");
            }
        })
    }

    /// Returns a layer that records successful calls. It runs after promotion, so tasks count too.
    pub fn create_feedback_layer(self: &Arc<Self>) -> Arc<dyn Layer> {
        Arc::new(FeedbackLayer { advisor: self.clone() })
    }
}

struct FeedbackLayer {
    advisor: Arc<Advisor>,
}

impl Layer for FeedbackLayer {
    fn call(self: Arc<Self>, invocation: Invocation, inner: LayerStack) -> Call {
        let CallTarget::Upstream(target) = &invocation.target else {
            return inner.call(invocation);
        };
        let target = target.clone();
        let user_id = invocation.caller.get_user_id().clone();
        inner.call(invocation).map(move |result| {
            if result.as_ref().is_ok_and(|result| !result.is_true("isError"))
                && let Some(write) = self.advisor.record_success(&user_id, &target)
            {
                tokio::spawn(write);
            }
            result
        })
    }
}
