//! Calls that arrive before their server's catalog has been read.

use serde_json::{Value, json};

use crate::support::*;

/// Each server has the tools `slow.timed`, `slow.promoted` and `slow.plain`, and blocks until
/// `release_servers`.
async fn create_environment(server_names: &[&str]) -> TestEnvironment {
    let mut environment = TestEnvironment::new("").await;
    environment.profile = "local";
    let tools = ["slow.timed", "slow.promoted", "slow.plain"]
        .map(|name| json!({ "name": name, "inputSchema": { "type": "object" } }));
    std::fs::write(environment.resolve_path("catalog.json"), json!({ "tools": tools }).to_string())
        .unwrap();
    let script = format!(
        "until [ -e {} ]; do sleep 0.05; done; exec {} --catalog {}",
        environment.resolve_path("released").display(),
        get_fixture_binary_path().display(),
        environment.resolve_path("catalog.json").display(),
    );
    let tables = server_names.iter().map(|name| {
        format!(
            "[servers.{name}]\ncommand = 'sh'\nargs = ['-c', '{script}']\nprotocol = 'legacy'\n\
             promote_after_ms = 600000\ntool_call_timeout_ms = 600000\n\
             tools.'slow.timed'.tool_call_timeout_ms = 50\n\
             tools.'slow.promoted'.promote_after_ms = 1\n"
        )
    });
    environment.write_config(&tables.collect::<String>());
    environment
}

fn release_servers(environment: &TestEnvironment) {
    std::fs::write(environment.resolve_path("released"), "").unwrap();
}

async fn list_task_tools(client: &Client) -> Vec<Value> {
    let result = client.call_tool("async_list_pending_tasks", json!({})).await;
    let page: Value = serde_json::from_str(get_result_text(&result)).unwrap();
    page["tasks"].as_array().unwrap().iter().map(|task| task["tool"].clone()).collect()
}

#[tokio::test]
async fn per_tool_limits_apply_on_each_route() {
    let environment = create_environment(&["mock"]).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await.with_tasks_extension();
    let call_on_each_route = async |tool: &str| {
        let public_name = format!("mcp__mock__{}", tool.replace('.', "_"));
        [
            client.call_tool(&public_name, json!({})).await,
            client.call_tool("mcp__router__call_tool", json!({ "name": public_name })).await,
            client.call_tool("mcp__router__call_read_only", json!({ "name": public_name })).await,
            client.with_path("/servers/mock/mcp").call_tool(tool, json!({})).await,
        ]
    };
    for result in call_on_each_route("slow.timed").await {
        assert_contains(get_result_text(&result), "`tool_call_timeout_ms`");
    }
    for result in call_on_each_route("slow.promoted").await {
        assert_eq!(result["resultType"], "task", "{result}");
    }
    assert_eq!(list_task_tools(&client).await, ["slow.promoted"; 4]);

    let read_audit_targets = || -> Vec<Value> {
        let entries =
            environment.read_audit_entries(&["--server", "mock", "--event", "tools/call"]);
        entries.iter().map(|entry| entry["target"].clone()).collect()
    };
    wait_until("the calls were audited", async || read_audit_targets().len() == 8).await;
    assert_eq!(read_audit_targets(), [["slow.promoted"; 4], ["slow.timed"; 4]].concat());
}

#[tokio::test]
async fn task_tool_name_is_resolved_when_catalog_loads() {
    let environment = create_environment(&["mock"]).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let params =
        json!({ "name": "mcp__mock__slow_plain", "arguments": { "ms": 600_000 }, "task": {} });
    let task_id = client.request_result("tools/call", params).await["task"]["taskId"].take();
    release_servers(&environment);
    wait_until("the task was renamed", async || list_task_tools(&client).await == ["slow.plain"])
        .await;
    client.request_result("tasks/cancel", json!({ "taskId": task_id })).await;
    gateway.stop();
    assert_eq!(environment.read_audit_entries(&["--event", "task.end"])[0]["target"], "slow.plain");
}

/// Returns the mock's option for a catalog of `tools`.
fn write_catalog(environment: &TestEnvironment, tools: Value) -> String {
    let path = environment.resolve_path("logs/catalog.json");
    std::fs::write(&path, json!({ "tools": tools }).to_string()).unwrap();
    format!("--catalog {}", path.display())
}

#[tokio::test]
async fn command_line_calls_app_only_and_confirm_tools_without_stored_catalog() {
    let schema = json!({ "type": "object" });
    let tools = json!([
        { "name": "poll", "inputSchema": schema, "_meta": { "ui": { "visibility": ["app"] } } },
        { "name": "delete", "inputSchema": schema },
    ]);
    for tool in ["poll", "delete"] {
        let environment = TestEnvironment::new("").await;
        let table = build_fixture_table("mock", &write_catalog(&environment, tools.clone()));
        environment.write_config(&format!("{table}confirm = ['delete']\n"));
        environment.run_checked_command(&["call", &format!("mcp__mock__{tool}")]);
        assert_eq!(environment.read_events("mock", &format!("call {tool}")).len(), 1);
    }
}

/// The most likely owner of `mcp__mock__slow__tool` is `mock__slow`, but `mock` has the tool.
#[tokio::test]
async fn resolved_tool_determines_timeout_and_audit_target() {
    let environment = TestEnvironment::new("").await;
    let tools = json!([{ "name": "slow__tool", "inputSchema": { "type": "object" } }]);
    let owner_table = build_fixture_table("mock", &write_catalog(&environment, tools));
    let other_table = build_fixture_table("mock__slow", "");
    environment.write_config(&format!(
        "{owner_table}tool_call_timeout_ms = 7\n{other_table}tool_call_timeout_ms = 30000\n"
    ));
    let output = environment.run_command(&["call", "mcp__mock__slow__tool", r#"{"ms":600000}"#]);
    assert_contains(decode_stdout(&output), "cancelled after 7 ms");
    let entry = &environment.read_audit_entries(&["--event", "tools/call"])[0];
    assert_eq!([&entry["server"], &entry["target"]], ["mock", "slow__tool"]);
}

#[tokio::test]
async fn param_headers_are_checked_when_catalog_loads() {
    let mut environment = TestEnvironment::new("").await;
    environment.profile = "local";
    let gate = Gate::closed();
    let table = build_fixture_table("mock", &gate.to_start_option());
    environment.write_config(&format!("{table}promote_after_ms = 1\n"));
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await.with_tasks_extension();
    let mut task_ids = Vec::new();
    for header_value in ["us", "eu"] {
        let client = client.with_header("mcp-param-region", header_value);
        let mut handle = client.call_tool("mcp__mock__inspect", json!({ "region": "eu" })).await;
        task_ids.push(handle["taskId"].take());
    }
    gate.release();
    let mut responses = Vec::new();
    for task_id in task_ids {
        let params = json!({ "name": "async_get_task_result", "arguments": { "taskId": task_id } });
        responses.push(client.send_request("tools/call", params).await);
    }
    assert_contains(responses[0]["error"].to_string(), "mcp-param-region");
    assert_contains(responses[1]["result"].to_string(), "eu");
    assert_eq!(environment.read_events("mock", "call inspect").len(), 1);
}
