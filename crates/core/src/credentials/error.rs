//! The errors of this module. Their messages reach users and models, and contain no secret.

use std::sync::Arc;

use gateway_net::TokenError;
use gateway_protocol::call::CallError;
use gateway_store::StoreError;
use gateway_vault::VaultError;

#[derive(Debug, thiserror::Error)]
pub enum CredentialError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Vault(#[from] VaultError),
    #[error(transparent)]
    Token(#[from] TokenError),
    /// Discovery or client registration failed. The text is already redacted.
    #[error("{0}")]
    Discovery(String),
    #[error(
        "it names the authorization server {actual}, but its OAuth client is bound to {expected}, \
         so no secret was sent. If the service has really moved, the operator accepts that by \
         setting `servers.{server}.oauth.issuer` to the new issuer"
    )]
    UnexpectedIssuer { server: String, expected: String, actual: String },
    #[error(
        "the sign-in is from {actual}, but `servers.{server}.oauth` is now bound to {expected}, \
         so the user must connect it again at {base_url}/account"
    )]
    ObsoleteIssuer { server: String, expected: String, actual: String, base_url: String },
    #[error("the gateway's store is not available, so the authorization server cannot be verified")]
    BindingUnavailable,
    #[error("the gateway's store is not available, so the sign-in cannot be renewed")]
    RefreshUnavailable,
    #[error("its sign-in has expired, so {reconnect_hint}")]
    SignInExpired { reconnect_hint: String },
    #[error("the server's `url` has changed since the sign-in began")]
    ServerUrlChanged,
    #[error("a later attempt has replaced the secrets that were entered for it")]
    PendingSecretsReplaced,
    /// All calls that waited for one failed renewal share its error.
    #[error(transparent)]
    Renewal(Arc<CredentialError>),
    #[error(transparent)]
    RenewalAborted(#[from] tokio::task::JoinError),
}

/// A request is not sent without its credential.
impl From<CredentialError> for CallError {
    fn from(error: CredentialError) -> Self {
        Self::NotRun(error.to_string())
    }
}
