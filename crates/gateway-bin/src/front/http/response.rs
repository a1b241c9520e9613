//! The HTTP response to a request: JSON if its result is the first message and arrives within
//! `SSE_KEEP_ALIVE_INTERVAL`, and otherwise an SSE stream.

use std::time::Duration;

use axum::response::{
    IntoResponse, Response,
    sse::{Event, KeepAlive, Sse},
};
use futures_util::{Stream, StreamExt, stream};
use gateway_auth::build_json_response;
use gateway_protocol::{ErrorCode, framing::replace_line_breaks};
use gateway_scheduler::{LARGE_PAYLOAD_BYTES, Permit, Share, offload_if_large, take_reservation};
use http::StatusCode;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};
use tokio_util::task::TaskTracker;

use super::body::attach_permit;
use crate::front::{OutgoingMessage, RequestExchange, sessions::CancellationHandle};

/// SSE comments at this interval keep proxies from timing out a slow call.
const SSE_KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);
/// The responses to a batch are streamed once this many bytes of them are waiting.
const MAX_BUFFERED_BATCH_BYTES: usize = 16 << 20;

/// A message whose reservation lasts until its client has read it.
pub struct ReservedMessage {
    message: OutgoingMessage,
    reservation: Option<Permit>,
}

/// An exchange that is owned by its HTTP request.
pub struct PendingResponse {
    pub exchange: Option<RequestExchange>,
    pub cancellation: Option<CancellationHandle>,
    /// Set if the call must continue after the client disconnects.
    pub detached_tasks: Option<TaskTracker>,
    pub share: Share,
}

impl PendingResponse {
    /// Returns `None` after the response, or once the client has cancelled the request.
    async fn next(&mut self) -> Option<ReservedMessage> {
        let exchange = self.exchange.as_mut()?;
        let message = exchange.next_unless_cancelled(self.cancellation.as_ref()).await;
        if !matches!(message, Some(OutgoingMessage::Interim(_))) {
            self.exchange = None;
            self.cancellation = None;
        }
        let message = message?;
        // A short interim message may precede the result that the reservation is for.
        let is_large = message.as_text().len() >= LARGE_PAYLOAD_BYTES;
        let reservation = if is_large { take_reservation() } else { None };
        Some(ReservedMessage { message, reservation })
    }

    pub async fn into_http_response(mut self, is_modern: bool) -> Response {
        let first_message = match tokio::time::timeout(SSE_KEEP_ALIVE_INTERVAL, self.next()).await {
            Ok(Some(ReservedMessage {
                message: OutgoingMessage::Response(body, code),
                reservation,
            })) => {
                return build_json_response(
                    code.filter(|_| is_modern).map_or(StatusCode::OK, get_modern_http_status),
                    attach_permit(body.into_bytes(), reservation),
                );
            }
            other => other.ok().flatten(),
        };
        build_sse_response(
            self.share.clone(),
            stream::iter(first_message).chain(self.into_message_stream()),
        )
    }

    /// Ends like a disconnected request when the receiver is dropped.
    async fn forward_messages(mut self, sender: mpsc::Sender<ReservedMessage>) {
        loop {
            let message = tokio::select! {
                message = self.next() => message,
                () = sender.closed() => None,
            };
            let Some(message) = message else { return };
            if sender.send(message).await.is_err() {
                return;
            }
        }
    }

    pub fn into_message_stream(self) -> impl Stream<Item = ReservedMessage> {
        stream::unfold(self, |mut pending| async { Some((pending.next().await?, pending)) })
    }
}

/// Responds with one JSON array, unless a call is slow or sends an interim message, or the
/// responses are large.
pub async fn respond_to_batch(
    share: Share,
    error_responses: Vec<String>,
    pending_responses: Vec<PendingResponse>,
) -> Response {
    if error_responses.is_empty() && pending_responses.is_empty() {
        return StatusCode::ACCEPTED.into_response();
    }
    // Each request has its own task and reservation. So a client that stops reading one response
    // cannot suspend another request while that holds a store connection.
    let (sender, mut receiver) = mpsc::channel(1);
    for pending in pending_responses {
        tokio::spawn(share.clone().schedule(pending.forward_messages(sender.clone())));
    }
    drop(sender);
    let mut messages = stream::poll_fn(move |cx| receiver.poll_recv(cx));
    let mut buffered_messages: Vec<_> = error_responses
        .into_iter()
        .map(|text| OutgoingMessage::Response(text, None))
        .map(|message| ReservedMessage { message, reservation: None })
        .collect();
    let mut buffered_bytes = 0;
    let deadline = Instant::now() + SSE_KEEP_ALIVE_INTERVAL;
    while let Ok(next_message) = timeout_at(deadline, messages.next()).await {
        let Some(reserved) = next_message else {
            if buffered_messages.is_empty() {
                break;
            }
            offload_if_large(buffered_bytes).await;
            return build_batch_response(buffered_messages);
        };
        let is_interim = matches!(reserved.message, OutgoingMessage::Interim(_));
        buffered_bytes += reserved.message.as_text().len();
        buffered_messages.push(reserved);
        if is_interim || buffered_bytes > MAX_BUFFERED_BATCH_BYTES {
            break;
        }
    }
    build_sse_response(share, stream::iter(buffered_messages).chain(messages))
}

fn build_batch_response(responses: Vec<ReservedMessage>) -> Response {
    let texts: Vec<_> = responses.iter().map(|reserved| reserved.message.as_text()).collect();
    let body = format!("[{}]", texts.join(","));
    let reservations = responses.into_iter().filter_map(|reserved| reserved.reservation);
    let reservation = reservations.reduce(Permit::merge);
    build_json_response(StatusCode::OK, attach_permit(body.into_bytes(), reservation))
}

pub fn build_sse_response(
    share: Share,
    messages: impl Stream<Item = ReservedMessage> + Send + 'static,
) -> Response {
    let events = messages.flat_map(|ReservedMessage { message, reservation }| {
        let event = async move {
            let (OutgoingMessage::Interim(text) | OutgoingMessage::Response(text, _)) = message;
            offload_if_large(text.len()).await;
            Ok::<_, !>(Event::default().event("message").data(replace_line_breaks(text)))
        };
        // hyper polls again, and so ends this stream, only when it has written most of the event.
        stream::once(event).inspect(move |_| {
            let _reservation = &reservation;
        })
    });
    let events = share.schedule_stream(events);
    // Some clients and proxies wait for the first bytes of the body.
    let initial_comment = stream::iter([Ok(Event::default().comment(""))]);
    let no_buffering_headers =
        [("x-accel-buffering", "no"), ("cache-control", "no-cache, no-transform")];
    (
        no_buffering_headers,
        Sse::new(initial_comment.chain(events))
            .keep_alive(KeepAlive::new().interval(SSE_KEEP_ALIVE_INTERVAL)),
    )
        .into_response()
}

impl Drop for PendingResponse {
    fn drop(&mut self) {
        if let (Some(mut exchange), Some(tracker)) = (self.exchange.take(), &self.detached_tasks)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            exchange.disconnect();
            let mut detached = PendingResponse {
                exchange: Some(exchange),
                cancellation: self.cancellation.take(),
                detached_tasks: None,
                share: self.share.clone(),
            };
            let drain = async move { while detached.next().await.is_some() {} };
            tracker.spawn_on(self.share.clone().schedule(drain), &runtime);
        }
    }
}

fn get_modern_http_status(code: ErrorCode) -> StatusCode {
    match code {
        ErrorCode::METHOD_NOT_FOUND => StatusCode::NOT_FOUND,
        ErrorCode::MISSING_REQUIRED_CLIENT_CAPABILITY | ErrorCode::HEADER_MISMATCH => {
            StatusCode::BAD_REQUEST
        }
        _ => StatusCode::OK,
    }
}
