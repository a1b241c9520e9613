//! Finding servers that are not installed.
//!
//! The [`ServerFinder`] queries the applicable [`ServerProvider`]s concurrently and merges their results.

mod candidate;
mod entry;
mod finder;
mod formats;
mod list;
mod providers;
mod refreshing_cache;
mod tools;

use std::sync::Arc;

pub use candidate::{InstallMethod, ServerCandidate};
pub use entry::ServerConfigEntry;
pub use finder::{RecommendationRequest, RecommendationResponse, ServerFinder};
use gateway_core::BoxFuture;

/// A source of servers. `finder/tests.rs` has an example of a custom one, and [`ServerFinder::add`] takes it.
///
/// What it returns is untrusted text, and is never run. It need not bound its own time or cache its
/// answers. It should connect on its first search, not when it is made.
pub trait ServerProvider: Send + Sync + 'static {
    /// Up to [`Query::MAX_RESULTS`] servers that pass [`Query::admits`], or why it cannot answer.
    fn search_servers<'a>(
        &'a self,
        query: &'a ServerQuery,
    ) -> BoxFuture<'a, Result<ProviderResponse, String>>;

    /// Whether it can find a server by its name. One that cannot is not asked for a name first.
    fn supports_name_lookup(&self) -> bool {
        true
    }

    /// A provider that searches a local list gains nothing from the cache, which would only be
    /// stale.
    fn is_cacheable(&self) -> bool {
        true
    }

    /// Returns when loading and indexing have finished. For commands, which cannot retry later.
    fn wait_until_indexed(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

#[derive(Clone)]
pub struct ServerQuery {
    pub text: String,
    /// A unit vector. `None` without a model, or if the model does not support the language.
    pub vector: Option<Arc<[f32]>>,
    /// The weight of the vector score. The text score has the remainder.
    pub vector_weight: f32,
    /// In lower case. A server needs one of the categories, if any are given, and one of the tags.
    pub categories: Vec<String>,
    pub tags: Vec<String>,
}

#[derive(Default)]
pub struct ProviderResponse {
    /// Each with a score from 0 to 1 that means the same whatever the query: see [`Query::score`].
    pub matches: Vec<(Arc<ServerCandidate>, f32)>,
    /// The reason that the matches are incomplete.
    pub incomplete_reason: Option<String>,
}

impl ServerQuery {
    pub const MAX_RESULTS: usize = 50;
    /// Approximately the highest cosine between a task and a matching description.
    const SATURATION_COSINE: f32 = 0.7;

    pub fn matches_filters(&self, server: &ServerCandidate) -> bool {
        let has_any = |required_labels: &[String], server_labels: &[String]| {
            required_labels.is_empty()
                || server_labels.iter().any(|label| required_labels.contains(&label.to_lowercase()))
        };
        has_any(&self.categories, &server.categories) && has_any(&self.tags, &server.tags)
    }

    /// Combines an optional cosine and a text score from 0 to 1. An exact name scores 1.
    pub fn score_candidate(&self, server: &ServerCandidate, cosine: Option<f32>, text: f32) -> f32 {
        let vector_score = cosine.map(|cosine| (cosine / Self::SATURATION_COSINE).clamp(0.0, 1.0));
        let score = vector_score.map_or(text, |vector_score| {
            self.vector_weight * vector_score + (1.0 - self.vector_weight) * text
        });
        if server.matches_identifier(&self.text) { 1.0 } else { score.min(0.99) }
    }
}
