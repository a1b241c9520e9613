//! Binding a client's secrets to the authorization server that issued them.
//!
//! An upstream's metadata names its authorization server. Without a binding, whoever controls that
//! metadata could name their own server and receive the configured `client_secret`.

use gateway_store::StoreError;
use serde::{Deserialize, Serialize};

use super::{CredentialError, CredentialManager, TokenClient};
use crate::{
    server::{OAuthConfig, ServerConfig},
    stderr::sanitize_for_log,
};

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct AuthorizationServer {
    /// `None` for a server without metadata, and in credentials of store format 1.
    pub issuer: Option<String>,
    pub token_endpoint: String,
}

impl AuthorizationServer {
    fn from_client(client: &TokenClient) -> Self {
        Self { issuer: client.issuer.clone(), token_endpoint: client.endpoint.clone() }
    }

    fn has_issuer(&self, issuer: &str) -> bool {
        let bound_issuer = self.issuer.as_deref();
        bound_issuer.map(|bound| bound.trim_end_matches('/')) == Some(issuer.trim_end_matches('/'))
    }

    /// Discovery has verified an issuer, so it may move its token endpoint.
    fn is_same_server(&self, other: &Self) -> bool {
        match (&self.issuer, &other.issuer) {
            (Some(_), Some(issuer)) => self.has_issuer(issuer),
            _ => self.token_endpoint == other.token_endpoint,
        }
    }

    fn get_display_name(&self) -> &str {
        self.issuer.as_deref().unwrap_or(&self.token_endpoint)
    }
}

/// The authorization server is not the one that the client is bound to, or that cannot be checked.
enum IssuerError {
    Mismatch { expected: String },
    Store(StoreError),
}

/// The name of the store's setting that holds the binding. Only a configured secret has one: a
/// registered client is stored with its token endpoint, and is never used with another.
fn get_binding_name(server: &ServerConfig) -> Option<String> {
    let oauth = server.get_oauth().filter(|oauth| oauth.client_secret.is_some())?;
    Some(format!("oauth_issuer {} {}", server.name, oauth.client_id.as_ref()?))
}

fn get_configured_issuer(server: &ServerConfig) -> Option<&str> {
    server.get_oauth()?.issuer.as_deref()
}

impl CredentialManager {
    /// Checks the authorization server that the upstream's metadata names. The first one becomes
    /// the binding.
    pub(super) async fn verify_discovered_server(
        &self,
        server: &ServerConfig,
        discovered: &AuthorizationServer,
    ) -> Result<(), CredentialError> {
        let expected = match self.check_binding(server, discovered).await {
            Ok(()) => return Ok(()),
            Err(IssuerError::Store(error)) => return Err(map_store_error(&error)),
            Err(IssuerError::Mismatch { expected }) => {
                sanitize_for_log(server, expected.as_bytes())
            }
        };
        let actual = sanitize_for_log(server, discovered.get_display_name().as_bytes());
        tracing::warn!(server = server.name, expected, actual, "refused an authorization server");
        Err(CredentialError::UnexpectedIssuer { server: server.name.clone(), expected, actual })
    }

    /// Returns `client` ready for a token request, unless the binding is to another authorization
    /// server.
    ///
    /// A configured secret is added only here. It is not stored with each user, so the operator can
    /// rotate it.
    pub(super) async fn authenticate_client(
        &self,
        server: &ServerConfig,
        client: &TokenClient,
    ) -> Result<TokenClient, CredentialError> {
        let mut actual = AuthorizationServer::from_client(client);
        if actual.issuer.is_none() && get_configured_issuer(server).is_some() {
            // Only the issuer's metadata can tell whether this token endpoint is its own.
            let metadata = self.discover_authorization_server(server).await?.1;
            actual.issuer = metadata.issuer.filter(|_| metadata.token_endpoint == client.endpoint);
        }
        let is_configured_client =
            |oauth: &&OAuthConfig| oauth.client_id.as_ref() == Some(&client.id);
        let configured_client = server.get_oauth().filter(is_configured_client);
        if configured_client.is_some() || get_configured_issuer(server).is_some() {
            self.check_binding(server, &actual).await.map_err(|error| match error {
                IssuerError::Store(error) => map_store_error(&error),
                IssuerError::Mismatch { expected } => CredentialError::ObsoleteIssuer {
                    server: server.name.clone(),
                    expected: sanitize_for_log(server, expected.as_bytes()),
                    actual: sanitize_for_log(server, actual.get_display_name().as_bytes()),
                    base_url: self.settings.load().base_url.clone(),
                },
            })?;
        }
        let secret = configured_client.map_or(&client.secret, |oauth| &oauth.client_secret);
        Ok(TokenClient { secret: secret.clone(), ..client.clone() })
    }

    /// Binds the configured client to the token endpoint that has just issued a token, unless it is
    /// already bound. Discovery cannot do this for a server without metadata.
    pub(super) async fn bind_token_endpoint(
        &self,
        server: &ServerConfig,
        client: &TokenClient,
    ) -> Result<(), CredentialError> {
        if server.get_oauth().is_some_and(|oauth| oauth.client_id.as_ref() == Some(&client.id)) {
            let candidate = AuthorizationServer::from_client(client);
            self.load_binding(server, Some(&candidate))
                .await
                .map_err(|error| map_store_error(&error))?;
        }
        Ok(())
    }

    async fn check_binding(
        &self,
        server: &ServerConfig,
        actual: &AuthorizationServer,
    ) -> Result<(), IssuerError> {
        if let Some(issuer) = get_configured_issuer(server) {
            if !actual.has_issuer(issuer) {
                return Err(IssuerError::Mismatch { expected: issuer.into() });
            }
            self.replace_binding(server, actual).await;
            return Ok(());
        }
        // Missing metadata may be an outage, so such an endpoint is bound only once it issues a
        // token.
        let candidate = actual.issuer.is_some().then_some(actual);
        match self.load_binding(server, candidate).await.map_err(IssuerError::Store)? {
            Some(binding) if !binding.is_same_server(actual) => {
                Err(IssuerError::Mismatch { expected: binding.get_display_name().into() })
            }
            _ => Ok(()),
        }
    }

    /// Stores `binding`, so that it still applies after `oauth.issuer` is removed from the config.
    async fn replace_binding(&self, server: &ServerConfig, binding: &AuthorizationServer) {
        let Some(name) = get_binding_name(server) else { return };
        if let Err(error) = self.store.replace_setting(&name, &serialize_binding(binding)).await {
            tracing::warn!(server = server.name, %error, "could not store `oauth.issuer`");
        }
        self.issuer_bindings.insert(name, binding.clone());
    }

    /// Returns the stored binding. If there is none, it first stores the authorization server of
    /// the existing credentials, or else `candidate`.
    pub(super) async fn load_binding(
        &self,
        server: &ServerConfig,
        candidate: Option<&AuthorizationServer>,
    ) -> Result<Option<AuthorizationServer>, StoreError> {
        let Some(name) = get_binding_name(server) else { return Ok(None) };
        let mut text = match self.store.get_setting(&name).await {
            Ok(text) => text,
            // Client credentials are renewed during an outage of the store too.
            Err(error) => {
                return self
                    .issuer_bindings
                    .get(&name)
                    .map(|binding| Some(binding.clone()))
                    .ok_or(error);
            }
        };
        if text.is_none()
            && let Some(initial_binding) = self.find_oldest_issuer(server).as_ref().or(candidate)
        {
            text = Some(
                self.store
                    .get_or_insert_setting(&name, &serialize_binding(initial_binding))
                    .await?,
            );
        }
        let Some(text) = text else { return Ok(None) };
        let binding: AuthorizationServer =
            serde_json::from_str(&text).map_err(|error| sqlx::Error::Decode(error.into()))?;
        self.issuer_bindings.insert(name, binding.clone());
        Ok(Some(binding))
    }

    /// The authorization server of the oldest credential that was issued to the configured client.
    fn find_oldest_issuer(&self, server: &ServerConfig) -> Option<AuthorizationServer> {
        let client_id = server.get_oauth()?.client_id.as_ref()?;
        let entries = self.user_credentials.iter().filter(|entry| entry.key().1 == server.name);
        let issued = entries.filter_map(|entry| {
            let credential = entry.current.load();
            let client = credential.client.as_ref().filter(|client| client.id == *client_id)?;
            Some((credential.given_at, AuthorizationServer::from_client(client)))
        });
        issued.min_by_key(|(given_at, _)| *given_at).map(|(_, issuer)| issuer)
    }
}

fn serialize_binding(binding: &AuthorizationServer) -> String {
    serde_json::to_string(binding).expect("a binding has only string fields")
}

fn map_store_error(error: &StoreError) -> CredentialError {
    tracing::warn!(%error, "could not access the issuer binding of an OAuth client");
    CredentialError::BindingUnavailable
}
