//! Forwarding between the gateway processes that share instance directories.
//!
//! Only the process that holds a directory's lock runs a server in it. The others authorize and
//! audit their callers' requests as usual, and then forward them to the holder over an upgraded
//! HTTP connection.

mod client;
mod holder;
mod wire;

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use arc_swap::ArcSwapOption;
pub(crate) use client::{AttachError, Attachment, ForwardingClient};
use dashmap::DashMap;
use gateway_base::{compute_sha256_hex, run_blocking};
use gateway_net::create_client_builder;
use gateway_sandbox::directory_lock::acknowledge_release_requests;
pub use holder::HeldRun;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use super::instances::instance::{Instance, RunHandle};
use crate::{fingerprint::hash_with_token, server::ServerConfig};

/// The application serves this route.
const FORWARDING_PATH: &str = "/internal/instance";
/// The value of the `Upgrade` header. Its version changes with the messages in `wire`.
pub const FORWARDING_PROTOCOL: &str = "gateway-instance/1";

const RELEASE_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// For the operation that follows `Accepted`, which may be as large as `max_message_bytes`.
const OPERATION_TIMEOUT: Duration = Duration::from_mins(1);

/// This process's side of forwarding. Until [`Self::set_url`] is called, no directory is locked.
#[derive(Default)]
pub struct ForwardingState {
    url: ArcSwapOption<String>,
    /// By token.
    held_runs: DashMap<String, Arc<HeldRun>>,
    operations: TaskTracker,
    shutdown: CancellationToken,
    http_client: OnceLock<reqwest::Client>,
}

impl ForwardingState {
    /// Sets the base URL under which this process serves the forwarding route.
    pub fn set_url(&self, url: String) {
        self.url.store(Some(url.into()));
    }

    pub(crate) fn get_url(&self) -> Option<String> {
        self.url.load().as_deref().cloned()
    }

    /// The run that `token` authorizes requests to.
    pub fn find_run(&self, token: &str) -> Option<Arc<HeldRun>> {
        self.held_runs.get(token).map(|run| run.clone())
    }

    pub fn get_operation_count(&self) -> usize {
        self.operations.len()
    }

    /// Makes other processes wait for this one's servers to stop, in place of forwarding to them.
    pub fn reject_new_operations(&self) {
        self.shutdown.cancel();
    }

    /// Returns when no forwarded operation is running. From then on, new ones are refused.
    pub async fn wait_until_idle(&self) {
        self.operations.close();
        self.operations.wait().await;
        self.reject_new_operations();
        // One may have begun just before the refusal.
        self.operations.wait().await;
    }

    fn try_begin_operation(&self) -> Option<TaskTrackerToken> {
        let token = self.operations.token();
        (!self.shutdown.is_cancelled()).then_some(token)
    }

    pub(crate) fn register_run(
        &self,
        instance: Arc<Instance>,
        run: RunHandle,
        token: String,
    ) -> Arc<HeldRun> {
        let held_run = Arc::new(HeldRun::new(instance, run, token.clone()));
        self.held_runs.insert(token, held_run.clone());
        held_run
    }

    pub(crate) fn deregister_run(&self, held_run: &HeldRun) {
        self.held_runs.remove(held_run.get_token());
        held_run.ended.cancel();
    }

    /// Built at its first use, because most processes never forward.
    pub(crate) fn get_http_client(&self) -> Result<reqwest::Client, gateway_net::ClientError> {
        if let Some(client) = self.http_client.get() {
            return Ok(client.clone());
        }
        let builder =
            create_client_builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        let client = gateway_net::build_http1_client(builder)?;
        Ok(self.http_client.get_or_init(|| client).clone())
    }

    /// Answers the processes that need a directory of this one and cannot forward to it. Never
    /// returns.
    pub async fn run_release_loop(self: Arc<Self>, instances_directory: PathBuf) {
        loop {
            tokio::time::sleep(RELEASE_POLL_INTERVAL).await;
            if self.held_runs.is_empty() {
                continue;
            }
            let forwarding = self.clone();
            let directory = instances_directory.clone();
            run_blocking(move || {
                acknowledge_release_requests(&directory, |token| {
                    let Some(held_run) = forwarding.find_run(token) else { return false };
                    held_run.request_release();
                    true
                });
            })
            .await;
        }
    }
}

/// Equal in two processes if either may serve the other's calls. `token` salts the secrets in it.
pub(crate) fn get_definition_digest(config: &ServerConfig, token: &str) -> String {
    let paths = config.get_program().map(|program| (&program.read_paths, &program.write_paths));
    let network = config.get_program().map(|program| &program.network);
    compute_sha256_hex(format!(
        "{} {} {paths:?} {network:?}",
        hash_with_token(config, token),
        config.is_sandboxed()
    ))
}
