//! The input of [`super::Connection::open`].

use std::sync::Arc;

use gateway_sandbox::{ProcessSettings, directory_lock::RunLock};

use super::DenialHistory;
use crate::{UserId, credentials::CredentialProvider, server::ServerConfig, stderr::StderrTail};

/// The parameters of one start of one instance.
#[derive(Clone)]
pub struct StartOptions {
    pub server: Arc<ServerConfig>,
    pub process_settings: Arc<ProcessSettings>,
    /// The last component of the instance directory's path.
    pub directory_name: String,
    /// The user whom the instance serves, if it serves one.
    pub user: Option<UserId>,
    pub stderr: Arc<StderrTail>,
    pub denials: Arc<DenialHistory>,
    /// Set if the server is known to be modern, and is started for a legacy client.
    pub prefers_legacy: bool,
    pub credential_provider: Option<CredentialProvider>,
    /// Held by the shim. `None` if no other gateway process can use the instance directory.
    pub run_lock: Option<RunLock>,
}
