//! Routes a search. Explicit input takes precedence over ranking, in this order: an exact tool
//! name, `serverName`, a server's full prefix, and `routing_hints`.

use std::{cmp::Reverse, sync::Arc};

use gateway_core::{
    RawObject,
    catalog::{CatalogView, ServerCatalogEntry, ToolTarget},
    ranking::{MatchConfidence, Ranker, Ranking, RelevanceScore, SearchHit},
};
use gateway_protocol::{MAX_NAME_BYTES, MemberTooLong};
use gateway_scheduler::offload;

use crate::{NameTable, context::LazyContext, listing::format_server_list};

const DEFAULT_RESULT_LIMIT: usize = 5;
const MAX_RESULT_LIMIT: usize = 50;
/// The default limit when the match is clear.
const CLEAR_MATCH_RESULT_LIMIT: usize = 2;
/// How many further candidates a response names, and how many when it lists a server's tools.
pub const MAX_FURTHER_CANDIDATES: usize = 3;
const MAX_LISTED_TOOLS: usize = 500;
const MAX_QUERY_BYTES: usize = 256 << 10;
const MAX_REPORTED_SERVERS: usize = 5;

#[derive(Debug, thiserror::Error)]
pub enum SearchError {
    #[error("`{0}` must be a string.")]
    NotString(&'static str),
    #[error("{0}")]
    InvalidLimit(String),
    #[error("`query` must describe the task.")]
    EmptyQuery,
    #[error("`query` is longer than {MAX_QUERY_BYTES} bytes.")]
    QueryTooLong,
    #[error(transparent)]
    ArgumentTooLong(#[from] MemberTooLong),
    #[error("No server is named `{name:.64}`. Servers: {server_list}.")]
    UnknownServer { name: String, server_list: String },
}

pub struct SearchRequest {
    pub query: String,
    pub server: Option<String>,
    /// With `None`, the number of tools depends on the confidence.
    pub limit: Option<usize>,
}

impl SearchRequest {
    pub fn new(query: &str) -> Self {
        Self { query: query.into(), server: None, limit: None }
    }

    pub(crate) fn from_arguments(arguments: &RawObject) -> Result<Self, SearchError> {
        arguments.check_lengths(&[("serverName", MAX_NAME_BYTES)])?;
        let get_string = |key| {
            let value = arguments.get(key).filter(|value| !value.is_null());
            value.map(|value| value.as_str().ok_or(SearchError::NotString(key))).transpose()
        };
        let limit = arguments
            .get_number("limit")
            .map_err(|error| SearchError::InvalidLimit(error.to_string()))?
            .map(|limit| limit as usize);
        let server = get_string("serverName")?.filter(|name| !name.is_empty()).map(String::from);
        Ok(Self { query: get_string("query")?.unwrap_or_default().into(), server, limit })
    }
}

#[derive(Default)]
pub struct SearchResult {
    pub ranking: Ranking,
    /// The tools that the response describes, best first.
    pub tools: Vec<ToolTarget>,
    /// The tools that the response only names.
    pub more: Vec<ToolTarget>,
    /// `tools` and `more` are all the tools of the server that the caller named.
    pub lists_all_tools: bool,
    /// The query is empty, so no tool is the best.
    pub is_unranked: bool,
    /// The caller gave a `limit`, so none of `tools` may be moved to `more`.
    pub has_explicit_limit: bool,
    /// The server to start, if the search identifies exactly one.
    pub server: Option<String>,
}

enum SearchRoute<'a> {
    /// The caller named the server, so only its tools are ranked.
    Named(&'a ServerCatalogEntry),
    /// The server's `routing_hints` match, so its tools come first.
    Hinted(&'a ServerCatalogEntry),
    Ambiguous,
    Unrestricted,
}

#[derive(Clone)]
pub struct ToolSearch {
    pub context: Arc<LazyContext>,
    pub ranker: Arc<dyn Ranker>,
}

impl ToolSearch {
    pub async fn search_tools(
        &self,
        view: &CatalogView,
        request: &SearchRequest,
    ) -> Result<SearchResult, SearchError> {
        let query = request.query.trim();
        let limit = request.limit.unwrap_or(DEFAULT_RESULT_LIMIT).clamp(1, MAX_RESULT_LIMIT);
        if query.len() > MAX_QUERY_BYTES {
            return Err(SearchError::QueryTooLong);
        }
        // Routing compares the query with every server.
        offload().await;
        let names = self.context.get_name_table(view);
        let route = match &request.server {
            Some(name) => SearchRoute::Named(find_server_by_name(view, name)?),
            None if query.is_empty() => return Err(SearchError::EmptyQuery),
            None => {
                route_by_prefix(&names, view, query).unwrap_or_else(|| route_by_hints(view, query))
            }
        };
        let scope = match route {
            SearchRoute::Named(entry) => view.with_server_filter(&entry.server.name),
            _ => view.clone(),
        };

        let exact_matches = find_exact_matches(&names, &scope, query);
        let mut result = if let Some(first_match) = exact_matches.first() {
            let server = (exact_matches.len() == 1).then(|| first_match.server.name.clone());
            let confidence =
                if server.is_some() { MatchConfidence::Clear } else { MatchConfidence::Several };
            let hits = exact_matches.into_iter().map(build_unscored_hit).collect();
            let ranking = Ranking { hits, confidence, ..Ranking::default() };
            SearchResult { ranking, server, ..SearchResult::default() }
        } else {
            self.rank_by_route(&names, &scope, route, query, limit).await
        };
        let is_clear = result.ranking.confidence == MatchConfidence::Clear;
        let tool_limit =
            if is_clear && request.limit.is_none() { CLEAR_MATCH_RESULT_LIMIT } else { limit };
        result.has_explicit_limit = request.limit.is_some();
        result.select_response_tools(&scope, tool_limit);
        result.ranking.hits.truncate(limit);
        let mut reasons = describe_missing_catalogs(&scope);
        reasons.extend(result.ranking.degradation_reason);
        result.ranking.degradation_reason = (!reasons.is_empty()).then(|| reasons.join("; "));
        Ok(result)
    }

    async fn rank_by_route(
        &self,
        names: &NameTable,
        scope: &CatalogView,
        route: SearchRoute<'_>,
        query: &str,
        limit: usize,
    ) -> SearchResult {
        let candidate_count = limit + MAX_FURTHER_CANDIDATES;
        let (SearchRoute::Named(entry) | SearchRoute::Hinted(entry)) = route else {
            let ranking = self.ranker.rank_tools(scope, query, candidate_count).await;
            let is_clear = ranking.confidence == MatchConfidence::Clear
                && matches!(route, SearchRoute::Unrestricted);
            let server =
                ranking.hits.first().filter(|_| is_clear).map(|hit| hit.target.server.name.clone());
            return SearchResult { ranking, server, ..SearchResult::default() };
        };
        let server_name = entry.server.name.clone();
        let server_view = scope.with_server_filter(&server_name);
        let server_query = query.replace(&names.naming.format_server_prefix(&server_name), " ");
        let is_unranked = server_query.trim().is_empty();
        let mut ranking = if is_unranked {
            Ranking::default()
        } else {
            self.ranker.rank_tools(&server_view, &server_query, candidate_count).await
        };
        let has_no_match = ranking.confidence == MatchConfidence::None;
        if ranking.hits.is_empty() {
            ranking.hits = server_view.list_targets().take(limit).map(build_unscored_hit).collect();
        }
        if has_no_match && !ranking.hits.is_empty() {
            ranking.confidence = MatchConfidence::Several;
        }
        let is_hinted = matches!(route, SearchRoute::Hinted(_));
        if is_hinted {
            // A hint is one word of the query, and must not hide a better tool of another server.
            let global_ranking = self.ranker.rank_tools(scope, query, candidate_count).await;
            let remaining_hits = ranking.hits.split_off(ranking.hits.len().min(limit.div_ceil(2)));
            for hit in global_ranking.get_relevant_hits().iter().cloned().chain(remaining_hits) {
                if ranking.hits.iter().all(|other| other.target != hit.target) {
                    ranking.hits.push(hit);
                }
            }
        }
        SearchResult {
            server: (!ranking.hits.is_empty()).then_some(server_name),
            lists_all_tools: !is_hinted && (has_no_match || ranking.is_weak),
            is_unranked,
            ranking,
            ..SearchResult::default()
        }
    }
}

impl SearchResult {
    /// Fills `tools` with the first `limit` relevant hits, and `more` with what follows them.
    fn select_response_tools(&mut self, scope: &CatalogView, limit: usize) {
        let mut targets = self.ranking.get_relevant_hits().iter().map(|hit| hit.target.clone());
        self.tools = targets.by_ref().take(limit).collect();
        if self.lists_all_tools {
            let other_tools = scope.list_targets().filter(|target| !self.tools.contains(target));
            self.more = other_tools.take(MAX_LISTED_TOOLS).collect();
        } else if self.ranking.confidence != MatchConfidence::None {
            self.more = targets.take(MAX_FURTHER_CANDIDATES).collect();
        }
    }
}

fn build_unscored_hit(target: ToolTarget) -> SearchHit {
    SearchHit { target, score: RelevanceScore::default(), matched_example: None }
}

/// A plain word such as "search" may equal a tool name by chance, so it is ranked like any query.
fn find_exact_matches(names: &NameTable, view: &CatalogView, query: &str) -> Vec<ToolTarget> {
    let is_identifier = !query.contains(' ') && query.chars().skip(1).any(|c| !c.is_lowercase());
    match names.resolve_tool(view, query) {
        Some(target) => vec![target],
        None if is_identifier => view
            .list_servers()
            .filter_map(|entry| view.find_target(&entry.server.name, query))
            .collect(),
        None => Vec::new(),
    }
}

/// Returns the case-sensitive matches, or else the case-insensitive ones. `predicate` must apply
/// its second argument to the strings that it compares.
fn find_servers_with_case_fallback(
    view: &CatalogView,
    predicate: impl Fn(&ServerCatalogEntry, fn(&str) -> String) -> bool,
) -> Vec<&ServerCatalogEntry> {
    let find_servers = |fold_case| {
        view.list_servers().filter(|entry| predicate(entry, fold_case)).collect::<Vec<_>>()
    };
    let exact_matches = find_servers(str::to_owned);
    if exact_matches.is_empty() { find_servers(str::to_lowercase) } else { exact_matches }
}

fn find_server_by_name<'a>(
    view: &'a CatalogView,
    name: &str,
) -> Result<&'a ServerCatalogEntry, SearchError> {
    let entries = find_servers_with_case_fallback(view, |entry, fold_case| {
        fold_case(&entry.server.name) == fold_case(name.trim())
    });
    match entries[..] {
        [entry] => Ok(entry),
        _ => Err(SearchError::UnknownServer {
            name: name.into(),
            server_list: format_server_list(view),
        }),
    }
}

fn route_by_prefix<'a>(
    names: &NameTable,
    view: &'a CatalogView,
    query: &str,
) -> Option<SearchRoute<'a>> {
    if !query.contains("__") {
        return None;
    }
    let format_prefix =
        |entry: &ServerCatalogEntry| names.naming.format_server_prefix(&entry.server.name);
    let entries = find_servers_with_case_fallback(view, |entry, fold_case| {
        fold_case(query).contains(&fold_case(&format_prefix(entry)))
    });
    // `mcp__a__b__` also contains `mcp__a__`, and the longer prefix takes precedence.
    let longest = entries.iter().max_by_key(|entry| entry.server.name.len())?;
    let is_unique =
        entries.iter().all(|entry| format_prefix(longest).starts_with(&format_prefix(entry)));
    Some(if is_unique { SearchRoute::Named(longest) } else { SearchRoute::Ambiguous })
}

fn route_by_hints<'a>(view: &'a CatalogView, query: &str) -> SearchRoute<'a> {
    let query = query.to_lowercase();
    let count_matches = |entry: &ServerCatalogEntry| {
        let hints = entry.server.routing_hints.iter();
        hints.filter(|hint| contains_hint(&query, &hint.trim().to_lowercase())).count()
    };
    let mut candidates: Vec<_> = view
        .list_servers()
        .map(|entry| (count_matches(entry), entry))
        .filter(|(match_count, _)| *match_count > 0)
        .collect();
    candidates.sort_by_key(|(match_count, _)| Reverse(*match_count));
    match candidates[..] {
        [] => SearchRoute::Unrestricted,
        [(first_count, _), (second_count, _), ..] if first_count == second_count => {
            SearchRoute::Ambiguous
        }
        [(_, entry), ..] => SearchRoute::Hinted(entry),
    }
}

/// Matches whole ASCII words with an optional plural: "api" does not match "capital", and "file"
/// matches "files". A non-ASCII hint such as "文件" matches as a substring.
fn contains_hint(query: &str, hint: &str) -> bool {
    let is_word_char = |c: char| c.is_ascii_alphanumeric();
    !hint.is_empty()
        && query.match_indices(hint).any(|(offset, _)| {
            let suffix = query[offset + hint.len()..].trim_prefix('s');
            let starts_mid_word =
                hint.starts_with(is_word_char) && query[..offset].ends_with(is_word_char);
            let ends_mid_word = hint.ends_with(is_word_char) && suffix.starts_with(is_word_char);
            !starts_mid_word && !ends_mid_word
        })
}

fn describe_missing_catalogs(view: &CatalogView) -> Vec<String> {
    let entries: Vec<_> = view.list_servers().filter(|entry| entry.catalog.is_none()).collect();
    let describe_entry = |entry: &&ServerCatalogEntry| {
        let name = &entry.server.name;
        match entry.fetch_error.as_ref().and_then(|error| error.cause.lines().next()) {
            Some(cause) => format!("server `{name}`: {cause:.160}"),
            None => format!("the tools of server `{name}` are still being read"),
        }
    };
    let mut reasons: Vec<_> =
        entries.iter().take(MAX_REPORTED_SERVERS).map(describe_entry).collect();
    if entries.len() > MAX_REPORTED_SERVERS {
        reasons
            .push(format!("{} more servers have no catalog", entries.len() - MAX_REPORTED_SERVERS));
    }
    reasons
}
