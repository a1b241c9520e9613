//! The reasons that a request cannot reach a server. Each message follows the server's name.

use gateway_protocol::call::CallError;
use gateway_store::StoreError;

use crate::{credentials::CredentialError, server::ServerFailure};

#[derive(Debug, thiserror::Error)]
pub enum RegistryError {
    /// Also for a server that the caller may not access.
    #[error("it is no longer configured")]
    NotConfigured,
    #[error(
        "this system cannot sandbox it, so it serves only admins until the operator sets \
         `sandbox = false`"
    )]
    SandboxUnsupported,
    #[error(
        "the user has not connected it, or their sign-in has expired. Ask them to open \
         {connect_url}, and then call again."
    )]
    CredentialMissing { connect_url: String },
    #[error(
        "another person made this key, so it cannot use the user's earlier credential. Ask them \
         to open {connect_url}, and then call again."
    )]
    CredentialLocked { connect_url: String },
    /// The instance may still hold a credential that the caller cannot use.
    #[error("it is being stopped; call again")]
    Stopping,
    #[error("its access rules changed before the request was sent")]
    AccessChanged,
    #[error("its tool `{tool}` has changed, and is withheld until an admin approves it")]
    ToolNotApproved { tool: String },
    #[error(transparent)]
    Start(#[from] StartError),
    #[error("{0}")]
    CatalogFetch(ServerFailure),
}

/// The error of loading what other processes have stored.
#[derive(Debug, thiserror::Error)]
pub enum SyncError {
    #[error(transparent)]
    Credentials(#[from] CredentialError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// Only `Failed` counts as a failed start.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum StartError {
    #[error("{0}")]
    Failed(ServerFailure),
    #[error("{failure}\nIt can be tried again in {} s.", .delay.as_secs() + 1)]
    BackingOff { failure: ServerFailure, delay: std::time::Duration },
    #[error("it was stopped")]
    Stopped,
    #[error("it is being restarted")]
    Restarted,
    /// A reload has changed or removed the server, so the caller must look it up again.
    #[error("its config has changed")]
    Replaced,
}

impl StartError {
    /// The error as the server's status shows it, unless the start was only interrupted.
    pub(super) fn to_failure(&self) -> Option<ServerFailure> {
        match self {
            Self::Failed(failure) | Self::BackingOff { failure, .. } => Some(failure.clone()),
            Self::Stopped | Self::Restarted | Self::Replaced => None,
        }
    }
}

impl From<ServerFailure> for StartError {
    fn from(failure: ServerFailure) -> Self {
        Self::Failed(failure)
    }
}

impl From<ServerFailure> for RegistryError {
    fn from(failure: ServerFailure) -> Self {
        Self::CatalogFetch(failure)
    }
}

impl From<String> for StartError {
    fn from(cause: String) -> Self {
        Self::Failed(cause.into())
    }
}

impl From<RegistryError> for CallError {
    fn from(error: RegistryError) -> Self {
        Self::NotRun(error.to_string())
    }
}

impl From<StartError> for CallError {
    fn from(error: StartError) -> Self {
        Self::NotRun(error.to_string())
    }
}

/// Prefixes the cause of `failure` with `context`.
pub(super) fn add_context(context: &str, failure: ServerFailure) -> ServerFailure {
    ServerFailure { cause: format!("{context}: {}", failure.cause), ..failure }
}
