//! The configured servers: the last stage of the request path.
//!
//! [`Registry`] maps server names to their current definitions and checks a caller's access. It
//! delegates the rest to three components, of which only the pool knows the other two:
//!
//! - `instances`: the pool that starts, shares and stops processes and sessions.
//! - `catalogs`: the cache of what each server offers, with its storage and tool approvals.
//! - `notifications`: the bus for server notifications that belong to no call.

mod calls;
mod catalogs;
mod cleanup;
mod discovery;
mod error;
mod forwarding;
mod install;
mod instances;
mod lifecycle;
mod notifications;
mod server;
mod status;
mod subscriptions;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;
pub use calls::RESET_NOTICE_PREFIX;
pub use catalogs::queries::{CatalogQueries, KnownTool, KnownToolQueries, ToolChange};
pub use cleanup::{is_user_directory, remove_user_directories};
pub use error::{RegistryError, StartError, SyncError};
pub use forwarding::{FORWARDING_PROTOCOL, ForwardingState};
use gateway_base::FastHashBuilder;
use gateway_sandbox::ProcessSettings;
use gateway_store::Store;
pub use instances::admission::CapacityLimits;
pub use lifecycle::ActivationLease;
pub use notifications::ServerNotifications;
pub use status::{InstanceStatus, ServerState, ServerStatus};
use tokio::sync::watch;

use self::{
    catalogs::CatalogCache,
    instances::{
        InstancePool,
        backend::Backend,
        instance::{Lease, LeaseKind},
        scope::InstanceKey,
    },
    server::RegisteredServer,
};
use crate::{
    Caller, UserId,
    audit::AuditLog,
    caller::Principal,
    catalog::{CatalogSnapshot, CatalogView},
    credentials::{CredentialManager, CredentialState},
    fingerprint::FingerprintKey,
    server::ServerConfig,
    upstream::Connector,
};

type ServerMap = HashMap<String, Arc<RegisteredServer>, FastHashBuilder>;

pub struct Registry {
    pool: Arc<InstancePool>,
    catalogs: Arc<CatalogCache>,
    credentials: Option<Arc<CredentialManager>>,
    servers: ArcSwap<ServerMap>,
    /// The servers that have `auto_activate`.
    auto_start_servers: ArcSwap<Vec<Arc<RegisteredServer>>>,
    next_server_id: AtomicU64,
    /// Serializes reloads of the config and of the store.
    update_lock: tokio::sync::Mutex<()>,
}

/// Access to durable state. Without it, catalogs last only as long as the process.
pub struct Persistence {
    pub store: Store,
    pub credentials: Arc<CredentialManager>,
    pub audit: Arc<AuditLog>,
    pub fingerprint_key: FingerprintKey,
}

impl Registry {
    pub fn new(
        connector: Box<dyn Connector>,
        mut process_settings: ProcessSettings,
        persistence: Option<Persistence>,
    ) -> Arc<Self> {
        let mut credentials = None;
        let mut catalogs = CatalogCache::default();
        if let Some(persistence) = persistence {
            let key = persistence.fingerprint_key;
            process_settings.cache_name_salt = key.derive_salt("packages").into();
            credentials = Some(persistence.credentials);
            catalogs = CatalogCache::with_store(persistence.store, key, persistence.audit);
        }
        let catalogs = Arc::new(catalogs);
        Arc::new(Self {
            pool: InstancePool::new(
                connector,
                process_settings,
                credentials.clone(),
                catalogs.clone(),
            ),
            catalogs,
            credentials,
            servers: ArcSwap::default(),
            auto_start_servers: ArcSwap::default(),
            next_server_id: AtomicU64::new(0),
            update_lock: Default::default(),
        })
    }

    /// Replaces the configured servers with `configs` and loads their stored catalogs, at startup
    /// and at each reload. It starts no instance.
    pub async fn configure(&self, configs: Vec<ServerConfig>, limits: CapacityLimits) {
        self.configure_with_callback(configs, limits, || {}).await;
    }

    /// Also runs `on_commit`, which must not read the snapshot, as the servers are published.
    pub async fn configure_with_callback(
        &self,
        configs: Vec<ServerConfig>,
        limits: CapacityLimits,
        on_commit: impl FnOnce(),
    ) {
        let _guard = self.update_lock.lock().await;
        self.pool.admission.state.lock().limits = limits;
        self.catalogs.update_stored_fingerprints(&configs).await;
        let old_servers = self.servers.load_full();
        let mut servers = ServerMap::default();
        let mut updates = Vec::new();
        for config in configs.into_iter().filter(|config| config.enabled).map(Arc::new) {
            let mut stored_catalog = None;
            let server = match old_servers.get(&config.name) {
                Some(old) if old.has_same_runtime_settings(&config) => old.clone(),
                _ => {
                    let server = self.create_server(config.clone());
                    match self.catalogs.load_stored_catalogs(&server).await {
                        Ok(catalog) => stored_catalog = catalog.flatten(),
                        Err(error) => {
                            tracing::warn!(server = server.name, %error, "no stored catalog");
                        }
                    }
                    server
                }
            };
            servers.insert(server.name.clone(), server.clone());
            updates.push((server, config, stored_catalog));
        }

        // Under the snapshot's lock, so that no removed server publishes a catalog afterwards.
        self.catalogs.replace_snapshot(|snapshot| {
            on_commit();
            let is_retained =
                |old: &RegisteredServer| servers.get(&old.name).is_some_and(|new| new.id == old.id);
            for old in old_servers.values().filter(|old| !is_retained(old)) {
                old.removed_by_reload.cancel();
            }
            let entries = updates.into_iter().map(|(server, config, stored_catalog)| {
                server.config.store(config);
                match snapshot.find_entry(&server.name) {
                    Some(entry) if is_retained(&old_servers[&server.name]) => {
                        server.rebuild_catalog_entry(entry)
                    }
                    _ => server.build_catalog_entry(stored_catalog, None),
                }
            });
            let new_snapshot = CatalogSnapshot::new(entries.collect());
            let auto_started = servers.values().filter(|server| server.config.load().auto_activate);
            self.auto_start_servers.store(Arc::new(auto_started.cloned().collect()));
            self.servers.store(Arc::new(servers));
            new_snapshot
        });
        // Their idle timeouts may have changed.
        for instance in &self.pool.instances {
            instance.state_changed.notify_waiters();
        }
    }

    fn create_server(&self, config: Arc<ServerConfig>) -> Arc<RegisteredServer> {
        let id = self.next_server_id.fetch_add(1, Relaxed);
        let fingerprint = self.catalogs.compute_fingerprint(&config);
        Arc::new(RegisteredServer::new(id, config, fingerprint, self.pool.shutdown.child_token()))
    }

    /// Loads the credentials, approvals and catalogs that other processes have stored.
    pub async fn sync_from_store(&self) -> Result<(), SyncError> {
        let Some(credentials) = &self.credentials else { return Ok(()) };
        let _guard = self.update_lock.lock().await;
        let servers = self.servers.load_full();
        if servers.values().any(|server| server.config.load().requires_user_credential()) {
            let on_change = |user: &UserId, server_name: &str| {
                self.stop_instances(Some(user), Some(server_name));
                // Only the store knows whether a catalog was fetched with the new credential.
                if let Some(server) = servers.get(server_name) {
                    self.catalogs.invalidate_user_catalog(server, user);
                }
            };
            credentials.reload_credentials(on_change).await?;
        }
        for server in servers.values() {
            self.catalogs.sync_from_store(server).await?;
        }
        Ok(())
    }

    pub fn get_view(&self, caller: &Caller) -> CatalogView {
        let principal = &caller.principal;
        let snapshot = self.catalogs.get_user_snapshot(principal, |server| {
            self.pool.is_credential_denied(principal, server)
        });
        CatalogView::new(snapshot, principal.clone())
    }

    pub fn get_snapshot(&self) -> Arc<CatalogSnapshot> {
        self.catalogs.get_snapshot()
    }

    /// Also signals a change that affects only one user's view.
    pub fn watch_snapshots(&self) -> watch::Receiver<Arc<CatalogSnapshot>> {
        self.catalogs.watch_snapshots()
    }

    pub fn watch_activity(&self) -> watch::Receiver<()> {
        self.pool.activity.subscribe()
    }

    pub fn get_forwarding(&self) -> &Arc<ForwardingState> {
        &self.pool.forwarding
    }

    /// Subscribes to the notifications of the caller's instances, without starting any.
    pub fn subscribe_to_notifications(
        &self,
        caller: Caller,
        server_filter: Option<&str>,
    ) -> ServerNotifications {
        self.pool.notifications.subscribe(caller, server_filter)
    }

    /// Stops every instance. Returns when their processes have exited and catalogs are saved.
    pub async fn shut_down(&self) {
        self.pool.shut_down().await;
        self.catalogs.wait_for_saves().await;
    }

    /// The page on which to connect `server`, if `principal` has no usable credential for it.
    pub fn get_connect_url(&self, principal: &Principal, server: &ServerConfig) -> Option<String> {
        match self.check_credential(principal, server) {
            Err(
                RegistryError::CredentialMissing { connect_url }
                | RegistryError::CredentialLocked { connect_url },
            ) => Some(connect_url),
            _ => None,
        }
    }

    fn check_credential(
        &self,
        principal: &Principal,
        server: &ServerConfig,
    ) -> Result<(), RegistryError> {
        let Some(credentials) = &self.credentials else { return Ok(()) };
        let build_url = || credentials.build_connect_url(&principal.user, &server.name);
        Err(match credentials.get_state(principal, server) {
            CredentialState::Usable => return Ok(()),
            CredentialState::Missing => {
                RegistryError::CredentialMissing { connect_url: build_url() }
            }
            CredentialState::Locked => RegistryError::CredentialLocked { connect_url: build_url() },
        })
    }

    fn get_server(&self, name: &str) -> Result<Arc<RegisteredServer>, RegistryError> {
        self.servers.load().get(name).cloned().ok_or(RegistryError::NotConfigured)
    }

    /// The backend that the caller's next request would reach, if it is running.
    fn find_running_backend(&self, caller: &Caller, server_name: &str) -> Option<Arc<Backend>> {
        let server = self.get_server(server_name).ok()?;
        let instance = self.pool.find_instance(caller, &server)?;
        if instance.is_locked_for(&caller.principal) {
            return None;
        }
        let lease = instance.acquire_lease(LeaseKind::Background).redirect_to_predecessor(None);
        lease.instance.state.lock().get_backend()
    }

    fn acquire_caller_lease(
        &self,
        caller: &Caller,
        server_name: &str,
        kind: LeaseKind,
    ) -> Result<Lease, RegistryError> {
        let server = self.get_server(server_name)?;
        let config = server.config.load();
        let principal = &caller.principal;
        if !principal
            .check_access(&config, |permissions| permissions.can_access_server(server_name))
        {
            return Err(RegistryError::NotConfigured);
        }
        if config.is_sandboxed()
            && !self.pool.process_settings.is_sandbox_supported
            && !principal.check_access(&config, |permissions| permissions.is_admin())
        {
            return Err(RegistryError::SandboxUnsupported);
        }
        self.check_credential(principal, &config)?;
        let key = InstanceKey::from_caller(caller, &server);
        let lease = self.pool.acquire_lease_by_key(&server, key, kind);
        if lease.instance.is_locked_for(principal) {
            return Err(RegistryError::Stopping);
        }
        lease.instance.state.lock().prefers_legacy = server.is_newer_than(caller);
        Ok(lease)
    }
}
