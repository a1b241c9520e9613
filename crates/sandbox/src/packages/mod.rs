//! The packages of servers that `npx`, `uvx` and other runners download.
//!
//! A run that serves no user downloads a package once, into an *installation* under `packages/`.
//! That is a cache: no later run writes to it, and it can be deleted. Some servers store data
//! inside their own package, so each instance runs a persistent *private copy* of the installation.

mod installation;
mod layout;
mod manifest;
mod migration;
mod npx;
mod private_copy;
mod runner_settings;

pub use installation::{DownloadRunOutcome, PackageCache, PackageDownload};
pub use private_copy::{BackupSource, PRIVATE_COPIES_DIRECTORY, PrivateCopy};

use std::{
    io,
    path::{Path, PathBuf},
};

use self::npx::DirectCommand;
use crate::{ProgramSpec, SpawnSpec, spec::invokes_any_program};

/// These resolve or download their package again for each instance.
const ONLINE_RUNNERS: [&str; 4] = ["pnpm", "yarn", "bunx", "pipx"];

/// The package directories of one run.
pub(crate) struct RunCache {
    /// The installation, which the run may read.
    pub shared_directory: PathBuf,
    /// The runners' cache directory, which the run may write.
    pub writable_directory: PathBuf,
    /// Replaces the server's `command`.
    pub direct_command: Option<DirectCommand>,
}

impl RunCache {
    /// `None` for a server whose package the gateway does not manage.
    pub fn prepare(spec: &SpawnSpec, is_sandboxed: bool) -> io::Result<Option<Self>> {
        if let Some(directory) = &spec.settings.download_directory {
            return Ok(Some(Self {
                shared_directory: directory.clone(),
                writable_directory: directory.clone(),
                direct_command: None,
            }));
        }
        let Some(cache) = PackageCache::for_program(&spec.settings, &spec.program) else {
            return Ok(None);
        };
        let installation = cache.use_installation()?;
        let private_copy =
            PrivateCopy::new(&spec.settings, &spec.program.name, &spec.directory_name);
        let writable_directory = private_copy.prepare(&installation, is_sandboxed)?;
        Ok(Some(Self {
            direct_command: installation
                .direct_command
                .map(|command| command.resolve(&writable_directory)),
            shared_directory: installation.directory,
            writable_directory,
        }))
    }

    /// Whether the run fetches packages, and so needs the credentials of the operator's mirrors.
    pub fn needs_mirror(&self, program: &ProgramSpec) -> bool {
        self.is_download() || invokes_any_program(&program.command, &program.args, &ONLINE_RUNNERS)
    }

    pub fn is_download(&self) -> bool {
        self.shared_directory == self.writable_directory
    }
}

fn open_lock_file(path: &Path) -> io::Result<std::fs::File> {
    std::fs::File::options().create(true).truncate(false).read(true).write(true).open(path)
}
