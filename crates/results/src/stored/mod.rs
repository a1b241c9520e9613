//! Large results: storing them, previewing them, and reading parts of them.

mod body;
mod layer;
mod loading;
mod preview;
mod queries;
mod read;
mod repetition;
mod resource_provider;
mod saving;
mod settings;
mod tasks;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use gateway_core::registry::Registry;
use gateway_store::Store;

use self::queries::ResultQueries;
pub use self::{
    read::READ_RESULT_TOOL_NAME,
    settings::{ResultSettings, ResultToolNames},
};

const EXPIRY_INTERVAL: Duration = Duration::from_secs(10);
/// One statement reads or writes this many chunks, so that other statements can run in between.
const BATCH_CHUNK_COUNT: usize = 64;

pub struct StoredResults {
    settings: ArcSwap<ResultSettings>,
    tool_names: ArcSwap<ResultToolNames>,
    store: Store,
    registry: Arc<Registry>,
}

impl StoredResults {
    pub fn new(
        settings: ResultSettings,
        tool_names: ResultToolNames,
        store: Store,
        registry: Arc<Registry>,
    ) -> Arc<Self> {
        Arc::new(Self {
            settings: ArcSwap::from_pointee(settings),
            tool_names: ArcSwap::from_pointee(tool_names),
            store,
            registry,
        })
    }

    pub fn reconfigure(&self, settings: ResultSettings, tool_names: ResultToolNames) {
        self.settings.store(Arc::new(settings));
        self.tool_names.store(Arc::new(tool_names));
    }

    pub async fn run_expiry_loop(self: Arc<Self>) {
        let mut was_failing = false;
        loop {
            let result = self.store.delete_expired_results().await;
            if let Err(error) = &result
                && !was_failing
            {
                tracing::warn!(%error, "could not delete expired results");
            }
            was_failing = result.is_err();
            tokio::time::sleep(EXPIRY_INTERVAL).await;
        }
    }
}
