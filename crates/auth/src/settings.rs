//! The part of the config that authentication depends on.

use std::sync::Arc;

use arc_swap::ArcSwap;
use gateway_core::permissions::GroupDefinitions;
use gateway_net::{NetworkPattern, RestrictedHttpClient};
use url::Url;

use crate::{LimitsConfig, OidcConfig};

/// The application stores a new value on each config reload.
pub type SharedAuthSettings = Arc<ArcSwap<AuthSettings>>;

#[derive(Default)]
pub struct AuthSettings {
    pub groups: GroupDefinitions,
    pub limits: LimitsConfig,
    pub oidc: Option<OidcConfig>,
    /// Fetches OIDC documents and OAuth client metadata.
    pub http_client: RestrictedHttpClient,
    /// `public_url` without `/mcp` or a trailing slash.
    pub public_base_url: Option<String>,
    /// Includes the host of `public_url`.
    pub allowed_hosts: Vec<String>,
    /// Includes `public_url`.
    pub allowed_origins: Vec<Url>,
    /// Whether `Host` may also be an IP address or a single-label name.
    pub allows_internal_hosts: bool,
    pub trusted_proxies: Vec<NetworkPattern>,
}
