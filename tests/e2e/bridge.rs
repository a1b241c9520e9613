//! The stdio front ends: `gateway bridge`, and `gateway stdio` alone or towards a running gateway.

use serde_json::{Value, json};

use crate::{catalogs::create_catalog_fixture, support::*};

fn parse_result_json(result: &Value) -> Value {
    serde_json::from_str(get_result_text(result)).unwrap()
}

#[tokio::test]
async fn bridge_serves_unprefixed_tools_configured_by_environment() {
    let mut environment = TestEnvironment::new("this file is not read").await;
    environment.set_env(
        "MCP_TARGET_SERVER",
        &format!("'{}' --fault resources", get_fixture_binary_path().display()),
    );
    environment.set_env("MCP_TIMEOUT_MS", "100");
    environment.set_env("MCP_WORKDIR", "logs");
    environment.set_env("MCP_ENV", r#"PASSED FOO=abc BAR="$FOO-suf" BAZ='${BAR}'"#);
    environment.set_env("PASSED", "on");
    environment.set_env("WITHHELD", "secret");
    let (mut client, initialize_result) =
        StdioClient::connect(environment.build_command(&["bridge"])).await;
    assert_eq!(initialize_result["serverInfo"]["name"], "fixture");
    let tools = client.send_request("tools/list", json!({})).await["tools"].take();
    assert_eq!(
        [0, 1, 2, 3].map(|index| &tools[index]["name"]),
        ["async_get_task_result", "async_list_pending_tasks", "async_cancel_task", "echo"]
    );
    assert_eq!(tools[3]["inputSchema"]["properties"]["sync"]["type"], "boolean");

    let observed = parse_result_json(&client.call_tool("whoami", json!({ "sync": true })).await);
    assert_eq!(
        ["PASSED", "BAR", "BAZ"].map(|name| &observed["env"][name]),
        ["on", "abc-suf", "${BAR}"]
    );
    assert!(
        observed["env"]["WITHHELD"].is_null()
            && observed["cwd"] == environment.resolve_path("logs").to_str().unwrap()
    );
    for arguments in
        [json!({ "ms": 200, "sync": true }), json!({ "arguments": { "ms": 200 }, "sync": true })]
    {
        assert_eq!(
            parse_result_json(&client.call_tool("inspect", arguments).await)["arguments"],
            json!({ "ms": 200 })
        );
    }
    assert_eq!(
        client.send_request("resources/read", json!({ "uri": "file:///a" })).await["contents"][0]["text"],
        "read"
    );

    let gate = Gate::closed();
    let uri = client.call_tool("sleep", json!({ "gate": gate })).await["content"][1]["uri"].take();
    client.send_request("resources/subscribe", json!({ "uri": uri })).await;
    gate.release();
    client.wait_for_notification("notifications/resources/updated").await;
    assert!(client.close().await && !is_alive(observed["pid"].as_u64().unwrap()));
    let (mut again, _) = StdioClient::connect(environment.build_command(&["bridge"])).await;
    assert_eq!(
        get_result_text(&again.call_tool("async_get_task_result", json!({ "taskId": uri })).await),
        "slept "
    );
    assert!(!environment.resolve_path("data/models").exists());
}

#[tokio::test]
async fn bridge_forwards_tool_arguments_and_tool_defined_sync() {
    let environment = TestEnvironment::new("").await;
    let tool = |name: &str| json!({ "name": name, "inputSchema": { "type": "object", "properties": { name: {} } } });
    create_catalog_fixture(&environment, "mock", &[tool("arguments"), tool("sync")]);
    let (mut client, _) = StdioClient::connect(environment.build_command(&[
        "bridge",
        "--",
        get_fixture_binary_path().to_str().unwrap(),
        "--catalog",
        "mock.json",
    ]))
    .await;
    for (name, sent, arrives) in [
        (
            "arguments",
            json!({ "arguments": { "a": 1 }, "sync": true }),
            json!({ "arguments": { "a": 1 } }),
        ),
        ("sync", json!({ "sync": "full" }), json!({ "sync": "full" })),
        (
            "sync",
            json!({ "arguments": { "sync": "full" }, "sync": true }),
            json!({ "sync": "full" }),
        ),
    ] {
        assert_eq!(parse_result_json(&client.call_tool(name, sent).await)["arguments"], arrives);
    }
}

#[tokio::test]
async fn bridge_rejects_invalid_settings_without_printing_values() {
    for (variable, value, expected_reason) in [
        ("MCP_ENV", "A=1 B=\"hunter2", "MCP_ENV: at character 7: this quote is never closed"),
        ("MCP_TIMEOUT_MS", "hunter2", "MCP_TIMEOUT_MS must be a whole number"),
        ("MCP_TARGET_SERVER", "sh 'hunter2", "never closed"),
        ("MCP_TARGET_SERVER", "no-such-program hunter2", "`no-such-program` was not found"),
        ("MCP_TARGET_SERVER", "", "name the server"),
    ] {
        let output = TestEnvironment::new("")
            .await
            .build_command(&["bridge"])
            .env("MCP_TARGET_SERVER", "sh")
            .env(variable, value)
            .output()
            .unwrap();
        assert!(!output.status.success() && !decode_stderr(&output).contains("hunter2"));
        assert_contains(decode_stderr(&output), expected_reason);
    }
}

#[tokio::test]
async fn stdio_serves_both_protocol_modes_standalone_and_as_bridge() {
    let mut environment = TestEnvironment::new(
        &("exposure = \"activate\"".to_owned()
            + &build_fixture_table("mock", "")
            + "isolation = \"session\""),
    )
    .await;
    let gateway = environment.start_gateway_with_catalogs().await;
    environment.set_env("GATEWAY_KEY", &gateway.key);
    for args in [&["stdio"][..], &["stdio", "--url", &gateway.url]] {
        let (mut client, _) = StdioClient::connect(environment.build_command(args)).await;
        client.call_tool("mcp__mock__activate", json!({})).await;
        client.wait_for_notification("notifications/tools/list_changed").await;
        let pid = parse_result_json(&client.call_tool("mcp__mock__whoami", json!({})).await)["pid"]
            .take();
        client.send_line(r#"{"jsonrpc":"2.0","id":5,"method":"ping","params":{"#).await;
        assert_eq!(client.read_message().await["error"]["code"], -32700);

        let mut modern = StdioClient::spawn(environment.build_command(args));
        let meta = json!({ "io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {} });
        let result = modern
            .send_request("tools/call", json!({ "name": "mcp__mock__whoami", "_meta": meta }))
            .await;
        assert!(
            result["resultType"] == "complete" && parse_result_json(&result)["pid"] != pid,
            "each process is a workspace of its own"
        );
        let params = json!({ "name": "mcp__mock__sleep", "arguments": { "ms": 600_000, "label": args.len().to_string() }, "_meta": meta });
        modern
            .send_line(
                json!({ "jsonrpc": "2.0", "id": 6, "method": "tools/call", "params": params }),
            )
            .await;
        environment.wait_for_event("mock", &format!("call sleep {}", args.len())).await;
        modern.send_line(json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": 6 } })).await;
        environment.wait_for_event("mock", &format!("cancelled {}", args.len())).await;
        assert!(client.close().await && modern.close().await);
    }
    environment.set_env("GATEWAY_KEY", "wrong");
    assert_contains(
        StdioClient::connect(environment.build_command(&["stdio", "--url", &gateway.url]))
            .await
            .1
            .to_string(),
        "This key or token is wrong",
    );
}
