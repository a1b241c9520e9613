//! Signing in through a mock OpenID Connect provider.

use std::{collections::HashMap, sync::Arc};

use axum::{
    Form, Json, Router,
    extract::{Query, State},
    response::Redirect,
    routing::{get, post},
};
use gateway_auth::UserQueries;
use gateway_base::time::get_unix_time_ms;
use http::StatusCode;
use jsonwebtoken::{Algorithm, EncodingKey, Header, jwk::Jwk};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::*;

type RequestParameters = HashMap<String, String>;

/// It signs in the subject `ada` without a login page.
pub struct OidcProvider {
    url: String,
    signing_key: EncodingKey,
    token_claims: Mutex<Value>,
    user_info: Mutex<(StatusCode, Value)>,
}

impl OidcProvider {
    pub async fn start() -> Arc<Self> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let signing_key =
            EncodingKey::from_ec_der(&rcgen::KeyPair::generate().unwrap().serialize_der());
        let public_key = Jwk::from_encoding_key(&signing_key, Algorithm::ES384).unwrap();
        let metadata = json!({
            "issuer": url,
            "authorization_endpoint": format!("{url}/authorize"),
            "token_endpoint": format!("{url}/token"),
            "jwks_uri": format!("{url}/keys"),
            "userinfo_endpoint": format!("{url}/userinfo"),
        });
        let provider = Arc::new(Self {
            url,
            signing_key,
            token_claims: Mutex::new(json!({})),
            user_info: Mutex::new((StatusCode::OK, json!({ "sub": "ada" }))),
        });
        let router = Router::new()
            .route("/.well-known/openid-configuration", get(Json(metadata)))
            .route("/keys", get(Json(json!({ "keys": [public_key] }))))
            .route("/authorize", get(handle_authorize_request))
            .route("/token", post(issue_tokens))
            .route("/userinfo", get(get_user_info))
            .with_state(provider.clone());
        tokio::spawn(axum::serve(listener, router).into_future());
        provider
    }

    pub fn to_config(&self) -> String {
        format!(
            "\n[oidc]\nissuer = '{}'\nclient_id = 'gateway'\nallowed_domains = ['example.com']\n",
            self.url
        )
    }

    /// Signs in with these further claims in the ID token, and returns the page on which that ends.
    pub async fn sign_in(&self, gateway: &Gateway, claims: Value) -> (Browser, Page) {
        *self.token_claims.lock() = claims;
        let mut browser = Browser::default();
        let page = browser.get(&gateway.build_url("/sign-in/oidc")).await;
        (browser, page)
    }
}

/// The code is the nonce, so the provider needs no state.
async fn handle_authorize_request(Query(query): Query<RequestParameters>) -> Redirect {
    let redirect_uri = &query["redirect_uri"];
    Redirect::to(&format!("{redirect_uri}?code={}&state={}", query["nonce"], query["state"]))
}

async fn issue_tokens(
    State(provider): State<Arc<OidcProvider>>,
    Form(form): Form<RequestParameters>,
) -> Json<Value> {
    let mut claims = json!({
        "iss": provider.url,
        "aud": "gateway",
        "sub": "ada",
        "exp": get_unix_time_ms() / 1000 + 3600,
        "nonce": form["code"],
        "email": "ada@example.com",
        "email_verified": true,
    });
    for (name, value) in provider.token_claims.lock().as_object().unwrap() {
        claims[name] = value.clone();
    }
    let header = Header::new(Algorithm::ES384);
    let id_token = jsonwebtoken::encode(&header, &claims, &provider.signing_key).unwrap();
    Json(json!({ "access_token": "access", "token_type": "Bearer", "id_token": id_token }))
}

async fn get_user_info(State(provider): State<Arc<OidcProvider>>) -> (StatusCode, Json<Value>) {
    let (status, body) = provider.user_info.lock().clone();
    (status, Json(body))
}

const GROUPS_CONFIG: &str = "
[groups.everyone]
allow = ['*']
oidc_groups = []
oidc_emails = ['*@example.com']
[groups.contractors]
deny = ['mock/shell']
";

#[tokio::test(flavor = "multi_thread")]
async fn unknown_groups_reject_sign_in_without_changes() {
    let provider = OidcProvider::start().await;
    let environment = TestEnvironment::new(
        &(provider.to_config() + GROUPS_CONFIG + &build_fixture_table("mock", "")),
    )
    .await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let overage = json!({ "_claim_names": { "groups": "src1" } });

    assert_eq!(provider.sign_in(&gateway, overage.clone()).await.1.status, 403);
    assert!(!environment.run_checked_command(&["user", "list"]).contains("ada"));
    let (_, page) = provider.sign_in(&gateway, json!({ "groups": ["contractors"] })).await;
    assert_eq!((page.status, page.url.path()), (200, "/account"));
    let client = gateway
        .connect_with_key(&environment.run_checked_command(&["key", "create", "ada@example.com"]))
        .await;
    let store = gateway_store::Store::open(&environment.get_store_location()).await.unwrap();
    let expected_users = store.list_users().await.unwrap();
    assert_eq!(expected_users[1].groups, ["contractors", "everyone"]);

    let subject_only = json!({ "sub": "ada" });
    let distributed = json!({ "sub": "ada", "_claim_names": { "groups": "src1" } });
    for (claims, status, user_info, expected_cause) in [
        (overage, 500, json!({}), "groups overage"),
        (json!({ "hasgroups": true }), 200, subject_only.clone(), "groups overage"),
        (json!({ "_claim_names": { "other": "src1" } }), 200, distributed, "distributed claim"),
        (json!({ "groups": { "a": 1 } }), 200, subject_only.clone(), "neither a string"),
        (json!({ "groups": ["a", 7] }), 200, subject_only.clone(), "neither a string"),
        (json!({}), 200, json!({ "sub": "ada", "groups": true }), "neither a string"),
        (json!({}), 503, subject_only.clone(), "user info: it answered HTTP 503"),
        (json!({}), 200, json!({ "sub": "bob", "groups": [] }), "not that of the ID token"),
        (json!({}), 200, json!("text"), "not the JSON that was expected"),
    ] {
        *provider.user_info.lock() = (StatusCode::from_u16(status).unwrap(), user_info);
        let (browser, page) = provider.sign_in(&gateway, claims).await;
        assert_contains(page.text, expected_cause);
        assert!(!browser.0.contains_key("gateway_session"));
        assert_eq!(store.list_users().await.unwrap(), expected_users);
    }
    client.call_tool_text("mock__echo", json!({})).await;
    assert_contains(
        get_result_text(&client.call_via_router("mock__shell", json!({})).await),
        "Unknown tool",
    );

    // Without an overage, an absent claim means no groups.
    *provider.user_info.lock() = (StatusCode::OK, subject_only);
    assert_eq!(provider.sign_in(&gateway, json!({})).await.1.status, 200);
    assert_eq!(store.list_users().await.unwrap()[1].groups, ["everyone"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn group_overage_is_ignored_if_no_rule_uses_provider_groups() {
    let provider = OidcProvider::start().await;
    let environment =
        TestEnvironment::new(&(provider.to_config() + GROUPS_CONFIG + "oidc_groups = []")).await;
    let gateway = environment.start_gateway();
    assert_eq!(provider.sign_in(&gateway, json!({ "hasgroups": true })).await.1.status, 200);
}
