//! The pool of instances: it starts, shares and stops the processes and sessions of servers.

pub mod admission;
pub mod backend;
mod directory;
pub mod instance;
mod reauthorization;
pub mod scope;
mod supervisor;

use std::{sync::Arc, time::Duration};

use dashmap::DashMap;
use gateway_base::FastHashBuilder;
use gateway_sandbox::ProcessSettings;
use tokio::{sync::watch, time::Instant};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{
    admission::AdmissionController,
    backend::Backend,
    directory::DirectoryTable,
    instance::{Instance, Lease, LeaseKind, StopRequest},
    scope::{InstanceKey, InstanceScope},
};
use super::{
    catalogs::{CatalogCache, FetchResult},
    error::add_context,
    forwarding::ForwardingState,
    notifications::NotificationBus,
    server::RegisteredServer,
};
use crate::{
    Caller, UserId, caller::Principal, credentials::CredentialManager, server::ServerConfig,
    upstream::Connector,
};

/// Some servers list slightly different tools at every start, and would be rechecked endlessly.
const MIN_RECHECK_INTERVAL: Duration = Duration::from_mins(10);

pub(crate) struct InstancePool {
    pub connector: Box<dyn Connector>,
    pub process_settings: Arc<ProcessSettings>,
    pub credentials: Option<Arc<CredentialManager>>,
    pub catalogs: Arc<CatalogCache>,
    pub notifications: Arc<NotificationBus>,
    pub forwarding: Arc<ForwardingState>,
    pub instances: DashMap<InstanceKey, Arc<Instance>, FastHashBuilder>,
    pub directories: DirectoryTable,
    pub admission: AdmissionController,
    /// Signals that an instance has started or stopped.
    pub activity: watch::Sender<()>,
    pub supervisors: TaskTracker,
    pub shutdown: CancellationToken,
}

impl InstancePool {
    pub fn new(
        connector: Box<dyn Connector>,
        process_settings: ProcessSettings,
        credentials: Option<Arc<CredentialManager>>,
        catalogs: Arc<CatalogCache>,
    ) -> Arc<Self> {
        Arc::new(Self {
            connector,
            process_settings: Arc::new(process_settings),
            credentials,
            catalogs,
            notifications: Arc::default(),
            forwarding: Arc::default(),
            instances: DashMap::default(),
            directories: DirectoryTable::default(),
            admission: AdmissionController::default(),
            activity: watch::Sender::default(),
            supervisors: TaskTracker::new(),
            shutdown: CancellationToken::new(),
        })
    }

    pub fn find_instance(
        &self,
        caller: &Caller,
        server: &RegisteredServer,
    ) -> Option<Arc<Instance>> {
        Some(self.instances.get(&InstanceKey::from_caller(caller, server))?.clone())
    }

    pub fn acquire_lease(
        self: &Arc<Self>,
        server: &Arc<RegisteredServer>,
        scope: InstanceScope,
        kind: LeaseKind,
    ) -> Lease {
        let key = InstanceKey { server_id: server.id, scope, is_for_legacy: false };
        self.acquire_lease_by_key(server, key, kind)
    }

    pub fn acquire_lease_by_key(
        self: &Arc<Self>,
        server: &Arc<RegisteredServer>,
        key: InstanceKey,
        kind: LeaseKind,
    ) -> Lease {
        let scope = key.scope.clone();
        let create_instance = || Instance::new(self.clone(), server.clone(), scope);
        self.instances.entry(key).or_insert_with(create_instance).acquire_lease(kind)
    }

    /// Applies `request` to the instances that match both filters, and clears their failures.
    pub fn request_stop(&self, user: Option<&UserId>, server: Option<&str>, request: StopRequest) {
        let instances = self.instances.iter().filter(|instance| {
            user.is_none_or(|user| instance.scope.get_user_id() == Some(user))
                && server.is_none_or(|name| instance.server.name == name)
        });
        for instance in instances {
            let mut state = instance.state.lock();
            state.stop_request = state.run.is_some().then_some(request);
            state.failure = None;
            instance.state_changed.notify_waiters();
        }
    }

    pub async fn shut_down(&self) {
        self.shutdown.cancel();
        self.supervisors.close();
        self.supervisors.wait().await;
    }

    /// Whether the user's credential for `server` predates the cutoff of `principal`.
    pub fn is_credential_denied(&self, principal: &Principal, server: &ServerConfig) -> bool {
        self.credentials
            .as_ref()
            .is_some_and(|manager| manager.is_credential_denied(principal, server))
    }

    pub async fn fetch_shared_catalog(
        &self,
        server: &Arc<RegisteredServer>,
        backend: &Backend,
    ) -> FetchResult {
        let fetch = fetch_catalog(server, None, backend);
        self.catalogs.update_shared_catalog(server, fetch, backend.is_provisional_for(server)).await
    }

    /// A failure keeps the user's previous catalog. `is_new_run` is `true` if no call can have
    /// changed the state of the instance yet.
    pub async fn fetch_user_catalog(
        self: &Arc<Self>,
        server: &Arc<RegisteredServer>,
        user: &UserId,
        backend: &Backend,
        is_new_run: bool,
    ) -> FetchResult {
        let config = server.config.load_full();
        let catalog = fetch_catalog(server, Some(user), backend).await?;
        if config.requires_user_credential() {
            let is_provisional = backend.is_provisional_for(server);
            self.catalogs.update_credential_catalog(server, user, &catalog, is_provisional).await;
            return Ok(catalog);
        }
        let connection = backend.get_connection_state();
        let differs =
            self.catalogs.update_instance_catalog(server, user, &catalog, connection).await;
        // The server itself may have changed, which only a discovery-only instance can show.
        if differs && (is_new_run || config.as_http().is_some()) {
            let mut last_recheck = server.catalog.last_recheck.lock();
            if last_recheck.is_none_or(|time| time.elapsed() >= MIN_RECHECK_INTERVAL) {
                *last_recheck = Some(Instant::now());
                self.spawn_catalog_refresh(server.clone());
            }
        }
        Ok(catalog)
    }

    pub fn spawn_catalog_refresh(self: &Arc<Self>, server: Arc<RegisteredServer>) {
        let pool = self.clone();
        tokio::spawn(async move {
            let scope = InstanceScope::for_catalog(&server.config.load());
            let lease = pool.acquire_lease(&server, scope, LeaseKind::Background);
            if let Ok(backend) = lease.wait_for_backend().await {
                let _ = pool.fetch_shared_catalog(&server, &backend).await;
            }
        });
    }
}

/// `user` is the user of the instance, for the log.
async fn fetch_catalog(
    server: &RegisteredServer,
    user: Option<&UserId>,
    backend: &Backend,
) -> FetchResult {
    backend.fetch_catalog(&server.config.load_full()).await.map(Arc::new).map_err(|failure| {
        let user = user.map(UserId::as_str);
        tracing::warn!(server = server.name, user, reason = %failure, "could not read its tools");
        add_context("its tools could not be read", failure)
    })
}
