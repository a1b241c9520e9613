//! Forwarding requests to the gateway process that holds an instance directory.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream};
use gateway_base::{run_blocking, time::Millis};
use gateway_protocol::call::InputRequestBatch;
use gateway_sandbox::directory_lock::LockHolder;
use http::{StatusCode, header};
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{
    FORWARDING_PATH, FORWARDING_PROTOCOL,
    wire::{
        ClientMessage, ForwardedCall, FramedConnection, HolderMessage, WireInputRequest,
        WirePayload, build_unexpected_message_error,
    },
};
use crate::{
    BoxFuture, CallError, CallEvent, EventSender, InputRequest, RawObject, UserId,
    catalog::Catalog,
    registry::instances::backend::{BackendRequest, BackendResponse},
    server::ServerFailure,
    upstream::ConnectionState,
};

/// A holder that has not accepted an operation by then counts as unreachable.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_IDLE_CONNECTIONS: usize = 64;

type ClientConnection = FramedConnection<HolderMessage, ClientMessage>;

pub(crate) struct ForwardingClient {
    http_client: reqwest::Client,
    holder: LockHolder,
    idle_connections: Mutex<Vec<ClientConnection>>,
    input_timeout: Millis,
    /// Closed when the holder no longer accepts operations.
    pub connection_state: Arc<ConnectionState>,
}

pub(crate) enum AttachError {
    Unreachable,
    DifferentDefinition,
}

/// Keeps the holder's instance running while it lives.
pub(crate) struct Attachment(ClientConnection);

impl Attachment {
    /// Delivers the instance's notifications outside calls. Returns when its run has ended.
    pub async fn relay_notifications(mut self, connection_state: &ConnectionState) {
        while let Ok(HolderMessage::Notification { method, params }) = self.0.reader.receive().await
        {
            connection_state.handle_notification(method, params.into_object(), None);
        }
    }
}

impl ForwardingClient {
    pub fn new(
        http_client: reqwest::Client,
        holder: LockHolder,
        input_timeout: Millis,
        connection_state: Arc<ConnectionState>,
    ) -> Self {
        Self {
            http_client,
            holder,
            idle_connections: Mutex::default(),
            input_timeout,
            connection_state,
        }
    }

    pub fn get_run_id(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.holder.token)
    }

    pub async fn attach(
        &self,
        definition_digest: String,
        needs_directory: bool,
    ) -> Result<Attachment, AttachError> {
        let message = ClientMessage::Attach { definition_digest, needs_directory };
        let mut connection =
            self.begin_operation(message).await.map_err(|_| AttachError::Unreachable)?;
        match timeout(ACCEPT_TIMEOUT, connection.reader.receive()).await {
            Ok(Ok(HolderMessage::Streaming)) => Ok(Attachment(connection)),
            Ok(Ok(HolderMessage::DifferentDefinition)) => Err(AttachError::DifferentDefinition),
            _ => Err(AttachError::Unreachable),
        }
    }

    pub async fn call(&self, request: &BackendRequest<'_>) -> Result<BackendResponse, CallError> {
        let context = request.context;
        let call = ForwardedCall {
            caller: (&context.caller).into(),
            method: request.method.into(),
            params: request.params.clone().into(),
            tool_definition: request.tool.map(|tool| tool.definition.clone().into()),
            requires_approval: request.requires_approval,
            wants_progress: context.is_progress_requested,
            verbatim: context.verbatim,
        };
        self.run_operation(ClientMessage::Call(call.into()), Some(&context.emitter)).await
    }

    pub async fn send_notification(&self, user: &UserId, method: &str, params: RawObject) {
        let message = ClientMessage::Notify {
            user: user.clone(),
            method: method.into(),
            params: params.into(),
        };
        let _ = self.run_operation(message, None).await;
    }

    pub async fn fetch_catalog(&self) -> Result<Catalog, ServerFailure> {
        let response = self.run_operation(ClientMessage::ReadCatalog, None).await;
        let document = response.map_err(|failure| failure.get_cause())?.result;
        let parsed =
            run_blocking(move || Catalog::parse(document.to_json().as_text().into())).await;
        parsed.map_err(|error| error.to_string().into())
    }

    /// Returns when the server has acknowledged. Updates flow until the returned future ends or is
    /// dropped.
    pub async fn subscribe(
        &self,
        user: &UserId,
        uri: &str,
        emitter: EventSender,
    ) -> Result<BoxFuture<'static, ()>, CallError> {
        let mut connection = self
            .begin_operation(ClientMessage::Subscribe { user: user.clone(), uri: uri.into() })
            .await?;
        match connection.reader.receive().await.map_err(describe_lost_connection)? {
            HolderMessage::Streaming => {}
            HolderMessage::Done { result: Err(failure), .. } => return Err(failure.into()),
            _ => return Err(describe_lost_connection(build_unexpected_message_error())),
        }
        Ok(Box::pin(async move {
            while let Ok(HolderMessage::Notification { method, params }) =
                connection.reader.receive().await
            {
                emitter.emit(CallEvent::Notification { method, params: params.into_object() });
            }
            // Captures the write half too, which keeps the connection open.
            drop(connection);
        }))
    }

    /// Sends `operation` on a connection on which the holder has accepted it.
    async fn begin_operation(
        &self,
        operation: ClientMessage,
    ) -> Result<ClientConnection, CallError> {
        let Ok(Ok(mut connection)) = timeout(ACCEPT_TIMEOUT, self.get_accepted_connection()).await
        else {
            let cause = "the gateway process that runs it did not accept the request";
            self.connection_state.close(cause.into());
            return Err(CallError::NotRun(cause.into()));
        };
        connection.writer.send(operation).await.map_err(describe_lost_connection)?;
        Ok(connection)
    }

    async fn get_accepted_connection(&self) -> io::Result<ClientConnection> {
        let idle_connection = self.idle_connections.lock().pop();
        let mut connection = match idle_connection {
            Some(connection) => connection,
            None => self.connect().await.map_err(io::Error::other)?,
        };
        connection.writer.send(ClientMessage::Begin).await?;
        match connection.reader.receive().await? {
            HolderMessage::Accepted => Ok(connection),
            _ => Err(build_unexpected_message_error()),
        }
    }

    async fn connect(&self) -> io::Result<ClientConnection> {
        let request = self
            .http_client
            .get(format!("{}{FORWARDING_PATH}", self.holder.url))
            .bearer_auth(&self.holder.token)
            .header(header::CONNECTION, "upgrade")
            .header(header::UPGRADE, FORWARDING_PROTOCOL);
        let response = request.send().await.map_err(io::Error::other)?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(FramedConnection::new(response.upgrade().await.map_err(io::Error::other)?))
    }

    async fn run_operation(
        &self,
        operation: ClientMessage,
        emitter: Option<&EventSender>,
    ) -> Result<BackendResponse, CallError> {
        let mut connection = self.begin_operation(operation).await?;
        let (response_sender, mut response_receiver) = mpsc::unbounded_channel();
        let mut inputs =
            PendingInputs { timeout: self.input_timeout, response_sender, by_id: HashMap::new() };
        let write_responses = async {
            let mut responses = stream::poll_fn(|context| response_receiver.poll_recv(context))
                .buffer_unordered(usize::MAX);
            while let Some(response) = responses.next().await {
                if let Some(response) = response {
                    connection.writer.send(response).await?;
                }
            }
            std::future::pending().await
        };
        let read_events = async {
            loop {
                let event = match connection.reader.receive().await? {
                    HolderMessage::Done { result, was_reset } => return Ok((result, was_reset)),
                    HolderMessage::Progress(params) => CallEvent::Progress(params.into_object()),
                    HolderMessage::Notification { method, params } => {
                        CallEvent::Notification { method, params: params.into_object() }
                    }
                    HolderMessage::BecameTask => CallEvent::TaskCreated,
                    HolderMessage::InputRequests { requests, rest } => {
                        let requests = requests.into_iter().map(|input| inputs.add_request(input));
                        CallEvent::InputRequired(InputRequestBatch {
                            requests: requests.collect(),
                            extra_fields: rest.into_object(),
                        })
                    }
                    HolderMessage::InputWithdrawn { id } => {
                        inputs.cancel_request(id);
                        continue;
                    }
                    _ => return Err(build_unexpected_message_error()),
                };
                if let Some(emitter) = emitter {
                    emitter.emit(event);
                }
            }
        };
        let done = tokio::select! {
            biased;
            done = read_events => done,
            failed = write_responses => failed,
        };
        let (result, was_reset) = done.map_err(describe_lost_connection)?;

        // After an input request, a response may be half written or still in transit.
        let mut idle_connections = self.idle_connections.lock();
        if inputs.by_id.is_empty() && idle_connections.len() < MAX_IDLE_CONNECTIONS {
            idle_connections.push(connection);
        }
        Ok(BackendResponse { result: result?.into_object(), was_reset })
    }
}

/// The input requests of one forwarded call.
struct PendingInputs {
    timeout: Millis,
    /// Each future gives the client's response, or `None` if the holder has withdrawn the request.
    response_sender: mpsc::UnboundedSender<BoxFuture<'static, Option<ClientMessage>>>,
    by_id: HashMap<u64, CancellationToken>,
}

impl PendingInputs {
    fn add_request(
        &mut self,
        WireInputRequest { id, key, request }: WireInputRequest,
    ) -> InputRequest {
        let (input_request, pending_input) = InputRequest::new(key, request.into_object());
        let response = pending_input.wait_for_response(self.timeout).map(move |response| {
            let response = response.map(WirePayload::from).map_err(|error| WirePayload(error.0));
            ClientMessage::InputResponse { id, response }
        });
        let withdrawn = self.by_id.entry(id).or_default().clone();
        let _ = self.response_sender.send(withdrawn.run_until_cancelled_owned(response).boxed());
        input_request
    }

    fn cancel_request(&self, id: u64) {
        if let Some(withdrawn) = self.by_id.get(&id) {
            withdrawn.cancel();
        }
    }
}

fn describe_lost_connection(error: io::Error) -> CallError {
    CallError::Unknown(format!("lost the connection to the gateway process that runs it: {error}"))
}
