//! The messages between two gateway processes, as length-prefixed JSON.
//!
//! A connection carries one operation at a time: `Begin`, `Accepted`, the operation, its events,
//! and `Done`. The operation is sent only after `Accepted`, so a failure before that proves that it
//! did not run. Closing the connection cancels the operation.

use std::{io, marker::PhantomData, sync::Arc};

use bytes::BytesMut;
use futures_util::StreamExt;
use gateway_protocol::{Capabilities, LogLevel, RpcError};
use gateway_scheduler::{offload_if_large, reserve_response_bytes};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::codec::{Encoder, FramedRead, LengthDelimitedCodec};

use crate::{
    CallError, Caller, ProtocolVersion, RawJson, RawObject, UserId, caller::Principal,
    permissions::Permissions,
};

/// Both ends have already applied `max_message_bytes` to what a frame holds.
const MAX_FRAME_BYTES: usize = 1 << 30;

#[derive(Deserialize, Serialize)]
pub(super) enum ClientMessage {
    Begin,
    /// Keeps the instance running, and streams its notifications outside calls.
    Attach {
        definition_digest: String,
        /// The client's server would use the directory, so it must not run beside the holder's.
        needs_directory: bool,
    },
    Call(Box<ForwardedCall>),
    Notify {
        user: UserId,
        method: String,
        params: WirePayload,
    },
    ReadCatalog,
    Subscribe {
        user: UserId,
        uri: String,
    },
    InputResponse {
        id: u64,
        response: Result<WirePayload, WirePayload>,
    },
}

#[derive(Deserialize, Serialize)]
pub(super) enum HolderMessage {
    Accepted,
    /// The reply to `Attach` or `Subscribe`. Notifications follow until the connection closes.
    Streaming,
    /// The reply to `Attach` from a process that defines the server differently.
    DifferentDefinition,
    Progress(WirePayload),
    Notification {
        method: String,
        params: WirePayload,
    },
    InputRequests {
        requests: Vec<WireInputRequest>,
        rest: WirePayload,
    },
    InputWithdrawn {
        id: u64,
    },
    BecameTask,
    Done {
        result: Result<WirePayload, WireCallError>,
        was_reset: bool,
    },
}

#[derive(Deserialize, Serialize)]
pub(super) struct ForwardedCall {
    pub caller: WireCaller,
    pub method: String,
    pub params: WirePayload,
    pub tool_definition: Option<WirePayload>,
    pub requires_approval: bool,
    pub wants_progress: bool,
    pub verbatim: bool,
}

#[derive(Deserialize, Serialize)]
pub(super) struct WireInputRequest {
    pub id: u64,
    pub key: String,
    pub request: WirePayload,
}

/// Raw JSON as a string, which keeps its bytes and adds no nesting to the message.
#[derive(Clone, Deserialize, Serialize)]
#[serde(into = "String", try_from = "String")]
pub(super) struct WirePayload(pub RawJson);

impl WirePayload {
    pub fn into_object(self) -> RawObject {
        self.0.as_object().unwrap_or_default()
    }
}

impl From<RawObject> for WirePayload {
    fn from(object: RawObject) -> Self {
        Self(object.into())
    }
}

impl From<WirePayload> for String {
    fn from(payload: WirePayload) -> Self {
        // The array lets `Json::parse_array` check a value of any type.
        ["[", payload.0.as_text(), "]"].concat()
    }
}

impl TryFrom<String> for WirePayload {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let values = RawJson::parse_array(text.into(), 1).ok().flatten();
        values.and_then(|mut values| values.pop()).map(Self).ok_or("invalid JSON payload")
    }
}

#[derive(Deserialize, Serialize)]
pub(super) enum WireCallError {
    Rpc(WirePayload),
    NotRun(String),
    Unknown(String),
}

impl From<CallError> for WireCallError {
    fn from(failure: CallError) -> Self {
        match failure {
            CallError::Rpc(RpcError(error)) => Self::Rpc(WirePayload(error)),
            CallError::NotRun(cause) => Self::NotRun(cause),
            CallError::Unknown(cause) => Self::Unknown(cause),
        }
    }
}

impl From<WireCallError> for CallError {
    fn from(failure: WireCallError) -> Self {
        match failure {
            WireCallError::Rpc(WirePayload(error)) => Self::Rpc(RpcError(error)),
            WireCallError::NotRun(cause) => Self::NotRun(cause),
            WireCallError::Unknown(cause) => Self::Unknown(cause),
        }
    }
}

/// What a connection needs to know of a caller. The forwarding process has authorized and audits
/// the call.
#[derive(Deserialize, Serialize)]
pub(super) struct WireCaller {
    user: UserId,
    credential_cutoff: i64,
    revision: String,
    session: Option<Arc<str>>,
    workspace: Option<Arc<str>>,
    takes_tasks: bool,
    capabilities: WirePayload,
    log_level: Option<LogLevel>,
}

impl From<&Caller> for WireCaller {
    fn from(caller: &Caller) -> Self {
        Self {
            user: caller.get_user_id().clone(),
            credential_cutoff: caller.principal.credential_cutoff,
            revision: caller.protocol_version.as_str().into(),
            session: caller.session.clone(),
            workspace: caller.workspace.clone(),
            takes_tasks: caller.supports_tasks,
            capabilities: WirePayload(caller.capabilities.0.clone()),
            log_level: caller.log_level,
        }
    }
}

impl From<WireCaller> for Caller {
    fn from(caller: WireCaller) -> Self {
        let mut principal = Principal::new(caller.user, "", "", Permissions::default());
        principal.credential_cutoff = caller.credential_cutoff;
        let revision = ProtocolVersion::parse(&caller.revision).unwrap_or(ProtocolVersion::MODERN);
        Self {
            session: caller.session,
            workspace: caller.workspace,
            supports_tasks: caller.takes_tasks,
            capabilities: Capabilities(caller.capabilities.0),
            log_level: caller.log_level,
            ..Self::new(Arc::new(principal), revision)
        }
    }
}

/// One connection, from which `In` is read and to which `Out` is written.
pub(super) struct FramedConnection<In, Out> {
    pub reader: MessageReader<In>,
    pub writer: MessageWriter<Out>,
}

pub(super) struct MessageReader<In> {
    frames: FramedRead<Box<dyn AsyncRead + Send + Unpin>, LengthDelimitedCodec>,
    /// Received, and not parsed yet.
    frame: Option<BytesMut>,
    message: PhantomData<In>,
}

pub(super) struct MessageWriter<Out> {
    stream: Box<dyn AsyncWrite + Send + Unpin>,
    message: PhantomData<Out>,
}

fn new_codec() -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder().max_frame_length(MAX_FRAME_BYTES).new_codec()
}

impl<In, Out> FramedConnection<In, Out> {
    pub fn new(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (read_half, write_half) = tokio::io::split(stream);
        let frames = FramedRead::new(Box::new(read_half) as _, new_codec());
        Self {
            reader: MessageReader { frames, frame: None, message: PhantomData },
            writer: MessageWriter { stream: Box::new(write_half), message: PhantomData },
        }
    }
}

impl<In: DeserializeOwned> MessageReader<In> {
    /// Cancel safe. A closed connection is an error.
    pub async fn receive(&mut self) -> io::Result<In> {
        let length = match &self.frame {
            Some(frame) => frame.len(),
            None => {
                let frame = self.frames.next().await.ok_or(io::ErrorKind::UnexpectedEof)??;
                self.frame.insert(frame).len()
            }
        };
        reserve_response_bytes(length).await;
        offload_if_large(length).await;
        let frame = self.frame.take().unwrap_or_default();
        // serde's own message would quote the frame.
        serde_json::from_slice(&frame).map_err(|_| io::ErrorKind::InvalidData.into())
    }
}

impl<Out: Serialize> MessageWriter<Out> {
    pub async fn send(&mut self, message: Out) -> io::Result<()> {
        let mut frame = BytesMut::new();
        new_codec().encode(bytes::Bytes::from(serde_json::to_vec(&message)?), &mut frame)?;
        self.stream.write_all(&frame).await?;
        self.stream.flush().await
    }
}

pub(super) fn build_unexpected_message_error() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "unexpected message")
}
