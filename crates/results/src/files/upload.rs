//! Adds a file to a user's directory, completely or not at all. Every method blocks.

use std::{io::Write, path::Path};

use cap_std::fs::{Dir, File, OpenOptions};
use gateway_base::generate_random_hex;
use gateway_sandbox::tree::{WalkAction, walk_tree};

use super::{FileError, UserDirectory};

pub const MAX_UPLOAD_BYTES: u64 = 64 << 20;
/// An upload may not take the directory past this size.
const MAX_DIRECTORY_BYTES: u64 = 1 << 30;
/// An entry counts as at least one block, which also limits the number of entries.
const MIN_ENTRY_BYTES: u64 = 16 << 10;
const MAX_NAME_BYTES: usize = 255;

/// A temporary file, which is deleted on drop unless it was committed.
pub struct PendingUpload {
    root: Dir,
    parent: Dir,
    name: String,
    temporary_name: String,
    file: File,
    written_bytes: u64,
    available_bytes: u64,
}

impl UserDirectory {
    /// Starts the file `name` in the subdirectory `parent_path`.
    pub fn start_upload(&self, parent_path: &str, name: &str) -> Result<PendingUpload, FileError> {
        if name.len() > MAX_NAME_BYTES
            || name.contains(char::is_control)
            || Path::new(name).file_name() != Some(name.as_ref())
        {
            let message = format!(
                "A file name has 1 to {MAX_NAME_BYTES} bytes, and no `/` or control character."
            );
            return Err(FileError::InvalidInput(message));
        }
        let available_bytes = MAX_DIRECTORY_BYTES.saturating_sub(measure_used_bytes(&self.handle)?);
        let parent = self.handle.open_dir(self.to_relative_path(parent_path)?)?;
        let temporary_name = format!(".upload-{}", generate_random_hex::<8>());
        let file =
            parent.open_with(&temporary_name, OpenOptions::new().write(true).create_new(true))?;
        Ok(PendingUpload {
            root: self.handle.try_clone()?,
            parent,
            name: name.into(),
            temporary_name,
            file,
            written_bytes: 0,
            available_bytes,
        })
    }
}

fn measure_used_bytes(root: &Dir) -> Result<u64, FileError> {
    let mut used_bytes = 0_u64;
    let walk = walk_tree(root, &mut |entry| {
        used_bytes = used_bytes.saturating_add(entry.metadata.len().max(MIN_ENTRY_BYTES));
        Ok(if used_bytes < MAX_DIRECTORY_BYTES { WalkAction::Visit } else { WalkAction::Skip })
    });
    walk.map_err(FileError::Io)?;
    Ok(used_bytes)
}

fn build_quota_error() -> FileError {
    let max_gib = MAX_DIRECTORY_BYTES >> 30;
    FileError::TooLarge(format!("Your directory may hold {max_gib} GiB. Delete some files first."))
}

impl PendingUpload {
    pub fn append_bytes(&mut self, bytes: &[u8]) -> Result<(), FileError> {
        self.written_bytes += bytes.len() as u64;
        self.check_size()?;
        Ok(self.file.write_all(bytes)?)
    }

    fn check_size(&self) -> Result<(), FileError> {
        if self.written_bytes > MAX_UPLOAD_BYTES {
            return Err(FileError::UploadTooLarge);
        }
        (self.written_bytes < self.available_bytes).ok_or_else(build_quota_error)
    }

    /// A rename replaces a link itself, and never writes to its target.
    pub fn commit(self, may_replace: bool) -> Result<(), FileError> {
        self.check_size()?;
        // Other uploads may have used the same free space meanwhile.
        (measure_used_bytes(&self.root)? < MAX_DIRECTORY_BYTES).ok_or_else(build_quota_error)?;
        self.file.sync_all()?;
        if !may_replace && self.parent.symlink_metadata(&self.name).is_ok() {
            return Err(FileError::AlreadyExists);
        }
        Ok(self.parent.rename(&self.temporary_name, &self.parent, &self.name)?)
    }
}

impl Drop for PendingUpload {
    fn drop(&mut self) {
        let _ = self.parent.remove_file(&self.temporary_name);
    }
}
