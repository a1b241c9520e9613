//! The state that the registry keeps for one definition of a server.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{
    Caller, UserId,
    catalog::{Catalog, ServerCatalogEntry, build_connect_placeholder, build_effective_catalog},
    fingerprint::{Fingerprint, is_same_server},
    server::{ProtocolSetting, ServerConfig, ServerFailure},
    upstream::{DenialHistory, DetectedProtocol},
};

/// Lasts until a reload changes how the server runs. Other reloads only replace `config`.
pub(crate) struct RegisteredServer {
    pub id: u64,
    pub name: String,
    pub fingerprint: Fingerprint,
    pub config: ArcSwap<ServerConfig>,
    pub detected_protocol: DetectedProtocol,
    pub catalog: CatalogState,
    pub denials: Arc<DenialHistory>,
    pub approvals: ArcSwap<ToolApprovals>,
    /// Held while `approvals` is loaded from the store.
    pub approvals_lock: tokio::sync::Mutex<()>,
    /// Cancelled when a reload removes or replaces it. Its instances stop when their calls end.
    pub removed_by_reload: CancellationToken,
}

/// The progress of fetching and saving a server's catalogs.
#[derive(Default)]
pub(crate) struct CatalogState {
    fetch_count: AtomicU64,
    pub published_fetch_id: AtomicU64,
    pub has_background_fetch: AtomicBool,
    /// The published catalog is provisional, and so has not been saved.
    pub is_provisional: AtomicBool,
    pub last_recheck: Mutex<Option<Instant>>,
    /// Locked during an initial fetch. Holds the time and the cause of the last failure.
    pub initial_fetch_error: tokio::sync::Mutex<Option<(Instant, ServerFailure)>>,
    pub unsaved: Mutex<Option<Arc<Catalog>>>,
    pub save_lock: tokio::sync::Mutex<()>,
    /// The fetch time of each stored catalog that has been loaded.
    pub stored_timestamps: Mutex<HashMap<Option<UserId>, i64>>,
}

/// The digests of a server's tools that the store has recorded.
#[derive(Default)]
pub(crate) struct ToolApprovals {
    pub approved: HashSet<[u8; 32]>,
    pub pending: HashSet<[u8; 32]>,
}

impl CatalogState {
    pub fn is_save_pending(&self) -> bool {
        self.unsaved.lock().is_some() || self.save_lock.try_lock().is_err()
    }

    /// Orders fetches by their start, so that a slow one cannot replace the result of a later one.
    pub fn allocate_fetch_id(&self) -> u64 {
        self.fetch_count.fetch_add(1, Relaxed) + 1
    }
}

impl RegisteredServer {
    pub fn new(
        id: u64,
        config: Arc<ServerConfig>,
        fingerprint: Fingerprint,
        removed_by_reload: CancellationToken,
    ) -> Self {
        Self {
            id,
            name: config.name.clone(),
            fingerprint,
            config: ArcSwap::new(config),
            detected_protocol: DetectedProtocol::default(),
            catalog: CatalogState::default(),
            denials: Arc::default(),
            approvals: ArcSwap::default(),
            approvals_lock: Default::default(),
            removed_by_reload,
        }
    }

    /// Whether this server's processes may keep running under `config`.
    pub fn has_same_runtime_settings(&self, config: &ServerConfig) -> bool {
        let current = self.config.load();
        is_same_server(config, &current)
            && config.upstream.is_equivalent(&current.upstream)
            && config.isolation == current.isolation
            && config.max_message_bytes == current.max_message_bytes
    }

    /// Whether the server was detected as modern, and `caller` is legacy.
    pub fn is_newer_than(&self, caller: &Caller) -> bool {
        !caller.protocol_version.is_modern()
            && self.detected_protocol.is_modern()
            && self.config.load().protocol == ProtocolSetting::Auto
    }

    pub fn build_catalog_entry(
        &self,
        upstream_catalog: Option<Arc<Catalog>>,
        fetch_error: Option<ServerFailure>,
    ) -> ServerCatalogEntry {
        let server = self.config.load_full();
        let catalog = match &upstream_catalog {
            Some(catalog) => {
                Some(build_effective_catalog(catalog, &server, &self.approvals.load().approved))
            }
            None => server.requires_user_credential().then(|| build_connect_placeholder(&server)),
        };
        ServerCatalogEntry { server, catalog, upstream_catalog, fetch_error }
    }

    /// Applies the current config and approvals to `entry`.
    pub fn rebuild_catalog_entry(&self, entry: &ServerCatalogEntry) -> ServerCatalogEntry {
        self.build_catalog_entry(entry.upstream_catalog.clone(), entry.fetch_error.clone())
    }
}
