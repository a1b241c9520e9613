//! Archives the instance directories and the private package copies.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    io::{self, Write},
    path::{Path, PathBuf},
};

use cap_std::fs::Dir;
use gateway_base::time::get_unix_time_ms;
use gateway_sandbox::{
    directory_lock::LOCKS_DIRECTORY,
    packages::{BackupSource, PRIVATE_COPIES_DIRECTORY, PrivateCopy},
    tree::{TreeEntry, list_names, open_directory, open_file},
};
use tar::{Builder, EntryType, Header};

use super::{
    BackupSummary, INSTANCES_DIRECTORY,
    live_file::{FileVersion, ReadConsistency, append_file},
};

/// A longer path could not be restored under the data directory.
const MAX_PATH_BYTES: usize = 3000;
const MAX_DEPTH: usize = 256;

pub fn add_instances(
    archive: &mut Builder<impl Write>,
    instances_directory: &Path,
    summary: &mut BackupSummary,
) -> io::Result<()> {
    let archive_root = Path::new(INSTANCES_DIRECTORY);
    let is_excluded = |entry: &TreeEntry| {
        [LOCKS_DIRECTORY, PRIVATE_COPIES_DIRECTORY].iter().any(|name| entry.path == Path::new(name))
    };
    add_tree(archive, instances_directory, archive_root, &is_excluded, summary)?;
    for path in list_private_copies(instances_directory)? {
        let copy = PrivateCopy::from_path(instances_directory.join(&path));
        add_private_copy(archive, &copy, &archive_root.join(&path), summary)
            .map_err(|error| add_path_context(&path, &error))?;
    }
    Ok(())
}

fn add_path_context(path: &Path, error: &io::Error) -> io::Error {
    io::Error::other(format!("{path:?}: {error}"))
}

pub fn build_tar_header(kind: EntryType, size: u64, mode: u32) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(get_unix_time_ms() as u64 / 1000);
    header
}

/// The paths are relative to `instances`.
fn list_private_copies(instances: &Path) -> io::Result<Vec<PathBuf>> {
    let list_children = |path: &Path| {
        let names =
            open_directory(&instances.join(path)).and_then(|directory| list_names(&directory));
        match names {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            names => io::Result::Ok(names?.iter().map(|name| path.join(name)).collect()),
        }
    };
    let mut copies = Vec::new();
    for server in list_children(Path::new(PRIVATE_COPIES_DIRECTORY))? {
        copies.extend(list_children(&server)?);
    }
    Ok(copies)
}

fn add_private_copy(
    archive: &mut Builder<impl Write>,
    copy: &PrivateCopy,
    path: &Path,
    summary: &mut BackupSummary,
) -> io::Result<()> {
    let source = match copy.open_for_backup() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        source => source?,
    };
    let Some(source) = source else { return Ok(()) };
    archive.append_data(
        &mut build_tar_header(EntryType::Directory, 0, 0o700),
        path,
        io::empty(),
    )?;
    let manifest = source.serialize_manifest()?;
    archive.append_data(
        &mut build_tar_header(EntryType::Regular, manifest.len() as u64, 0o600),
        path.join(BackupSource::MANIFEST_PATH),
        &*manifest,
    )?;
    let cache_path = path.join(BackupSource::CACHE_PATH);
    let is_excluded = |entry: &TreeEntry| source.is_reproducible(entry);
    add_tree(archive, &source.cache_directory, &cache_path, &is_excluded, summary)?;
    let conflicts_path = path.join(BackupSource::CONFLICTS_PATH);
    add_tree(archive, &source.conflicts_directory, &conflicts_path, &|_| false, summary)
}

/// Adds `directory`, if it exists, as `archive_root`.
fn add_tree(
    archive: &mut Builder<impl Write>,
    directory: &Path,
    archive_root: &Path,
    is_excluded: &dyn Fn(&TreeEntry) -> bool,
    summary: &mut BackupSummary,
) -> io::Result<()> {
    let tree = ArchiveTreeOptions { archive_root, is_excluded };
    match open_directory(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        directory => add_directory(archive, &tree, &directory?, Path::new(""), summary),
    }
}

struct ArchiveTreeOptions<'a> {
    archive_root: &'a Path,
    is_excluded: &'a dyn Fn(&TreeEntry) -> bool,
}

/// Running servers write to these directories. So each step uses a directory handle, which a
/// swapped symlink cannot escape, and an entry that is deleted meanwhile is omitted.
fn add_directory(
    archive: &mut Builder<impl Write>,
    tree: &ArchiveTreeOptions,
    directory: &Dir,
    relative_path: &Path,
    summary: &mut BackupSummary,
) -> io::Result<()> {
    let directory_path = tree.archive_root.join(relative_path);
    archive.append_data(
        &mut build_tar_header(EntryType::Directory, 0, 0o700),
        &directory_path,
        io::empty(),
    )?;
    let mut versions = BTreeMap::new();
    for name in list_names(directory)? {
        let path = directory_path.join(&name);
        versions.insert(name.clone(), None);
        if path.as_os_str().len() > MAX_PATH_BYTES || path.components().count() > MAX_DEPTH {
            summary
                .omitted_paths
                .push(format!("{:.200}…, which is nested too deeply", format!("{path:?}")));
            continue;
        }
        let result = directory.symlink_metadata(&name).and_then(|metadata| {
            let path = relative_path.join(&name);
            let entry = TreeEntry { parent: directory, name: name.clone(), path, metadata };
            let version = add_entry(archive, tree, &entry, summary)?;
            versions.insert(name.clone(), version);
            Ok(())
        });
        if let Err(error) = result {
            match error.kind() {
                io::ErrorKind::NotFound => {}
                io::ErrorKind::PermissionDenied => {
                    summary.omitted_paths.push(format!("{path:?}, which may not be read"))
                }
                _ => return Err(add_path_context(name.as_ref(), &error)),
            }
        }
    }
    let changed_names = list_changed_files(directory, &versions)?;
    summary.modified_paths.extend(changed_names.iter().map(|name| directory_path.join(name)));
    Ok(())
}

/// Finds the files that were created, or changed or deleted after they were archived. Files that
/// belong together, such as a database and its `-wal` file, are then from different moments.
fn list_changed_files(
    directory: &Dir,
    archived_versions: &BTreeMap<OsString, Option<FileVersion>>,
) -> io::Result<Vec<OsString>> {
    let read_version = |name: &OsString| {
        let metadata = directory.symlink_metadata(name).ok().filter(|entry| entry.is_file())?;
        Some((metadata.len(), metadata.modified().ok()?.into_std()))
    };
    let mut names = list_names(directory)?;
    names.retain(|name| !archived_versions.contains_key(name) && read_version(name).is_some());
    for (name, version) in archived_versions {
        if version.is_some() && read_version(name) != *version {
            names.push(name.clone());
        }
    }
    Ok(names)
}

/// Returns the version of a regular file that was read consistently.
fn add_entry(
    archive: &mut Builder<impl Write>,
    tree: &ArchiveTreeOptions,
    entry: &TreeEntry,
    summary: &mut BackupSummary,
) -> io::Result<Option<FileVersion>> {
    if entry.is_special() || (tree.is_excluded)(entry) {
        return Ok(None);
    }
    let path = tree.archive_root.join(&entry.path);
    if entry.metadata.is_dir() {
        add_directory(archive, tree, &entry.parent.open_dir(&entry.name)?, &entry.path, summary)?;
    } else if entry.metadata.is_symlink() {
        let target = entry.parent.read_link_contents(&entry.name)?;
        archive.append_link(&mut build_tar_header(EntryType::Symlink, 0, 0o777), &path, target)?;
    } else {
        let file = open_file(entry.parent, entry.name.as_ref())?;
        let consistency = append_file(archive, &path, &file)?;
        summary.file_count += 1;
        match consistency {
            ReadConsistency::Consistent(version) => return Ok(Some(version)),
            ReadConsistency::ModifiedDuringRead => summary.modified_paths.push(path),
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_changed_after_archiving_are_reported() {
        let directory = tempfile::tempdir().unwrap();
        let write_file =
            |name: &str, text: &str| std::fs::write(directory.path().join(name), text).unwrap();
        for name in ["a.db", "a.db-wal", "b.txt"] {
            write_file(name, "old");
        }
        // The filter runs before each file is read, so this is a checkpoint between two reads.
        let is_excluded = |entry: &TreeEntry| {
            if entry.name == "a.db-wal" {
                write_file("a.db", "checkpointed");
                write_file("a.db-shm", "new");
            }
            false
        };
        let mut archive = Builder::new(io::sink());
        let mut summary = BackupSummary::default();
        add_tree(&mut archive, directory.path(), Path::new("root"), &is_excluded, &mut summary)
            .unwrap();
        assert_eq!(summary.modified_paths, ["root/a.db-shm", "root/a.db"].map(PathBuf::from));
    }
}
