//! Orders the scored tools, so that examples never crowd out a tool that has none, and a request
//! that spans servers gets a tool of each.

use std::sync::Arc;

use gateway_core::{
    catalog::CatalogView,
    ranking::{MatchConfidence, Ranking, SearchHit},
};

use super::{
    confidence::Thresholds,
    fusion::{Candidate, CandidateSet, ToolScore},
    learning::UserFeedback,
    segment::IndexSegment,
};
use crate::{
    embedding::ModelName,
    lexical::FieldScope,
    query::{extract_query_terms, split_clauses},
    scoring::select_top_indices,
};

const VECTOR_WEIGHT: f32 = 0.65;
/// A clause is ranked with the vector of the whole query, so its own words count for more.
const CLAUSE_VECTOR_WEIGHT: f32 = 0.3;
const MIN_CLAUSE_COVERAGE: f32 = 0.3;
/// The lead in the score with which a tool that has examples passes one that has none.
const MIN_OVERTAKING_LEAD: f32 = 0.15;
/// A tool without examples that the baseline has among this many is not pushed out of them.
const PROTECTED_RANKS: usize = 5;
/// At most this many tools of other servers are moved up behind the first.
const MAX_PROMOTED_TOOLS: usize = 2;

pub struct RankingQuery {
    pub text: String,
    pub vector: Option<Arc<[f32]>>,
    /// Selects the thresholds.
    pub model: ModelName,
    pub limit: usize,
}

/// Candidate indices, best first, and the scores of all candidates.
struct ScoredOrder {
    order: Vec<usize>,
    scores: Vec<ToolScore>,
}

pub fn rank_tools(
    segments: &[Arc<IndexSegment>],
    view: &CatalogView,
    query: &RankingQuery,
    feedback: &UserFeedback,
) -> Ranking {
    let set = CandidateSet::new(segments, view, query.vector.as_deref(), feedback);
    let terms = extract_query_terms(&query.text);
    let ScoredOrder { mut order, scores } =
        order_candidates(&set, &terms, VECTOR_WEIGHT, query.limit);
    let Some(&first) = order.first() else { return Ranking::default() };
    let promoted = select_tools_of_other_servers(&set, query, &terms, &scores, first);
    order.retain(|index| !promoted.contains(index));
    order.splice(1..1, promoted.iter().copied());
    order.truncate(query.limit);

    let top_two = select_best(&scores, 2, |_| true);
    let best = top_two[0];
    let get_total = |index: &usize| scores[*index].relevance.get_total();
    // The match is not clear if the first tool is not the best, or if the request needs others too.
    let margin = if best == first && promoted.is_empty() {
        get_total(&best) - top_two.get(1).map_or(0.0, get_total)
    } else {
        0.0
    };
    let thresholds = query.select_thresholds(&set.candidates[best]);
    let confidence = thresholds.classify_confidence(&scores[best], margin);
    let hits = order.into_iter().filter_map(|index| {
        let candidate = &set.candidates[index];
        let Candidate { segment, tool_index, .. } = *candidate;
        let mut score = scores[index].relevance;
        score.is_near_match = query.is_near_match(candidate, &scores[index]);
        Some(SearchHit {
            target: view
                .find_target(&segment.server.name, &segment.catalog.tools[tool_index].name)?,
            score,
            matched_example: query.find_matched_example(candidate, &terms).map(String::from),
        })
    });
    Ranking {
        hits: hits.collect(),
        confidence,
        is_weak: confidence != MatchConfidence::Clear && thresholds.is_weak_match(&scores[best]),
        ..Ranking::default()
    }
}

impl RankingQuery {
    fn select_thresholds(&self, candidate: &Candidate) -> Thresholds {
        Thresholds::select(self.model, candidate.has_examples())
    }

    fn is_near_match(&self, candidate: &Candidate, score: &ToolScore) -> bool {
        let min_cosine = self.select_thresholds(candidate).near;
        score.relevance.cosine.is_none_or(|cosine| cosine >= min_cosine)
    }

    fn find_matched_example<'a>(
        &self,
        candidate: &Candidate<'a>,
        terms: &[String],
    ) -> Option<&'a str> {
        let Candidate { segment, tool_index, .. } = *candidate;
        match self.vector.as_deref().filter(|_| candidate.is_closer_with_examples()) {
            Some(vector) => Some(segment.find_closest_example(tool_index, vector)?.0),
            None => segment.find_example_by_terms(tool_index, terms),
        }
    }
}

/// The indices of the `count` best eligible candidates that satisfy `predicate`.
fn select_best(
    scores: &[ToolScore],
    count: usize,
    predicate: impl Fn(usize) -> bool,
) -> Vec<usize> {
    let indices =
        (0..scores.len()).filter(|index| scores[*index].is_eligible() && predicate(*index));
    select_top_indices(indices.collect(), count, |index| scores[index].relevance.get_total())
}

fn order_candidates(
    set: &CandidateSet,
    terms: &[String],
    vector_weight: f32,
    count: usize,
) -> ScoredOrder {
    let scores = set.score_candidates(terms, FieldScope::WithExamples, vector_weight);
    let has_examples = |index: usize| set.candidates[index].has_examples();
    let example_count = (0..scores.len()).filter(|index| has_examples(*index)).count();
    if example_count == 0 || example_count == scores.len() {
        return ScoredOrder { order: select_best(&scores, count, |_| true), scores };
    }
    let baseline_scores = set.score_candidates(terms, FieldScope::Definition, vector_weight);
    let baseline = select_best(&baseline_scores, count, |_| true).into_iter().enumerate();
    let mut order = merge_orders(
        &baseline.filter(|(_, index)| !has_examples(*index)).collect::<Vec<_>>(),
        select_best(&scores, count, has_examples),
        |index| scores[index].relevance.get_total(),
    );
    order.truncate(count);
    ScoredOrder { order, scores }
}

/// Examples raise a tool's score for wrong queries too, so scores with and without them are not
/// comparable. Each tool of `reserved` therefore keeps the rank that it has when no tool has
/// examples, and `with_examples` fills the other ranks. A large lead reorders the protected ranks,
/// but takes none from `reserved` unless that has them all.
fn merge_orders(
    reserved: &[(usize, usize)],
    with_examples: Vec<usize>,
    get_score: impl Fn(usize) -> f32,
) -> Vec<usize> {
    let mut with_examples = with_examples.into_iter().peekable();
    let mut order = Vec::new();
    let mut protected_count = reserved.iter().filter(|(rank, _)| *rank < PROTECTED_RANKS).count();
    for &(rank, index) in reserved {
        while let Some(other) = with_examples.next_if(|other| {
            let has_free_rank =
                protected_count == 0 || order.len() + protected_count < PROTECTED_RANKS;
            let has_lead = get_score(*other) - get_score(index) > MIN_OVERTAKING_LEAD;
            order.len() < rank || (has_lead && (has_free_rank || order.is_empty()))
        }) {
            order.push(other);
        }
        order.push(index);
        protected_count = protected_count.saturating_sub(1);
    }
    order.extend(with_examples);
    order
}

/// Returns the best tool for each clause and of each named server, one for each server other than
/// that of `first`.
fn select_tools_of_other_servers(
    set: &CandidateSet,
    query: &RankingQuery,
    terms: &[String],
    scores: &[ToolScore],
    first: usize,
) -> Vec<usize> {
    let clause_tools = split_clauses(&query.text).into_iter().filter_map(|clause_terms| {
        let clause = order_candidates(set, &clause_terms, CLAUSE_VECTOR_WEIGHT, 1);
        clause.order.first().copied().filter(|index| {
            let score = &clause.scores[*index];
            score.coverage >= MIN_CLAUSE_COVERAGE
                && query.is_near_match(&set.candidates[*index], score)
        })
    });
    let named_servers = set.find_named_servers(terms, FieldScope::WithExamples).into_iter();
    let mut named_tools: Vec<_> = named_servers
        .filter_map(|server| {
            let best = select_best(&scores[server.candidate_range.clone()], 1, |_| true);
            Some(server.candidate_range.start + best.first()?)
        })
        .collect();
    named_tools = select_top_indices(named_tools, MAX_PROMOTED_TOOLS + 1, |index| {
        scores[index].relevance.get_total()
    });

    let get_server_name = |index: usize| &set.candidates[index].segment.server.name;
    let mut server_names = vec![get_server_name(first)];
    let mut selected = Vec::new();
    for index in clause_tools.chain(named_tools) {
        if selected.len() < MAX_PROMOTED_TOOLS && !server_names.contains(&get_server_name(index)) {
            server_names.push(get_server_name(index));
            selected.push(index);
        }
    }
    selected
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Candidates 0 and 1 have no examples, and have the baseline ranks 0 and 2.
    fn merge_with_scores(scores: [f32; 5]) -> Vec<usize> {
        merge_orders(&[(0, 0), (2, 1)], vec![2, 3, 4], |index| scores[index])
    }

    #[test]
    fn tools_without_examples_keep_their_baseline_ranks() {
        assert_eq!(merge_with_scores([0.8, 0.8, 0.9, 0.9, 0.9]), [0, 2, 1, 3, 4]);
        assert_eq!(merge_with_scores([0.9, 0.9, 0.3, 0.2, 0.1]), [0, 2, 1, 3, 4]);
    }

    #[test]
    fn large_leads_take_at_most_one_protected_rank() {
        let get_score = |index| if index < 5 { 0.1 } else { 0.9 };
        let reserved = [0, 1, 2, 3, 4].map(|rank| (rank, rank));
        assert_eq!(merge_orders(&reserved[..3], vec![5, 6, 7], get_score), [5, 6, 0, 1, 2, 7]);
        assert_eq!(merge_orders(&reserved, vec![5, 6, 7], get_score), [5, 0, 1, 2, 3, 4, 6, 7]);
    }

    #[test]
    fn large_lead_overtakes_a_baseline_rank() {
        assert_eq!(merge_with_scores([0.6, 0.6, 0.9, 0.7, 0.7]), [2, 0, 1, 3, 4]);
    }
}
