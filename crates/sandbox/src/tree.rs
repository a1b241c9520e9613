//! Operations on directory trees that a server can write.
//!
//! The gateway is not sandboxed, so each step goes through a directory handle, and a symlink that
//! a server created is never followed.

use std::{
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
};

use cap_std::fs::{Dir, Metadata, OpenOptions};

/// Bounds the recursion, and the handles that it keeps open.
const MAX_DEPTH: usize = 256;

pub struct TreeEntry<'a> {
    pub parent: &'a Dir,
    pub name: OsString,
    /// Relative to the root of the tree.
    pub path: PathBuf,
    /// Of a symlink itself, not of its target.
    pub metadata: Metadata,
}

/// What [`walk_tree`] does with the children of the entry just visited.
#[derive(PartialEq)]
pub enum WalkAction {
    Visit,
    Skip,
}

type TreeVisitor<'a> = dyn FnMut(&TreeEntry) -> io::Result<WalkAction> + 'a;

pub fn open_directory(path: &Path) -> io::Result<Dir> {
    Dir::open_ambient_dir(path, cap_std::ambient_authority())
}

/// Visits each entry before its children.
pub fn walk_tree(root: &Dir, visit: &mut TreeVisitor) -> io::Result<()> {
    walk_directory(root, Path::new(""), visit)
}

fn walk_directory(parent: &Dir, parent_path: &Path, visit: &mut TreeVisitor) -> io::Result<()> {
    if parent_path.components().count() > MAX_DEPTH {
        return Err(io::Error::other(format!("directories are nested over {MAX_DEPTH} deep")));
    }
    for name in list_names(parent)? {
        let metadata = parent.symlink_metadata(&name)?;
        let entry = TreeEntry { parent, path: parent_path.join(&name), name, metadata };
        let action = visit(&entry)
            .map_err(|error| io::Error::new(error.kind(), format!("{:?}: {error}", entry.path)))?;
        if action == WalkAction::Visit && entry.metadata.is_dir() {
            walk_directory(&parent.open_dir(&entry.name)?, &entry.path, visit)?;
        }
    }
    Ok(())
}

/// In sorted order.
pub fn list_names(directory: &Dir) -> io::Result<Vec<OsString>> {
    let names = directory.entries()?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

/// Whether the tree holds anything but directories.
pub fn contains_files(root: &Path) -> io::Result<bool> {
    let mut has_file = false;
    walk_tree(&open_directory(root)?, &mut |entry| {
        has_file |= !entry.metadata.is_dir();
        Ok(if has_file { WalkAction::Skip } else { WalkAction::Visit })
    })?;
    Ok(has_file)
}

/// Also removes read-only directories. A tree that does not exist is not an error.
pub fn remove_tree(root: &Path) -> io::Result<()> {
    match fs::remove_dir_all(root) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        #[cfg(unix)]
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            use cap_std::fs::{Permissions, PermissionsExt};
            walk_tree(&open_directory(root)?, &mut |entry| {
                if entry.metadata.is_dir() {
                    entry.parent.set_permissions(&entry.name, Permissions::from_mode(0o700))?;
                }
                Ok(WalkAction::Visit)
            })?;
            fs::remove_dir_all(root)
        }
        result => result,
    }
}

/// Does not block if a running server has just replaced the file with a FIFO.
pub fn open_file(directory: &Dir, path: &Path) -> io::Result<fs::File> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    cap_std::fs::OpenOptionsExt::custom_flags(
        &mut options,
        rustix::fs::OFlags::NONBLOCK.bits() as i32,
    );
    Ok(directory.open_with(path, options.read(true))?.into_std())
}

/// Creates `path` in `destination` as a copy of `entry`, without the children of a directory.
/// A file keeps its mode and modification time, which Python's bytecode cache depends on.
pub fn copy_entry(entry: &TreeEntry, destination: &Dir, path: &Path) -> io::Result<()> {
    if entry.metadata.is_dir() {
        return destination.create_dir_all(path);
    }
    if entry.metadata.is_symlink() {
        return create_symlink(destination, path, &entry.parent.read_link_contents(&entry.name)?);
    }
    let mut source = open_file(entry.parent, entry.name.as_ref())?;
    let metadata = source.metadata()?;
    let mut copy =
        destination.open_with(path, OpenOptions::new().write(true).create_new(true))?.into_std();
    io::copy(&mut source, &mut copy)?;
    copy.set_permissions(metadata.permissions())?;
    copy.set_modified(metadata.modified()?)
}

pub fn create_symlink(directory: &Dir, path: &Path, target: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return directory.symlink_contents(target, path);
    #[cfg(windows)]
    return directory.symlink_dir(target, path);
}

impl TreeEntry<'_> {
    /// Whether it is a socket, a FIFO or a device, none of which stores data.
    pub fn is_special(&self) -> bool {
        !(self.metadata.is_dir() || self.metadata.is_file() || self.metadata.is_symlink())
    }
}
