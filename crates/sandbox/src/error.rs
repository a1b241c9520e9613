//! Why a process cannot be spawned. A message can quote the spec, so the caller must redact it.

use std::{
    env::JoinPathsError,
    io,
    path::{Path, PathBuf},
};

#[derive(Debug, thiserror::Error)]
pub enum SpawnError {
    #[error(transparent)]
    ProgramNotFound(#[from] ProgramNotFound),
    #[error(transparent)]
    ProtectedPath(#[from] ProtectedPathError),
    #[error("its instance directory could not be created: {0}")]
    InstanceDirectory(io::Error),
    #[error("its `cwd`, {}, is not a directory", .0.display())]
    InvalidWorkingDirectory(PathBuf),
    #[error("its packages could not be prepared: {0}")]
    Packages(io::Error),
    #[error("its PATH is invalid: {0}")]
    InvalidSearchPath(JoinPathsError),
    #[error("its process could not be spawned: {0}")]
    Spawn(io::Error),
}

#[derive(Debug, thiserror::Error)]
#[error("the program `{command}` was not found{}", get_install_hint(command))]
pub struct ProgramNotFound {
    pub command: String,
}

fn get_install_hint(command: &str) -> &'static str {
    match command {
        "npx" | "node" => ": install Node.js (https://nodejs.org)",
        "uvx" | "uv" => ": install uv (https://docs.astral.sh/uv)",
        _ if Path::new(command).is_absolute() => ", or is not executable",
        _ => " on PATH",
    }
}

/// A configured path contains, or is inside, a protected path.
#[derive(Debug, thiserror::Error)]
#[error("a path in `{setting}` would let the server open {path_description}")]
pub struct ProtectedPathError {
    pub setting: &'static str,
    /// The index of the path in `setting`.
    pub index: usize,
    pub path_description: &'static str,
}
