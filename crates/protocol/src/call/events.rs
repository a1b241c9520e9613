//! The events that precede a call's result, and the bounded queue that buffers them.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::InputRequestBatch;
use crate::{RESOURCE_UPDATED_METHOD, RawObject};

/// Past either bound, progress and log messages are dropped.
pub(super) const MAX_QUEUED_EVENTS: usize = 1024;
const MAX_QUEUED_BYTES: usize = 1 << 20;
/// Input requests and change notifications have priority, and this multiple of the capacity.
const PRIORITY_CAPACITY_FACTOR: usize = 8;

#[derive(Clone)]
pub enum CallEvent {
    /// The params of `notifications/progress`. The front end sets the token.
    Progress(RawObject),
    /// Any other notification for the caller.
    Notification { method: String, params: RawObject },
    /// The server needs input from the caller.
    InputRequired(InputRequestBatch),
    /// The server has created a task for the call.
    TaskCreated,
}

impl CallEvent {
    fn estimate_size(&self) -> usize {
        match self {
            Self::Progress(params) => params.size_hint(),
            Self::Notification { method, params } => method.len() + params.size_hint(),
            Self::InputRequired(batch) => {
                batch.requests.iter().map(|input| input.request.size_hint()).sum()
            }
            Self::TaskCreated => 0,
        }
    }

    /// Returns the method and params of a change notification, which is idempotent.
    fn as_change_notification(&self) -> Option<(&str, &RawObject)> {
        let Self::Notification { method, params } = self else { return None };
        (method == RESOURCE_UPDATED_METHOD || method.ends_with("/list_changed"))
            .then_some((method, params))
    }
}

#[derive(Default)]
struct EventChannel {
    queue: Mutex<EventQueue>,
    drained: Notify,
}

#[derive(Default)]
struct EventQueue {
    events: VecDeque<CallEvent>,
    byte_count: usize,
    reader_waker: Option<Waker>,
    is_closed: bool,
}

impl EventQueue {
    fn has_capacity(&self, capacity_factor: usize) -> bool {
        self.events.len() < MAX_QUEUED_EVENTS * capacity_factor
            && self.byte_count < MAX_QUEUED_BYTES * capacity_factor
    }
}

#[derive(Clone)]
pub struct EventSender(Arc<EventChannel>);

impl EventSender {
    /// Never blocks, because one server's reader serves many calls. An input request that is
    /// dropped is rejected.
    pub fn emit(&self, event: CallEvent) {
        let mut queue = self.0.queue.lock();
        let change = event.as_change_notification();
        let has_priority = change.is_some()
            || matches!(event, CallEvent::InputRequired(_) | CallEvent::TaskCreated);
        let is_repeat = change.is_some()
            && queue.events.iter().any(|old| old.as_change_notification() == change);
        if queue.is_closed
            || is_repeat
            || !queue.has_capacity(if has_priority { PRIORITY_CAPACITY_FACTOR } else { 1 })
        {
            return;
        }
        queue.byte_count += event.estimate_size();
        queue.events.push_back(event);
        if let Some(reader) = queue.reader_waker.take() {
            reader.wake();
        }
    }

    /// For a notification that must not be dropped: it waits for a slow reader.
    pub async fn send_notification(&self, method: &str, params: RawObject) {
        loop {
            let drained = self.0.drained.notified();
            if self.0.queue.lock().has_capacity(1) {
                return self.emit(CallEvent::Notification { method: method.into(), params });
            }
            drained.await;
        }
    }
}

pub struct EventReceiver(Arc<EventChannel>);

impl EventReceiver {
    pub fn channel() -> (EventSender, Self) {
        let shared = Arc::<EventChannel>::default();
        (EventSender(shared.clone()), Self(shared))
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> CallEvent {
        std::future::poll_fn(|cx| self.poll_event(cx).map_or(Poll::Pending, Poll::Ready)).await
    }

    /// If the queue is empty, registers the waker for the next event.
    pub(super) fn poll_event(&mut self, cx: &Context<'_>) -> Option<CallEvent> {
        let mut queue = self.0.queue.lock();
        let Some(event) = queue.events.pop_front() else {
            queue.reader_waker = Some(cx.waker().clone());
            return None;
        };
        queue.byte_count -= event.estimate_size();
        self.0.drained.notify_waiters();
        Some(event)
    }
}

impl Drop for EventReceiver {
    fn drop(&mut self) {
        *self.0.queue.lock() = EventQueue { is_closed: true, ..EventQueue::default() };
        self.0.drained.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn queue_is_bounded_in_bytes_and_keeps_change_notifications() {
        let (sender, mut events) = EventReceiver::channel();
        let build_notification = |method: &str, text: &str| CallEvent::Notification {
            method: method.into(),
            params: RawObject::new().with_member("uri", text),
        };
        for _ in 0..100 {
            sender.emit(build_notification(
                "notifications/message",
                &"x".repeat(MAX_QUEUED_BYTES / 2),
            ));
        }
        for uri in ["a", "b", "a", "a"] {
            sender.emit(build_notification(RESOURCE_UPDATED_METHOD, uri));
        }
        let queued: Vec<_> = std::iter::from_fn(|| events.next().now_or_never()).collect();
        let changes = queued
            .iter()
            .filter_map(|event| event.as_change_notification()?.1.decode_member::<String>("uri"));
        assert_eq!((queued.len(), changes.collect::<Vec<_>>()), (4, vec!["a".into(), "b".into()]));
    }
}
