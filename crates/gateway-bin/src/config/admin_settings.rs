//! Builds the settings of the admin crate.

use std::sync::Arc;

use gateway_admin::AdminSettings;

use super::Config;

impl Config {
    pub fn build_admin_settings(&self) -> AdminSettings {
        AdminSettings {
            auth: Arc::new(self.build_auth_settings()),
            servers: self.servers.clone(),
            pinned_tools: self.search.pinned.clone(),
            process: self.build_process_settings(),
            store_location: self.get_store_location(),
            secret_key_source: self.get_secret_key_source(),
            displayed_values: list_displayed_values(self),
        }
    }
}

fn list_displayed_values(config: &Config) -> Vec<(&'static str, String)> {
    let limits = config.limits;
    let audit = config.audit;
    let format_value = |value: &dyn std::fmt::Debug| format!("{value:?}").to_lowercase();
    vec![
        ("profile", config.profile.as_str().into()),
        ("listen", config.listen.to_string()),
        ("public_url", config.get_public_base_url().unwrap_or_else(|| "not set".into())),
        ("store", config.get_store_location().to_string()),
        ("data_dir", config.data_dir.display().to_string()),
        ("exposure", format_value(&config.exposure)),
        ("search.embeddings", format_value(&config.search.embeddings)),
        ("search.token_budget", format_value(&config.search.token_budget)),
        ("async.promote_after_ms", format_value(&config.tasks.promote_after_ms.0)),
        ("limits.calls_per_second", format_value(&limits.calls_per_second)),
        ("limits.concurrent_calls", format_value(&limits.concurrent_calls)),
        ("capacity.max_instances", format_value(&config.capacity.max_instances)),
        (
            "audit.calls, .arguments, .results",
            format!("{}, {}, {}", audit.calls, audit.arguments, audit.results),
        ),
        ("oidc.issuer", config.oidc.as_ref().map_or("not set".into(), |oidc| oidc.issuer.clone())),
        ("shutdown_grace_ms", format_value(&config.shutdown_grace_ms.0)),
    ]
}
