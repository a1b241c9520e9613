//! Reading, awaiting, cancelling and listing tasks, whichever process runs them.

use std::{sync::Arc, time::Duration};

use gateway_core::{CallError, CallEvent, Caller, EventSender, InputRequest, RawObject, UserId};
use gateway_protocol::{ErrorCode, RpcError, meta, with_meta};
use gateway_store::StoreError;
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{
    AsyncBridge, TaskOutcome, TaskQueries, TaskRecord, TaskStatus,
    running::{RunningTask, TaskProgress, TaskState, build_orphaned_outcome},
};

/// The poll interval for a task that another process runs.
const STORE_POLL_INTERVAL: Duration = Duration::from_millis(200);
const PAGE_SIZE: usize = 100;

/// A task's state at one point in time.
pub(crate) struct TaskSnapshot {
    pub task: TaskRecord,
    pub progress: Option<String>,
    pub outcome: Option<TaskOutcome>,
    /// Only those that await a response.
    pub input_requests: Vec<InputRequest>,
}

impl TaskSnapshot {
    pub fn new(task: TaskRecord, outcome: Option<TaskOutcome>) -> Self {
        Self { task, progress: None, outcome, input_requests: Vec::new() }
    }

    /// An orphaned task's outcome is provisional, because its process may only be suspended.
    pub fn is_orphaned(&self) -> bool {
        self.outcome == Some(build_orphaned_outcome())
    }
}

/// A client that awaits a task, and receives its progress and input requests.
pub(crate) struct TaskWaiter<'a> {
    caller: &'a Caller,
    event_sender: &'a EventSender,
    /// Added to the `_meta` of each input request, as `tasks/result` requires.
    related_task_id: Option<&'a str>,
    sent_input_requests: Mutex<Vec<InputRequest>>,
}

impl<'a> TaskWaiter<'a> {
    pub fn new(
        caller: &'a Caller,
        event_sender: &'a EventSender,
        related_task_id: Option<&'a str>,
    ) -> Self {
        Self { caller, event_sender, related_task_id, sent_input_requests: Mutex::default() }
    }

    fn has_pending_input(&self) -> bool {
        self.sent_input_requests.lock().iter().any(InputRequest::is_open)
    }

    /// An input request that this client does not support stays open for the client that started
    /// the task.
    fn emit_updates(&self, task_progress: &TaskProgress) {
        if let Some(progress) = &task_progress.progress {
            self.event_sender.emit(CallEvent::Progress(progress.clone()));
        }
        let mut sent_requests = self.sent_input_requests.lock();
        sent_requests.retain(InputRequest::is_open);
        let should_send = |input_request: &&InputRequest| {
            input_request.is_open()
                && sent_requests.iter().all(|sent| sent.key != input_request.key)
                && self.caller.capabilities.check_request_support(&input_request.request).is_ok()
        };
        let mut new_requests: Vec<_> =
            task_progress.input_requests.iter().filter(should_send).cloned().collect();
        if let Some(id) = self.related_task_id {
            for InputRequest { request, .. } in &mut new_requests {
                let params = request.get_object("params").unwrap_or_default();
                request.set(
                    "params",
                    with_meta(
                        params,
                        meta::RELATED_TASK,
                        RawObject::new().with_member("taskId", id),
                    ),
                );
            }
        }
        sent_requests.extend(new_requests.iter().cloned());
        if !new_requests.is_empty() {
            self.event_sender.emit(CallEvent::InputRequired(new_requests.into()));
        }
    }
}

impl AsyncBridge {
    fn find_running_task(&self, user: &UserId, id: &str) -> Option<Arc<RunningTask>> {
        self.running_tasks
            .get(id)
            .filter(|running| running.task.user == *user)
            .map(|running| running.clone())
    }

    /// Returns `None` unless this process has newer state for the task than the store.
    pub(crate) fn get_local_task(&self, user: &UserId, id: &str) -> Option<TaskSnapshot> {
        let running = self.find_running_task(user, id)?;
        let task = running.task.clone();
        let state = running.state.borrow().clone();
        match state {
            TaskState::Working(TaskProgress { progress, mut input_requests }) => {
                input_requests.retain(InputRequest::is_open);
                Some(TaskSnapshot {
                    task,
                    progress: progress.as_ref().map(format_progress),
                    outcome: None,
                    input_requests,
                })
            }
            TaskState::Unstored(outcome) => {
                let status = outcome.get_status();
                let is_tool_error = outcome.is_tool_error();
                Some(TaskSnapshot::new(TaskRecord { status, is_tool_error, ..task }, Some(outcome)))
            }
            TaskState::Stored => None,
        }
    }

    /// Returns `None` if the task does not exist, has expired or does not belong to `user`.
    pub(crate) async fn get_task(
        &self,
        user: &UserId,
        id: &str,
    ) -> Result<Option<TaskSnapshot>, StoreError> {
        if let Some(snapshot) = self.get_local_task(user, id) {
            return Ok(Some(snapshot));
        }
        if !is_task_id(id) {
            return Ok(None);
        }
        let stored = self.store.get_task(user, id).await?;
        Ok(stored.map(|(task, outcome)| TaskSnapshot::new(task, outcome)))
    }

    /// Waits until the task ends or `timeout` completes, and returns its state at that time.
    pub(crate) async fn wait_for_task(
        &self,
        user: &UserId,
        id: &str,
        timeout: impl Future<Output = ()>,
        waiter: Option<&TaskWaiter<'_>>,
    ) -> Result<Option<TaskSnapshot>, StoreError> {
        let completion = async {
            loop {
                match self.get_task(user, id).await? {
                    Some(TaskSnapshot { outcome: None, .. }) => {
                        self.wait_for_state_change(user, id, waiter).await
                    }
                    result => return Ok(result),
                }
            }
        };
        let deadline = async {
            timeout.await;
            // Ending the wait would cancel its pending input requests.
            while waiter.is_some_and(TaskWaiter::has_pending_input) {
                sleep(STORE_POLL_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            result = completion => result,
            () = deadline => self.get_task(user, id).await,
        }
    }

    /// Cancels a task that is working or orphaned, and returns its state before the cancellation.
    pub(crate) async fn cancel_task_if_active(
        &self,
        user: &UserId,
        id: &str,
    ) -> Result<Option<TaskSnapshot>, StoreError> {
        let mut snapshot = self.get_task(user, id).await?;
        if let Some(orphaned) = snapshot.as_mut().filter(|snapshot| snapshot.is_orphaned()) {
            orphaned.outcome = None;
        }
        if snapshot.as_ref().is_none_or(|snapshot| snapshot.outcome.is_some()) {
            return Ok(snapshot);
        }
        let is_cancelled = match self.find_running_task(user, id) {
            // Only its runner writes the outcome, so that cancellation works during a store outage.
            Some(running) => {
                running.cancellation_token.cancel();
                let _ = running
                    .state
                    .subscribe()
                    .wait_for(|state| !matches!(state, TaskState::Working(_)))
                    .await;
                self.get_task(user, id)
                    .await?
                    .is_some_and(|snapshot| snapshot.task.status == TaskStatus::Cancelled)
            }
            None => {
                self.store
                    .end_task(
                        id,
                        &TaskOutcome::Cancelled,
                        self.settings.load().result_ttl_ms.as_i64(),
                    )
                    .await?
            }
        };
        if is_cancelled { Ok(snapshot) } else { self.get_task(user, id).await }
    }

    /// One page of a user's tasks, and the cursor of the next.
    pub(crate) async fn list_task_page(
        &self,
        user: &UserId,
        only_working: bool,
        cursor: Option<&str>,
    ) -> Result<(Vec<TaskRecord>, Option<String>), CallError> {
        let parse_cursor = |cursor: &'_ str| {
            cursor
                .split_once('-')
                .filter(|(_, id)| is_task_id(id))
                .and_then(|(created_at, id)| Some((created_at.parse().ok()?, id.to_owned())))
        };
        let after = cursor
            .map_or(Some((0, String::new())), parse_cursor)
            .ok_or_else(|| RpcError::invalid_params("`cursor` is not valid."))?;
        let mut tasks = self
            .store
            .list_user_tasks(user, only_working, (after.0, &after.1), PAGE_SIZE as i64 + 1)
            .await
            .map_err(map_store_error)?;
        let has_more = tasks.len() > PAGE_SIZE;
        tasks.truncate(PAGE_SIZE);
        let next_cursor = tasks
            .last()
            .filter(|_| has_more)
            .map(|last| format!("{}-{}", last.created_at, last.id));
        Ok((tasks, next_cursor))
    }

    async fn wait_for_state_change(
        &self,
        user: &UserId,
        id: &str,
        waiter: Option<&TaskWaiter<'_>>,
    ) {
        let Some(running) = self.find_running_task(user, id) else {
            return sleep(STORE_POLL_INTERVAL).await;
        };
        let has_ended = |state: &TaskState| {
            if let (TaskState::Working(task_progress), Some(waiter)) = (state, waiter) {
                waiter.emit_updates(task_progress);
            }
            !matches!(state, TaskState::Working(_))
        };
        let _ = running.state.subscribe().wait_for(has_ended).await;
    }
}

fn is_task_id(id: &str) -> bool {
    id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Converts a missing task or a store error to a JSON-RPC error.
pub(crate) fn require_task(
    id: &str,
    snapshot: Result<Option<TaskSnapshot>, StoreError>,
) -> Result<TaskSnapshot, CallError> {
    let build_not_found_error = || {
        RpcError::invalid_params(format!("There is no task `{id:.64}`. It may have expired."))
            .into()
    };
    snapshot.map_err(map_store_error)?.ok_or_else(build_not_found_error)
}

fn map_store_error(error: StoreError) -> CallError {
    tracing::warn!(%error, "could not read a task");
    RpcError::new(ErrorCode::INTERNAL_ERROR, "The gateway's store is not available. Retry shortly.")
        .into()
}

fn format_progress(progress: &RawObject) -> String {
    let get_number = |key| progress.decode_member::<f64>(key);
    let total = get_number("total").map_or_default(|total| format!(" of {total}"));
    let message =
        progress.get_str("message").map_or_default(|message| format!(" ({message:.500})"));
    format!("{}{total}{message}", get_number("progress").unwrap_or_default())
}
