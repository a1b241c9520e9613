//! Decides which tools of a catalog are tools that have shipped examples.
//!
//! A name is necessary but not sufficient, since unrelated servers share names such as `search`.
//! The tool's definition must also resemble the shipped one, or the catalog as a whole must be
//! recognized, which covers a tool whose definition a new version has rewritten.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use gateway_core::catalog::Tool;

use super::shipped::{ShippedTool, find_shipped_tools, normalize_name};
use crate::terms::extract_terms;

/// A tool is recognized from this similarity, with this many distinctive words in common.
const MIN_TOOL_SIMILARITY: f32 = 0.5;
const MIN_DISTINCTIVE_WORDS: usize = 3;
/// A catalog is recognized from this many recognized tools.
const MIN_RECOGNIZED_TOOLS: usize = 3;
/// It is also recognized if half of its names match, and either one tool is recognized, or this
/// many names match with this mean similarity.
const MIN_MEAN_SIMILARITY: f32 = 0.3;
const MIN_MATCHING_NAMES: usize = 5;

/// Unrelated tools share these parameter names, so they are not distinctive.
#[rustfmt::skip]
const GENERIC_PARAMETERS: &[&str] = &[
    "assignee", "body", "content", "count", "cursor", "description", "filter", "id", "labels", "limit",
    "maxresults", "message", "name", "offset", "page", "path", "priority", "q", "query", "sort",
    "status", "text", "title", "type", "url",
];

/// A tool of the catalog, compared with a shipped tool of the same name.
struct NameMatch {
    tool_index: usize,
    shipped: &'static ShippedTool,
    /// From 0 to 1.
    similarity: f32,
    is_recognized: bool,
}

/// Returns the shipped counterpart of each tool, in the order of `tools`.
pub fn match_shipped_tools(tools: &[Arc<Tool>]) -> Vec<Option<&'static ShippedTool>> {
    let mut matches_by_file: HashMap<_, Vec<_>> = HashMap::new();
    for (tool_index, tool) in tools.iter().enumerate() {
        for shipped in find_shipped_tools(&tool.name) {
            let name_match = compare_definitions(tool_index, tool, shipped);
            matches_by_file.entry(shipped.file_name).or_default().push(name_match);
        }
    }
    // Forks share tools, so the file that fits the whole catalog best takes precedence.
    let mut files: Vec<_> = matches_by_file.into_iter().collect();
    files.sort_by(|(a_name, a), (b_name, b)| {
        sum_similarities(b).total_cmp(&sum_similarities(a)).then(a_name.cmp(b_name))
    });
    let mut counterparts = vec![None; tools.len()];
    for (_, matches) in files {
        let is_same_server = is_catalog_recognized(&matches, tools.len());
        for name_match in matches.iter().filter(|tool| is_same_server || tool.is_recognized) {
            counterparts[name_match.tool_index].get_or_insert(name_match.shipped);
        }
    }
    counterparts
}

fn sum_similarities(matches: &[NameMatch]) -> f32 {
    matches.iter().map(|name_match| name_match.similarity).sum()
}

fn is_catalog_recognized(matches: &[NameMatch], tool_count: usize) -> bool {
    let recognized_count = matches.iter().filter(|name_match| name_match.is_recognized).count();
    let is_similar = matches.len() >= MIN_MATCHING_NAMES
        && sum_similarities(matches) / matches.len() as f32 >= MIN_MEAN_SIMILARITY;
    recognized_count >= MIN_RECOGNIZED_TOOLS
        || (2 * matches.len() >= tool_count && (recognized_count > 0 || is_similar))
}

/// The similarity is the mean of the fraction of keywords that the description has, and of the
/// Dice coefficient of the parameter names.
fn compare_definitions(tool_index: usize, tool: &Tool, shipped: &'static ShippedTool) -> NameMatch {
    let description: HashSet<_> = extract_terms(&tool.description).into_iter().collect();
    let keywords = extract_terms(shipped.keywords);
    let keyword_count = keywords.iter().filter(|keyword| description.contains(*keyword)).count();

    let parameters: HashSet<_> =
        tool.parameters.iter().map(|parameter| normalize_name(&parameter.name)).collect();
    let shipped_parameters: HashSet<_> =
        shipped.parameters.split_whitespace().map(normalize_name).collect();
    let common_parameters: Vec<_> = parameters.intersection(&shipped_parameters).collect();

    let ratios: Vec<f32> = [
        (keyword_count, keywords.len()),
        (2 * common_parameters.len(), parameters.len() + shipped_parameters.len()),
    ]
    .into_iter()
    .filter(|(_, total)| *total > 0)
    .map(|(count, total)| count as f32 / total as f32)
    .collect();
    let similarity = ratios.iter().sum::<f32>() / ratios.len().max(1) as f32;
    let distinctive_parameters =
        common_parameters.iter().filter(|name| !GENERIC_PARAMETERS.contains(&name.as_str()));
    let is_recognized = similarity >= MIN_TOOL_SIMILARITY
        && keyword_count + distinctive_parameters.count() >= MIN_DISTINCTIVE_WORDS;
    NameMatch { tool_index, shipped, similarity, is_recognized }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, json};

    use super::*;

    /// Each tool is a name, a description and its parameter names.
    fn match_file_names(tools: &[(&str, &str, &str)]) -> Vec<Option<&'static str>> {
        let parse_tool = |(name, description, parameters): &(&str, &str, &str)| {
            let properties: Map<_, _> =
                parameters.split_whitespace().map(|name| (name.into(), json!({}))).collect();
            let schema = json!({ "properties": properties });
            let tool = json!({ "name": name, "description": description, "inputSchema": schema });
            Arc::new(Tool::parse(&tool.into(), 0).unwrap())
        };
        let matches = match_shipped_tools(&tools.iter().map(parse_tool).collect::<Vec<_>>());
        matches.into_iter().map(|shipped| Some(shipped?.file_name)).collect()
    }

    #[test]
    fn reworded_tool_is_recognized_by_its_parameters() {
        let tool = ("fetch", "Downloads a page.", "url max_length start_index raw");
        assert_eq!(match_file_names(&[tool]), [Some("fetch")]);
    }

    #[test]
    fn rewritten_tool_is_recognized_by_its_catalog() {
        let rewritten = ("getCurrentTime", "Reads the clock.", "zone");
        assert_eq!(match_file_names(&[rewritten]), [None]);
        let sibling = ("convert_time", "", "source_timezone time target_timezone");
        assert_eq!(match_file_names(&[rewritten, sibling]), [Some("time"); 2]);
    }

    #[test]
    fn unrelated_tools_with_common_names_are_not_matched() {
        let tools = [
            ("search", "Search the staff directory and return the results.", "query limit"),
            ("create_issue", "Create a new issue for the facilities team.", "title body labels"),
            ("get_issue", "Get the details of an issue.", "id"),
            ("list_issues", "List issues, with filtering options.", "status page"),
            ("update_issue", "Update an existing issue.", "id title body"),
            ("fetch", "Fetch a parcel from the mail room.", "url"),
        ];
        assert_eq!(match_file_names(&tools), [None; 6]);
        for tool in tools {
            assert_eq!(match_file_names(&[tool]), [None], "{tool:?}");
        }
    }
}
