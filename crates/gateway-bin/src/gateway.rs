//! Constructs the gateway's components, and starts, reconfigures and stops them.

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Context;
use arc_swap::ArcSwap;
use gateway_admin::{NodeStatusPublisher, SharedAdminSettings, StorePoller};
use gateway_advisor::Advisor;
use gateway_async_bridge::AsyncBridge;
use gateway_auth::{RequestLimiter, SharedAuthSettings};
use gateway_base::generate_random_hex;
use gateway_core::{
    BuiltinToolProvider, ResourceProvider,
    audit::AuditLog,
    catalog::{Catalog, CatalogSnapshot, ServerCatalogEntry},
    credentials::{self, CredentialManager, Vault},
    fingerprint::{Fingerprint, FingerprintKey},
    registry::{CatalogQueries, Persistence, Registry},
    upstream::DefaultConnector,
};
use gateway_lazy::LazyLayer;
use gateway_results::scripts::ScriptRunner;
use gateway_results::{LastResultShapes, files::FileTool, stored::StoredResults};
use gateway_scheduler::spawn_background_loop;
use gateway_store::Store;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{
    config::Config,
    descriptors::get_max_connections,
    forwarding,
    pipeline::{AdmissionControl, Pipeline, build_layers},
    telemetry::{RequestObservers, Telemetry, usage::UsageWriter},
};

/// For what is not worth holding up a shutdown while the store is away.
const SHUTDOWN_WRITE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Gateway {
    pub config: Arc<ArcSwap<Config>>,
    pub admin_settings: SharedAdminSettings,
    pub auth_settings: SharedAuthSettings,
    pub store: Store,
    /// This process's id in the store.
    pub process_id: String,
    pub registry: Arc<Registry>,
    pub bridge: Arc<AsyncBridge>,
    pub results: Arc<StoredResults>,
    result_shapes: Arc<LastResultShapes>,
    pub resource_providers: Vec<Arc<dyn ResourceProvider>>,
    pub advisor: Arc<Advisor>,
    pub lazy: Arc<LazyLayer>,
    scripts: Arc<ScriptRunner>,
    pub pipeline: Arc<Pipeline>,
    pub limiter: Arc<RequestLimiter>,
    pub credentials: Arc<CredentialManager>,
    pub audit: Arc<AuditLog>,
    pub observers: Arc<RequestObservers>,
    /// Where it listens, once it does.
    pub address: OnceLock<SocketAddr>,
    /// Why the latest edit of the config is not in force.
    pub reload_error: Arc<Mutex<Option<String>>>,
    /// Set when the gateway takes no more requests.
    pub shutdown_token: CancellationToken,
}

#[derive(PartialEq)]
pub enum ProcessRole {
    Gateway,
    /// Stores no catalog, since its server's author may change that between two runs, and offers no advice.
    Bridge,
}

impl Gateway {
    /// Starts no server.
    pub async fn new(config: Config, role: ProcessRole) -> anyhow::Result<Arc<Self>> {
        crate::file_modes::repair_file_modes(&config);
        let store = open_store(&config).await?;
        let process_id = generate_random_hex::<8>();
        let credentials = CredentialManager::new(store.clone(), config.get_secret_key_source());
        let audit = AuditLog::new(store.clone(), config.audit);
        let persistence = Persistence {
            store: store.clone(),
            credentials: credentials.clone(),
            audit: audit.clone(),
            fingerprint_key: FingerprintKey::load_or_create(
                &config.get_secret_key_source(),
                &store,
            )
            .await?,
        };

        let registry = Registry::new(
            Box::new(DefaultConnector),
            config.build_process_settings(),
            (role == ProcessRole::Gateway).then_some(persistence),
        );
        if role == ProcessRole::Gateway {
            let forwarding = registry.get_forwarding().clone();
            forwarding::listen_on_loopback(forwarding.clone())
                .await
                .context("could not listen on loopback for other gateway processes")?;
            tokio::spawn(
                forwarding
                    .run_release_loop(config.build_process_settings().get_instances_directory()),
            );
        }
        let advisor = Advisor::new(config.build_advisor_settings(), store.clone());
        let bridge = AsyncBridge::new(config.tasks.clone(), store.clone(), process_id.clone());
        let scripts = ScriptRunner::new(config.build_script_settings());
        let results = StoredResults::new(
            config.results.clone(),
            config.build_result_tool_names(),
            store.clone(),
            registry.clone(),
        );
        bridge.bind_stored_results(results.clone());
        let mut resource_providers: Vec<Arc<dyn ResourceProvider>> = vec![bridge.clone()];
        let mut tool_providers: Vec<Arc<dyn BuiltinToolProvider>> = vec![bridge.clone()];
        if role == ProcessRole::Gateway {
            tool_providers.push(advisor.clone());
            tool_providers.push(results.clone());
            tool_providers
                .push(Arc::new(FileTool { process_settings: config.build_process_settings() }));
            resource_providers.push(results.clone());
            tool_providers.push(scripts.clone());
        }
        let lazy = LazyLayer::new(
            config.build_lazy_settings(),
            registry.clone(),
            advisor.clone(),
            &tool_providers,
        );
        let result_shapes = Arc::new(LastResultShapes::default());
        lazy.bind_result_shapes(result_shapes.clone());
        let limiter = Arc::new(RequestLimiter::new(config.limits, get_max_connections()));
        let observers = RequestObservers::new(audit.clone());
        let pipeline = Pipeline::new(
            AdmissionControl {
                audit: audit.clone(),
                observer: observers.clone(),
                limiter: limiter.clone(),
            },
            lazy.clone(),
            bridge.clone(),
            build_layers(&results, &result_shapes, &advisor, &registry),
            registry.clone(),
            &tool_providers,
        );

        let gateway = Self {
            config: Arc::new(ArcSwap::from_pointee(config.clone())),
            admin_settings: Arc::new(ArcSwap::from_pointee(config.build_admin_settings())),
            auth_settings: SharedAuthSettings::default(),
            store,
            process_id,
            registry,
            bridge,
            results,
            result_shapes,
            resource_providers,
            advisor,
            lazy,
            scripts,
            pipeline,
            limiter,
            credentials,
            audit,
            observers,
            address: OnceLock::new(),
            reload_error: Arc::default(),
            shutdown_token: CancellationToken::new(),
        };
        gateway.apply_config(config).await;
        gateway.registry.sync_from_store().await.map_err(anyhow::Error::msg)?;
        Ok(Arc::new(gateway))
    }

    pub async fn get_vault(&self) -> anyhow::Result<&Vault> {
        self.credentials.get_vault().await.map_err(anyhow::Error::msg)
    }

    pub fn build_credential_settings(
        &self,
        config: &Config,
    ) -> Arc<credentials::CredentialSettings> {
        let base_url = config.get_base_url(*self.address.get().unwrap_or(&config.listen));
        Arc::new(credentials::CredentialSettings {
            base_url,
            http_client: config.build_restricted_http_client(),
        })
    }

    /// The one path for the first config and for each reload.
    pub async fn apply_config(&self, config: Config) {
        let servers = config.servers.values().cloned().collect();
        let capacity = config.capacity;
        // The registry first reads the store, and until it is done the old config stays whole.
        let apply_settings = || {
            self.credentials.settings.store(self.build_credential_settings(&config));
            self.audit.settings.store(Arc::new(config.audit));
            self.admin_settings.store(Arc::new(config.build_admin_settings()));
            self.auth_settings.store(Arc::new(config.build_auth_settings()));
            self.limiter.reconfigure(config.limits);
            self.advisor.reconfigure(config.build_advisor_settings());
            self.lazy.reconfigure(config.build_lazy_settings());
            self.bridge.reconfigure(config.tasks.clone());
            self.scripts.reconfigure(config.build_script_settings());
            self.results.reconfigure(config.results.clone(), config.build_result_tool_names());
            self.config.store(Arc::new(config));
        };
        self.registry.configure_with_callback(servers, capacity, apply_settings).await;
    }

    /// For a gateway that stays up: it looks after servers, search and tasks by itself.
    pub async fn start_background_tasks(&self) -> anyhow::Result<()> {
        let telemetry =
            Telemetry::start(&self.process_id, self.registry.clone(), self.bridge.clone())?;
        self.observers.telemetry.get_or_init(|| telemetry);
        let heartbeats = self.store.register_node(&self.process_id).await?;
        self.bridge.start_maintenance(heartbeats).await?;
        self.registry.start_background_instances();
        spawn_background_loop(self.registry.clone().run_cleanup_loop());
        spawn_background_loop(
            self.advisor.clone().run_indexing_loop(self.registry.watch_snapshots()),
        );
        spawn_background_loop(self.audit.clone().run_flush_loop());
        tokio::spawn(self.result_shapes.clone().run_reduction_loop());
        spawn_background_loop(self.results.clone().run_expiry_loop());
        tokio::spawn(self.store.clone().run_reclaim_loop());
        spawn_background_loop(self.build_usage_writer().run_save_loop());
        let settings = self.admin_settings.clone();
        let poller = StorePoller::new(self.store.clone(), self.registry.clone(), settings).await?;
        spawn_background_loop(poller.run_poll_loop());
        Ok(())
    }

    fn build_usage_writer(&self) -> UsageWriter {
        UsageWriter {
            collector: self.observers.usage.clone(),
            lazy: self.lazy.clone(),
            store: self.store.clone(),
            process_id: self.process_id.clone(),
        }
    }

    /// `address` identifies this process in `gateway status` and on the pages.
    pub fn start_status_publisher(&self, address: String) {
        let publisher = NodeStatusPublisher {
            store: self.store.clone(),
            node_id: self.process_id.clone(),
            address,
            registry: self.registry.clone(),
            bridge: self.bridge.clone(),
            settings: self.admin_settings.clone(),
            reload_error: self.reload_error.clone(),
        };
        spawn_background_loop(publisher.run_publish_loop(self.shutdown_token.clone()));
    }

    /// Lets `calls`, tasks and forwarded calls finish, for up to `shutdown_grace_ms`, and then shuts down.
    pub async fn drain_and_shut_down(&self, calls: impl Future) {
        self.shutdown_token.cancel();
        let forwarding = self.registry.get_forwarding();
        forwarding.reject_new_operations();
        let finish = async {
            calls.await;
            self.bridge.drain_tasks().await;
            forwarding.wait_until_idle().await;
        };
        let _ = tokio::time::timeout(self.config.load().shutdown_grace_ms.get(), finish).await;
        self.shut_down().await;
    }

    /// Ends tasks, then servers, and returns when no child is left.
    pub async fn shut_down(&self) {
        self.bridge.shut_down().await;
        self.registry.shut_down().await;
        let _ =
            tokio::time::timeout(SHUTDOWN_WRITE_TIMEOUT, self.build_usage_writer().save_usage())
                .await;
        // Without a sign-off, the next gateway records that entries may be missing.
        match self.audit.flush().await {
            Ok(_) => drop(self.store.deregister_node(&self.process_id).await),
            Err(error) => tracing::error!(%error, "could not write the end of the audit trail"),
        }
        if let Some(telemetry) = self.observers.telemetry.get() {
            telemetry.shut_down().await;
        }
        let _ = tokio::time::timeout(SHUTDOWN_WRITE_TIMEOUT, self.store.close()).await;
    }
}

pub async fn open_store(config: &Config) -> anyhow::Result<Store> {
    let location = config.get_store_location();
    Store::open(&location).await.with_context(|| format!("could not open the store at {location}"))
}

/// The servers with their stored catalogs. It needs no secret key.
pub async fn load_stored_snapshot(
    config: &Config,
    store: &Store,
) -> anyhow::Result<CatalogSnapshot> {
    let key = FingerprintKey::load(&config.get_secret_key_source());
    let mut listings = Vec::new();
    for server in config.servers.values().filter(|server| server.enabled) {
        let text =
            store.get_catalog(&server.name, &Fingerprint::new(server, key.as_ref()), None).await?;
        listings.push(ServerCatalogEntry::new(
            server.clone(),
            text.and_then(|text| Catalog::parse(text).ok()),
        ));
    }
    Ok(CatalogSnapshot::new(listings))
}
