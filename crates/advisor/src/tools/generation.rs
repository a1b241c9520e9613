//! Generates examples in the background for the tools that have none, one request at a time.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use gateway_base::{run_blocking, time::compute_backoff};
use gateway_core::{catalog::Tool, server::ServerConfig};
use parking_lot::Mutex;

use super::{INITIAL_RETRY_DELAY, MAX_RETRY_DELAY};
use crate::{
    Advisor, AdvisorEngine,
    examples::GenerationError,
    queries::{ExamplesByHash, GeneratedExampleQueries},
};

/// A server's index is rebuilt after this many tools.
const INDEX_BATCH_SIZE: usize = 16;
/// A pass ends after this many failed requests in a row, since the endpoint is then at fault.
const MAX_CONSECUTIVE_FAILURES: usize = 3;

/// Keyed by definition hash.
#[derive(Default)]
pub struct GenerationState {
    /// Definitions that the endpoint gave no examples for. They are retried after a restart.
    rejected: Mutex<HashSet<String>>,
    /// Orders the next pass, so that a tool that always fails does not block the others.
    failure_counts: Mutex<HashMap<String, u32>>,
}

pub(super) struct PendingTool {
    server: Arc<ServerConfig>,
    tool: Arc<Tool>,
    definition_hash: String,
}

impl Advisor {
    pub(super) async fn run_generation_loop(&self) {
        let mut failure_count = 0;
        loop {
            let engine = self.engine.load_full();
            let Err(reason) = self.generate_missing_examples().await else {
                failure_count = 0;
                drop(engine);
                self.generation_requested.notified().await;
                continue;
            };
            failure_count += 1;
            tracing::warn!(reason, "the example generator failed");
            // New settings are tried at once.
            let reconfigured = async {
                while Arc::ptr_eq(&engine, &self.engine.load()) {
                    self.generation_requested.notified().await;
                }
            };
            let delay = compute_backoff(failure_count, INITIAL_RETRY_DELAY, MAX_RETRY_DELAY);
            let _ = tokio::time::timeout(delay, reconfigured).await;
        }
    }

    /// Asks the generator, if there is one, about each indexed tool that has no examples.
    pub async fn generate_missing_examples(&self) -> Result<(), String> {
        let engine = self.engine.load_full();
        let Some(generator) = &engine.settings.examples.generator else { return Ok(()) };
        let pending_tools = self.load_generated_examples(&engine).await?;
        let mut consecutive_failures = 0;
        let mut last_failure = None;
        let batches = pending_tools
            .chunk_by(|a, b| a.server.name == b.server.name)
            .flat_map(|tools| tools.chunks(INDEX_BATCH_SIZE));
        for batch in batches {
            let mut generated = ExamplesByHash::new();
            for PendingTool { server, tool, definition_hash } in batch {
                // After a reload, nothing more may be sent to the previous endpoint.
                let is_reconfigured = !Arc::ptr_eq(&engine, &self.engine.load());
                if is_reconfigured || consecutive_failures == MAX_CONSECUTIVE_FAILURES {
                    break;
                }
                match generator.generate_examples(server, tool).await {
                    Ok(requests) => {
                        consecutive_failures = 0;
                        let save =
                            self.store.save_generated_examples(server, definition_hash, &requests);
                        if let Err(error) = save.await {
                            tracing::warn!(%error, "could not store generated examples");
                        }
                        generated.insert(definition_hash.clone(), requests);
                    }
                    Err(GenerationError::Rejected(reason)) => {
                        let server = &server.name;
                        tracing::warn!(server, tool = tool.name, reason, "generated no examples");
                        engine.generation.rejected.lock().insert(definition_hash.clone());
                    }
                    Err(GenerationError::Unavailable(reason)) => {
                        consecutive_failures += 1;
                        last_failure = Some(reason);
                        let mut failure_counts = engine.generation.failure_counts.lock();
                        *failure_counts.entry(definition_hash.clone()).or_default() += 1;
                    }
                }
            }
            if let tools @ 1.. = generated.len() {
                let server = &batch[0].server.name;
                engine.index_generated_examples(server, generated).await;
                self.indexing_requested.notify_one();
                tracing::info!(server, tools, "generated examples");
            }
        }
        last_failure.map_or(Ok(()), Err)
    }

    /// Indexes the stored examples of the tools that have none, and returns the remaining tools.
    pub(super) async fn load_generated_examples(
        &self,
        engine: &AdvisorEngine,
    ) -> Result<Vec<PendingTool>, String> {
        if engine.settings.examples.generator.is_none() {
            return Ok(Vec::new());
        }
        let mut pending_tools = engine.list_pending_tools().await;
        let server_names: HashSet<_> =
            pending_tools.iter().map(|pending| pending.server.name.clone()).collect();
        for server_name in server_names {
            let stored = self.store.load_generated_examples(&server_name).await;
            let stored = stored.map_err(|error| error.to_string())?;
            let previous_count = pending_tools.len();
            pending_tools.retain(|pending| {
                pending.server.name != server_name || !stored.contains_key(&pending.definition_hash)
            });
            if pending_tools.len() < previous_count {
                engine.index_generated_examples(&server_name, stored).await;
                self.indexing_requested.notify_one();
            }
        }
        Ok(pending_tools)
    }
}

impl AdvisorEngine {
    /// Returns each definition once, those with the fewest failures first.
    async fn list_pending_tools(&self) -> Vec<PendingTool> {
        let index = self.index.clone();
        let state = self.generation.clone();
        run_blocking(move || {
            let mut pending_tools = Vec::new();
            let mut seen = HashSet::new();
            for segment in index.list_segments() {
                let server = &segment.server;
                for (tool, hash) in segment.list_tools_without_examples() {
                    if !state.rejected.lock().contains(hash)
                        && seen.insert((server.name.clone(), hash.to_owned()))
                    {
                        pending_tools.push(PendingTool {
                            server: server.clone(),
                            tool: tool.clone(),
                            definition_hash: hash.to_owned(),
                        });
                    }
                }
            }
            let failure_counts = state.failure_counts.lock();
            pending_tools.sort_by_key(|tool| failure_counts.get(&tool.definition_hash).copied());
            pending_tools
        })
        .await
    }

    async fn index_generated_examples(&self, server_name: &str, examples: ExamplesByHash) {
        let index = self.index.clone();
        let server_name = server_name.to_owned();
        run_blocking(move || index.add_generated_examples(&server_name, examples)).await;
    }
}
