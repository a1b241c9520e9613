//! Discovery of a server's authorization server, and the start of a user's sign-in.

use std::sync::Arc;

use gateway_base::Secret;
use gateway_net::{RestrictedHttpClient, is_secure_url};
use rmcp::transport::auth::{
    AuthError, AuthorizationManager, AuthorizationMetadata, InMemoryStateStore, OAuthClientConfig,
    OAuthHttpClient, OAuthHttpClientFuture, OAuthHttpRequest, StateStore,
};
use serde::{Deserialize, Serialize};
use url::Url;

use super::{
    CredentialError, CredentialManager, TokenClient, compute_audience_hash,
    issuer::AuthorizationServer,
};
use crate::{server::ServerConfig, stderr::sanitize_for_log};

/// The state that the OAuth callback needs. Its field names are serialized in a cookie.
#[derive(Deserialize, Serialize)]
pub struct PendingSignIn {
    pub state: String,
    pub(super) verifier: Secret,
    pub(super) redirect_uri: String,
    pub(super) client: TokenClient,
    /// See [`super::Credential::audience`].
    pub(super) audience: String,
    must_name_issuer: bool,
}

/// Sends rmcp's OAuth requests through the address policy.
struct OAuthHttpAdapter(RestrictedHttpClient);

impl OAuthHttpClient for OAuthHttpAdapter {
    fn execute(&self, request: OAuthHttpRequest) -> OAuthHttpClientFuture<'_> {
        Box::pin(async { Ok(self.0.send_request(request.request).await?) })
    }
}

impl PendingSignIn {
    /// Whether the callback's `iss` names the authorization server that the user was sent to (RFC
    /// 9207).
    pub fn matches_issuer(&self, issuer: Option<&str>) -> bool {
        issuer
            .map_or(!self.must_name_issuer, |issuer| self.client.issuer.as_deref() == Some(issuer))
    }
}

impl CredentialManager {
    pub(super) fn create_http_client(&self, server: &ServerConfig) -> RestrictedHttpClient {
        self.settings.load().http_client.with_trusted_host(
            get_server_url(server),
            server.as_http().and_then(|http| http.ca_file.as_ref()),
        )
    }

    /// Returns the authorization URL to which the user's browser is redirected.
    pub async fn begin_sign_in(
        &self,
        server: &ServerConfig,
        redirect_uri: &str,
    ) -> Result<(Url, PendingSignIn), CredentialError> {
        let (mut manager, metadata) = self.discover_authorization_server(server).await?;
        let build_sign_in = async {
            let state_store = InMemoryStateStore::new();
            manager.set_state_store(state_store.clone());
            let oauth = server.get_oauth().cloned().unwrap_or_default();
            let scopes = match oauth.scopes {
                Some(scopes) => scopes,
                None => manager.select_initial_scopes(&[]).await,
            };
            let scopes: Vec<_> = scopes.iter().map(String::as_str).collect();
            let (id, secret) = match oauth.client_id {
                Some(id) => {
                    manager.configure_client(OAuthClientConfig::new(&id, redirect_uri))?;
                    (id, None)
                }
                // Registered for each sign-in, because a server may silently drop a client.
                None => {
                    let client =
                        manager.register_client("MCP gateway", redirect_uri, &scopes).await?;
                    (client.client_id, client.client_secret.map(Secret::from))
                }
            };
            let url = Url::parse(&manager.get_authorization_url(&scopes).await?)?;
            let get_parameter = |name| {
                url.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
            };
            let state = get_parameter("state").unwrap_or_default();
            let stored_state = state_store.load(&state).await?.filter(|_| is_secure_url(&url));
            let stored_state = stored_state
                .ok_or_else(|| AuthError::MetadataError("its sign-in page lacks HTTPS".into()))?;
            let sign_in = PendingSignIn {
                state,
                verifier: stored_state.pkce_verifier.into(),
                redirect_uri: redirect_uri.into(),
                client: TokenClient {
                    secret,
                    resource: get_parameter("resource"),
                    ..create_token_client(metadata, id)
                },
                audience: compute_audience_hash(server),
                must_name_issuer: stored_state.require_issuer,
            };
            Ok((url, sign_in))
        };
        build_sign_in.await.map_err(|error| map_auth_error(server, &error))
    }

    /// Creates the client for the client credentials grant.
    pub(super) async fn create_gateway_token_client(
        &self,
        server: &ServerConfig,
    ) -> Result<TokenClient, CredentialError> {
        let (_, metadata) = self.discover_authorization_server(server).await?;
        let id = server.get_oauth().and_then(|oauth| oauth.client_id.clone()).unwrap_or_default();
        Ok(TokenClient {
            resource: Some(get_resource_indicator(server)),
            ..create_token_client(metadata, id)
        })
    }

    /// Fails if the upstream names another authorization server than the client is bound to.
    pub(super) async fn discover_authorization_server(
        &self,
        server: &ServerConfig,
    ) -> Result<(AuthorizationManager, AuthorizationMetadata), CredentialError> {
        let map_error = |error| map_auth_error(server, &error);
        let http_client = Arc::new(OAuthHttpAdapter(self.create_http_client(server)));
        let manager = AuthorizationManager::new_with_oauth_http_client(
            get_resource_indicator(server),
            http_client,
        );
        let mut manager = manager.await.map_err(map_error)?;
        let metadata = manager.resolve_metadata().await.map_err(map_error)?.metadata;
        let discovered = AuthorizationServer {
            issuer: metadata.issuer.clone(),
            token_endpoint: metadata.token_endpoint.clone(),
        };
        self.verify_discovered_server(server, &discovered).await?;
        manager.set_metadata(metadata.clone());
        Ok((manager, metadata))
    }
}

fn create_token_client(metadata: AuthorizationMetadata, id: String) -> TokenClient {
    let uses_basic = TokenClient::should_use_basic_auth(
        metadata.additional_fields.get("token_endpoint_auth_methods_supported"),
    );
    TokenClient {
        issuer: metadata.issuer,
        endpoint: metadata.token_endpoint,
        id,
        secret: None,
        uses_basic,
        resource: None,
    }
}

pub(super) fn get_server_url(server: &ServerConfig) -> &str {
    server.get_url().map_or("", Secret::expose)
}

/// The `resource` parameter (RFC 8707). It omits the user info and query string, which may hold a
/// secret.
fn get_resource_indicator(server: &ServerConfig) -> String {
    Url::parse(get_server_url(server))
        .map_or_else(|_| String::new(), |url| url.origin().ascii_serialization() + url.path())
}

fn map_auth_error(server: &ServerConfig, error: &AuthError) -> CredentialError {
    let chain =
        std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    let text = sanitize_for_log(
        server,
        chain.map(ToString::to_string).collect::<Vec<_>>().join(": ").as_bytes(),
    );
    let message = match error {
        AuthError::RegistrationFailed(_) => {
            format!("{text}. The operator can set `oauth.client_id` instead")
        }
        AuthError::AuthorizationServersUnavailable { .. } => {
            format!(
                "{text}. If that is on a private network, the operator must name it in `private_networks`"
            )
        }
        _ => text,
    };
    CredentialError::Discovery(message)
}
