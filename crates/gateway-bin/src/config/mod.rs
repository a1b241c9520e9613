//! The settings and their loading. The doc comments here are the text of `docs/settings.md`.

mod admin_settings;
mod append;
mod diagnostics;
mod environment;
mod expand;
mod load;
mod repair;
mod resolve;
mod secrets;
#[cfg(test)]
mod settings_page;
mod validate;
mod validate_access;

use std::{collections::BTreeMap, net::SocketAddr, num::NonZeroUsize, path::PathBuf};

pub use append::ConfigAppender;
pub use diagnostics::format_diagnostics;
use gateway_advisor::{
    embedding::{EndpointSettings, ModelFiles, ModelName, ModelSource},
    examples::{ExampleSettings, GeneratorSettings},
    settings,
};
use gateway_auth::{AuthSettings, LimitsConfig, OidcConfig};
use gateway_base::{Secret, time::Millis};
use gateway_core::{
    audit,
    credentials::{KeySource, SECRET_KEY_ENV_VAR},
    permissions::{AccessPattern, GroupDefinitions},
    registry::CapacityLimits,
    server::{DEFAULT_MAX_MESSAGE_BYTES, ServerConfig, ServerSpec},
};
use gateway_lazy::NamingScheme;
use gateway_net::{NetworkPattern, RestrictedHttpClient};
use gateway_results::scripts::{ScriptLimits, ScriptSettings};
use gateway_results::stored::{READ_RESULT_TOOL_NAME, ResultSettings, ResultToolNames};
use gateway_sandbox::ProcessSettings;
use gateway_store::StoreLocation;
pub use load::{
    ConfigSource, EnvironmentVariables, LoadScope, LoadedConfig, STARTER_CONFIG, read_text,
};
use serde::Deserialize;
use url::Url;
pub use validate::is_server_name;

pub const MAX_WORKER_THREADS: usize = 1024;

/// Top-level settings that are the default for each server.
const INHERITED_SERVER_KEYS: [&str; 7] = [
    "hold_changes",
    "sandbox",
    "ca_file",
    "warm_idle_ms",
    "connect_timeout_ms",
    "tool_call_timeout_ms",
    "max_message_bytes",
];

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(skip)]
    pub profile: Profile,
    /// The SHA-256 of the config file's text.
    #[serde(skip)]
    pub file_digest: Option<[u8; 32]>,
    /// Address and port. Under the `web` [profile](configuration.md#profiles) the default is
    /// `0.0.0.0:8080`.
    pub listen: SocketAddr,
    /// The URL at which clients reach the gateway.
    pub public_url: Option<Url>,
    /// Further [hosts](security.md#hosts-and-origins) that a request may name.
    pub allowed_hosts: Vec<String>,
    /// Further [origins](security.md#hosts-and-origins) that a request may come from.
    pub allowed_origins: Vec<Url>,
    /// Addresses or networks whose `X-Forwarded-For` header is trusted.
    pub trusted_proxies: Vec<NetworkPattern>,
    /// Where [OAuth metadata](security.md#ssrf-protection) may send the gateway.
    pub private_networks: Vec<NetworkPattern>,
    /// A PEM file of further certificate authorities, for sign-in and OAuth requests. Also the
    /// default for every server.
    pub ca_file: Option<PathBuf>,
    /// Holds the SQLite store, the model, package caches and instance directories.
    /// Default: `~/.local/share/gateway` on Linux.
    pub data_dir: PathBuf,
    /// A `postgres://` URL, to use PostgreSQL in place of SQLite.
    pub database_url: Option<Secret>,
    /// Where [other replicas](replicas.md) reach this one.
    /// Default: its address towards PostgreSQL.
    pub replica_url: Option<Url>,
    /// How much is logged. `RUST_LOG` overrides it.
    /// Default: `"info"`.
    pub log_level: Option<LogLevel>,
    /// The format of log lines.
    /// Default: by [profile](configuration.md#profiles).
    pub log_format: Option<LogFormat>,
    /// A file to append the log to, in place of standard error.
    pub log_file: Option<PathBuf>,
    /// How long running calls and tasks may continue after SIGTERM or Ctrl-C.
    pub shutdown_grace_ms: Millis,
    /// Threads that relay calls, from 1 to 1,024. With 1, the single-threaded scheduler runs.
    /// Default: half the CPUs, rounded up.
    pub worker_threads: Option<NonZeroUsize>,

    /// What `/mcp` [lists](endpoints.md).
    pub exposure: Exposure,
    /// The prefix of each [tool name](tools.md#names). Up to 16 characters.
    pub tool_prefix: String,
    /// The longest tool name, from 32 to 128.
    pub max_tool_name_length: usize,
    /// A session's [turn](endpoints.md#activation) ends after this long without a call.
    pub turn_idle_ms: Millis,
    /// A session's leases across turns end after this long without a call.
    pub session_idle_ms: Millis,
    /// How tools are [found](tools.md).
    pub search: SearchConfig,
    /// How [servers that are not installed](advisor.md) are found.
    pub advisor: settings::Settings,
    /// How slow calls become [tasks](tasks.md).
    #[serde(rename = "async")]
    pub tasks: gateway_async_bridge::AsyncSettings,
    /// How [large results](results.md) are stored and previewed.
    pub results: ResultSettings,
    /// The limits of [scripts](scripts.md).
    pub scripts: ScriptLimits,
    /// [Security](security.md#limits) says what happens past each limit.
    pub limits: LimitsConfig,
    /// What [the audit trail](audit.md) records and keeps.
    pub audit: audit::AuditSettings,
    /// Sign-in through an [OpenID Connect provider](access.md#oidc). Without this table there is
    /// none.
    pub oidc: Option<OidcConfig>,
    /// These count stdio instances. [Servers](servers.md#capacity) says how starts queue.
    pub capacity: CapacityLimits,
    /// What the members of a [group](access.md#groups) may use. A pattern is `server/tool`.
    pub groups: GroupDefinitions,
    /// A name has 1 to 32 letters, digits, `_` and `-`. A server has either `command` or `url`.
    #[serde(rename = "servers")]
    server_specs: BTreeMap<String, ServerSpec>,
    /// The resolved form of `server_specs`.
    #[serde(skip)]
    pub servers: BTreeMap<String, ServerConfig>,

    /// The largest request from a client. Also the default for every server.
    pub max_message_bytes: NonZeroUsize,
    // Declared so that their types are checked. Servers get them through `INHERITED_SERVER_KEYS`.
    /// The default for every server's `sandbox`. `false` also permits [scripts](scripts.md#sandbox)
    /// on a system that cannot confine them.
    sandbox: Option<bool>,
    /// The default for every server's `hold_changes`.
    #[serde(rename = "hold_changes")]
    _hold_changes: Option<bool>,
    /// The default for every server's `warm_idle_ms`.
    #[serde(rename = "warm_idle_ms")]
    _warm_idle_ms: Option<Millis>,
    /// The default for every server's `connect_timeout_ms`.
    #[serde(rename = "connect_timeout_ms")]
    _connect_timeout_ms: Option<Millis>,
    /// The default for every server's `tool_call_timeout_ms`.
    #[serde(rename = "tool_call_timeout_ms")]
    _tool_call_timeout_ms: Option<Millis>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            profile: Profile::Local,
            file_digest: None,
            listen: ([127, 0, 0, 1], 8080).into(),
            public_url: None,
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
            trusted_proxies: Vec::new(),
            private_networks: Vec::new(),
            ca_file: None,
            data_dir: get_platform_directories()
                .map_or_else(|| "data".into(), |dirs| dirs.data_local_dir().into()),
            database_url: None,
            replica_url: None,
            log_level: None,
            log_format: None,
            log_file: None,
            // Docker sends SIGKILL after ten seconds, and stopping the servers takes some too.
            shutdown_grace_ms: Millis(5_000),
            worker_threads: None,
            exposure: Exposure::Search,
            tool_prefix: "mcp__".into(),
            max_tool_name_length: 64,
            turn_idle_ms: Millis(60_000),
            session_idle_ms: Millis(3_600_000),
            search: SearchConfig::default(),
            advisor: Default::default(),
            tasks: Default::default(),
            results: ResultSettings::default(),
            scripts: ScriptLimits::default(),
            limits: LimitsConfig::default(),
            audit: audit::AuditSettings::default(),
            oidc: None,
            capacity: CapacityLimits::default(),
            groups: GroupDefinitions::default(),
            server_specs: BTreeMap::new(),
            servers: BTreeMap::new(),
            max_message_bytes: NonZeroUsize::new(DEFAULT_MAX_MESSAGE_BYTES)
                .expect("it is not zero"),
            sandbox: None,
            _hold_changes: None,
            _warm_idle_ms: None,
            _connect_timeout_ms: None,
            _tool_call_timeout_ms: None,
        }
    }
}

fn get_platform_directories() -> Option<directories::ProjectDirs> {
    directories::ProjectDirs::from("", "", "gateway")
}

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct SearchConfig {
    /// The size of a [search response](tools.md#search-responses), in tokens.
    pub token_budget: usize,
    /// `server/tool` patterns of tools that are always listed.
    pub pinned: Vec<AccessPattern>,
    /// `false` searches by keywords only, and downloads nothing.
    pub embeddings: bool,
    /// Which [model](tools.md#the-model) is downloaded.
    pub model: ModelName,
    /// A directory that holds [the model](tools.md#the-model), in place of the download.
    pub model_dir: Option<PathBuf>,
    /// An embeddings service, in place of the local model. It needs `url` and `model`.
    pub endpoint: Option<EndpointSettings>,
    /// Whether search [learns from use](tools.md#learning-from-use).
    pub learning: bool,
    /// `server/tool` patterns of tools that get no [shipped examples](tools.md#example-requests).
    pub exclude_shipped_examples: Vec<AccessPattern>,
    /// A chat service that [writes examples](tools.md#example-requests) for tools that have none.
    /// It needs `url` and `model`.
    pub example_generator: Option<GeneratorSettings>,
}

impl Default for SearchConfig {
    fn default() -> Self {
        Self {
            token_budget: 1000,
            pinned: Vec::new(),
            embeddings: true,
            model: ModelName::English,
            model_dir: None,
            endpoint: None,
            learning: true,
            exclude_shipped_examples: Vec::new(),
            example_generator: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Profile {
    /// For one person: loopback only, no sign-in
    #[default]
    Local,
    /// For a team: every address, sign-in always
    Web,
}

impl Profile {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Web => "web",
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[cfg_attr(test, derive(schemars::JsonSchema, serde::Serialize))]
#[serde(rename_all = "snake_case")]
pub enum Exposure {
    Search,
    Activate,
    Direct,
}

impl From<Exposure> for gateway_lazy::Exposure {
    fn from(exposure: Exposure) -> Self {
        match exposure {
            Exposure::Search => Self::Search,
            Exposure::Activate => Self::Activate,
            Exposure::Direct => Self::Direct,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[cfg_attr(test, derive(schemars::JsonSchema, serde::Serialize))]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[cfg_attr(test, derive(schemars::JsonSchema, serde::Serialize))]
#[serde(rename_all = "snake_case")]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

impl LogLevel {
    pub fn as_str(self) -> &'static str {
        ["error", "warn", "info", "debug"][self as usize]
    }
}

/// The settings of each component.
impl Config {
    /// `public_url` without `/mcp` or a final slash.
    pub fn get_public_base_url(&self) -> Option<String> {
        let url = self.public_url.as_ref()?;
        let path = url.path().trim_end_matches('/').trim_end_matches("/mcp");
        Some(format!("{}{path}", &url[..url::Position::BeforePath]))
    }

    /// The URL at which users reach the gateway when it listens on `address`.
    pub fn get_base_url(&self, address: SocketAddr) -> String {
        self.get_public_base_url().unwrap_or_else(|| match address.ip().is_unspecified() {
            true => format!("http://localhost:{}", address.port()),
            false => format!("http://{address}"),
        })
    }

    pub fn get_endpoint_url(&self, address: SocketAddr) -> String {
        self.get_base_url(address) + "/mcp"
    }

    pub fn get_secret_key_source(&self) -> KeySource {
        let variable =
            std::env::var(SECRET_KEY_ENV_VAR).ok().filter(|key| !key.is_empty()).map(Secret::from);
        KeySource { env_value: variable, file: self.data_dir.join("secret.key") }
    }

    pub fn build_restricted_http_client(&self) -> RestrictedHttpClient {
        RestrictedHttpClient {
            private_networks: self.private_networks.clone(),
            ca_file: self.ca_file.clone(),
        }
    }

    pub fn build_auth_settings(&self) -> AuthSettings {
        let public_host = self.public_url.as_ref().and_then(Url::host_str).map(String::from);
        AuthSettings {
            groups: self.groups.clone(),
            limits: self.limits,
            oidc: self.oidc.clone(),
            http_client: self.build_restricted_http_client(),
            public_base_url: self.get_public_base_url(),
            allowed_hosts: public_host.into_iter().chain(self.allowed_hosts.clone()).collect(),
            allowed_origins: self.public_url.iter().chain(&self.allowed_origins).cloned().collect(),
            allows_internal_hosts: self.profile == Profile::Web,
            trusted_proxies: self.trusted_proxies.clone(),
        }
    }

    pub fn get_store_location(&self) -> StoreLocation {
        self.database_url.clone().map_or_else(
            || StoreLocation::Sqlite(self.data_dir.join("gateway.db")),
            StoreLocation::Postgres,
        )
    }

    pub fn build_process_settings(&self) -> ProcessSettings {
        ProcessSettings::new(self.data_dir.clone(), self.profile == Profile::Web)
    }

    pub fn build_advisor_settings(&self) -> gateway_advisor::AdvisorSettings {
        let SearchConfig { embeddings, model, model_dir, endpoint, learning, .. } =
            self.search.clone();
        let files = model_dir
            .map_or_else(|| ModelFiles::from_hub(&self.data_dir, model), ModelFiles::Directory);
        let model =
            embeddings.then(|| endpoint.map_or(ModelSource::Local(files), ModelSource::Endpoint));
        let examples = ExampleSettings {
            excluded_tools: self.search.exclude_shipped_examples.clone(),
            generator: self.search.example_generator.clone(),
        };
        gateway_advisor::AdvisorSettings {
            model,
            learning,
            examples,
            servers: self.advisor.clone(),
        }
    }

    pub fn build_script_settings(&self) -> ScriptSettings {
        let naming = self.build_lazy_settings().naming;
        ScriptSettings {
            limits: self.scripts.clone(),
            max_message_bytes: self.max_message_bytes.get(),
            requires_sandbox: self.sandbox.unwrap_or(self.profile == Profile::Web),
            search_tool_name: naming.format_builtin_name("mcp__router__search_and_activate"),
            read_result_tool_name: naming.format_builtin_name(READ_RESULT_TOOL_NAME),
        }
    }

    pub fn build_result_tool_names(&self) -> ResultToolNames {
        let naming = self.build_lazy_settings().naming;
        ResultToolNames {
            call_read_only: naming.format_builtin_name("mcp__router__call_read_only"),
            read_result: naming.format_builtin_name(READ_RESULT_TOOL_NAME),
            run_script: self
                .scripts
                .enabled
                .then(|| naming.format_builtin_name("mcp__router__run_script")),
        }
    }

    pub fn build_lazy_settings(&self) -> gateway_lazy::LazySettings {
        let naming = NamingScheme {
            prefix: self.tool_prefix.clone(),
            max_length: self.max_tool_name_length,
        };
        gateway_lazy::LazySettings {
            naming,
            token_budget: self.search.token_budget,
            pinned_tools: self.search.pinned.clone(),
            promotion_delay: self.tasks.promote_after_ms,
            has_previews: self.results.max_tokens > 0,
            turn_idle_timeout: self.turn_idle_ms,
            session_idle_timeout: self.session_idle_ms,
            max_sessions_per_user: self.limits.sessions.get() as usize,
        }
    }
}
