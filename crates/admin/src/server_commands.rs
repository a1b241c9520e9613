//! Admin commands for servers, and the loop that applies them and other changes of the store.

use std::{sync::Arc, time::Duration};

use gateway_core::registry::Registry;
use gateway_store::{QueryExecutor, Store, StoreError};

use crate::settings::{AdminSettings, SharedAdminSettings};

const POLL_INTERVAL: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ServerCommand {
    Restart,
    Stop,
}

impl ServerCommand {
    /// The stored value.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Restart => "restart",
            Self::Stop => "stop",
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        [Self::Restart, Self::Stop].into_iter().find(|command| command.as_str() == text)
    }
}

/// The latest command for a server: its name, the command, and a serial number.
type CommandRow = (String, String, i64);

pub async fn enqueue_server_command(
    store: &Store,
    server: &str,
    command: ServerCommand,
) -> Result<(), StoreError> {
    let upsert = sqlx::query(
        "INSERT INTO server_commands VALUES ($1, $2, 1)
         ON CONFLICT (server) DO UPDATE SET action = $2, serial = server_commands.serial + 1",
    );
    store.execute_access_change(upsert.bind(server).bind(command.as_str())).await.map(drop)
}

async fn list_server_commands(store: &Store) -> Result<Vec<CommandRow>, StoreError> {
    let query = sqlx::query_as("SELECT server, action, serial FROM server_commands");
    Ok(query.fetch_all(store.readers()).await?)
}

/// Applies what other processes store: approvals, catalogs, credentials and server commands.
pub struct StorePoller {
    store: Store,
    registry: Arc<Registry>,
    settings: SharedAdminSettings,
    applied_commands: Vec<CommandRow>,
}

impl StorePoller {
    /// Commands that are already stored are not applied.
    pub async fn new(
        store: Store,
        registry: Arc<Registry>,
        settings: SharedAdminSettings,
    ) -> Result<Self, StoreError> {
        let applied_commands = list_server_commands(&store).await?;
        Ok(Self { store, registry, settings, applied_commands })
    }

    pub async fn run_poll_loop(mut self) {
        let mut last_sync: Option<(i64, Arc<AdminSettings>)> = None;
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let Ok(version) = self.store.get_access_version().await else { continue };
            let settings = self.settings.load_full();
            let is_up_to_date = last_sync.as_ref().is_some_and(|(last_version, last_settings)| {
                *last_version == version && Arc::ptr_eq(last_settings, &settings)
            });
            if !is_up_to_date && self.apply_new_commands().await.is_ok() {
                let is_synced = self.registry.sync_from_store().await.is_ok();
                last_sync = is_synced.then_some((version, settings));
            }
        }
    }

    async fn apply_new_commands(&mut self) -> Result<(), StoreError> {
        let rows = list_server_commands(&self.store).await?;
        for (server, command, _) in rows.iter().filter(|row| !self.applied_commands.contains(row)) {
            match ServerCommand::parse(command) {
                Some(ServerCommand::Restart) => self.registry.restart_server(server),
                Some(ServerCommand::Stop) => self.registry.stop_instances(None, Some(server)),
                // A later release on the same store may have more commands.
                None => tracing::warn!(server, command, "ignoring an unknown server command"),
            }
        }
        self.applied_commands = rows;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_stored_values_are_commands() {
        let expected = [Some(ServerCommand::Restart), Some(ServerCommand::Stop), None];
        assert_eq!(["restart", "stop", "drain"].map(ServerCommand::parse), expected);
    }
}
