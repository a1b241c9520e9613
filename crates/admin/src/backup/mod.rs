//! Backups: the store and the instance directories as one gzipped tar archive.
//!
//! An archive holds `format`, then `store/<table>/<n>.jsonl`, then `instances/…`. Of the private
//! package copies, it holds only what the servers created or changed. The gzip checksum detects
//! truncation.

mod create;
mod live_file;
mod restore;
mod tree;

use std::{io, path::PathBuf};

use gateway_store::StoreError;

pub use self::{
    create::write_archive,
    restore::{RestoreScope, restore_archive},
};

const FORMAT_ENTRY: &str = "format";
const STORE_DIRECTORY: &str = "store";
const INSTANCES_DIRECTORY: &str = "instances";

#[derive(Default)]
pub struct BackupSummary {
    pub row_count: usize,
    pub file_count: usize,
    /// Each path, with the reason.
    pub omitted_paths: Vec<String>,
    /// Files that changed while their directory was read, so their copies may be inconsistent.
    pub modified_paths: Vec<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("it is not a backup of a gateway")]
    NotABackup,
    #[error("it is damaged, or cut short")]
    Corrupt(#[source] io::Error),
    #[error("it holds {0:?}, which is no part of a backup")]
    UnexpectedEntry(String),
    #[error("{0} is not empty; restore into an empty data directory, or give --store-only")]
    DirectoryNotEmpty(PathBuf),
    #[error("the store at {0} is not empty")]
    StoreNotEmpty(String),
    #[error("could not open the store at {location}")]
    OpenStore { location: String, source: StoreError },
    #[error("could not create {path:?}")]
    CreatePath { path: PathBuf, source: io::Error },
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Io(#[from] io::Error),
}
