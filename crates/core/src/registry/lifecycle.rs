//! Starting and stopping instances for reasons other than a call.

use std::{sync::Arc, time::Duration};

use super::{
    Registry,
    error::{RegistryError, StartError},
    instances::{
        instance::{Lease, LeaseKind, StopRequest},
        scope::InstanceScope,
    },
};
use crate::{Caller, UserId, server::Isolation};

/// How long a speculative start waits for admission.
const PREWARM_TIMEOUT: Duration = Duration::from_secs(10);

/// Keeps a caller's instance running until all its clones are dropped.
#[derive(Clone)]
pub struct ActivationLease(Arc<Lease>);

impl ActivationLease {
    /// Starts the server if it is not running, with the priority of a call.
    pub async fn start_instance(&self) -> Result<(), RegistryError> {
        let instance = &self.0.instance;
        instance.state.lock().reconnect_count = 0;
        let lease = instance.acquire_lease(LeaseKind::Preparation).redirect_to_predecessor(None);
        match lease.wait_for_backend().await {
            // The session's next call acquires a lease on the new definition.
            Ok(_) | Err(StartError::Replaced) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

impl Registry {
    pub fn acquire_activation_lease(
        &self,
        caller: &Caller,
        server_name: &str,
    ) -> Result<ActivationLease, RegistryError> {
        let lease = self.acquire_caller_lease(caller, server_name, LeaseKind::Activation)?;
        Ok(ActivationLease(Arc::new(lease)))
    }

    /// Starts the caller's instance in the background before a likely call, if capacity allows.
    pub fn prewarm_instance(&self, caller: &Caller, server_name: &str) {
        if let Ok(lease) = self.acquire_caller_lease(caller, server_name, LeaseKind::Prewarm) {
            tokio::spawn(tokio::time::timeout(PREWARM_TIMEOUT, async move {
                lease.wait_for_backend().await.is_ok()
            }));
        }
    }

    /// Stops the caller's instance when its calls have ended, unless another caller needs it.
    pub fn stop_when_idle(&self, caller: &Caller, server_name: &str) {
        if let Ok(server) = self.get_server(server_name)
            && let Some(instance) = self.pool.find_instance(caller, &server)
        {
            instance.stop_when_idle(caller.get_user_id());
        }
    }

    /// Immediately stops the instances that match both filters, and clears their failures.
    pub fn stop_instances(&self, user: Option<&UserId>, server_name: Option<&str>) {
        self.pool.request_stop(user, server_name, StopRequest::Now);
    }

    /// Restarts the server's running instances. If it has none, its catalog is fetched again.
    pub fn restart_server(&self, name: &str) {
        let Ok(server) = self.get_server(name) else { return };
        let running: Vec<_> = (self.pool.instances.iter())
            .filter(|instance| instance.server.id == server.id)
            .filter_map(|instance| Some((instance.clone(), instance.state.lock().run.clone()?)))
            .collect();
        self.pool.request_stop(None, Some(name), StopRequest::NowForRestart);
        if running.is_empty() && !server.config.load().requires_user_credential() {
            self.pool.spawn_catalog_refresh(server);
        }
        for (instance, mut old_run) in running {
            tokio::spawn(async move {
                // The channel closes when the old run has ended.
                while old_run.changed().await.is_ok() {}
                instance.acquire_lease(LeaseKind::Prewarm).wait_for_backend().await.is_ok()
            });
        }
    }

    /// Stops the instances that only this legacy session could reach.
    pub fn end_session(&self, caller: &Caller) {
        let session_caller = Caller { workspace: None, ..caller.clone() };
        for entry in self.get_snapshot().entries() {
            if entry.server.isolation == Isolation::Session {
                self.stop_when_idle(&session_caller, &entry.server.name);
            }
        }
    }

    /// Starts the servers that have no catalog, and the shared ones with `auto_activate`.
    pub fn start_background_instances(self: &Arc<Self>) {
        self.fetch_missing_catalogs();
        for server in self.auto_start_servers.load().iter() {
            if server.config.load().isolation == Isolation::Shared {
                let lease =
                    self.pool.acquire_lease(server, InstanceScope::Shared, LeaseKind::Background);
                let _ = lease.instance.get_or_start_run();
            }
        }
    }

    /// Starts the caller's instances of servers that have `auto_activate`, at their first request.
    pub fn auto_start_user_instances(&self, caller: &Caller) {
        for server in self.auto_start_servers.load().iter() {
            if self.pool.find_instance(caller, server).is_none()
                && self.get_view(caller).find_server(&server.name).is_some()
            {
                self.prewarm_instance(caller, &server.name);
            }
        }
    }
}
