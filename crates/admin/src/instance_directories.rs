//! Keeps an unconfirmed key from the files that a server wrote under an earlier credential.
//!
//! Such a key may give the server a new credential. The server then starts in the same instance
//! directory, where it may have cached the earlier token or session.

use std::{
    collections::BTreeSet,
    fs, io,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use gateway_base::run_blocking;
use gateway_core::{
    UserId,
    caller::Principal,
    credentials::{CredentialManager, CredentialState},
    registry::{Registry, is_user_directory},
    server::ServerConfig,
};
use gateway_sandbox::{
    ProcessSettings,
    directory_lock::{DirectoryLock, StartGuard},
    packages::{PRIVATE_COPIES_DIRECTORY, PrivateCopy},
    tree::contains_files,
};
use tokio::time::{sleep, timeout};

const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub enum DirectoryError {
    #[error(
        "Another person made the key that you signed in with, and this server has files from your \
         earlier connection. Sign in by OIDC or with an older key and confirm this key on your \
         account page, or ask the operator for a key from `gateway key create`."
    )]
    ContainsFiles,
    #[error("The server is still running with your earlier credential. Try again.")]
    InUse,
    #[error("The server's instance directory could not be checked: {0}.")]
    Io(#[from] io::Error),
}

/// Stops and locks the instances of `server` whose directories are closed to `principal`, and
/// fails if one holds files. The caller keeps the locks until the credential is replaced.
pub async fn lock_empty_directories(
    registry: &Registry,
    credentials: &CredentialManager,
    process_settings: ProcessSettings,
    principal: &Principal,
    server: &ServerConfig,
) -> Result<Vec<StartGuard>, DirectoryError> {
    if !credentials.is_credential_denied(principal, server) {
        return Ok(Vec::new());
    }
    let is_locked = credentials.get_state(principal, server) == CredentialState::Locked;
    let cutoff = UNIX_EPOCH + Duration::from_millis(principal.credential_cutoff as u64);
    let directories = Arc::new(ClosedDirectories {
        process_settings,
        server_name: server.name.clone(),
        user: principal.user.clone(),
        // Without a stored credential, a later directory may be from this key's own connection.
        created_before: (!is_locked).then_some(cutoff),
    });
    // The first check spares a running instance if the request is rejected anyway.
    let task_directories = directories.clone();
    run_blocking(move || task_directories.check_empty()).await?;

    let lock_all = async {
        loop {
            let task_directories = directories.clone();
            if let Some(guards) = run_blocking(move || task_directories.try_lock()).await? {
                return Ok(guards);
            }
            registry.stop_instances(Some(&principal.user), Some(&server.name));
            sleep(POLL_INTERVAL).await;
        }
    };
    timeout(STOP_TIMEOUT, lock_all).await.unwrap_or(Err(DirectoryError::InUse))
}

struct ClosedDirectories {
    process_settings: ProcessSettings,
    server_name: String,
    user: UserId,
    created_before: Option<SystemTime>,
}

impl ClosedDirectories {
    /// A name can belong to an instance directory, to a private package copy, or to both.
    fn list_names(&self) -> io::Result<BTreeSet<String>> {
        let root = self.process_settings.get_instances_directory();
        let mut names = BTreeSet::new();
        for parent in [root.join(PRIVATE_COPIES_DIRECTORY), root] {
            let entries = match fs::read_dir(parent.join(&self.server_name)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                entries => entries?,
            };
            for entry in entries {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy().into_owned();
                if is_user_directory(&name, &self.user) && self.is_closed(&entry.path()) {
                    names.insert(name);
                }
            }
        }
        Ok(names)
    }

    fn is_closed(&self, directory: &Path) -> bool {
        let created_at = fs::metadata(directory).and_then(|metadata| metadata.created()).ok();
        self.created_before.zip(created_at).is_none_or(|(cutoff, created_at)| created_at <= cutoff)
    }

    fn check_empty(&self) -> Result<(), DirectoryError> {
        let root = self.process_settings.get_instances_directory().join(&self.server_name);
        for name in self.list_names()? {
            let directory = root.join(&name);
            let package_copy = PrivateCopy::new(&self.process_settings, &self.server_name, &name);
            let has_files = directory.try_exists()? && contains_files(&directory)?;
            if has_files || package_copy.contains_data()? {
                return Err(DirectoryError::ContainsFiles);
            }
        }
        Ok(())
    }

    /// Returns `None` while a server is running in one of the directories.
    fn try_lock(&self) -> Result<Option<Vec<StartGuard>>, DirectoryError> {
        let root = self.process_settings.get_instances_directory();
        let mut guards = Vec::new();
        for name in self.list_names()? {
            let lock = DirectoryLock::new(&root, &self.server_name, &name);
            let Some(guard) = lock.try_lock_unused()? else { return Ok(None) };
            guards.push(guard);
        }
        // A server may write its cache as it exits.
        self.check_empty()?;
        Ok(Some(guards))
    }
}
