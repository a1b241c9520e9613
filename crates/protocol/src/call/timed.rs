//! A call with a timer that is paused while an input request is open.

use std::{pin::pin, time::Duration};

use tokio::time::{Instant, sleep_until};

use super::{Call, CallEvent, CallResult, CallUpdate, EventSender, InputRequest};
use crate::RawObject;

pub struct TimedCall {
    pub call: Call,
    /// The start time, advanced by the time spent waiting for input.
    pub started_at: Instant,
    pub progress: Option<RawObject>,
    /// Some may have closed since the last poll.
    pub input_requests: Vec<InputRequest>,
    pub is_upstream_task: bool,
    emitter: EventSender,
    paused_at: Instant,
}

impl TimedCall {
    /// The call's events are forwarded to `emitter`.
    pub fn new(call: Call, emitter: EventSender) -> Self {
        let start_time = Instant::now();
        let waiting_since = start_time;
        Self {
            call,
            started_at: start_time,
            progress: None,
            input_requests: Vec::new(),
            is_upstream_task: false,
            emitter,
            paused_at: waiting_since,
        }
    }

    /// Returns `None` if the call's active time reaches `limit` first. Cancel safe.
    pub async fn run_with_timeout(&mut self, limit: Duration) -> Option<CallResult> {
        self.run_until(limit, |_| false).await
    }

    /// Also returns `None` as soon as `should_stop` is true.
    pub async fn run_until(
        &mut self,
        limit: Duration,
        should_stop: impl Fn(&Self) -> bool,
    ) -> Option<CallResult> {
        while !should_stop(self) {
            let deadline = self.started_at + limit;
            let close_token = self.input_requests.last().map(InputRequest::get_close_token);
            let timer = pin!(async {
                match &close_token {
                    Some(close_token) => close_token.cancelled().await,
                    None => sleep_until(deadline).await,
                }
            });
            let update = tokio::select! {
                biased;
                update = self.call.next() => Some(update),
                () = timer => None,
            };
            match update {
                Some(CallUpdate::Done(result)) => return Some(result),
                Some(CallUpdate::Event(event)) => self.forward_event(event),
                None => {}
            }
            if self.input_requests.is_empty() && Instant::now() >= deadline {
                break;
            }
            if self.input_requests.extract_if(.., |request| !request.is_open()).count() > 0
                && self.input_requests.is_empty()
            {
                self.started_at += self.paused_at.elapsed();
            }
        }
        None
    }

    fn forward_event(&mut self, event: CallEvent) {
        match &event {
            CallEvent::Progress(progress) => self.progress = Some(progress.clone()),
            CallEvent::TaskCreated => self.is_upstream_task = true,
            CallEvent::InputRequired(batch) => {
                if self.input_requests.is_empty() {
                    self.paused_at = Instant::now();
                }
                self.input_requests.extend(batch.requests.iter().cloned());
            }
            CallEvent::Notification { .. } => {}
        }
        self.emitter.emit(event);
    }
}

#[cfg(test)]
mod tests {
    use gateway_base::time::Millis;
    use tokio::time::sleep;

    use super::*;
    use crate::call::EventReceiver;

    #[tokio::test(start_paused = true)]
    async fn timeout_excludes_time_waiting_for_input() {
        let second = Duration::from_secs(1);
        let call = Call::with_events(|emitter| async move {
            sleep(2 * second).await;
            let (request, pending_input) = InputRequest::new("q".into(), RawObject::new());
            emitter.emit(CallEvent::InputRequired(vec![request].into()));
            assert!(pending_input.wait_for_response(Millis(100_000)).await.is_err());
            std::future::pending().await
        });
        let start_time = Instant::now();
        let (emitter, _events) = EventReceiver::channel();
        assert!(TimedCall::new(call, emitter).run_with_timeout(5 * second).await.is_none());
        assert_eq!(start_time.elapsed().as_secs(), 105);
    }
}
