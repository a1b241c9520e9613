//! An instance's persistent copy of its server's package.
//!
//! It is `instances/.packages/<server>/<instance>`, outside the instance directory, because users
//! who can save files there must not be able to change the code that runs. It contains:
//!
//! - `current/cache`, the only part that the server may write, and `current/manifest.json`
//! - `next` and `previous`, while `current` is being replaced
//! - `conflicts/<id>`, with data that conflicts with a later version of the package

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use cap_std::fs::Dir;
use gateway_base::{create_private_dir, generate_random_hex};

use super::{
    installation::Installation,
    layout::{PackageEnvironment, is_immutable_directory, is_runner_cache, is_uv_file_store},
    manifest::{CopySource, EntryContent, MANIFEST_FILE, Manifest},
    migration::{CopyContents, MigrationReport, find_successor, migrate_data},
    open_lock_file,
};
use crate::{
    ProcessSettings,
    platform::sync_file_system,
    tree::{
        TreeEntry, WalkAction, copy_entry, create_symlink, open_directory, remove_tree, walk_tree,
    },
};

/// In `instances`, which replicas share and backups include.
pub const PRIVATE_COPIES_DIRECTORY: &str = ".packages";
const CURRENT_DIRECTORY: &str = "current";
const NEXT_DIRECTORY: &str = "next";
const PREVIOUS_DIRECTORY: &str = "previous";
const CONFLICTS_DIRECTORY: &str = "conflicts";
const CACHE_DIRECTORY: &str = "cache";
/// Keeps a backup from reading a copy while it is replaced.
const LOCK_FILE: &str = "migration.lock";
/// Larger files of a runner's download cache are shared. Runners replace them, and never edit them.
const MAX_COPIED_CACHE_FILE_BYTES: u64 = 16 << 10;

pub struct PrivateCopy {
    root: PathBuf,
}

/// What a backup needs of a private copy. The copy is not replaced while this exists.
pub struct BackupSource {
    manifest: Manifest,
    pub cache_directory: PathBuf,
    pub conflicts_directory: PathBuf,
    _lock: File,
}

impl PrivateCopy {
    pub fn new(settings: &ProcessSettings, server_name: &str, directory_name: &str) -> Self {
        let copies = settings.get_instances_directory().join(PRIVATE_COPIES_DIRECTORY);
        Self { root: copies.join(server_name).join(directory_name) }
    }

    pub fn from_path(root: PathBuf) -> Self {
        Self { root }
    }

    /// Deletes the server's data too.
    pub fn remove(&self) -> io::Result<()> {
        // A copy that is deleted in place could be left with a manifest and only some of its files.
        let previous = self.root.join(PREVIOUS_DIRECTORY);
        let next = self.root.join(NEXT_DIRECTORY);
        for directory in
            [previous, self.root.join(CURRENT_DIRECTORY)].iter().filter(|path| path.exists())
        {
            remove_tree(&next)?;
            fs::rename(directory, &next)?;
        }
        remove_tree(&self.root)
    }

    /// Returns the cache directory of a copy of `installation` that holds the server's data.
    pub(super) fn prepare(
        &self,
        installation: &Installation,
        is_sandboxed: bool,
    ) -> io::Result<PathBuf> {
        let source =
            CopySource { installation_directory: installation.directory.clone(), is_sandboxed };
        let current = self.root.join(CURRENT_DIRECTORY);
        let is_up_to_date = Manifest::read(&current)?
            .is_some_and(|manifest| manifest.source.as_ref() == Some(&source));
        if !is_up_to_date {
            self.rebuild(installation, source)?;
        }
        remove_tree(&self.root.join(PREVIOUS_DIRECTORY))?;
        Ok(current.join(CACHE_DIRECTORY))
    }

    /// After a crash at any step, `current` or else `previous` is complete.
    fn rebuild(&self, installation: &Installation, source: CopySource) -> io::Result<()> {
        create_private_dir(&self.root)?;
        let lock = open_lock_file(&self.root.join(LOCK_FILE))?;
        lock.lock()?;
        let [current, next, previous] = [CURRENT_DIRECTORY, NEXT_DIRECTORY, PREVIOUS_DIRECTORY]
            .map(|name| self.root.join(name));
        if !current.try_exists()? && previous.try_exists()? {
            fs::rename(&previous, &current)?;
        }
        remove_tree(&previous)?;
        remove_tree(&next)?;

        let mut new = create_copy(installation, source, &next)?;
        if current.try_exists()? {
            let old = open_copy(&current)?;
            let conflict_directory = self.root.join(CONFLICTS_DIRECTORY).join(&old.manifest.id);
            let report = migrate_data(&old, &new, &conflict_directory)?;
            log_migration(&report, &current.join(CACHE_DIRECTORY), &conflict_directory);
            // The data of a package that is not installed now can follow it when it returns.
            let mut uninstalled = old.manifest.environments;
            uninstalled.retain(|environment| find_successor(environment, &new.manifest).is_none());
            new.manifest.environments.extend(uninstalled);
            fs::rename(&current, &previous)?;
        }
        fs::write(next.join(MANIFEST_FILE), serde_json::to_vec(&new.manifest)?)?;
        sync_file_system(&self.root)?;
        fs::rename(&next, &current)?;
        File::open(&self.root)?.sync_all()
    }

    fn find_complete_copy(&self) -> Option<PathBuf> {
        [CURRENT_DIRECTORY, PREVIOUS_DIRECTORY]
            .iter()
            .map(|name| self.root.join(name))
            .find(|path| path.exists())
    }

    /// Whether the server created or changed any file.
    pub fn contains_data(&self) -> io::Result<bool> {
        let Some(directory) = self.find_complete_copy() else { return Ok(false) };
        let copy = open_copy(&directory)?;
        let mut has_data = self.root.join(CONFLICTS_DIRECTORY).try_exists()?;
        walk_tree(&copy.cache, &mut |entry| {
            has_data =
                has_data || !entry.metadata.is_dir() && copy.manifest.is_server_data(entry)?;
            Ok(if has_data { WalkAction::Skip } else { WalkAction::Visit })
        })?;
        Ok(has_data)
    }

    /// `None` if no copy was ever completed.
    pub fn open_for_backup(&self) -> io::Result<Option<BackupSource>> {
        // An existing file is opened read-only, so that a read-only volume can be backed up.
        let lock_path = self.root.join(LOCK_FILE);
        let lock = File::open(&lock_path).or_else(|_| open_lock_file(&lock_path))?;
        lock.lock_shared()?;
        let Some(directory) = self.find_complete_copy() else { return Ok(None) };
        Ok(Some(BackupSource {
            manifest: Manifest { source: None, ..open_copy(&directory)?.manifest },
            cache_directory: directory.join(CACHE_DIRECTORY),
            conflicts_directory: self.root.join(CONFLICTS_DIRECTORY),
            _lock: lock,
        }))
    }
}

impl BackupSource {
    /// Where the parts are restored, relative to the private copy.
    pub const CACHE_PATH: &str = "current/cache";
    pub const MANIFEST_PATH: &str = "current/manifest.json";
    pub const CONFLICTS_PATH: &str = CONFLICTS_DIRECTORY;

    pub fn serialize_manifest(&self) -> io::Result<Vec<u8>> {
        Ok(serde_json::to_vec(&self.manifest)?)
    }

    /// Whether a download recreates `entry`, whose path is relative to `cache_directory`.
    pub fn is_reproducible(&self, entry: &TreeEntry) -> bool {
        if entry.metadata.is_dir() {
            return is_runner_cache(&entry.path);
        }
        matches!(self.manifest.is_server_data(entry), Ok(false))
    }
}

fn open_copy(directory: &Path) -> io::Result<CopyContents> {
    let manifest = Manifest::read(directory)?
        .ok_or_else(|| io::Error::other(format!("{directory:?} has no {MANIFEST_FILE}")))?;
    Ok(CopyContents { cache: open_directory(&directory.join(CACHE_DIRECTORY))?, manifest })
}

fn create_copy(
    installation: &Installation,
    source: CopySource,
    directory: &Path,
) -> io::Result<CopyContents> {
    create_private_dir(&directory.join(CACHE_DIRECTORY))?;
    let cache = open_directory(&directory.join(CACHE_DIRECTORY))?;
    let mut entries = BTreeMap::new();
    walk_tree(&open_directory(&installation.directory)?, &mut |entry| {
        let is_runner_cache = is_runner_cache(&entry.path);
        // Without `npx`, nothing reads npm's download cache or logs.
        let is_unused =
            installation.direct_command.is_some() && is_runner_cache && entry.metadata.is_dir();
        if is_unused || is_uv_file_store(&entry.path) || entry.is_special() {
            return Ok(WalkAction::Skip);
        }
        let content = add_entry(entry, installation, source.is_sandboxed, &cache)?;
        let action =
            if content == EntryContent::Directory { WalkAction::Visit } else { WalkAction::Skip };
        // What the server modified in the download run is data from the start.
        if !is_runner_cache && !installation.modified_files.contains(&entry.path) {
            entries.insert(entry.path.to_string_lossy().into_owned(), content);
        }
        Ok(action)
    })?;
    let manifest = Manifest {
        id: generate_random_hex::<6>(),
        source: Some(source),
        environments: installation.environments.clone(),
        entries,
    };
    Ok(CopyContents { cache, manifest })
}

/// Adds an entry of the installation to `cache`, as a copy or as a symlink.
fn add_entry(
    entry: &TreeEntry,
    installation: &Installation,
    is_sandboxed: bool,
    cache: &Dir,
) -> io::Result<EntryContent> {
    let content = if is_shared(entry, installation, is_sandboxed) {
        EntryContent::Symlink { target: installation.directory.join(&entry.path) }
    } else {
        match EntryContent::read(entry)? {
            EntryContent::Symlink { target } => EntryContent::Symlink {
                target: make_relative(target, &entry.path, &installation.directory),
            },
            content => content,
        }
    };
    match &content {
        EntryContent::Symlink { target } => create_symlink(cache, &entry.path, target)?,
        _ => copy_entry(entry, cache, &entry.path)?,
    }
    Ok(content)
}

/// Whether the copy gets a symlink to `entry`, through which a sandboxed server cannot write.
fn is_shared(entry: &TreeEntry, installation: &Installation, is_sandboxed: bool) -> bool {
    let contains_entry =
        |environment: &&PackageEnvironment| entry.path.starts_with(&environment.root);
    match installation.environments.iter().find(contains_entry) {
        Some(environment) => {
            // A runner cannot update an environment whose dependencies are read-only.
            let is_frozen =
                installation.direct_command.is_some() || is_immutable_directory(&environment.root);
            is_sandboxed
                && is_frozen
                && !environment.writes_dependencies
                && environment.is_dependency(&entry.path)
        }
        // An environment that was not recognized holds the server, so it is copied.
        None if entry.metadata.is_dir() => {
            is_immutable_directory(&entry.path)
                && !entry.parent.exists(Path::new(&entry.name).join("pyvenv.cfg"))
        }
        None => is_runner_cache(&entry.path) && entry.metadata.len() > MAX_COPIED_CACHE_FILE_BYTES,
    }
}

/// Makes the symlink at `path` point into the copy, if its `target` is in the installation.
fn make_relative(target: PathBuf, path: &Path, installation_directory: &Path) -> PathBuf {
    match target.strip_prefix(installation_directory) {
        Ok(relative) => path.iter().skip(1).map(|_| Path::new("..")).chain([relative]).collect(),
        Err(_) => target,
    }
}

fn log_migration(report: &MigrationReport, cache_directory: &Path, conflict_directory: &Path) {
    if report.conflict_count > 0 {
        tracing::warn!(
            file_count = report.conflict_count,
            directory = ?conflict_directory,
            "files that a server wrote conflict with its new package, and were saved separately"
        );
    }
    if let Some(first) = report.orphans.first() {
        tracing::warn!(
            file_count = report.orphans.len(),
            first_file = ?cache_directory.join(first),
            "files that a server wrote were kept, but its new package lacks their directory"
        );
    }
}
