//! Starts and stops a process together with all its descendants.

use std::{
    io,
    process::{ExitStatus, Stdio},
};

use gateway_base::run_blocking;
#[cfg(unix)]
use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, waitpgid};
use tokio::{
    process::{ChildStderr, ChildStdin, ChildStdout, Command},
    time::timeout,
};

use crate::{DenialReceiver, STOP_GRACE_PERIOD, SpawnError, SpawnSpec, command::build_command};

#[cfg(unix)]
type Child = tokio::process::Child;
#[cfg(windows)]
type Child = Box<dyn process_wrap::tokio::ChildWrapper>;

/// A process tree that ends when this process does.
pub struct SupervisedProcess {
    child: Child,
    pid: u32,
    denials: Option<DenialReceiver>,
}

pub struct StdioPipes {
    pub stdin: ChildStdin,
    pub stdout: ChildStdout,
    /// Must be read continuously. A full pipe blocks the process, and closing it stops the process.
    pub stderr: ChildStderr,
}

impl SupervisedProcess {
    pub async fn spawn(spec: SpawnSpec) -> Result<(Self, StdioPipes), SpawnError> {
        let denials = spec.restricts_network().then(DenialReceiver::bind);
        let denials = denials.transpose().map_err(SpawnError::Spawn)?;
        let denial_address = denials.as_ref().map(|denials| denials.address.clone());
        let mut command = run_blocking(move || build_command(&spec, denial_address)).await?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = spawn_process_tree(command).map_err(SpawnError::Spawn)?;
        let pipes = take_pipes(&mut child).expect("all three streams are piped");
        Ok((Self { pid: child.id().unwrap_or_default(), child, denials }, pipes))
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// `None` if the network is unrestricted.
    pub fn take_denial_receiver(&mut self) -> Option<DenialReceiver> {
        self.denials.take()
    }

    /// Cancel safe.
    pub async fn wait_for_exit(&mut self) {
        let _ = self.child.wait().await;
    }

    /// Waits for the process tree, then terminates it, then kills it. Close its stdin first.
    pub async fn stop(mut self) -> io::Result<ExitStatus> {
        if timeout(STOP_GRACE_PERIOD, self.child.wait()).await.is_err() {
            self.terminate();
            let _ = timeout(STOP_GRACE_PERIOD * 3, self.child.wait()).await;
        }
        self.kill();
        let exit_status = self.child.wait().await;
        #[cfg(unix)]
        self.reap_process_group().await;
        exit_status
    }
}

#[cfg(unix)]
fn spawn_process_tree(mut command: Command) -> io::Result<Child> {
    command.process_group(0).spawn()
}

#[cfg(unix)]
fn take_pipes(child: &mut Child) -> Option<StdioPipes> {
    Some(StdioPipes {
        stdin: child.stdin.take()?,
        stdout: child.stdout.take()?,
        stderr: child.stderr.take()?,
    })
}

#[cfg(unix)]
impl SupervisedProcess {
    /// The shim forwards SIGTERM, and sends SIGKILL after the grace period.
    fn terminate(&mut self) {
        if let Some(pid) = Pid::from_raw(self.pid as i32) {
            let _ = kill_process(pid, Signal::TERM);
        }
    }

    /// The group still has members only if the shim was killed or is unresponsive.
    fn kill(&mut self) {
        if let Some(group) = Pid::from_raw(self.pid as i32) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }

    /// As PID 1 of a container, this process becomes the parent of a killed shim's children.
    async fn reap_process_group(&self) {
        let Some(group) = Pid::from_raw(self.pid as i32) else { return };
        let reap = async {
            while waitpgid(group, WaitOptions::NOHANG).is_ok() {
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
        };
        let _ = timeout(STOP_GRACE_PERIOD, reap).await;
    }
}

/// Windows terminates a job's processes when its last handle closes, also after a crash.
#[cfg(windows)]
fn spawn_process_tree(command: Command) -> io::Result<Child> {
    use process_wrap::tokio::{CommandWrap, JobObject, KillOnDrop};
    CommandWrap::from(command).wrap(KillOnDrop).wrap(JobObject).spawn()
}

#[cfg(windows)]
fn take_pipes(child: &mut Child) -> Option<StdioPipes> {
    Some(StdioPipes {
        stdin: child.stdin().take()?,
        stdout: child.stdout().take()?,
        stderr: child.stderr().take()?,
    })
}

#[cfg(windows)]
impl SupervisedProcess {
    fn terminate(&mut self) {
        self.kill();
    }

    fn kill(&mut self) {
        let _ = self.child.start_kill();
    }
}
