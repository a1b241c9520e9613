//! A task from its promotion until its outcome is stored.

use std::{collections::HashSet, sync::Arc, time::Duration};

use gateway_base::time::{compute_backoff, get_unix_time_ms};
use gateway_core::{CallError, CallEvent, InputRequest, RawObject, audit::RequestRecorder};
use gateway_protocol::call::TimedCall;
use gateway_store::HEARTBEAT_INTERVAL;
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;

use crate::{AsyncBridge, TaskOutcome, TaskQueries, TaskRecord};

const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
/// How long a resumed process may take to read a result that arrived while it was suspended.
const RESUME_GRACE_PERIOD: Duration = Duration::from_secs(5);

pub(crate) struct RunningTask {
    pub task: TaskRecord,
    pub state: watch::Sender<TaskState>,
    pub cancellation_token: CancellationToken,
}

#[derive(Clone, Default)]
pub(crate) struct TaskProgress {
    pub progress: Option<RawObject>,
    /// May include requests that have since been closed.
    pub input_requests: Vec<InputRequest>,
}

#[derive(Clone)]
pub(crate) enum TaskState {
    Working(TaskProgress),
    /// Finished, but the store write failed. The outcome is served from memory until a retry
    /// succeeds.
    Unstored(TaskOutcome),
    Stored,
}

impl AsyncBridge {
    pub(crate) async fn run_task(
        self: Arc<Self>,
        task: TaskRecord,
        recorder: RequestRecorder,
        stored_sender: oneshot::Sender<oneshot::Sender<TimedCall>>,
    ) {
        // The store's futures are boxed, so that a task does not carry their size while it runs.
        if let Err(error) = Box::pin(self.store.add_task(&task, &self.process_id)).await {
            tracing::warn!(%error, "could not store a task, so its call stays synchronous");
            return;
        }
        let id = task.id.clone();
        let state = watch::Sender::new(TaskState::Working(TaskProgress::default()));
        let running =
            Arc::new(RunningTask { task, state, cancellation_token: CancellationToken::new() });
        self.running_tasks.insert(id.clone(), running.clone());

        let (sender, receiver) = oneshot::channel();
        drop(stored_sender.send(sender));
        match receiver.await {
            Ok(call) => {
                tracing::debug!(
                    task = id,
                    server = running.task.server,
                    tool = running.task.tool,
                    "promoted"
                );
                let outcome = self.poll_call_to_completion(&running, call).await;
                recorder.record_task_end(match &outcome {
                    TaskOutcome::Finished(result) => Some(result),
                    TaskOutcome::Cancelled => None,
                });
                Box::pin(self.store_outcome(&running, outcome)).await;
            }
            // The call finished before promotion, so no client has this id.
            Err(_) => drop(Box::pin(self.store.delete_task(&id)).await),
        }
        self.running_tasks.remove(&id);
        running.state.send_replace(TaskState::Stored);
    }

    /// Returning drops the call, which cancels it at the server if it has not ended.
    async fn poll_call_to_completion(
        &self,
        running: &RunningTask,
        TimedCall { mut call, started_at, progress, input_requests, .. }: TimedCall,
    ) -> TaskOutcome {
        let mut used_keys = HashSet::new();
        let mut on_event = |event| {
            running.state.send_if_modified(|state| {
                let TaskState::Working(task_progress) = state else { return false };
                match event {
                    CallEvent::Progress(progress) => task_progress.progress = Some(progress),
                    CallEvent::InputRequired(batch) => {
                        task_progress.input_requests.retain(InputRequest::is_open);
                        for mut input_request in batch.requests {
                            // A server may reuse a key in each round trip, but keys must be unique
                            // within a task.
                            while !used_keys.insert(input_request.key.clone()) {
                                input_request.key =
                                    format!("{}-{}", input_request.key, used_keys.len());
                            }
                            task_progress.input_requests.push(input_request);
                        }
                    }
                    CallEvent::Notification { .. } | CallEvent::TaskCreated => return false,
                }
                true
            });
        };
        if let Some(progress) = progress {
            on_event(CallEvent::Progress(progress));
        }
        on_event(CallEvent::InputRequired(input_requests.into()));
        let task_timeout = self.settings.load().task_timeout_ms;
        tokio::select! {
            biased;
            result = call.run_to_completion(on_event) => TaskOutcome::Finished(result),
            () = running.cancellation_token.cancelled() => TaskOutcome::Cancelled,
            () = wait_for_timeout(started_at + task_timeout.get()) => TaskOutcome::Finished(Err(CallError::from_timeout("async.task_timeout_ms", task_timeout))),
            () = self.shutdown.cancelled() => build_interrupted_outcome(),
        }
    }

    /// An outcome becomes visible only once it is stored, so that it is the same after a crash. If
    /// the write fails, it is served from memory immediately.
    async fn store_outcome(&self, running: &RunningTask, outcome: TaskOutcome) {
        let ttl_ms = self.settings.load().result_ttl_ms.as_i64();
        let expires_at = get_unix_time_ms() + ttl_ms;
        self.retain_stored_result(&running.task.user, &outcome, expires_at).await;
        for attempt in 1.. {
            match self.store.end_task(&running.task.id, &outcome, ttl_ms).await {
                Ok(true) => return self.quota.record_result_size(&running.task.user, &outcome),
                // Another process has cancelled or purged the task.
                Ok(false) => return,
                Err(error) if attempt == 1 => {
                    tracing::warn!(task = running.task.id, %error, "could not store a result yet");
                    running.state.send_replace(TaskState::Unstored(outcome.clone()));
                }
                Err(_) if self.shutdown.is_cancelled() || get_unix_time_ms() > expires_at => return,
                Err(_) => {}
            }
            self.shutdown
                .run_until_cancelled(sleep(compute_backoff(
                    attempt,
                    INITIAL_RETRY_DELAY,
                    MAX_RETRY_DELAY,
                )))
                .await;
        }
    }
}

async fn wait_for_timeout(deadline: Instant) {
    sleep_until(deadline).await;
    let was_suspended = deadline.elapsed() > HEARTBEAT_INTERVAL;
    if was_suspended {
        sleep(RESUME_GRACE_PERIOD).await;
    }
}

/// The outcome that other processes store for a task whose process has stopped sending heartbeats.
/// Stored rows are compared with it, so its text must not change.
pub(crate) fn build_orphaned_outcome() -> TaskOutcome {
    TaskOutcome::Finished(Err(CallError::Unknown(
        "its gateway process stopped responding, and it was not run again. \
         If that process resumes, the task's real state replaces this error"
            .into(),
    )))
}

fn build_interrupted_outcome() -> TaskOutcome {
    TaskOutcome::Finished(Err(CallError::Unknown(
        "the gateway stopped while it ran, and has not run it again".into(),
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn timeout_is_extended_only_if_expired_during_suspension() {
        let deadline = Instant::now() + Duration::from_secs(1);
        wait_for_timeout(deadline).await;
        assert_eq!(Instant::now(), deadline);

        tokio::time::advance(Duration::from_mins(1)).await;
        let resumed_at = Instant::now();
        wait_for_timeout(deadline).await;
        assert_eq!(resumed_at.elapsed(), RESUME_GRACE_PERIOD);
    }
}
