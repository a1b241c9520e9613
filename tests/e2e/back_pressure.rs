//! A peer that floods or stops reading uses bounded memory and does not block others.

use serde_json::json;

use crate::support::*;

/// Far less than each test sends.
const MAX_MEMORY_GROWTH_MIB: u64 = 64;

#[tokio::test]
async fn notifications_to_stalled_client_are_dropped() {
    let environment = TestEnvironment::new(
        &(build_fixture_table("mock", "--fault library") + "isolation = 'shared'"),
    )
    .await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let stalled = gateway.connect_client(ProtocolMode::Legacy).await;
    let other =
        gateway.connect_with_key(&environment.run_checked_command(&["key", "create", "bob"])).await;
    stalled.call_tool_text("mock__echo", json!({})).await;
    let initial_peak_mib = gateway.get_peak_memory_mib();

    let params = json!({ "level": "error", "data": "x".repeat(10_000) });
    let flood = json!({ "method": "notifications/message", "params": params, "times": 15_000 });
    let call = json!({ "name": "notify", "arguments": flood });
    let unread = stalled
        .with_path("/servers/mock/mcp")
        .build_request(1, "tools/call", call)
        .send()
        .await
        .unwrap();
    environment.wait_for_event("mock", "notified").await;
    assert_eq!(other.call_tool_text("mock__echo", json!({ "text": "hi" })).await, "hi");

    let messages = MessageStream::from_response(unread).collect_remaining().await;
    assert_eq!(get_result_text(&messages.last().unwrap()["result"]), "sent");
    assert!(messages.len() < 5_000, "{} were kept", messages.len());
    assert!(
        gateway.get_peak_memory_mib() < initial_peak_mib + MAX_MEMORY_GROWTH_MIB,
        "{initial_peak_mib} to {} MiB",
        gateway.get_peak_memory_mib()
    );
}

#[tokio::test]
async fn stalled_server_blocks_only_its_own_calls() {
    let stalled =
        build_fixture_table("stalled", "--fault stop-reading") + "tool_call_timeout_ms = 300";
    let environment = TestEnvironment::new(&(stalled + &build_fixture_table("mock", ""))).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    wait_until("the server stopped reading", async || {
        client.call_via_router("stalled__echo", json!({ "text": "stop reading" })).await;
        !environment.read_events("stalled", "stopped reading").is_empty()
    })
    .await;
    let initial_peak_mib = gateway.get_peak_memory_mib();
    let large = json!({ "text": "x".repeat(1 << 20) });
    for _ in 0..16 {
        let calls = (0..8).map(|_| client.call_via_router("stalled__echo", large.clone()));
        let (failures, other) = tokio::join!(
            futures_util::future::join_all(calls),
            client.call_tool_text("mock__echo", json!({ "text": "hi" }))
        );
        assert!(failures.iter().all(|failure| failure["isError"] == true));
        assert_eq!(other, "hi");
    }
    assert!(
        gateway.get_peak_memory_mib() < initial_peak_mib + MAX_MEMORY_GROWTH_MIB,
        "{initial_peak_mib} to {} MiB",
        gateway.get_peak_memory_mib()
    );
}

#[tokio::test]
async fn oversized_input_is_rejected_with_bounded_memory() {
    let mut environment = TestEnvironment::new(
        &("max_message_bytes = 4194304\n".to_owned() + &build_fixture_table("mock", "")),
    )
    .await;
    environment.set_env("GATEWAY_ASYNC__PROMOTE_AFTER_MS", "60000");
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    client.call_tool_text("mock__echo", json!({})).await;
    let initial_peak_mib = gateway.get_peak_memory_mib();

    let request = |id: &str, params: &str| {
        format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"ping","params":{params}}}"#)
    };
    let members: Vec<_> = (0..300_000).map(|index| format!(r#""{index}":0"#)).collect();
    for (body, status) in [
        (request("1", &format!(r#"{{"a":"{}"}}"#, "x".repeat(100 << 20))), 413),
        (request("1", &format!(r#"{{"a":{}{}}}"#, "[".repeat(1 << 20), "]".repeat(1 << 20))), 400),
        (request("1", &format!("{{{}}}", members.join(","))), 400),
        (request(&"1".repeat(1 << 20), "{}"), 400),
        (format!("[{}0]", "0,".repeat(1 << 20)), 400),
    ] {
        assert_eq!(client.post_body(body).await.0, status);
    }
    let too_large = client.call_via_router("mock__fill", json!({ "bytes": 100 << 20 })).await;
    assert_contains(get_result_text(&too_large), "max_message_bytes");
    assert_eq!(client.call_tool_text("mock__echo", json!({ "text": "hi" })).await, "hi");
    assert!(
        gateway.get_peak_memory_mib() < initial_peak_mib + MAX_MEMORY_GROWTH_MIB,
        "{initial_peak_mib} to {} MiB",
        gateway.get_peak_memory_mib()
    );
}
