//! Invalid input gets a clear error, and does not affect other calls.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn malformed_oversized_and_deeply_nested_json_is_rejected_during_running_call() {
    let environment = TestEnvironment::new(
        &("max_message_bytes = 1000000".to_owned() + &build_fixture_table("mock", "")),
    )
    .await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let unrelated_client = client.clone();
    let gate = Gate::closed();
    let arguments = json!({ "gate": gate, "label": "on" });
    let unrelated_client =
        tokio::spawn(
            async move { unrelated_client.call_tool_text("mock__sleep", arguments).await },
        );
    environment.wait_for_event("mock", "call sleep").await;

    let call = |arguments: String| {
        format!(
            r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"mcp__mock__echo","arguments":{{"text":{arguments}}}}}}}"#
        )
    };
    for (body, status, expected_reason) in [
        (b"".to_vec(), 400, "invalid JSON"),
        (call("tru".into()).into(), 400, "at line 1 column"),
        (b"{\"a\":\"\xff\"}".to_vec(), 400, "not UTF-8"),
        (b"1".to_vec(), 400, "expected a JSON object"),
        (call("[".repeat(200_000) + &"]".repeat(200_000)).into(), 400, "nested more than 128"),
        (call(format!("\"{}\"", "x".repeat(8_000_000))).into(), 413, "max_message_bytes"),
    ] {
        let response = client.post_body(body).await;
        assert_eq!(response.0, status, "{}", response.1);
        assert_contains(response.1, expected_reason);
    }
    let unannounced =
        futures_util::stream::iter((0..40).map(|_| Ok::<_, std::io::Error>(vec![b' '; 100_000])));
    assert_eq!(client.post_body(reqwest::Body::wrap_stream(unannounced)).await.0, 413);
    assert_eq!(
        client.with_header("content-type", "text/plain").post_body(call("1".into())).await.0,
        415
    );
    gate.release();
    assert_eq!(unrelated_client.await.unwrap(), "slept on");
    assert!(environment.read_events("mock", "call echo").is_empty());
}

#[tokio::test]
async fn unknown_tool_error_suggests_similar_names() {
    let environment = TestEnvironment::new(&build_fixture_table("my-mock", "")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    for name in ["mcp__my_mock__whoami", "whoami", "mcp__my-mock__who_am_i"] {
        let result = client.call_tool("mcp__router__call_tool", json!({ "name": name })).await;
        assert_eq!(result["isError"], true);
        assert_contains(get_result_text(&result), "Did you mean mcp__my-mock__whoami");
        let error =
            client.send_request("tools/call", json!({ "name": name })).await["error"].take();
        assert!(error["code"] == -32602 && error["message"] == get_result_text(&result));
    }
}

#[tokio::test]
async fn start_failure_reports_redacted_stderr() {
    let broken = build_fixture_table("broken", "--fail-while /dev/null")
        + "env = { API_TOKEN = \"${TOKEN}\" }\n";
    let mut environment = TestEnvironment::new(
        &(broken
            + "[servers.absent]\ncommand = \"no-such-program\""
            + &build_fixture_table("fine", "")),
    )
    .await;
    environment.set_env("TOKEN", "hunter2-hunter2");
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;

    let result = client.call_via_router("broken__echo", json!({})).await;
    assert_eq!(result["isError"], true);
    for part in ["did not run", "exit status: 3", "fatal: could not sign in with [hidden]"] {
        assert_contains(get_result_text(&result), part);
    }
    assert_contains(
        get_result_text(&client.call_via_router("absent__echo", json!({})).await),
        "`no-such-program` was not found",
    );
    assert_contains(environment.read_log(), "`no-such-program` was not found");
    assert_contains(environment.run_checked_command(&["status"]), "fatal: could not sign in");
    assert!(
        !(environment.read_log() + &environment.run_checked_command(&["status"]))
            .contains("hunter2")
    );

    assert_eq!(client.call_tool_text("fine__echo", json!({ "text": "hi" })).await, "hi");
    let search_result = client.search_tools(json!({ "query": "say text back" })).await;
    assert_eq!(search_result["tools"][0]["name"], "mcp__fine__echo");
    assert_contains(search_result["incomplete"].as_str().unwrap(), "server `broken`");
}

#[tokio::test]
async fn string_arguments_are_parsed_and_never_discarded() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let repeated = json!({ "name": "mcp__mock__echo", "arguments": { "text": "hi" } });
    for arguments in [json!(r#"{"text":"hi"}"#), json!(repeated.to_string())] {
        assert_eq!(client.call_tool_text("mock__echo", arguments).await, "hi");
    }
    for mut outer in
        [json!({ "arguments": "{text" }), json!({ "arguments": [1] }), json!({ "text": "hi" })]
    {
        outer["name"] = "mcp__mock__echo".into();
        let result = client.call_tool("mcp__router__call_tool", outer).await;
        assert_eq!(result["isError"], true);
        assert_contains(
            get_result_text(&result),
            r#"The schema of `arguments` is {"type":"object""#,
        );
    }
    assert_eq!(environment.read_events("mock", "call echo").len(), 2);
}

#[tokio::test]
async fn read_only_call_tool_rejects_write_tools() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let call = async |name, arguments| {
        client
            .call_tool(
                "mcp__router__call_read_only",
                json!({ "name": name, "arguments": arguments }),
            )
            .await
    };
    assert_eq!(get_result_text(&call("mcp__mock__echo", json!({ "text": "hi" })).await), "hi");
    assert_contains(
        get_result_text(&call("mcp__mock__count", json!({})).await),
        "not marked read-only",
    );
    assert_eq!(
        call("mcp__router__call_tool", json!({ "name": "mcp__mock__count" })).await["isError"],
        true
    );
    assert!(environment.read_events("mock", "call count").is_empty());
}
