//! The `search` exposure. These rank by keywords; `real::model` ranks by embeddings.

use serde_json::{Value, json};

use crate::{catalogs::create_catalog_fixture, support::*};

fn get_tool_names(response: &Value) -> Vec<&str> {
    response["tools"]
        .as_array()
        .unwrap()
        .iter()
        .map(|tool| tool["name"].as_str().unwrap())
        .collect()
}

#[tokio::test]
async fn default_tool_list_has_four_tools_and_is_constant() {
    let gate = Gate::closed();
    let environment = TestEnvironment::new(
        &(build_fixture_table("beta", &gate.to_start_option()) + &build_fixture_table("alpha", "")),
    )
    .await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let before = client.request_result("tools/list", json!({})).await.to_string();
    let router = ["search_and_activate", "call_tool", "call_read_only"]
        .map(|tool| format!("mcp__router__{tool}"));
    assert_eq!(
        client.list_tool_names().await,
        [&router[..], &["async_get_task_result".into(), "mcp__router__run_script".into()]].concat()
    );
    assert!(before.contains("Servers: alpha, beta") && !before.contains("outputSchema"));
    gate.release();
    client.call_tool_text("beta__echo", json!({})).await;
    client.search_tools(json!({ "query": "counter" })).await;
    assert_eq!(client.request_result("tools/list", json!({})).await.to_string(), before);
}

#[tokio::test]
async fn clear_match_starts_only_matched_server() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    assert_eq!(
        client.search_tools(json!({ "query": "bake bread" })).await,
        json!({ "tools": [], "match": "none", "hint": "To list a server's tools, search with serverName and an empty query. If no server fits, call recommend-mcp-servers with taskDescription." })
    );
    assert_eq!(environment.read_events("mock", "start").len(), 1);

    let response = client.search_tools(json!({ "query": "increase the counter" })).await;
    let tool = json!({
        "name": "mcp__mock__count",
        "description": "Increase a counter that lives in memory",
        "readOnly": false,
        "inputSchema": { "type": "object", "properties": {} },
    });
    assert_eq!(
        response,
        json!({ "tools": [tool], "match": "clear", "instructions": { "mock": "A mock." } })
    );
    wait_until("the server started", async || environment.read_events("mock", "start").len() == 2)
        .await;
    for exact in ["mcp__mock__set_tools", "set_tools"] {
        assert_eq!(
            get_tool_names(&client.search_tools(json!({ "query": exact })).await),
            ["mcp__mock__set_tools"]
        );
    }
}

#[tokio::test]
async fn first_tool_has_schema_and_others_have_signatures_within_token_budget() {
    let environment = TestEnvironment::new("").await;
    let schema = |words: usize| json!({ "type": "object", "description": "word ".repeat(words), "properties": { "id": { "type": "integer" } }, "required": ["id"] });
    let tool = |name, words| json!({ "name": name, "description": "Make a report. More follows.", "inputSchema": schema(words) });
    let mut tools = ["b", "c", "e", "f", "g", "h"].map(|name| tool(name, 400)).to_vec();
    tools.push(tool("huge_one", 3000));
    environment.write_config(&create_catalog_fixture(&environment, "big", &tools));
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;

    let response = client.search_tools(json!({ "query": "report", "limit": 2 })).await;
    assert_eq!(response["tools"][0]["inputSchema"], schema(400));
    assert_eq!(
        response["tools"][1],
        json!({ "name": "mcp__big__c", "description": "Make a report.", "readOnly": false, "signature": "(id: integer)" })
    );
    assert_eq!(response["more"], json!(["mcp__big__e", "mcp__big__f", "mcp__big__g"]));

    let response = client.search_tools(json!({ "query": "report" })).await;
    assert_eq!(get_tool_names(&response), ["mcp__big__b", "mcp__big__c", "mcp__big__e"]);
    assert_eq!(response["more"], json!(["mcp__big__f", "mcp__big__g", "mcp__big__h"]));

    let response = client.search_tools(json!({ "query": "huge report" })).await;
    assert_eq!(response["match"], "clear");
    assert_eq!(response["tools"][0]["inputSchema"], schema(3000));
    assert_eq!(get_tool_names(&response).len(), 2);
    assert!(response["tools"][1]["signature"].is_null() && response["instructions"].is_null());
    let response = client.search_tools(json!({ "query": "huge report", "limit": 4 })).await;
    assert_eq!(get_tool_names(&response).len(), 4);

    let response = client.search_tools(json!({ "query": "", "serverName": "big" })).await;
    assert_eq!(response["tools"][0]["signature"], "(id: integer)");
    assert_eq!(response["more"], json!(["mcp__big__h", "mcp__big__huge_one"]));
    assert!(response["hint"].is_null(), "{response}");
}

#[tokio::test]
async fn instructions_are_omitted_when_several_servers_match() {
    let environment =
        TestEnvironment::new(&(build_fixture_table("one", "") + &build_fixture_table("two", "")))
            .await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let response = client.search_tools(json!({ "query": "counter" })).await;
    assert!(response["match"] == "several" && response["instructions"].is_null(), "{response}");
    let response = client.search_tools(json!({ "query": "counter", "serverName": "two" })).await;
    assert_eq!(response["instructions"], json!({ "two": "A mock." }));
}

#[tokio::test]
async fn argument_error_of_generic_call_includes_schema() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let content = json!([{ "type": "text", "text": "Input validation error" }]);
    let arguments = json!({ "result": { "content": content, "isError": true } });
    let result = client.call_via_router("mock__raw", arguments.clone()).await;
    assert_eq!(result["content"][0], content[0]);
    assert_contains(
        result["content"][1]["text"].as_str().unwrap(),
        "The schema of `arguments` is {",
    );
    assert_eq!(client.call_tool("mcp__mock__raw", arguments).await["content"], content);
}

#[tokio::test]
async fn search_without_model_is_lexical_and_reports_fallback() {
    let mut environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    // The mock responds with 404 for every file.
    let hub = HttpFixture::start(&environment, "hub", 0, "");
    environment.set_env("HF_ENDPOINT", &format!("http://127.0.0.1:{}", hub.port));
    environment.set_env("GATEWAY_SEARCH__EMBEDDINGS", "true");
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    wait_until("the download failed", async || {
        environment.read_log().contains("could not be fetched")
    })
    .await;
    let response = client.search_tools(json!({ "query": "counter" })).await;
    assert_eq!(get_tool_names(&response), ["mcp__mock__count"]);
    assert_contains(
        response["incomplete"].as_str().unwrap(),
        "by keywords only: the embedding model could not be fetched",
    );
}

#[tokio::test]
async fn tool_name_prefix_and_max_length_are_configurable() {
    let server = "a-server-with-a-long-name";
    let environment = TestEnvironment::new(
        &("tool_prefix = \"\"\nmax_tool_name_length = 32".to_owned()
            + &build_fixture_table(server, "")),
    )
    .await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let search_result = client
        .call_tool("router__search_and_activate", json!({ "query": "process folder environment" }))
        .await;
    let search_result: Value = serde_json::from_str(get_result_text(&search_result)).unwrap();
    let name = get_tool_names(&search_result)[0];
    assert!(name.len() == 32 && name.starts_with("a-server-with-a-lon_"), "{name}");
    assert_contains(
        get_result_text(&client.call_tool("router__call_tool", json!({ "name": name })).await),
        "pid",
    );
}
