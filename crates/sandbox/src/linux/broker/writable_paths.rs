//! Decides whether an open file is one that the server may write.

use std::{collections::BTreeSet, fs, io, os::fd::OwnedFd, path::PathBuf};

use rustix::fs::{fstat, lstat};

use super::caller::get_handle_path;

pub struct WritablePaths(Vec<PathBuf>);

impl WritablePaths {
    pub fn new(paths: &BTreeSet<PathBuf>) -> Self {
        Self(paths.iter().filter_map(|path| path.canonicalize().ok()).collect())
    }

    /// Landlock lets no file be moved or linked into a writable directory from outside, so the
    /// result stays true while `handle` is used.
    pub fn contains_file(&self, handle: &OwnedFd) -> io::Result<bool> {
        let path = fs::read_link(get_handle_path(handle))?;
        // A file on a detached mount has a path that is relative to that mount.
        let expected = fstat(handle)?;
        let is_same_file = lstat(&path)
            .is_ok_and(|found| found.st_dev == expected.st_dev && found.st_ino == expected.st_ino);
        Ok(is_same_file && self.0.iter().any(|root| path.starts_with(root)))
    }
}
