//! The index of one catalog: postings and passages of its tools and of their example requests.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, OnceLock},
};

use gateway_core::{
    catalog::{Catalog, Tool, ToolSource},
    server::ServerConfig,
};

use crate::{
    examples::{ExampleSettings, compute_definition_hash, match_shipped_tools},
    lexical::Postings,
    passages::{Passage, find_missing_embeddings, reuse_vectors},
    queries::ExamplesByHash,
    scoring::{compute_cosine_similarity, compute_normalized_sum},
    terms::{contains_cjk, extract_terms, split_identifier},
};

/// The weight of the examples' centroid in a tool's blended vector. Its definition has weight 1.
const EXAMPLE_CENTROID_WEIGHT: f32 = 1.5;
/// The closest example's share of the cosine. Below the minimum, examples are not compared singly.
const CLOSEST_EXAMPLE_SHARE: f32 = 0.3;
const MIN_COSINE_FOR_CLOSEST_EXAMPLE: f32 = 0.15;
/// Further shipped examples are matched by keywords only, so that examples do not double the time
/// of the first indexing.
const MAX_EMBEDDED_SHIPPED_EXAMPLES: usize = 5;
/// A word that begins this many tool names, and a quarter of them, is a product name like `jira`.
const MIN_PREFIXED_TOOLS: usize = 5;
const COMMON_VERBS: &str = "add create delete find get list query read search set update";

/// Each `Vec` with an element for each tool is in the order of the catalog.
pub struct IndexSegment {
    pub server: Arc<ServerConfig>,
    pub catalog: Arc<Catalog>,
    /// The terms by which a query can name the server.
    pub name_terms: Vec<String>,
    pub postings: Postings,
    pub passages: Vec<Passage>,
    /// Those of all tools, indexed by `ToolExamples::passage_range`.
    pub example_passages: Vec<Passage>,
    examples: Vec<ToolExamples>,
    /// Set once this segment's vectors have been loaded from the store.
    pub vectors_loaded: tokio::sync::OnceCell<()>,
}

struct ToolExamples {
    /// Those that have a passage come first.
    requests: Vec<String>,
    passage_range: Range<usize>,
    blended_vector: OnceLock<Option<Vec<f32>>>,
    /// The definition's hash, if the generator should write examples for the tool.
    pending_hash: Option<String>,
}

impl IndexSegment {
    pub fn new(
        server: Arc<ServerConfig>,
        catalog: Arc<Catalog>,
        settings: &ExampleSettings,
        generated_examples: &ExamplesByHash,
        previous: Option<&IndexSegment>,
    ) -> Self {
        let server_words = format!("{} {}", server.name, server.routing_hints.join(" "));
        let mut postings = Postings::default();
        let mut passages = Vec::new();
        let mut example_passages = Vec::new();
        let mut examples = Vec::new();
        for (tool, shipped) in catalog.tools.iter().zip(match_shipped_tools(&catalog.tools)) {
            let shipped = shipped.filter(|_| {
                let mut patterns = settings.excluded_tools.iter();
                !patterns.any(|pattern| pattern.matches(&server.name, &tool.name))
            });
            let mut requests =
                server.tools.get(&tool.name).map_or_default(|config| config.examples.clone());
            let max_embedded_count = match shipped {
                Some(_) => requests.len() + MAX_EMBEDDED_SHIPPED_EXAMPLES,
                None => usize::MAX,
            };
            requests.extend(shipped.iter().flat_map(|tool| tool.list_requests()).map(String::from));
            let mut pending_hash = None;
            if requests.is_empty() && settings.generator.is_some() && is_searchable(&server, tool) {
                let hash = compute_definition_hash(tool);
                match generated_examples.get(&hash) {
                    Some(generated) => requests.clone_from(generated),
                    None => pending_hash = Some(hash),
                }
            }

            postings.add_document(&[
                &tool.name,
                &tool.description,
                &server_words,
                &join_details(&server, tool),
                &requests.join("\n"),
                shipped.map_or("", |tool| tool.server_uses),
            ]);
            passages.push(build_tool_passage(&server, tool));
            // The default model does not know these scripts, so they are matched by keywords only.
            requests.sort_by_key(|request| contains_cjk(request));
            let embedded_requests = requests
                .iter()
                .take(max_embedded_count)
                .take_while(|request| !contains_cjk(request));
            let start = example_passages.len();
            example_passages.extend(embedded_requests.map(|text| Passage::new([(1.0, &**text)])));
            examples.push(ToolExamples {
                requests,
                passage_range: start..example_passages.len(),
                blended_vector: OnceLock::new(),
                pending_hash,
            });
        }
        if let Some(previous) = previous {
            reuse_vectors(&mut passages, &previous.passages);
            reuse_vectors(&mut example_passages, &previous.example_passages);
        }
        Self {
            name_terms: collect_name_terms(&server, &catalog),
            server,
            catalog,
            postings,
            passages,
            example_passages,
            examples,
            vectors_loaded: Default::default(),
        }
    }

    pub fn has_examples(&self, tool_index: usize) -> bool {
        !self.examples[tool_index].requests.is_empty()
    }

    /// Returns the tools that wait for the generator, each with the hash of its definition.
    pub fn list_tools_without_examples(&self) -> impl Iterator<Item = (&Arc<Tool>, &str)> {
        let tools = self.catalog.tools.iter().zip(&self.examples);
        tools.filter_map(|(tool, examples)| Some((tool, examples.pending_hash.as_deref()?)))
    }

    /// The cosine between `query` and the tool with its examples. `None` until those have vectors.
    pub fn compute_example_cosine(&self, tool_index: usize, query: &[f32]) -> Option<f32> {
        let cosine = compute_cosine_similarity(query, self.get_blended_vector(tool_index)?)?;
        if cosine < MIN_COSINE_FOR_CLOSEST_EXAMPLE {
            return Some(cosine);
        }
        let (_, closest_cosine) = self.find_closest_example(tool_index, query)?;
        Some(cosine + CLOSEST_EXAMPLE_SHARE * (closest_cosine - cosine))
    }

    /// Returns the example whose vector is closest to `query`, and its cosine.
    pub fn find_closest_example(&self, tool_index: usize, query: &[f32]) -> Option<(&str, f32)> {
        let ToolExamples { requests, passage_range, .. } = &self.examples[tool_index];
        requests
            .iter()
            .zip(&self.example_passages[passage_range.clone()])
            .filter_map(|(request, passage)| {
                Some((&**request, compute_cosine_similarity(query, passage.vector()?)?))
            })
            .max_by(|(_, a), (_, b)| a.total_cmp(b))
    }

    /// Returns the example that has the most of the sorted `query_terms`, if it has any.
    pub fn find_example_by_terms(&self, tool_index: usize, query_terms: &[String]) -> Option<&str> {
        let count_common_terms = |request: &str| {
            let terms = extract_terms(request);
            terms.iter().filter(|term| query_terms.binary_search(term).is_ok()).count()
        };
        let requests = self.examples[tool_index].requests.iter();
        let (count, request) = requests.map(|text| (count_common_terms(text), text)).max()?;
        (count > 0).then_some(&**request)
    }

    fn get_blended_vector(&self, tool_index: usize) -> Option<&[f32]> {
        let ToolExamples { passage_range, blended_vector, .. } = &self.examples[tool_index];
        if passage_range.is_empty() {
            return None;
        }
        let passages = &self.example_passages[passage_range.clone()];
        let tool_vector = self.passages[tool_index].vector()?;
        if blended_vector.get().is_none() && !find_missing_embeddings(passages).is_empty() {
            return None;
        }
        let blend_vectors = || {
            let vectors = passages.iter().filter_map(Passage::vector);
            let centroid = compute_normalized_sum(vectors.map(|vector| (1.0, vector)))?;
            compute_normalized_sum([(1.0, tool_vector), (EXAMPLE_CENTROID_WEIGHT, &centroid[..])])
        };
        blended_vector.get_or_init(blend_vectors).as_deref()
    }
}

fn is_searchable(server: &ServerConfig, tool: &Tool) -> bool {
    tool.source == ToolSource::Listed && !tool.is_app_only && server.is_tool_enabled(&tool.name)
}

fn join_details(server: &ServerConfig, tool: &Tool) -> String {
    let parameters =
        tool.parameters.iter().flat_map(|parameter| [&*parameter.name, &parameter.description]);
    parameters.chain([&*server.description]).collect::<Vec<_>>().join(" ")
}

/// The terms of the server's name, and the product names that prefix its tools.
fn collect_name_terms(server: &ServerConfig, catalog: &Catalog) -> Vec<String> {
    let mut prefix_counts: HashMap<String, usize> = HashMap::new();
    for tool in &catalog.tools {
        if let Some(prefix) = extract_terms(&tool.name).into_iter().next() {
            *prefix_counts.entry(prefix).or_default() += 1;
        }
    }
    let min_count = MIN_PREFIXED_TOOLS.max(catalog.tools.len() / 4);
    prefix_counts.retain(|prefix, count| {
        *count >= min_count && !extract_terms(COMMON_VERBS).contains(prefix)
    });
    let mut terms = extract_terms(&server.name);
    terms.extend(prefix_counts.into_keys());
    terms.retain(|term| term.chars().count() > 1);
    terms
}

/// Three texts are blended: a long description would dominate the name, and a name alone says too
/// little.
fn build_tool_passage(server: &ServerConfig, tool: &Tool) -> Passage {
    let owner = split_identifier(&server.name);
    let tool_words = split_identifier(&tool.name);
    let parameters: Vec<_> =
        tool.parameters.iter().map(|parameter| split_identifier(&parameter.name)).collect();
    let full_text =
        format!("{owner}, {tool_words}: {} {}", tool.description, parameters.join(", "));
    let name = if tool_words.to_lowercase().contains(&owner.to_lowercase()) {
        tool_words
    } else {
        format!("{owner} {tool_words}")
    };
    Passage::new([(1.0, &*full_text), (1.0, &tool.description), (0.7, &name)])
}
