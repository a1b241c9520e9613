//! Looks up the descriptors, paths and process of a system call's caller, through `/proc`.

use std::{
    fs, io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Mode, OFlags, open, openat},
    io::Errno,
};

use crate::platform::{read_process_stat, seccomp::Syscall};

const PATH_FLAGS: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

impl Syscall {
    /// The link in `/proc` for one of the caller's descriptors, or for `AT_FDCWD`.
    pub fn get_descriptor_link(&self, descriptor: RawFd) -> PathBuf {
        match descriptor {
            libc::AT_FDCWD => format!("/proc/{}/cwd", self.thread_id).into(),
            _ => format!("/proc/{}/fd/{descriptor}", self.thread_id).into(),
        }
    }

    pub fn read_process_id(&self) -> io::Result<u32> {
        // The thread's name in this file need not be UTF-8.
        let status = fs::read(format!("/proc/{}/status", self.thread_id))?;
        let status = String::from_utf8_lossy(&status);
        let value = status.lines().find_map(|line| line.strip_prefix("Tgid:"));
        value.and_then(|value| value.trim().parse().ok()).ok_or(Errno::SRCH.into())
    }

    /// Returns an `O_PATH` handle.
    pub fn open_descriptor(&self, descriptor: RawFd) -> io::Result<OwnedFd> {
        match open(self.get_descriptor_link(descriptor), PATH_FLAGS, Mode::empty()) {
            Err(Errno::NOENT) => Err(Errno::BADF.into()),
            result => Ok(result?),
        }
    }

    /// Resolves `path` as the caller would, and returns an `O_PATH` handle. The result can be any
    /// file, so it must be checked.
    pub fn open_path(&self, directory: RawFd, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let flags = flags | PATH_FLAGS;
        let descriptor_directories = ["/proc/self/fd", "/proc/thread-self/fd", "/dev/fd"];
        let suffix = descriptor_directories.iter().find_map(|name| path.strip_prefix(name).ok());
        Ok(match suffix {
            Some(suffix) => {
                let descriptors = PathBuf::from(format!("/proc/{}/fd", self.thread_id));
                open(descriptors.join(suffix), flags, Mode::empty())?
            }
            None if path.is_absolute() => open(path, flags, Mode::empty())?,
            None => openat(self.open_descriptor(directory)?, path, flags, Mode::empty())?,
        })
    }
}

/// A path that leads to exactly the file of an `O_PATH` handle, even if that is a symlink.
pub fn get_handle_path(handle: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_raw_fd()).into()
}

/// Whether the process belongs to this instance. The shim is a subreaper, so orphans do too.
pub fn is_descendant(pid: u32) -> bool {
    let get_parent = |pid: &u32| Some(read_process_stat(*pid)?.parent_pid);
    std::iter::successors(get_parent(&pid), get_parent).any(|pid| pid == std::process::id())
}
