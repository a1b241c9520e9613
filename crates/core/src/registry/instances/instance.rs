//! One scope's instance of a server, and the leases that keep it running.
//!
//! An instance outlives its processes. When it is needed and not running, one *run* begins, which
//! all callers await and a supervisor task drives to completion.

use std::{collections::HashMap, sync::Arc, time::Duration};

use gateway_base::{FastHashBuilder, time::compute_backoff};
use gateway_scheduler::Share;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use super::{InstancePool, backend::Backend, directory::DirectoryState, scope::InstanceScope};
use crate::{
    UserId,
    caller::Principal,
    registry::{error::StartError, server::RegisteredServer},
    server::ServerFailure,
    stderr::StderrTail,
};

/// A user who was inactive for longer gets no notice that the server's state was reset.
pub(crate) const LAST_RESULT_RETENTION: Duration = Duration::from_hours(1);
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(1);

pub(crate) struct Instance {
    pub pool: Arc<InstancePool>,
    pub server: Arc<RegisteredServer>,
    pub scope: InstanceScope,
    pub stderr: Arc<StderrTail>,
    pub state: Mutex<InstanceState>,
    /// Wakes the supervisor to evaluate `state` again.
    pub state_changed: Notify,
    pub directory: Arc<DirectoryState>,
    /// Held during a run, so that runs do not overlap.
    pub run_lock: tokio::sync::Mutex<()>,
}

/// What a lease is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LeaseKind {
    Call,
    /// A session has activated the server. If the server exits, it is restarted.
    Activation,
    /// A speculative start after a search.
    Prewarm,
    /// A caller waits for the catalog, the download or the start.
    Preparation,
    Background,
}

impl LeaseKind {
    pub const ALL: [Self; 5] =
        [Self::Call, Self::Activation, Self::Prewarm, Self::Preparation, Self::Background];
}

pub(crate) struct InstanceState {
    /// By [`LeaseKind`].
    lease_counts: [usize; LeaseKind::ALL.len()],
    pub last_used: Option<Instant>,
    /// Stop as soon as no lease is left, regardless of `warm_idle_ms`.
    pub should_stop_when_idle: bool,
    /// Applies to the current run only.
    pub stop_request: Option<StopRequest>,
    /// The supervisor must be woken when a lease ends. Otherwise it waits on a timer.
    pub is_waiting_for_leases: bool,
    pub run: Option<RunHandle>,
    pub has_started: bool,
    /// See [`crate::upstream::StartOptions`].
    pub prefers_legacy: bool,
    pub reconnect_count: u32,
    pub failure: Option<FailureState>,
    pub last_results: HashMap<UserId, LastResult, FastHashBuilder>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StopRequest {
    /// Another gateway process needs the directory.
    WhenIdle,
    Now,
    /// Callers who wait for the start then wait for the next one.
    NowForRestart,
}

pub(crate) struct LastResult {
    run_id: u64,
    received_at: Instant,
    /// The user has since deactivated the server, so it need not stay warm for them.
    is_deactivated: bool,
}

impl InstanceState {
    pub fn count_leases(&self) -> usize {
        self.lease_counts.iter().sum()
    }

    pub fn get_lease_count(&self, kind: LeaseKind) -> usize {
        self.lease_counts[kind as usize]
    }

    /// Delays the next start, with exponential backoff.
    pub fn record_failed_start(&mut self, reason: ServerFailure) {
        let failed_start_count =
            self.failure.as_ref().map_or(0, |last| last.failed_start_count) + 1;
        let delay = compute_backoff(failed_start_count, MIN_RETRY_DELAY, MAX_RETRY_DELAY);
        let retry_at = Instant::now() + delay;
        self.failure = Some(FailureState { reason, failed_start_count, retry_at });
    }

    pub fn must_stop_now(&self) -> bool {
        matches!(self.stop_request, Some(StopRequest::Now | StopRequest::NowForRestart))
    }

    pub fn is_current_run(&self, run: &RunHandle) -> bool {
        self.run.as_ref().is_some_and(|current| current.same_channel(run))
    }

    /// `None` unless the current run has started.
    pub fn get_backend(&self) -> Option<Arc<Backend>> {
        self.run.as_ref()?.borrow().clone()?.ok()
    }

    /// Whether a caller is blocked on it, which gives its start priority and allows eviction.
    pub fn has_waiting_caller(&self) -> bool {
        [LeaseKind::Call, LeaseKind::Preparation]
            .into_iter()
            .any(|kind| self.get_lease_count(kind) > 0)
    }
}

/// `None` while starting.
pub(crate) type StartStatus = Option<Result<Arc<Backend>, StartError>>;
pub(crate) type RunHandle = watch::Receiver<StartStatus>;

pub(crate) async fn wait_for_start(mut run: RunHandle) -> Result<Arc<Backend>, StartError> {
    let started = run.wait_for(Option::is_some).await.ok().and_then(|started| started.clone());
    started.unwrap_or(Err(StartError::Stopped))
}

pub(crate) struct FailureState {
    pub reason: ServerFailure,
    pub failed_start_count: u32,
    pub retry_at: Instant,
}

impl Instance {
    pub fn new(
        pool: Arc<InstancePool>,
        server: Arc<RegisteredServer>,
        scope: InstanceScope,
    ) -> Arc<Self> {
        let state = InstanceState {
            lease_counts: Default::default(),
            last_used: None,
            should_stop_when_idle: false,
            stop_request: None,
            is_waiting_for_leases: false,
            run: None,
            has_started: false,
            prefers_legacy: false,
            reconnect_count: 0,
            failure: None,
            last_results: HashMap::default(),
        };
        Arc::new(Self {
            directory: pool.directories.get_or_create(&server.name, &scope),
            pool,
            server,
            scope,
            stderr: Arc::default(),
            state: Mutex::new(state),
            state_changed: Notify::new(),
            run_lock: Default::default(),
        })
    }

    pub fn acquire_lease(self: &Arc<Self>, kind: LeaseKind) -> Lease {
        self.add_lease(&mut self.state.lock(), kind)
    }

    /// `state` is this instance's. It must be unlocked before the lease is dropped.
    pub fn add_lease(self: &Arc<Self>, state: &mut InstanceState, kind: LeaseKind) -> Lease {
        let lease = Lease { instance: self.clone(), kind };
        state.lease_counts[kind as usize] += 1;
        state.should_stop_when_idle &= !lease.resets_idle_timer();
        lease
    }

    /// The error for a start that was interrupted.
    pub fn get_stop_reason(&self, state: &InstanceState) -> StartError {
        match state.stop_request {
            Some(StopRequest::Now) => StartError::Stopped,
            _ if self.pool.shutdown.is_cancelled() => StartError::Stopped,
            _ if self.server.removed_by_reload.is_cancelled() => StartError::Replaced,
            Some(_) => StartError::Restarted,
            None => StartError::Stopped,
        }
    }

    /// Whether `auto_activate` disables its idle timeout. The number of sessions is unbounded, so
    /// session instances keep theirs.
    pub fn is_auto_started(&self) -> bool {
        matches!(self.scope, InstanceScope::Shared | InstanceScope::User(_))
            && self.server.config.load().auto_activate
    }

    /// Whether the current run may hold a credential that `principal` cannot use. Locks `state`.
    pub fn is_locked_for(&self, principal: &Principal) -> bool {
        if principal.credential_cutoff == 0 {
            return false;
        }
        let config = self.server.config.load();
        // A run that is still stopping after a credential change has the previous credential.
        self.pool.is_credential_denied(principal, &config)
            || (config.requires_user_credential() && self.state.lock().must_stop_now())
    }

    /// The current run, or a new one if there is none.
    pub fn get_or_start_run(self: &Arc<Self>) -> Result<RunHandle, StartError> {
        let mut state = self.state.lock();
        // Its supervisor may not have noticed yet that a connection has closed.
        let is_dead = |run: &&RunHandle| matches!(&*run.borrow(), Some(Ok(old)) if old.is_closed());
        if let Some(run) = state.run.as_ref().filter(|run| !is_dead(run)) {
            return Ok(run.clone());
        }
        if self.server.removed_by_reload.is_cancelled() {
            return Err(self.get_stop_reason(&state));
        }
        if let Some(failure) =
            state.failure.as_ref().filter(|failure| failure.retry_at > Instant::now())
        {
            let delay = failure.retry_at - Instant::now();
            return Err(StartError::BackingOff { failure: failure.reason.clone(), delay });
        }
        let (started, run) = watch::channel(None);
        state.run = Some(run.clone());
        state.stop_request = None;
        let supervisor = self.clone().supervise_run(started);
        self.pool.supervisors.spawn(Share::get_unlimited().schedule(supervisor));
        Ok(run)
    }

    /// Skips the warm idle period, unless a user other than `user` is still within theirs.
    pub fn stop_when_idle(&self, user: &UserId) {
        let warm_idle = self.server.config.load().warm_idle_ms.get();
        let mut state = self.state.lock();
        state.last_results.entry(user.clone()).and_modify(|last| last.is_deactivated = true);
        let is_needed = state
            .last_results
            .values()
            .any(|last| !last.is_deactivated && last.received_at.elapsed() < warm_idle)
            || state.get_lease_count(LeaseKind::Activation) > 0
            || (self.scope == InstanceScope::Shared
                && (self.is_auto_started() || state.count_leases() > 0));
        if !is_needed {
            state.should_stop_when_idle = true;
            self.state_changed.notify_waiters();
        }
    }
}

/// Keeps an instance from being stopped for idleness.
pub(crate) struct Lease {
    pub instance: Arc<Instance>,
    pub kind: LeaseKind,
}

impl Lease {
    /// After these leases another request is likely, so the instance stays warm.
    fn resets_idle_timer(&self) -> bool {
        matches!(self.kind, LeaseKind::Call | LeaseKind::Activation | LeaseKind::Prewarm)
    }

    /// Starts the server if it is not running.
    pub async fn wait_for_backend(&self) -> Result<Arc<Backend>, StartError> {
        loop {
            match wait_for_start(self.instance.get_or_start_run()?).await {
                Err(StartError::Restarted) => {}
                started => return started,
            }
        }
    }

    /// Records a result for `user`. Returns `true` if their previous one came from an earlier run.
    pub fn record_result(&self, user: &UserId, run_id: u64) -> bool {
        let mut state = self.instance.state.lock();
        state.reconnect_count = 0;
        let result = LastResult { run_id, received_at: Instant::now(), is_deactivated: false };
        let previous = state.last_results.insert(user.clone(), result);
        previous.is_some_and(|previous| {
            previous.run_id != run_id && previous.received_at.elapsed() < LAST_RESULT_RETENTION
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.instance.state.lock();
        state.lease_counts[self.kind as usize] -= 1;
        if self.resets_idle_timer() {
            state.last_used = Some(Instant::now());
        }
        if state.is_waiting_for_leases && state.get_lease_count(self.kind) == 0 {
            self.instance.state_changed.notify_waiters();
        }
    }
}
