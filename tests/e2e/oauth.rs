//! The gateway as its clients' authorization server.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use gateway_core::credentials::compute_pkce_challenge;
use serde_json::{Value, json};

use crate::{access::get_ping_status, support::*};

const REDIRECT_URI: &str = "http://127.0.0.1:1/unvisited";
const PKCE_VERIFIER: &str = "a-verifier-that-is-long-enough-to-be-a-real-one";

pub struct OAuthClient<'a> {
    gateway: &'a Gateway,
    id: String,
}

async fn register_client(gateway: &Gateway, metadata: Value) -> Value {
    let (_, body) = Client::new(&gateway.build_url("/oauth/register"), "", ProtocolMode::Legacy)
        .post_body(metadata.to_string())
        .await;
    serde_json::from_str(&body).unwrap()
}

impl<'a> OAuthClient<'a> {
    pub async fn new(gateway: &'a Gateway) -> Self {
        let registered = register_client(
            gateway,
            json!({ "client_name": "<b>Editor</b>", "redirect_uris": [REDIRECT_URI] }),
        )
        .await;
        Self { gateway, id: registered["client_id"].as_str().unwrap().into() }
    }

    pub fn build_authorization_url(&self, overrides: &[(&str, &str)]) -> String {
        let challenge = compute_pkce_challenge(PKCE_VERIFIER);
        let defaults = [
            ("response_type", "code"),
            ("client_id", &self.id),
            ("redirect_uri", REDIRECT_URI),
            ("state", "a&b"),
            ("code_challenge", &challenge),
            ("code_challenge_method", "S256"),
            ("resource", &self.gateway.url),
        ];
        let params: std::collections::BTreeMap<_, _> =
            defaults.iter().chain(overrides).copied().collect();
        url::Url::parse_with_params(&self.gateway.build_url("/oauth/authorize"), params)
            .unwrap()
            .into()
    }

    async fn obtain_authorization_code(
        &self,
        browser: &mut Browser,
        overrides: &[(&str, &str)],
    ) -> String {
        let consent = browser.get(&self.build_authorization_url(overrides)).await;
        browser.submit_form(&consent, &[("decision", "allow")]).await.get_query_param("code")
    }

    async fn send_token_request(&self, fields: &[(&str, &str)]) -> Value {
        let fields = [&[("client_id", &*self.id)], fields].concat();
        serde_json::from_str(
            &Browser::default().post(&self.gateway.build_url("/oauth/token"), &fields).await.text,
        )
        .unwrap()
    }

    async fn redeem_code(&self, code: &str, verifier: &str) -> Value {
        self.send_token_request(&[
            ("grant_type", "authorization_code"),
            ("code", code),
            ("code_verifier", verifier),
        ])
        .await
    }

    pub async fn refresh_tokens(&self, tokens: &Value) -> Value {
        self.send_token_request(&[
            ("grant_type", "refresh_token"),
            ("refresh_token", tokens["refresh_token"].as_str().unwrap()),
        ])
        .await
    }

    pub async fn obtain_tokens(&self, browser: &mut Browser, overrides: &[(&str, &str)]) -> Value {
        self.redeem_code(&self.obtain_authorization_code(browser, overrides).await, PKCE_VERIFIER)
            .await
    }
}

pub fn get_access_token(tokens: &Value) -> &str {
    tokens["access_token"].as_str().unwrap_or_else(|| panic!("{tokens}"))
}

#[tokio::test]
async fn client_gets_endpoint_scoped_token_after_sign_in_and_consent() {
    let environment = TestEnvironment::new("").await;
    let remote = HttpFixture::start(&environment, "mock", 0, "");
    environment.write_config(&remote.build_server_table("mock"));
    let key = environment.run_checked_command(&["key", "create", "ada"]);
    let gateway = environment.start_gateway();
    let client = OAuthClient::new(&gateway).await;
    let mut browser = Browser::default();

    let sign_in = browser.get(&client.build_authorization_url(&[])).await;
    let consent = browser.submit_form(&sign_in, &[("key", &key)]).await;
    assert_contains(&consent.text, "&lt;b&gt;Editor");
    assert_eq!(
        browser.submit_form(&consent, &[("decision", "deny")]).await.get_query_param("error"),
        "access_denied"
    );
    let mut other_user = Browser::sign_in_with_key(&gateway, &gateway.key).await;
    assert_eq!(other_user.submit_form(&consent, &[("decision", "allow")]).await.status, 400);
    let redirect_page = browser.submit_form(&consent, &[("decision", "allow")]).await;
    assert_eq!(
        (redirect_page.get_query_param("state"), redirect_page.get_query_param("iss")),
        ("a&b".into(), gateway.build_url(""))
    );

    let code = redirect_page.get_query_param("code");
    assert_eq!(client.redeem_code(&code, "another verifier").await["error"], "invalid_grant");
    assert_eq!(
        OAuthClient::new(&gateway).await.redeem_code(&code, PKCE_VERIFIER).await["error"],
        "invalid_grant"
    );
    let tokens = client.redeem_code(&code, PKCE_VERIFIER).await;
    let ada = gateway.connect_with_key(get_access_token(&tokens)).await;
    assert_eq!(ada.call_tool_text("mock__echo", json!({ "text": "hi" })).await, "hi");
    assert_eq!(environment.read_events("mock", "headers"), ["|"]);
    assert_eq!(ada.with_path("/servers/mock/mcp").post_body("{}").await.0, 401);
    for other in [&code, tokens["refresh_token"].as_str().unwrap(), &browser.0["gateway_session"]] {
        assert_eq!(get_ping_status(&gateway, other).await, 401);
    }

    // A session belongs to its user, not to a token.
    let renewed = ada.with_header(
        "authorization",
        &format!("Bearer {}", get_access_token(&client.refresh_tokens(&tokens).await)),
    );
    assert_eq!(renewed.list_tool_names().await.len(), 5);
    assert_eq!(client.redeem_code(&code, PKCE_VERIFIER).await["error"], "invalid_grant");
    wait_until_all_replicas("a replayed code ended its grant", async || {
        get_ping_status(&gateway, get_access_token(&tokens)).await == 401
    })
    .await;
}

#[tokio::test]
async fn refresh_tokens_rotate_with_grace_period_and_reuse_revokes_grant() {
    let environment = TestEnvironment::new("").await;
    let gateway = environment.start_gateway();
    let client = OAuthClient::new(&gateway).await;
    let mut browser = Browser::sign_in_with_key(&gateway, &gateway.key).await;
    let first = client.obtain_tokens(&mut browser, &[]).await;
    let second =
        futures_util::future::join_all((0..10).map(|_| client.refresh_tokens(&first))).await;
    assert!(second.iter().all(|tokens| tokens["refresh_token"] == second[0]["refresh_token"]
        && tokens["refresh_token"] != first["refresh_token"]));
    let third = client.refresh_tokens(&second[9]).await;
    assert_eq!(get_ping_status(&gateway, get_access_token(&third)).await, 200);
    assert_eq!(client.refresh_tokens(&first).await["error"], "invalid_grant");
    assert_eq!(client.refresh_tokens(&third).await["error"], "invalid_grant");

    let tokens = client.obtain_tokens(&mut browser, &[]).await;
    browser
        .post(&gateway.build_url("/oauth/revoke"), &[("token", get_access_token(&tokens))])
        .await;
    assert_eq!(get_ping_status(&gateway, get_access_token(&tokens)).await, 401);
}

#[tokio::test]
async fn invalid_authorization_request_does_not_redirect() {
    let environment = TestEnvironment::new("").await;
    let gateway = environment.start_gateway();
    let client = OAuthClient::new(&gateway).await;
    let mut browser = Browser::sign_in_with_key(&gateway, &gateway.key).await;
    for overrides in [
        ("redirect_uri", "http://localhost:1/unvisited"),
        ("code_challenge_method", "plain"),
        ("resource", "https://other.example.com/mcp"),
        ("client_id", "unknown"),
    ] {
        assert_eq!(
            browser.get(&client.build_authorization_url(&[overrides])).await.status,
            400,
            "{overrides:?}"
        );
    }
    assert_eq!(
        browser
            .get(
                &client
                    .build_authorization_url(&[("redirect_uri", "http://127.0.0.1:2/unvisited")])
            )
            .await
            .status,
        200
    );
    for (uri, is_accepted) in [
        ("javascript:alert(1)", false),
        ("http://example.com/", false),
        ("editor://mcp/callback", true),
    ] {
        assert_eq!(
            register_client(&gateway, json!({ "redirect_uris": [uri] })).await["error"].is_null(),
            is_accepted,
            "{uri}"
        );
    }
    for next in ["//127.0.0.1:1/unvisited", "/\\127.0.0.1:1/unvisited", REDIRECT_URI] {
        let page = browser
            .post(&gateway.build_url("/sign-in"), &[("key", &gateway.key), ("next", next)])
            .await;
        assert!(page.url.as_str().starts_with(&gateway.build_url("/")), "{next}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn metadata_document_is_fetched_only_from_allowed_networks() {
    let environment = TestEnvironment::new("").await;
    let document = Arc::new(OnceLock::<Value>::new());
    let served_document = document.clone();
    let was_requested = Arc::new(AtomicBool::new(false));
    let request_flag = was_requested.clone();
    let service_url = start_mock_service(move |_| {
        request_flag.store(true, Relaxed);
        (200, served_document.get().unwrap().clone())
    })
    .await;
    let port = url::Url::parse(&service_url).unwrap().port().unwrap();
    let id = start_tls_proxy(&environment, port).await + "/client.json";
    document.set(json!({ "client_id": id, "client_name": "Documented", "redirect_uris": [REDIRECT_URI] })).unwrap();
    environment.write_config("ca_file = 'ca.pem'");
    let gateway = environment.start_gateway();
    let client = OAuthClient { gateway: &gateway, id };
    let mut browser = Browser::sign_in_with_key(&gateway, &gateway.key).await;
    assert_contains(
        browser.get(&client.build_authorization_url(&[])).await.text,
        "private_networks",
    );
    assert!(!was_requested.load(Relaxed));

    environment.write_config("ca_file = 'ca.pem'\nprivate_networks = ['127.0.0.0/8']");
    wait_until_all_replicas("the metadata document was fetched", async || {
        browser.get(&client.build_authorization_url(&[])).await.text.contains("Documented")
    })
    .await;
    assert_eq!(
        get_ping_status(&gateway, get_access_token(&client.obtain_tokens(&mut browser, &[]).await))
            .await,
        200
    );
    let mismatched_url = client
        .build_authorization_url(&[("client_id", &client.id.replace("client.json", "other.json"))]);
    assert_contains(browser.get(&mismatched_url).await.text, "another `client_id`");
}

#[tokio::test]
async fn sign_in_and_consent_succeed_from_throttled_address() {
    let environment = TestEnvironment::new("limits.failed_sign_ins_per_minute = 1").await;
    let key = environment.run_checked_command(&["key", "create", "ada"]);
    let gateway = environment.start_gateway();
    wait_until("the address was throttled", async || {
        get_ping_status(&gateway, "guess").await == 429
    })
    .await;
    let client = OAuthClient::new(&gateway).await;
    let mut browser = Browser::sign_in_with_key(&gateway, &key).await;
    let tokens = client.obtain_tokens(&mut browser, &[]).await;
    assert_eq!(get_ping_status(&gateway, get_access_token(&tokens)).await, 200);
}
