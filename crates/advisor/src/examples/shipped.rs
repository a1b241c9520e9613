//! The examples that are compiled into the binary. `data/examples/README.md` has their format.

use std::{collections::HashMap, sync::LazyLock};

macro_rules! include_example_files {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../data/examples/", $name, ".txt")))),*]
    };
}

/// The name and the contents of each file.
#[rustfmt::skip]
const EXAMPLE_FILES: &[(&str, &str)] = include_example_files![
    "airtable", "amap", "apify", "arxiv", "atlassian", "aws-docs", "brave-search", "chroma",
    "chrome-devtools", "circleci", "clickhouse", "context7", "dbhub", "desktop-commander", "docker",
    "duckdb", "duckduckgo", "elasticsearch", "everything", "exa", "excel", "fetch", "figma",
    "filesystem", "firecrawl", "git", "github", "github-reference", "gitlab", "gitlab-reference",
    "google-maps", "google-workspace", "grafana", "hubspot", "kubernetes", "linear", "markitdown",
    "memory", "mongodb", "motherduck", "mysql", "n8n", "neo4j", "netlify", "notion", "obsidian",
    "perplexity", "playwright", "postgres", "postgres-reference", "prometheus", "puppeteer",
    "qdrant", "redis", "searxng", "sentry", "sequential-thinking", "serena", "shadcn", "slack",
    "slack-reference", "sqlite", "stripe", "supabase", "tavily", "terraform", "time", "todoist",
    "wikipedia", "youtube-transcript",
];

/// One line of an example file.
pub struct ShippedTool {
    pub file_name: &'static str,
    /// What people use the tool's server for.
    pub server_uses: &'static str,
    /// Distinctive words of the tool's description, separated by spaces.
    pub keywords: &'static str,
    /// The names of the tool's parameters, separated by spaces.
    pub parameters: &'static str,
    requests: &'static str,
}

impl ShippedTool {
    pub fn list_requests(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.requests.split('|').map(str::trim)
    }
}

/// Returns the tools named `name` of all files.
pub fn find_shipped_tools(name: &str) -> &'static [ShippedTool] {
    static TOOLS_BY_NAME: LazyLock<HashMap<String, Vec<ShippedTool>>> = LazyLock::new(|| {
        let mut tools_by_name: HashMap<_, Vec<_>> = HashMap::new();
        for (file_name, text) in EXAMPLE_FILES {
            let tools = parse_example_file(file_name, text).expect("a test checks each file");
            for (name, tool) in tools {
                tools_by_name.entry(normalize_name(name)).or_default().push(tool);
            }
        }
        tools_by_name
    });
    TOOLS_BY_NAME.get(&normalize_name(name)).map_or(&[], Vec::as_slice)
}

/// Makes `get-sum`, `get_sum` and `getSum` equal, because new versions change such spellings.
pub fn normalize_name(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn parse_example_file(
    file_name: &'static str,
    text: &'static str,
) -> Result<Vec<(&'static str, ShippedTool)>, String> {
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let mut lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    let server_uses = lines
        .next()
        .and_then(|line| line.strip_prefix("* |"))
        .ok_or_else(|| format!("{file_name}.txt must begin with a `* |` line"))?;
    let parse_line = |line: &'static str| {
        let fields: Vec<_> = line.splitn(4, '|').map(str::trim).collect();
        let [name, keywords, parameters, requests] = fields[..] else {
            return Err(format!("{file_name}.txt has a line with fewer than 4 fields: {line}"));
        };
        Ok((name, ShippedTool { file_name, server_uses, keywords, parameters, requests }))
    };
    lines.map(parse_line).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeSet, HashSet};

    use super::*;
    use crate::{examples::MAX_EXAMPLE_CHARS, terms::contains_cjk};

    #[test]
    fn every_file_in_the_directory_is_included() {
        let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/data/examples");
        let actual: BTreeSet<_> = std::fs::read_dir(directory)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .filter_map(|name| name.strip_suffix(".txt").map(String::from))
            .collect();
        let included: BTreeSet<_> = EXAMPLE_FILES.iter().map(|(name, _)| (*name).into()).collect();
        assert_eq!(actual, included);
        assert!(included.len() >= 60);
    }

    #[test]
    fn every_tool_has_english_and_chinese_requests() {
        for (file_name, text) in EXAMPLE_FILES {
            let mut names = HashSet::new();
            for (name, tool) in parse_example_file(file_name, text).unwrap() {
                assert!(names.insert(name), "{file_name}: {name} is repeated");
                let (chinese, english): (Vec<_>, Vec<_>) =
                    tool.list_requests().partition(|request| contains_cjk(request));
                assert!(english.len() >= 3 && !chinese.is_empty(), "{file_name}: {name}");
                for request in tool.list_requests() {
                    let length = request.chars().count();
                    assert!((1..=MAX_EXAMPLE_CHARS).contains(&length), "{file_name}: {name}");
                }
            }
        }
    }

    #[test]
    fn byte_order_mark_and_crlf_are_accepted() {
        let tools = parse_example_file("a", "\u{feff}# c\r\n* | uses\r\n\r\nt | | p | x | y\r\n");
        let (name, tool) = &tools.unwrap()[0];
        assert_eq!((*name, tool.list_requests().collect()), ("t", vec!["x", "y"]));
        assert!(parse_example_file("a", "* | uses\nt | x").is_err());
    }
}
