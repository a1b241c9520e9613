//! The gateway behind a default nginx, which buffers, compresses and closes idle connections.

use serde_json::json;

use crate::support::*;

#[tokio::test]
#[ignore = "needs nginx"]
async fn proxy_neither_buffers_progress_nor_times_out_idle_call() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let nginx = Nginx::start_proxy(&environment, &[&gateway]);
    let calls = ProtocolMode::ALL.map(async |protocol_mode| {
        let client = Client::connect(&nginx.url, &gateway.key, protocol_mode)
            .await
            .with_path("/servers/mock/mcp");
        let sleep =
            |label| json!({ "name": "sleep", "arguments": { "ms": 22_000, "label": label } });
        let mut reporting = sleep("reporting");
        reporting["_meta"] = json!({ "progressToken": 1 });
        let watched = async {
            let mut stream = MessageStream::from_response(
                client.build_request(9, "tools/call", reporting).send().await.unwrap(),
            );
            assert_eq!(stream.next().await["method"], "notifications/progress");
            assert!(environment.read_events("mock", "finished").is_empty());
            assert_eq!(get_result_text(&stream.next().await["result"]), "slept reporting");
        };
        let (silent, ()) =
            tokio::join!(client.request_result("tools/call", sleep("silent")), watched);
        assert_eq!(get_result_text(&silent), "slept silent");
    });
    futures_util::future::join_all(calls).await;
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn forwarded_host_is_rejected_with_setting_name_unless_it_matches_public_url() {
    let environment = TestEnvironment::new("").await;
    let gateway = environment.start_gateway();
    let nginx = Nginx::start_proxy(&environment, &[&gateway]);
    let client = Client::new(&nginx.url, &gateway.key, ProtocolMode::Legacy)
        .with_header("host", "mcp.example.com");
    let ping = async || client.post_body(r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#).await;
    let (status, body) = ping().await;
    assert_eq!(status, 403);
    assert_contains(body, "public_url");
    environment.write_config("public_url = 'https://mcp.example.com'");
    wait_until("the host is accepted", async || ping().await.0 == 200).await;
}
