//! Serving the requests that other gateway processes forward to an instance of this one.

use std::{collections::HashMap, io, sync::Arc};

use futures_util::{StreamExt, stream::FuturesUnordered};
use gateway_protocol::{MAX_RESPONSE_DEPTH, RpcError};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::broadcast,
};
use tokio_util::sync::CancellationToken;

use super::{
    get_definition_digest,
    wire::{
        ClientMessage, ForwardedCall, FramedConnection, HolderMessage, MessageWriter,
        WireInputRequest, WirePayload, build_unexpected_message_error,
    },
};
use crate::{
    CallError, CallEvent, EventReceiver, EventSender, InputRequest, RawObject,
    catalog::Tool,
    registry::{
        error::RegistryError,
        instances::{
            backend::{Backend, BackendRequest, BackendResponse},
            instance::{Instance, Lease, LeaseKind, RunHandle, StopRequest, wait_for_start},
        },
    },
    upstream::CallContext,
};

/// Notifications that an attached process may fall behind by before it misses some.
const MAX_QUEUED_NOTIFICATIONS: usize = 64;

type HolderConnection = FramedConnection<ClientMessage, HolderMessage>;

/// One run of an instance whose directory this process holds.
pub struct HeldRun {
    instance: Arc<Instance>,
    run: RunHandle,
    token: String,
    notifications: broadcast::Sender<CallEvent>,
    pub(super) ended: CancellationToken,
}

impl HeldRun {
    pub(super) fn new(instance: Arc<Instance>, run: RunHandle, token: String) -> Self {
        let notifications = broadcast::Sender::new(MAX_QUEUED_NOTIFICATIONS);
        Self { instance, run, token, notifications, ended: CancellationToken::new() }
    }

    pub(crate) fn get_token(&self) -> &str {
        &self.token
    }

    /// Passes a notification outside any call on to the attached processes.
    pub(crate) fn broadcast_notification(&self, event: &CallEvent) {
        if self.notifications.receiver_count() > 0 {
            let _ = self.notifications.send(event.clone());
        }
    }

    /// Stops the run once it is idle, so that another process can have the directory.
    pub(super) fn request_release(&self) {
        let mut state = self.instance.state.lock();
        if state.is_current_run(&self.run) {
            state.stop_request.get_or_insert(StopRequest::WhenIdle);
            self.instance.state_changed.notify_waiters();
        }
    }

    /// Serves the operations of one connection until it closes or the run ends.
    pub async fn serve_connection(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Send + 'static,
    ) {
        let mut connection = HolderConnection::new(stream);
        while let Some(Ok(ClientMessage::Begin)) =
            self.ended.run_until_cancelled(connection.reader.receive()).await
        {
            if self.serve_operation(&mut connection).await.is_err() {
                return;
            }
        }
    }

    /// A lease, if this run is still the instance's current one and takes requests.
    fn try_lease(&self) -> Option<Lease> {
        let mut state = self.instance.state.lock();
        let is_available = state.is_current_run(&self.run) && !state.must_stop_now();
        is_available.then(|| self.instance.add_lease(&mut state, LeaseKind::Call))
    }

    async fn serve_operation(&self, connection: &mut HolderConnection) -> io::Result<()> {
        let forwarding = &self.instance.pool.forwarding;
        let operation_guard = forwarding.try_begin_operation();
        let (Some(operation_guard), Some(lease)) = (operation_guard, self.try_lease()) else {
            return Err(io::ErrorKind::ConnectionRefused.into());
        };
        connection.writer.send(HolderMessage::Accepted).await?;
        let operation = tokio::time::timeout(super::OPERATION_TIMEOUT, connection.reader.receive());
        let (emitter, events) = EventReceiver::channel();
        match operation.await?? {
            ClientMessage::Attach { definition_digest, needs_directory } => {
                let _activation_lease = self.instance.acquire_lease(LeaseKind::Activation);
                drop((lease, operation_guard));
                self.serve_attachment(connection, &definition_digest, needs_directory).await
            }
            ClientMessage::Subscribe { user, uri } => {
                let subscribe =
                    async { self.get_backend().await?.subscribe(&user, &uri, emitter).await };
                let updates = match subscribe.await {
                    Ok(updates) => updates,
                    Err(failure) => {
                        return connection.writer.send(build_done_message(Err(failure))).await;
                    }
                };
                drop((lease, operation_guard));
                connection.writer.send(HolderMessage::Streaming).await?;
                let work = async {
                    updates.await;
                    Ok(BackendResponse::default())
                };
                relay_operation(connection, events, work).await
            }
            ClientMessage::Call(call) => {
                relay_operation(connection, events, self.run_call(&lease, *call, emitter)).await
            }
            ClientMessage::Notify { user, method, params } => {
                let work = async {
                    self.get_backend()
                        .await?
                        .send_notification(&user, &method, params.into_object())
                        .await;
                    Ok(BackendResponse::default())
                };
                relay_operation(connection, events, work).await
            }
            ClientMessage::ReadCatalog => {
                relay_operation(connection, events, self.fetch_catalog()).await
            }
            ClientMessage::Begin | ClientMessage::InputResponse { .. } => {
                Err(build_unexpected_message_error())
            }
        }
    }

    async fn get_backend(&self) -> Result<Arc<Backend>, CallError> {
        Ok(wait_for_start(self.run.clone()).await?)
    }

    async fn serve_attachment(
        &self,
        connection: &mut HolderConnection,
        definition_digest: &str,
        needs_directory: bool,
    ) -> io::Result<()> {
        if !self.accepts_definition(definition_digest) {
            if needs_directory {
                self.request_release();
            }
            return connection.writer.send(HolderMessage::DifferentDefinition).await;
        }
        let mut notifications = self.notifications.subscribe();
        connection.writer.send(HolderMessage::Streaming).await?;
        loop {
            let received = tokio::select! {
                received = notifications.recv() => received,
                _ = connection.reader.receive() => return Err(io::ErrorKind::UnexpectedEof.into()),
                () = self.ended.cancelled() => return Ok(()),
            };
            if let Ok(CallEvent::Notification { method, params }) = received {
                let message = HolderMessage::Notification { method, params: params.into() };
                connection.writer.send(message).await?;
            }
        }
    }

    /// After a reload, the old process also takes the calls that are meant for its successor.
    fn accepts_definition(&self, digest: &str) -> bool {
        let Instance { pool, server, .. } = &*self.instance;
        let snapshot = pool.catalogs.get_snapshot();
        let current = snapshot.find_entry(&server.name).map(|entry| entry.server.clone());
        let mut definitions = current.into_iter().chain([server.config.load_full()]);
        definitions.any(|config| get_definition_digest(&config, &self.token) == digest)
    }

    async fn run_call(
        &self,
        lease: &Lease,
        call: ForwardedCall,
        emitter: EventSender,
    ) -> Result<BackendResponse, CallError> {
        let tool = call.tool_definition.map(|definition| Tool::parse(&definition.0, 0));
        let tool = tool.transpose().map_err(|error| CallError::NotRun(error.to_string()))?;
        let context = Arc::new(CallContext {
            caller: call.caller.into(),
            emitter,
            is_progress_requested: call.wants_progress,
            verbatim: call.verbatim,
        });
        // The other process may know of a new credential that this run does not have yet.
        if self.instance.is_locked_for(&context.caller.principal) {
            return Err(RegistryError::Stopping.into());
        }
        let request = BackendRequest {
            context: &context,
            method: &call.method,
            params: call.params.into_object(),
            tool: tool.as_ref(),
            requires_approval: call.requires_approval,
        };
        self.get_backend().await?.call(lease, &request).await
    }

    async fn fetch_catalog(&self) -> Result<BackendResponse, CallError> {
        let config = self.instance.server.config.load_full();
        let catalog = self.get_backend().await?.fetch_catalog(&config).await;
        let document = catalog.map_err(RegistryError::CatalogFetch)?.get_document().to_owned();
        let result = RawObject::parse(document, MAX_RESPONSE_DEPTH)
            .map_err(|error| CallError::NotRun(error.to_string()))?;
        Ok(BackendResponse { result, was_reset: false })
    }
}

fn build_done_message(response: Result<BackendResponse, CallError>) -> HolderMessage {
    let was_reset = response.as_ref().is_ok_and(|response| response.was_reset);
    let result = response.map(|response| response.result.into()).map_err(Into::into);
    HolderMessage::Done { result, was_reset }
}

/// Drives `work`, and sends its events and then its result. Closing `connection` drops `work`.
async fn relay_operation(
    connection: &mut HolderConnection,
    events: EventReceiver,
    work: impl Future<Output = Result<BackendResponse, CallError>>,
) -> io::Result<()> {
    let pending_inputs = Mutex::new(HashMap::<u64, InputRequest>::new());
    let read_responses = async {
        loop {
            let ClientMessage::InputResponse { id, response } = connection.reader.receive().await?
            else {
                return Err(build_unexpected_message_error());
            };
            if let Some(input_request) = pending_inputs.lock().remove(&id) {
                input_request.send_response(
                    response.map(WirePayload::into_object).map_err(|error| RpcError(error.0)),
                );
            }
        }
    };
    // `write_events` goes first: once it has sent `Done`, the next frame begins another operation.
    tokio::select! {
        biased;
        written = write_events(&mut connection.writer, events, work, &pending_inputs) => written,
        failed = read_responses => failed,
    }
}

async fn write_events(
    writer: &mut MessageWriter<HolderMessage>,
    mut events: EventReceiver,
    work: impl Future<Output = Result<BackendResponse, CallError>>,
    pending_inputs: &Mutex<HashMap<u64, InputRequest>>,
) -> io::Result<()> {
    let mut work = std::pin::pin!(futures_util::future::maybe_done(work));
    let mut closed_inputs = FuturesUnordered::new();
    let mut next_input_id = 0;
    loop {
        // Events that were emitted before the result are sent before it.
        let event = tokio::select! {
            biased;
            event = events.next() => event,
            Some(id) = closed_inputs.next() => {
                pending_inputs.lock().remove(&id);
                writer.send(HolderMessage::InputWithdrawn { id }).await?;
                continue;
            }
            () = &mut work => match futures_util::FutureExt::now_or_never(events.next()) {
                Some(event) => event,
                None => break,
            },
        };
        let message = match event {
            CallEvent::Progress(params) => HolderMessage::Progress(params.into()),
            CallEvent::Notification { method, params } => {
                HolderMessage::Notification { method, params: params.into() }
            }
            CallEvent::TaskCreated => HolderMessage::BecameTask,
            CallEvent::InputRequired(batch) => {
                let mut requests = Vec::new();
                for input_request in batch.requests {
                    next_input_id += 1;
                    let id = next_input_id;
                    let closing = input_request.get_close_token();
                    closed_inputs.push(async move {
                        closing.cancelled().await;
                        id
                    });
                    let key = input_request.key.clone();
                    requests.push(WireInputRequest {
                        id,
                        key,
                        request: input_request.request.clone().into(),
                    });
                    pending_inputs.lock().insert(id, input_request);
                }
                HolderMessage::InputRequests { requests, rest: batch.extra_fields.into() }
            }
        };
        writer.send(message).await?;
    }
    let response = work.take_output().expect("the loop ends only after `work` is done");
    writer.send(build_done_message(response)).await
}
