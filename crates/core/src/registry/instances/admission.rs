//! Admission control: limits the number of processes and checks the available memory.
//!
//! Starts with a waiting caller have priority, in order of arrival, and may evict the instance that
//! has been idle longest. A start that only its user's or server's limit blocks delays no other.

use std::{collections::BTreeMap, num::NonZeroUsize, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::Deserialize;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::instance::Instance;
use crate::registry::error::StartError;

/// Memory and idleness change without a signal, so a queued start polls at this interval.
const ADMISSION_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a start counts against `concurrent_starts`, so that a hanging one frees its slot.
const START_SLOT_TIMEOUT: Duration = Duration::from_secs(2);
const DOWNLOAD_START_SLOT_TIMEOUT: Duration = Duration::from_secs(15);
/// For this long after its start, an instance may not have allocated all its memory yet.
const MEMORY_RESERVATION_PERIOD: Duration = Duration::from_secs(10);
/// Reserved for the gateway process.
const RESERVED_MEMORY_BYTES: u64 = 64 << 20;

/// The `[capacity]` table. It counts stdio instances.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct CapacityLimits {
    /// Instances in all.
    pub max_instances: NonZeroUsize,
    /// Instances of each user.
    pub max_instances_per_user: NonZeroUsize,
    /// Instances that may be starting at once.
    /// Default: twice the cores, and at least 4.
    pub concurrent_starts: NonZeroUsize,
}

impl Default for CapacityLimits {
    fn default() -> Self {
        let positive = |number| NonZeroUsize::new(number).expect("a default is not zero");
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        Self {
            max_instances: positive(512),
            max_instances_per_user: positive(64),
            concurrent_starts: positive(4.max(2 * cores)),
        }
    }
}

#[derive(Default)]
pub(crate) struct AdmissionController {
    pub state: Mutex<AdmissionState>,
    changed: Notify,
}

#[derive(Default)]
pub(crate) struct AdmissionState {
    pub limits: CapacityLimits,
    next_permit_id: u64,
    queue: BTreeMap<u64, QueuedInstance>,
    admitted: BTreeMap<u64, AdmittedInstance>,
}

struct QueuedInstance {
    instance: Arc<Instance>,
    /// Only a global limit blocks it, so later starts must not overtake it.
    blocks_others: bool,
    has_waiting_caller: bool,
}

struct AdmittedInstance {
    instance: Arc<Instance>,
    has_waiting_caller: bool,
    start_slot_deadline: Instant,
    memory_reserved_until: Option<Instant>,
    is_stopping: bool,
}

/// An entry in the queue, and then among the admitted instances. Dropping it removes the entry.
pub(crate) struct InstancePermit {
    instance: Arc<Instance>,
    id: u64,
}

impl Instance {
    pub(crate) async fn acquire_permit(self: &Arc<Self>) -> Result<InstancePermit, StartError> {
        let admission = &self.pool.admission;
        let permit = {
            let mut state = admission.state.lock();
            state.next_permit_id += 1;
            let permit_id = state.next_permit_id;
            state.queue.insert(
                permit_id,
                QueuedInstance {
                    instance: self.clone(),
                    blocks_others: true,
                    has_waiting_caller: false,
                },
            );
            InstancePermit { instance: self.clone(), id: permit_id }
        };
        let mut waiting_since = None;
        loop {
            let changed = admission.changed.notified();
            let has_waiting_caller = self.state.lock().has_waiting_caller();
            let Err(reason) = admission.state.lock().try_admit(permit.id, has_waiting_caller)
            else {
                admission.changed.notify_waiters();
                return Ok(permit);
            };
            waiting_since = has_waiting_caller.then(|| waiting_since.unwrap_or_else(Instant::now));
            if waiting_since.is_some_and(|since| {
                since.elapsed() >= self.server.config.load().connect_timeout_ms.get()
            }) {
                return Err(format!(
                    "there is no capacity to start it: {reason}. Try again later."
                )
                .into());
            }
            let _ = timeout(ADMISSION_POLL_INTERVAL, changed).await;
        }
    }
}

impl AdmissionState {
    /// Admits the queued instance `permit_id`, or returns the reason that it must wait.
    fn try_admit(&mut self, permit_id: u64, has_waiting_caller: bool) -> Result<(), &'static str> {
        let instance = self.queue[&permit_id].instance.clone();
        let config = instance.server.config.load_full();
        let limits = self.limits;
        let now = Instant::now();

        let is_same_user = |other: &Instance| {
            instance.scope.get_user_id().is_some_and(|user| other.scope.get_user_id() == Some(user))
        };
        let is_same_server = |other: &Instance| other.server.name == config.name;
        let user_limit = limits.max_instances_per_user.get();
        let scoped_limits =
            if !self.check_limit_or_evict(has_waiting_caller, user_limit, is_same_user) {
                Err("you have `capacity.max_instances_per_user` busy servers")
            } else if !self.check_limit_or_evict(
                has_waiting_caller,
                config.max_instances,
                is_same_server,
            ) {
                Err("its `max_instances` are all busy")
            } else {
                Ok(())
            };
        self.queue.insert(
            permit_id,
            QueuedInstance {
                instance: instance.clone(),
                blocks_others: scoped_limits.is_ok(),
                has_waiting_caller,
            },
        );
        scoped_limits?;

        let get_priority =
            |permit_id: u64, has_waiting_caller: bool| (!has_waiting_caller, permit_id);
        if self.queue.iter().any(|(other, queued)| {
            queued.blocks_others
                && get_priority(*other, queued.has_waiting_caller)
                    < get_priority(permit_id, has_waiting_caller)
        }) {
            return Err("earlier starts are queued");
        }
        if !self.check_limit_or_evict(has_waiting_caller, limits.max_instances.get(), |_| true) {
            return Err("`capacity.max_instances` servers are busy");
        }
        // Background starts have separate slots, so that they delay no caller.
        let starting = self.admitted.values().filter(|admitted| {
            admitted.has_waiting_caller == has_waiting_caller && admitted.start_slot_deadline > now
        });
        if starting.count() >= limits.concurrent_starts.get() {
            return Err("too many servers are starting");
        }
        let get_memory_bytes =
            |instance: &Instance| u64::from(instance.server.config.load().memory_mib) << 20;
        let reserved = self
            .admitted
            .values()
            .filter(|admitted| admitted.memory_reserved_until.is_none_or(|time| time > now));
        let required_bytes =
            reserved.map(|admitted| get_memory_bytes(&admitted.instance)).sum::<u64>()
                + get_memory_bytes(&instance)
                + RESERVED_MEMORY_BYTES;
        // With no instance running, waiting would free no memory.
        if !self.admitted.is_empty()
            && (instance.pool.process_settings.get_available_memory)()
                .is_some_and(|available_bytes| available_bytes < required_bytes)
        {
            self.check_limit_or_evict(has_waiting_caller, 0, |_| true);
            return Err("memory is short, and every running server is busy");
        }

        self.queue.remove(&permit_id);
        let start_slot_deadline = now
            + if config.uses_package_runner() {
                DOWNLOAD_START_SLOT_TIMEOUT
            } else {
                START_SLOT_TIMEOUT
            };
        self.admitted.insert(
            permit_id,
            AdmittedInstance {
                instance,
                has_waiting_caller,
                start_slot_deadline,
                memory_reserved_until: None,
                is_stopping: false,
            },
        );
        Ok(())
    }

    /// Whether fewer than `limit` admitted instances satisfy `is_in_scope`. If not, and `may_evict`
    /// is set, it stops the one that has been idle longest.
    fn check_limit_or_evict(
        &mut self,
        may_evict: bool,
        limit: usize,
        is_in_scope: impl Fn(&Instance) -> bool,
    ) -> bool {
        let matching: Vec<_> =
            self.admitted.values().filter(|admitted| is_in_scope(&admitted.instance)).collect();
        if matching.len() < limit {
            return true;
        }
        let idle = matching
            .iter()
            .filter(|admitted| admitted.memory_reserved_until.is_some())
            .filter_map(|admitted| {
                let state = admitted.instance.state.lock();
                (state.count_leases() == 0).then(|| {
                    (
                        (
                            !state.should_stop_when_idle,
                            admitted.instance.is_auto_started(),
                            state.last_used,
                        ),
                        &admitted.instance,
                    )
                })
            });
        if may_evict
            && !matching.iter().any(|admitted| admitted.is_stopping)
            && let Some((_, longest_idle)) = idle.min_by_key(|(order, _)| *order)
        {
            longest_idle.state.lock().should_stop_when_idle = true;
            longest_idle.state_changed.notify_waiters();
        }
        false
    }
}

impl InstancePermit {
    pub fn mark_started(&self) {
        self.update_entry(|admitted| {
            admitted.start_slot_deadline = Instant::now();
            admitted.memory_reserved_until = Some(Instant::now() + MEMORY_RESERVATION_PERIOD);
        });
    }

    pub fn mark_stopping(&self) {
        self.update_entry(|admitted| admitted.is_stopping = true);
    }

    fn update_entry(&self, change: impl FnOnce(&mut AdmittedInstance)) {
        let admission = &self.instance.pool.admission;
        if let Some(admitted) = admission.state.lock().admitted.get_mut(&self.id) {
            change(admitted);
        }
        admission.changed.notify_waiters();
    }
}

impl Drop for InstancePermit {
    fn drop(&mut self) {
        let admission = &self.instance.pool.admission;
        let mut state = admission.state.lock();
        state.queue.remove(&self.id);
        state.admitted.remove(&self.id);
        admission.changed.notify_waiters();
    }
}
