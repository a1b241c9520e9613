//! Spawns, supervises and sandboxes a process, locks its directory, and caches its packages.
//!
//! It knows nothing of what the process does: [`SupervisedProcess::spawn`] takes a [`SpawnSpec`]
//! and returns pipes. No other crate contains `unsafe` code.

mod c_heap;
mod command;
pub mod directory_lock;
mod environment;
mod error;
pub mod files;
mod filesystem_rules;
mod network;
pub mod packages;
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(not(target_os = "linux"), path = "unsupported.rs")]
mod platform;
mod process;
mod settings;
#[cfg(unix)]
mod shim;
mod spec;
mod startup_variable;
pub mod tree;
pub mod worker;

use std::time::Duration;

pub use c_heap::limit_c_heap_retention;
pub use environment::list_inherited_urls;
pub use error::{ProgramNotFound, ProtectedPathError, SpawnError};
pub use filesystem_rules::FilesystemRules;
pub use network::{DestinationPattern, HostPattern, NetworkMode, NetworkRules};
pub use platform::{DenialReceiver, disable_process_dumps, measure_process_tree_memory};
pub use process::{StdioPipes, SupervisedProcess};
pub use settings::ProcessSettings;
#[cfg(unix)]
pub use shim::run_shim_if_requested;
pub use spec::{
    INSTANCE_DIR_PLACEHOLDER, ProgramSpec, ProtectedPaths, SpawnSpec, USER_DIR_PLACEHOLDER,
    starts_with_placeholder, uses_package_runner,
};
pub use startup_variable::set_startup_variable;

/// How long a process has to exit after its stdin closes, and again after SIGTERM.
const STOP_GRACE_PERIOD: Duration = Duration::from_secs(2);
