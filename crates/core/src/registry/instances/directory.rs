//! One writer for each instance directory, across reloads and gateway processes.

use std::{
    convert::Infallible,
    io,
    sync::{Arc, Weak},
    time::Duration,
};

use dashmap::DashMap;
use gateway_base::{generate_random_hex, run_blocking, time::compute_backoff};
use gateway_sandbox::{
    INSTANCE_DIR_PLACEHOLDER,
    directory_lock::{DirectoryLock, LockAttempt, LockHolder, ReleaseRequest, RunLock, StartGuard},
};
use gateway_store::HEARTBEAT_TIMEOUT;
use parking_lot::Mutex;
use tokio::{
    sync::OwnedMutexGuard,
    time::{Instant, sleep},
};

use super::{
    instance::{Instance, Lease, LeaseKind, RunHandle},
    scope::InstanceScope,
};
use crate::{
    CallEvent, EventSender,
    catalog::{Tool, ToolSource},
    registry::{
        error::StartError,
        forwarding::{AttachError, Attachment, ForwardingClient, HeldRun, get_definition_digest},
    },
    server::ServerConfig,
    upstream::ConnectionState,
};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);
const HANDOVER_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A holder that is only stopping its server has released the directory by then.
const RELEASE_REQUEST_DELAY: Duration = Duration::from_secs(1);

/// By server name and owner, so that an instance shares its entry with those that replace it in
/// reloads.
#[derive(Default)]
pub(crate) struct DirectoryTable(DashMap<(String, InstanceScope), Arc<DirectoryState>>);

#[derive(Default)]
pub(crate) struct DirectoryState {
    run_lock: Arc<tokio::sync::Mutex<()>>,
    /// The instance that holds `run_lock`, or held it last.
    lock_owner: Mutex<Weak<Instance>>,
}

impl DirectoryTable {
    pub fn get_or_create(&self, server: &str, scope: &InstanceScope) -> Arc<DirectoryState> {
        self.0.entry((server.into(), scope.clone())).or_default().clone()
    }

    pub fn remove_unused(&self) {
        self.0.retain(|_, directory| Arc::strong_count(directory) > 1);
    }
}

/// One run's exclusive use of its instance directory.
#[derive(Default)]
pub(crate) struct DirectoryClaim {
    _run_guard: Option<OwnedMutexGuard<()>>,
    file_lock: Option<FileLock>,
}

struct FileLock {
    instance: Arc<Instance>,
    held_run: Arc<HeldRun>,
    run_lock: RunLock,
    start_guard: Option<StartGuard>,
}

impl Drop for FileLock {
    fn drop(&mut self) {
        self.instance.pool.forwarding.deregister_run(&self.held_run);
    }
}

impl DirectoryClaim {
    /// The lock for the server's shim to hold.
    pub fn get_run_lock(&self) -> Option<RunLock> {
        self.file_lock.as_ref().map(|lock| lock.run_lock.clone())
    }

    /// Releases the start lock. The shim holds the run lock, and releases it even while this
    /// process is suspended.
    pub fn mark_started(&mut self) {
        // Other systems have no shim.
        if let Some(lock) = self.file_lock.as_mut().filter(|_| cfg!(unix)) {
            lock.start_guard = None;
        }
    }

    /// Calls [`Self::mark_started`] as soon as the shim holds the run lock, so that another process
    /// can take over if this one is suspended during a slow start. Never returns.
    pub async fn run_handover_loop(&mut self) -> Infallible {
        if let Some(run_lock) = self.get_run_lock().filter(|_| cfg!(unix)) {
            loop {
                sleep(HANDOVER_POLL_INTERVAL).await;
                let run_lock = run_lock.clone();
                if run_blocking(move || run_lock.is_held()).await {
                    break;
                }
            }
            self.mark_started();
        }
        std::future::pending().await
    }

    /// Whether another process has taken the directory.
    pub async fn is_revoked(&self) -> bool {
        let Some(run_lock) = self.get_run_lock() else { return false };
        run_blocking(move || run_lock.is_revoked()).await
    }

    /// Passes a notification on to the processes that forward to this run.
    pub fn broadcast_notification(&self, event: &CallEvent) {
        if let Some(lock) = &self.file_lock {
            lock.held_run.broadcast_notification(event);
        }
    }
}

/// The process to forward to, if it is not this one.
pub(crate) type ForwardingTarget = Option<(ForwardingClient, Attachment)>;

impl Instance {
    /// Waits until this run may start its server, or can forward to the process that runs it.
    pub(crate) async fn claim_directory(
        self: &Arc<Self>,
        run: &RunHandle,
        notifications: &EventSender,
    ) -> Result<(DirectoryClaim, ForwardingTarget), StartError> {
        let mut claim = DirectoryClaim::default();
        if self.server.config.load().as_http().is_some() {
            return Ok((claim, None));
        }
        let wait = async {
            claim._run_guard = Some(self.directory.run_lock.clone().lock_owned().await);
            *self.directory.lock_owner.lock() = Arc::downgrade(self);
            self.lock_or_attach(&mut claim, run, notifications).await
        };
        // After a reload, the callers wait for the new definition instead.
        let forwarding_target = tokio::select! {
            biased;
            forwarding_target = wait => forwarding_target.map_err(|error| {
                StartError::from(format!("its instance directory could not be locked: {error}"))
            })?,
            () = self.server.removed_by_reload.cancelled() => return Err(StartError::Replaced),
        };
        Ok((claim, forwarding_target))
    }

    async fn lock_or_attach(
        self: &Arc<Self>,
        claim: &mut DirectoryClaim,
        run: &RunHandle,
        notifications: &EventSender,
    ) -> io::Result<ForwardingTarget> {
        let forwarding = &self.pool.forwarding;
        let Some(url) = forwarding.get_url() else { return Ok(None) };
        let config = self.server.config.load_full();
        let needs_directory =
            self.pool.process_settings.use_instance_home || uses_instance_directory(&config);
        let instances_directory = self.pool.process_settings.get_instances_directory();
        let run_lock = RunLock {
            lock: DirectoryLock::new(
                &instances_directory,
                &config.name,
                &self.scope.get_directory_name(),
            ),
            holder: LockHolder { url, token: generate_random_hex::<16>() },
        };
        let mut takeover: Option<LockTakeover> = None;
        let mut attempt_count = 0;
        loop {
            let attempt_lock = run_lock.clone();
            let holder =
                match run_blocking(move || attempt_lock.lock.try_acquire(&attempt_lock.holder))
                    .await?
                {
                    LockAttempt::Acquired(start_guard) => {
                        let token = run_lock.holder.token.clone();
                        claim.file_lock = Some(FileLock {
                            instance: self.clone(),
                            held_run: forwarding.register_run(self.clone(), run.clone(), token),
                            run_lock,
                            start_guard: Some(start_guard),
                        });
                        return Ok(None);
                    }
                    LockAttempt::Held(holder) => holder,
                };
            if let Some(holder) = holder {
                match self.attach_to_holder(&holder, needs_directory, notifications).await {
                    Ok(attached) => return Ok(Some(attached)),
                    Err(AttachError::DifferentDefinition) if !needs_directory => return Ok(None),
                    Err(_) => {}
                }
                takeover.take_if(|takeover| takeover.holder != holder);
                let takeover =
                    takeover.get_or_insert_with(|| LockTakeover::new(&run_lock.lock, holder));
                takeover.advance(&config.name).await?;
            }
            attempt_count += 1;
            sleep(compute_backoff(attempt_count, MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await;
        }
    }

    async fn attach_to_holder(
        &self,
        holder: &LockHolder,
        needs_directory: bool,
        notifications: &EventSender,
    ) -> Result<(ForwardingClient, Attachment), AttachError> {
        // A discovery-only run also downloads the package, which each replica needs for itself.
        if self.scope == InstanceScope::Catalog {
            return Err(AttachError::DifferentDefinition);
        }
        let config = self.server.config.load_full();
        let http_client =
            self.pool.forwarding.get_http_client().map_err(|_| AttachError::Unreachable)?;
        let connection_state = ConnectionState::new(config.clone(), notifications.clone());
        let client = ForwardingClient::new(
            http_client,
            holder.clone(),
            config.input_timeout_ms,
            connection_state,
        );
        let digest = get_definition_digest(&config, &holder.token);
        let attachment = client.attach(digest, needs_directory).await?;
        Ok((client, attachment))
    }
}

/// Under `local`, a server with its own `cwd` has no other reference to its instance directory.
/// The lock also keeps two copies of a server from writing to the user's directory.
fn uses_instance_directory(config: &ServerConfig) -> bool {
    let Some(program) = config.get_program() else { return false };
    program.cwd.is_none()
        || program.has_placeholder(INSTANCE_DIR_PLACEHOLDER)
        || config.uses_user_directory()
}

/// Gets a directory from a holder that cannot be forwarded to: by request, or else by revocation.
struct LockTakeover {
    lock: DirectoryLock,
    holder: LockHolder,
    request: Arc<ReleaseRequest>,
    started_at: Instant,
    submitted_at: Instant,
}

impl LockTakeover {
    fn new(lock: &DirectoryLock, holder: LockHolder) -> Self {
        let request = Arc::new(lock.build_release_request(&holder));
        let now = Instant::now();
        Self { lock: lock.clone(), holder, request, started_at: now, submitted_at: now }
    }

    async fn advance(&mut self, server: &str) -> io::Result<()> {
        if self.started_at.elapsed() < RELEASE_REQUEST_DELAY {
            return Ok(());
        }
        let request = self.request.clone();
        // Read first: this process may itself be suspended during the file operation.
        let pending_time = self.submitted_at.elapsed();
        if run_blocking(move || request.submit()).await? {
            self.submitted_at = Instant::now();
        } else if pending_time > HEARTBEAT_TIMEOUT {
            tracing::warn!(server, "stopping the instance of an unresponsive gateway process");
            let lock = self.lock.clone();
            let holder = self.holder.clone();
            run_blocking(move || lock.revoke(&holder)).await?;
        }
        Ok(())
    }
}

impl Lease {
    /// After a reload, a process that is still running calls has the directory, so it takes new
    /// requests too.
    ///
    /// A call of a tool that only the new definition has stays with the new instance, and waits.
    pub(crate) fn redirect_to_predecessor(self, tool: Option<&Tool>) -> Self {
        match self.find_predecessor() {
            Some(predecessor) => self.redirect_to(&predecessor, tool),
            None => self,
        }
    }

    pub(crate) fn find_predecessor(&self) -> Option<Arc<Instance>> {
        let lock_owner = self.instance.directory.lock_owner.lock();
        let is_other = lock_owner.as_ptr() != Arc::as_ptr(&self.instance);
        if is_other { lock_owner.upgrade() } else { None }
    }

    pub(crate) fn redirect_to(self, predecessor: &Arc<Instance>, tool: Option<&Tool>) -> Self {
        let mut state = predecessor.state.lock();
        let is_busy = state.get_backend().is_some_and(|backend| !backend.is_closed())
            && !state.must_stop_now()
            && state.get_lease_count(LeaseKind::Call) > 0;
        let is_tool_missing = tool
            .filter(|tool| tool.source == ToolSource::Listed)
            .zip(state.get_backend())
            .is_some_and(|(tool, backend)| backend.is_tool_missing(&tool.name));
        // Under the same lock, so that the predecessor cannot become idle in between.
        let lease =
            (is_busy && !is_tool_missing).then(|| predecessor.add_lease(&mut state, self.kind));
        drop(state);
        lease.unwrap_or(self)
    }
}
