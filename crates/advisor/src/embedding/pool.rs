//! The loaded copies of a local model. A copy embeds one text at a time.

use std::{path::Path, sync::Arc, time::Duration};

use gateway_base::run_blocking;
use tokio::{
    sync::{Mutex, MutexGuard, OwnedMutexGuard},
    time::{Instant, sleep_until},
};

use super::{EmbeddingModel, InferenceRuntime};

const SPARE_IDLE_TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Default)]
pub(super) struct ModelPool {
    /// For indexing and queries. Indexing locks it for one text at a time, so a query waits for at
    /// most one of them.
    primary: Arc<Mutex<ModelSlot>>,
    /// Held by the query that uses `primary`.
    primary_query_lock: Mutex<()>,
    /// Loaded only while the queries of several users overlap, so that a short one does not wait
    /// for a long one.
    spare: Arc<Mutex<ModelSlot>>,
}

#[derive(Default)]
struct ModelSlot {
    model: Option<EmbeddingModel>,
    used_at: Option<Instant>,
}

pub(super) struct ModelLease<'a> {
    slot: OwnedMutexGuard<ModelSlot>,
    _query_guard: Option<MutexGuard<'a, ()>>,
}

impl ModelPool {
    pub async fn lease_for_indexing(&self) -> ModelLease<'_> {
        ModelLease { slot: self.primary.clone().lock_owned().await, _query_guard: None }
    }

    pub async fn lease_for_query(&self) -> ModelLease<'_> {
        tokio::select! {
            biased;
            guard = self.primary_query_lock.lock() => {
                ModelLease { _query_guard: Some(guard), ..self.lease_for_indexing().await }
            }
            mut slot = self.spare.clone().lock_owned() => {
                if slot.used_at.replace(Instant::now()).is_none() {
                    tokio::spawn(unload_when_idle(self.spare.clone()));
                }
                ModelLease { slot, _query_guard: None }
            }
        }
    }
}

impl ModelLease<'_> {
    /// Loads the model from `directory` if necessary, and runs `work` on a blocking thread.
    pub async fn run<T: Send + 'static>(
        self,
        directory: &Path,
        work: impl FnOnce(&mut EmbeddingModel) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let Self { mut slot, _query_guard } = self;
        let directory = directory.to_owned();
        run_blocking(move || match &mut slot.model {
            Some(model) => work(model),
            None => work(
                slot.model.insert(EmbeddingModel::load(&directory, InferenceRuntime::detect())?),
            ),
        })
        .await
    }
}

async fn unload_when_idle(slot: Arc<Mutex<ModelSlot>>) {
    loop {
        let mut guard = slot.lock().await;
        let deadline = guard.used_at.map(|used_at| used_at + SPARE_IDLE_TIMEOUT);
        let Some(deadline) = deadline.filter(|deadline| *deadline > Instant::now()) else {
            *guard = ModelSlot::default();
            return;
        };
        drop(guard);
        sleep_until(deadline).await;
    }
}
