//! Writes a backup archive.

use std::{
    io::{self, Write},
    path::Path,
    pin::pin,
};

use flate2::{Compression, write::GzEncoder};
use futures_util::TryStreamExt;
use gateway_store::{BACKUP_TABLES, SCHEMA_VERSION, Store, StoreLocation};
use tar::{Builder, EntryType};

use super::{
    BackupError, BackupSummary, FORMAT_ENTRY, STORE_DIRECTORY,
    tree::{add_instances, build_tar_header},
};

/// A tar entry starts with its size, so rows are buffered in chunks of this size.
const CHUNK_BYTES: usize = 8 << 20;

pub async fn write_archive(
    store: &Store,
    store_location: &StoreLocation,
    instances_directory: &Path,
    output: impl Write,
) -> Result<BackupSummary, BackupError> {
    let mut archive = Builder::new(GzEncoder::new(output, Compression::fast()));
    add_bytes(&mut archive, FORMAT_ENTRY, SCHEMA_VERSION.to_string().as_bytes())?;
    let row_count = add_tables(&mut archive, store, store_location).await?;
    let mut summary = BackupSummary { row_count, ..BackupSummary::default() };
    add_instances(&mut archive, instances_directory, &mut summary)?;
    archive.into_inner()?.finish()?.flush()?;
    Ok(summary)
}

/// Returns the number of rows.
async fn add_tables(
    archive: &mut Builder<impl Write>,
    store: &Store,
    store_location: &StoreLocation,
) -> Result<usize, BackupError> {
    let mut export = store.begin_export(store_location).await?;
    let mut row_count = 0;
    for table in BACKUP_TABLES {
        let format_chunk_path = |row_count| format!("{STORE_DIRECTORY}/{table}/{row_count}.jsonl");
        let mut rows = pin!(export.stream_rows(table));
        let mut chunk = Vec::new();
        while let Some(row) = rows.try_next().await? {
            serde_json::to_writer(&mut chunk, &row).map_err(io::Error::from)?;
            chunk.push(b'\n');
            row_count += 1;
            if chunk.len() >= CHUNK_BYTES {
                add_bytes(archive, &format_chunk_path(row_count), &chunk)?;
                chunk.clear();
            }
        }
        add_bytes(archive, &format_chunk_path(row_count), &chunk)?;
    }
    Ok(row_count)
}

fn add_bytes(archive: &mut Builder<impl Write>, path: &str, bytes: &[u8]) -> io::Result<()> {
    let mut header = build_tar_header(EntryType::Regular, bytes.len() as u64, 0o600);
    archive.append_data(&mut header, path, bytes)
}
