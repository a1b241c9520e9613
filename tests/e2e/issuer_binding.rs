//! An OAuth client's secrets go only to the authorization server that it is bound to.

use std::sync::{Arc, OnceLock};

use axum::{Json, Router};
use gateway_core::credentials::{CredentialQueries, KeySource, Vault};
use gateway_store::Store;
use http::{StatusCode, Uri};
use serde_json::{Value, json};

use crate::{credentials::TestUser, support::*};

const OAUTH_CLIENT_CONFIG: &str =
    "oauth.client_id = 'ours'\noauth.client_secret = 'client-MARKER'\n";

fn count_token_requests(oauth_server: &MockOAuthServer) -> usize {
    oauth_server.state.lock().requested_paths.iter().filter(|path| *path == "/token").count()
}

/// Makes the upstream's metadata name a new authorization server, and returns that.
async fn move_authorization_server(upstream: &MockOAuthServer) -> Arc<MockOAuthServer> {
    let other = MockOAuthServer::start().await;
    upstream.state.lock().issuer = Some(other.url.clone());
    other
}

#[tokio::test(flavor = "multi_thread")]
async fn client_credentials_remain_bound_to_first_issuer_across_restarts() {
    let upstream = MockOAuthServer::start().await;
    let config = upstream.build_server_table("desk")
        + OAUTH_CLIENT_CONFIG
        + "oauth.grant = 'client_credentials'\n";
    let environment = TestEnvironment::new(&config).await;
    environment.run_checked_command(&["call", "mcp__desk__whoami"]);

    let other = move_authorization_server(&upstream).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let failure = client.call_via_router("desk__whoami", json!({})).await;
    for expected in [&upstream.url, &other.url, "`servers.desk.oauth.issuer`"] {
        assert_contains(get_result_text(&failure), expected);
    }
    assert_eq!(count_token_requests(&other), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn configured_issuer_rejects_different_issuer_on_first_use() {
    let upstream = MockOAuthServer::start().await;
    let other = move_authorization_server(&upstream).await;
    let config =
        format!("{}oauth.issuer = '{}/'", upstream.build_server_table("desk"), upstream.url);
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway();
    let mut ada = TestUser::new(&environment, &gateway, "ada").await;
    assert_contains(ada.submit_connect_form("desk", &[]).await.text, "servers.desk.oauth.issuer");
    assert!(!other.state.lock().requested_paths.contains(&"/register".into()));
    upstream.state.lock().issuer = None;
    ada.sign_in_to_server("desk").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn accepted_issuer_change_persists_and_secret_is_not_sent_to_old_issuer() {
    let upstream = MockOAuthServer::start().await;
    let config = upstream.build_server_table("desk") + OAUTH_CLIENT_CONFIG;
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway();
    let mut ada = TestUser::new(&environment, &gateway, "ada").await;
    let mut bob = TestUser::new(&environment, &gateway, "bob").await;
    ada.sign_in_to_server("desk").await;

    let other = move_authorization_server(&upstream).await;
    assert_contains(bob.submit_connect_form("desk", &[]).await.text, "servers.desk.oauth.issuer");
    upstream.invalidate_tokens("access");
    assert_eq!(ada.client.call_tool_text("desk__whoami", json!({})).await, "ada");
    assert_eq!(count_token_requests(&other), 0);

    let expected_count = count_token_requests(&upstream);
    upstream.invalidate_tokens("access");
    for config in [format!("{config}oauth.issuer = '{}'", other.url), config] {
        environment.reload_config(&config).await;
        assert!(bob.submit_connect_form("desk", &[]).await.url.as_str().starts_with(&other.url));
        assert_contains(
            get_result_text(&ada.client.call_via_router("desk__whoami", json!({})).await),
            "connect it again",
        );
        assert_eq!(count_token_requests(&upstream), expected_count);
    }
}

/// Rewrites the store as format 1 had it: without bindings, and without an issuer in credentials.
async fn remove_issuers(environment: &TestEnvironment) {
    environment.execute_sql("DELETE FROM settings WHERE name LIKE 'oauth_issuer %'").await;
    let store = Store::open(&environment.get_store_location()).await.unwrap();
    let key_source =
        KeySource { env_value: None, file: environment.resolve_path("data/secret.key") };
    let vault = Vault::open(&store, &key_source).await.unwrap();
    for mut record in store.list_credentials().await.unwrap() {
        let purpose = format!("credential of {} for {}", record.user.as_str(), record.server);
        let mut credential: Value = vault.decrypt(&purpose, &record.encrypted).unwrap();
        credential["client"].as_object_mut().unwrap().remove("issuer").unwrap();
        record.encrypted = vault.encrypt(&purpose, &credential);
        store.update_credential(&record).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn format_1_credentials_bind_client_to_their_token_endpoint() {
    let upstream = MockOAuthServer::start().await;
    let config = upstream.build_server_table("desk") + OAUTH_CLIENT_CONFIG;
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway();
    let mut ada = TestUser::new(&environment, &gateway, "ada").await;
    ada.sign_in_to_server("desk").await;
    gateway.stop();
    remove_issuers(&environment).await;

    move_authorization_server(&upstream).await;
    let gateway = environment.start_gateway();
    ada.client.url.clone_from(&gateway.url);
    let mut bob = TestUser::new(&environment, &gateway, "bob").await;
    assert_contains(
        bob.submit_connect_form("desk", &[]).await.text,
        &format!("{}/token", upstream.url),
    );
    upstream.state.lock().issuer = None;
    bob.sign_in_to_server("desk").await;
    for config in [format!("{config}\n"), format!("{config}oauth.issuer = '{}'", upstream.url)] {
        environment.reload_config(&config).await;
        upstream.invalidate_tokens("access");
        assert_eq!(ada.client.call_tool_text("desk__whoami", json!({})).await, "ada");
    }
}

/// Starts an upstream whose `/token` responds with `token_status`. It has no metadata until the
/// returned `issuer` is set. Returns its URL too.
async fn start_upstream_without_metadata(
    token_status: StatusCode,
) -> (String, Arc<OnceLock<String>>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let issuer = Arc::new(OnceLock::<String>::new());
    let resource = format!("{url}/mcp");
    let shared_issuer = issuer.clone();
    let handle_request = async move |uri: Uri| match (uri.path(), shared_issuer.get()) {
        ("/.well-known/oauth-protected-resource/mcp", Some(issuer)) => {
            let metadata = json!({ "resource": resource, "authorization_servers": [issuer] });
            (StatusCode::OK, Json(metadata))
        }
        ("/token", _) if token_status.is_success() => {
            (token_status, Json(json!({ "access_token": "access-MARKER" })))
        }
        ("/token", _) => (token_status, Json(Value::Null)),
        _ => (StatusCode::NOT_FOUND, Json(Value::Null)),
    };
    tokio::spawn(axum::serve(listener, Router::new().fallback(handle_request)).into_future());
    (url, issuer)
}

#[tokio::test(flavor = "multi_thread")]
async fn token_endpoint_without_metadata_is_bound_once_it_issues_token() {
    for (token_status, is_bound) in [(StatusCode::OK, true), (StatusCode::NOT_FOUND, false)] {
        let (url, issuer) = start_upstream_without_metadata(token_status).await;
        let config = format!(
            "[servers.desk]\nurl = '{url}/mcp'\nprotocol = 'legacy'\n\
             {OAUTH_CLIENT_CONFIG}oauth.grant = 'client_credentials'\n"
        );
        let environment = TestEnvironment::new(&config).await;
        environment.run_command(&["call", "mcp__desk__whoami"]);

        let other = MockOAuthServer::start().await;
        issuer.set(other.url.clone()).unwrap();
        environment.run_command(&["call", "mcp__desk__whoami"]);
        let metadata_path = "/.well-known/oauth-authorization-server".to_owned();
        assert!(other.state.lock().requested_paths.contains(&metadata_path));
        assert_eq!(count_token_requests(&other) == 0, is_bound, "{token_status}");
    }
}
