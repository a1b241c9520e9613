//! Runs a server's process, and connects its pipes to a [`StdioSession`].

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use gateway_protocol::{ProtocolVersion, RawObject, call::CallResult};
use gateway_transport::{STOPPED_CAUSE, StdioSession, Transport, UpstreamRequest};
use tokio::{
    process::{ChildStdin, ChildStdout},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::{ConnectionState, StartOptions, error::read_stderr_tail};
use crate::{
    server::{Isolation, ServerFailure, StdioConfig},
    stderr::StderrTail,
    upstream::process::ServerProcess,
};

/// Parsing a large last result takes a while, and a surviving descendant may write without end.
const STDOUT_DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct StdioTransport {
    session: Arc<StdioSession>,
    state: Arc<ConnectionState>,
    pid: u32,
    stop_token: CancellationToken,
}

struct ProcessSupervisor {
    process: ServerProcess,
    stderr: Arc<StderrTail>,
    is_shared: bool,
    session: Arc<StdioSession>,
    state: Arc<ConnectionState>,
    stop_token: CancellationToken,
}

impl StdioTransport {
    pub async fn open(
        config: &StdioConfig,
        options: &StartOptions,
        state: Arc<ConnectionState>,
    ) -> Result<Self, String> {
        let (process, stdin, stdout) = ServerProcess::spawn(config, options).await?;
        if let Some(monitor) = process.get_denial_monitor() {
            state.denials.get_or_init(|| monitor);
        }
        let server = &options.server;
        let session =
            StdioSession::new(server.name.clone(), server.max_message_bytes, state.clone());
        let transport = Self {
            session: Arc::new(session),
            state: state.clone(),
            pid: process.pid(),
            stop_token: CancellationToken::new(),
        };
        let supervisor = ProcessSupervisor {
            process,
            stderr: options.stderr.clone(),
            is_shared: server.isolation == Isolation::Shared,
            session: transport.session.clone(),
            state,
            stop_token: transport.stop_token.clone(),
        };
        tokio::spawn(supervisor.run_until_exit(stdin, stdout));
        Ok(transport)
    }
}

impl Drop for StdioTransport {
    fn drop(&mut self) {
        self.stop_token.cancel();
    }
}

impl Transport for StdioTransport {
    fn send_request<'a>(&'a self, request: UpstreamRequest<'a>) -> BoxFuture<'a, CallResult> {
        self.session.send_request(request)
    }

    fn send_notification<'a>(
        &'a self,
        _: ProtocolVersion,
        method: &'a str,
        params: RawObject,
    ) -> BoxFuture<'a, ()> {
        self.session.send_notification(method, &params);
        Box::pin(async {})
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        self.stop_token.cancel();
        Box::pin(self.state.wait_until_closed())
    }

    fn get_pid(&self) -> Option<u32> {
        Some(self.pid)
    }
}

impl ProcessSupervisor {
    async fn run_until_exit(mut self, stdin: ChildStdin, stdout: ChildStdout) {
        let mut reader = tokio::spawn(self.session.clone().run_read_loop(stdout));
        let mut writer = tokio::spawn(self.session.clone().run_write_loop(stdin));
        let was_stopped = tokio::select! {
            () = self.stop_token.cancelled() => true,
            () = self.process.wait_for_exit() => false,
            _ = &mut reader => false,
            _ = &mut writer => false,
        };
        // Closes stdin, which tells the server to exit.
        writer.abort();
        let status = self.process.stop().await;
        self.session.start_draining();
        if !reader.is_finished() && timeout(STDOUT_DRAIN_TIMEOUT, &mut reader).await.is_err() {
            reader.abort();
        }
        let failure = if was_stopped {
            ServerFailure::from(STOPPED_CAUSE.to_owned())
        } else {
            let stderr_tail = read_stderr_tail(&self.stderr);
            ServerFailure { cause: format!("it exited ({status})"), stderr_tail }
        };
        // A shared server's stderr may contain other users' data, so only the operator sees it.
        let caller_reason =
            if self.is_shared { failure.cause.clone() } else { failure.to_string() };
        // A caller whose request fails must find the connection closed.
        self.state.close_with_failure(failure);
        self.session.close(caller_reason);
    }
}
