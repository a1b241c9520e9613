//! Starting the servers that have no cached catalog, in order to fetch one.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join_all;
use gateway_base::time::compute_backoff;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Registry,
    error::{RegistryError, StartError},
    instances::{
        backend::Backend,
        instance::{Lease, LeaseKind},
        scope::InstanceScope,
    },
    server::RegisteredServer,
};
use crate::{Caller, catalog::ServerCatalogEntry};

/// The delays between background attempts to fetch a server's first catalog.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(10);
const MAX_RETRY_DELAY: Duration = Duration::from_hours(1);
/// Callers that waited during a failed attempt share its error.
const FETCH_ERROR_RETENTION: Duration = Duration::from_secs(1);
const USER_CATALOG_FETCH_TIMEOUT: Duration = Duration::from_secs(3);

impl Registry {
    /// Fetches each missing shared catalog in the background.
    pub(super) fn fetch_missing_catalogs(self: &Arc<Self>) {
        for server in self.servers.load().values() {
            if self.catalogs.has_catalog(server)
                || server.catalog.has_background_fetch.swap(true, Relaxed)
            {
                continue;
            }
            let registry = self.clone();
            let server = server.clone();
            tokio::spawn(server.removed_by_reload.clone().run_until_cancelled_owned(async move {
                let mut failure_count = 0;
                while registry.fetch_initial_catalog(&server, LeaseKind::Background).await.is_err()
                {
                    failure_count += 1;
                    sleep(compute_backoff(failure_count, MIN_RETRY_DELAY, MAX_RETRY_DELAY)).await;
                }
            }));
        }
    }

    /// Returns when the server has a catalog. After a reload it waits for the new definition.
    pub async fn ensure_catalog(&self, caller: &Caller, name: &str) -> Result<(), RegistryError> {
        loop {
            let server = self.get_server(name)?;
            let result = if server.config.load().requires_user_credential() {
                self.fetch_initial_user_catalog(caller, &server).await
            } else {
                self.fetch_initial_catalog(&server, LeaseKind::Preparation).await
            };
            if !server.removed_by_reload.is_cancelled() || self.pool.shutdown.is_cancelled() {
                return result;
            }
        }
    }

    /// Whether `entry` lacks a catalog for another reason than a missing credential.
    pub fn is_catalog_missing(&self, caller: &Caller, entry: &ServerCatalogEntry) -> bool {
        entry.upstream_catalog.is_none()
            && self.get_connect_url(&caller.principal, &entry.server).is_none()
    }

    /// Fetches the missing catalogs of the servers that the caller has connected, and returns
    /// `true` if there were any. A slow fetch continues in the background.
    pub async fn fetch_missing_user_catalogs(
        self: &Arc<Self>,
        caller: &Caller,
        server_filter: Option<&str>,
    ) -> bool {
        let view = self.get_view(caller);
        let view = server_filter.map(|server| view.with_server_filter(server)).unwrap_or(view);
        let mut fetches = Vec::new();
        for entry in view.list_servers() {
            if entry.server.requires_user_credential() && self.is_catalog_missing(caller, entry) {
                let registry = self.clone();
                let caller = caller.clone();
                let name = entry.server.name.clone();
                let fetch = async move { registry.ensure_catalog(&caller, &name).await };
                fetches.push(tokio::spawn(fetch));
            }
        }
        let has_fetches = !fetches.is_empty();
        let _ = timeout(USER_CATALOG_FETCH_TIMEOUT, join_all(fetches)).await;
        has_fetches
    }

    /// Returns when every server has a catalog or a fetch error.
    pub async fn fetch_all_catalogs(self: &Arc<Self>) {
        self.fetch_missing_catalogs();
        let mut snapshots = self.watch_snapshots();
        let _ = snapshots
            .wait_for(|snapshot| !snapshot.entries().iter().any(ServerCatalogEntry::is_pending))
            .await;
    }

    async fn fetch_initial_user_catalog(
        &self,
        caller: &Caller,
        server: &Arc<RegisteredServer>,
    ) -> Result<(), RegistryError> {
        let lease = self.acquire_caller_lease(caller, &server.name, LeaseKind::Preparation)?;
        if !self.catalogs.has_user_catalog(server, caller.get_user_id()) {
            let (_lease, backend) = connect_for_catalog(lease).await?;
            self.pool.fetch_user_catalog(server, caller.get_user_id(), &backend, true).await?;
        }
        Ok(())
    }

    async fn fetch_initial_catalog(
        &self,
        server: &Arc<RegisteredServer>,
        kind: LeaseKind,
    ) -> Result<(), RegistryError> {
        // Before the lock, so that a caller raises the priority of a start that is still queued.
        let scope = InstanceScope::for_catalog(&server.config.load());
        let lease = self.pool.acquire_lease(server, scope, kind);
        let mut last_error = server.catalog.initial_fetch_error.lock().await;
        if self.catalogs.has_catalog(server) {
            return Ok(());
        }
        if let Some((failed_at, failure)) = &*last_error
            && failed_at.elapsed() < FETCH_ERROR_RETENTION
        {
            return Err(failure.clone().into());
        }
        let (failure, error) = match connect_for_catalog(lease).await {
            Ok((_lease, backend)) => match self.pool.fetch_shared_catalog(server, &backend).await {
                Ok(_) => return Ok(()),
                Err(failure) => (failure.clone(), failure.into()),
            },
            Err(error) => {
                let Some(failure) = error.to_failure() else { return Err(error.into()) };
                self.catalogs.publish_failure(server, server.catalog.allocate_fetch_id(), &failure);
                (failure, error.into())
            }
        };
        *last_error = Some((Instant::now(), failure));
        Err(error)
    }
}

/// While the process from before a reload holds the instance directory, its catalog is used until
/// the new process can start.
async fn connect_for_catalog(lease: Lease) -> Result<(Lease, Arc<Backend>), StartError> {
    let instance = lease.instance.clone();
    let mut lease = lease.redirect_to_predecessor(None);
    if !Arc::ptr_eq(&lease.instance, &instance) {
        let successor = instance.acquire_lease(LeaseKind::Background);
        tokio::spawn(async move {
            if let Ok(backend) = successor.wait_for_backend().await {
                let _ = backend.get_current_catalog(&successor.instance).await;
            }
        });
        // Only a call lease keeps a replaced instance running during the fetch.
        let call_lease = lease.instance.acquire_lease(LeaseKind::Call);
        match call_lease.wait_for_backend().await {
            Ok(backend) => return Ok((call_lease, backend)),
            Err(_) => lease = instance.acquire_lease(lease.kind),
        }
    }
    let backend = lease.wait_for_backend().await?;
    Ok((lease, backend))
}
