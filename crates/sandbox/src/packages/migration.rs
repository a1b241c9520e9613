//! Copying a server's data from its private copy into the one that replaces it.

use std::{
    collections::HashSet,
    io,
    path::{Path, PathBuf},
};

use cap_std::fs::Dir;
use gateway_base::create_private_dir;

use super::{
    layout::{BYTECODE_DIRECTORY, PackageEnvironment},
    manifest::{EntryContent, Manifest},
};
use crate::tree::{TreeEntry, WalkAction, copy_entry, open_directory, walk_tree};

const CODE_EXTENSIONS: [&str; 7] = ["js", "mjs", "cjs", "ts", "py", "node", "so"];

/// A private copy's cache directory, and its manifest.
pub struct CopyContents {
    pub cache: Dir,
    pub manifest: Manifest,
}

/// The data that the new version of a package may not find.
#[derive(Default)]
pub struct MigrationReport {
    /// The number of files that conflict with the new copy.
    pub conflict_count: usize,
    /// Files that are in the new copy, but in a directory that the new version does not have.
    pub orphans: Vec<PathBuf>,
}

/// Does not modify `old`. Files that conflict with `new` are copied into `conflict_directory`.
pub fn migrate_data(
    old: &CopyContents,
    new: &CopyContents,
    conflict_directory: &Path,
) -> io::Result<MigrationReport> {
    let mut report = MigrationReport::default();
    let mut migrated_paths = HashSet::new();
    walk_tree(&old.cache, &mut |entry| {
        if !old.manifest.is_server_data(entry)? {
            return Ok(WalkAction::Visit);
        }
        let path = map_path(&entry.path, &old.manifest, &new.manifest);
        let has_conflict = migrated_paths.contains(&path) || has_conflict(entry, &path, old, new);
        if entry.metadata.is_dir() {
            // Bytecode is not migrated, so its directory would be empty.
            if !has_conflict && entry.name != BYTECODE_DIRECTORY {
                new.cache.create_dir_all(&path)?;
            }
        } else if has_conflict {
            create_private_dir(conflict_directory)?;
            replace_file(entry, &open_directory(conflict_directory)?, &entry.path)?;
            report.conflict_count += 1;
        } else {
            replace_file(entry, &new.cache, &path)?;
            if is_orphan(&entry.path, &old.manifest, &new.manifest) {
                report.orphans.push(path.clone());
            }
            migrated_paths.insert(path);
        }
        Ok(WalkAction::Visit)
    })?;
    Ok(report)
}

/// The environment of `new` that has the same server package as `environment`.
pub fn find_successor<'a>(
    environment: &PackageEnvironment,
    new: &'a Manifest,
) -> Option<&'a PackageEnvironment> {
    let packages = &environment.server_packages;
    new.environments.iter().find(|candidate| !candidate.server_packages.is_disjoint(packages))
}

/// The path in the new copy. An environment's path depends on the version of its package.
fn map_path(path: &Path, old: &Manifest, new: &Manifest) -> PathBuf {
    let map_into_successor = |from: &PackageEnvironment| {
        let in_root = path.strip_prefix(&from.root).ok()?;
        let to = find_successor(from, new)?;
        Some(match path.strip_prefix(&from.modules_directory) {
            Ok(in_modules) => to.modules_directory.join(in_modules),
            Err(_) => to.root.join(in_root),
        })
    };
    old.environments.iter().find_map(map_into_successor).unwrap_or_else(|| path.to_owned())
}

/// Whether `entry` cannot be stored at `path` in the new copy.
fn has_conflict(entry: &TreeEntry, path: &Path, old: &CopyContents, new: &CopyContents) -> bool {
    let get_metadata = |path: &Path| new.cache.symlink_metadata(path).ok();
    // For example the symlink to a shared dependency.
    if path.ancestors().skip(1).filter_map(get_metadata).any(|parent| !parent.is_dir()) {
        return true;
    }
    let Some(existing) = get_metadata(path) else { return false };
    if existing.file_type() != entry.metadata.file_type() {
        return true;
    }
    // The server's data replaces a package's initial data, but its old code must not replace new
    // code.
    let is_code = entry.metadata.is_symlink()
        || entry.name == "package.json"
        || path
            .extension()
            .is_some_and(|extension| CODE_EXTENSIONS.iter().any(|code| extension == *code));
    let shipped = new.manifest.get_content(path);
    is_code && shipped.is_some() && shipped != old.manifest.get_content(&entry.path)
}

/// Whether the new version lacks the package directory in which the server created `path`.
fn is_orphan(path: &Path, old: &Manifest, new: &Manifest) -> bool {
    let mut parents = path.ancestors().skip(1);
    parents.find(|parent| old.get_content(parent) == Some(&EntryContent::Directory)).is_some_and(
        |parent| {
            // Joining an empty path leaves a trailing slash, which a manifest's keys do not have.
            let parent: PathBuf = map_path(parent, old, new).components().collect();
            new.get_content(&parent).is_none()
        },
    )
}

fn replace_file(entry: &TreeEntry, destination: &Dir, path: &Path) -> io::Result<()> {
    if let Some(parent) = path.parent() {
        destination.create_dir_all(parent)?;
    }
    if destination.symlink_metadata(path).is_ok() {
        destination.remove_file(path)?;
    }
    copy_entry(entry, destination, path)
}
