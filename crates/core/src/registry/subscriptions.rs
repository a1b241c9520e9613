//! Resource subscriptions, which are renewed after an instance restarts.

use std::{sync::Arc, time::Duration};

use gateway_base::time::compute_backoff;
use gateway_protocol::{self as protocol, RpcError};
use tokio::time::{sleep, timeout};

use super::{
    Registry,
    instances::instance::{Lease, LeaseKind},
};
use crate::{BoxFuture, CallError, CallEvent, Caller, EventSender, RawObject};

const MIN_RETRY_DELAY: Duration = Duration::from_millis(500);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(1);

impl Registry {
    /// Returns when the server has acknowledged. Until the returned future is dropped, it keeps the
    /// caller's instance running and subscribed, also across a restart, and sends updates to
    /// `emitter`.
    pub async fn subscribe_to_resource(
        self: &Arc<Self>,
        caller: Caller,
        server: String,
        uri: String,
        emitter: EventSender,
    ) -> Result<BoxFuture<'static, ()>, CallError> {
        let registry = self.clone();
        let mut current = self.try_subscribe_to_resource(&caller, &server, &uri, &emitter).await?;
        Ok(Box::pin(async move {
            loop {
                let (lease, updates) = current;
                updates.await;
                let mut failure_count = 0;
                current = loop {
                    failure_count += 1;
                    sleep(compute_backoff(failure_count, MIN_RETRY_DELAY, MAX_RETRY_DELAY)).await;
                    match registry.try_subscribe_to_resource(&caller, &server, &uri, &emitter).await
                    {
                        Ok(renewed) => break renewed,
                        Err(CallError::Rpc(_)) => return,
                        Err(_) => {}
                    }
                };
                drop(lease);
                // The resource may have changed while there was no subscription.
                let params = RawObject::new().with_member("uri", uri.as_str());
                emitter.emit(CallEvent::Notification {
                    method: protocol::RESOURCE_UPDATED_METHOD.into(),
                    params,
                });
            }
        }))
    }

    async fn try_subscribe_to_resource(
        &self,
        caller: &Caller,
        server: &str,
        uri: &str,
        emitter: &EventSender,
    ) -> Result<(Lease, BoxFuture<'static, ()>), CallError> {
        let subscribe = async {
            let activation_lease =
                self.acquire_caller_lease(caller, server, LeaseKind::Activation)?;
            let config = activation_lease.instance.server.config.load_full();
            // A subscription outlasts reloads, so the rules are those of the server that it now
            // reaches.
            if !caller
                .principal
                .check_access(&config, |permissions| permissions.permits_uri(server, uri))
            {
                return Err(RpcError::invalid_params("The resource is no longer available.").into());
            }
            let call_timeout = config.tool_call_timeout_ms;
            let lease = activation_lease
                .instance
                .acquire_lease(LeaseKind::Preparation)
                .redirect_if_permitted(&caller.principal, None);
            let backend = lease.wait_for_backend().await?;
            let subscribe = backend.subscribe(caller.get_user_id(), uri, emitter.clone());
            let result = timeout(call_timeout.get(), subscribe).await;
            Ok((
                activation_lease,
                result
                    .map_err(|_| CallError::from_timeout("tool_call_timeout_ms", call_timeout))??,
            ))
        };
        subscribe.await.map_err(|failure: CallError| failure.with_server_name(server))
    }
}
