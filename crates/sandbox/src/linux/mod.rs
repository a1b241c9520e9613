//! The Linux-specific functions. `unsupported.rs` has the same functions for other systems.

mod broker;
mod denials;
mod destination_checker;
mod host_names;
mod landlock_rules;
mod memory;
mod proxy;
mod seccomp;

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

pub(super) use denials::DenialAddress;
pub use denials::DenialReceiver;
pub(super) use memory::get_available_memory;
use rustix::process::{DumpableBehavior, Pid, Signal, getpid, kill_process};

use crate::{FilesystemRules, shim::NetworkConfig};

pub(super) fn is_sandbox_supported() -> bool {
    static IS_SUPPORTED: LazyLock<bool> =
        LazyLock::new(|| landlock_rules::is_landlock_supported() && broker::is_broker_supported());
    *IS_SUPPORTED
}

/// Restricts the calling thread and its future children, and adjusts the environment of `command`.
pub(super) fn sandbox_current_thread(
    rules: &FilesystemRules,
    network: Option<NetworkConfig>,
    command: &mut Command,
) -> io::Result<()> {
    // This thread shares its memory with the broker, and its Landlock domain with the server.
    disable_process_dumps()?;
    // The broker's threads inherit this, so they cannot use a capability for the server.
    landlock_rules::drop_capabilities()?;
    let broker = broker::BrokerHandle::start_broker(rules, network)?;
    command.envs(broker.variables.iter().cloned());
    landlock_rules::restrict_current_thread(rules)?;
    broker.attach_current_thread()
}

/// Prevents other processes of the same user from reading this process's memory and environment.
pub fn disable_process_dumps() -> io::Result<()> {
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// This path still works after an upgrade has replaced the file.
pub(super) fn get_executable_path() -> io::Result<PathBuf> {
    Ok("/proc/self/exe".into())
}

/// Flushes the file system that holds `path`, which is faster than flushing thousands of files.
pub(super) fn sync_file_system(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::syncfs(fs::File::open(path)?)?)
}

pub(super) fn is_single_threaded() -> bool {
    fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1)
}

pub(super) fn become_subreaper() -> io::Result<()> {
    // Otherwise `ps` would show the shim as "exe".
    rustix::thread::set_name(c"mcp-shim")?;
    Ok(rustix::process::set_child_subreaper(Some(getpid()))?)
}

/// Kills the direct children. Their children are reparented, and the next call kills those.
pub(super) fn kill_children() {
    for process in list_processes() {
        if process.parent_pid == std::process::id()
            && let Some(pid) = Pid::from_raw(process.pid as i32)
        {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}

/// Returns, by PID, the resident bytes of each process and its descendants. A shared page counts
/// once for each process.
pub fn measure_process_tree_memory() -> HashMap<u32, u64> {
    let processes: HashMap<_, _> = list_processes().map(|process| (process.pid, process)).collect();
    let mut bytes_by_pid = HashMap::new();
    for process in processes.values() {
        for ancestor in
            std::iter::successors(Some(process), |descendant| processes.get(&descendant.parent_pid))
                .take(processes.len())
        {
            *bytes_by_pid.entry(ancestor.pid).or_default() +=
                process.resident_page_count * rustix::param::page_size() as u64;
        }
    }
    bytes_by_pid
}

struct ProcessStat {
    pid: u32,
    parent_pid: u32,
    resident_page_count: u64,
}

fn list_processes() -> impl Iterator<Item = ProcessStat> {
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .filter_map(|entry| read_process_stat(entry.ok()?.file_name().to_str()?.parse().ok()?))
}

fn read_process_stat(pid: u32) -> Option<ProcessStat> {
    let stat = String::from_utf8_lossy_owned(fs::read(format!("/proc/{pid}/stat")).ok()?);
    // The name before these fields can contain spaces and parentheses.
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some(ProcessStat {
        pid,
        parent_pid: fields.nth(1)?.parse().ok()?,
        resident_page_count: fields.nth(19)?.parse().ok()?,
    })
}
