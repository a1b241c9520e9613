//! Classifies how good the best match is. The thresholds apply to raw cosines, because the best
//! fused score is high however poor the match. So each model has its own.

use gateway_core::ranking::MatchConfidence;

use super::fusion::ToolScore;
use crate::embedding::ModelName;

/// The model does not know product names, so a tool with this fraction of the query's terms is a
/// good match whatever its cosine.
const MIN_KEYWORD_MATCH_COVERAGE: f32 = 0.6;
/// Without a cosine, a match is weak below this fraction of the query's terms.
const MIN_STRONG_COVERAGE: f32 = 0.35;
/// Without a cosine, a clear match needs this lead in the score.
const MIN_KEYWORD_CLEAR_MARGIN: f32 = 0.25;
/// Without a cosine, a tool below both of these shares only stray characters or words.
const MIN_RELATED_COVERAGE: f32 = 0.2;
const MIN_RELATED_BM25: f32 = 8.0;

/// The minimum cosine of each class, and the lead in the fused score that a clear match needs.
#[derive(Clone, Copy)]
pub struct Thresholds {
    pub near: f32,
    related: f32,
    strong: f32,
    clear: f32,
    clear_margin: f32,
}

impl Thresholds {
    /// Examples raise the cosines of all queries, and make the lead more reliable.
    #[rustfmt::skip]
    pub fn select(model: ModelName, has_examples: bool) -> Self {
        let (near, related, strong, clear, clear_margin) = match (model, has_examples) {
            (ModelName::English, false) =>      (0.15, 0.25, 0.32, 0.55, 0.20),
            (ModelName::English, true) =>       (0.20, 0.30, 0.40, 0.55, 0.15),
            (ModelName::Multilingual, false) => (0.22, 0.28, 0.40, 0.65, 0.25),
            (ModelName::Multilingual, true) =>  (0.27, 0.35, 0.47, 0.55, 0.15),
        };
        Self { near, related, strong, clear, clear_margin }
    }

    /// `margin` is the lead of `best` over every other tool.
    pub fn classify_confidence(&self, best: &ToolScore, margin: f32) -> MatchConfidence {
        let has_keyword_match = best.coverage >= MIN_KEYWORD_MATCH_COVERAGE;
        let (is_related, is_close) = match best.relevance.cosine {
            Some(cosine) => (cosine >= self.related || has_keyword_match, cosine >= self.clear),
            None => (
                best.coverage >= MIN_RELATED_COVERAGE || best.relevance.bm25 >= MIN_RELATED_BM25,
                has_keyword_match && margin >= MIN_KEYWORD_CLEAR_MARGIN,
            ),
        };
        if !is_related {
            MatchConfidence::None
        } else if is_close && margin >= self.clear_margin {
            MatchConfidence::Clear
        } else {
            MatchConfidence::Several
        }
    }

    pub fn is_weak_match(&self, best: &ToolScore) -> bool {
        match best.relevance.cosine {
            Some(cosine) => cosine < self.strong && best.coverage < MIN_KEYWORD_MATCH_COVERAGE,
            None => best.coverage < MIN_STRONG_COVERAGE,
        }
    }
}
