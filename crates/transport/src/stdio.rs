//! The stdio transport: newline-delimited messages on a pair of pipes.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, future::BoxFuture};
use gateway_protocol::{
    JsonRpcPayload, MAX_RESPONSE_DEPTH, MessageError, RawObject,
    call::CallResult,
    framing::{Frame, LineCodec, replace_line_breaks},
    serialize_notification,
};
use gateway_scheduler::{Share, offload_if_large, poll_offload};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    sync::Notify,
};
use tokio_util::codec::FramedRead;

use crate::{
    TransportHandler, UpstreamRequest,
    multiplexer::{MessageWriter, Multiplexer},
};

/// The default capacity of a pipe. Queued messages are joined into writes of up to this size.
const PIPE_CAPACITY_BYTES: usize = 64 << 10;
const MAX_RELAY_THREAD_BUFFER_BYTES: usize = 4 << 20;
/// After the process has exited, one of its descendants may keep the pipe open.
const DRAIN_IDLE_TIMEOUT: Duration = Duration::from_millis(500);
/// Responses and notifications are discarded while this many bytes of them are queued.
const MAX_QUEUED_NOTIFICATION_BYTES: usize = 4 << 20;

/// The owner of the process runs the two loops, and calls [`Self::close`] after it has exited.
pub struct StdioSession {
    multiplexer: Multiplexer<WriteQueue>,
    server_name: String,
    max_message_bytes: usize,
}

impl StdioSession {
    pub fn new(
        server_name: String,
        max_message_bytes: usize,
        handler: Arc<dyn TransportHandler>,
    ) -> Self {
        let multiplexer = Multiplexer::new(WriteQueue::default(), handler);
        Self { multiplexer, server_name, max_message_bytes }
    }

    pub fn send_request<'a>(&'a self, request: UpstreamRequest<'a>) -> BoxFuture<'a, CallResult> {
        Box::pin(async move {
            let response = self.multiplexer.register_request(&request)?;
            self.multiplexer.writer.enqueue_request(request);
            response.wait_for_result().await
        })
    }

    pub fn send_notification(&self, method: &str, params: &RawObject) {
        self.multiplexer.writer.enqueue_notification(serialize_notification(method, params));
    }

    /// Makes the read loop deliver what the exited process has written, and then return.
    pub fn start_draining(&self) {
        self.multiplexer.drain_token.cancel();
    }

    /// Fails all pending and future requests with `reason`.
    pub fn close(&self, reason: String) {
        self.multiplexer.close(reason);
    }

    /// Returns when a write fails.
    pub async fn run_write_loop(self: Arc<Self>, mut stdin: impl AsyncWrite + Unpin) {
        let queue = &self.multiplexer.writer;
        loop {
            let batch = queue.take_batch();
            if batch.text.is_empty() {
                queue.write_requested.notified().await;
                // Lets other ready tasks enqueue first, so that their requests share one write.
                tokio::task::yield_now().await;
                continue;
            }
            let Ok(written_bytes) = stdin.write(batch.text.as_bytes()).await else {
                queue.mark_unsent(batch.request_ids);
                return;
            };
            if stdin.write_all(&batch.text.as_bytes()[written_bytes..]).await.is_err() {
                return;
            }
        }
    }

    /// Returns at the end of `stdout`, or when a read fails.
    pub async fn run_read_loop(self: Arc<Self>, stdout: impl AsyncRead + Send + Unpin + 'static) {
        Share::get_unlimited().schedule(self.read_messages(stdout)).await;
    }

    async fn read_messages(self: Arc<Self>, stdout: impl AsyncRead + Unpin) {
        let codec = LineCodec::new(self.max_message_bytes);
        let mut frames = FramedRead::with_capacity(stdout, codec, PIPE_CAPACITY_BYTES);
        let mut invalid_line_count = 0;
        let drain_token = &self.multiplexer.drain_token;
        let wait_until_drained = || async move {
            drain_token.cancelled().await;
            tokio::time::sleep(DRAIN_IDLE_TIMEOUT).await;
        };
        while let Some(Ok(frame)) = tokio::select! {
            biased;
            frame = poll_fn(|cx| poll_frame(&mut frames, cx)) => frame,
            () = wait_until_drained() => None,
        } {
            // One read can contain thousands of lines, so yield to other tasks between them.
            tokio::task::coop::consume_budget().await;
            let payload = match frame {
                Frame::Line(line) => {
                    offload_if_large(line.len()).await;
                    self.parse_line(line, &mut invalid_line_count)
                }
                Frame::TooLong { envelope } => {
                    tracing::warn!(
                        server = self.server_name,
                        limit = self.max_message_bytes,
                        "skipped a line over max_message_bytes"
                    );
                    Err(MessageError::from_oversized(envelope, self.max_message_bytes))
                }
            };
            for message in JsonRpcPayload::flatten(payload) {
                self.multiplexer.dispatch_message(message, None).await;
            }
        }
    }

    fn parse_line(
        &self,
        line: Bytes,
        invalid_line_count: &mut u64,
    ) -> Result<JsonRpcPayload, MessageError> {
        let payload = JsonRpcPayload::parse(line.clone(), MAX_RESPONSE_DEPTH);
        if payload.is_err() {
            *invalid_line_count += 1;
            if invalid_line_count.is_power_of_two() {
                tracing::warn!(
                    server = self.server_name,
                    skipped_lines = *invalid_line_count,
                    line = self.multiplexer.handler.sanitize_output(&line),
                    "stdout is not JSON-RPC"
                );
            }
        }
        payload
    }
}

/// Growing a long buffer copies it, and skipping an oversized line scans it.
fn poll_frame(
    frames: &mut FramedRead<impl AsyncRead + Unpin, LineCodec>,
    cx: &mut Context<'_>,
) -> Poll<Option<io::Result<Frame>>> {
    if frames.read_buffer().len() > MAX_RELAY_THREAD_BUFFER_BYTES {
        ready!(poll_offload(cx));
    }
    frames.poll_next_unpin(cx)
}

/// The lines that have not been written yet. A request in this queue has not run.
#[derive(Default)]
struct WriteQueue {
    state: Mutex<WriteQueueState>,
    write_requested: Notify,
}

#[derive(Default)]
struct WriteQueueState {
    lines: VecDeque<QueuedLine>,
    /// The total length of the lines without a `request_id`.
    notification_bytes: usize,
}

struct QueuedLine {
    request_id: Option<u64>,
    text: String,
}

#[derive(Default)]
struct WriteBatch {
    text: String,
    request_ids: Vec<u64>,
}

impl WriteQueue {
    fn enqueue_request(&self, request: UpstreamRequest<'_>) {
        let text = replace_line_breaks(request.to_json_string());
        self.state.lock().lines.push_back(QueuedLine { request_id: Some(request.id), text });
        self.write_requested.notify_one();
    }

    fn enqueue_notification(&self, message: String) {
        let text = replace_line_breaks(message);
        let mut state = self.state.lock();
        if state.notification_bytes < MAX_QUEUED_NOTIFICATION_BYTES {
            state.notification_bytes += text.len();
            state.lines.push_back(QueuedLine { request_id: None, text });
            self.write_requested.notify_one();
        }
    }

    fn take_batch(&self) -> WriteBatch {
        let mut state = self.state.lock();
        let mut batch = WriteBatch::default();
        while let Some(line) = state.lines.pop_front_if(|line| {
            batch.text.is_empty() || batch.text.len() + line.text.len() < PIPE_CAPACITY_BYTES
        }) {
            match line.request_id {
                Some(id) => batch.request_ids.push(id),
                None => state.notification_bytes -= line.text.len(),
            }
            if batch.text.is_empty() {
                batch.text = line.text;
            } else {
                batch.text.push_str(&line.text);
            }
            batch.text.push('\n');
        }
        batch
    }

    /// Requeues the ids of a batch of which no byte was written, so that they fail as not run.
    fn mark_unsent(&self, request_ids: Vec<u64>) {
        let mut state = self.state.lock();
        for id in request_ids {
            state.lines.push_front(QueuedLine { request_id: Some(id), text: String::new() });
        }
    }
}

impl MessageWriter for WriteQueue {
    fn write_message(&self, message: String, _: Duration) -> impl Future<Output = ()> + Send {
        self.enqueue_notification(message);
        std::future::ready(())
    }

    /// A cancellation precedes the queued requests, and is never discarded.
    fn write_cancellation(self: &Arc<Self>, message: String) {
        let mut state = self.state.lock();
        state.notification_bytes += message.len();
        state.lines.push_front(QueuedLine { request_id: None, text: message });
        self.write_requested.notify_one();
    }

    fn withdraw_request(&self, id: u64) -> bool {
        let mut state = self.state.lock();
        let index = state.lines.iter().position(|line| line.request_id == Some(id));
        index.and_then(|index| state.lines.remove(index)).is_some()
    }
}
