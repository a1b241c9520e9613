//! The `activate` exposure, and the lifetime of a session's lease on a server.

use serde_json::json;

use crate::support::*;

const ACTIVATE_TOOL_NAME: &str = "mcp__mock__activate";
const ECHO_TOOL_NAME: &str = "mcp__mock__echo";
const TURN_END_METHOD: &str = "notifications/gateway/turn_end";

async fn connect_and_activate(gateway: &Gateway, key: &str) -> Client {
    let client = gateway.connect_with_key(key).await.with_path("/mcp/activate");
    assert_contains(
        get_result_text(&client.call_tool(ACTIVATE_TOOL_NAME, json!({})).await),
        "with 10 tools",
    );
    client
}

#[tokio::test]
async fn activated_tools_are_listed_per_session_until_turn_end_and_instance_stays_warm() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await.with_path("/mcp/activate");
    let other = gateway.connect_client(ProtocolMode::Legacy).await.with_path("/mcp/activate");
    let messages =
        client.collect_messages("tools/call", json!({ "name": ACTIVATE_TOOL_NAME })).await;
    assert_eq!(
        messages[0]["method"], "notifications/tools/list_changed",
        "without a session stream, the notification uses the call's stream"
    );
    assert!(
        client.is_tool_listed(ECHO_TOOL_NAME).await && !other.is_tool_listed(ECHO_TOOL_NAME).await
    );
    // An unlisted tool is still callable, for clients that never list again.
    let pid = other.get_server_pid("mock").await;

    let mut stream = MessageStream::open(&client, json!({})).await;
    client.send_notification(TURN_END_METHOD, json!({})).await;
    assert_eq!(stream.next().await["method"], "notifications/tools/list_changed");
    assert!(!client.is_tool_listed(ECHO_TOOL_NAME).await);
    assert_eq!(
        connect_and_activate(&gateway, &gateway.key).await.get_server_pid("mock").await,
        pid
    );
    assert_eq!(
        gateway
            .connect_client(ProtocolMode::Modern)
            .await
            .with_path("/mcp/activate")
            .list_tool_names()
            .await
            .len(),
        5,
        "modern mode forbids per-session tool lists"
    );
}

#[tokio::test]
async fn turn_ends_on_idle_timeout_except_during_call() {
    let config = "turn_idle_ms = 100\nwarm_idle_ms = 0".to_owned()
        + &build_fixture_table("mock", "")
        + &build_fixture_table("other", "")
        + "release_on_turn_end = false";
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await.with_path("/mcp/activate");
    client.call_tool("mcp__other__activate", json!({})).await;
    let gate = Gate::closed();
    let call = client.call_tool_text("other__sleep", json!({ "gate": gate }));
    let mut pid = 0;
    let outlast_turn_idle_time = async {
        environment.wait_for_event("other", "call sleep").await;
        client.call_tool(ACTIVATE_TOOL_NAME, json!({})).await;
        pid = client.get_server_pid("mock").await;
        // This session became idle later, so its turn would end later.
        let idle_client = connect_and_activate(&gateway, &gateway.key).await;
        wait_until("the idle session's turn ended", async || {
            !idle_client.is_tool_listed(ECHO_TOOL_NAME).await
        })
        .await;
        assert!(client.is_tool_listed(ECHO_TOOL_NAME).await && is_alive(pid));
    };
    gate.release_after(call, outlast_turn_idle_time).await;
    wait_until("the turn ended", async || {
        !client.is_tool_listed(ECHO_TOOL_NAME).await && !is_alive(pid)
    })
    .await;
}

#[tokio::test]
async fn leases_keep_server_running_across_turns_until_last_session_closes() {
    let environment = TestEnvironment::new(
        &(build_fixture_table("mock", "") + "release_on_turn_end = false\nwarm_idle_ms = 0"),
    )
    .await;
    let gateway = environment.start_gateway();
    let activator = connect_and_activate(&gateway, &gateway.key).await;
    let caller = gateway.connect_client(ProtocolMode::Legacy).await;
    let unrelated_client = gateway.connect_client(ProtocolMode::Legacy).await;
    let pid = caller.get_server_pid("mock").await;
    activator.send_notification(TURN_END_METHOD, json!({})).await;
    assert!(activator.is_tool_listed(ECHO_TOOL_NAME).await);
    for client in [unrelated_client, activator] {
        client.build_http_request(http::Method::DELETE).send().await.unwrap();
        assert_eq!(client.post_body(r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#).await.0, 404);
    }
    assert_eq!(caller.get_server_pid("mock").await, pid);
    caller.build_http_request(http::Method::DELETE).send().await.unwrap();
    wait_until("the server stopped", async || !is_alive(pid)).await;
}

#[tokio::test]
async fn deactivation_stops_server_only_without_other_leases() {
    let environment =
        TestEnvironment::new(&(build_fixture_table("mock", "") + "isolation = \"shared\"")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let admin = connect_and_activate(&gateway, &gateway.key).await;
    let ada =
        connect_and_activate(&gateway, &environment.run_checked_command(&["key", "create", "ada"]))
            .await;
    let pid = admin.get_server_pid("mock").await;
    admin.call_tool("mcp__mock__deactivate", json!({})).await;
    assert!(
        !admin.is_tool_listed(ECHO_TOOL_NAME).await && ada.is_tool_listed(ECHO_TOOL_NAME).await
    );
    assert_eq!(ada.get_server_pid("mock").await, pid);
    ada.call_via_router("mock__deactivate", json!({})).await;
    wait_until("the server stopped", async || !is_alive(pid)).await;
}

#[tokio::test]
async fn auto_activate_pins_tools_starts_server_and_disables_idle_timeout() {
    let auto = "auto_activate = true\nwarm_idle_ms = 0\n";
    let environment = TestEnvironment::new(
        &[
            &build_fixture_table("mock", ""),
            auto,
            &build_fixture_table("common", ""),
            auto,
            "isolation = \"shared\"",
            &build_fixture_table("control", ""),
            "warm_idle_ms = 0",
        ]
        .concat(),
    )
    .await;
    let gateway = environment.start_gateway();
    wait_until("the shared server started at startup", async || {
        environment.get_server_status("common")["state"] == "running"
    })
    .await;
    wait_until("the per-user server's catalog was fetched", async || {
        environment.get_server_status("mock")["tools"] == 10
            && environment.get_server_status("mock")["state"] == "stopped"
    })
    .await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    wait_until("the per-user server started at the first request", async || {
        environment.get_server_status("mock")["state"] == "running"
    })
    .await;
    assert!(
        client.is_tool_listed(ECHO_TOOL_NAME).await
            && client.is_tool_listed("mcp__common__echo").await
    );
    for server in ["mock", "common", "mock", "common"] {
        client.call_tool_text(&format!("{server}__echo"), json!({})).await;
        // A server without `auto_activate` that became idle later has stopped by now.
        let control_pid = client.get_server_pid("control").await;
        wait_until("the control server stopped", async || !is_alive(control_pid)).await;
    }
    assert_eq!(
        (
            environment.read_events("mock", "start").len(),
            environment.read_events("common", "start").len()
        ),
        (2, 1)
    );
}

#[tokio::test]
async fn leased_server_restarts_after_crash() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    connect_and_activate(&gateway, &gateway.key)
        .await
        .call_via_router("mock__crash", json!({}))
        .await;
    wait_until("the server restarted without a call", async || {
        environment.read_events("mock", "start").len() == 3
    })
    .await;
}
