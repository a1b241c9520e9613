//! Reads and writes newline-delimited JSON-RPC on stdin and stdout.

use futures_util::{Stream, StreamExt, stream};
use gateway_core::RawJson;
use gateway_protocol::{
    self as protocol, JsonRpcPayload, Message, MessageError, RpcError,
    framing::{Frame, LineCodec, replace_line_breaks},
};
use tokio::{io::AsyncWriteExt, sync::mpsc, task::JoinHandle};
use tokio_util::codec::FramedRead;

/// Senders wait beyond this, which bounds the memory for a client that stops reading.
const OUTPUT_QUEUE_CAPACITY: usize = 64;

#[derive(Clone)]
pub struct StdoutWriter {
    line_sender: mpsc::Sender<String>,
    /// Collects the responses of a batch.
    batch_sender: Option<mpsc::UnboundedSender<String>>,
}

impl StdoutWriter {
    /// The returned task ends when all clones are dropped and the queue is written.
    pub fn open() -> (Self, JoinHandle<()>) {
        let (sender, mut messages) = mpsc::channel(OUTPUT_QUEUE_CAPACITY);
        let writer = tokio::spawn(async move {
            let mut stdout = tokio::io::stdout();
            let mut batch = Vec::new();
            while messages.recv_many(&mut batch, OUTPUT_QUEUE_CAPACITY).await > 0 {
                let text: String =
                    batch.drain(..).map(|message| replace_line_breaks(message) + "\n").collect();
                if stdout.write_all(text.as_bytes()).await.and(stdout.flush().await).is_err() {
                    return;
                }
            }
        });
        (Self { line_sender: sender, batch_sender: None }, writer)
    }

    /// Returns the messages of `payload` and the writer for their responses. Batch responses are
    /// buffered until all clones of that writer are dropped.
    pub fn split_payload(
        &self,
        payload: Result<JsonRpcPayload, MessageError>,
    ) -> (Vec<Result<Message, MessageError>>, Self) {
        let is_batch = matches!(payload, Ok(JsonRpcPayload::Batch(_)));
        let messages = JsonRpcPayload::flatten(payload).map(recover_invalid_response).collect();
        if !is_batch {
            return (messages, self.clone());
        }
        let output = self.clone();
        let (batch, mut responses) = mpsc::unbounded_channel::<String>();
        tokio::spawn(async move {
            let batch_responses: Vec<_> =
                stream::poll_fn(|cx| responses.poll_recv(cx)).collect().await;
            if !batch_responses.is_empty() {
                output.send_message(format!("[{}]", batch_responses.join(","))).await;
            }
        });
        (messages, Self { batch_sender: Some(batch), ..self.clone() })
    }

    pub async fn send_message(&self, message: String) {
        let _ = self.line_sender.send(message).await;
    }

    pub async fn send_response(&self, response: String) {
        match &self.batch_sender {
            Some(batch) => drop(batch.send(response)),
            None => self.send_message(response).await,
        }
    }

    pub async fn send_error(&self, id: &RawJson, error: &RpcError) {
        self.send_response(protocol::serialize_response(id, Err(error))).await;
    }
}

/// An invalid response gets no reply, because the client could mistake that for the response to
/// its own request.
fn recover_invalid_response(
    message: Result<Message, MessageError>,
) -> Result<Message, MessageError> {
    message.or_else(|error| error.to_error_response().ok_or(error))
}

pub fn read_stdin_payloads(
    max_bytes: usize,
) -> impl Stream<Item = Result<JsonRpcPayload, MessageError>> + Unpin {
    let frames = FramedRead::with_capacity(tokio::io::stdin(), LineCodec::new(max_bytes), 64 << 10);
    frames.filter_map(|frame| std::future::ready(frame.ok())).map(move |frame| match frame {
        Frame::Line(line) => JsonRpcPayload::parse_from_client(line),
        Frame::TooLong { envelope } => Err(MessageError::from_oversized(envelope, max_bytes)),
    })
}
