//! Prompts, resources, completion, logging, batches and unknown methods.

use serde_json::{Value, json};

use crate::support::*;

fn build_library_config() -> String {
    build_fixture_table("old", "--fault library")
        + &build_fixture_table("new", "--fault library --modern")
}

async fn list_item_ids(client: &Client, method: &str, key: &str, id: &str) -> Vec<String> {
    let page = client.request_result(method, json!({})).await;
    page[key].as_array().unwrap().iter().map(|item| item[id].as_str().unwrap().into()).collect()
}

#[tokio::test]
async fn duplicate_item_names_are_namespaced_without_start_and_routed_per_server() {
    let environment = TestEnvironment::new(&build_library_config()).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    for protocol_mode in ProtocolMode::ALL {
        let client = gateway.connect_client(protocol_mode).await;
        assert_eq!(
            list_item_ids(&client, "prompts/list", "prompts", "name").await,
            ["mcp__new__greet", "mcp__new__secret", "mcp__old__greet", "mcp__old__secret"]
        );
        assert_eq!(
            list_item_ids(&client, "resources/list", "resources", "uri").await,
            [
                "mcp://new/note:///open",
                "mcp://new/note:///secret",
                "mcp://old/note:///open",
                "mcp://old/note:///secret"
            ]
        );
        let templates =
            list_item_ids(&client, "resources/templates/list", "resourceTemplates", "uriTemplate")
                .await;
        assert_eq!(templates[..2], ["mcp://new/note:///{name}", "mcp://old/note:///{name}"]);
    }
    assert_eq!(
        [
            environment.read_events("old", "start").len(),
            environment.read_events("new", "start").len()
        ],
        [1, 1]
    );

    for (protocol_mode, server) in ProtocolMode::ALL
        .into_iter()
        .flat_map(|protocol_mode| [(protocol_mode, "old"), (protocol_mode, "new")])
    {
        let client = gateway.connect_client(protocol_mode).await;
        let uri = format!("mcp://{server}/note:///any");
        let read = client.request_result("resources/read", json!({ "uri": uri })).await;
        assert_eq!(read["contents"], json!([{ "uri": uri, "text": server }]));
        let name = format!("mcp__{server}__greet");
        let prompt = client.request_result("prompts/get", json!({ "name": name })).await;
        assert_eq!(prompt["messages"][0]["content"]["text"], "greet");
        let completion_params = json!({ "ref": { "type": "ref/prompt", "name": name }, "argument": { "name": "a", "value": "" } });
        assert_eq!(
            client.request_result("completion/complete", completion_params).await["completion"]["values"]
                [0],
            "open"
        );
        let ambiguous =
            client.send_request("resources/read", json!({ "uri": "note:///open" })).await;
        assert_eq!(
            ambiguous["error"]["code"],
            if protocol_mode == ProtocolMode::Modern { -32602 } else { -32002 }
        );
    }
}

#[tokio::test]
async fn links_and_inline_content_are_forwarded_and_result_paths_are_not_opened() {
    let environment = TestEnvironment::new(&build_library_config()).await;
    let client = &environment.start_gateway_with_catalogs().await;
    let client = client.connect_client(ProtocolMode::Legacy).await;
    let path = format!("file://{}", environment.resolve_path("gateway.toml").display());
    let link = |uri: &str| json!({ "type": "resource_link", "uri": uri, "name": "shot" });
    let image = json!({ "type": "image", "data": "AAEC", "mimeType": "image/png" });
    let sent = json!({ "content": [link(&path), link("https://example.com/a"), image] });
    let result = client.call_via_router("old__raw", json!({ "result": sent })).await;
    let qualified = format!("mcp://old/{path}");
    assert_eq!(result["content"], json!([link(&qualified), link("https://example.com/a"), image]));
    // The gateway forwards the read to the server, and does not open the file.
    let read = client.request_result("resources/read", json!({ "uri": qualified })).await;
    assert_eq!(read["contents"][0]["text"], "old");
    assert_eq!(
        client.send_request("resources/read", json!({ "uri": path })).await["error"]["code"],
        -32002
    );
    assert_eq!(
        client.with_path("/servers/old/mcp").call_tool("raw", json!({ "result": sent })).await,
        sent
    );

    let file = json!({ "mcpServers": { "shots": { "command": "docker", "args": ["run", "-i", "shots"] } } });
    std::fs::write(environment.resolve_path(".mcp.json"), file.to_string()).unwrap();
    let output = environment.run_command(&["import", ".mcp.json", "--dry-run"]);
    assert_contains(decode_stdout(&output) + &decode_stderr(&output), "container");
}

#[tokio::test]
async fn server_instructions_are_returned_once_with_tools() {
    let environment = TestEnvironment::new(&build_library_config()).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let search_result =
        client.search_tools(json!({ "query": "say the text back", "serverName": "old" })).await;
    assert_eq!(search_result["instructions"], json!({ "old": "A mock." }));
    let initialize_result =
        client.with_path("/mcp/direct").request_result("server/discover", json!({})).await;
    assert_eq!(initialize_result["instructions"], "# new\nA mock.\n\n# old\nA mock.");
}

#[tokio::test]
async fn resource_updates_reach_subscribers_in_each_protocol_combination() {
    let environment = TestEnvironment::new(&build_library_config()).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    for (protocol_mode, server) in ProtocolMode::ALL
        .into_iter()
        .flat_map(|protocol_mode| [(protocol_mode, "old"), (protocol_mode, "new")])
    {
        let key = environment.run_checked_command(&[
            "key",
            "create",
            &format!("{protocol_mode:?}-{server}"),
        ]);
        let client = Client::connect(&gateway.url, &key, protocol_mode).await;
        let uri = format!("mcp://{server}/note:///open");
        let mut stream =
            MessageStream::open(&client, json!({ "resourceSubscriptions": [uri] })).await;
        if protocol_mode == ProtocolMode::Legacy {
            client.request_result("resources/subscribe", json!({ "uri": uri })).await;
        }
        for name in ["note:///other", "note:///open"] {
            let update = json!({ "method": "notifications/resources/updated", "params": { "uri": name }, "broadcast": true });
            client.call_tool_text(&format!("{server}__notify"), update).await;
        }
        assert_eq!(stream.next().await["params"]["uri"], uri, "{protocol_mode:?} to {server}");
    }
}

#[tokio::test]
async fn log_notifications_respect_per_client_level() {
    let environment = TestEnvironment::new(&build_library_config()).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    for (protocol_mode, server) in ProtocolMode::ALL
        .into_iter()
        .flat_map(|protocol_mode| [(protocol_mode, "old"), (protocol_mode, "new")])
    {
        let client = gateway
            .connect_client(protocol_mode)
            .await
            .with_path(&format!("/servers/{server}/mcp"));
        if protocol_mode == ProtocolMode::Legacy {
            client.request_result("logging/setLevel", json!({ "level": "warning" })).await;
        }
        for (level, expected) in [("info", 0), ("error", 1)] {
            let log = json!({ "method": "notifications/message", "params": { "level": level, "data": "x" } });
            let mut call = json!({ "name": "notify", "arguments": log });
            if protocol_mode == ProtocolMode::Modern {
                call["_meta"] = json!({ "io.modelcontextprotocol/logLevel": "warning" });
            }
            assert_eq!(
                client.collect_messages("tools/call", call).await.len() - 1,
                expected,
                "{protocol_mode:?} to {server}"
            );
        }
    }
}

#[tokio::test]
async fn rules_cover_prompts_resources_completion_and_unknown_methods() {
    let rules = "[groups.some]\nallow = ['old/*']\ndeny = ['old/*secret*']\n";
    let environment = TestEnvironment::new(&(rules.to_owned() + &build_library_config())).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let key = environment.run_checked_command(&["key", "create", "ada", "--group", "some"]);
    for protocol_mode in ProtocolMode::ALL {
        let client = Client::connect(&gateway.url, &key, protocol_mode).await;
        let server_client = client.with_path("/servers/old/mcp");
        let admin = gateway.connect_client(protocol_mode).await;
        assert_eq!(
            list_item_ids(&client, "prompts/list", "prompts", "name").await,
            ["mcp__old__greet"]
        );
        assert_eq!(
            list_item_ids(&server_client, "prompts/list", "prompts", "name").await,
            ["greet"]
        );
        assert_eq!(
            list_item_ids(&client, "resources/list", "resources", "uri").await,
            ["mcp://old/note:///open"]
        );
        for uri in ["note:///secret", "note:///SECRET", "note:///%73ecret", "note:///a/../b"] {
            for (client, uri) in
                [(&server_client, uri.to_owned()), (&client, format!("mcp://old/{uri}"))]
            {
                let rejection = client.send_request("resources/read", json!({ "uri": uri })).await;
                assert_eq!(rejection["error"]["message"], "Resource not found", "{uri}");
            }
        }
        let completion_params = json!({ "ref": { "type": "ref/resource", "uri": "note:///{name}" }, "argument": { "name": "name", "value": "" } });
        assert_eq!(
            server_client.request_result("completion/complete", completion_params).await["completion"]
                ["values"],
            json!(["open"])
        );

        let send_custom_request =
            async |client: &Client| client.send_request("custom/echo", json!({ "say": 7 })).await;
        assert_eq!(send_custom_request(&server_client).await["error"]["code"], -32601);
        assert_eq!(send_custom_request(&admin).await["error"]["code"], -32601);
        for server in ["old", "new"] {
            assert_eq!(
                send_custom_request(&admin.with_path(&format!("/servers/{server}/mcp"))).await["result"]
                    ["echoed"],
                7
            );
        }
    }
}

#[tokio::test]
async fn batches_work_in_protocol_version_that_supports_them() {
    let environment = TestEnvironment::new(&build_library_config()).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let echo = json!({ "name": "mcp__new__echo", "arguments": { "text": "hi" } });
    let ping = json!({ "jsonrpc": "2.0", "id": 1, "method": "ping" });
    let batch = json!([
        ping,
        { "jsonrpc": "2.0", "method": "notifications/initialized" },
        { "jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": echo },
        { "id": 3 },
    ]);
    let check = |mut responses: Vec<Value>| {
        responses.sort_by_key(|response| response["id"].as_u64());
        let [pong, echo, invalid] = &responses[..] else { panic!("{responses:?}") };
        assert_eq!((&pong["result"], get_result_text(&echo["result"])), (&json!({}), "hi"));
        assert_eq!(invalid["error"]["code"], -32600);
    };
    let legacy_client = Client::new(&gateway.url, &gateway.key, ProtocolMode::Legacy)
        .initialize("2025-03-26")
        .await;
    check(serde_json::from_str(&legacy_client.post_body(batch.to_string()).await.1).unwrap());
    for invalid_batch in [json!([]), json!(vec![ping; 101])] {
        assert_eq!(legacy_client.post_body(invalid_batch.to_string()).await.0, 400);
    }
    assert_eq!(
        gateway.connect_client(ProtocolMode::Legacy).await.post_body(batch.to_string()).await.0,
        400
    );

    let mut stdio_client = StdioClient::spawn(environment.build_command(&["stdio"]));
    stdio_client
        .send_request("initialize", json!({ "protocolVersion": "2025-03-26", "capabilities": {} }))
        .await;
    stdio_client.send_line(batch).await;
    check(serde_json::from_value(stdio_client.read_message().await).unwrap());
}
