//! The list of what the gateway put into a private copy. Everything else there is the server's
//! data.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::layout::{PackageEnvironment, is_runner_cache};
use crate::tree::{TreeEntry, open_file};

pub const MANIFEST_FILE: &str = "manifest.json";

#[derive(Clone, Deserialize, Serialize)]
pub struct Manifest {
    /// Unique to this copy.
    pub id: String,
    /// `None` in a backup, which omits the unchanged files, so that a restored copy is rebuilt.
    pub source: Option<CopySource>,
    pub environments: Vec<PackageEnvironment>,
    /// By path. Content is compared, not times, which a backup or a copied volume does not
    /// preserve.
    pub entries: BTreeMap<String, EntryContent>,
}

/// What a copy was built from and for. It is rebuilt when this changes.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct CopySource {
    pub installation_directory: PathBuf,
    pub is_sandboxed: bool,
}

#[derive(Clone, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryContent {
    Directory,
    Symlink { target: PathBuf },
    File { size: u64, sha256: String },
}

impl Manifest {
    /// `None` if `copy_directory` has no manifest.
    pub fn read(copy_directory: &Path) -> io::Result<Option<Self>> {
        let path = copy_directory.join(MANIFEST_FILE);
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => serde_json::from_slice(&bytes?)
                .map_err(|error| io::Error::other(format!("{path:?} is invalid: {error}"))),
        }
    }

    pub fn get_content(&self, path: &Path) -> Option<&EntryContent> {
        self.entries.get(&*path.to_string_lossy())
    }

    /// Whether the server created or changed `entry`, whose path is relative to the cache
    /// directory.
    pub fn is_server_data(&self, entry: &TreeEntry) -> io::Result<bool> {
        if entry.is_special() || is_runner_cache(&entry.path) {
            return Ok(false);
        }
        match self.get_content(&entry.path) {
            None => Ok(true),
            Some(EntryContent::File { size, .. }) if *size != entry.metadata.len() => Ok(true),
            Some(original) => Ok(*original != EntryContent::read(entry)?),
        }
    }
}

impl EntryContent {
    pub fn read(entry: &TreeEntry) -> io::Result<Self> {
        if entry.metadata.is_dir() {
            return Ok(Self::Directory);
        }
        if entry.metadata.is_symlink() {
            return Ok(Self::Symlink { target: entry.parent.read_link_contents(&entry.name)? });
        }
        let mut file = open_file(entry.parent, entry.name.as_ref())?;
        let mut hasher = Sha256::new();
        let mut buffer = [0; 16 << 10];
        loop {
            match file.read(&mut buffer)? {
                0 => break,
                length => hasher.update(&buffer[..length]),
            }
        }
        Ok(Self::File { size: entry.metadata.len(), sha256: hex::encode(hasher.finalize()) })
    }
}
