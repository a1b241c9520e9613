//! Runs a stdio server's program with `gateway_sandbox`, and captures its stderr.

use std::{sync::Arc, time::Duration};

use gateway_sandbox::{SpawnSpec, StdioPipes, SupervisedProcess};
use tokio::{
    process::{ChildStdin, ChildStdout},
    task::JoinHandle,
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use super::{StartOptions, denials::DenialMonitor};
use crate::{server::StdioConfig, stderr::StderrTail};

/// How long stderr is still read after the exit. Its last lines usually hold the reason.
const STDERR_DRAIN_TIMEOUT: Duration = Duration::from_millis(500);

/// A server's process tree, and the task that reads its stderr.
pub struct ServerProcess {
    process: SupervisedProcess,
    stderr: Arc<StderrTail>,
    stderr_task: JoinHandle<()>,
    /// With the task that reads them.
    denials: Option<(Arc<DenialMonitor>, AbortOnDropHandle<()>)>,
}

impl ServerProcess {
    /// The error is a redacted message.
    pub async fn spawn(
        config: &StdioConfig,
        options: &StartOptions,
    ) -> Result<(Self, ChildStdin, ChildStdout), String> {
        let server = &options.server;
        let spec = SpawnSpec {
            program: config.program.clone(),
            settings: options.process_settings.clone(),
            directory_name: options.directory_name.clone(),
            user_id: options.user.as_ref().map(|user| user.as_str().into()),
            protected_paths: config.protected_paths.clone(),
            run_lock: options.run_lock.clone(),
        };
        let (mut process, StdioPipes { stdin, stdout, stderr }) = SupervisedProcess::spawn(spec)
            .await
            .map_err(|error| server.redactor.redact_diagnostic(&error.to_string()))?;
        let stderr_task = tokio::spawn(options.stderr.clone().drain_pipe(stderr, server.clone()));
        let denials = process.take_denial_receiver().map(|receiver| {
            let monitor = Arc::new(DenialMonitor::new(receiver, options));
            let task = tokio::spawn(monitor.clone().run_receive_loop());
            (monitor, AbortOnDropHandle::new(task))
        });
        Ok((Self { process, stderr: options.stderr.clone(), stderr_task, denials }, stdin, stdout))
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn get_denial_monitor(&self) -> Option<Arc<DenialMonitor>> {
        self.denials.as_ref().map(|(monitor, _)| monitor.clone())
    }

    /// Cancel safe.
    pub async fn wait_for_exit(&mut self) {
        self.process.wait_for_exit().await;
    }

    /// Stops the process tree, and returns a description of its exit status. Close its stdin first.
    pub async fn stop(self) -> String {
        let exit_status = self.process.stop().await;
        let _ = timeout(STDERR_DRAIN_TIMEOUT, self.stderr_task).await;
        // A denial is often why a server could not start.
        if let Some((monitor, _)) = &self.denials {
            monitor.list_denials_since(0).into_iter().for_each(|line| self.stderr.push_line(line));
        }
        exit_status.map_or_else(|error| error.to_string(), |status| status.to_string())
    }
}
