//! The stdio front end: one client of either protocol mode, for the lifetime of the process.

use std::{pin::pin, sync::Arc};

use futures_util::StreamExt;
use gateway_base::generate_random_hex;
use gateway_core::{Caller, ProtocolVersion, caller::Principal};
use gateway_lazy::Exposure;
use gateway_protocol::{JsonRpcPayload, Message, MessageError, RpcError};
use gateway_scheduler::Share;

use super::{
    McpServer, OutgoingMessage, RequestExchange, build_mcp_server,
    lines::{StdoutWriter, read_stdin_payloads},
    request::{IncomingRequest, TransportContext},
    sessions::CancellationHandle,
    version_compat::check_batch_support,
};
use crate::gateway::Gateway;

struct StdioConnection {
    mcp: Arc<McpServer>,
    exposure: Exposure,
    /// The caller from the legacy handshake. Its session also tracks modern in-flight requests.
    legacy_caller: Caller,
    is_listening: bool,
    output: StdoutWriter,
    share: Share,
}

/// Serves until stdin closes or `stop_signal` completes, and then shuts the gateway down.
pub async fn serve_stdio(
    gateway: Arc<Gateway>,
    exposure: Exposure,
    principal: Arc<Principal>,
    workspace: String,
    stop_signal: impl Future,
) {
    let (output, writer_task) = StdoutWriter::open();
    let share = gateway.limiter.get_share(&principal.user);
    let legacy_caller = Caller {
        session: Some(generate_random_hex::<12>().into()),
        workspace: Some(workspace.into()),
        ..Caller::new(principal, ProtocolVersion::LATEST_LEGACY)
    };
    let mcp = build_mcp_server(&gateway);
    let mut connection =
        StdioConnection { mcp, exposure, legacy_caller, is_listening: false, output, share };

    let max_message_bytes = gateway.config.load().max_message_bytes.get();
    let mut payloads = pin!(read_stdin_payloads(max_message_bytes).take_until(stop_signal));
    while let Some(payload) = payloads.next().await {
        let payload = payload.and_then(|payload| {
            if matches!(payload, JsonRpcPayload::Batch(_)) {
                check_batch_support(connection.legacy_caller.protocol_version)?;
            }
            Ok(payload)
        });
        let (messages, output) = connection.output.split_payload(payload);
        for message in messages {
            connection.handle_message(message, &output).await;
        }
    }
    connection.mcp.sessions.reject_input_requests(&connection.legacy_caller);
    // The writer task ends when the last exchange has dropped its sender.
    drop(connection);
    gateway.drain_and_shut_down(writer_task).await;
}

impl StdioConnection {
    async fn handle_message(
        &mut self,
        message: Result<Message, MessageError>,
        output: &StdoutWriter,
    ) {
        match message {
            Ok(Message::Request { id, method, params }) => {
                let request = IncomingRequest::new(id.clone(), method, params);
                if let Err(error) = self.start_request(request, output) {
                    output.send_error(&id, &error).await;
                }
            }
            Ok(Message::Notification { method, params }) => {
                self.mcp
                    .handle_notification(&self.legacy_caller, &self.exposure, &method, params)
                    .await;
            }
            Ok(Message::Response { id, result }) => {
                self.mcp.sessions.deliver_response(&self.legacy_caller, &id, result);
            }
            Err(invalid) => output.send_error(&invalid.envelope.id, &invalid.error).await,
        }
    }

    fn start_request(
        &mut self,
        request: IncomingRequest,
        output: &StdoutWriter,
    ) -> Result<(), RpcError> {
        let context = TransportContext {
            principal: self.legacy_caller.principal.clone(),
            exposure: self.exposure.clone(),
            workspace: self.legacy_caller.workspace.clone(),
            address: None,
            is_modern_declared: false,
        };
        let mut request = request.identify_caller::<RpcError>(context, || {
            // A client is not ready for notifications until the handshake is complete.
            self.open_notification_stream();
            Ok(self.legacy_caller.clone())
        })?;
        if request.is_session_start() {
            // A connection has one session, also if the client repeats `initialize`.
            request.caller.session = self.legacy_caller.session.clone();
            self.legacy_caller = request.caller.clone();
        }
        let cancellation = self.mcp.sessions.register_request(&self.legacy_caller, &request.id);
        let exchange = RequestExchange::begin(&self.mcp, request);
        spawn_exchange(self.share.clone(), exchange, cancellation, output.clone());
        Ok(())
    }

    /// Does nothing after the first call.
    fn open_notification_stream(&mut self) {
        if std::mem::replace(&mut self.is_listening, true) {
            return;
        }
        let caller = self.legacy_caller.clone();
        if let Ok(exchange) =
            RequestExchange::open_notification_stream(&self.mcp, caller, self.exposure.clone())
        {
            spawn_exchange(self.share.clone(), exchange, None, self.output.clone());
        }
    }
}

fn spawn_exchange(
    share: Share,
    mut exchange: RequestExchange,
    cancellation: Option<CancellationHandle>,
    output: StdoutWriter,
) {
    tokio::spawn(share.schedule(async move {
        loop {
            match exchange.next_unless_cancelled(cancellation.as_ref()).await {
                Some(OutgoingMessage::Interim(text)) => output.send_message(text).await,
                Some(OutgoingMessage::Response(text, _)) => {
                    return output.send_response(text).await;
                }
                None => return,
            }
        }
    }));
}
