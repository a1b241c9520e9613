//! Scores the tools that a caller may use, by fusing text scores and vector scores.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use gateway_core::{catalog::CatalogView, ranking::RelevanceScore};

use super::{learning::UserFeedback, segment::IndexSegment};
use crate::{
    lexical::{self, DocumentSelection, FieldScope},
    scoring::{compute_cosine_similarity, normalize_bm25},
};

/// Added to the score of each tool of a server that the query names.
const SERVER_NAME_BONUS: f32 = 0.2;
/// A term names a server only if the server has over this share of the tools with that term. So
/// "notion" names its server, and "time" does not.
const MIN_NAME_SPECIFICITY: f32 = 0.5;

/// A tool that the caller may use.
pub struct Candidate<'a> {
    pub segment: &'a IndexSegment,
    pub tool_index: usize,
    /// The cosines include `feedback_gain`.
    definition_cosine: Option<f32>,
    example_cosine: Option<f32>,
    feedback_gain: f32,
}

impl Candidate<'_> {
    pub fn has_examples(&self) -> bool {
        self.segment.has_examples(self.tool_index)
    }

    pub fn is_closer_with_examples(&self) -> bool {
        self.example_cosine > self.definition_cosine
    }

    fn get_cosine(&self, scope: FieldScope) -> Option<f32> {
        match scope {
            FieldScope::Definition => self.definition_cosine,
            FieldScope::WithExamples => self.example_cosine.or(self.definition_cosine),
        }
    }
}

#[derive(Clone, Copy)]
pub struct ToolScore {
    pub relevance: RelevanceScore,
    /// The fraction of the query's terms that the tool has.
    pub coverage: f32,
}

impl ToolScore {
    pub fn is_eligible(&self) -> bool {
        self.relevance.cosine.is_some() || self.relevance.bm25 > 0.0
    }
}

/// The candidates of one search, with their cosines to its query.
pub struct CandidateSet<'a> {
    pub candidates: Vec<Candidate<'a>>,
    /// These two have an element for each segment.
    selections: Vec<DocumentSelection<'a>>,
    candidate_ranges: Vec<Range<usize>>,
}

/// A server that the query names.
pub struct NamedServer {
    pub candidate_range: Range<usize>,
    specificity: f32,
}

impl<'a> CandidateSet<'a> {
    pub fn new(
        segments: &'a [Arc<IndexSegment>],
        view: &CatalogView,
        query_vector: Option<&[f32]>,
        feedback: &UserFeedback,
    ) -> Self {
        let mut candidates = Vec::new();
        let mut selections = Vec::new();
        let mut candidate_ranges = Vec::new();
        for segment in segments {
            let start = candidates.len();
            let indices = segment.catalog.tools.iter().enumerate().map(|(tool_index, tool)| {
                view.permits_tool(&segment.server, tool).then(|| {
                    candidates.push(build_candidate(segment, tool_index, query_vector, feedback));
                    candidates.len() - 1
                })
            });
            selections.push(DocumentSelection {
                postings: &segment.postings,
                candidate_indices: indices.collect(),
            });
            candidate_ranges.push(start..candidates.len());
        }
        Self { candidates, selections, candidate_ranges }
    }

    /// Returns a score for each candidate. `terms` are sorted and distinct.
    pub fn score_candidates(
        &self,
        terms: &[String],
        scope: FieldScope,
        vector_weight: f32,
    ) -> Vec<ToolScore> {
        let text_scores =
            lexical::score_documents(&self.selections, self.candidates.len(), terms, scope);
        let best_bm25 = text_scores.iter().map(|text| text.bm25).fold(f32::MIN_POSITIVE, f32::max);
        let (low, high) = self
            .candidates
            .iter()
            .filter_map(|candidate| candidate.get_cosine(scope))
            .fold((f32::MAX, f32::MIN), |(low, high), c| (low.min(c), high.max(c)));
        let fuse_scores = |(candidate, text): (&Candidate, lexical::TextScore)| {
            let cosine = candidate.get_cosine(scope);
            let relevance = RelevanceScore {
                vector_score: cosine.map_or(0.0, |cosine| {
                    vector_weight * if high > low { (cosine - low) / (high - low) } else { 1.0 }
                }),
                text_score: match cosine {
                    Some(_) => (1.0 - vector_weight) * normalize_bm25(text.bm25, best_bm25),
                    None => text.bm25 / best_bm25,
                },
                bm25: text.bm25,
                cosine,
                feedback_boost: candidate.feedback_gain,
                is_near_match: false,
            };
            ToolScore { relevance, coverage: text.coverage }
        };
        let mut scores: Vec<_> = self.candidates.iter().zip(text_scores).map(fuse_scores).collect();
        for server in self.find_named_servers(terms, scope) {
            for score in &mut scores[server.candidate_range] {
                score.relevance.text_score += SERVER_NAME_BONUS * server.specificity;
            }
        }
        scores
    }

    /// A server with one tool is omitted, because the text score already counts its name in full.
    pub fn find_named_servers(&self, terms: &[String], scope: FieldScope) -> Vec<NamedServer> {
        let get_name_terms = |range: &Range<usize>| match &self.candidates[range.clone()] {
            [first, _, ..] => &first.segment.name_terms[..],
            _ => &[],
        };
        let all_name_terms = self.candidate_ranges.iter().flat_map(get_name_terms);
        let matching_terms: BTreeSet<_> =
            all_name_terms.filter(|term| terms.binary_search(term).is_ok()).collect();
        let mut specificities = vec![0.0_f32; self.selections.len()];
        for term in matching_terms {
            let count_tools = |index: usize| self.selections[index].count_documents(term, scope);
            let segment_indices = 0..self.selections.len();
            let named_indices: Vec<_> = segment_indices
                .clone()
                .filter(|index| get_name_terms(&self.candidate_ranges[*index]).contains(term))
                .collect();
            let named_count: usize = named_indices.iter().copied().map(count_tools).sum();
            let total_count: usize = segment_indices.map(count_tools).sum();
            for index in named_indices {
                let specificity = named_count as f32 / total_count.max(1) as f32;
                specificities[index] = specificities[index].max(specificity);
            }
        }
        self.candidate_ranges
            .iter()
            .zip(specificities)
            .filter(|(_, specificity)| *specificity > MIN_NAME_SPECIFICITY)
            .map(|(range, specificity)| NamedServer { candidate_range: range.clone(), specificity })
            .collect()
    }
}

fn build_candidate<'a>(
    segment: &'a IndexSegment,
    tool_index: usize,
    query_vector: Option<&[f32]>,
    feedback: &UserFeedback,
) -> Candidate<'a> {
    let tool_vector = segment.passages[tool_index].vector();
    let tool_name = &segment.catalog.tools[tool_index].name;
    let compute_cosine = |vector: Option<&[f32]>| compute_cosine_similarity(query_vector?, vector?);
    let plain_cosine = compute_cosine(tool_vector);
    let feedback_gain =
        feedback.get_tool_feedback(&segment.server.name, tool_name).and_then(|feedback| {
            Some(compute_cosine(feedback.adjust_vector(tool_vector?).as_deref())? - plain_cosine?)
        });
    let feedback_gain = feedback_gain.unwrap_or(0.0);
    let example_cosine =
        query_vector.and_then(|query| segment.compute_example_cosine(tool_index, query));
    Candidate {
        segment,
        tool_index,
        definition_cosine: plain_cosine.map(|cosine| cosine + feedback_gain),
        example_cosine: example_cosine.map(|cosine| cosine + feedback_gain),
        feedback_gain,
    }
}
