//! A call as an object: it emits events, ends with one result, and is cancelled on drop.
//!
//! No task is spawned for a call. Its owner polls it, so promotion to a task is a move.

mod events;
mod input;
mod timed;

use std::{
    fmt,
    task::{Context, Poll},
};

pub use events::{CallEvent, EventReceiver, EventSender};
use futures_util::{FutureExt, future::BoxFuture};
use gateway_base::time::Millis;
use gateway_scheduler::{LARGE_PAYLOAD_BYTES, Share, offload_if_large, poll_offload};
pub use input::{InputRequest, InputRequestBatch, InputResponse, PendingInput};
pub use timed::TimedCall;

use crate::{ErrorCode, RawObject, RpcError, build_error_result};

pub type CallResult = Result<RawObject, CallError>;

/// The approximate length of `result` as JSON.
pub fn get_result_size(result: &CallResult) -> usize {
    match result {
        Ok(result) => result.size_hint(),
        Err(CallError::Rpc(RpcError(error))) => error.as_text().len(),
        Err(CallError::NotRun(cause) | CallError::Unknown(cause)) => cause.len(),
    }
}

/// Why a call has no result. The variants differ in whether it is safe to try again.
#[derive(Clone, Debug, PartialEq)]
pub enum CallError {
    /// A JSON-RPC error from the server or the gateway.
    Rpc(RpcError),
    /// The call provably did not reach the tool.
    NotRun(String),
    /// The call was sent, and no valid response was received.
    Unknown(String),
}

impl CallError {
    pub fn from_timeout(setting: &str, limit: Millis) -> Self {
        Self::Unknown(format!("it was cancelled after {limit} without an answer (`{setting}`)"))
    }

    /// For a follow-up request of a call that has already started, where `NotRun` would be false.
    pub fn into_unknown_outcome(self) -> Self {
        match self {
            Self::NotRun(cause) => Self::Unknown(cause),
            other => other,
        }
    }

    /// Prefixes the cause with the name of `server`.
    pub fn with_server_name(self, server: &str) -> Self {
        match self {
            Self::NotRun(cause) => Self::NotRun(format!("server `{server}`: {cause}")),
            Self::Unknown(cause) => Self::Unknown(format!("server `{server}`: {cause}")),
            rpc_error => rpc_error,
        }
    }

    pub fn into_rpc_error(self) -> RpcError {
        match self {
            Self::Rpc(error) => error,
            other => RpcError::new(ErrorCode::INTERNAL_ERROR, other.to_string()),
        }
    }

    /// For `tools/call`: clients show a tool error to the model, and often hide a protocol error.
    pub fn into_tool_result(self) -> CallResult {
        match self {
            Self::Rpc(_) => Err(self),
            other => Ok(build_error_result(&other.to_string())),
        }
    }

    /// The cause alone, for requests whose effects do not matter.
    pub fn get_cause(&self) -> String {
        match self {
            Self::Rpc(error) => error.get_message(),
            Self::NotRun(cause) | Self::Unknown(cause) => cause.clone(),
        }
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = match self {
            Self::Rpc(_) => "",
            Self::NotRun(_) => "The call did not run: ",
            Self::Unknown(_) => "The outcome is unknown, so check before you repeat the call: ",
        };
        write!(f, "{prefix}{}", self.get_cause())
    }
}

impl From<RpcError> for CallError {
    fn from(error: RpcError) -> Self {
        Self::Rpc(error)
    }
}

pub enum CallUpdate {
    Event(CallEvent),
    Done(CallResult),
}

#[must_use = "a call does nothing unless driven, and dropping it cancels it"]
pub struct Call {
    future: BoxFuture<'static, CallResult>,
    events: Option<EventReceiver>,
    /// Buffered until all earlier events are delivered.
    result: Option<CallResult>,
    is_wait_only: bool,
}

impl Call {
    pub fn new(future: impl Future<Output = CallResult> + Send + 'static) -> Self {
        Self { future: future.boxed(), events: None, result: None, is_wait_only: false }
    }

    pub fn with_events<F>(start: impl FnOnce(EventSender) -> F) -> Self
    where
        F: Future<Output = CallResult> + Send + 'static,
    {
        let (sender, events) = EventReceiver::channel();
        Self { events: Some(events), ..Self::new(start(sender)) }
    }

    pub fn from_result(result: CallResult) -> Self {
        Self::new(std::future::ready(result))
    }

    /// Awaits `prepare`, and then runs the call that it returns.
    pub fn from_deferred(prepare: impl Future<Output = Call> + Send + 'static) -> Self {
        Self::with_events(|sender| async move {
            prepare.await.run_to_completion(|event| sender.emit(event)).await
        })
    }

    /// Marks a call without side effects, which can be dropped when its client disconnects.
    pub fn into_wait_only(self) -> Self {
        Self { is_wait_only: true, ..self }
    }

    pub fn is_wait_only(&self) -> bool {
        self.is_wait_only
    }

    /// Keeps `guard` until the call ends or is dropped.
    pub fn with_guard(self, guard: impl Send + 'static) -> Self {
        self.map(move |result| {
            drop(guard);
            result
        })
    }

    pub fn map(self, transform: impl FnOnce(CallResult) -> CallResult + Send + 'static) -> Self {
        Self { future: self.future.map(transform).boxed(), ..self }
    }

    /// The asynchronous form of [`Self::map`]. Dropping the call cancels `transform` too.
    pub fn then<F>(self, transform: impl FnOnce(CallResult) -> F + Send + 'static) -> Self
    where
        F: Future<Output = CallResult> + Send + 'static,
    {
        let future = async move {
            let result = transform(self.future.await).await;
            // A suspension in `transform` has returned the call to the relay thread.
            offload_if_large(get_result_size(&result)).await;
            result
        };
        Self { future: future.boxed(), ..self }
    }

    /// Gives the call its own reservation of response bytes, which ends with it. It is for a call
    /// whose result is consumed inside the gateway.
    pub fn with_own_reservation(self) -> Self {
        Self { future: Share::get_current_or_unlimited().schedule(self.future).boxed(), ..self }
    }

    /// Returns the next event or the result. It must not be called after the result. Cancel safe.
    pub async fn next(&mut self) -> CallUpdate {
        std::future::poll_fn(|cx| self.poll_next(cx)).await
    }

    /// Polls the call, and buffers its events and its result.
    pub fn poll_completion(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.result.is_none() {
            self.result = Some(std::task::ready!(self.future.poll_unpin(cx)));
        }
        Poll::Ready(())
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<CallUpdate> {
        // Yields periodically, so that many events cannot starve other calls.
        let budget = std::task::ready!(tokio::task::coop::poll_proceed(cx));
        let _ = self.poll_completion(cx);
        if self.result.as_ref().is_some_and(|result| get_result_size(result) >= LARGE_PAYLOAD_BYTES)
        {
            std::task::ready!(poll_offload(cx));
        }
        let event = self.events.as_mut().and_then(|events| events.poll_event(cx));
        let update =
            event.map(CallUpdate::Event).or_else(|| self.result.take().map(CallUpdate::Done));
        let Some(update) = update else { return Poll::Pending };
        budget.made_progress();
        Poll::Ready(update)
    }

    /// Runs the call to completion, and passes each event to `on_event`. Cancel safe.
    pub async fn run_to_completion(&mut self, mut on_event: impl FnMut(CallEvent)) -> CallResult {
        loop {
            match self.next().await {
                CallUpdate::Event(event) => on_event(event),
                CallUpdate::Done(result) => return result,
            }
        }
    }

    pub async fn into_result(mut self) -> CallResult {
        self.run_to_completion(drop).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn events_precede_result_and_queue_is_bounded() {
        let mut call = Call::with_events(|sender| async move {
            for _ in 0..10_000 {
                sender.emit(CallEvent::Progress(RawObject::new()));
            }
            Ok(RawObject::new())
        });
        let mut events = 0;
        assert!(call.run_to_completion(|_| events += 1).await.is_ok());
        assert_eq!(events, events::MAX_QUEUED_EVENTS);
    }
}
