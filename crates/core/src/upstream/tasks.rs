//! Polls an upstream task in either protocol, so that the registry sees an ordinary slow call.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::{
    StreamExt,
    future::{AbortHandle, abortable},
    stream::FuturesUnordered,
};
use gateway_protocol::{
    RawObject, RpcError,
    call::{CallError, CallEvent, CallResult},
    meta, take_meta,
};
use gateway_transport::spawn_background_task;
use tokio::time::{sleep, timeout};

use super::{input_requests::forward_input_requests, router::InFlightCall, rpc_client::RpcClient};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
const DEFAULT_POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(10);
/// Polling is idempotent, so a task survives a short network outage.
const MAX_FAILED_POLLS: u32 = 10;
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);

/// The task is cancelled at the server if this future is dropped, or polling fails.
pub(super) async fn wait_for_task(
    client: &Arc<RpcClient>,
    call: &InFlightCall<'_>,
    task: RawObject,
) -> CallResult {
    let Some(task_id) = task.get("taskId").cloned() else {
        return Err(CallError::Unknown("its task has no id".into()));
    };
    call.set_task_id(&task_id);
    call.context.emitter.emit(CallEvent::TaskCreated);
    let mut poller = TaskPoller {
        client,
        call,
        params: RawObject::new().with_member("taskId", task_id),
        task: RawObject::new(),
        // The first poll is early, since a handle has no result even if the task has finished.
        poll_interval: MIN_POLL_INTERVAL,
        failure_count: 0,
        message_count: 0,
        is_finished: false,
    };
    poller.record_status(task);
    if client.protocol_version.is_modern() {
        poller.wait_for_modern_task().await
    } else {
        poller.wait_for_legacy_task().await
    }
}

struct TaskPoller<'a> {
    client: &'a Arc<RpcClient>,
    call: &'a InFlightCall<'a>,
    /// The params of `tasks/get`, `tasks/result` and `tasks/cancel`.
    params: RawObject,
    /// The result of the last successful poll.
    task: RawObject,
    poll_interval: Duration,
    /// The number of consecutive failed polls.
    failure_count: u32,
    message_count: u64,
    is_finished: bool,
}

impl TaskPoller<'_> {
    /// `tasks/result` blocks until the task ends, and its stream carries the input requests.
    async fn wait_for_legacy_task(&mut self) -> CallResult {
        while self.has_status("working") {
            sleep(self.poll_interval).await;
            self.poll_task().await?;
        }
        let result = self.send_request("tasks/result", self.params.clone()).await;
        self.is_finished = matches!(result, Ok(_) | Err(CallError::Rpc(_)));
        let mut result = result.map_err(CallError::into_unknown_outcome)?;
        take_meta(&mut result, meta::RELATED_TASK);
        Ok(result)
    }

    async fn wait_for_modern_task(&mut self) -> CallResult {
        let mut input_responses = FuturesUnordered::new();
        let mut forwarded_requests = HashMap::<String, AbortHandle>::new();
        loop {
            tokio::select! {
                () = sleep(self.poll_interval) => {}
                Some(Ok(response)) = input_responses.next() => {
                    let responses = RawObject::from_iter([response?]);
                    let params = self.params.clone().with_member("inputResponses", responses);
                    let update = self.send_request("tasks/update", params).await;
                    update.map_err(CallError::into_unknown_outcome)?;
                }
            }
            self.poll_task().await?;
            if !self.has_status("working") && !self.has_status("input_required") {
                break;
            }
            // Each poll lists all open requests, so an absent one was completed or withdrawn.
            let open_requests = self.task.get_object("inputRequests").unwrap_or_default();
            for (_, handle) in
                forwarded_requests.extract_if(|key, _| open_requests.get(key).is_none())
            {
                handle.abort();
            }
            let new_requests: RawObject = open_requests
                .iter()
                .filter(|(key, _)| !forwarded_requests.contains_key(*key))
                .map(|(key, request)| (key, request.clone()))
                .collect();
            let settings = &self.client.router.settings;
            let responses = forward_input_requests(
                settings,
                self.call.context,
                &new_requests,
                RawObject::new(),
            )?;
            for ((key, _), response) in new_requests.iter().zip(responses) {
                let (response, handle) = abortable(response);
                input_responses.push(response);
                forwarded_requests.insert(key.into(), handle);
            }
        }
        self.is_finished = true;
        if let Some(result) = self.task.get_object("result") {
            return Ok(result);
        }
        match self.task.get("error") {
            Some(error) if error.is_object() => Err(RpcError(error.clone()).into()),
            _ => Err(CallError::Unknown("its task ended without a result".into())),
        }
    }

    async fn poll_task(&mut self) -> Result<(), CallError> {
        match self.send_request("tasks/get", self.params.clone()).await {
            Ok(task) => {
                let interval_ms =
                    task.decode_member("pollIntervalMs").or(task.decode_member("pollInterval"));
                let interval = interval_ms.map_or(DEFAULT_POLL_INTERVAL, Duration::from_millis);
                self.poll_interval = interval.clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
                self.record_status(task);
            }
            Err(CallError::Rpc(error)) => {
                let cause = format!("it lost its task: {:.200}", error.get_message());
                return Err(CallError::Unknown(cause));
            }
            Err(error) => {
                if self.failure_count == MAX_FAILED_POLLS || self.client.close_token.is_cancelled()
                {
                    return Err(error.into_unknown_outcome());
                }
                self.failure_count += 1;
                self.poll_interval = self.poll_interval.max(DEFAULT_POLL_INTERVAL);
            }
        }
        Ok(())
    }

    async fn send_request(&self, method: &str, params: RawObject) -> CallResult {
        self.client.send_call_request(self.call, method, params, None).await
    }

    /// After a failed poll the last status may be stale, so the task counts as `working`.
    fn has_status(&self, expected: &str) -> bool {
        let status = self.task.get_str("status").filter(|_| self.failure_count == 0);
        status.as_deref().unwrap_or("working") == expected
    }

    /// Reports a changed `statusMessage` as progress.
    fn record_status(&mut self, task: RawObject) {
        if let Some(message) = task.get("statusMessage")
            && self.task.get("statusMessage") != Some(message)
        {
            self.message_count += 1;
            let progress = RawObject::new()
                .with_member("progress", self.message_count)
                .with_member("message", message.clone());
            self.call.context.emitter.emit(CallEvent::Progress(progress));
        }
        self.task = task;
        self.failure_count = 0;
    }
}

impl Drop for TaskPoller<'_> {
    fn drop(&mut self) {
        if self.is_finished {
            return;
        }
        let client = self.client.clone();
        let params = std::mem::take(&mut self.params);
        spawn_background_task(async move {
            timeout(CANCEL_TIMEOUT, client.send_request("tasks/cancel", params)).await
        });
    }
}
