//! Idle connections cannot use up the gateway's descriptors.

use serde_json::json;
use tokio::net::TcpStream;

use super::connect_new_user;
use crate::support::*;

const OPEN_FILE_LIMIT: usize = 256;

async fn start_limited_gateway() -> (TestEnvironment, Gateway) {
    let mut environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    environment.open_file_limit = Some(OPEN_FILE_LIMIT);
    let gateway = environment.start_gateway_with_catalogs().await;
    (environment, gateway)
}

#[tokio::test]
async fn idle_streams_of_one_user_leave_room_for_others() {
    let (environment, gateway) = start_limited_gateway().await;
    let busy = connect_new_user(&environment, &gateway, "ada").await;
    let mut responses = Vec::new();
    for _ in 0..OPEN_FILE_LIMIT {
        responses.push(busy.build_http_request(http::Method::GET).send().await.unwrap());
    }
    assert_eq!(responses[0].status(), 200);
    let rejection = responses.pop().unwrap();
    assert_eq!(rejection.status(), 429);
    assert_contains(rejection.text().await.unwrap(), "too many open connections");

    let other = connect_new_user(&environment, &gateway, "bob").await;
    assert_eq!(other.call_tool_text("mock__echo", json!({ "text": "hi" })).await, "hi");
    drop(responses);
    wait_until("the user had room again", async || busy.post_body("{}").await.0 == 400).await;
}

#[tokio::test]
async fn silent_connections_are_evicted_and_streams_are_not() {
    let (environment, gateway) = start_limited_gateway().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let mut stream = MessageStream::open(&client.with_path("/mcp/direct"), json!({})).await;
    let address = gateway.url.split('/').nth(2).unwrap();
    let mut sockets = Vec::new();
    for _ in 0..OPEN_FILE_LIMIT {
        sockets.push(TcpStream::connect(address).await.unwrap());
    }

    let tools = json!([{ "name": "added", "inputSchema": { "type": "object" } }]);
    assert_eq!(client.call_tool_text("mock__set_tools", json!({ "tools": tools })).await, "done");
    assert_eq!(stream.next().await["method"], "notifications/tools/list_changed");
    let log = environment.read_log();
    assert_contains(&log, "too many connections are open");
    assert!(!log.contains("refused the edited config"), "{log}");
}
