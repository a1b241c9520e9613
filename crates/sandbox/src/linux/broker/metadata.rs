//! Changes the mode, owner, times, attributes or length of a file that the server may write.
//!
//! Landlock restricts none of these calls, except `truncate` from Linux 6.2.

use std::{
    fs, io,
    os::fd::{OwnedFd, RawFd},
    path::{Path, PathBuf},
};

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW};
use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, XattrFlags},
    io::Errno,
};

use super::{caller::get_handle_path, writable_paths::WritablePaths};
use crate::platform::seccomp::{Response, SYS_FCHMODAT2, Syscall};

const MAX_ATTRIBUTE_BYTES: u64 = 64 << 10;

enum Target {
    Descriptor(RawFd),
    Path { directory: RawFd, path: PathBuf, flags: OFlags },
}

/// The arguments that select the file. Those that describe the change follow them.
#[derive(Clone, Copy)]
enum TargetArguments {
    Descriptor,
    Path,
    SymlinkPath,
    DirectoryAndPath { flags_index: Option<usize> },
}

#[derive(Clone, Copy)]
enum Operation {
    SetMode,
    SetOwner,
    SetTimes(TimeUnit),
    SetAttribute,
    RemoveAttribute,
    Truncate,
}

#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "no legacy calls"))]
enum TimeUnit {
    Seconds,
    Microseconds,
    Nanoseconds,
}

fn get_signature(number: libc::c_long) -> Option<(Operation, TargetArguments)> {
    use Operation::*;
    use TargetArguments::*;
    let with_flags_at = |index| DirectoryAndPath { flags_index: Some(index) };
    Some(match number {
        libc::SYS_fchmod => (SetMode, Descriptor),
        libc::SYS_fchmodat => (SetMode, DirectoryAndPath { flags_index: None }),
        SYS_FCHMODAT2 => (SetMode, with_flags_at(3)),
        libc::SYS_fchown => (SetOwner, Descriptor),
        libc::SYS_fchownat => (SetOwner, with_flags_at(4)),
        libc::SYS_utimensat => (SetTimes(TimeUnit::Nanoseconds), with_flags_at(3)),
        libc::SYS_setxattr => (SetAttribute, Path),
        libc::SYS_lsetxattr => (SetAttribute, SymlinkPath),
        libc::SYS_fsetxattr => (SetAttribute, Descriptor),
        libc::SYS_removexattr => (RemoveAttribute, Path),
        libc::SYS_lremovexattr => (RemoveAttribute, SymlinkPath),
        libc::SYS_fremovexattr => (RemoveAttribute, Descriptor),
        libc::SYS_truncate => (Truncate, Path),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chmod => (SetMode, Path),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chown => (SetOwner, Path),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_lchown => (SetOwner, SymlinkPath),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_utime => (SetTimes(TimeUnit::Seconds), Path),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_utimes => (SetTimes(TimeUnit::Microseconds), Path),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_futimesat => {
            (SetTimes(TimeUnit::Microseconds), DirectoryAndPath { flags_index: None })
        }
        _ => return None,
    })
}

pub fn change_metadata(syscall: &Syscall, writable_paths: &WritablePaths) -> io::Result<Response> {
    let (operation, target_arguments) = get_signature(syscall.number).ok_or(Errno::NOSYS)?;
    let (handle, is_open_file) = match read_target(syscall, operation, target_arguments)? {
        Target::Descriptor(descriptor) => (syscall.open_descriptor(descriptor)?, true),
        Target::Path { directory, path, flags } => {
            (syscall.open_path(directory, &path, flags)?, false)
        }
    };
    if !(writable_paths.contains_file(&handle)? || is_open_file && is_anonymous(&handle)?) {
        return Err(Errno::PERM.into());
    }
    let values = match target_arguments {
        TargetArguments::DirectoryAndPath { .. } => &syscall.args[2..],
        _ => &syscall.args[1..],
    };
    syscall.check_pending()?;
    run_operation(syscall, operation, &get_handle_path(&handle), values)?;
    Ok(Response::Return(0))
}

/// Whether it is a pipe, a socket, or a file without a name.
fn is_anonymous(handle: &OwnedFd) -> io::Result<bool> {
    let has_path = fs::read_link(get_handle_path(handle))?.is_absolute();
    Ok(!has_path || rustix::fs::fstat(handle)?.st_nlink == 0)
}

fn read_target(
    syscall: &Syscall,
    operation: Operation,
    arguments: TargetArguments,
) -> io::Result<Target> {
    let descriptor = syscall.get_int_argument(0);
    let (directory, path_index, at_flags) = match arguments {
        TargetArguments::Descriptor => return Ok(Target::Descriptor(descriptor)),
        TargetArguments::Path => (AT_FDCWD, 0, 0),
        TargetArguments::SymlinkPath => (AT_FDCWD, 0, AT_SYMLINK_NOFOLLOW),
        TargetArguments::DirectoryAndPath { flags_index } => {
            // This is how `futimens` calls `utimensat`.
            if syscall.args[1] == 0 && matches!(operation, Operation::SetTimes(_)) {
                return Ok(Target::Descriptor(descriptor));
            }
            (descriptor, 1, flags_index.map_or(0, |index| syscall.get_int_argument(index)))
        }
    };
    let path = syscall.read_path(syscall.args[path_index])?;
    if path.as_os_str().is_empty() && at_flags & AT_EMPTY_PATH != 0 {
        return Ok(Target::Descriptor(directory));
    }
    let mut flags = OFlags::empty();
    flags.set(OFlags::NOFOLLOW, at_flags & AT_SYMLINK_NOFOLLOW != 0);
    Ok(Target::Path { directory, path, flags })
}

fn run_operation(
    syscall: &Syscall,
    operation: Operation,
    path: &Path,
    values: &[u64],
) -> io::Result<()> {
    match operation {
        Operation::SetMode => rustix::fs::chmod(path, Mode::from_raw_mode(values[0] as u32))?,
        Operation::SetOwner => {
            let parse_id = |value: u64| Some(value as u32).filter(|id| *id != u32::MAX);
            std::os::unix::fs::chown(path, parse_id(values[0]), parse_id(values[1]))?;
        }
        Operation::SetTimes(unit) => {
            let times = read_times(syscall, values[0], unit)?;
            rustix::fs::utimensat(CWD, path, &times, AtFlags::empty())?;
        }
        Operation::SetAttribute if values[2] > MAX_ATTRIBUTE_BYTES => Err(Errno::TOOBIG)?,
        Operation::SetAttribute => {
            let value = syscall.read_bytes(values[1], values[2] as usize)?;
            let flags = XattrFlags::from_bits_retain(values[3] as u32);
            rustix::fs::setxattr(path, syscall.read_path(values[0])?, &value, flags)?;
        }
        Operation::RemoveAttribute => rustix::fs::removexattr(path, syscall.read_path(values[0])?)?,
        Operation::Truncate => {
            // Opening a FIFO would otherwise block the broker.
            let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            rustix::fs::ftruncate(rustix::fs::open(path, flags, Mode::empty())?, values[0])?;
        }
    }
    Ok(())
}

fn read_times(syscall: &Syscall, address: u64, unit: TimeUnit) -> io::Result<Timestamps> {
    let words = match unit {
        _ if address == 0 => vec![0, UTIME_NOW as u64, 0, UTIME_NOW as u64],
        TimeUnit::Seconds => {
            syscall.read_words(address, 2)?.into_iter().flat_map(|seconds| [seconds, 0]).collect()
        }
        TimeUnit::Microseconds => {
            let words = syscall.read_words(address, 4)?;
            vec![words[0], words[1].saturating_mul(1000), words[2], words[3].saturating_mul(1000)]
        }
        TimeUnit::Nanoseconds => syscall.read_words(address, 4)?,
    };
    let get_time =
        |index: usize| Timespec { tv_sec: words[index] as _, tv_nsec: words[index + 1] as _ };
    Ok(Timestamps { last_access: get_time(0), last_modification: get_time(2) })
}
