//! Keys, groups, limits, and the checks on Host and Origin.

use gateway_auth::KeyQueries;
use serde_json::json;

use crate::support::*;

pub const PING_REQUEST: &str = r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#;

pub async fn get_ping_status(gateway: &Gateway, key: &str) -> u16 {
    Client::new(&gateway.url, key, ProtocolMode::Legacy).post_body(PING_REQUEST).await.0
}

#[tokio::test]
async fn admin_key_is_printed_once_and_stored_hashed() {
    let environment = TestEnvironment::new("").await;
    let first = environment.start_gateway();
    let key = first.key.clone();
    assert_contains(&first.startup_output, &format!("Admin key  {key}"));
    assert!(first.stop().success());

    let second = environment.start_gateway();
    assert!(!second.startup_output.contains(&key) && !environment.read_log().contains(&key));
    assert_eq!(get_ping_status(&second, &key).await, 200);
    let stored = gateway_store::Store::open(&environment.get_store_location())
        .await
        .unwrap()
        .list_keys()
        .await
        .unwrap();
    assert!(stored.len() == 1 && !format!("{stored:?}").contains(&key[key.len() - 16..]));
    assert!(
        environment
            .read_log()
            .lines()
            .all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()),
        "{}",
        environment.read_log()
    );
}

#[tokio::test]
async fn admin_key_from_environment_replaces_generated_key() {
    let mut environment = TestEnvironment::new("").await;
    let generated_key = environment.start_gateway().key;
    environment.set_env("GATEWAY_ADMIN_KEY", "from-the-environment");
    let gateway = environment.start_gateway();
    assert!(!gateway.startup_output.contains("from-the-environment"));
    assert_eq!(
        (
            get_ping_status(&gateway, "from-the-environment").await,
            get_ping_status(&gateway, &generated_key).await
        ),
        (200, 401)
    );
    environment.set_env("GATEWAY_ADMIN_KEY", "short");
    assert_contains(
        decode_stderr(&environment.run_command(&["serve", "--listen", "127.0.0.1:0"])),
        "GATEWAY_ADMIN_KEY must be at least",
    );
}

#[tokio::test]
async fn key_creation_and_revocation_apply_to_running_gateway() {
    let environment = TestEnvironment::new("").await;
    let gateway = environment.start_gateway();
    let mut unauthenticated = Client::new(&gateway.url, "wrong", ProtocolMode::Legacy);
    let rejection = unauthenticated
        .build_http_request(http::Method::POST)
        .body(PING_REQUEST)
        .send()
        .await
        .unwrap();
    assert!(rejection.status() == 401 && rejection.headers().contains_key("www-authenticate"));
    unauthenticated.headers.remove("authorization");
    assert_eq!(unauthenticated.post_body(PING_REQUEST).await.0, 401);
    for path in ["/healthz", "/readyz"] {
        assert_eq!(
            Client::new(&gateway.build_url(path), "", ProtocolMode::Legacy)
                .build_http_request(http::Method::GET)
                .send()
                .await
                .unwrap()
                .status(),
            200
        );
    }

    let key = environment.run_checked_command(&["key", "create", "ada"]);
    assert_eq!(get_ping_status(&gateway, &key).await, 200);
    let list = environment.run_checked_command(&["key", "list"]);
    let id = list.lines().find(|line| line.contains("ada")).unwrap().split(' ').next().unwrap();
    assert!(!list.contains(&key));
    environment.run_checked_command(&["key", "revoke", id]);
    wait_until_all_replicas("the key stopped working", async || {
        get_ping_status(&gateway, &key).await == 401
    })
    .await;
    assert_contains(
        decode_stderr(&environment.run_command(&["key", "revoke", "nonsense"])),
        "no such key",
    );
}

#[tokio::test]
async fn forbidden_and_nonexistent_targets_return_same_error() {
    let groups = "[groups.readers]\nallow = [\"open/*\"]\ndeny = [\"open/cr*\"]\n";
    let environment = TestEnvironment::new(
        &(build_fixture_table("open", "") + &build_fixture_table("secret", "") + groups),
    )
    .await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let reader = gateway
        .connect_with_key(
            &environment.run_checked_command(&["key", "create", "ada", "--group", "readers"]),
        )
        .await;
    assert_eq!(reader.call_tool_text("open__echo", json!({ "text": "hi" })).await, "hi");
    for name in ["open__crash", "secret__echo"] {
        assert!(
            get_result_text(&reader.call_via_router(name, json!({})).await)
                .starts_with("Unknown tool")
        );
        assert_eq!(
            reader.send_request("tools/call", json!({ "name": format!("mcp__{name}") })).await["error"]
                ["code"],
            -32602
        );
    }
    let observed = [
        reader.request_result("tools/list", json!({})).await,
        reader
            .search_tools(json!({ "query": "end the process without answering", "limit": 50 }))
            .await,
        reader.call_via_router("open__crsh", json!({})).await,
    ];
    assert!(
        observed.iter().all(|response| !response.to_string().contains("secret")
            && !response.to_string().contains("crash")),
        "{observed:?}"
    );

    let ungrouped_client =
        gateway.connect_with_key(&environment.run_checked_command(&["key", "create", "bob"])).await;
    assert!(
        get_result_text(&ungrouped_client.call_via_router("open__echo", json!({})).await)
            .starts_with("Unknown tool")
    );
    environment.run_checked_command(&["user", "set-groups", "Bob", "readers"]);
    wait_until_all_replicas("bob got access", async || {
        ungrouped_client.call_via_router("open__echo", json!({})).await["isError"] != true
    })
    .await;
    assert_contains(
        decode_stderr(&environment.run_command(&["key", "create", "eve", "--group", "raeders"])),
        "no [groups.raeders]",
    );
}

#[tokio::test]
async fn session_is_bound_to_user_and_persists_across_restart() {
    let environment = TestEnvironment::new("").await;
    let gateway = environment.start_gateway();
    let mut client = gateway.connect_client(ProtocolMode::Legacy).await;
    let other = format!("Bearer {}", environment.run_checked_command(&["key", "create", "ada"]));
    assert_eq!(client.with_header("authorization", &other).post_body(PING_REQUEST).await.0, 404);
    let expired_client = client.with_header("mcp-session-id", "expired");
    assert_eq!(expired_client.post_body(PING_REQUEST).await.0, 404);
    assert_eq!(expired_client.initialize("2025-06-18").await.post_body(PING_REQUEST).await.0, 200);
    gateway.stop();
    let gateway = environment.start_gateway();
    client.url.clone_from(&gateway.url);
    assert_eq!(client.post_body(PING_REQUEST).await.0, 200);
}

#[tokio::test]
async fn unknown_host_and_origin_headers_are_rejected() {
    let mut environment = TestEnvironment::new(
        "allowed_hosts = [\"MCP.example.com\"]\nallowed_origins = [\"https://app.example.com\"]",
    )
    .await;
    for profile in ["web", "local"] {
        environment.profile = profile;
        let gateway = environment.start_gateway();
        let client = Client::new(&gateway.url, &gateway.key, ProtocolMode::Legacy);
        for (header, value, expected) in [
            ("host", "localhost:8080", 200),
            ("host", "[::1]:8080", 200),
            ("host", "mcp.example.com", 200),
            ("host", "gateway:8080", if profile == "web" { 200 } else { 403 }),
            ("host", "rebound.example.net", 403),
            ("host", "localhost.example.net", 403),
            ("origin", "http://localhost:6274", 200),
            ("origin", "https://app.example.com", 200),
            ("origin", "http://app.example.com", 403),
            ("origin", "null", 403),
        ] {
            let (status, body) = client.with_header(header, value).post_body(PING_REQUEST).await;
            assert_eq!(status, expected, "{profile}, {header}: {value}");
            assert!(status == 200 || body.contains(&format!("allowed_{header}s")));
        }
    }
}

#[tokio::test]
async fn limits_are_isolated_per_user() {
    let environment = TestEnvironment::new(
        &("limits = { calls_per_second = 1, concurrent_calls = 1 }".to_owned()
            + &build_fixture_table("mock", "")),
    )
    .await;
    let gateway = environment.start_gateway();
    let ada =
        gateway.connect_with_key(&environment.run_checked_command(&["key", "create", "ada"])).await;
    let admin = gateway.connect_client(ProtocolMode::Legacy).await;
    let busy_client = ada.clone();
    let _call = tokio::spawn(async move {
        busy_client.call_tool_text("mock__sleep", json!({ "ms": 600_000 })).await
    });
    environment.wait_for_event("mock", "call sleep").await;
    assert_contains(
        get_result_text(&ada.call_via_router("mock__echo", json!({})).await),
        "limits.concurrent_calls",
    );
    wait_until("the rate limit rejected a call", async || {
        get_result_text(&ada.call_via_router("mock__echo", json!({})).await)
            .contains("calls_per_second")
    })
    .await;
    assert_eq!(admin.call_tool_text("mock__echo", json!({ "text": "hi" })).await, "hi");
}

#[tokio::test]
async fn failed_authentication_is_throttled_by_address_without_blocking_valid_keys() {
    let mut environment = TestEnvironment::new(
        "trusted_proxies = ['127.0.0.1']\nlimits.failed_sign_ins_per_minute = 3",
    )
    .await;
    environment.set_env("GATEWAY_ADMIN_KEY", "chosen-by-a-person");
    let key = environment.run_checked_command(&["key", "create", "ada"]);
    let gateway = environment.start_gateway();
    let ping = async |from: &str, key: &str| {
        let client = Client::new(&gateway.url, key, ProtocolMode::Legacy)
            .with_header("x-forwarded-for", from);
        client.build_http_request(http::Method::POST).body(PING_REQUEST).send().await.unwrap()
    };
    for _ in 0..3 {
        assert_eq!(ping("192.0.2.1", "guess").await.status(), 401);
    }
    // The client-supplied first address in the header is ignored.
    let rejection = ping("192.0.2.9, 192.0.2.1", "chosen-by-a-person").await;
    assert!(rejection.status() == 429 && rejection.headers().contains_key("retry-after"));
    assert_eq!(ping("192.0.2.1", &key).await.status(), 200);
    assert_eq!(ping("192.0.2.2", "chosen-by-a-person").await.status(), 200);
}
