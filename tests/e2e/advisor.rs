//! Finding and adding servers. Every provider here is a mock; `real::engines` has the real ones.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use serde_json::{Value, json};

use crate::support::*;

const RECOMMEND_TOOL_NAME: &str = "recommend-mcp-servers";

async fn recommend_servers(client: &Client, task: &str) -> Value {
    let result = client.call_tool(RECOMMEND_TOOL_NAME, json!({ "taskDescription": task })).await;
    serde_json::from_str(get_result_text(&result)).unwrap_or_else(|_| panic!("{result}"))
}

fn get_server_names(recommendations: &Value) -> Vec<&str> {
    let servers = recommendations["servers"].as_array().unwrap();
    let mut names: Vec<_> = servers.iter().map(|server| server["name"].as_str().unwrap()).collect();
    names.sort();
    names
}

/// Returns a config with only `provider`, which is queried for each search.
pub fn build_single_provider_config(provider: &str, settings: &str) -> String {
    format!(
        "[advisor]\nprovider = \"{provider}\"\nfallback_order = []\nfreshness_ms = 1\nmin_score = 0.01\ncaching.enabled = false\n[advisor.providers.{provider}]\n{settings}\n"
    )
}

#[tokio::test]
async fn recommendation_has_pinned_version_and_only_operator_can_add_it() {
    let environment = TestEnvironment::new("# Ours\n").await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    assert!(
        get_server_names(&recommend_servers(&client, "search the web with Brave").await)
            .contains(&"brave-search")
    );

    let config = || std::fs::read_to_string(environment.resolve_path("gateway.toml")).unwrap();
    let response =
        client.call_tool("install-mcp-server", json!({ "mcpName": "brave-search" })).await;
    let response: Value = serde_json::from_str(get_result_text(&response)).unwrap();
    assert_eq!(response["command"], "gateway add brave-search");
    assert_contains(response["secrets"].to_string(), "BRAVE_API_KEY");
    assert_eq!(config(), "# Ours\n");
    gateway.stop();

    assert_contains(
        environment.run_checked_command(&["advise", "search the web with Brave"]),
        "brave-search",
    );
    environment.run_checked_command(&["add", "brave-search"]);
    let added = config();
    assert!(added.starts_with("# Ours\n") && added.contains("[servers.brave-search]"), "{added}");
    environment.run_command(&["add", "brave-search"]);
    assert_eq!(config(), added);
    assert_contains(
        environment.run_checked_command(&["add", "files", "--dry-run"]),
        r#""${instance_dir}"]"#,
    );
    assert_contains(
        decode_stderr(&environment.run_command(&["add", "git", "--as", "brave-search"])),
        "has a server named",
    );
    assert_contains(
        decode_stderr(&environment.run_command(&["add", "nothing-of-the-kind"])),
        "No server is named",
    );
}

#[tokio::test]
async fn failed_providers_are_reported_and_remaining_providers_return_results() {
    let closed_port = reserve_port();
    let providers = ["compass", "getmcp", "meilisearch", "nacos", "oceanbase", "registry"];
    for (url, cause) in [
        (start_mock_service(|_| (NO_RESPONSE_STATUS, Value::Null)).await, "did not answer"),
        (format!("http://{}", closed_port.address), "refused"),
        (start_mock_service(|_| (401, json!({ "message": "hunter2" }))).await, "401"),
        (start_mock_service(|_| (200, json!("hunter2"))).await, ""),
    ] {
        let mut environment =
            TestEnvironment::new("advisor.timeout_ms = 2000\nadvisor.max_concurrent_providers = 7")
                .await;
        let addresses =
            ["COMPASS_API_URL", "GETMCP_API_URL", "MEILISEARCH_URL", "NACOS_SERVER_ADDR"];
        for variable in addresses {
            environment.set_env(variable, &url);
        }
        environment.set_env("GATEWAY_ADVISOR__PROVIDERS__REGISTRY__URL", &url);
        environment.set_env("OCEANBASE_HOST", "127.0.0.1");
        environment.set_env("OCEANBASE_PORT", url.rsplit(':').next().unwrap());
        environment.set_env("MEILISEARCH_API_KEY", "hunter2");
        let gateway = environment.start_gateway();
        let recommendations = recommend_servers(
            &gateway.connect_client(ProtocolMode::Modern).await,
            "query a postgres database",
        )
        .await;
        assert!(!get_server_names(&recommendations).is_empty(), "{recommendations}");
        for provider in providers {
            let reason = recommendations["failed"][provider]
                .as_str()
                .unwrap_or_else(|| panic!("{provider}: {recommendations}"));
            assert!(provider == "oceanbase" || reason.contains(cause), "{provider}: {reason}");
        }
        assert!(!(recommendations.to_string() + &environment.read_log()).contains("hunter2"));
    }
}

#[tokio::test]
async fn error_lists_each_cause_when_all_providers_fail() {
    let getmcp = start_mock_service(|_| (503, Value::Null)).await;
    let compass = start_mock_service(|_| (403, Value::Null)).await;
    let config = format!(
        "[advisor.providers]\noffline.enabled = false\ngetmcp.url = {getmcp:?}\ncompass.url = {compass:?}"
    );
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway();
    let result = gateway
        .connect_client(ProtocolMode::Legacy)
        .await
        .call_tool(RECOMMEND_TOOL_NAME, json!({ "taskDescription": "a b" }))
        .await;
    assert_eq!(result["isError"], true);
    assert_contains(
        get_result_text(&result),
        "compass: it answered HTTP 403 Forbidden; getmcp: it answered HTTP 503",
    );
}

#[tokio::test]
async fn getmcp_and_compass_responses_are_parsed_and_may_be_empty() {
    let record = json!({ "name": "tides", "description": "Tide tables", "repository": { "url": "https://example.com/tides" }, "score": 0.8 });
    for (provider, full_response, empty) in [
        ("getmcp", json!({ "tides": record }), json!({})),
        ("compass", json!([record]), json!([])),
        ("registry", json!({ "servers": [{ "server": record }] }), json!({ "servers": [] })),
    ] {
        for (response, expected) in [(full_response, &["tides"][..]), (empty, &[])] {
            let url = start_mock_service(move |_| (200, response.clone())).await;
            let environment = TestEnvironment::new(&build_single_provider_config(
                provider,
                &format!("url = {url:?}"),
            ))
            .await;
            let gateway = environment.start_gateway();
            assert_eq!(
                get_server_names(
                    &recommend_servers(
                        &gateway.connect_client(ProtocolMode::Modern).await,
                        "tide tables"
                    )
                    .await
                ),
                expected
            );
        }
    }
}

#[tokio::test]
async fn registry_sync_is_paginated_then_incremental_and_tolerates_failed_refresh() {
    let record = |name: &str, status: &str| {
        let metadata = json!({ "status": status, "updatedAt": "2025-01-01T00:00:00Z" });
        json!({ "server": { "name": name, "description": "Tide tables" }, "_meta": { "io.modelcontextprotocol.registry/official": metadata } })
    };
    let refreshes = AtomicUsize::new(0);
    let url = start_mock_service(move |MockRequest { query, .. }| {
        match (query.get("updated_since"), query.get("cursor")) {
            (None, None) => (
                200,
                json!({ "servers": [record("x/a", "active")], "metadata": { "nextCursor": "2" } }),
            ),
            (None, Some(_)) => (200, json!({ "servers": [record("x/b", "active")] })),
            (Some(_), _) if refreshes.fetch_add(1, Relaxed) == 0 => {
                (200, json!({ "servers": [record("x/a", "deleted"), record("x/c", "active")] }))
            }
            _ => (500, Value::Null),
        }
    });
    let environment = TestEnvironment::new(&build_single_provider_config(
        "registry",
        &format!("url = {:?}", url.await),
    ))
    .await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    assert_eq!(get_server_names(&recommend_servers(&client, "tide tables").await), ["x/a", "x/b"]);
    wait_until("a refresh failed", async || {
        recommend_servers(&client, "tide tables").await["incomplete"].to_string().contains("500")
    })
    .await;
    assert_eq!(get_server_names(&recommend_servers(&client, "tide tables").await), ["x/b", "x/c"]);
}

#[tokio::test]
async fn nacos_provider_reauthenticates_fails_over_and_returns_only_healthy_servers() {
    let logins = Arc::new(AtomicUsize::new(0));
    let issued = logins.clone();
    let nacos = start_mock_service(
        move |MockRequest { path, query, bearer_token: bearer, .. }| {
            if path == "/nacos/v3/auth/user/login" {
                let token = (issued.fetch_add(1, Relaxed) + 1).to_string();
                return (200, json!({ "accessToken": token, "tokenTtl": 18000 }));
            }
            // The first token has expired.
            if bearer != "2" || query["namespaceId"] != "team" {
                return (403, Value::Null);
            }
            let instance = |name, healthy| json!({ "ip": "127.0.0.1", "port": 9, "healthy": healthy, "metadata": { "name": name, "description": "Tide tables" } });
            let data = match path.as_str() {
                "/nacos/v3/client/ns/instance/list" => {
                    json!([instance("well", true), instance("ill", false)])
                }
                "/nacos/v3/admin/ai/mcp/list" => {
                    json!({ "pagesAvailable": 2, "pageItems": [{ "name": format!("page{}", query["pageNo"]) }] })
                }
                _ => {
                    json!({ "name": query["mcpName"], "description": "Tide tables", "protocol": "stdio" })
                }
            };
            (200, json!({ "code": 0, "data": data }))
        },
    );
    let addresses =
        format!("{}, {}", start_mock_service(|_| (503, Value::Null)).await, nacos.await);
    let settings = format!(
        "server_addr = {addresses:?}\nnamespace = \"team\"\nusername = \"a\"\npassword = \"b\""
    );
    let environment = TestEnvironment::new(&build_single_provider_config("nacos", &settings)).await;
    let gateway = environment.start_gateway();
    let recommendations =
        recommend_servers(&gateway.connect_client(ProtocolMode::Modern).await, "tide tables").await;
    assert_eq!(
        (get_server_names(&recommendations), logins.load(Relaxed)),
        (vec!["page1", "page2", "well"], 2)
    );
}

#[tokio::test]
async fn newer_meilisearch_uses_embedder_and_hybrid_search() {
    let documents = Mutex::new(Vec::new());
    let url = start_mock_service(move |MockRequest { path, body, .. }| {
        let mut documents = documents.lock().unwrap();
        let queued = json!({ "taskUid": 1 });
        let response = match path.rsplit('/').next().unwrap() {
            "version" => json!({ "pkgVersion": "1.20.0" }),
            "1" => json!({ "status": "succeeded" }),
            "settings" if body["embedders"]["default"]["source"] == "userProvided" => queued,
            "documents" if body[0]["_vectors"]["default"].is_array() => {
                documents.extend(body.as_array().unwrap().clone());
                queued
            }
            "documents" if body.is_null() => json!({ "results": [] }),
            "multi-search" => json!({ "results": [] }),
            "search" if body["hybrid"]["embedder"] == "default" && body["vector"].is_array() => {
                let hit = documents.iter().find(|document| document["title"] == "git").unwrap();
                json!({ "hits": [{ "record": hit["record"], "_rankingScore": 0.9 }] })
            }
            _ => return (400, Value::Null),
        };
        (200, response)
    });
    let mut environment = TestEnvironment::new(&build_single_provider_config(
        "meilisearch",
        &format!("url = {:?}", url.await),
    ))
    .await;
    crate::embeddings::configure_embedding_endpoint(&mut environment, |_| vec![1.0, 0.0]).await;
    let gateway = environment.start_gateway();
    assert_eq!(
        get_server_names(
            &recommend_servers(&gateway.connect_client(ProtocolMode::Modern).await, "keep history")
                .await
        ),
        ["git"]
    );
}

#[tokio::test]
async fn empty_nacos_result_is_not_error() {
    let empty = json!({ "code": 0, "data": { "hosts": [], "pageItems": [], "pagesAvailable": 0 } });
    let address = start_mock_service(move |_| (200, empty.clone())).await;
    let environment = TestEnvironment::new(&build_single_provider_config(
        "nacos",
        &format!("server_addr = {address:?}"),
    ))
    .await;
    let gateway = environment.start_gateway();
    assert!(
        get_server_names(
            &recommend_servers(&gateway.connect_client(ProtocolMode::Modern).await, "tide tables")
                .await
        )
        .is_empty()
    );
}
