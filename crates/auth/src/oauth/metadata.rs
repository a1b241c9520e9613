//! Discovery documents (RFC 8414, RFC 9728) and resource indicators (RFC 8707).

use std::sync::Arc;

use axum::{Json, extract::State};
use http::{HeaderMap, Uri};
use serde_json::{Value, json};
use url::Url;

use crate::RequestPolicy;

const RESOURCE_METADATA_PATH: &str = "/.well-known/oauth-protected-resource";
const MAX_AUDIENCE_BYTES: usize = 100;

/// Responds for any path, so that it does not disclose which servers exist.
pub async fn serve_resource_metadata(
    State(policy): State<Arc<RequestPolicy>>,
    uri: Uri,
    headers: HeaderMap,
) -> Json<Value> {
    let base_url = policy.get_base_url(&headers);
    let path = &uri.path()[RESOURCE_METADATA_PATH.len()..];
    let path = path.strip_prefix(&policy.get_path_prefix()).unwrap_or(path);
    Json(json!({
        "resource": format!("{base_url}{path}"),
        "authorization_servers": [base_url],
        "bearer_methods_supported": ["header"],
    }))
}

pub async fn serve_server_metadata(
    State(policy): State<Arc<RequestPolicy>>,
    headers: HeaderMap,
) -> Json<Value> {
    let base_url = policy.get_base_url(&headers);
    Json(json!({
        "issuer": base_url,
        "authorization_endpoint": format!("{base_url}/oauth/authorize"),
        "token_endpoint": format!("{base_url}/oauth/token"),
        "registration_endpoint": format!("{base_url}/oauth/register"),
        "revocation_endpoint": format!("{base_url}/oauth/revoke"),
        "response_types_supported": ["code"],
        "grant_types_supported": ["authorization_code", "refresh_token"],
        "code_challenge_methods_supported": ["S256"],
        "token_endpoint_auth_methods_supported": ["none"],
        "client_id_metadata_document_supported": true,
        "authorization_response_iss_parameter_supported": true,
    }))
}

/// Returns the path of `resource` relative to `base_url`, or `None` if it is not under `base_url`.
pub fn parse_audience(base_url: &str, resource: &str) -> Option<String> {
    let base_url = Url::parse(base_url).ok()?;
    let resource = Url::parse(resource).ok()?;
    let path_prefix = base_url.path().trim_end_matches('/');
    let path = resource.path().trim_end_matches('/').strip_prefix(path_prefix)?;
    let is_valid = resource.origin() == base_url.origin()
        && resource.fragment().is_none()
        && path.len() <= MAX_AUDIENCE_BYTES
        && (path.is_empty() || path.starts_with('/'));
    is_valid.then(|| path.into())
}
