//! A server's request for elicitation, sampling or roots, independent of the protocol mode.

use std::sync::Arc;

use gateway_base::time::Millis;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{ErrorCode, RawObject, RpcError};

pub type InputResponse = Result<RawObject, RpcError>;

/// The input requests that a server sent together.
#[derive(Clone, Default)]
pub struct InputRequestBatch {
    pub requests: Vec<InputRequest>,
    /// The other members of a modern server's `input_required` result.
    pub extra_fields: RawObject,
}

impl From<Vec<InputRequest>> for InputRequestBatch {
    fn from(requests: Vec<InputRequest>) -> Self {
        Self { requests, extra_fields: RawObject::new() }
    }
}

/// All clones share one response, and the first is used. If all are dropped, it is rejected.
#[derive(Clone)]
pub struct InputRequest {
    /// Unique among the call's open input requests.
    pub key: String,
    /// Its `method` and `params`.
    pub request: RawObject,
    response_sender: Arc<Mutex<Option<oneshot::Sender<InputResponse>>>>,
    closed: CancellationToken,
}

/// The receiving end of a response. Dropping it withdraws the input request.
pub struct PendingInput {
    response_receiver: oneshot::Receiver<InputResponse>,
    _close_guard: DropGuard,
}

impl InputRequest {
    pub fn new(key: String, request: RawObject) -> (Self, PendingInput) {
        let (sender, response) = oneshot::channel();
        let closed = CancellationToken::new();
        let pending_input =
            PendingInput { response_receiver: response, _close_guard: closed.clone().drop_guard() };
        (
            Self { key, request, response_sender: Arc::new(Some(sender).into()), closed },
            pending_input,
        )
    }

    pub fn send_response(&self, response: InputResponse) {
        if let Some(sender) = self.response_sender.lock().take() {
            let _ = sender.send(response);
        }
        self.closed.cancel();
    }

    pub fn reject(&self, reason: &str) {
        self.send_response(Err(RpcError::new(ErrorCode::INTERNAL_ERROR, reason)));
    }

    /// True until it has a response or is withdrawn.
    pub fn is_open(&self) -> bool {
        !self.closed.is_cancelled()
    }

    /// The token is cancelled when the request closes, and does not keep it open.
    pub fn get_close_token(&self) -> CancellationToken {
        self.closed.clone()
    }
}

impl PendingInput {
    pub async fn wait_for_response(mut self, limit: Millis) -> InputResponse {
        let reason = match tokio::time::timeout(limit.get(), &mut self.response_receiver).await {
            Ok(Ok(response)) => return response,
            Ok(Err(_)) => "The client has gone, or is not reading.".into(),
            Err(_) => format!("The client did not answer within {limit} (`input_timeout_ms`)."),
        };
        Err(RpcError::new(ErrorCode::INTERNAL_ERROR, reason))
    }
}
