//! BM25F over several fields of a document.
//!
//! Inverse document frequencies and average lengths are computed at query time, over the documents
//! that the caller may see. So forbidden tools do not affect a score, and adding a server
//! re-indexes nothing else.

use std::collections::HashMap;

use crate::terms::extract_terms;

const BM25_K1: f32 = 1.2;
const BM25_B: f32 = 0.75;
/// Tool name, description, server name and hints, parameters, example requests, and what people
/// use the server for.
const FIELD_WEIGHTS: [f32; 6] = [2.0, 1.0, 1.0, 0.3, 1.0, 0.15];
/// The first fields, which every document has.
const DEFINITION_FIELD_COUNT: usize = 4;

/// The fields that a score is computed from.
#[derive(Clone, Copy)]
pub enum FieldScope {
    Definition,
    WithExamples,
}

impl FieldScope {
    /// The indices of the fields in this scope whose count is not zero.
    fn list_present_fields(self, counts: &FieldValues) -> impl Iterator<Item = usize> {
        let field_count = match self {
            Self::Definition => DEFINITION_FIELD_COUNT,
            Self::WithExamples => FIELD_WEIGHTS.len(),
        };
        (0..field_count).filter(|field| counts[*field] > 0.0)
    }
}

type FieldValues = [f32; FIELD_WEIGHTS.len()];

#[derive(Default)]
pub struct Postings {
    term_frequencies: HashMap<String, Vec<(u32, FieldValues)>>,
    field_lengths: Vec<FieldValues>,
}

impl Postings {
    /// Documents are numbered in the order that they are added. Missing last fields are empty.
    pub fn add_document(&mut self, fields: &[&str]) {
        let document = self.field_lengths.len() as u32;
        let fields: [_; FIELD_WEIGHTS.len()] = std::array::from_fn(|field| {
            fields.get(field).map_or_default(|text| extract_terms(text))
        });
        self.field_lengths.push(fields.each_ref().map(|terms| terms.len() as f32));
        for (field, terms) in fields.into_iter().enumerate() {
            for term in terms {
                let list = self.term_frequencies.entry(term).or_default();
                if list.last().is_none_or(|(last, _)| *last != document) {
                    list.push((document, FieldValues::default()));
                }
                list.last_mut().expect("just pushed").1[field] += 1.0;
            }
        }
    }
}

/// A subset of one [`Postings`]: for each document, its index among all candidates, if any.
pub struct DocumentSelection<'a> {
    pub postings: &'a Postings,
    pub candidate_indices: Vec<Option<usize>>,
}

/// A selected document that contains a term.
struct TermMatch<'a> {
    candidate_index: usize,
    counts: &'a FieldValues,
    lengths: &'a FieldValues,
}

impl DocumentSelection<'_> {
    pub fn count_documents(&self, term: &str, scope: FieldScope) -> usize {
        self.list_matches(term, scope).count()
    }

    fn list_matches(&self, term: &str, scope: FieldScope) -> impl Iterator<Item = TermMatch<'_>> {
        let documents = self.postings.term_frequencies.get(term).into_iter().flatten();
        documents.filter_map(move |(document, counts)| {
            scope.list_present_fields(counts).next()?;
            Some(TermMatch {
                candidate_index: self.candidate_indices[*document as usize]?,
                counts,
                lengths: &self.postings.field_lengths[*document as usize],
            })
        })
    }
}

#[derive(Clone, Copy, Default)]
pub struct TextScore {
    pub bm25: f32,
    /// The fraction of the query's terms that the document contains.
    pub coverage: f32,
}

/// `terms` must be distinct.
pub fn score_documents(
    selections: &[DocumentSelection<'_>],
    candidate_count: usize,
    terms: &[String],
    scope: FieldScope,
) -> Vec<TextScore> {
    let average_lengths = compute_average_lengths(selections);
    let compute_frequency = |TermMatch { counts, lengths, .. }: &TermMatch| -> f32 {
        let weigh_field = |field: usize| {
            let relative_length = lengths[field] / average_lengths[field];
            FIELD_WEIGHTS[field] * counts[field] / (1.0 - BM25_B + BM25_B * relative_length)
        };
        scope.list_present_fields(counts).map(weigh_field).sum()
    };

    let mut scores = vec![TextScore::default(); candidate_count];
    let mut matches = Vec::new();
    for term in terms {
        matches.extend(selections.iter().flat_map(|selection| selection.list_matches(term, scope)));
        let other_count = (candidate_count - matches.len()) as f32;
        let inverse_frequency = (1.0 + (other_count + 0.5) / (matches.len() as f32 + 0.5)).ln();
        for term_match in matches.drain(..) {
            let frequency = compute_frequency(&term_match);
            let score = &mut scores[term_match.candidate_index];
            score.bm25 += inverse_frequency * frequency * (BM25_K1 + 1.0) / (frequency + BM25_K1);
            score.coverage += 1.0 / terms.len() as f32;
        }
    }
    scores
}

/// An example field is averaged only over the documents that have it.
fn compute_average_lengths(selections: &[DocumentSelection<'_>]) -> FieldValues {
    let mut sums = FieldValues::default();
    let mut counts = FieldValues::default();
    for DocumentSelection { postings, candidate_indices } in selections {
        let documents = postings.field_lengths.iter().zip(candidate_indices);
        for (lengths, _) in documents.filter(|(_, index)| index.is_some()) {
            for (field, length) in lengths.iter().enumerate() {
                sums[field] += length;
                counts[field] += f32::from(field < DEFINITION_FIELD_COUNT || *length > 0.0);
            }
        }
    }
    std::array::from_fn(|field| sums[field] / counts[field].max(1.0))
}
