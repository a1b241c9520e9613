//! A client that stands in for a model, and counts the tokens that the model would read and write.

use std::collections::HashSet;

use gateway_core::{RawObject, tokens::count_tokens};
use gateway_lazy::tokens::count_tool_tokens;
use serde_json::{Value, json};

use crate::harness::{BenchmarkTarget, Client, get_result_text};

#[derive(Clone, Copy, PartialEq)]
pub enum Strategy {
    /// One call at a time, with whole results.
    Plain,
    /// The same calls. The agent searches or pages a result that arrives as a preview.
    Previews,
    Scripts,
}

#[derive(Clone, Copy, Default)]
pub struct TokenCounts {
    pub definitions: usize,
    pub search_responses: usize,
    pub arguments: usize,
    pub results: usize,
    pub call_count: usize,
}

impl TokenCounts {
    pub fn get_total(&self) -> usize {
        self.definitions + self.search_responses + self.arguments + self.results
    }
}

pub struct Agent {
    pub strategy: Strategy,
    pub counts: TokenCounts,
    client: Client,
    /// The tools whose parameters a search response has shown.
    known_tools: HashSet<String>,
}

impl Agent {
    /// None of the servers is pinned, so the gateway sends no instructions in the handshake.
    pub async fn connect(target: &BenchmarkTarget, strategy: Strategy) -> Self {
        let mut client = Client::connect(target.get_endpoint()).await;
        let list = client.send_request("tools/list", json!({})).await;
        let tools: Vec<_> =
            list["tools"].as_array().unwrap().iter().map(RawObject::from_value).collect();
        let counts =
            TokenCounts { definitions: count_tool_tokens(&tools), ..TokenCounts::default() };
        Self { strategy, counts, client, known_tools: HashSet::new() }
    }

    /// Searches for `query` unless `tool` is known. If the response lacks the tool's parameters, it
    /// searches again by the tool's name.
    pub async fn find_tool(&mut self, query: &str, tool: &str) {
        let name = format!("mcp__{tool}");
        for query in [query, &name] {
            if self.known_tools.contains(&name) {
                return;
            }
            let result =
                self.send_call("mcp__router__search_and_activate", json!({ "query": query })).await;
            self.counts.search_responses += count_tokens(get_result_text(&result));
            let response: Value = serde_json::from_str(get_result_text(&result)).unwrap();
            let entries = response["tools"].as_array().unwrap().iter();
            let described = entries
                .filter(|entry| entry["inputSchema"].is_object() || entry["signature"].is_string());
            self.known_tools.extend(described.map(|entry| entry["name"].as_str().unwrap().into()));
        }
        assert!(self.known_tools.contains(&name), "no search found {name}");
    }

    /// Calls `mcp__<tool>`, and returns the text of its result, which must be whole.
    pub async fn call_tool(&mut self, tool: &str, arguments: Value) -> String {
        let result = self.call_via_router(tool, arguments).await;
        assert!(get_preview_id(&result).is_none(), "the result of {tool} is a preview");
        join_text_blocks(&result)
    }

    /// Returns the whole text of the result, or the excerpts of a preview that match `pattern`.
    pub async fn call_and_grep(
        &mut self,
        tool: &str,
        arguments: Value,
        pattern: &str,
        limit: usize,
    ) -> String {
        let result = self.call_via_router(tool, arguments).await;
        let Some(result_id) = get_preview_id(&result) else { return join_text_blocks(&result) };
        let arguments = json!({ "resultId": result_id, "grep": pattern, "limit": limit });
        let excerpts =
            join_text_blocks(&self.call_via_router("router__read_result", arguments).await);
        let remove_offset = |line: &str| match line.strip_prefix("[offset ") {
            Some(rest) => rest.split_once("] ").unwrap().1.to_owned(),
            None => line.to_owned(),
        };
        excerpts.lines().map(remove_offset).collect::<Vec<_>>().join("\n")
    }

    /// Returns all elements of a result that is a JSON array, and reads a preview page by page.
    pub async fn call_and_read_array(&mut self, tool: &str, arguments: Value) -> Vec<Value> {
        let result = self.call_via_router(tool, arguments).await;
        let parse_array =
            |result: &Value| serde_json::from_str::<Vec<Value>>(get_result_text(result)).unwrap();
        let Some(result_id) = get_preview_id(&result) else { return parse_array(&result) };
        let mut elements = Vec::new();
        loop {
            let arguments = json!({ "resultId": result_id, "path": "", "offset": elements.len() });
            let page = self.call_via_router("router__read_result", arguments).await;
            elements.extend(parse_array(&page));
            // Each page but the last names the call that reads the next.
            if !join_text_blocks(&page).contains(result_id) {
                return elements;
            }
        }
    }

    /// Makes calls whose arguments are all known, as one script under [`Strategy::Scripts`].
    /// Returns the text of the last result.
    pub async fn call_in_sequence(&mut self, calls: &[(&str, Value)]) -> String {
        if self.strategy == Strategy::Scripts {
            let mut code = String::new();
            for (index, (tool, arguments)) in calls.iter().enumerate() {
                let keyword = if index + 1 == calls.len() { "return" } else { "await" };
                code += &format!("{keyword} tools.call('mcp__{tool}', {arguments});\n");
            }
            return self.run_script(&code).await;
        }
        let mut text = String::new();
        for (tool, arguments) in calls {
            text = self.call_tool(tool, arguments.clone()).await;
        }
        text
    }

    /// Indentation is removed from `code`, because it is only that of the Rust source.
    pub async fn run_script(&mut self, code: &str) -> String {
        let code = code.lines().map(str::trim).collect::<Vec<_>>().join("\n");
        let result =
            self.send_call("mcp__router__run_script", json!({ "code": code, "sync": true })).await;
        self.counts.results += count_result_tokens(&result);
        assert!(get_preview_id(&result).is_none(), "the script's result is a preview");
        join_text_blocks(&result)
    }

    /// Calls a tool to check an answer. The call is not counted.
    pub async fn call_uncounted(&mut self, tool: &str, arguments: Value) -> Value {
        let mut arguments =
            json!({ "name": format!("mcp__{tool}"), "arguments": arguments, "sync": true });
        // The baseline rejects `full`.
        if self.strategy != Strategy::Plain {
            arguments["full"] = true.into();
        }
        self.client.call_tool("mcp__router__call_tool", arguments).await
    }

    /// With `sync`, the counts do not depend on whether the machine is slow enough for a task.
    async fn call_via_router(&mut self, tool: &str, arguments: Value) -> Value {
        let name = format!("mcp__{tool}");
        assert!(
            tool.starts_with("router__") || self.known_tools.contains(&name),
            "{name} is not known"
        );
        let arguments = json!({ "name": name, "arguments": arguments, "sync": true });
        let result = self.send_call("mcp__router__call_tool", arguments).await;
        self.counts.results += count_result_tokens(&result);
        result
    }

    async fn send_call(&mut self, name: &str, arguments: Value) -> Value {
        self.counts.call_count += 1;
        self.counts.arguments += count_tokens(name) + count_tokens(&arguments.to_string());
        let result = self.client.call_tool(name, arguments.clone()).await;
        assert_ne!(result["isError"], true, "{:.500}: {result}", arguments.to_string());
        if std::env::var_os("PRINT_TRANSCRIPT").is_some() {
            eprintln!(
                "> {name} {:.1500}\n< {:.3000}",
                arguments.to_string(),
                join_text_blocks(&result)
            );
        }
        result
    }
}

fn get_preview_id(result: &Value) -> Option<&str> {
    result["_meta"]["gateway/resultId"].as_str()
}

fn join_text_blocks(result: &Value) -> String {
    let blocks = result["content"].as_array().unwrap().iter();
    blocks.filter_map(|block| block["text"].as_str()).collect::<Vec<_>>().join("\n")
}

/// Counts text and links. `structuredContent` repeats the text, and images are priced differently.
fn count_result_tokens(result: &Value) -> usize {
    let blocks = result["content"].as_array().unwrap().iter();
    let links = blocks.filter(|block| block["type"] == "resource_link");
    count_tokens(&join_text_blocks(result))
        + links.map(|link| count_tokens(&link.to_string())).sum::<usize>()
}
