//! Sending a caller's request to their instance.

use std::sync::Arc;

use gateway_protocol::build_text_block;
use gateway_scheduler::offload_if_large;

use super::{
    Registry,
    error::StartError,
    instances::{
        backend::{BackendRequest, BackendResponse},
        instance::LeaseKind,
    },
};
use crate::{
    Call, CallError, CallTarget, Caller, ForwardedRequest, Invocation, Layer, LayerStack, RawJson,
    RawObject, catalog::Tool, server::ServerConfig, upstream::CallContext,
};

/// Begins the text block that is appended to the first result after a restart.
pub const RESET_NOTICE_PREFIX: &str = "Note from the gateway: the server ";

impl Layer for Registry {
    /// Only a built-in target is passed on to `inner`.
    fn call(self: Arc<Self>, invocation: Invocation, inner: LayerStack) -> Call {
        let CallTarget::Upstream(target) = invocation.target else {
            return inner.call(invocation);
        };
        let Invocation { caller, params, is_progress_requested, verbatim, .. } = invocation;
        Call::with_events(|emitter| async move {
            let context =
                Arc::new(CallContext { caller, emitter, is_progress_requested, verbatim });
            let server = &target.server;
            let BackendResponse { result, was_reset } = self
                .send_request(&context, server, "tools/call", params, Some(&target.tool))
                .await
                .map_err(|error| error.with_server_name(&server.name))?;
            Ok(if was_reset && !verbatim {
                append_reset_message(result, &server.name)
            } else {
                result
            })
        })
    }
}

impl Registry {
    /// Sends a request other than `tools/call`. The pipeline applies its timeout.
    pub fn forward_request(self: &Arc<Self>, request: ForwardedRequest) -> Call {
        let ForwardedRequest { caller, server, method, params, is_progress_requested } = request;
        let registry = self.clone();
        Call::with_events(|emitter| async move {
            let context =
                Arc::new(CallContext { caller, emitter, is_progress_requested, verbatim: true });
            Ok(registry.send_request(&context, &server, &method, params, None).await?.result)
        })
    }

    /// The one rule for sending twice: only when the first provably went nowhere, and to a server only once.
    async fn send_request(
        &self,
        origin: &Arc<CallContext>,
        server: &Arc<ServerConfig>,
        method: &str,
        params: RawObject,
        tool: Option<&Tool>,
    ) -> Result<BackendResponse, CallError> {
        let caller = &origin.caller;
        let acquire_lease = || {
            let lease = self.acquire_caller_lease(caller, &server.name, LeaseKind::Call)?;
            lease.reauthorize_request(&caller.principal, server, tool)?;
            let requires_approval = lease.instance.server.config.load().hold_changes;
            Ok::<_, CallError>((
                lease.redirect_if_permitted(&caller.principal, tool),
                requires_approval,
            ))
        };
        let (mut lease, requires_approval) = acquire_lease()?;
        let params = caller.recorder.record_upstream_start(params);
        let mut request =
            BackendRequest { context: origin, method, params, tool, requires_approval };
        let mut may_resend = true;
        loop {
            let backend = match lease.wait_for_backend().await {
                Err(StartError::Replaced) => {
                    (lease, request.requires_approval) = acquire_lease()?;
                    continue;
                }
                started => started?,
            };
            offload_if_large(request.params.size_hint()).await;
            match backend.call(&lease, &request).await {
                Err(CallError::NotRun(_)) if may_resend && backend.is_closed() => {
                    // The refusal of another gateway process is no attempt at the server.
                    may_resend = backend.get_connection().is_none();
                }
                response => return response,
            }
        }
    }

    /// A client's notification, for its instance if that is running.
    pub async fn send_notification(
        &self,
        caller: &Caller,
        server: &str,
        method: &str,
        params: RawObject,
    ) {
        if let Some(backend) = self.find_running_backend(caller, server) {
            backend.send_notification(caller.get_user_id(), method, params).await;
        }
    }

    /// Brings the caller's new level to their instance if that is running. Otherwise their next call does.
    pub async fn apply_log_level(&self, caller: &Caller, server: &str) {
        if let Some(backend) = self.find_running_backend(caller, server)
            && let Some(connection) = backend.get_connection()
        {
            connection.increase_log_verbosity(caller).await;
        }
    }
}

fn append_reset_message(result: RawObject, server: &str) -> RawObject {
    let notice = format!(
        "{RESET_NOTICE_PREFIX}`{server}` was restarted before this call, so any state that it \
         held in memory, such as open pages, was reset."
    );
    let blocks = result.get("content").and_then(RawJson::as_array).unwrap_or_default();
    result.with_member(
        "content",
        RawJson::from_items(blocks.into_iter().chain([build_text_block(&notice)])),
    )
}
