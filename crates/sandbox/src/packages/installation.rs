//! Shared installations: downloading them atomically, and removing unused ones.
//!
//! `packages/<server>-<hash of its command>/` holds one directory for each download, and the record
//! of the one that completed. Runners write absolute paths into what they install, so a download is
//! committed by renaming the record, not the directory.

use std::{
    collections::BTreeSet,
    fs::{self, File, TryLockError},
    io,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use gateway_base::{compute_sha256_hex, create_private_dir, generate_random_hex};
use serde::{Deserialize, Serialize};

use super::{
    layout::{self, PackageEnvironment},
    npx::DirectCommand,
    open_lock_file,
};
use crate::{
    ProcessSettings, ProgramSpec,
    files::{has_name_prefix, is_older_than, list_directory},
    platform::sync_file_system,
    tree::{contains_files, open_directory, remove_tree},
    uses_package_runner,
};

const UNUSED_INSTALLATION_RETENTION: Duration = Duration::from_hours(30 * 24);
/// A run's shim locks its installation well within this time.
const LOCK_GRACE_PERIOD: Duration = Duration::from_mins(10);
const RECORD_FILE: &str = "installation.json";
const LOCK_FILE: &str = "download.lock";
/// Release 0.1.0 ran instances in such directories, and a power failure can leave one with data in
/// it.
const TEMPORARY_COPY_PREFIX: &str = "copy-";
/// `npx` reinstalls a package that came from another registry.
const REGISTRY_VARIABLES: [&str; 2] = ["NPM_CONFIG_REGISTRY", "npm_config_registry"];

/// The downloads of one server command.
#[derive(Clone)]
pub struct PackageCache {
    root: PathBuf,
}

/// A completed download. The modification time of its directory is its latest use.
#[derive(Deserialize, Serialize)]
pub struct Installation {
    pub(super) directory: PathBuf,
    pub(super) environments: Vec<PackageEnvironment>,
    /// Files of the package that the server modified in the download run.
    pub(super) modified_files: BTreeSet<PathBuf>,
    pub(super) direct_command: Option<DirectCommand>,
    /// False if neither a successful run nor the runner's files showed that it is complete.
    is_verified: bool,
}

/// The exclusive right to download a package, across processes.
pub struct PackageDownload {
    cache: PackageCache,
    pub directory: PathBuf,
    _lock: File,
}

/// How the run that downloads a package ended.
#[derive(Clone, Copy, PartialEq)]
pub enum DownloadRunOutcome {
    Connected,
    Failed,
    TimedOut,
    Aborted,
}

impl PackageCache {
    /// `None` unless `program` uses a package runner and does not run with the operator's caches.
    pub fn for_program(settings: &ProcessSettings, program: &ProgramSpec) -> Option<Self> {
        if !(cfg!(unix)
            && settings.use_instance_home
            && uses_package_runner(&program.command, &program.args))
        {
            return None;
        }

        let registries = REGISTRY_VARIABLES.map(|name| program.get_variable(name));
        let identity = serde_json::json!([
            settings.cache_name_salt,
            program.command,
            program.args,
            registries
        ]);
        let hash = compute_sha256_hex(identity.to_string());
        let name = format!("{}-{hash:.12}", program.name);
        Some(Self { root: settings.data_dir.join("packages").join(name) })
    }

    pub fn is_installed(&self) -> bool {
        self.read_installation().is_some()
    }

    fn read_installation(&self) -> Option<Installation> {
        let record = fs::read(self.root.join(RECORD_FILE)).ok()?;
        let installation: Installation = serde_json::from_slice(&record).ok()?;
        // In a data directory that was moved or copied, the absolute paths are wrong.
        let directory = &installation.directory;
        let is_valid = directory.starts_with(self.root.canonicalize().ok()?) && directory.is_dir();
        is_valid.then_some(installation)
    }

    /// Also records the use, which postpones the installation's removal.
    pub(super) fn use_installation(&self) -> io::Result<Installation> {
        let installation = self
            .read_installation()
            .ok_or_else(|| io::Error::other("the download was removed; try again"))?;
        File::open(&installation.directory)?.set_modified(SystemTime::now())?;
        Ok(installation)
    }

    /// `None` while another download of this package is in progress.
    pub fn try_lock_download(&self) -> io::Result<Option<PackageDownload>> {
        create_private_dir(&self.root)?;
        let lock = open_lock_file(&self.root.join(LOCK_FILE))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        let directory = self.root.canonicalize()?.join(generate_random_hex::<6>());
        Ok(Some(PackageDownload { cache: self.clone(), directory, _lock: lock }))
    }

    /// Makes the next start download again, if `error` suggests that something is missing.
    /// Instances run uv offline, which fails when a script has a new dependency.
    pub fn record_failed_start(&self, error: &str) {
        let needs_network = error.to_lowercase().contains("network") && error.contains("disabled");
        if needs_network
            || self.read_installation().is_some_and(|installation| !installation.is_verified)
        {
            let _ = fs::remove_file(self.root.join(RECORD_FILE));
        }
    }

    /// Removes interrupted and superseded downloads, and installations that have long been unused.
    pub fn remove_unused(settings: &ProcessSettings) {
        for root in list_directory(&settings.data_dir.join("packages")).filter(|root| root.is_dir())
        {
            let cache = Self { root };
            if let Err(error) = cache.remove_unused_directories() {
                tracing::warn!(directory = ?cache.root, %error, "could not remove an unused package");
            }
        }
    }

    fn remove_unused_directories(&self) -> io::Result<()> {
        let Some(_download) = self.try_lock_download()? else { return Ok(()) };
        let current = self.read_installation().map(|installation| installation.directory);
        for directory in list_directory(&self.root.canonicalize()?).filter(|path| path.is_dir()) {
            let is_current = current.as_ref() == Some(&directory);
            let retention =
                if is_current { UNUSED_INSTALLATION_RETENTION } else { LOCK_GRACE_PERIOD };
            if !is_older_than(&directory, retention) || File::open(&directory)?.try_lock().is_err()
            {
                continue;
            }
            if has_name_prefix(&directory, TEMPORARY_COPY_PREFIX) {
                tracing::warn!(
                    ?directory,
                    "a package copy from an earlier release may hold a server's data; \
                     delete it when that is not needed"
                );
                continue;
            }
            if is_current {
                fs::remove_file(self.root.join(RECORD_FILE))?;
            }
            remove_tree(&directory)?;
        }
        Ok(())
    }
}

impl PackageDownload {
    pub fn create_directory(&self) -> io::Result<()> {
        create_private_dir(&self.directory)
    }

    /// Makes the download the current installation, or discards it if it may be incomplete.
    /// The run's processes must have exited. With `is_failure_expected`, the program fails even
    /// after a complete download, so its files decide instead of `outcome`.
    pub fn finish(
        self,
        program: &ProgramSpec,
        outcome: DownloadRunOutcome,
        is_failure_expected: bool,
    ) -> io::Result<()> {
        let root = open_directory(&self.directory)?;
        let mut environments = layout::find_environments(&root);
        let has_partial_install = layout::has_partial_npx_install(&root);
        let is_verified = outcome == DownloadRunOutcome::Connected || !environments.is_empty();
        let is_complete = match outcome {
            DownloadRunOutcome::Connected => true,
            DownloadRunOutcome::Aborted => false,
            _ if !is_failure_expected || has_partial_install => false,
            DownloadRunOutcome::Failed => true,
            DownloadRunOutcome::TimedOut => is_verified || !contains_files(&self.directory)?,
        };
        if !is_complete {
            return remove_tree(&self.directory);
        }
        let mut modified_files = BTreeSet::new();
        for environment in &mut environments {
            modified_files.extend(environment.remove_server_state(&root)?);
        }
        let installation = Installation {
            directory: self.directory.clone(),
            direct_command: DirectCommand::find(program, &root, &environments),
            environments,
            modified_files,
            is_verified,
        };
        let record = self.cache.root.join(RECORD_FILE);
        let temporary_record = record.with_extension("tmp");
        fs::write(&temporary_record, serde_json::to_vec(&installation)?)?;
        sync_file_system(&self.directory)?;
        fs::rename(temporary_record, record)
    }
}
