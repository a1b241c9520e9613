//! Makes the store and the keys private again, if something has loosened their modes.

use std::{
    io,
    path::{Path, PathBuf},
};

use gateway_sandbox::files::{has_name_prefix, list_directory};

use crate::config::Config;

/// The prefixes also match SQLite's journals and the archived keys.
const PRIVATE_FILE_PREFIXES: [&str; 3] = ["gateway.db", "secret.key", "fingerprint.key"];

/// A failure is only logged, because a key can be on a read-only mount.
pub fn repair_file_modes(config: &Config) {
    let is_private = |path: &PathBuf| {
        PRIVATE_FILE_PREFIXES.iter().any(|prefix| has_name_prefix(path, prefix)) && path.is_file()
    };
    for path in list_directory(&config.data_dir).filter(is_private) {
        match restrict_to_owner(&path) {
            Ok(None) => {}
            Ok(Some(mode)) => tracing::warn!(
                "{} had mode {mode:04o}, so other accounts could open it; it is now private",
                path.display()
            ),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => tracing::warn!("could not make {} private: {error}", path.display()),
        }
    }
}

/// Returns the previous mode if it was changed.
#[cfg(unix)]
fn restrict_to_owner(path: &Path) -> io::Result<Option<u32>> {
    use std::{fs, os::unix::fs::PermissionsExt};

    let mode = fs::metadata(path)?.permissions().mode() & 0o7777;
    if mode & 0o077 == 0 {
        return Ok(None);
    }
    fs::set_permissions(path, fs::Permissions::from_mode(mode & 0o600))?;
    Ok(Some(mode))
}

#[cfg(not(unix))]
fn restrict_to_owner(_: &Path) -> io::Result<Option<u32>> {
    Ok(None)
}
