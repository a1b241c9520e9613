//! Large results: previews, reading, and the lifetime of what is stored.

mod files;
mod lifetime;
mod previews;
mod reading;
mod shapes;

use serde_json::{Value, json};

use crate::support::*;

/// A low threshold keeps the results of most tests small.
const SMALL_THRESHOLD: &str = "results.max_tokens = 1000\n";

async fn create_environment(settings: &str) -> TestEnvironment {
    let server = build_fixture_table("mock", "");
    TestEnvironment::new(&format!("{settings}\n{server}")).await
}

pub fn generate_lines(line_count: usize) -> String {
    (0..line_count).map(|index| format!("line {index} of the log\n")).collect()
}

fn generate_rows(row_count: usize) -> Value {
    (0..row_count).map(|id| json!({ "id": id, "name": format!("customer {id}") })).collect()
}

#[track_caller]
pub fn get_result_id(preview: &Value) -> String {
    let id = preview["_meta"]["gateway/resultId"].as_str();
    id.unwrap_or_else(|| panic!("not a preview: {:.500}", preview.to_string())).into()
}

async fn call_synchronously(client: &Client, tool: &str, arguments: Value) -> Value {
    let wrapper =
        json!({ "name": format!("mcp__mock__{tool}"), "arguments": arguments, "sync": true });
    client.call_tool("mcp__router__call_tool", wrapper).await
}

async fn echo_text(client: &Client, text: &str) -> Value {
    call_synchronously(client, "echo", json!({ "text": text })).await
}

async fn read_result(client: &Client, id: &str, mut arguments: Value) -> Value {
    arguments["resultId"] = id.into();
    client.call_tool("mcp__router__read_result", arguments).await
}

/// Makes the call that a preview or a page gives, if it gives one.
async fn follow_instruction(client: &Client, result: &Value) -> Option<Value> {
    let texts =
        result["content"].as_array().unwrap().iter().filter_map(|block| block["text"].as_str());
    let (_, instruction) = texts.rev().find_map(|text| text.split_once("To read more, call "))?;
    let (name, arguments) = instruction.lines().next().unwrap().split_once(" with ").unwrap();
    Some(client.call_tool(name, serde_json::from_str(arguments).unwrap()).await)
}

/// Returns a new environment with the config, the secret key and a restored backup of `source`.
async fn restore_backup(source: &TestEnvironment) -> TestEnvironment {
    let archive = source.resolve_path("backup.tar.gz");
    source.run_checked_command(&["backup", archive.to_str().unwrap()]);
    let target = TestEnvironment::new("").await;
    std::fs::copy(source.resolve_path("gateway.toml"), target.resolve_path("gateway.toml"))
        .unwrap();
    target.run_checked_command(&["restore", archive.to_str().unwrap()]);
    std::fs::copy(source.resolve_path("data/secret.key"), target.resolve_path("data/secret.key"))
        .unwrap();
    target
}
