//! A slow call becomes a stored task.

use serde_json::json;

use crate::support::*;

/// Keeps `call` blocked on `gate` until a later call of `control_tool` has become a task, and so
/// past its own promotion deadline. Both calls go to the server `mock`.
pub async fn block_past_promotion<T>(
    environment: &TestEnvironment,
    client: &Client,
    control_tool: &str,
    gate: &Gate,
    call: impl Future<Output = T>,
) -> T {
    let count_calls = || environment.read_events("mock", "call").len();
    let initial_count = count_calls();
    let promote_control_call = async {
        wait_until("the mock received the call", async || count_calls() > initial_count).await;
        let client = client.with_path("/mcp");
        client.get_task_result(&client.call_as_task(control_tool, json!({})).await).await;
    };
    gate.release_after(call, promote_control_call).await
}

pub async fn create_fast_promotion_environment(extra_config: &str) -> TestEnvironment {
    TestEnvironment::new(&format!(
        "async.promote_after_ms = 50\n{extra_config}{}",
        build_fixture_table("mock", "")
    ))
    .await
}

#[tokio::test]
async fn slow_call_returns_handle_and_then_unmodified_result() {
    let environment = create_fast_promotion_environment("").await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let image = json!({ "type": "image", "data": "AAAA", "mimeType": "image/png" });
    let result = json!({ "content": [image], "structuredContent": { "z": 1, "a": 2 }, "isError": true, "future": "\u{0}" });
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let id = client.call_as_task("mock__raw", json!({ "result": result })).await;
    assert_eq!(client.get_task_result(&id).await.to_string(), result.to_string());

    // The task belongs to the user, so another session, protocol mode and process can read it
    // again.
    gateway.stop();
    let gateway = environment.start_gateway();
    let mut reread_result =
        gateway.connect_client(ProtocolMode::Modern).await.get_task_result(&id).await;
    reread_result.as_object_mut().unwrap().shift_remove("resultType");
    assert_eq!(reread_result.to_string(), result.to_string());
    let other_user =
        gateway.connect_with_key(&environment.run_checked_command(&["key", "create", "ada"])).await;
    assert_contains(get_result_text(&other_user.get_task_result(&id).await), "There is no task");
    assert_eq!(environment.read_events("mock", "call raw").len(), 1);
}

#[tokio::test]
async fn task_handle_matches_client_protocol_version() {
    let environment = create_fast_promotion_environment("").await;
    let gateway = environment.start_gateway_with_catalogs().await;
    for (protocol_version, block_count) in [("2025-03-26", 1), ("2025-06-18", 2)] {
        let client = Client::new(&gateway.url, &gateway.key, ProtocolMode::Legacy)
            .initialize(protocol_version)
            .await;
        let handle = client.call_via_router("mock__sleep", json!({ "ms": 600_000 })).await;
        assert!(
            get_result_text(&handle).contains("not done")
                && get_result_text(&handle).contains("async_get_task_result")
        );
        assert_eq!(handle["content"].as_array().unwrap().len(), block_count);
        assert!(
            block_count == 1
                || handle["content"][1]["uri"].as_str().unwrap().starts_with("task://")
        );
    }
}

#[tokio::test]
async fn wait_timeout_reports_progress() {
    let environment = create_fast_promotion_environment("").await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let id = client.start_task("mock__sleep", json!({ "ms": 600_000 })).await;
    wait_until("progress was reported", async || {
        let result =
            client.call_tool("async_get_task_result", json!({ "taskId": id, "waitMs": 10 })).await;
        get_result_text(&result).contains("Progress: 1 of 2 (halfway)")
    })
    .await;
}

#[tokio::test]
async fn slow_server_start_is_promoted_to_task() {
    let gate = Gate::released();
    let config = build_fixture_table("mock", &gate.to_start_option()) + "promote_after_ms = 50";
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    gate.close();
    let id = client.start_task("mock__echo", json!({ "text": "up" })).await;
    gate.release();
    assert_eq!(get_result_text(&client.get_task_result(&id).await), "up");
}

#[tokio::test]
async fn sync_keeps_call_inline_and_is_not_forwarded() {
    let environment = create_fast_promotion_environment("").await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let gate = Gate::closed();
    let arguments = json!({ "gate": gate });
    let call = client.call_tool_text("mock__inspect", arguments.clone());
    let received = block_past_promotion(&environment, &client, "mock__echo", &gate, call).await;
    assert_eq!(received, json!({ "name": "inspect", "arguments": arguments }).to_string());
}

#[tokio::test]
async fn task_returns_server_error_unmodified() {
    let environment = create_fast_promotion_environment("").await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let id = client.call_as_task("mock__raw", json!({ "error": 42 })).await;
    let wait = json!({ "name": "async_get_task_result", "arguments": { "taskId": id } });
    assert_eq!(client.send_request("tools/call", wait).await["error"]["code"], 42);
}

#[tokio::test]
async fn task_timeout_cancels_upstream_call() {
    let environment = create_fast_promotion_environment("async.task_timeout_ms = 1000").await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    client.call_tool_text("mock__echo", json!({})).await;
    let id = client.start_task("mock__sleep", json!({ "ms": 600_000 })).await;
    assert_contains(get_result_text(&client.get_task_result(&id).await), "async.task_timeout_ms");
    environment.wait_for_event("mock", "cancelled").await;
}

#[tokio::test]
async fn call_waiting_for_first_catalog_is_promoted_to_task() {
    let gate = Gate::closed();
    let config = build_fixture_table("mock", &gate.to_start_option()) + "promote_after_ms = 50";
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let id = client.start_task("mock__echo", json!({ "text": "up" })).await;
    assert!(environment.read_events("mock", "request tools/list").is_empty());
    gate.release();
    assert_eq!(get_result_text(&client.get_task_result(&id).await), "up");
}

#[tokio::test]
async fn call_timeout_applies_on_each_transport_and_is_configurable_per_tool() {
    let environment = TestEnvironment::new("").await;
    let remote = HttpFixture::start(&environment, "remote", 0, "");
    let limits = "tool_call_timeout_ms = 600000\ntools.sleep.tool_call_timeout_ms = 300\n";
    environment.write_config(
        &(build_fixture_table("local", "")
            + limits
            + &remote.build_server_table("remote")
            + limits),
    );
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    for server in ["local", "remote"] {
        let gate = Gate::closed();
        let echo_tool = format!("{server}__echo");
        let echo = client.call_tool_text(&echo_tool, json!({ "gate": gate, "text": "hi" }));
        let time_out_later_call = async {
            environment.wait_for_event(server, "call echo").await;
            let result =
                client.call_via_router(&format!("{server}__sleep"), json!({ "gate": gate })).await;
            assert_contains(
                get_result_text(&result),
                "outcome is unknown, so check before you repeat the call: it was cancelled after 300 ms",
            );
            environment.wait_for_event(server, "cancelled").await;
        };
        assert_eq!(gate.release_after(echo, time_out_later_call).await, "hi");
    }
}

#[tokio::test]
async fn aborted_wait_shortens_later_waits_for_client() {
    let environment = create_fast_promotion_environment("async.wait_ms = 600000").await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let id = client.start_task("mock__sleep", json!({ "ms": 600_000 })).await;
    let wait = client.build_request(
        9,
        "tools/call",
        json!({ "name": "async_get_task_result", "arguments": { "taskId": id } }),
    );
    assert!(wait.timeout(std::time::Duration::from_millis(1500)).send().await.is_err());
    client.send_notification("notifications/cancelled", json!({ "requestId": 9 })).await;
    assert_contains(
        get_result_text(
            &gateway.connect_client(ProtocolMode::Legacy).await.get_task_result(&id).await,
        ),
        "not done yet",
    );
}

#[tokio::test]
async fn upstream_task_is_polled_and_cancelled_for_any_client() {
    let servers = build_fixture_table("old", "--fault tasks-only")
        + &build_fixture_table("new", "--modern --fault tasks-only");
    let environment =
        TestEnvironment::new(&format!("async.promote_after_ms = 50\n{servers}")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    for (protocol_mode, server) in ProtocolMode::ALL
        .into_iter()
        .flat_map(|protocol_mode| [(protocol_mode, "old"), (protocol_mode, "new")])
    {
        let client = gateway.connect_client(protocol_mode).await;
        let tool = format!("{server}__sleep");
        assert_eq!(client.call_tool_text(&tool, json!({})).await, "processed");
        let result = client.get_task_result(&client.call_as_task(&tool, json!({})).await).await;
        assert!(get_result_text(&result) == "processed" && result["_meta"].is_null(), "{result}");

        let gate = Gate::closed();
        let id = client.start_task(&tool, json!({ "gate": gate })).await;
        let cancel_count = environment.read_events(server, "request tasks/cancel").len();
        let poll_arguments = json!({ "taskId": id, "waitMs": 0 });
        wait_until("the task reported its status", async || {
            get_result_text(
                &client.call_tool("async_get_task_result", poll_arguments.clone()).await,
            )
            .contains("processing")
        })
        .await;
        client.call_tool("async_cancel_task", poll_arguments).await;
        wait_until("the server received tasks/cancel", async || {
            environment.read_events(server, "request tasks/cancel").len() > cancel_count
        })
        .await;
    }
}
