//! Per-user catalogs, which override the shared ones.
//!
//! A user's instance may list other tools than a new one, because of its credential or its state.
//! Such a catalog is visible to that user only.

use std::sync::{Arc, Weak};

use dashmap::DashMap;

use super::has_catalog_changed;
use crate::{
    UserId,
    caller::Principal,
    catalog::{Catalog, CatalogSnapshot},
    registry::server::RegisteredServer,
    server::ServerConfig,
    upstream::ConnectionState,
};

/// Derived snapshots are reused, because name tables are cached by a snapshot's address.
#[derive(Default)]
pub(super) struct UserCatalogs {
    overlays: DashMap<UserId, CatalogOverlay>,
    /// By user and credential cutoff.
    restricted_snapshots: DashMap<(UserId, i64), RestrictedSnapshot>,
}

#[derive(Default)]
struct CatalogOverlay {
    catalogs: Vec<UserCatalog>,
    /// The shared snapshot, and the result of applying `catalogs` to it.
    merged: Option<(Weak<CatalogSnapshot>, Arc<CatalogSnapshot>)>,
}

pub(super) struct UserCatalog {
    pub server: Arc<RegisteredServer>,
    pub catalog: Arc<Catalog>,
    /// `None` for a catalog that was fetched with the user's credential.
    pub source_connection: Option<Arc<ConnectionState>>,
    pub is_provisional: bool,
}

/// A user's snapshot without the catalogs that were fetched with a locked credential.
struct RestrictedSnapshot {
    source: Weak<CatalogSnapshot>,
    locked_servers: Vec<String>,
    snapshot: Arc<CatalogSnapshot>,
}

impl UserCatalog {
    pub fn new(server: &Arc<RegisteredServer>, catalog: Arc<Catalog>) -> Self {
        Self { server: server.clone(), catalog, source_connection: None, is_provisional: false }
    }

    fn is_disconnected(&self) -> bool {
        self.source_connection.as_ref().is_some_and(|state| state.get_close_reason().is_some())
    }
}

impl CatalogOverlay {
    fn find_catalog(&self, server: &RegisteredServer) -> Option<&UserCatalog> {
        self.catalogs.iter().find(|catalog| catalog.server.id == server.id)
    }
}

impl UserCatalogs {
    /// Applies the user's catalogs to `shared`, except for the servers for which `is_locked` holds.
    pub fn apply_permitted_overlay(
        &self,
        shared: Arc<CatalogSnapshot>,
        principal: &Principal,
        is_locked: impl Fn(&ServerConfig) -> bool,
    ) -> Arc<CatalogSnapshot> {
        if principal.credential_cutoff == 0 {
            return self.apply_overlay(shared, &principal.user);
        }
        let source = self.apply_overlay(shared.clone(), &principal.user);
        if Arc::ptr_eq(&source, &shared) {
            return shared;
        }
        let locked_servers: Vec<_> = (source.entries().iter())
            .filter(|entry| entry.upstream_catalog.is_some() && is_locked(&entry.server))
            .map(|entry| entry.server.name.clone())
            .collect();
        if locked_servers.is_empty() {
            return source;
        }
        let cache = &self.restricted_snapshots;
        let key = (principal.user.clone(), principal.credential_cutoff);
        if let Some(cached) = cache.get(&key)
            && cached.source.as_ptr() == Arc::as_ptr(&source)
            && cached.locked_servers == locked_servers
        {
            return cached.snapshot.clone();
        }
        let entries = source.entries().iter().filter_map(|entry| {
            let name = &entry.server.name;
            if locked_servers.contains(name) { shared.find_entry(name) } else { Some(entry) }
        });
        let snapshot = Arc::new(CatalogSnapshot::new(entries.cloned().collect()));
        cache.retain(|_, cached| cached.source.strong_count() > 0);
        let source = Arc::downgrade(&source);
        cache
            .insert(key, RestrictedSnapshot { source, locked_servers, snapshot: snapshot.clone() });
        snapshot
    }

    fn apply_overlay(&self, shared: Arc<CatalogSnapshot>, user: &UserId) -> Arc<CatalogSnapshot> {
        let Some(mut overlay) = self.overlays.get_mut(user) else { return shared };
        if let Some((base, merged)) = &overlay.merged
            && base.as_ptr() == Arc::as_ptr(&shared)
        {
            return merged.clone();
        }
        overlay.catalogs.retain(|catalog| !catalog.server.removed_by_reload.is_cancelled());
        let entries = shared.entries().iter().map(|entry| {
            match overlay.catalogs.iter().find(|catalog| catalog.server.name == entry.server.name) {
                Some(UserCatalog { server, catalog, .. }) => {
                    server.build_catalog_entry(Some(catalog.clone()), entry.fetch_error.clone())
                }
                None => entry.clone(),
            }
        });
        let merged = Arc::new(CatalogSnapshot::new(entries.collect()));
        overlay.merged = Some((Arc::downgrade(&shared), merged.clone()));
        merged
    }

    /// A new shared catalog supersedes the catalogs of instances that have stopped.
    pub fn remove_stale_catalogs(&self, server: &RegisteredServer) {
        self.overlays.retain(|_, overlay| {
            let is_stale =
                |catalog: &UserCatalog| catalog.server.id == server.id && catalog.is_disconnected();
            overlay.catalogs.retain(|catalog| !is_stale(catalog));
            !overlay.catalogs.is_empty()
        });
    }

    pub fn get(&self, user: &UserId, server: &RegisteredServer) -> Option<Arc<Catalog>> {
        Some(self.overlays.get(user)?.find_catalog(server)?.catalog.clone())
    }

    pub fn is_provisional(&self, user: &UserId, server: &RegisteredServer) -> bool {
        let Some(overlay) = self.overlays.get(user) else { return false };
        overlay.find_catalog(server).is_some_and(|catalog| catalog.is_provisional)
    }

    /// Returns `true` if the user's view has changed.
    pub fn set(&self, user: &UserId, server: &RegisteredServer, new: Option<UserCatalog>) -> bool {
        let mut overlay = self.overlays.entry(user.clone()).or_default();
        let old = overlay.catalogs.extract_if(.., |catalog| catalog.server.id == server.id).last();
        let has_changed = has_catalog_changed(
            old.as_ref().map(|old| &*old.catalog),
            new.as_ref().map(|new| &*new.catalog),
        );
        overlay.catalogs.extend(new);
        overlay.merged = None;
        drop(overlay);
        self.overlays.remove_if(user, |_, overlay| overlay.catalogs.is_empty());
        has_changed
    }
}
