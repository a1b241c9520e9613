//! Loading and saving catalogs under the fingerprint of their server's config.

use std::{collections::HashMap, sync::Arc};

use gateway_base::run_blocking;
use gateway_store::{Store, StoreError};

use super::queries::{CatalogQueries, FingerprintMigration};
use crate::{
    UserId,
    catalog::Catalog,
    fingerprint::{Fingerprint, FingerprintKey},
    registry::server::RegisteredServer,
    server::ServerConfig,
};

/// In its methods, a `user` of `None` selects the shared catalog.
pub(super) struct CatalogStorage {
    pub store: Store,
    pub fingerprint_key: FingerprintKey,
}

impl CatalogStorage {
    pub async fn list_timestamps(
        &self,
        server: &RegisteredServer,
    ) -> Result<HashMap<Option<UserId>, i64>, StoreError> {
        self.store.list_catalog_timestamps(&server.name, &server.fingerprint).await
    }

    pub async fn load_catalog(
        &self,
        server: &RegisteredServer,
        user: Option<&UserId>,
    ) -> Result<Option<Arc<Catalog>>, StoreError> {
        let document = self.store.get_catalog(&server.name, &server.fingerprint, user).await?;
        Ok(parse_catalog(document).await)
    }

    /// The most recently stored catalog, whatever its fingerprint.
    pub async fn load_latest_catalog(
        &self,
        server: &RegisteredServer,
        user: Option<&UserId>,
    ) -> Option<Arc<Catalog>> {
        parse_catalog(self.store.get_latest_catalog(&server.name, user).await.ok()?).await
    }

    pub async fn save_catalog(
        &self,
        server: &RegisteredServer,
        user: Option<&UserId>,
        catalog: &Catalog,
    ) {
        let document = Some(catalog.get_document());
        let result = self.store.save_catalog(&server.name, &server.fingerprint, user, document);
        if let Err(error) = result.await {
            tracing::warn!(server = server.name, %error, "could not store its catalog");
        }
    }

    /// Rewrites the fingerprints of the stored catalogs that are valid for `configs`.
    pub async fn update_fingerprints(&self, configs: &[ServerConfig]) -> Result<(), StoreError> {
        // A command that loads no servers cannot tell which format-1 fingerprints are current.
        if configs.is_empty() || self.fingerprint_key.is_fallback() {
            return Ok(());
        }
        let key = Some(&self.fingerprint_key);
        let enabled = configs.iter().filter(|config| config.enabled);
        let fingerprints: HashMap<_, _> =
            enabled.map(|config| (config.name.clone(), Fingerprint::new(config, key))).collect();
        self.store.migrate_fingerprints(&fingerprints).await?;
        for (server_name, fingerprint) in &fingerprints {
            self.store.update_catalog_fingerprints(server_name, fingerprint).await?;
        }
        Ok(())
    }
}

async fn parse_catalog(document: Option<String>) -> Option<Arc<Catalog>> {
    let document = document?;
    run_blocking(|| Catalog::parse(document).ok().map(Arc::new)).await
}
