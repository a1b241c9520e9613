//! Requests to an OAuth token endpoint.

use base64::prelude::*;
use gateway_base::{Secret, compute_sha256, time::get_unix_time_ms};
use http::{Request, header};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::form_urlencoded;

use crate::RestrictedHttpClient;

/// A token is renewed this long before it expires, or at half its lifetime if that is later.
const REFRESH_MARGIN_MS: i64 = 60_000;

/// The gateway's OAuth client at one authorization server. Its field names are stored.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct TokenClient {
    /// `None` for a server without metadata.
    pub issuer: Option<String>,
    pub endpoint: String,
    pub id: String,
    pub secret: Option<Secret>,
    /// Whether the secret is sent by HTTP Basic authentication instead of in the body.
    pub uses_basic: bool,
    pub resource: Option<String>,
}

#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct OAuthTokens {
    pub access: Secret,
    pub refresh: Option<Secret>,
    pub renew_at: Option<i64>,
    #[serde(skip)]
    pub id_token: Option<Secret>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum TokenError {
    /// The user must sign in again.
    #[error("the authorization server no longer accepts the sign-in")]
    InvalidGrant,
    #[error("the authorization server gave no token: invalid_client")]
    InvalidClient,
    #[error("the authorization server gave no token: {0}")]
    Failed(String),
}

pub fn compute_pkce_challenge(verifier: &str) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(compute_sha256(verifier))
}

impl TokenClient {
    /// `methods` is the server's `token_endpoint_auth_methods_supported`, which means Basic if it
    /// is absent.
    pub fn should_use_basic_auth(methods: Option<&Value>) -> bool {
        let is_supported = |method: &str| {
            methods
                .and_then(Value::as_array)
                .is_some_and(|methods| methods.contains(&method.into()))
        };
        is_supported("client_secret_basic") || !is_supported("client_secret_post")
    }

    pub async fn exchange_code(
        &self,
        http_client: &RestrictedHttpClient,
        code: &str,
        verifier: &str,
        redirect_uri: &str,
    ) -> Result<OAuthTokens, TokenError> {
        let form = [
            ("grant_type", "authorization_code"),
            ("code", code),
            ("code_verifier", verifier),
            ("redirect_uri", redirect_uri),
        ];
        self.request_tokens(http_client, &form).await
    }

    pub async fn request_tokens(
        &self,
        http_client: &RestrictedHttpClient,
        fields: &[(&str, &str)],
    ) -> Result<OAuthTokens, TokenError> {
        let request = self
            .build_request(fields)
            .map_err(|_| TokenError::Failed("its endpoint is not a URL".into()))?;
        let response = http_client
            .send_request(request)
            .await
            .map_err(|error| TokenError::Failed(error.to_string()))?;
        let body: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        let get_secret = |key: &str| {
            body[key]
                .as_str()
                .filter(|text| !text.is_empty())
                .map(|text| Secret::from(text.to_owned()))
        };
        // GitHub reports errors with status 200, and a used refresh token as `bad_refresh_token`.
        match (get_secret("access_token"), body["error"].as_str()) {
            (Some(access), None) => {
                let seconds = body["expires_in"]
                    .as_f64()
                    .or_else(|| body["expires_in"].as_str()?.parse().ok());
                let lifetime_ms = seconds
                    .filter(|seconds| *seconds > 0.0)
                    .map(|seconds| (seconds.min(1e9) * 1000.0) as i64);
                let renew_at = lifetime_ms.map(|lifetime_ms| {
                    get_unix_time_ms() + lifetime_ms - REFRESH_MARGIN_MS.min(lifetime_ms / 2)
                });
                Ok(OAuthTokens {
                    access,
                    refresh: get_secret("refresh_token"),
                    renew_at,
                    id_token: get_secret("id_token"),
                })
            }
            (_, Some("invalid_grant" | "bad_refresh_token")) => Err(TokenError::InvalidGrant),
            (_, Some("invalid_client")) => Err(TokenError::InvalidClient),
            // `error_description` might contain a secret, so only a well-formed `error` code is
            // reported.
            (_, Some(code))
                if code.len() < 40 && code.chars().all(|c| c.is_ascii_lowercase() || c == '_') =>
            {
                Err(TokenError::Failed(code.into()))
            }
            _ => Err(TokenError::Failed(format!("it answered HTTP {}", response.status()))),
        }
    }

    fn build_request(&self, fields: &[(&str, &str)]) -> http::Result<Request<Vec<u8>>> {
        let mut request = Request::post(&self.endpoint)
            .header(header::ACCEPT, "application/json")
            .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.extend_pairs(fields)
            .extend_pairs(self.resource.iter().map(|resource| ("resource", resource)));
        match &self.secret {
            Some(secret) if self.uses_basic => {
                let parts = [&self.id, secret.expose()].map(|text| {
                    form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>()
                });
                request = request.header(
                    header::AUTHORIZATION,
                    format!("Basic {}", BASE64_STANDARD.encode(parts.join(":"))),
                );
            }
            secret => {
                form.append_pair("client_id", &self.id)
                    .extend_pairs(secret.iter().map(|secret| ("client_secret", secret.expose())));
            }
        }
        request.body(form.finish().into())
    }
}
