//! A mock OAuth-protected server and its authorization server. Refresh tokens are single-use.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use axum::{
    Json, Router,
    body::Bytes,
    response::{Html, IntoResponse, Redirect, Response},
};
use gateway_core::credentials::compute_pkce_challenge;
use http::{HeaderMap, Method, StatusCode, Uri};
use parking_lot::Mutex;
use serde_json::{Value, json};

pub struct MockOAuthServer {
    pub url: String,
    pub state: Mutex<MockOAuthState>,
}

#[derive(Default)]
pub struct MockOAuthState {
    /// The valid tokens, in the form `<access|refresh>-MARKER-<user>-<serial>`.
    pub tokens: HashSet<String>,
    pub refresh_count: usize,
    pub requested_paths: Vec<String>,
    /// The authorization server that the resource metadata names. Default: `url`.
    pub issuer: Option<String>,
    token_serial: usize,
}

type FormFields = HashMap<String, String>;

impl MockOAuthServer {
    pub async fn start() -> Arc<Self> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let oauth_server = Arc::new(Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            state: Mutex::default(),
        });
        let handler_state = oauth_server.clone();
        let handle = async move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| {
            let response = handler_state.handle_request(&method, &uri, &headers, &body);
            // The delay lets unsynchronized refresh requests overlap.
            tokio::time::sleep(Duration::from_millis(if uri.path() == "/token" { 100 } else { 0 }))
                .await;
            response
        };
        tokio::spawn(axum::serve(listener, Router::new().fallback(handle)).into_future());
        oauth_server
    }

    pub fn build_server_table(&self, name: &str) -> String {
        format!("\n[servers.{name}]\nurl = '{}/mcp'\nprotocol = 'legacy'\n", self.url)
    }

    /// Invalidates the tokens that start with `kind`: `access`, `refresh`, or empty for all.
    pub fn invalidate_tokens(&self, kind: &str) {
        self.state.lock().tokens.retain(|token| !token.starts_with(kind));
    }

    fn handle_request(
        &self,
        method: &Method,
        uri: &Uri,
        headers: &HeaderMap,
        body: &Bytes,
    ) -> Response {
        let mut state = self.state.lock();
        let url = format!("http://{}", headers["host"].to_str().unwrap());
        let pairs = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let fields: FormFields = pairs
            .chain(url::form_urlencoded::parse(body))
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        state.requested_paths.push(uri.path().into());
        let document = match uri.path() {
            "/.well-known/oauth-protected-resource/mcp" => {
                json!({ "resource": format!("{url}/mcp"), "authorization_servers": [state.issuer.as_ref().unwrap_or(&url)] })
            }
            "/.well-known/oauth-authorization-server" => json!({
                "issuer": url,
                "authorization_endpoint": format!("{url}/authorize"),
                "token_endpoint": format!("{url}/token"),
                "registration_endpoint": format!("{url}/register"),
                "code_challenge_methods_supported": ["S256"],
                "token_endpoint_auth_methods_supported": ["client_secret_post"],
            }),
            "/register" => json!({ "client_id": "registered", "redirect_uris": [] }),
            "/authorize" if method == Method::GET => {
                return Html(format!(r#"<form action="{uri}">"#)).into_response();
            }
            "/authorize" => {
                let code = format!("{}.{}", fields["login"], fields["code_challenge"]);
                return Redirect::to(&format!(
                    "{}?code={code}&state={}",
                    fields["redirect_uri"], fields["state"]
                ))
                .into_response();
            }
            "/token" if fields["resource"] == format!("{url}/mcp") => state.issue_tokens(&fields),
            "/mcp" => return state.handle_mcp_request(headers, body),
            _ => return StatusCode::NOT_FOUND.into_response(),
        };
        Json(document).into_response()
    }
}

fn get_token_user(token: &str) -> &str {
    token.split('-').nth(2).unwrap_or_default()
}

impl MockOAuthState {
    fn issue_tokens(&mut self, fields: &FormFields) -> Value {
        if fields["client_id"] != "registered"
            && fields.get("client_secret").is_none_or(|value| value != "client-MARKER")
        {
            return json!({ "error": "invalid_client", "error_description": fields.get("client_secret") });
        }
        let user = match fields["grant_type"].as_str() {
            "client_credentials" => Some("gateway"),
            "authorization_code" => fields["code"]
                .strip_suffix(&format!(".{}", compute_pkce_challenge(&fields["code_verifier"]))),
            _ => {
                self.refresh_count += 1;
                self.tokens
                    .remove(&fields["refresh_token"])
                    .then(|| get_token_user(&fields["refresh_token"]))
            }
        };
        let Some(user) = user else { return json!({ "error": "invalid_grant" }) };
        self.token_serial += 1;
        let tokens =
            ["access", "refresh"].map(|kind| format!("{kind}-MARKER-{user}-{}", self.token_serial));
        self.tokens.extend(tokens.clone());
        json!({ "access_token": tokens[0], "refresh_token": tokens[1], "token_type": "Bearer", "expires_in": 3600 })
    }

    /// Each user has the tools `whoami`, `leak` and `only_<user>`.
    fn handle_mcp_request(&self, headers: &HeaderMap, body: &Bytes) -> Response {
        let token = headers
            .get("authorization")
            .map_or("", |value| value.to_str().unwrap().trim_start_matches("Bearer "));
        let user = get_token_user(token);
        let request = serde_json::from_slice::<Value>(body).unwrap_or_default();
        let tool = |name| json!({ "name": name, "inputSchema": { "type": "object" } });
        let result = match (request["method"].as_str(), &request["params"]) {
            _ if !self.tokens.contains(token) => {
                return (StatusCode::UNAUTHORIZED, format!("bad {token}")).into_response();
            }
            _ if request["id"].is_null() => return StatusCode::METHOD_NOT_ALLOWED.into_response(),
            (Some("initialize"), _) => {
                json!({ "protocolVersion": "2025-11-25", "capabilities": { "tools": {} } })
            }
            (Some("tools/list"), _) => {
                json!({ "tools": [tool("whoami"), tool("leak"), tool(&format!("only_{user}"))] })
            }
            (_, call) if call["arguments"]["as"] == "status" => {
                return (StatusCode::BAD_GATEWAY, token.to_owned()).into_response();
            }
            (_, call) if call["arguments"]["as"] == "error" => {
                return Json(json!({ "jsonrpc": "2.0", "id": request["id"], "error": { "code": 1, "message": token } })).into_response();
            }
            (_, call) if call["arguments"]["as"] == "progress" => {
                let issued_tokens = (1..=self.token_serial).flat_map(|serial| {
                    ["access", "refresh"].map(|kind| format!("{kind}-MARKER-{user}-{serial}"))
                });
                let params = json!({
                    "progressToken": call["_meta"]["progressToken"],
                    "progress": 1,
                    "message": Vec::from_iter(issued_tokens).join(" "),
                });
                let progress = json!({ "jsonrpc": "2.0", "method": "notifications/progress", "params": params });
                let response =
                    json!({ "jsonrpc": "2.0", "id": request["id"], "result": { "content": [] } });
                let events = format!("data: {progress}\n\ndata: {response}\n\n");
                return ([("content-type", "text/event-stream")], events).into_response();
            }
            (_, call) if call["name"] == "leak" => {
                json!({ "isError": true, "content": [{ "type": "text", "text": token }] })
            }
            _ => json!({ "content": [{ "type": "text", "text": user }] }),
        };
        Json(json!({ "jsonrpc": "2.0", "id": request["id"], "result": result })).into_response()
    }
}
