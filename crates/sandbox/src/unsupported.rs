//! The functions of `linux/` for other operating systems.

use std::{collections::HashMap, io};

pub fn disable_process_dumps() -> io::Result<()> {
    Ok(())
}

pub fn measure_process_tree_memory() -> HashMap<u32, u64> {
    HashMap::new()
}

/// Other systems cannot flush a single file system.
pub(super) fn sync_file_system(_: &std::path::Path) -> io::Result<()> {
    #[cfg(unix)]
    rustix::fs::sync();
    Ok(())
}

pub(super) fn is_sandbox_supported() -> bool {
    false
}

pub(super) type DenialAddress = ();

/// Never constructed, because no process is sandboxed.
pub struct DenialReceiver {
    pub(crate) address: DenialAddress,
}

impl DenialReceiver {
    pub(crate) fn bind() -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn receive_denials(&self, _: usize) -> Option<Vec<String>> {
        None
    }

    pub async fn wait_for_datagram(&self) -> io::Result<()> {
        std::future::pending().await
    }
}

pub(super) fn get_available_memory() -> Option<u64> {
    None
}

#[cfg(unix)]
pub(super) use unix::*;

#[cfg(unix)]
mod unix {
    use std::{io, path::PathBuf};

    pub fn get_executable_path() -> io::Result<PathBuf> {
        std::env::current_exe()
    }

    /// There is no portable way to count threads.
    pub fn is_single_threaded() -> bool {
        false
    }

    pub fn become_subreaper() -> io::Result<()> {
        Ok(())
    }

    pub fn sandbox_current_thread(
        _: &crate::FilesystemRules,
        _: Option<crate::shim::NetworkConfig>,
        _: &mut std::process::Command,
    ) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Kills the whole process group, including the calling process.
    pub fn kill_children() {
        let _ = rustix::process::kill_current_process_group(rustix::process::Signal::KILL);
    }
}
