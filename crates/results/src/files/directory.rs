//! Access to one user's directory. Every method blocks.
//!
//! Servers write to the directory at any time, and the gateway is not sandboxed. So each path is
//! resolved beneath a directory handle, which no symlink, `..` or concurrent rename can escape.

use std::{
    fs::File,
    io,
    path::{Component, Path, PathBuf},
    time::UNIX_EPOCH,
};

use cap_std::fs::Dir;
use gateway_base::create_private_dir;
use gateway_core::UserId;
use gateway_sandbox::{ProcessSettings, tree};

const MAX_PATH_BYTES: usize = 4096;
const MAX_LISTED_ENTRIES: usize = 1_000;

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("There is no such file in your directory.")]
    NotFound,
    #[error("That path leads outside your directory, or cannot be opened.")]
    Forbidden,
    #[error("That path is a directory.")]
    IsDirectory,
    #[error("That path is not a regular file with a single hard link.")]
    NotRegularFile,
    #[error("A file of that name exists already.")]
    AlreadyExists,
    #[error("{0}")]
    InvalidInput(String),
    #[error("An uploaded file may have at most {} MiB.", super::MAX_UPLOAD_BYTES >> 20)]
    UploadTooLarge,
    #[error("{0}")]
    TooLarge(String),
    #[error("The file operation failed: {0}.")]
    Io(io::Error),
}

impl From<io::Error> for FileError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Self::NotFound,
            io::ErrorKind::PermissionDenied => Self::Forbidden,
            io::ErrorKind::IsADirectory => Self::IsDirectory,
            io::ErrorKind::InvalidInput | io::ErrorKind::InvalidFilename => {
                Self::InvalidInput("That is not a valid file name.".into())
            }
            _ => Self::Io(error),
        }
    }
}

pub struct DirectoryEntry {
    pub name: String,
    pub is_directory: bool,
    pub bytes: u64,
    pub modified_at: Option<i64>,
}

pub struct DirectoryListing {
    /// Sorted by name.
    pub entries: Vec<DirectoryEntry>,
    /// The directory has more entries than a listing holds.
    pub is_truncated: bool,
}

pub struct UserDirectory {
    pub(super) handle: Dir,
    path: PathBuf,
}

impl UserDirectory {
    /// Creates the directory if it is missing.
    pub fn open(settings: &ProcessSettings, user: &UserId) -> Result<Self, FileError> {
        let path = settings.get_user_directory(user.as_str());
        create_private_dir(&path).map_err(FileError::Io)?;
        Ok(Self { handle: tree::open_directory(&path).map_err(FileError::Io)?, path })
    }

    pub fn get_path(&self) -> &Path {
        &self.path
    }

    /// Returns the file and its size.
    pub fn open_file(&self, path: &str) -> Result<(File, u64), FileError> {
        let file = tree::open_file(&self.handle, &self.to_relative_path(path)?)?;
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            return Err(FileError::IsDirectory);
        }
        // A hard link may be another name of a file outside the directory.
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::nlink(&metadata) > 1 {
            return Err(FileError::NotRegularFile);
        }
        metadata.is_file().then_some((file, metadata.len())).ok_or(FileError::NotRegularFile)
    }

    pub fn list_entries(&self, path: &str) -> Result<DirectoryListing, FileError> {
        let mut children = self.handle.read_dir(self.to_relative_path(path)?)?;
        let mut entries = Vec::new();
        for child in children.by_ref().take(MAX_LISTED_ENTRIES) {
            let child = child?;
            // It was deleted meanwhile.
            let Ok(metadata) = child.metadata() else { continue };
            let modified = metadata.modified().ok();
            let modified =
                modified.and_then(|time| time.into_std().duration_since(UNIX_EPOCH).ok());
            entries.push(DirectoryEntry {
                name: child.file_name().to_string_lossy().into_owned(),
                is_directory: metadata.is_dir(),
                bytes: metadata.len(),
                modified_at: modified.map(|duration| duration.as_millis() as i64),
            });
        }
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(DirectoryListing { entries, is_truncated: children.next().is_some() })
    }

    /// Deletes a file, a symlink itself, or a subdirectory with its contents.
    pub fn delete_entry(&self, path: &str) -> Result<(), FileError> {
        let path = self.to_relative_path(path)?;
        if !self.handle.symlink_metadata(&path)?.is_dir() {
            return Ok(self.handle.remove_file(path)?);
        }
        if !path.components().all(|component| matches!(component, Component::Normal(_))) {
            return Err(FileError::InvalidInput("Name the directory without `.` or `..`.".into()));
        }
        Ok(self.handle.remove_dir_all(path)?)
    }

    /// Servers report absolute paths, with or without symlinks resolved. This only converts them:
    /// the handle rejects a path that is still absolute.
    pub(super) fn to_relative_path(&self, path: &str) -> Result<PathBuf, FileError> {
        if path.len() > MAX_PATH_BYTES {
            let message = format!("`path` may have at most {MAX_PATH_BYTES} bytes.");
            return Err(FileError::InvalidInput(message));
        }
        let url_path =
            path.starts_with("file://").then(|| url::Url::parse(path).ok()?.to_file_path().ok());
        let path = url_path.flatten().unwrap_or_else(|| path.into());
        let roots = [self.path.clone(), self.path.canonicalize()?];
        let relative_path =
            roots.iter().find_map(|root| path.strip_prefix(root).ok()).unwrap_or(&path);
        Ok(if relative_path.is_empty() { ".".into() } else { relative_path.into() })
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::{
        fs,
        os::unix::fs::symlink,
        sync::atomic::{AtomicBool, Ordering::Relaxed},
    };

    use super::*;

    #[test]
    fn concurrent_symlink_swap_never_leads_outside() {
        let data_directory = tempfile::tempdir().unwrap();
        let settings = ProcessSettings::new(data_directory.path().into(), true);
        let directory = UserDirectory::open(&settings, &UserId::new_admin()).unwrap();
        let resolve = |name: &str| directory.get_path().join(name);
        fs::write(data_directory.path().join("file"), "outside").unwrap();
        fs::create_dir(resolve("real")).unwrap();
        fs::write(resolve("real/file"), "inside").unwrap();
        symlink("../../..", resolve("link")).unwrap();
        assert_eq!(fs::read_to_string(resolve("link/file")).unwrap(), "outside");

        let is_done = AtomicBool::new(false);
        let contents: Vec<_> = std::thread::scope(|scope| {
            scope.spawn(|| {
                for name in ["real", "link"].iter().cycle().take_while(|_| !is_done.load(Relaxed)) {
                    fs::rename(resolve(name), resolve("swapped")).unwrap();
                    fs::rename(resolve("swapped"), resolve(name)).unwrap();
                }
            });
            let files = std::iter::repeat_with(|| directory.open_file("swapped/file")).flatten();
            let contents = files.take(200).map(|(file, _)| io::read_to_string(file).ok()).collect();
            is_done.store(true, Relaxed);
            contents
        });
        assert!(contents.iter().all(|content| content.as_deref() == Some("inside")));
    }
}
