//! The OAuth authorization server for MCP clients, without its consent page.
//!
//! Only grants are stored. Client ids, authorization codes and tokens are signed values.

mod clients;
mod error;
mod metadata;
mod tokens;

use std::sync::Arc;

use axum::{
    Router,
    extract::FromRef,
    routing::{get, post},
};
pub use clients::{OAuthClientError, OAuthClientMetadata};
pub use metadata::parse_audience;
pub use tokens::{AUTHORIZATION_CODE_TTL_MS, AuthorizationCode};

use self::metadata::{serve_resource_metadata, serve_server_metadata};
use crate::{Authenticator, RequestPolicy};

const MAX_BODY_BYTES: usize = 64 << 10;

/// Handlers extract the fields that they need.
#[derive(Clone)]
struct OAuthState {
    authenticator: Arc<Authenticator>,
    policy: Arc<RequestPolicy>,
}

impl FromRef<OAuthState> for Arc<Authenticator> {
    fn from_ref(state: &OAuthState) -> Self {
        state.authenticator.clone()
    }
}

impl FromRef<OAuthState> for Arc<RequestPolicy> {
    fn from_ref(state: &OAuthState) -> Self {
        state.policy.clone()
    }
}

pub fn build_oauth_routes<S>(
    authenticator: Arc<Authenticator>,
    policy: Arc<RequestPolicy>,
) -> Router<S> {
    let routes = Router::new()
        .route("/.well-known/oauth-protected-resource", get(serve_resource_metadata))
        .route("/.well-known/oauth-protected-resource/{*path}", get(serve_resource_metadata))
        .route("/.well-known/oauth-authorization-server", get(serve_server_metadata))
        .route("/.well-known/oauth-authorization-server/{*path}", get(serve_server_metadata))
        .route("/oauth/register", post(clients::register_client))
        .route("/oauth/token", post(tokens::handle_token_request))
        .route("/oauth/revoke", post(tokens::revoke_token));
    let routes = policy.apply_security_layers(routes, MAX_BODY_BYTES);
    routes.with_state(OAuthState { authenticator, policy })
}
