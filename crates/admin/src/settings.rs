//! The parts of the config that management operations and pages read.

use std::{collections::BTreeMap, sync::Arc};

use arc_swap::ArcSwap;
use gateway_auth::AuthSettings;
use gateway_core::{credentials::KeySource, permissions::AccessPattern, server::ServerConfig};
use gateway_sandbox::ProcessSettings;
use gateway_store::StoreLocation;

/// The application swaps the value on each reload.
pub type SharedAdminSettings = Arc<ArcSwap<AdminSettings>>;

pub struct AdminSettings {
    pub auth: Arc<AuthSettings>,
    /// By name, including disabled servers.
    pub servers: BTreeMap<String, ServerConfig>,
    pub pinned_tools: Vec<AccessPattern>,
    pub process: ProcessSettings,
    pub store_location: StoreLocation,
    pub secret_key_source: KeySource,
    /// The keys and values on the config page. No value may contain a secret.
    pub displayed_values: Vec<(&'static str, String)>,
}
