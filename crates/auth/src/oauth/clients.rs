//! OAuth client metadata, from dynamic registration or from a client ID metadata document.

use std::sync::Arc;

use axum::{Json, body::Bytes, extract::State};
use gateway_base::{generate_random_hex, time::get_unix_time_ms};
use gateway_net::{is_loopback, is_secure_url};
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::error::OAuthError;
use crate::Authenticator;

const CLIENT_ID_SIGNING_CONTEXT: &str = "client id";
/// The client id contains the redirect URIs, and must fit into a cookie during a sign-in.
const MAX_REDIRECT_BYTES: usize = 1000;
/// Two quotes and a comma.
const JSON_OVERHEAD_BYTES: usize = 3;
const BROWSER_SCHEMES: [&str; 10] =
    ["http", "ftp", "ws", "wss", "file", "javascript", "vbscript", "data", "blob", "about"];

/// Why a `client_id` could not be resolved. The message is shown to the user.
#[derive(Debug, thiserror::Error)]
pub enum OAuthClientError {
    #[error("This client is not registered here. Remove the gateway from it, and add it again.")]
    NotRegistered,
    #[error("The client's metadata could not be read: {0}.")]
    MetadataUnavailable(String),
    #[error("The client's metadata has another `client_id`.")]
    ClientIdMismatch,
}

#[derive(Deserialize)]
pub struct OAuthClientMetadata {
    /// Chosen by the client, and not verified.
    #[serde(default, rename = "client_name")]
    pub name: Option<String>,
    redirect_uris: Vec<String>,
    /// Present in a metadata document.
    #[serde(default)]
    client_id: Value,
}

/// The payload of a client id: the name, the redirect URIs, and a salt that makes the id unique.
type ClientRegistration = (Option<String>, Vec<String>, String);

impl OAuthClientMetadata {
    pub async fn from_client_id(
        authenticator: &Authenticator,
        client_id: &str,
    ) -> Result<Self, OAuthClientError> {
        let registration: Option<ClientRegistration> =
            authenticator.signer.verify(CLIENT_ID_SIGNING_CONTEXT, client_id);
        if let Some((name, redirect_uris, _salt)) = registration {
            return Ok(Self { name, redirect_uris, client_id: Value::Null });
        }
        if !Url::parse(client_id).is_ok_and(|url| is_metadata_document_url(&url)) {
            return Err(OAuthClientError::NotRegistered);
        }
        let settings = authenticator.settings.load_full();
        let metadata: Self = settings
            .http_client
            .get_json(client_id, None)
            .await
            .map_err(|error| OAuthClientError::MetadataUnavailable(error.to_string()))?;
        if metadata.client_id != client_id {
            return Err(OAuthClientError::ClientIdMismatch);
        }
        Ok(metadata)
    }

    /// Returns `requested_uri` if it is registered. It defaults to the only registered URI.
    pub fn resolve_redirect_uri(&self, requested_uri: Option<&str>) -> Option<Url> {
        let requested_uri = match (requested_uri, self.redirect_uris.as_slice()) {
            (Some(uri), _) => uri,
            (None, [only_uri]) => only_uri,
            (None, _) => return None,
        };
        // A native application listens on an ephemeral port (RFC 8252).
        let loopback_url = strip_loopback_port(requested_uri);
        let is_registered = self.redirect_uris.iter().any(|uri| {
            uri == requested_uri
                || (loopback_url.is_some() && strip_loopback_port(uri) == loopback_url)
        });
        parse_redirect_uri(requested_uri).filter(|_| is_registered)
    }
}

fn is_metadata_document_url(url: &Url) -> bool {
    url.scheme() == "https"
        && url.path() != "/"
        && url.fragment().is_none()
        && !url.authority().contains('@')
}

/// Returns `None` unless `uri` is an HTTP URL with a loopback host.
fn strip_loopback_port(uri: &str) -> Option<Url> {
    let mut url = Url::parse(uri).ok()?;
    url.set_port(None).ok()?;
    (url.scheme() == "http" && url.host_str().is_some_and(is_loopback)).then_some(url)
}

/// Accepts HTTPS, loopback hosts, and private-use schemes such as those of editors.
fn parse_redirect_uri(uri: &str) -> Option<Url> {
    Url::parse(uri).ok().filter(|url| {
        url.fragment().is_none() && (is_secure_url(url) || !BROWSER_SCHEMES.contains(&url.scheme()))
    })
}

/// Needs no authentication: nothing is stored, and a client has no access until a user consents.
pub async fn register_client(
    State(authenticator): State<Arc<Authenticator>>,
    body: Bytes,
) -> Result<(StatusCode, Json<Value>), OAuthError> {
    let OAuthClientMetadata { name, redirect_uris, .. } =
        serde_json::from_slice(&body).map_err(|_| OAuthError::InvalidClientMetadata)?;
    let byte_count: usize = redirect_uris.iter().map(|uri| uri.len() + JSON_OVERHEAD_BYTES).sum();
    if !(1..=MAX_REDIRECT_BYTES).contains(&byte_count)
        || redirect_uris.iter().any(|uri| parse_redirect_uri(uri).is_none())
    {
        return Err(OAuthError::InvalidRedirectUri);
    }
    let name = name.map(|name| format!("{name:.64}"));
    let registration: ClientRegistration =
        (name.clone(), redirect_uris.clone(), generate_random_hex::<6>());
    let response = json!({
        "client_id": authenticator.signer.sign(CLIENT_ID_SIGNING_CONTEXT, &registration),
        "client_id_issued_at": get_unix_time_ms() / 1000,
        "client_name": name.unwrap_or_default(),
        "redirect_uris": redirect_uris,
        "token_endpoint_auth_method": "none",
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
    });
    Ok((StatusCode::CREATED, Json(response)))
}
