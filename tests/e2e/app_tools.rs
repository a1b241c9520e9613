//! Tools that a server offers only to its MCP App.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn app_only_tools_are_hidden_from_model_and_callable_on_server_endpoint() {
    let environment = TestEnvironment::new("").await;
    let tools = [
        ("chart_show", json!({ "ui": { "visibility": ["model", "app"] } })),
        ("chart_poll", json!({ "ui": { "visibility": ["app"] } })),
        ("chart_zoom", json!({ "openai/visibility": "private" })),
    ]
    .map(
        |(name, meta)| json!({ "name": name, "inputSchema": { "type": "object" }, "_meta": meta }),
    );
    let catalog_path = environment.resolve_path("logs/catalog.json");
    std::fs::write(&catalog_path, json!({ "tools": tools }).to_string()).unwrap();
    environment.write_config(&build_fixture_table(
        "mock",
        &format!("--catalog {}", catalog_path.display()),
    ));
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;

    let model_responses = [
        client.search_tools(json!({ "query": "chart" })).await,
        client.search_tools(json!({ "query": "chart_poll" })).await,
        client.search_tools(json!({ "serverName": "mock" })).await,
        client.call_via_router("mock__chart_pol", json!({})).await,
        client.with_path("/mcp/direct").request_result("tools/list", json!({})).await,
    ];
    for response in model_responses.map(|response| response.to_string()) {
        assert_contains(&response, "chart_show");
        assert!(!response.contains("chart_poll") && !response.contains("chart_zoom"), "{response}");
    }
    assert_contains(
        get_result_text(&client.call_tool("mcp__mock__activate", json!({})).await),
        "with 1 tools",
    );
    assert_contains(
        get_result_text(&client.call_via_router("mock__chart_poll", json!({})).await),
        "Unknown tool",
    );
    let response =
        client.send_request("tools/call", json!({ "name": "mcp__mock__chart_poll" })).await;
    assert_eq!(response["error"]["code"], -32602);
    assert!(environment.read_events("mock", "call").is_empty());

    let host = client.with_path("/servers/mock/mcp");
    assert_eq!(host.list_tool_names().await, ["chart_show", "chart_poll", "chart_zoom"]);
    assert_contains(get_result_text(&host.call_tool("chart_poll", json!({})).await), "chart_poll");
    environment.run_checked_command(&["call", "mcp__mock__chart_poll"]);
    assert_eq!(environment.read_events("mock", "call chart_poll").len(), 2);
}
