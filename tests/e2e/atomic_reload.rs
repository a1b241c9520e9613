//! A request meets the servers and the rules of one config, also if it authenticated under another.

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};
use url::Url;

use crate::support::*;

/// A `tools/call` that has been authenticated, and whose body has not been sent.
struct AuthenticatedCall {
    connection: BufReader<TcpStream>,
    body: String,
}

impl AuthenticatedCall {
    async fn begin(gateway: &Gateway, key: &str, tool: &str) -> Self {
        let arguments = json!({ "name": tool, "arguments": { "text": "called" }, "sync": true });
        let params = json!({ "name": "mcp__router__call_tool", "arguments": arguments });
        let body = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
        let body = body.to_string();
        let url = Url::parse(&gateway.url).unwrap();
        let mut connection = BufReader::new(TcpStream::connect(url.authority()).await.unwrap());
        let head = format!(
            "POST /mcp HTTP/1.1\r\nHost: {}\r\nAuthorization: Bearer {key}\r\nConnection: close\r\n\
             Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n\
             Content-Length: {}\r\nExpect: 100-continue\r\n\r\n",
            url.authority(),
            body.len()
        );
        connection.write_all(head.as_bytes()).await.unwrap();
        // The gateway asks for the body only after it has accepted the key.
        let mut status_line = String::new();
        connection.read_line(&mut status_line).await.unwrap();
        assert_contains(status_line, "100 Continue");
        Self { connection, body }
    }

    async fn finish(mut self) -> String {
        self.connection.write_all(self.body.as_bytes()).await.unwrap();
        let mut response = String::new();
        self.connection.read_to_string(&mut response).await.unwrap();
        response
    }
}

fn build_group(deny: Value) -> String {
    format!("[groups.staff]\nallow = ['*']\ndeny = {deny}\n")
}

#[tokio::test(flavor = "multi_thread")]
async fn request_authenticated_before_reload_uses_new_rules_and_servers() {
    let servers = build_fixture_table("kept", "");
    let environment = TestEnvironment::new(&(build_group(json!(["kept/echo"])) + &servers)).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let key = environment.run_checked_command(&["key", "create", "ada", "--group", "staff"]);
    let to_added = AuthenticatedCall::begin(&gateway, &key, "mcp__added__echo").await;
    let to_kept = AuthenticatedCall::begin(&gateway, &key, "mcp__kept__echo").await;

    environment
        .reload_config(
            &(build_group(json!(["added/*"])) + &servers + &build_fixture_table("added", "")),
        )
        .await;
    assert_contains(to_added.finish().await, "Unknown tool");
    assert_contains(to_kept.finish().await, "called");
    assert!(environment.read_events("added", "call").is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn reload_closes_stream_only_if_user_permissions_change() {
    let environment =
        TestEnvironment::new(&(build_group(json!([])) + &build_fixture_table("kept", ""))).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let key = environment.run_checked_command(&["key", "create", "ada", "--group", "staff"]);
    let client = gateway.connect_with_key(&key).await.with_path("/mcp/direct");
    let mut stream = MessageStream::open(&client, json!({})).await;

    let mut servers = build_fixture_table("kept", "");
    for name in ["second", "third"] {
        servers += &build_fixture_table(name, "");
        environment.reload_config(&(build_group(json!([])) + &servers)).await;
        assert_eq!(stream.next().await["method"], "notifications/tools/list_changed");
    }
    environment.reload_config(&(build_group(json!(["kept/*"])) + &servers)).await;
    stream.collect_remaining().await;
    assert!(!client.is_tool_listed("mcp__kept__echo").await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replaced_process_takes_no_call_that_its_own_config_denied() {
    let build_server = |target: &str| {
        build_fixture_table("db", "") + &format!("env.TARGET = '{target}'\npromote_after_ms = 1\n")
    };
    let environment =
        TestEnvironment::new(&(build_group(json!(["db/whoami"])) + &build_server("production")))
            .await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let key = environment.run_checked_command(&["key", "create", "ada", "--group", "staff"]);
    let client = gateway.connect_with_key(&key).await;
    let blocking_task_id = client.start_task("db__sleep", json!({ "ms": 3_600_000 })).await;
    environment.wait_for_event("db", "call sleep").await;

    environment.reload_config(&(build_group(json!([])) + &build_server("staging"))).await;
    // The old process serves what both configs permit.
    client.call_tool_text("db__echo", json!({})).await;
    let task_id = client.start_task("db__whoami", json!({})).await;
    client.call_tool_text("db__echo", json!({})).await;
    assert!(environment.read_events("db", "call whoami").is_empty());
    client.call_tool("async_cancel_task", json!({ "taskId": blocking_task_id })).await;
    wait_until("the new process answered", async || {
        get_result_text(&client.get_task_result(&task_id).await).contains("staging")
    })
    .await;
}
