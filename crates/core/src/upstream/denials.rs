//! Reports the connections that the sandbox denied: in the log, in the status, and in the result
//! of a call that failed meanwhile.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use gateway_protocol::{
    RawJson, build_text_block,
    call::{CallError, CallResult},
};
use gateway_sandbox::DenialReceiver;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{StartOptions, router::MessageRouter};
use crate::{server::ServerConfig, stderr::sanitize_for_log};

/// The distinct denials that a status shows, which is also how many are logged in `LOG_WINDOW`.
const MAX_HISTORY_LENGTH: usize = 10;
const LOG_WINDOW: Duration = Duration::from_mins(1);
const STATUS_RETENTION: Duration = Duration::from_hours(1);
const MAX_DENIALS_PER_RESULT: usize = 5;
/// With `BATCH_INTERVAL`, it bounds the work that a flood of denials causes.
const MAX_BATCH_LENGTH: usize = 32;
const BATCH_INTERVAL: Duration = Duration::from_millis(50);
/// Replaces the destinations, which another user's call may have chosen.
const SHARED_INSTANCE_NOTE: &str = "the sandbox denied a connection of this shared server; \
    `gateway status` names the destination to add to the server's `allowed_destinations`";

/// The latest distinct denials of all instances of a server, each with its time. Oldest first.
#[derive(Default)]
pub struct DenialHistory(Mutex<VecDeque<(Instant, String)>>);

impl DenialHistory {
    /// Returns `false` for a denial that repeats or exceeds the limit within `LOG_WINDOW`.
    fn record_denial(&self, denial: &str) -> bool {
        let mut entries = self.0.lock();
        let oldest_index = (entries.len() == MAX_HISTORY_LENGTH).then_some(0);
        if let Some(index) = entries.iter().position(|(_, text)| text == denial).or(oldest_index) {
            if entries[index].0.elapsed() < LOG_WINDOW {
                return false;
            }
            entries.remove(index);
        }
        entries.push_back((Instant::now(), denial.into()));
        true
    }

    pub(crate) fn list_recent(&self) -> Vec<String> {
        let entries = self.0.lock();
        let recent = entries.iter().filter(|(time, _)| time.elapsed() < STATUS_RETENTION);
        recent.map(|(_, text)| text.clone()).collect()
    }
}

/// The denials of one process tree.
pub(super) struct DenialMonitor {
    receiver: DenialReceiver,
    server: Arc<ServerConfig>,
    instance_name: String,
    history: Arc<DenialHistory>,
    denial_count: AtomicU64,
    /// The latest distinct ones, each with the value of `denial_count` before it.
    latest: Mutex<VecDeque<(u64, String)>>,
}

/// The denials since the start of a call.
pub(super) struct CallDenials<'a> {
    monitor: &'a DenialMonitor,
    first_index: u64,
}

impl DenialMonitor {
    pub fn new(receiver: DenialReceiver, options: &StartOptions) -> Self {
        Self {
            receiver,
            server: options.server.clone(),
            instance_name: options.directory_name.clone(),
            history: options.denials.clone(),
            denial_count: AtomicU64::new(0),
            latest: Mutex::default(),
        }
    }

    pub async fn run_receive_loop(self: Arc<Self>) {
        while self.receiver.wait_for_datagram().await.is_ok() {
            while self.receive_batch() {
                sleep(BATCH_INTERVAL).await;
            }
        }
    }

    /// Returns `false` if nothing was queued.
    fn receive_batch(&self) -> bool {
        // While it is locked, no denial is between the queue and `latest`.
        let mut latest = self.latest.lock();
        let Some(denials) = self.receiver.receive_denials(MAX_BATCH_LENGTH) else { return false };
        for denial in denials {
            let denial = sanitize_for_log(&self.server, denial.as_bytes());
            if self.history.record_denial(&denial) {
                tracing::warn!(
                    server = self.server.name,
                    instance = self.instance_name,
                    "{denial}"
                );
            }
            latest.retain(|(_, text)| *text != denial);
            if latest.len() == MAX_DENIALS_PER_RESULT {
                latest.pop_front();
            }
            latest.push_back((self.denial_count.fetch_add(1, Relaxed), denial));
        }
        true
    }

    pub fn list_denials_since(&self, first_index: u64) -> Vec<String> {
        self.receive_batch();
        let latest = self.latest.lock();
        let denials = latest.iter().filter(|(index, _)| *index >= first_index);
        denials.map(|(_, text)| text.clone()).collect()
    }

    pub fn start_call(&self) -> CallDenials<'_> {
        CallDenials { monitor: self, first_index: self.denial_count.load(Relaxed) }
    }
}

impl CallDenials<'_> {
    /// Appends the denials to a tool error or a JSON-RPC error.
    pub fn annotate_failure(self, result: CallResult, router: &MessageRouter) -> CallResult {
        match result {
            Ok(result) if result.is_true("isError") => {
                let Some(note) = self.format_note(router) else { return Ok(result) };
                let blocks = result.get("content").and_then(RawJson::as_array).unwrap_or_default();
                let blocks = blocks.into_iter().chain([build_text_block(&note)]);
                Ok(result.with_member("content", RawJson::from_items(blocks)))
            }
            Err(CallError::Rpc(mut error)) => {
                if let Some(note) = self.format_note(router) {
                    let message = format!("{}\n{note}", error.get_message());
                    error = error.with_member("message", message);
                }
                Err(error.into())
            }
            result => result,
        }
    }

    fn format_note(&self, router: &MessageRouter) -> Option<String> {
        let denials = self.monitor.list_denials_since(self.first_index);
        if denials.is_empty() {
            return None;
        }
        let text = match router.has_served_multiple_users() {
            true => SHARED_INSTANCE_NOTE.into(),
            false => denials.join(";\n"),
        };
        Some(format!("Note from the gateway: {text}."))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn history_limits_log_lines_and_expires() {
        let history = DenialHistory::default();
        let logged_count = (0..100).filter(|port| history.record_denial(&port.to_string())).count();
        assert_eq!(logged_count, MAX_HISTORY_LENGTH);
        assert!(!history.record_denial("0"));

        tokio::time::advance(STATUS_RETENTION).await;
        assert!(history.record_denial("0") && history.record_denial("99"));
        assert_eq!(history.list_recent(), ["0", "99"]);
    }
}
