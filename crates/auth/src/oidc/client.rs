//! The authorization code flow: discovery, the code exchange, and validation of the ID token.

use std::time::Duration;

use gateway_base::generate_random_hex;
use gateway_core::credentials::{TokenClient, compute_pkce_challenge};
use gateway_net::{RestrictedHttpClient, is_secure_url};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation, jwk::Jwk};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::{sync::Mutex, time::Instant};
use url::Url;

use super::{config::OidcConfig, groups_claim::is_claim_omitted};
use crate::AuthSettings;

const METADATA_TTL: Duration = Duration::from_mins(10);

#[derive(Debug, thiserror::Error)]
pub enum OidcError {
    #[error("could not fetch the discovery document: {0}")]
    Discovery(String),
    #[error(
        "the discovery document has an `issuer` other than `oidc.issuer`, or an \
         `authorization_endpoint` without HTTPS"
    )]
    InvalidMetadata,
    #[error("{0}")]
    CodeExchange(String),
    #[error("could not fetch the signing keys: {0}")]
    Jwks(String),
    #[error("the ID token is missing or invalid")]
    InvalidIdToken,
    #[error("could not fetch the user info: {0}")]
    UserInfo(String),
    #[error("the `sub` of the user info is not that of the ID token")]
    SubjectMismatch,
}

/// The state that is kept between the authorization request and the callback.
#[derive(Deserialize, Serialize)]
pub struct OidcSignInState {
    pub state: String,
    nonce: String,
    verifier: String,
    redirect_uri: String,
}

#[derive(Clone, Deserialize)]
struct OidcProviderMetadata {
    issuer: String,
    authorization_endpoint: Url,
    token_endpoint: String,
    jwks_uri: String,
    userinfo_endpoint: Option<String>,
    token_endpoint_auth_methods_supported: Option<Value>,
}

#[derive(Default)]
pub struct OidcClient {
    /// The discovery document, with the time of its fetch.
    metadata_cache: Mutex<Option<(Instant, OidcProviderMetadata)>>,
}

impl OidcClient {
    /// Returns the authorization URL to which the browser is redirected.
    pub async fn begin_sign_in(
        &self,
        settings: &AuthSettings,
        oidc: &OidcConfig,
        redirect_uri: String,
    ) -> Result<(Url, OidcSignInState), OidcError> {
        let metadata = self.get_metadata(oidc, &build_http_client(settings, oidc)).await?;
        let sign_in = OidcSignInState {
            state: generate_random_hex::<16>(),
            nonce: generate_random_hex::<16>(),
            verifier: generate_random_hex::<32>(),
            redirect_uri,
        };
        let mut url = metadata.authorization_endpoint;
        url.query_pairs_mut().extend_pairs([
            ("response_type", "code"),
            ("client_id", &oidc.client_id),
            ("redirect_uri", &sign_in.redirect_uri),
            ("scope", &oidc.scopes.join(" ")),
            ("state", &sign_in.state),
            ("nonce", &sign_in.nonce),
            ("code_challenge", &compute_pkce_challenge(&sign_in.verifier)),
            ("code_challenge_method", "S256"),
        ]);
        Ok((url, sign_in))
    }

    /// Exchanges `code` for tokens, and returns the user's claims.
    pub async fn finish_sign_in(
        &self,
        settings: &AuthSettings,
        oidc: &OidcConfig,
        sign_in: &OidcSignInState,
        code: &str,
    ) -> Result<Value, OidcError> {
        let http_client = build_http_client(settings, oidc);
        let metadata = self.get_metadata(oidc, &http_client).await?;
        let token_client = TokenClient {
            issuer: Some(metadata.issuer.clone()),
            endpoint: metadata.token_endpoint.clone(),
            id: oidc.client_id.clone(),
            secret: oidc.client_secret.clone(),
            uses_basic: TokenClient::should_use_basic_auth(
                metadata.token_endpoint_auth_methods_supported.as_ref(),
            ),
            resource: None,
        };
        let tokens = token_client
            .exchange_code(&http_client, code, &sign_in.verifier, &sign_in.redirect_uri)
            .await
            .map_err(|error| OidcError::CodeExchange(error.to_string()))?;
        let jwks: Value = http_client
            .get_json(&metadata.jwks_uri, None)
            .await
            .map_err(|error| OidcError::Jwks(error.to_string()))?;
        let id_token = tokens.id_token.ok_or(OidcError::InvalidIdToken)?;
        let mut claims =
            verify_id_token(id_token.expose(), &jwks, &metadata.issuer, &oidc.client_id)
                .filter(|claims| claims["nonce"] == sign_in.nonce)
                .ok_or(OidcError::InvalidIdToken)?;

        // Many providers omit the email address and the groups from the ID token.
        let needs_groups =
            claims[&oidc.groups_claim].is_null() && !is_claim_omitted(&claims, &oidc.groups_claim);
        if let Some(url) = metadata.userinfo_endpoint
            && (claims["email"].is_null() || needs_groups)
        {
            let user_info = http_client
                .get_json(&url, Some(tokens.access.expose()))
                .await
                .map_err(|error| OidcError::UserInfo(error.to_string()))?;
            merge_user_info(&mut claims, user_info)?;
        }
        Ok(claims)
    }

    async fn get_metadata(
        &self,
        oidc: &OidcConfig,
        http_client: &RestrictedHttpClient,
    ) -> Result<OidcProviderMetadata, OidcError> {
        let issuer = oidc.issuer.trim_end_matches('/');
        let is_valid = |metadata: &OidcProviderMetadata| {
            metadata.issuer.trim_end_matches('/') == issuer
                && is_secure_url(&metadata.authorization_endpoint)
        };
        let mut cache = self.metadata_cache.lock().await;
        if let Some((fetched_at, metadata)) = &*cache
            && fetched_at.elapsed() < METADATA_TTL
            && is_valid(metadata)
        {
            return Ok(metadata.clone());
        }
        let metadata: OidcProviderMetadata = http_client
            .get_json(&format!("{issuer}/.well-known/openid-configuration"), None)
            .await
            .map_err(|error| OidcError::Discovery(error.to_string()))?;
        if !is_valid(&metadata) {
            return Err(OidcError::InvalidMetadata);
        }
        *cache = Some((Instant::now(), metadata.clone()));
        Ok(metadata)
    }
}

fn build_http_client(settings: &AuthSettings, oidc: &OidcConfig) -> RestrictedHttpClient {
    settings.http_client.with_trusted_host(&oidc.issuer, None)
}

/// Adds the claims that the ID token lacks.
fn merge_user_info(claims: &mut Value, mut user_info: Map<String, Value>) -> Result<(), OidcError> {
    if user_info.get("sub") != claims.get("sub") {
        return Err(OidcError::SubjectMismatch);
    }
    // Both sources may refer to distributed claims.
    if let Some(Value::Object(mut distributed)) = user_info.remove("_claim_names") {
        distributed.retain(|name, _| claims[name].is_null());
        distributed.extend(claims["_claim_names"].as_object().cloned().unwrap_or_default());
        claims["_claim_names"] = distributed.into();
    }
    // `email` and `email_verified` must come from the same source.
    let has_email = !claims["email"].is_null();
    for (name, value) in user_info {
        if claims[&name].is_null() && !(has_email && name.starts_with("email")) {
            claims[name] = value;
        }
    }
    Ok(())
}

fn verify_id_token(token: &str, jwks: &Value, issuer: &str, client_id: &str) -> Option<Value> {
    let header = jsonwebtoken::decode_header(token).ok()?;
    // With HMAC, a token could be signed with a public key as the secret.
    if header.alg.family() == AlgorithmFamily::Hmac {
        return None;
    }
    let mut validation = Validation::new(header.alg);
    validation.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
    validation.set_issuer(&[issuer]);
    validation.set_audience(&[client_id]);
    let claims: Value = jwks["keys"]
        .as_array()?
        .iter()
        .filter_map(|key| DecodingKey::from_jwk(&Jwk::deserialize(key).ok()?).ok())
        .find_map(|key| jsonwebtoken::decode(token, &key, &validation).ok())?
        .claims;
    (claims["azp"].is_null() || claims["azp"] == client_id).then_some(claims)
}
