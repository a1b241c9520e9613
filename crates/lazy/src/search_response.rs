//! Renders a search response within its token budget. A schema is never truncated.

use std::collections::BTreeMap;

use gateway_core::{
    RawJson, RawObject,
    catalog::{CatalogView, ToolTarget},
    ranking::MatchConfidence,
};
use gateway_scheduler::run_offloaded;

use crate::{
    NameTable, SearchResult, context::LazyContext, return_types::ReturnTypes,
    search::MAX_FURTHER_CANDIDATES, signature::render_signature, tokens::count_tokens,
};

/// An upper bound, so that a long text is known to exceed the budget without being tokenized.
const MAX_BYTES_PER_TOKEN: usize = 32;
/// The budget of a response whose `match` is `none`.
const NO_MATCH_TOKEN_BUDGET: usize = 200;
/// Without a `limit`, the tools after the first few are only named if they would pass this size.
const TARGET_TOKENS: usize = 450;
const MIN_DESCRIBED_TOOLS: usize = 3;
/// The budgets of `returns` beside a schema, and beside a signature.
const SCHEMA_RETURNS_TOKENS: usize = 120;
const SIGNATURE_RETURNS_TOKENS: usize = 20;

/// How much of a tool's definition its entry in `tools` has.
#[derive(Clone, Copy, PartialEq)]
enum EntryDetail {
    /// The whole description and `inputSchema`.
    Schema,
    /// One line of description, and `signature`.
    Signature,
    /// One line of description.
    Summary,
}

/// The members of a response, before the token budget is applied.
struct SearchResponse {
    result: SearchResult,
    /// The name and instructions of the server that the search likely refers to.
    instructions: Option<(String, String)>,
    connect_links: Option<RawObject>,
    hint: Option<String>,
    files_note: Option<String>,
    return_types: ReturnTypes,
    token_budget: usize,
}

pub async fn render_search_response(
    context: &LazyContext,
    view: &CatalogView,
    result: SearchResult,
) -> String {
    let names = context.get_name_table(view);
    let connect_links = collect_connect_links(context, view, &result);
    let hint = match connect_links {
        Some(_) => Some("The user must first open the link under `connect`.".into()),
        None => build_weak_match_hint(context, view, &result),
    };
    let response = SearchResponse {
        instructions: find_likely_instructions(view, &result),
        connect_links,
        hint,
        files_note: build_files_note(&names, &result),
        return_types: ReturnTypes {
            user: view.get_user_id().clone(),
            result_shapes: context.result_shapes.get().cloned(),
        },
        token_budget: context.settings.load().token_budget,
        result,
    };
    run_offloaded(move || response.render_within_budget(&names).as_text().to_owned()).await
}

/// Returns the connect URL of each server in `tools` that the user has not connected.
fn collect_connect_links(
    context: &LazyContext,
    view: &CatalogView,
    result: &SearchResult,
) -> Option<RawObject> {
    let links = result.tools.iter().filter_map(|ToolTarget { server, .. }| {
        Some((&*server.name, context.registry.get_connect_url(view.principal(), server)?.into()))
    });
    let links: BTreeMap<_, RawJson> = links.collect();
    (!links.is_empty()).then(|| links.into_iter().collect())
}

/// Names the next steps, cheapest first.
fn build_weak_match_hint(
    context: &LazyContext,
    view: &CatalogView,
    result: &SearchResult,
) -> Option<String> {
    let ranking = &result.ranking;
    let has_no_match = ranking.confidence == MatchConfidence::None;
    if !has_no_match && !ranking.is_weak {
        return None;
    }
    if ranking.is_language_unsupported {
        return Some("Search again in English.".into());
    }
    let mut steps = Vec::new();
    if !result.lists_all_tools && view.list_targets().next().is_some() {
        steps.push("To list a server's tools, search with serverName and an empty query.".into());
    }
    if has_no_match {
        let mut providers = context.builtin_tools.iter().map(|(_, provider)| provider);
        steps.extend(providers.find_map(|provider| provider.get_no_match_hint()));
    }
    (!steps.is_empty()).then(|| steps.join(" "))
}

/// The tool that reads files is unlisted, so it is named where a server can save one.
fn build_files_note(names: &NameTable, result: &SearchResult) -> Option<String> {
    result.tools.first().filter(|target| target.server.uses_user_directory())?;
    let tool_name = names.naming.format_builtin_name("mcp__router__read_file");
    Some(format!("{tool_name}(path?) lists or reads the user's files, which this server shares."))
}

/// A server is likely if the match is clear, or if the query is routed to it and matches well.
fn find_likely_instructions(view: &CatalogView, result: &SearchResult) -> Option<(String, String)> {
    let server_name = &result.tools.first()?.server.name;
    let is_likely = result.server.as_ref() == Some(server_name)
        && !result.ranking.is_weak
        && !result.lists_all_tools;
    let entry = view.find_server(server_name).filter(|_| is_likely)?;
    Some((server_name.clone(), entry.catalog.as_ref()?.get_instructions()?))
}

impl SearchResponse {
    /// The first schema is always included. Signatures come next, and instructions get the
    /// remainder, up to half of the budget.
    fn render_within_budget(&self, names: &NameTable) -> RawJson {
        let tools = &self.result.tools;
        let build_entries = |detail| -> Vec<_> {
            tools
                .iter()
                .map(|target| build_tool_entry(names, &self.return_types, target, detail))
                .collect()
        };
        let summaries = build_entries(EntryDetail::Summary);
        if self.result.ranking.confidence == MatchConfidence::None {
            let token_budget = self.token_budget.min(NO_MATCH_TOKEN_BUDGET);
            let signatures = build_entries(EntryDetail::Signature);
            // Without a match, a tool whose signature does not fit is only named.
            let render_prefix = |count| self.render_json(names, &signatures[..count], None);
            let count = find_max_count(tools.len(), |count| {
                fits_budget(&render_prefix(count), token_budget)
            });
            return match summaries.first() {
                Some(summary) if count == 0 => {
                    self.render_json(names, std::slice::from_ref(summary), None)
                }
                _ => render_prefix(count),
            };
        }

        let mut detailed = build_entries(EntryDetail::Signature);
        if let Some(best_tool) = tools.first().filter(|_| !self.result.is_unranked) {
            detailed[0] =
                build_tool_entry(names, &self.return_types, best_tool, EntryDetail::Schema);
        }
        detailed.truncate(self.count_described_tools(names, &detailed));
        let select_entries = |count: usize| {
            let detailed_count = count.max(1).min(detailed.len());
            [&detailed[..detailed_count], &summaries[detailed_count..detailed.len()]].concat()
        };
        let entries = select_entries(find_max_count(detailed.len(), |count| {
            fits_budget(&self.render_json(names, &select_entries(count), None), self.token_budget)
        }));
        self.render_json(names, &entries, self.truncate_instructions(names, &entries))
    }

    fn count_described_tools(&self, names: &NameTable, entries: &[RawJson]) -> usize {
        let result = &self.result;
        if result.has_explicit_limit
            || result.lists_all_tools
            || entries.len() <= MIN_DESCRIBED_TOOLS
        {
            return entries.len();
        }
        let extra_count = find_max_count(entries.len() - MIN_DESCRIBED_TOOLS, |count| {
            let response = self.render_json(names, &entries[..MIN_DESCRIBED_TOOLS + count], None);
            fits_budget(&response, TARGET_TOKENS)
        });
        MIN_DESCRIBED_TOOLS + extra_count
    }

    /// Returns the longest prefix of the instructions that fits and ends at a sentence boundary.
    fn truncate_instructions(&self, names: &NameTable, entries: &[RawJson]) -> Option<RawObject> {
        let (server_name, text) = self.instructions.as_ref()?;
        let max_tokens = if entries.len() == 1 { self.token_budget } else { self.token_budget / 2 };
        let sentence_ends: Vec<_> = text
            .match_indices(['\n', '.', '。'])
            .map(|(offset, delimiter)| offset + delimiter.len())
            .filter(|end| *end < text.len())
            .chain([text.len()])
            .take_while(|end| *end / MAX_BYTES_PER_TOKEN < max_tokens)
            .collect();
        let take_sentences = |count: usize| {
            let end = *sentence_ends[..count].last()?;
            let prefix = if end == text.len() {
                text.clone()
            } else {
                format!("{}…", text[..end].trim_end())
            };
            Some(RawObject::from_iter([(&**server_name, prefix.into())]))
        };
        take_sentences(find_max_count(sentence_ends.len(), |count| {
            let instructions = take_sentences(count);
            instructions.as_ref().is_none_or(|object| fits_budget(&object.to_json(), max_tokens))
                && fits_budget(&self.render_json(names, entries, instructions), self.token_budget)
        }))
    }

    /// The tools that have no entry in `entries` are named in `more`.
    fn render_json(
        &self,
        names: &NameTable,
        entries: &[RawJson],
        instructions: Option<RawObject>,
    ) -> RawJson {
        let SearchResult { ranking, tools, more, lists_all_tools, .. } = &self.result;
        let max_names = if *lists_all_tools { usize::MAX } else { MAX_FURTHER_CANDIDATES };
        let more: Vec<_> = tools[entries.len()..].iter().chain(more).take(max_names).collect();
        let more_names = more.iter().map(|target| names.get_tool_name(target).into());
        RawObject::new()
            .with_member("tools", RawJson::from_items(entries.iter().cloned()))
            .with_optional_member(
                "more",
                (!more.is_empty()).then(|| RawJson::from_items(more_names)),
            )
            .with_member("match", ranking.confidence.as_str())
            .with_optional_member("instructions", instructions)
            .with_optional_member("incomplete", ranking.degradation_reason.as_deref())
            .with_optional_member("connect", self.connect_links.clone())
            .with_optional_member("files", self.files_note.as_deref())
            .with_optional_member("hint", self.hint.as_deref())
            .to_json()
    }
}

/// Returns the largest count up to `max_count` that `fits`, or 0. The usual answer is tried first.
fn find_max_count(max_count: usize, fits: impl Fn(usize) -> bool) -> usize {
    if fits(max_count) {
        return max_count;
    }
    (1..max_count).collect::<Vec<_>>().partition_point(|count| fits(*count))
}

/// A token is at least one byte, so a short text is not tokenized.
fn fits_budget(json: &RawJson, token_budget: usize) -> bool {
    let text = json.as_text();
    text.len() < token_budget
        || (text.len() / MAX_BYTES_PER_TOKEN < token_budget && count_tokens(text) < token_budget)
}

fn build_tool_entry(
    names: &NameTable,
    return_types: &ReturnTypes,
    target: &ToolTarget,
    detail: EntryDetail,
) -> RawJson {
    let tool = &target.tool;
    let has_schema = detail == EntryDetail::Schema;
    let description = if has_schema { tool.description.clone() } else { tool.get_summary() };
    let signature =
        (detail == EntryDetail::Signature).then(|| render_signature(&tool.input_schema));
    let return_type = match detail {
        EntryDetail::Schema => return_types.render_return_type(target, SCHEMA_RETURNS_TOKENS),
        EntryDetail::Signature => return_types.render_return_type(target, SIGNATURE_RETURNS_TOKENS),
        EntryDetail::Summary => None,
    };
    RawObject::new()
        .with_member("name", names.get_tool_name(target))
        .with_member("description", description)
        .with_member("readOnly", tool.read_only)
        .with_optional_member("inputSchema", has_schema.then(|| tool.input_schema.clone()))
        .with_optional_member("signature", signature)
        .with_optional_member("returns", return_type)
        .into()
}
