//! The built-in providers. Constructing one opens no connection.

mod compass;
mod indexed;
mod lists;
mod meilisearch;
mod nacos;
mod oceanbase;

use std::{sync::Arc, time::Duration};

use self::indexed::IndexedProvider;
use super::{ServerProvider, list::ListProvider};
use crate::{
    embedding::Embedder,
    settings::{ProviderKind, Settings},
};

/// Nacos also says which servers are healthy, which goes stale much sooner than a description.
const NACOS_REFRESH_INTERVAL: Duration = Duration::from_secs(30);

/// The enabled providers, each with its weight.
pub fn build_enabled_providers(
    settings: &Settings,
    embedder: Option<&Arc<Embedder>>,
) -> Vec<(ProviderKind, f32, Arc<dyn ServerProvider>)> {
    let configs = &settings.providers;
    let freshness = settings.freshness_ms.get();
    let embedder = || embedder.cloned();
    let base = |url: &Option<url::Url>, default_url: &str| {
        url.as_ref().map_or(default_url, url::Url::as_str).trim_end_matches('/').to_owned()
    };
    let offline = Arc::new(ListProvider::new(
        lists::OfflineSource(configs.offline.clone()),
        embedder(),
        freshness,
    ));

    let meilisearch = meilisearch::MeilisearchBackend::new(
        base(&configs.meilisearch.url, "http://localhost:7700"),
        configs.meilisearch.clone(),
    );
    let meilisearch =
        Arc::new(IndexedProvider::new(meilisearch, offline.clone(), embedder(), freshness));
    let oceanbase = Arc::new(IndexedProvider::new(
        oceanbase::OceanBaseBackend::new(&configs.oceanbase),
        offline.clone(),
        embedder(),
        freshness,
    ));
    let nacos = Arc::new(ListProvider::new(
        nacos::NacosSource::new(configs.nacos.clone()),
        embedder(),
        freshness.min(NACOS_REFRESH_INTERVAL),
    ));
    let getmcp = Arc::new(ListProvider::new(
        lists::GetMcpSource(base(&configs.getmcp.url, "https://getmcp.io")),
        embedder(),
        freshness,
    ));
    let compass = Arc::new(compass::CompassProvider(base(
        &configs.compass.url,
        "https://registry.mcphub.io",
    )));
    let registry = lists::OfficialRegistrySource::new(base(
        &configs.registry.url,
        "https://registry.modelcontextprotocol.io",
    ));
    let registry = Arc::new(ListProvider::new(registry, embedder(), freshness));

    let has_database = configs.oceanbase.host.is_some() || configs.oceanbase.socket.is_some();
    let providers: [(_, _, _, _, Arc<dyn ServerProvider>); 7] = [
        (ProviderKind::Offline, configs.offline.enabled, true, configs.offline.weight, offline),
        (
            ProviderKind::Meilisearch,
            configs.meilisearch.enabled,
            configs.meilisearch.url.is_some(),
            configs.meilisearch.weight,
            meilisearch,
        ),
        (
            ProviderKind::OceanBase,
            configs.oceanbase.enabled,
            has_database,
            configs.oceanbase.weight,
            oceanbase,
        ),
        (
            ProviderKind::Nacos,
            configs.nacos.enabled,
            configs.nacos.server_addr.is_some(),
            configs.nacos.weight,
            nacos,
        ),
        (
            ProviderKind::GetMcp,
            configs.getmcp.enabled,
            configs.getmcp.url.is_some(),
            configs.getmcp.weight,
            getmcp,
        ),
        (
            ProviderKind::Compass,
            configs.compass.enabled,
            configs.compass.url.is_some(),
            configs.compass.weight,
            compass,
        ),
        (
            ProviderKind::Registry,
            configs.registry.enabled,
            configs.registry.url.is_some(),
            configs.registry.weight,
            registry,
        ),
    ];
    let enabled = providers.into_iter().filter(|(source, enabled, has_address, ..)| {
        enabled.unwrap_or(*has_address || *source == settings.provider)
    });
    enabled.map(|(source, _, _, weight, provider)| (source, weight, provider)).collect()
}
