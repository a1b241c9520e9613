//! Pinned tools, `/mcp/direct` and `/servers/<name>/mcp`.

use serde_json::{Value, json};

use crate::{catalogs::create_catalog_fixture, support::*, tasks::block_past_promotion};

#[tokio::test]
async fn pinned_tools_are_listed_with_builtin_tools_and_hidden_tools_are_omitted() {
    let config = "exposure = \"direct\"\nsearch.pinned = [\"mock/e*\", \"mock/shell\"]".to_owned()
        + &build_fixture_table("mock", "")
        + "exclude_tools = [\"sh*\"]";
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    assert_eq!(client.with_path("/mcp/search").list_tool_names().await[5..], ["mcp__mock__echo"]);
    let names = client.list_tool_names().await;
    assert!(names.len() == 5 + 9 && names[5..].is_sorted(), "{names:?}");
    assert_eq!(
        client.send_request("tools/call", json!({ "name": "mcp__mock__shell" })).await["error"]["code"],
        -32602
    );
    assert_eq!(environment.read_events("mock", "start").len(), 1);
}

#[tokio::test]
async fn listed_schema_adds_only_sync_and_preserves_tool_defined_sync() {
    let environment = TestEnvironment::new("").await;
    let schema = json!({ "$defs": { "id": { "type": "string" } }, "type": "object", "properties": { "id": { "$ref": "#/$defs/id" } }, "additionalProperties": false });
    let schema_with_sync = json!({ "$ref": "#/$defs/root", "$defs": { "root": { "properties": { "sync": { "type": "string" } } } } });
    let tools = [
        json!({ "name": "own", "inputSchema": schema_with_sync }),
        json!({ "name": "plain", "inputSchema": schema, "outputSchema": { "type": "object" } }),
    ];
    environment.write_config(
        &("async.promote_after_ms = 50".to_owned()
            + &create_catalog_fixture(&environment, "mock", &tools)),
    );
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Modern).await.with_path("/mcp/direct");

    let mut listed = client.request_result("tools/list", json!({})).await["tools"].take();
    assert_eq!(listed[5]["inputSchema"], schema_with_sync);
    let sync = listed[6]["inputSchema"]["properties"].as_object_mut().unwrap().shift_remove("sync");
    assert_eq!(sync.unwrap()["type"], "boolean");
    // No outputSchema, since a handle would break it.
    assert_eq!(
        listed[6].to_string(),
        json!({ "name": "mcp__mock__plain", "inputSchema": schema }).to_string()
    );

    let get_received_arguments = async |tool, arguments| {
        serde_json::from_str::<Value>(get_result_text(&client.call_tool(tool, arguments).await))
            .unwrap()["arguments"]
            .take()
    };
    let gate = Gate::closed();
    let call = get_received_arguments("mcp__mock__plain", json!({ "gate": gate, "sync": true }));
    let received = block_past_promotion(&environment, &client, "mock__plain", &gate, call).await;
    assert_eq!(received, json!({ "gate": gate }));
    gate.close();
    let handle = client.call_tool("mcp__mock__own", json!({ "gate": gate, "sync": "true" })).await;
    gate.release();
    let id = &handle["content"][1]["uri"].as_str().unwrap()[7..];
    assert_contains(get_result_text(&client.get_task_result(id).await), r#""sync":"true""#);
}

#[tokio::test]
async fn server_endpoint_exposes_server_unmodified() {
    let groups =
        "async.promote_after_ms = 1\nwarm_idle_ms = 0\ngroups.some.allow = [\"mock/echo\"]";
    let environment = TestEnvironment::new(
        &(groups.to_owned()
            + &build_fixture_table("mock", "--fault resources")
            + &build_fixture_table("other", "")),
    )
    .await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await.with_path("/servers/mock/mcp");
    let initialize_result = client.request_result("server/discover", json!({})).await;
    assert!(
        initialize_result["instructions"] == "A mock."
            && initialize_result["capabilities"]["resources"].is_object(),
        "{initialize_result}"
    );
    assert_eq!(client.list_tool_names().await[..3], ["echo", "inspect", "raw"]);
    for _ in 0..2 {
        let gate = Gate::closed();
        let call = client.call_tool("sleep", json!({ "gate": gate }));
        let result = block_past_promotion(&environment, &client, "mock__echo", &gate, call).await;
        // The result has no task handle, and no note about a restart.
        assert_eq!(result["content"], json!([{ "type": "text", "text": "slept " }]));
        wait_until("the server stopped", async || {
            environment.read_events("mock", "start").len()
                == environment.read_events("mock", "end").len()
        })
        .await;
    }
    assert_contains(
        get_result_text(&client.call_tool("inspect", json!({ "sync": true })).await),
        r#"{"sync":true}"#,
    );
    // The gateway adds no tool, and forwards a call of an unlisted name to the server.
    client.call_tool("async_get_task_result", json!({})).await;
    assert_eq!(environment.read_events("mock", "call async_get_task_result").len(), 1);
    assert_eq!(
        client.request_result("resources/read", json!({ "uri": "file:///a" })).await["contents"][0]
            ["text"],
        "read"
    );

    let ada = gateway
        .connect_with_key(
            &environment.run_checked_command(&["key", "create", "ada", "--group", "some"]),
        )
        .await
        .with_path("/servers/mock/mcp");
    assert_eq!(ada.list_tool_names().await, ["echo"]);
    assert_eq!(
        ada.send_request("resources/read", json!({ "uri": "file:///a" })).await["error"]["code"],
        -32002
    );
    for server in ["other", "absent"] {
        assert_eq!(ada.with_path(&format!("/servers/{server}/mcp")).post_body("{}").await.0, 404);
    }
}
