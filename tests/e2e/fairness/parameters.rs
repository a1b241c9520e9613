//! Every string parameter has a length limit.

use serde_json::json;

use super::MIB;
use crate::support::*;

#[tokio::test]
async fn overlong_parameters_are_rejected_by_name() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let text = "x".repeat(MIB);
    for (key, method, params) in [
        ("method", text.as_str(), json!({})),
        ("name", "tools/call", json!({ "name": text })),
        ("name", "prompts/get", json!({ "name": text })),
        ("uri", "resources/read", json!({ "uri": text })),
        ("uri", "resources/subscribe", json!({ "uri": text })),
        ("ref", "completion/complete", json!({ "ref": { "type": "ref/prompt", "name": text } })),
        ("cursor", "resources/list", json!({ "cursor": text })),
        ("taskId", "tasks/get", json!({ "taskId": text })),
        ("level", "logging/setLevel", json!({ "level": text })),
        ("capabilities", "initialize", json!({ "capabilities": { "a": text } })),
        ("progressToken", "ping", json!({ "_meta": { "progressToken": text } })),
        ("traceparent", "ping", json!({ "_meta": { "traceparent": text } })),
    ] {
        let response = client.send_request(method, params).await;
        let message = response["error"]["message"].as_str().unwrap();
        assert_contains(message, &format!("`{key}` is longer than"));
    }
    for (tool, key) in [
        ("mcp__router__call_tool", "name"),
        ("mcp__router__search_and_activate", "query"),
        ("mcp__router__search_and_activate", "serverName"),
        ("async_get_task_result", "taskId"),
        ("async_cancel_task", "taskId"),
        ("async_list_pending_tasks", "cursor"),
        ("recommend-mcp-servers", "taskDescription"),
        ("recommend-mcp-servers", "keywords"),
        ("install-mcp-server", "mcpName"),
        ("install-mcp-server", "sourceUrl"),
    ] {
        let result = client.call_tool(tool, json!({ key: text })).await;
        assert_eq!(result["isError"], true, "{tool}");
        assert_contains(get_result_text(&result), &format!("`{key}` is longer than"));
    }
}
