//! The limits on bytes in flight.

use futures_util::{StreamExt, future::join_all, stream};
use serde_json::{Value, json};

use super::{MIB, connect_new_user};
use crate::support::*;

const RESPONSE_BYTES: usize = 6 * MIB;
const RESPONSE_COUNT: usize = 24;
/// Less than it takes to hold each response once.
const MAX_MEMORY_GROWTH_MIB: u64 = (RESPONSE_COUNT * RESPONSE_BYTES / MIB) as u64 - 16;

/// The allocator returns freed memory at once, so that the peak shows what was in use.
async fn create_measured_environment(config: &str) -> TestEnvironment {
    let mut environment = TestEnvironment::new(config).await;
    environment.set_env("MIMALLOC_PURGE_DELAY", "0");
    environment
}

fn build_config(bytes_per_user: usize, servers: &str) -> String {
    format!(
        "limits.bytes_in_flight_per_user = {bytes_per_user}\nasync.promote_after_ms = 60000\n\
         results.max_tokens = 0\n{servers}"
    )
}

fn build_call(id: usize, name: &str, arguments: &Value) -> Value {
    let params = json!({ "name": name, "arguments": arguments });
    json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params })
}

#[tokio::test]
async fn large_requests_wait_for_their_own_users_bytes() {
    for is_chunked in [false, true] {
        let config = build_config(MIB, &build_fixture_table("mock", ""));
        let environment = TestEnvironment::new(&config).await;
        let gateway = environment.start_gateway_with_catalogs().await;
        let busy = connect_new_user(&environment, &gateway, "ada").await;
        let other = connect_new_user(&environment, &gateway, "bob").await;
        let gate = Gate::closed();
        let padding = "x".repeat(MIB * 2 / 3);
        let arguments = json!({ "gate": gate, "label": "large", "padding": padding });
        let calls = join_all((0..5).map(|id| {
            let text = build_call(100 + id, "mcp__mock__sleep", &arguments).to_string();
            busy.post_body(match is_chunked {
                true => reqwest::Body::wrap_stream(stream::iter([Ok::<_, !>(text)])),
                false => text.into(),
            })
        }));
        let check_others = async {
            environment.wait_for_event("mock", "call sleep large").await;
            let text = other.call_tool_text("mock__echo", json!({ "text": padding })).await;
            assert_eq!(text.len(), padding.len());
            assert_eq!(busy.call_tool_text("mock__echo", json!({ "text": "hi" })).await, "hi");
            assert_eq!(environment.read_events("mock", "call sleep large").len(), 1);
        };
        for (status, body) in gate.release_after(calls, check_others).await {
            assert_eq!(status, 200);
            assert_contains(body, "slept large");
        }
    }
}

/// Sends `requests` at once, and reads their responses only after `while_unread` has completed.
async fn assert_unread_responses_are_bounded(
    gateway: &Gateway,
    client: &Client,
    requests: Vec<Value>,
    while_unread: impl Future<Output = ()>,
) {
    let initial_peak_mib = gateway.get_peak_memory_mib();
    let (read_sender, read_receiver) = tokio::sync::watch::channel(false);
    let response_sizes = join_all(requests.iter().map(async |request| {
        let request = client.build_http_request(http::Method::POST).body(request.to_string());
        let response = request.send().await.unwrap();
        read_receiver.clone().wait_for(|may_read| *may_read).await.unwrap();
        response.bytes_stream().fold(0, async |size, chunk| size + chunk.unwrap().len()).await
    }));
    let (response_sizes, _) = tokio::join!(response_sizes, async {
        while_unread.await;
        read_sender.send_replace(true)
    });
    assert!(response_sizes.iter().sum::<usize>() > RESPONSE_COUNT * RESPONSE_BYTES);
    let peak_mib = gateway.get_peak_memory_mib();
    assert!(
        peak_mib < initial_peak_mib + MAX_MEMORY_GROWTH_MIB,
        "{:.80}: {initial_peak_mib} to {peak_mib} MiB",
        requests[0].to_string()
    );
}

#[tokio::test]
async fn unread_results_of_each_transport_use_bounded_memory() {
    let environment = create_measured_environment("").await;
    let json_server = HttpFixture::start(&environment, "json", 0, "");
    let sse_server = HttpFixture::start(&environment, "sse", 0, "--sse");
    let servers = build_fixture_table("stdio", "")
        + &json_server.build_server_table("json")
        + &sse_server.build_server_table("sse");
    environment.write_config(&build_config(8 * MIB, &servers));
    for server in ["stdio", "json", "sse"] {
        let gateway = environment.start_gateway_with_catalogs().await;
        let busy = connect_new_user(&environment, &gateway, "ada").await;
        let other = connect_new_user(&environment, &gateway, "bob").await;
        let name = format!("mcp__{server}__fill");
        let arguments = json!({ "bytes": RESPONSE_BYTES, "label": "large" });
        let requests = (0..RESPONSE_COUNT).map(|id| build_call(id, &name, &arguments)).collect();
        let call_as_other_user = async {
            environment.wait_for_event(server, "call fill large").await;
            let arguments = json!({ "bytes": MIB });
            assert_eq!(
                other.call_tool_text(&format!("{server}__fill"), arguments).await.len(),
                MIB
            );
        };
        assert_unread_responses_are_bounded(&gateway, &busy, requests, call_as_other_user).await;
    }
}

#[tokio::test]
async fn unread_task_results_use_bounded_memory_and_delay_no_revocation() {
    let config = build_config(8 * MIB, &build_fixture_table("mock", "")) + "promote_after_ms = 10";
    let environment = create_measured_environment(&config).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let busy = connect_new_user(&environment, &gateway, "ada").await;
    let other = connect_new_user(&environment, &gateway, "bob").await;
    let large_id = busy.call_as_task("mock__fill", json!({ "bytes": RESPONSE_BYTES })).await;
    assert_eq!(get_result_text(&busy.get_task_result(&large_id).await).len(), RESPONSE_BYTES);

    let arguments = json!({ "taskId": large_id });
    let mut requests: Vec<_> =
        (0..RESPONSE_COUNT).map(|id| build_call(id, "async_get_task_result", &arguments)).collect();
    let batch = requests.split_off(RESPONSE_COUNT / 2);
    requests.push(batch.into());
    let use_and_disable_other_user = async {
        let small_id = other.call_as_task("mock__sleep", json!({ "label": "well" })).await;
        assert_eq!(get_result_text(&other.get_task_result(&small_id).await), "slept well");
        environment.run_checked_command(&["user", "disable", "bob"]);
        wait_until("the key was rejected", async || other.post_body("{}").await.0 == 401).await;
    };
    let busy = busy.initialize("2025-03-26").await;
    assert_unread_responses_are_bounded(&gateway, &busy, requests, use_and_disable_other_user)
        .await;
}

#[tokio::test]
async fn result_that_waits_for_bytes_survives_the_exit_of_its_server() {
    let config = build_config(MIB, &build_fixture_table("mock", ""));
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let send_call = |id, name, arguments| {
        let body = build_call(id, name, &arguments).to_string();
        client.build_http_request(http::Method::POST).body(body).send()
    };
    let _unread = send_call(100, "mcp__mock__fill", json!({ "bytes": 24 * MIB })).await.unwrap();
    // The result fits in the pipe, so the mock can write it before it exits.
    let waiting = send_call(101, "mcp__mock__fill", json!({ "bytes": 20_000, "label": "last" }));
    let (response, _) = tokio::join!(waiting, async {
        environment.wait_for_event("mock", "call fill last").await;
        client.call_via_router("mock__crash", json!({ "ms": 200 })).await
    });
    assert_contains(response.unwrap().text().await.unwrap(), &"x".repeat(20_000));
}

#[tokio::test]
async fn redacting_a_failed_result_with_many_blocks_needs_no_further_copies() {
    let servers = build_fixture_table("plain", "") + &build_fixture_table("secret", "");
    let servers = servers + "env = { API_TOKEN = 'secret-123456' }";
    let environment = create_measured_environment(&build_config(128 * MIB, &servers)).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let blocks = vec![r#"{"type":"text","text":"\n"}"#; 150_000].join(",");
    let mut peaks_mib = Vec::new();
    for server in ["plain", "secret"] {
        let request = build_call(1, &format!("mcp__{server}__raw"), &json!({ "result": "RESULT" }));
        let result = format!(r#"{{"isError":true,"content":[{blocks}]}}"#);
        let (_, body) = client.post_body(request.to_string().replace("\"RESULT\"", &result)).await;
        assert!(body.contains(&blocks));
        peaks_mib.push(gateway.get_peak_memory_mib());
    }
    assert!(peaks_mib[1] < peaks_mib[0] + 32, "{peaks_mib:?}");
}
