//! The shim: the parent process of each server, which cleans up after the server and the gateway.
//!
//! A gateway that gets SIGKILL cannot clean up, and a parent-death signal reaches only a direct
//! child, not the server behind `npx` or `sh -c`. So the gateway runs its own binary as a shim,
//! which spawns the server and terminates the whole process tree when the server exits, when the
//! shim gets a signal, or when the gateway exits. On Linux it is a subreaper, so it also finds
//! descendants that left the process group, as browsers do.

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Command, ExitStatus},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    process::{Pid, Signal, WaitOptions, getpid, kill_current_process_group, kill_process, wait},
};
use serde::{Deserialize, Serialize};
use signal_hook::{consts::*, iterator::Signals};

use crate::{
    FilesystemRules, STOP_GRACE_PERIOD, directory_lock::RunLock, network::NetworkPolicy, platform,
};

/// The shim's `argv[0]`. It does not contain "gateway", so `pkill gateway` does not match it.
const SHIM_PROCESS_NAME: &str = "mcp-shim";
const SHIM_CONFIG_VARIABLE: &str = "MCP_SHIM_CONFIG";
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const REVOCATION_CHECK_INTERVAL: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };

/// Passed to the shim in an environment variable, which the server does not inherit.
#[derive(Deserialize, Serialize)]
pub(crate) struct ShimConfig {
    pub filesystem_rules: Option<FilesystemRules>,
    /// `None` if the network is unrestricted.
    pub network: Option<NetworkConfig>,
    /// Gets a shared lock while the server runs, so that it is not removed as unused.
    pub installation_directory: Option<PathBuf>,
    /// Is removed when the server has ended.
    pub temporary_symlink: Option<PathBuf>,
    /// Is held until the server's whole process tree has ended.
    pub run_lock: Option<RunLock>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct NetworkConfig {
    pub policy: NetworkPolicy,
    pub denial_address: platform::DenialAddress,
}

impl ShimConfig {
    /// A command that runs `program` under a shim. Further arguments go to the program.
    pub fn build_command(&self, program: &Path) -> io::Result<tokio::process::Command> {
        let mut command = tokio::process::Command::new(platform::get_executable_path()?);
        command
            .arg0(SHIM_PROCESS_NAME)
            .arg(program)
            .env_clear()
            .env(SHIM_CONFIG_VARIABLE, serde_json::to_string(self)?);
        Ok(command)
    }
}

/// Call first in `main`. In a process that was started as a shim, it does not return.
pub fn run_shim_if_requested() {
    let mut args = std::env::args_os();
    if args.next().is_some_and(|name| name == SHIM_PROCESS_NAME) {
        let exit_code = run_shim(args.collect()).unwrap_or_else(|error| {
            eprintln!("could not run the server: {error}");
            127
        });
        std::process::exit(exit_code);
    }
}

fn run_shim(args: Vec<OsString>) -> io::Result<i32> {
    let (program, args) = args.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut signals = Signals::new([SIGCHLD, SIGTERM, SIGINT, SIGHUP])?;
    let config: ShimConfig =
        serde_json::from_str(&std::env::var(SHIM_CONFIG_VARIABLE).unwrap_or_default())?;
    let _symlink = config.temporary_symlink.map(TemporarySymlink);
    let _run_file = config.run_lock.as_ref().map(RunLock::acquire).transpose()?;
    let installation = config.installation_directory.map(File::open).transpose()?;
    if let Some(installation) = &installation {
        // Where directories cannot be locked, the cleanup cannot lock them either, and skips them.
        let _ = installation.lock_shared();
    }
    platform::become_subreaper()?;
    // The sandbox restricts only the calling thread and its children, so the shim stays unrestricted.
    let spawn_server = || {
        let mut command = Command::new(program);
        if let Some(rules) = &config.filesystem_rules {
            platform::sandbox_current_thread(rules, config.network, &mut command)?;
        }
        command.args(args).env_remove(SHIM_CONFIG_VARIABLE).spawn()
    };
    let server = thread::scope(|scope| scope.spawn(spawn_server).join())
        .map_err(|_| io::ErrorKind::Other)??;
    let mut tree = ProcessTree { server_pid: Pid::from_child(&server), exit_status: None };

    // Open copies of these pipes would hide from the gateway that the server has closed them.
    let null_device = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null_device)?;
    rustix::stdio::dup2_stdout(&null_device)?;
    thread::spawn(move || {
        wait_for_gateway_exit_or_revocation(config.run_lock.as_ref());
        kill_process(getpid(), Signal::TERM)
    });

    for signal in &mut signals {
        tree.reap_children();
        if signal != SIGCHLD || tree.exit_status.is_some() {
            break;
        }
    }
    tree.terminate();
    // A shell reports a signal in the same way.
    Ok(tree
        .exit_status
        .and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)))
        .unwrap_or(1))
}

/// Only the gateway reads the shim's stderr, so the pipe breaks when it exits or is killed.
fn wait_for_gateway_exit_or_revocation(run_lock: Option<&RunLock>) {
    let stderr = io::stderr();
    loop {
        match poll(&mut [PollFd::new(&stderr, PollFlags::HUP)], Some(&REVOCATION_CHECK_INTERVAL)) {
            Ok(0) | Err(Errno::INTR) if !run_lock.is_some_and(RunLock::is_revoked) => {}
            _ => return,
        }
    }
}

struct TemporarySymlink(PathBuf);

impl Drop for TemporarySymlink {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

struct ProcessTree {
    server_pid: Pid,
    exit_status: Option<ExitStatus>,
}

impl ProcessTree {
    /// Reaps the children that have exited. Returns whether any child remains.
    fn reap_children(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.server_pid => {
                    self.exit_status = Some(ExitStatus::from_raw(status.as_raw()));
                }
                Ok(Some(_)) | Err(Errno::INTR) => {}
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    fn terminate(&mut self) {
        let _ = kill_current_process_group(Signal::TERM);
        let deadline = Instant::now() + STOP_GRACE_PERIOD;
        while self.reap_children() {
            if Instant::now() >= deadline {
                platform::kill_children();
            }
            thread::sleep(POLL_INTERVAL);
        }
        // Without a subreaper, the group can have members that are not children of the shim.
        #[cfg(not(target_os = "linux"))]
        platform::kill_children();
    }
}
