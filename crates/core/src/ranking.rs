//! The interface between `lazy`, which handles a search, and `advisor`, which ranks tools.

use std::sync::Arc;

use crate::{
    BoxFuture, UserId,
    catalog::{CatalogView, ToolTarget},
};

pub trait Ranker: Send + Sync + 'static {
    /// Ranks the tools of `view`, and only those.
    fn rank_tools<'a>(
        &'a self,
        view: &'a CatalogView,
        query: &'a str,
        limit: usize,
    ) -> BoxFuture<'a, Ranking>;

    /// Records the ranking that a user received, as feedback for their next call.
    fn record_search(&self, _user: &UserId, _ranking: &Ranking) {}
}

#[derive(Default)]
pub struct Ranking {
    /// Best first.
    pub hits: Vec<SearchHit>,
    pub confidence: MatchConfidence,
    /// The best hit is a poor match, so the right tool may be missing from `hits`.
    pub is_weak: bool,
    /// The embedding model does not know the query's language.
    pub is_language_unsupported: bool,
    /// Set if the ranking is incomplete or used a fallback.
    pub degradation_reason: Option<String>,
    pub query_vector: Option<Arc<[f32]>>,
}

impl Ranking {
    /// Returns all hits, or only the near matches if the confidence is `None`.
    pub fn get_relevant_hits(&self) -> &[SearchHit] {
        let near_match_count =
            self.hits.iter().rposition(|hit| hit.score.is_near_match).map_or(0, |index| index + 1);
        if self.confidence == MatchConfidence::None {
            &self.hits[..near_match_count]
        } else {
            &self.hits
        }
    }
}

#[derive(Clone)]
pub struct SearchHit {
    pub target: ToolTarget,
    pub score: RelevanceScore,
    /// The tool's example request that is closest to the query, if it raised the score.
    pub matched_example: Option<String>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct RelevanceScore {
    /// The two terms of the total, each normalized over the tools of the view.
    pub vector_score: f32,
    pub text_score: f32,
    pub bm25: f32,
    pub cosine: Option<f32>,
    /// The part of `cosine` that comes from the user's search feedback.
    pub feedback_boost: f32,
    pub is_near_match: bool,
}

impl RelevanceScore {
    /// From 0 to 1.
    pub fn get_total(&self) -> f32 {
        self.vector_score + self.text_score
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MatchConfidence {
    Clear,
    Several,
    #[default]
    None,
}

impl MatchConfidence {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Clear => "clear",
            Self::Several => "several",
            Self::None => "none",
        }
    }
}
