//! Downloads a server's package before an instance of it starts.

use std::{io, pin::pin, sync::Arc, time::Duration};

use gateway_base::run_blocking;
use gateway_protocol::call::EventReceiver;
use gateway_sandbox::{
    ProcessSettings,
    packages::{DownloadRunOutcome, PackageCache, PackageDownload},
};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::sleep,
};

use super::{
    error::{StartError, add_context},
    instances::{
        instance::{Instance, LeaseKind},
        scope::InstanceScope,
    },
};
use crate::{
    server::{ServerConfig, ServerFailure},
    upstream::{Connection, OpenError, StartOptions},
};

/// Downloads compete for bandwidth and CPU, so with many at once all would time out.
const MAX_CONCURRENT_DOWNLOADS: usize = 4;
/// How often a download that another process or run has start_result is checked for completion.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

static DOWNLOAD_SLOTS: Semaphore = Semaphore::const_new(MAX_CONCURRENT_DOWNLOADS);

struct DownloadPermit {
    download: PackageDownload,
    _slot: SemaphorePermit<'static>,
}

fn find_package_cache(settings: &ProcessSettings, server: &ServerConfig) -> Option<PackageCache> {
    PackageCache::for_program(settings, server.get_program()?)
}

impl Instance {
    /// Returns when the server's package is installed. Only the catalog instance downloads it,
    /// because that has no user's secrets.
    pub(super) async fn wait_for_install(self: &Arc<Self>) -> Result<(), StartError> {
        let cache = find_package_cache(&self.pool.process_settings, &self.server.config.load());
        let Some(cache) = cache else { return Ok(()) };
        if self.scope == InstanceScope::Catalog {
            return Ok(self.install_package(&cache).await?);
        }
        while !is_installed(&cache).await {
            let has_waiting_caller = self.state.lock().has_waiting_caller();
            let lease_kind =
                if has_waiting_caller { LeaseKind::Preparation } else { LeaseKind::Background };
            let lease = self.pool.acquire_lease(&self.server, InstanceScope::Catalog, lease_kind);
            let start_result = lease.wait_for_backend().await.map(drop);
            // A per-user server can be installed although it failed to start without a credential.
            if is_installed(&cache).await {
                break;
            }
            start_result?;
            // The catalog instance was already running an installation that has since been removed.
            let installer = lease.instance.clone();
            drop(lease);
            drop(installer.run_lock.lock().await);
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    async fn install_package(self: &Arc<Self>, cache: &PackageCache) -> Result<(), ServerFailure> {
        let Some(permit) = acquire_download_permit(cache).await.map_err(describe_io_error)? else {
            return Ok(());
        };
        // In a task, a download continues after its callers are cancelled.
        let instance = self.clone();
        let download = self.pool.supervisors.spawn(async move {
            let result = instance.download_package(permit).await;
            result.map_err(|cause| instance.record_failed_download(cause))
        });
        download.await.map_err(|error| ServerFailure::from(error.to_string()))?
    }

    /// Runs the server until its handshake, which shows that the download is complete.
    async fn download_package(&self, permit: DownloadPermit) -> Result<(), ServerFailure> {
        let DownloadPermit { download, _slot } = permit;
        let download = run_blocking(move || download.create_directory().map(|()| download))
            .await
            .map_err(describe_io_error)?;
        let options = self.build_download_start_options(&download);
        let timeout = options.server.get_first_start_timeout();
        tracing::info!(server = self.server.name, "downloading its package");

        let abort = self.pool.shutdown.child_token();
        let (events, _receiver) = EventReceiver::channel();
        let connector = &*self.pool.connector;
        let mut open = pin!(Connection::open(
            connector,
            &options,
            &self.server.detected_protocol,
            timeout,
            &abort,
            events
        ));
        let open_result = tokio::select! {
            open_result = &mut open => open_result,
            () = self.server.removed_by_reload.cancelled() => {
                abort.cancel();
                open.await
            }
        };
        let (outcome, result) = match open_result {
            Ok(connection) => {
                connection.close().await;
                (DownloadRunOutcome::Connected, Ok(()))
            }
            Err(error) if abort.is_cancelled() => {
                (DownloadRunOutcome::Aborted, Err(error.to_failure()))
            }
            Err(error) if error.is_timeout() => {
                (DownloadRunOutcome::TimedOut, Err(describe_timeout(&error)))
            }
            Err(error) => (DownloadRunOutcome::Failed, Err(error.to_failure())),
        };
        let program =
            options.server.get_program().expect("only a stdio server has a package cache").clone();
        // A per-user server has no credential here, so it can fail after a complete download.
        let is_failure_expected = options.server.requires_user_credential();
        let finish_result =
            run_blocking(move || download.finish(&program, outcome, is_failure_expected)).await;
        result.and(finish_result.map_err(describe_io_error))
    }

    fn build_download_start_options(&self, download: &PackageDownload) -> StartOptions {
        let server = self.server.config.load_full();
        // Without a user, the provider has a placeholder for each per-user secret.
        let provider = self
            .pool
            .credentials
            .as_ref()
            .and_then(|credentials| credentials.create_provider(&server, None));
        let download_directory = Some(download.directory.clone());
        StartOptions {
            server: provider
                .as_ref()
                .map_or(server, |provider| Arc::new(provider.substitute_secrets())),
            process_settings: Arc::new(ProcessSettings {
                download_directory,
                ..(*self.pool.process_settings).clone()
            }),
            directory_name: self.scope.get_directory_name(),
            stderr: self.stderr.clone(),
            denials: self.server.denials.clone(),
            user: None,
            prefers_legacy: false,
            credential_provider: provider,
            // The download has a separate lock.
            run_lock: None,
        }
    }

    /// Records the failure for the server's status and its backoff. Returns the caller's error.
    fn record_failed_download(&self, cause: ServerFailure) -> ServerFailure {
        let failure = add_context("it could not start", cause.clone());
        if !self.server.removed_by_reload.is_cancelled() && !self.pool.shutdown.is_cancelled() {
            tracing::warn!(server = self.server.name, reason = %cause, "could not start");
            self.state.lock().record_failed_start(failure.clone());
        }
        failure
    }

    /// Invalidates the installation if a failed start indicates that it is incomplete.
    pub(super) async fn record_start_result(
        &self,
        options: &StartOptions,
        open_result: Result<Connection, OpenError>,
    ) -> Result<Connection, ServerFailure> {
        let error = match open_result {
            Ok(connection) => return Ok(connection),
            Err(error) => error,
        };
        if let Some(cache) = find_package_cache(&options.process_settings, &options.server) {
            let error = error.to_string();
            run_blocking(move || cache.record_failed_start(&error)).await;
        }
        // A first start downloads under `local`, and with a runner that installs into `HOME`.
        let may_download = options.server.uses_package_runner() && !self.state.lock().has_started;
        let has_timed_out = error.is_timeout();
        Err(if may_download && has_timed_out {
            describe_timeout(&error)
        } else {
            error.to_failure()
        })
    }
}

/// `None` if the package is installed, perhaps by another process in the meantime.
async fn acquire_download_permit(cache: &PackageCache) -> io::Result<Option<DownloadPermit>> {
    loop {
        let locking_cache = cache.clone();
        let download = run_blocking(move || locking_cache.try_lock_download()).await?;
        if is_installed(cache).await {
            return Ok(None);
        }
        if let Some(download) = download {
            let slot = DOWNLOAD_SLOTS.acquire().await.map_err(io::Error::other)?;
            return Ok(Some(DownloadPermit { download, _slot: slot }));
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn is_installed(cache: &PackageCache) -> bool {
    let cache = cache.clone();
    run_blocking(move || cache.is_installed()).await
}

fn describe_timeout(error: &OpenError) -> ServerFailure {
    let context = "downloading and starting its package exceeded `first_start_timeout_ms`";
    add_context(context, error.to_failure())
}

fn describe_io_error(error: io::Error) -> ServerFailure {
    format!("its download could not be stored: {error}").into()
}
