//! The registry's interface to an open connection.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use gateway_base::time::{Millis, compute_backoff};
use gateway_protocol::{
    ListKind, ProtocolVersion, RawJson, RawObject,
    call::{CallError, CallResult, EventSender},
};
use gateway_transport::TransportHandler;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{
    CallContext, ConnectionState, Connector, DetectedProtocol, OpenError, StartOptions,
    catalog_fetch::fetch_catalog,
    handshake::{Handshake, get_server_capability, open_and_negotiate},
    log_level::SessionLogLevel,
    modern_call::execute_modern_call,
    router::InFlightCall,
    rpc_client::RpcClient,
    tasks::wait_for_task,
};
use crate::{
    Caller, UserId,
    catalog::{Catalog, Tool},
    server::ServerConfig,
};

const MIN_LISTEN_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_LISTEN_RETRY_DELAY: Duration = Duration::from_mins(1);
/// Proxies close idle streams, so a stream that lasted this long resets the backoff.
const HEALTHY_STREAM_DURATION: Duration = Duration::from_secs(15);

pub struct Connection {
    pub state: Arc<ConnectionState>,
    pub protocol_version: ProtocolVersion,
    /// The result of `initialize`, or that of `server/discover` in the same form.
    pub initialize_result: RawObject,
    client: Arc<RpcClient>,
    log_level: SessionLogLevel,
}

impl Connection {
    /// Starts the server and performs the handshake. On failure no process is left running.
    pub async fn open(
        connector: &dyn Connector,
        options: &StartOptions,
        detected_protocol: &DetectedProtocol,
        timeout: Millis,
        abort_token: &CancellationToken,
        notification_sender: EventSender,
    ) -> Result<Self, OpenError> {
        let Handshake { client, state, initialize_result } = open_and_negotiate(
            connector,
            options,
            detected_protocol,
            timeout,
            abort_token,
            notification_sender,
        )
        .await?;
        Ok(Self {
            state,
            protocol_version: client.protocol_version,
            initialize_result,
            client: Arc::new(client),
            log_level: SessionLogLevel::default(),
        })
    }

    /// Runs a caller's request to its final result, including round trips and an upstream task.
    pub async fn execute_call(
        &self,
        context: &Arc<CallContext>,
        method: &str,
        params: RawObject,
        tool: Option<&Tool>,
    ) -> CallResult {
        let call = self.state.router.register_call(context, tool.map(|tool| tool.digest)).await;
        let denials = self.state.denials.get().map(|monitor| monitor.start_call());
        let result = if self.protocol_version.is_modern() {
            execute_modern_call(&self.client, &call, method, params, tool).await
        } else {
            self.execute_legacy_call(&call, method, params, tool).await
        };
        call.mark_completed();
        match denials {
            Some(denials) => denials.annotate_failure(result, &self.state.router),
            None => result,
        }
    }

    /// A legacy server keeps the log level and roots in its session, so they are set first.
    /// The rare branches are boxed to keep this future small.
    async fn execute_legacy_call(
        &self,
        call: &InFlightCall<'_>,
        method: &str,
        mut params: RawObject,
        tool: Option<&Tool>,
    ) -> CallResult {
        if call.context.caller.log_level.is_some() {
            Box::pin(self.increase_log_verbosity(&call.context.caller)).await;
        }
        let _roots_guard = if self.client.server.relay_roots {
            Box::pin(self.state.roots.acquire_guard(&self.client, call.context)).await?
        } else {
            None
        };
        params.remove("inputResponses");
        let requires_task = tool.is_some_and(|tool| tool.requires_task);
        if requires_task {
            params.set("task", RawJson::EMPTY_OBJECT);
        }
        let result = self.client.send_call_request(call, method, params, tool).await?;
        if requires_task && let Some(task) = result.get_object("task") {
            return Box::pin(wait_for_task(&self.client, call, task)).await;
        }
        Ok(result)
    }

    pub async fn send_notification(&self, method: &str, params: RawObject) {
        self.client.send_notification(method, params).await;
    }

    /// Fails if the tool list is incomplete, so that the previous catalog stays in use.
    pub async fn fetch_catalog(&self, server: &ServerConfig) -> Result<Catalog, String> {
        fetch_catalog(&self.client, &self.initialize_result, server).await
    }

    /// Returns once the server has accepted. Updates flow until the returned future ends or drops.
    pub async fn subscribe_to_resource(
        self: Arc<Self>,
        uri: &str,
        event_sender: EventSender,
    ) -> Result<BoxFuture<'static, ()>, CallError> {
        self.state.subscribers.subscribe_to_resource(&self.client, uri, event_sender).await
    }

    /// Makes a legacy server send every log message that `caller` accepts.
    pub async fn increase_log_verbosity(&self, caller: &Caller) {
        if let Some(level) = caller.log_level {
            self.log_level.increase_verbosity(&self.client, level).await;
        }
    }

    /// The next call requests its client's roots again.
    pub fn clear_roots_cache(&self) {
        self.state.roots.clear_session_cache();
    }

    /// Must precede any message that is sent for `user` outside a call, such as a subscription.
    pub fn record_user(&self, user: &UserId) {
        self.state.router.record_user(user);
    }

    /// Keeps open the stream on which the server sends messages outside calls. Never returns.
    pub async fn run_listen_loop(&self) {
        let mut failure_count = 0;
        loop {
            let started_at = Instant::now();
            let should_retry = self.receive_server_messages().await;
            self.state.mark_listening();
            if !should_retry {
                return std::future::pending().await;
            }
            if started_at.elapsed() > HEALTHY_STREAM_DURATION {
                failure_count = 0;
            }
            failure_count += 1;
            sleep(compute_backoff(failure_count, MIN_LISTEN_RETRY_DELAY, MAX_LISTEN_RETRY_DELAY))
                .await;
        }
    }

    /// Returns `true` if the stream should be reopened.
    async fn receive_server_messages(&self) -> bool {
        if !self.protocol_version.is_modern() {
            return self.client.transport.receive_server_messages(self.protocol_version).await;
        }
        let mut filter = RawObject::new();
        for list in ListKind::ALL {
            let capability =
                get_server_capability(&self.initialize_result, list.get_capability_name());
            if capability.is_some_and(|capability| capability.is_true("listChanged")) {
                filter.set(list.get_filter_key(), true);
            }
        }
        if filter.is_empty() {
            return false;
        }
        let params = RawObject::new().with_member("notifications", filter);
        let result = self.client.send_request("subscriptions/listen", params).await;
        !matches!(result, Err(CallError::Rpc(_)))
    }

    pub async fn close(&self) {
        self.client.transport.close().await;
    }

    pub fn is_stateful(&self) -> bool {
        self.client.transport.is_stateful()
    }

    pub fn get_pid(&self) -> Option<u32> {
        self.client.transport.get_pid()
    }
}
