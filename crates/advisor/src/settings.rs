//! The `[advisor]` table.

use std::{num::NonZeroUsize, path::PathBuf};

use gateway_base::{Secret, time::Millis};
use serde::Deserialize;

/// A table whose keys all have defaults.
macro_rules! table {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $key:ident: $kind:ty = $default:expr,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Deserialize, PartialEq)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[serde(default, deny_unknown_fields)]
        pub struct $name { $($(#[$doc])* pub $key: $kind,)* }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $default,)* }
            }
        }
    };
}

/// A table that also has the keys that all providers share.
macro_rules! provider {
    ($name:ident, $weight:literal, { $($own:tt)* }) => {
        table!($name {
            /// Unless set, `offline` is enabled, and any other once it has an address or `provider`
            /// names it.
            enabled: Option<bool> = None,
            /// The weight of its scores when results are merged.
            weight: f32 = $weight,
            $($own)*
        });
    };
}

fn to_nonzero(number: usize) -> NonZeroUsize {
    NonZeroUsize::new(number).expect("a default is not zero")
}

table!(Settings {
    /// The one provider to query, or `hybrid` for every enabled provider.
    provider: ProviderKind = ProviderKind::Hybrid,
    /// Queried in order when none of those responds.
    fallback_order: Vec<ProviderKind> = vec![ProviderKind::Offline],
    /// The vector's share of a score. For a one-word query it is halved.
    vector_weight: f32 = 0.7,
    /// The keywords' share of a score.
    text_weight: f32 = 0.3,
    /// Matches below this score, or below half of the best, are omitted.
    min_score: f32 = 0.2,
    /// After this a list is read again. Only changes are indexed, and a failed refresh keeps the
    /// old list.
    freshness_ms: Millis = Millis(3_600_000),
    /// How many providers are queried at once.
    max_concurrent_providers: NonZeroUsize = to_nonzero(5),
    /// The timeout for one provider's response.
    timeout_ms: Millis = Millis(10_000),
    /// For providers' responses and queries' vectors.
    caching: Caching = Caching::default(),
    /// For an [embeddings endpoint](tools.md#the-model). A refused batch is sent again text by
    /// text.
    batching: Batching = Batching::default(),
    providers: ProvidersSettings = ProvidersSettings::default(),
});

table!(
    #[derive(Copy)]
    Caching {
        /// Whether they are cached.
        enabled: bool = true,
        /// How long an entry is kept.
        ttl_ms: Millis = Millis(3_600_000),
        /// The most entries in each cache.
        max_size: NonZeroUsize = to_nonzero(1000),
    }
);

table!(
    #[derive(Copy)]
    Batching {
        /// Whether several texts are sent in one request.
        enabled: bool = true,
        /// The most texts in one request.
        batch_size: NonZeroUsize = to_nonzero(10),
        /// For each request.
        timeout_ms: Millis = Millis(5_000),
    }
);

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct ProvidersSettings {
    /// Searches the shipped servers and saved lists.
    pub offline: Offline,
    /// Fills a Meilisearch index with `offline`'s servers, and searches it.
    pub meilisearch: Meilisearch,
    /// Fills an OceanBase or seekdb table with `offline`'s servers, and searches it.
    pub oceanbase: OceanBase,
    /// Copies the servers that are registered in Nacos.
    pub nacos: Nacos,
    /// Copies GetMCP's list.
    pub getmcp: Remote,
    /// Asks Compass.
    pub compass: Remote,
    /// Copies the official MCP Registry.
    pub registry: Remote,
}

provider!(Offline, 0.3, {
    /// Whether the shipped servers are searched.
    builtin: bool = true,
    /// Saved lists in the official registry's or GetMCP's format, of up to 256 MiB each.
    files: Vec<PathBuf> = Vec::new(),
});

provider!(Remote, 0.3, {
    /// The service's base URL.
    /// Default: the public service.
    url: Option<url::Url> = None,
});

provider!(Meilisearch, 0.4, {
    /// The server's base URL.
    /// Default: `"http://localhost:7700"`.
    url: Option<url::Url> = None,
    /// Sent as a bearer token.
    api_key: Option<Secret> = None,
    /// The prefix of the index name. Each model has its own index.
    index: String = "mcp_servers".into(),
});

provider!(OceanBase, 0.3, {
    /// The database's host.
    /// Default: `"localhost"`.
    host: Option<String> = None,
    /// The database's port.
    port: u16 = 2881,
    /// A Unix socket, in place of `host` and `port`.
    socket: Option<PathBuf> = None,
    /// The user to sign in as.
    user: String = "root".into(),
    /// That user's password.
    password: Option<Secret> = None,
    /// The database that holds the table.
    database: String = "mcpadvisor".into(),
});

provider!(Nacos, 0.3, {
    /// The server's address, or several with commas between them.
    /// Default: `"localhost:8848"`.
    server_addr: Option<String> = None,
    /// The namespace to read.
    namespace: String = "public".into(),
    /// The group of `service_name`.
    group: String = "DEFAULT_GROUP".into(),
    /// The user to sign in as.
    username: Option<String> = None,
    /// That user's password.
    password: Option<Secret> = None,
    /// The service whose healthy instances are copied.
    service_name: String = "mcp-servers".into(),
});

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema, serde::Serialize))]
#[serde(rename_all = "lowercase")]
pub enum ProviderKind {
    /// Every enabled provider.
    Hybrid,
    Offline,
    Meilisearch,
    OceanBase,
    Nacos,
    GetMcp,
    Compass,
    Registry,
}

impl ProviderKind {
    pub fn to_name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}
