//! `returns` in search responses, and `outputSchema` in tool lists.

use super::*;
use crate::catalogs::create_catalog_fixture;

async fn search_returns(client: &Client, server: &str, query: &str) -> Value {
    let mut response = client.search_tools(json!({ "serverName": server, "query": query })).await;
    response["tools"][0]["returns"].take()
}

#[tokio::test]
async fn returns_has_shape_of_own_last_result_without_values() {
    let environment = create_environment(SMALL_THRESHOLD).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let other_user =
        gateway.connect_with_key(&environment.run_checked_command(&["key", "create", "ada"])).await;
    let query = "say the given text back";
    for (text, expected) in [
        ("plain text".into(), "string"),
        (json!({ "ada@example.com": { "age": 36 } }).to_string(), "Record<string, {age: number}>"),
        (generate_rows(500).to_string(), "{id: number, name: string}[]"),
    ] {
        echo_text(&client, &text).await;
        assert_eq!(search_returns(&client, "mock", query).await, expected);
        assert_eq!(search_returns(&other_user, "mock", query).await, Value::Null);
    }

    let failure = json!({ "content": [{ "type": "text", "text": "failed" }], "isError": true });
    for result in [json!({ "content": [], "structuredContent": { "ok": true } }), failure] {
        call_synchronously(&client, "raw", json!({ "result": result })).await;
        let returns =
            search_returns(&client, "mock", "answer with the given result or error").await;
        assert_eq!(returns, "{ok: boolean}");
    }
}

#[tokio::test]
async fn output_schema_gives_returns_and_is_listed_unless_handle_or_preview_could_violate_it() {
    let environment = TestEnvironment::new("").await;
    let row = json!({ "type": "object", "properties": { "id": { "type": "integer" } }, "required": ["id"] });
    let schema =
        json!({ "type": "object", "properties": { "rows": { "type": "array", "items": row } } });
    let define_tool =
        |name| json!({ "name": name, "inputSchema": { "type": "object" }, "outputSchema": schema });
    let server =
        create_catalog_fixture(&environment, "data", &["promoted", "synchronous"].map(define_tool));
    let server =
        format!("{server}auto_activate = true\ntools.synchronous.promote_after_ms = 86400000");
    environment.write_config(&server);
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    assert_eq!(search_returns(&client, "data", "promoted").await, "{rows?: {id: integer}[]}");

    let list_tools_with_schema = async |client: &Client, path| {
        let list = client.with_path(path).request_result("tools/list", json!({})).await;
        let tools =
            list["tools"].as_array().unwrap().iter().filter(|tool| tool["outputSchema"] == schema);
        tools
            .map(|tool| tool["name"].as_str().unwrap().replace("mcp__data__", ""))
            .collect::<Vec<_>>()
            .join(" ")
    };
    let task_client = client.clone().with_tasks_extension();
    assert_eq!(list_tools_with_schema(&client, "/mcp/direct").await, "synchronous");
    assert_eq!(list_tools_with_schema(&task_client, "/mcp/direct").await, "promoted synchronous");
    assert_eq!(list_tools_with_schema(&task_client, "/mcp").await, "");
    environment.reload_config(&format!("results.max_tokens = 0\n{server}")).await;
    wait_until_all_replicas("previews were off", async || {
        list_tools_with_schema(&client, "/mcp").await == "synchronous"
    })
    .await;
}
