//! `gateway rotate-secret-key`

use anyhow::ensure;
use gateway_admin::list_node_statuses;
use gateway_core::{
    audit::{AuditEntry, AuditOutcome},
    credentials::{NEW_SECRET_KEY_ENV_VAR, SECRET_KEY_ENV_VAR, Vault},
};

use super::{CommandResult, output::format_count, with_store};
use crate::config::{ConfigSource, LoadScope};

pub async fn run_rotate_command(source: &ConfigSource) -> CommandResult {
    with_store(source, LoadScope::WithoutServers, async |service| {
        let key_source = service.settings.secret_key_source.clone();
let new_key = source.variables.get(NEW_SECRET_KEY_ENV_VAR).filter(|key| !key.is_empty());
        ensure!(
            key_source.env_value.is_none() || new_key.is_some(),
            "the key comes from {SECRET_KEY_ENV_VAR}, so give the new one in {NEW_SECRET_KEY_ENV_VAR}"
        );
        ensure!(
            list_node_statuses(&service.store).await?.is_empty(),
            "a gateway is running on this store, and holds the old key; stop it first"
        );
        let vault = Vault::open(&service.store, &key_source).await.map_err(anyhow::Error::msg)?;
        let rotation = vault
            .rotate_key(&service.store, &key_source.file, new_key.cloned().map(Into::into))
            .await
            .map_err(anyhow::Error::msg)?;
        let instructions = match &rotation.old_key_path {
            Some(old_key_path) => format!(
                "The new key is in {}. Older backups need the old key, which is now in {}.",
                key_source.file.display(),
                old_key_path.display()
            ),
            None => format!(
                "Set {SECRET_KEY_ENV_VAR} to the new key before the next start. \
                 Older backups need the old key."
            ),
        };
        eprintln!("Re-encrypted {}. {instructions}", format_count(rotation.credential_count, "credential"));
        service.record_audit_entry(AuditEntry::new("secret_key.rotate", AuditOutcome::Ok)).await?;
Ok(())
    })
    .await
}
