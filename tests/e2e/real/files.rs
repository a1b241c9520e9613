//! A user's files, with the shipped entries of real servers.

use serde_json::json;

use crate::support::*;

#[tokio::test]
#[ignore = "needs Node.js, uv, Debian's Chromium and the package registries"]
async fn screenshot_can_be_read_and_csv_passes_between_servers() {
    let environment = TestEnvironment::new("connect_timeout_ms = 300000\n").await;
    for name in ["files", "duckdb", "playwright"] {
        environment.run_checked_command(&["add", name]);
    }
    let browser_options = r#""--headless", "--no-sandbox", "--browser", "chromium", "--executable-path", "/usr/bin/chromium""#;
    let config = std::fs::read_to_string(environment.resolve_path("gateway.toml")).unwrap();
    // This release of the DuckDB server does not start with version 2 of the Python SDK.
    let config =
        config.replace(r#""mcp-server-duckdb=="#, r#""--with", "mcp<2", "mcp-server-duckdb=="#);
    environment.write_config(&config.replace(r#""--headless""#, browser_options));
    environment.run_checked_command(&["search", "download them"]);
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;

    let file = json!({ "path": "orders.csv", "content": "id,total\n1,1200\n2,34\n" });
    client.call_tool_text("files__write_file", file).await;
    let query = json!({ "query": "SELECT SUM(total) FROM 'orders.csv'" });
    assert_contains(client.call_tool_text("duckdb__query", query).await, "1234");

    let page = json!({ "url": "data:text/html,<h1>Orders</h1>" });
    client.call_tool_text("playwright__browser_navigate", page).await;
    let screenshot = json!({ "filename": "page.png", "type": "png", "scale": "css" });
    client.call_tool_text("playwright__browser_take_screenshot", screenshot).await;
    let image = client.call_via_router("router__read_file", json!({ "path": "page.png" })).await;
    assert_eq!(image["content"][0]["mimeType"], "image/png", "{image}");
}
