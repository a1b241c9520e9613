//! The cache of each server's catalog, which lets clients list tools without starting a server.

mod approvals;
mod overlays;
pub mod queries;
mod redacted_approvals;
mod storage;

use std::sync::{Arc, atomic::Ordering::Relaxed};

use gateway_store::{Store, StoreError};
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

use self::{
    approvals::ApprovalTracker,
    overlays::{UserCatalog, UserCatalogs},
    storage::CatalogStorage,
};
use super::server::RegisteredServer;
use crate::{
    UserId,
    audit::AuditLog,
    caller::Principal,
    catalog::{Catalog, CatalogSnapshot, ServerCatalogEntry},
    fingerprint::{Fingerprint, FingerprintKey},
    server::{ServerConfig, ServerFailure},
    upstream::ConnectionState,
};

pub(crate) type FetchResult = Result<Arc<Catalog>, ServerFailure>;

#[derive(Default)]
pub(crate) struct CatalogCache {
    /// The shared catalogs.
    snapshot: watch::Sender<Arc<CatalogSnapshot>>,
    user_catalogs: UserCatalogs,
    storage: Option<CatalogStorage>,
    approvals: Option<ApprovalTracker>,
    /// Tracked, so that a command which exits right after a fetch does not lose the catalog.
    saves: TaskTracker,
}

impl CatalogCache {
    pub fn with_store(store: Store, fingerprint_key: FingerprintKey, audit: Arc<AuditLog>) -> Self {
        Self {
            approvals: Some(ApprovalTracker { store: store.clone(), audit }),
            storage: Some(CatalogStorage { store, fingerprint_key }),
            ..Self::default()
        }
    }

    pub fn get_snapshot(&self) -> Arc<CatalogSnapshot> {
        self.snapshot.borrow().clone()
    }

    pub fn watch_snapshots(&self) -> watch::Receiver<Arc<CatalogSnapshot>> {
        self.snapshot.subscribe()
    }

    /// Runs `build` on the current snapshot, under its lock.
    pub fn replace_snapshot(&self, build: impl FnOnce(&CatalogSnapshot) -> CatalogSnapshot) {
        self.snapshot.send_modify(|snapshot| *snapshot = Arc::new(build(snapshot)));
    }

    /// The snapshot with the user's catalogs, except for the servers for which `is_locked` holds.
    pub fn get_user_snapshot(
        &self,
        principal: &Principal,
        is_locked: impl Fn(&ServerConfig) -> bool,
    ) -> Arc<CatalogSnapshot> {
        self.user_catalogs.apply_permitted_overlay(self.get_snapshot(), principal, is_locked)
    }

    pub fn has_catalog(&self, server: &RegisteredServer) -> bool {
        self.snapshot.borrow().find_entry(&server.name).is_some_and(|entry| entry.catalog.is_some())
    }

    pub fn has_user_catalog(&self, server: &RegisteredServer, user: &UserId) -> bool {
        self.user_catalogs.get(user, server).is_some()
    }

    fn get_shared_catalog(&self, server: &RegisteredServer) -> Option<Arc<Catalog>> {
        self.snapshot.borrow().find_entry(&server.name)?.upstream_catalog.clone()
    }

    /// Replaces the entry of `server` under the snapshot's lock, unless `update` returns `None`.
    fn update_entry(
        &self,
        server: &RegisteredServer,
        update: impl FnOnce(&ServerCatalogEntry) -> Option<ServerCatalogEntry>,
    ) {
        self.snapshot.send_if_modified(|snapshot| {
            let Some(entry) = snapshot.find_entry(&server.name).and_then(update) else {
                return false;
            };
            *snapshot = Arc::new(snapshot.with_entry(entry));
            true
        });
    }

    /// Awaits `fetch` and publishes its result. A failure keeps the previous catalog.
    ///
    /// A provisional catalog may belong to a previous definition, so it is not stored.
    pub async fn update_shared_catalog(
        self: &Arc<Self>,
        server: &Arc<RegisteredServer>,
        fetch: impl Future<Output = FetchResult>,
        is_provisional: bool,
    ) -> FetchResult {
        let fetch_id = server.catalog.allocate_fetch_id();
        let catalog = match fetch.await {
            Ok(catalog) => catalog,
            Err(failure) => {
                self.publish_failure(server, fetch_id, &failure);
                return Err(failure);
            }
        };
        self.record_replacement(server, None, &catalog, self.get_shared_catalog(server)).await;
        if self.publish_catalog(server, fetch_id, &catalog, is_provisional) {
            self.saves.spawn(self.clone().save_shared_catalog(server.clone()));
        }
        Ok(catalog)
    }

    pub fn publish_failure(
        &self,
        server: &RegisteredServer,
        fetch_id: u64,
        failure: &ServerFailure,
    ) {
        self.update_entry(server, |entry| {
            let is_new =
                is_latest_fetch(server, fetch_id) && entry.fetch_error.as_ref() != Some(failure);
            is_new
                .then(|| ServerCatalogEntry { fetch_error: Some(failure.clone()), ..entry.clone() })
        });
    }

    /// Returns `true` if `catalog` has to be saved.
    fn publish_catalog(
        &self,
        server: &RegisteredServer,
        fetch_id: u64,
        catalog: &Arc<Catalog>,
        is_provisional: bool,
    ) -> bool {
        let mut must_save = false;
        self.update_entry(server, |entry| {
            if !is_latest_fetch(server, fetch_id) {
                return None;
            }
            server.catalog.published_fetch_id.store(fetch_id, Relaxed);
            let is_new = has_catalog_changed(entry.upstream_catalog.as_deref(), Some(catalog));
            let is_unsaved = is_new || server.catalog.is_provisional.load(Relaxed);
            server.catalog.is_provisional.store(is_unsaved && is_provisional, Relaxed);
            must_save = is_unsaved && !is_provisional;
            if must_save {
                *server.catalog.unsaved.lock() = Some(catalog.clone());
            }
            if !is_new {
                let had_failed = entry.fetch_error.is_some();
                return had_failed
                    .then(|| ServerCatalogEntry { fetch_error: None, ..entry.clone() });
            }
            tracing::info!(server = server.name, tools = catalog.tools.len(), "read its catalog");
            for reason in &catalog.withheld_reasons {
                tracing::warn!(server = server.name, reason, "withholding part of its catalog");
            }
            self.user_catalogs.remove_stale_catalogs(server);
            Some(server.build_catalog_entry(Some(catalog.clone()), None))
        });
        must_save
    }

    async fn save_shared_catalog(self: Arc<Self>, server: Arc<RegisteredServer>) {
        // Saves are serialized, and each writes the latest catalog.
        let _guard = server.catalog.save_lock.lock().await;
        let catalog = server.catalog.unsaved.lock().take();
        if let (Some(storage), Some(catalog)) = (&self.storage, catalog) {
            storage.save_catalog(&server, None, &catalog).await;
        }
    }

    pub async fn wait_for_saves(&self) {
        self.saves.close();
        self.saves.wait().await;
    }

    /// Publishes a catalog that was fetched with the credential of `user`, and stores it unless it
    /// is provisional.
    pub async fn update_credential_catalog(
        &self,
        server: &Arc<RegisteredServer>,
        user: &UserId,
        catalog: &Arc<Catalog>,
        is_provisional: bool,
    ) {
        let previous = self.user_catalogs.get(user, server);
        let is_confirmation = !is_provisional && self.user_catalogs.is_provisional(user, server);
        if !is_confirmation && !has_catalog_changed(previous.as_deref(), Some(catalog)) {
            return;
        }
        self.record_replacement(server, Some(user), catalog, previous).await;
        if let Some(storage) = &self.storage
            && !is_provisional
        {
            storage.save_catalog(server, Some(user), catalog).await;
        }
        let user_catalog =
            UserCatalog { is_provisional, ..UserCatalog::new(server, catalog.clone()) };
        self.set_user_catalog(server, user, Some(user_catalog));
    }

    /// Shows `user` the catalog of their instance, without storing it. Returns `true` if it
    /// differs from the shared catalog.
    pub async fn update_instance_catalog(
        &self,
        server: &Arc<RegisteredServer>,
        user: &UserId,
        catalog: &Arc<Catalog>,
        connection: &Arc<ConnectionState>,
    ) -> bool {
        if !has_catalog_changed(self.get_shared_catalog(server).as_deref(), Some(catalog)) {
            self.set_user_catalog(server, user, None);
            return false;
        }
        self.record_tool_changes(server, catalog, None).await;
        let user_catalog = UserCatalog {
            source_connection: Some(connection.clone()),
            ..UserCatalog::new(server, catalog.clone())
        };
        self.set_user_catalog(server, user, Some(user_catalog));
        true
    }

    /// Drops the catalog of `user` until it is loaded from the store or fetched again.
    pub fn invalidate_user_catalog(&self, server: &RegisteredServer, user: &UserId) {
        self.set_user_catalog(server, user, None);
        server.catalog.stored_timestamps.lock().remove(&Some(user.clone()));
    }

    fn set_user_catalog(
        &self,
        server: &RegisteredServer,
        user: &UserId,
        catalog: Option<UserCatalog>,
    ) {
        if self.user_catalogs.set(user, server, catalog) {
            self.snapshot.send_modify(|_| {});
        }
    }

    /// Records how `catalog` differs from `previous`. After a config change `previous` is `None`,
    /// and the latest stored catalog shows which tools were removed or rolled back.
    async fn record_replacement(
        &self,
        server: &RegisteredServer,
        user: Option<&UserId>,
        catalog: &Catalog,
        mut previous: Option<Arc<Catalog>>,
    ) {
        if let (None, Some(storage)) = (&previous, &self.storage) {
            previous = storage.load_latest_catalog(server, user).await;
        }
        self.record_tool_changes(server, catalog, previous.as_deref()).await;
    }

    async fn record_tool_changes(
        &self,
        server: &RegisteredServer,
        catalog: &Catalog,
        previous: Option<&Catalog>,
    ) {
        let Some(approvals) = &self.approvals else { return };
        match approvals.record_tool_changes(server, catalog, previous).await {
            Ok(true) => self.apply_approvals(server),
            Ok(false) => {}
            // The new tools stay unapproved.
            Err(error) => {
                tracing::warn!(server = server.name, %error, "could not record its tools")
            }
        }
    }

    fn apply_approvals(&self, server: &RegisteredServer) {
        self.update_entry(server, |entry| {
            // During a reload, the entry of that name may belong to another definition.
            let is_same_definition = Arc::ptr_eq(&entry.server, &server.config.load());
            is_same_definition.then(|| server.rebuild_catalog_entry(entry))
        });
    }

    pub fn compute_fingerprint(&self, config: &ServerConfig) -> Fingerprint {
        Fingerprint::new(config, self.storage.as_ref().map(|storage| &storage.fingerprint_key))
    }

    /// After a failure the stored fingerprints still match, and the next reload tries again.
    pub async fn update_stored_fingerprints(&self, configs: &[ServerConfig]) {
        if let Some(storage) = &self.storage
            && let Err(error) = storage.update_fingerprints(configs).await
        {
            tracing::warn!(%error, "could not update the fingerprints of the stored catalogs");
        }
    }

    /// Publishes the approvals and catalogs of `server` that have changed in the store.
    pub async fn sync_from_store(&self, server: &Arc<RegisteredServer>) -> Result<(), StoreError> {
        if let Some(catalog) = self.load_stored_catalogs(server).await? {
            self.update_entry(server, |entry| {
                has_catalog_changed(entry.upstream_catalog.as_deref(), catalog.as_deref())
                    .then(|| server.build_catalog_entry(catalog, None))
            });
        }
        Ok(())
    }

    /// Loads the approvals and the per-user catalogs of `server`. Returns `Some` if the stored
    /// shared catalog has changed, with `None` inside if it was deleted.
    pub async fn load_stored_catalogs(
        &self,
        server: &Arc<RegisteredServer>,
    ) -> Result<Option<Option<Arc<Catalog>>>, StoreError> {
        let (Some(storage), Some(approvals)) = (&self.storage, &self.approvals) else {
            return Ok(None);
        };
        if approvals.load_approvals(server).await? {
            self.apply_approvals(server);
        }
        let stored = storage.list_timestamps(server).await?;
        let loaded = server.catalog.stored_timestamps.lock().clone();
        let updated = stored.keys().filter(|user| loaded.get(user) != stored.get(user));
        let deleted = loaded.keys().filter(|user| !stored.contains_key(user));
        let mut shared_catalog = None;
        for user in updated.chain(deleted) {
            let catalog = storage.load_catalog(server, user.as_ref()).await?;
            if let Some(catalog) = &catalog {
                server.detected_protocol.set_if_unknown(catalog.protocol_version);
            }
            match user {
                Some(user) => {
                    let catalog = catalog.map(|catalog| UserCatalog::new(server, catalog));
                    self.set_user_catalog(server, user, catalog);
                }
                // This process has fetched a newer one.
                None if server.catalog.is_save_pending() => {}
                None if catalog.is_some() || server.config.load().requires_user_credential() => {
                    shared_catalog = Some(catalog);
                }
                None => {}
            }
        }
        *server.catalog.stored_timestamps.lock() = stored;
        Ok(shared_catalog)
    }
}

fn is_latest_fetch(server: &RegisteredServer, fetch_id: u64) -> bool {
    !server.removed_by_reload.is_cancelled()
        && fetch_id > server.catalog.published_fetch_id.load(Relaxed)
}

fn has_catalog_changed(old: Option<&Catalog>, new: Option<&Catalog>) -> bool {
    match (old, new) {
        (Some(old), Some(new)) => old.differs_from(new),
        _ => old.is_some() != new.is_some(),
    }
}
