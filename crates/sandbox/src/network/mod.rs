//! The destinations that a sandboxed process may connect to. `linux/broker` enforces them.

mod named_destinations;
mod pattern;

pub use pattern::{DestinationPattern, HostPattern};
use serde::{Deserialize, Serialize};

use crate::{
    ProgramSpec,
    environment::{is_mirror_variable, is_proxy_variable},
    packages::RunCache,
};

/// The system-wide files in which uv and pip find a mirror.
const MIRROR_CONFIG_PATHS: [&str; 3] = ["/etc/xdg/uv/uv.toml", "/etc/uv/uv.toml", "/etc/pip.conf"];

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema, Serialize))]
#[serde(rename_all = "snake_case")]
pub enum NetworkMode {
    /// Public addresses, and all that `none` allows.
    #[default]
    Public,
    /// The listed and the named destinations, and the process's own listeners.
    None,
    Any,
}

/// A program's network settings.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NetworkRules {
    pub mode: NetworkMode,
    pub destinations: Vec<DestinationPattern>,
    /// The outgoing proxies in its `env`.
    pub proxies: Vec<DestinationPattern>,
}

impl NetworkRules {
    /// Adds the destinations that `program` names in its `args` and `env`. Those must not yet
    /// contain a user's own values.
    pub fn new(mode: NetworkMode, allowed: Vec<DestinationPattern>, program: &ProgramSpec) -> Self {
        let mut destinations = allowed;
        for destination in named_destinations::find_in_program(program) {
            if !destinations.contains(&destination) {
                destinations.push(destination);
            }
        }
        let proxy_urls = program.env.iter().filter(|(name, _)| is_proxy_variable(name.as_ref()));
        let proxies = proxy_urls.filter_map(|(_, url)| parse_proxy_url(url.expose())).collect();
        Self { mode, destinations, proxies }
    }
}

/// The network rules of one run.
#[derive(Debug, Default, Deserialize, Serialize)]
pub(crate) struct NetworkPolicy {
    pub allows_public: bool,
    pub destinations: Vec<DestinationPattern>,
    /// The outgoing proxies. Each request to one is checked.
    pub proxies: Vec<DestinationPattern>,
    /// The run downloads a package and serves no user, so no user chooses its host names.
    pub is_download: bool,
}

impl NetworkPolicy {
    pub fn for_run(program: &ProgramSpec, cache: Option<&RunCache>) -> Self {
        let mut destinations = program.network.destinations.clone();
        if cache.is_some_and(|cache| cache.needs_mirror(program)) {
            destinations.extend(list_mirrors());
        }
        let mut proxies = program.network.proxies.clone();
        let inherited_urls = std::env::vars_os().filter(|(name, _)| is_proxy_variable(name));
        proxies
            .extend(inherited_urls.filter_map(|(_, url)| parse_proxy_url(&url.to_string_lossy())));
        let is_download = cache.is_some_and(RunCache::is_download);
        Self {
            // A registry serves its files from hosts that no setting names.
            allows_public: program.network.mode == NetworkMode::Public || is_download,
            destinations,
            proxies,

            is_download,
        }
    }
}

/// The mirrors that the operator configured outside the program's own `args` and `env`.
fn list_mirrors() -> Vec<DestinationPattern> {
    let mut settings: Vec<String> = std::env::vars_os()
        .filter(|(name, _)| is_mirror_variable(name))
        .map(|(_, value)| value.to_string_lossy().into())
        .collect();
    for text in MIRROR_CONFIG_PATHS.iter().filter_map(|path| std::fs::read_to_string(path).ok()) {
        let lines = text.lines().filter(|line| !line.trim_start().starts_with(['#', ';']));
        settings.extend(lines.filter(|line| !line.contains("proxy =")).map(String::from));
    }
    settings.iter().flat_map(|setting| named_destinations::find_urls(setting)).collect()
}

pub(crate) fn parse_proxy_url(url: &str) -> Option<DestinationPattern> {
    // A proxy's URL can omit its scheme.
    let scheme = if url.contains("://") { "" } else { "http://" };
    named_destinations::find_urls(&format!("{scheme}{url}")).into_iter().next()
}
