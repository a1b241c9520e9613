//! Reloading the config when its file changes, and on SIGHUP.
//!
//! The file is polled, because change events miss bind mounts, network volumes and replaced
//! symlinks.

use std::{sync::Arc, time::Duration};

use gateway_base::{compute_sha256, run_blocking};
use gateway_core::audit::{AuditEntry, AuditOutcome, AuditPartition};
use gateway_scheduler::spawn_background_loop;

use crate::{
    config::{Config, ConfigSource, LoadScope, LoadedConfig, format_diagnostics, read_text},
    descriptors::is_out_of_descriptors,
    gateway::Gateway,
    signals,
};

const POLL_INTERVAL: Duration = Duration::from_millis(300);

pub fn spawn_config_watcher(gateway: Arc<Gateway>, source: ConfigSource) -> std::io::Result<()> {
    let mut requests = signals::listen_for_reload_signal()?;
    let shutdown_token = gateway.shutdown_token.clone();
    spawn_background_loop(shutdown_token.run_until_cancelled_owned(async move {
        let mut loaded_digest = gateway.config.load().file_digest;
        let mut previous_digest = loaded_digest;
        loop {
            let is_requested = tokio::time::timeout(POLL_INTERVAL, requests.recv()).await.is_ok();
            let file = source.file.clone();
            let digest =
                match run_blocking(move || Some(read_text(&file?).map(compute_sha256))).await {
                    // That says nothing about the file.
                    Some(Err(error)) if is_out_of_descriptors(&error) && !is_requested => continue,
                    digest => digest.and_then(Result::ok),
                };
            // An editor may be in the middle of a write, so the same digest must be read twice.
            let is_stable = std::mem::replace(&mut previous_digest, digest) == digest;
            if is_requested || (is_stable && digest != loaded_digest) {
                loaded_digest = digest;
                reload_config(&gateway, source.clone()).await;
            }
        }
    }));
    Ok(())
}

async fn reload_config(gateway: &Gateway, source: ConfigSource) {
    let LoadedConfig { config, diagnostics } =
        run_blocking(move || source.load_config(LoadScope::Full)).await;
    let validated = config.ok_or_else(|| format_diagnostics(&diagnostics)).and_then(|config| {
        match find_setting_requiring_restart(&gateway.config.load(), &config) {
            Some(setting) => Err(format!("`{setting}` changes only with a restart")),
            None => Ok(config),
        }
    });
    *gateway.reload_error.lock() = validated.as_ref().err().cloned();
    let outcome = if validated.is_ok() { AuditOutcome::Ok } else { AuditOutcome::Refused };
    gateway
        .audit
        .record_entry(AuditPartition::Operator, &AuditEntry::new("config.reload", outcome));
    match validated {
        Ok(config) => {
            for warning in &diagnostics {
                tracing::warn!("{warning}");
            }
            gateway.apply_config(config).await;
            gateway.registry.start_background_instances();
            tracing::info!("reloaded the config");
        }
        Err(reason) => {
            tracing::error!(reason, "refused the edited config; the old one keeps serving")
        }
    }
}

fn find_setting_requiring_restart(old: &Config, new: &Config) -> Option<&'static str> {
    let differences = [
        ("listen", old.listen != new.listen),
        ("data_dir", old.data_dir != new.data_dir),
        ("database_url", old.database_url != new.database_url),
        ("replica_url", old.replica_url != new.replica_url),
        ("worker_threads", old.worker_threads != new.worker_threads),
        ("log_level", old.log_level != new.log_level),
        ("log_format", old.log_format != new.log_format),
        ("log_file", old.log_file != new.log_file),
    ];
    differences.into_iter().find_map(|(setting, differs)| differs.then_some(setting))
}
