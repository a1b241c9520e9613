//! Restores a backup archive.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use flate2::read::GzDecoder;
use gateway_base::create_private_dir;
use gateway_sandbox::directory_lock::LOCKS_DIRECTORY;
use gateway_store::{SCHEMA_VERSION, Store, StoreError, StoreLocation};
use tar::{Archive, Entries};

use super::{BackupError, BackupSummary, FORMAT_ENTRY, INSTANCES_DIRECTORY, STORE_DIRECTORY};

#[derive(Clone, Copy, PartialEq)]
pub enum RestoreScope {
    StoreAndFiles,
    StoreOnly,
}

/// Changes nothing unless all of `input` can be restored.
pub async fn restore_archive(
    store_location: &StoreLocation,
    instances_directory: &Path,
    input: impl Read,
    scope: RestoreScope,
) -> Result<BackupSummary, BackupError> {
    let mut archive = Archive::new(GzDecoder::new(input));
    let mut entries = archive.entries()?;
    let schema_version = read_schema_version(&mut entries).ok_or(BackupError::NotABackup)?;
    if schema_version > SCHEMA_VERSION {
        let error =
            StoreError::UnsupportedSchemaVersion { found: schema_version, known: SCHEMA_VERSION };
        return Err(error.into());
    }
    if scope == RestoreScope::StoreAndFiles && contains_instances(instances_directory) {
        return Err(BackupError::DirectoryNotEmpty(instances_directory.into()));
    }

    let store = Store::open(store_location).await.map_err(|source| BackupError::OpenStore {
        location: store_location.to_string(),
        source,
    })?;
    let Some(mut import) = store.begin_import(schema_version).await? else {
        return Err(BackupError::StoreNotEmpty(store_location.to_string()));
    };
    create_private_dir(instances_directory)
        .map_err(|source| BackupError::CreatePath { path: instances_directory.into(), source })?;
    let staging_directory = tempfile::tempdir_in(instances_directory)?;
    let mut summary = BackupSummary::default();
    for entry in entries {
        let mut entry = entry.map_err(BackupError::Corrupt)?;
        let path = entry.path()?.to_string_lossy().into_owned();
        match path.split(['/', '\\']).collect::<Vec<_>>()[..] {
            [STORE_DIRECTORY, table, _] => {
                for line in BufReader::new(entry).lines() {
                    let row = line.and_then(|line| Ok(serde_json::from_str(&line)?));
                    import.insert_row(table, row.map_err(BackupError::Corrupt)?).await?;
                    summary.row_count += 1;
                }
            }
            [INSTANCES_DIRECTORY, ..] if scope == RestoreScope::StoreOnly => {}
            [INSTANCES_DIRECTORY, ..] => {
                entry
                    .unpack_in(staging_directory.path())
                    .map_err(|source| BackupError::CreatePath { path: (&path).into(), source })?;
                summary.file_count += usize::from(entry.header().entry_type().is_file());
            }
            _ => return Err(BackupError::UnexpectedEntry(path)),
        }
    }
    // The gzip checksum follows the last entry.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(BackupError::Corrupt)?;

    let mut restored = RemoveOnDrop(Vec::new());
    let staged_instances = staging_directory.path().join(INSTANCES_DIRECTORY);
    for entry in fs::read_dir(staged_instances).into_iter().flatten() {
        let entry = entry?;
        let destination = instances_directory.join(entry.file_name());
        fs::rename(entry.path(), &destination)?;
        restored.0.push(destination);
    }
    import.commit().await?;
    restored.0.clear();
    store.close().await;
    Ok(summary)
}

fn read_schema_version(entries: &mut Entries<impl Read>) -> Option<i64> {
    let entry =
        entries.next()?.ok().filter(|entry| *entry.path_bytes() == *FORMAT_ENTRY.as_bytes())?;
    io::read_to_string(entry.take(16)).ok()?.parse().ok().filter(|version| *version >= 1)
}

/// `directory` may be a mount point, and a new volume has a `lost+found` directory.
fn contains_instances(directory: &Path) -> bool {
    let mut entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.any(|entry| entry.file_name() != "lost+found" && entry.file_name() != LOCKS_DIRECTORY)
}

/// The directories that a failed restore must not leave behind.
struct RemoveOnDrop(Vec<PathBuf>);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        for directory in &self.0 {
            let _ = fs::remove_dir_all(directory);
        }
    }
}
