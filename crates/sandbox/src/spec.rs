//! The description of a process to spawn.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
};

use gateway_base::Secret;

use crate::{NetworkMode, NetworkRules, ProcessSettings, ProgramNotFound, directory_lock::RunLock};

/// Replaced with the instance directory in `args`, `env` and `cwd` at each start.
pub const INSTANCE_DIR_PLACEHOLDER: &str = "${instance_dir}";
/// Likewise for the directory that all servers of one user share.
pub const USER_DIR_PLACEHOLDER: &str = "${user_dir}";
const PACKAGE_RUNNERS: [&str; 9] =
    ["npx", "npm", "pnpm", "yarn", "bunx", "uvx", "uv", "pipx", "docker"];

/// One start of a program in one instance directory.
pub struct SpawnSpec {
    pub program: ProgramSpec,
    pub settings: Arc<ProcessSettings>,
    /// The last component of the instance directory's path.
    pub directory_name: String,
    /// `None` for a run that serves no user, whose `${user_dir}` is its instance directory.
    pub user_id: Option<String>,
    /// If set, the process is sandboxed where the system supports it.
    pub protected_paths: Option<Arc<ProtectedPaths>>,
    /// Held by the shim. `None` if no other gateway process can use the instance directory.
    pub run_lock: Option<RunLock>,
}

/// What all instances of a program have in common.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProgramSpec {
    /// Names its directories under the data directory.
    pub name: String,
    pub command: String,
    pub args: Vec<Secret>,
    /// Added to the inherited variables.
    pub env: BTreeMap<String, Secret>,
    /// Defaults to the instance directory.
    pub cwd: Option<PathBuf>,
    pub read_paths: Vec<PathBuf>,
    pub write_paths: Vec<PathBuf>,
    pub network: NetworkRules,
}

/// The paths that no sandboxed process may open.
#[derive(Debug, Default, PartialEq)]
pub struct ProtectedPaths {
    pub config_file: Option<PathBuf>,
    pub data_dir: PathBuf,
    /// The files that `${file:…}` reads.
    pub secret_files: Vec<PathBuf>,
}

impl SpawnSpec {
    pub(crate) fn restricts_network(&self) -> bool {
        let is_sandboxed = self.protected_paths.is_some() && self.settings.is_sandbox_supported;
        is_sandboxed && self.program.network.mode != NetworkMode::Any
    }
}

impl ProgramSpec {
    /// Whether `args`, `env` or `cwd` has `placeholder`.
    pub fn has_placeholder(&self, placeholder: &str) -> bool {
        let values = self.args.iter().chain(self.env.values()).map(Secret::expose);
        values
            .chain(self.cwd.as_deref().and_then(Path::to_str))
            .any(|value| value.contains(placeholder))
    }

    /// Resolves `command` with the `PATH` that the process gets.
    pub fn find_executable(&self) -> Result<PathBuf, ProgramNotFound> {
        which::which_in(&self.command, self.get_variable("PATH"), ".")
            .map_err(|_| ProgramNotFound { command: self.command.clone() })
    }

    /// Returns the value of `name` in `env`, or else in this process's environment.
    pub(crate) fn get_variable(&self, name: &str) -> Option<OsString> {
        self.env.get(name).map(|value| value.expose().into()).or_else(|| std::env::var_os(name))
    }

    /// Whether `command` is `runner` itself, and not a shell that runs it.
    pub(crate) fn has_command(&self, runner: &str) -> bool {
        Path::new(&self.command).ends_with(runner)
    }
}

/// Whether `path` is in a directory that is known only at each start.
pub fn starts_with_placeholder(path: &Path) -> bool {
    path.starts_with(INSTANCE_DIR_PLACEHOLDER) || path.starts_with(USER_DIR_PLACEHOLDER)
}

/// Whether the command line downloads its program before it runs it.
pub fn uses_package_runner(command: &str, args: &[Secret]) -> bool {
    invokes_any_program(command, args, &PACKAGE_RUNNERS)
}

/// Also searches the words of `args`, which can be a shell command.
pub(crate) fn invokes_any_program(command: &str, args: &[Secret], names: &[&str]) -> bool {
    let words = args.iter().flat_map(|argument| argument.expose().split_whitespace());
    let mut stems = words.chain([command]).filter_map(|word| Path::new(word).file_stem());
    stems.any(|stem| names.iter().any(|name| stem == *name))
}
