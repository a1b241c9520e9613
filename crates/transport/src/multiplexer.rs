//! Concurrent requests on one connection: matching responses to requests, cancelling dropped
//! requests, and dispatching the server's own messages.

use std::{collections::HashMap, sync::Arc, time::Duration};

use gateway_base::FastHashBuilder;
use gateway_protocol::{
    CANCELLED_METHOD, Message, MessageError, MessageKind, RawJson, RawObject,
    call::{CallError, CallResult, get_result_size},
    serialize_notification, serialize_response,
};
use gateway_scheduler::{
    LARGE_PAYLOAD_BYTES, Permit, Resource, Share, hold_reservation, offload_if_large,
};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::{ServerRequestReply, TransportHandler, UpstreamRequest};

/// Limits the sending of a short message that has no response.
pub(crate) const NOTIFICATION_TIMEOUT: Duration = Duration::from_secs(3);
/// Limits the sending of a client's input response, which may be large.
const INPUT_RESPONSE_TIMEOUT: Duration = Duration::from_mins(1);

/// The outbound half of a transport.
pub(crate) trait MessageWriter: Send + Sync + 'static {
    /// Sends a notification or response. It is discarded on an error or after `timeout`.
    fn write_message(&self, message: String, timeout: Duration) -> impl Future<Output = ()> + Send;

    /// Must not block, since a destructor calls it.
    fn write_cancellation(self: &Arc<Self>, message: String) {
        let writer = self.clone();
        spawn_background_task(async move {
            writer.write_message(message, NOTIFICATION_TIMEOUT).await;
        });
    }

    /// Returns `true` if the request was still queued, and so will never reach the server.
    fn withdraw_request(&self, _id: u64) -> bool {
        false
    }
}

pub(crate) struct Multiplexer<W> {
    pub writer: Arc<W>,
    pub handler: Arc<dyn TransportHandler>,
    /// Set when the server has exited, so that its last responses are delivered without waiting.
    pub drain_token: CancellationToken,
    state: Mutex<MultiplexerState>,
}

#[derive(Default)]
struct MultiplexerState {
    pending_requests: HashMap<u64, PendingRequest, FastHashBuilder>,
    close_reason: Option<String>,
}

struct PendingRequest {
    sender: oneshot::Sender<ReceivedResponse>,
    /// Of the user who sent the request.
    share: Option<Share>,
}

struct ReceivedResponse {
    result: CallResult,
    reservation: Option<Permit>,
}

impl PendingRequest {
    /// A large `result` waits for its user's limit on bytes in flight. The stream is not read
    /// meanwhile, which slows the server down to the pace of the client.
    async fn deliver_result(mut self, result: CallResult, drain_token: &CancellationToken) {
        let size = get_result_size(&result);
        let reservation = match self.share.filter(|_| size >= LARGE_PAYLOAD_BYTES) {
            Some(share) => tokio::select! {
                permit = share.acquire(Resource::ResponseBytes, size) => Some(permit),
                () = drain_token.cancelled() => None,
                () = self.sender.closed() => return,
            },
            None => None,
        };
        let _ = self.sender.send(ReceivedResponse { result, reservation });
    }
}

impl<W: MessageWriter> Multiplexer<W> {
    pub fn new(writer: W, handler: Arc<dyn TransportHandler>) -> Self {
        Self {
            writer: Arc::new(writer),
            handler,
            drain_token: CancellationToken::new(),
            state: Mutex::default(),
        }
    }

    /// Registers a request whose response arrives on a shared stream. Call it before sending.
    pub fn register_request(
        &self,
        request: &UpstreamRequest<'_>,
    ) -> Result<PendingResponse<'_, W>, CallError> {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.state.lock();
        if let Some(reason) = &state.close_reason {
            return Err(CallError::NotRun(reason.clone()));
        }
        state
            .pending_requests
            .insert(request.id, PendingRequest { sender, share: Share::get_current() });
        let mut guard = self.create_cancel_guard(request);
        guard.is_registered = true;
        Ok(PendingResponse { receiver, guard })
    }

    /// A request with its own response stream needs only this guard, and no registration.
    pub fn create_cancel_guard(&self, request: &UpstreamRequest<'_>) -> CancelOnDrop<'_, W> {
        CancelOnDrop {
            multiplexer: self,
            id: request.id,
            is_cancellable: request.is_cancellable(),
            is_registered: false,
        }
    }

    /// Fails all pending and future requests with `reason`.
    pub fn close(&self, reason: String) {
        let mut state = self.state.lock();
        state.close_reason.get_or_insert(reason);
        state.pending_requests.clear();
    }

    /// Dispatches one message from the server. `stream_owner` is the request on whose own stream it
    /// arrived. Returns the result if `message` is the response to that request.
    pub async fn dispatch_message(
        &self,
        message: Result<Message, MessageError>,
        stream_owner: Option<&UpstreamRequest<'_>>,
    ) -> Option<CallResult> {
        let call_id = stream_owner.and_then(|request| request.call_id);
        let reply = match message {
            Ok(Message::Response { id, result }) => {
                return self
                    .route_response(&id, result.map_err(CallError::Rpc), stream_owner)
                    .await;
            }
            Ok(Message::Notification { method, params }) => {
                self.handler.handle_notification(method, params, call_id);
                return None;
            }
            Ok(Message::Request { id, method, params }) => {
                self.handler.handle_request(id, &method, params, call_id)
            }
            Err(MessageError { envelope, .. })
                if !envelope.is_json_rpc || envelope.id.is_null() =>
            {
                return None;
            }
            Err(MessageError { envelope, error }) => match envelope.kind {
                MessageKind::Request => {
                    ServerRequestReply::Immediate(serialize_response(&envelope.id, Err(&error)))
                }
                // A JavaScript server omits `result` when its handler returns `undefined`.
                MessageKind::Response | MessageKind::Unknown => {
                    let cause = format!("its response could not be read: {}", error.get_message());
                    let result = Err(CallError::Unknown(cause));
                    return self.route_response(&envelope.id, result, stream_owner).await;
                }
            },
        };
        self.send_reply(reply).await;
        None
    }

    async fn route_response(
        &self,
        id: &RawJson,
        result: CallResult,
        stream_owner: Option<&UpstreamRequest<'_>>,
    ) -> Option<CallResult> {
        let id: u64 = id.decode()?;
        if stream_owner.is_some_and(|request| request.id == id) {
            return Some(result);
        }
        let request = self.state.lock().pending_requests.remove(&id)?;
        request.deliver_result(result, &self.drain_token).await;
        None
    }

    async fn send_reply(&self, reply: ServerRequestReply) {
        match reply {
            ServerRequestReply::Immediate(response) => {
                self.writer.write_message(response, NOTIFICATION_TIMEOUT).await;
            }
            ServerRequestReply::Deferred(response) => {
                let writer = self.writer.clone();
                tokio::spawn(async move {
                    if let Some(response) = response.await {
                        writer.write_message(response, INPUT_RESPONSE_TIMEOUT).await;
                    }
                });
            }
        }
    }

    fn create_close_error(&self, id: u64) -> CallError {
        let reason = self.state.lock().close_reason.clone().unwrap_or_default();
        if self.writer.withdraw_request(id) {
            CallError::NotRun(reason)
        } else {
            CallError::Unknown(reason)
        }
    }
}

/// A registered request. Dropping it before the response arrives cancels the request.
pub(crate) struct PendingResponse<'a, W: MessageWriter> {
    receiver: oneshot::Receiver<ReceivedResponse>,
    guard: CancelOnDrop<'a, W>,
}

impl<W: MessageWriter> PendingResponse<'_, W> {
    pub async fn wait_for_result(self) -> CallResult {
        let Self { receiver, guard } = self;
        let result = match receiver.await {
            Ok(ReceivedResponse { result, reservation }) => {
                if let Some(permit) = reservation {
                    hold_reservation(permit);
                }
                result
            }
            Err(_) => Err(guard.multiplexer.create_close_error(guard.id)),
        };
        guard.disarm();
        offload_if_large(get_result_size(&result)).await;
        result
    }
}

/// Withdraws a queued request, or sends `notifications/cancelled` for one that was sent.
pub(crate) struct CancelOnDrop<'a, W: MessageWriter> {
    multiplexer: &'a Multiplexer<W>,
    id: u64,
    is_cancellable: bool,
    is_registered: bool,
}

impl<W: MessageWriter> CancelOnDrop<'_, W> {
    pub fn disarm(self) {
        std::mem::forget(self);
    }
}

impl<W: MessageWriter> Drop for CancelOnDrop<'_, W> {
    fn drop(&mut self) {
        let Multiplexer { writer, state, .. } = self.multiplexer;
        let is_pending =
            !self.is_registered || state.lock().pending_requests.remove(&self.id).is_some();
        let was_sent = !writer.withdraw_request(self.id);
        if is_pending && was_sent && self.is_cancellable {
            let params = RawObject::new().with_member("requestId", self.id);
            writer.write_cancellation(serialize_notification(CANCELLED_METHOD, &params));
        }
    }
}

/// Spawns `future` from a destructor, unless the runtime has shut down.
pub fn spawn_background_task(future: impl Future<Output: Send> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(future);
    }
}
