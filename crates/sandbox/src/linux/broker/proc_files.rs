//! Opens files in `/proc`, except those of other processes.
//!
//! Landlock cannot allow the directory of a process that starts later, so it denies reading any
//! file in `/proc`. The kernel continues every open that is not served here.

use std::{
    ffi::c_long,
    fs, io,
    os::fd::{AsFd, OwnedFd},
    path::{Component, Path, PathBuf},
};

use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};

use super::caller::is_descendant;
use crate::platform::seccomp::{OPEN_SYSCALLS, Response, Syscall};

/// The symlinks that lead into `/proc/self`.
const ALIASES: [(&str, &str); 3] = [
    ("/etc/mtab", "/proc/self/mounts"),
    ("/proc/mounts", "/proc/self/mounts"),
    ("/proc/net", "/proc/self/net"),
];

pub fn is_open_syscall(number: c_long) -> bool {
    OPEN_SYSCALLS.iter().any(|(open_number, _)| *open_number == number)
}

pub fn open_file(syscall: &Syscall) -> Response {
    match open_proc_file(syscall) {
        Ok(Some(response)) => response,
        Ok(None) | Err(_) => Response::Continue,
    }
}

fn open_proc_file(syscall: &Syscall) -> io::Result<Option<Response>> {
    let has_directory = syscall.number == libc::SYS_openat;
    let path_index = usize::from(has_directory);
    let mut path = syscall.read_path(syscall.args[path_index])?;
    if path.is_relative() {
        let directory = if has_directory { syscall.get_int_argument(0) } else { libc::AT_FDCWD };
        path = fs::read_link(syscall.get_descriptor_link(directory))?.join(path);
    }
    let Some((directory, relative_path)) = split_proc_path(syscall, &resolve_alias(path))? else {
        return Ok(None);
    };

    let flags = OFlags::from_bits_retain(syscall.get_int_argument(path_index + 1) as u32);
    let file = openat2(
        directory,
        relative_path,
        OFlags::RDONLY | OFlags::CLOEXEC | (flags & OFlags::NONBLOCK),
        Mode::empty(),
        ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
    )?;
    syscall.return_file(file.as_fd(), None, flags.contains(OFlags::CLOEXEC))?;
    Ok(Some(Response::Completed))
}

fn resolve_alias(path: PathBuf) -> PathBuf {
    let resolve = |(alias, target): &(&str, &str)| {
        Some(Path::new(target).join(path.strip_prefix(alias).ok()?).components().collect())
    };
    ALIASES.iter().find_map(resolve).unwrap_or(path)
}

/// Returns a directory that the caller may read, and the rest of `path`.
fn split_proc_path(syscall: &Syscall, path: &Path) -> io::Result<Option<(OwnedFd, PathBuf)>> {
    let Ok(suffix) = path.strip_prefix("/proc") else { return Ok(None) };
    if suffix.components().any(|component| component == Component::ParentDir) {
        return Ok(None);
    }
    let mut components = suffix.components();
    let name = components.next().and_then(|name| name.as_os_str().to_str()).unwrap_or_default();
    let (pid, relative_path) = match (name, name.parse()) {
        ("self", _) => (syscall.read_process_id()?, components.collect()),
        ("thread-self", _) => {
            let task_directory = PathBuf::from(format!("task/{}", syscall.thread_id));
            (syscall.read_process_id()?, task_directory.join(components))
        }
        (_, Ok(pid)) => (pid, components.collect()),
        (_, Err(_)) => return Ok(Some((open_directory("/proc")?, suffix.into()))),
    };
    // The handle refers to this process, even if the id is reused after the check.
    let directory = open_directory(&format!("/proc/{pid}"))?;
    Ok(is_descendant(pid).then_some((directory, relative_path)))
}

fn open_directory(path: &str) -> io::Result<OwnedFd> {
    Ok(open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}
