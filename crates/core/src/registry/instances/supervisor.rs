//! One run of an instance, from locking its directory until its process exits.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::OptionFuture};
use gateway_protocol::{self as protocol, ListKind};
use gateway_scheduler::offload_io;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    admission::InstancePermit,
    backend::{Backend, BackendRoute},
    directory::DirectoryClaim,
    instance::{
        FailureState, Instance, InstanceState, LeaseKind, RunHandle, StartStatus, StopRequest,
    },
    scope::InstanceScope,
};
use crate::{
    BoxFuture, CallEvent, EventReceiver, EventSender, RawObject,
    registry::{
        error::{StartError, add_context},
        forwarding::{Attachment, ForwardingClient},
    },
    server::ServerFailure,
    upstream::{Connection, StartOptions},
};

/// A wait for a directory continues this long after its callers leave, which is enough to revoke
/// the lock of an unresponsive holder.
const DIRECTORY_WAIT_GRACE_PERIOD: Duration = Duration::from_secs(30);
/// A forwarding run keeps the holder's instance from being evicted, so it does not last for
/// `warm_idle_ms`.
const FORWARDING_IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// The minimum time between two catalog fetches, however often the server announces a change.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_secs(1);

const MAX_REMOTE_SESSIONS_PER_USER: usize = 1000;
/// Some servers send the headers of their stream only with its first event.
const STREAM_OPEN_TIMEOUT: Duration = Duration::from_millis(300);

/// The phase of a run, which determines its idle timeout.
#[derive(Clone, Copy, PartialEq)]
enum RunPhase {
    WaitingForDirectory,
    Queued,
    /// A start continues after its callers cancel, because the next one may need its download.
    Starting,
    Running,
    Forwarding,
}

impl Instance {
    /// Boxed, because a run may begin another.
    pub(crate) fn supervise_run(
        self: Arc<Self>,
        started: watch::Sender<StartStatus>,
    ) -> BoxFuture<'static, ()> {
        async move {
            self.pool.activity.send_replace(());
            let run_guard = self.run_lock.lock().await;
            let has_failed = self.run_instance(started).await;
            drop(run_guard);
            if has_failed {
                self.reconnect().await;
            }
        }
        .boxed()
    }

    /// Returns `true` if the server failed to start or exited unexpectedly.
    async fn run_instance(self: &Arc<Self>, started: watch::Sender<StartStatus>) -> bool {
        let run = started.subscribe();
        let (emitter, notifications) = EventReceiver::channel();
        let claim = self.claim_directory(&run, &emitter);
        let claimed = self.run_while_needed(RunPhase::WaitingForDirectory, &run, claim).await;
        let (mut claim, forwarding_target) = match claimed {
            Ok(claimed) => claimed,
            Err(error) => return self.abort_start(&started, error),
        };
        self.inherit_last_results();
        if let Some((client, attachment)) = forwarding_target {
            return self.run_forwarding(&started, client, attachment, notifications).await;
        }
        // Admission reads `/proc`, and a start touches files and spawns a process.
        let admission = offload_io(self.wait_for_admission());
        let permit = match self.run_while_needed(RunPhase::Queued, &run, admission).await {
            Ok(permit) => permit,
            Err(error) => return self.abort_start(&started, error),
        };

        let started_at = Instant::now();
        let connection = match offload_io(self.start_server(emitter, &mut claim)).await {
            Ok(connection) => connection,
            Err(StartError::Failed(cause)) => return self.fail_start(&started, cause),
            Err(error) => return self.abort_start(&started, error),
        };
        claim.mark_started();
        // Notifications on the server's own stream would be lost if a call preceded its opening.
        let mut listen = pin!(connection.run_listen_loop());
        if self.scope != InstanceScope::Catalog {
            tokio::select! {
                () = &mut listen => {}
                _ = timeout(STREAM_OPEN_TIMEOUT, connection.state.wait_until_listening()) => {}
            }
        }
        let server = self.server.name.as_str();
        let instance = self.scope.get_directory_name();
        let ms = started_at.elapsed().as_millis() as u64;
        tracing::info!(
            server,
            instance,
            revision = connection.protocol_version.as_str(),
            ms,
            "started"
        );
        if let Some(permit) = &permit {
            permit.mark_started();
        }
        self.update_state(|state| {
            state.has_started = true;
            state.failure = None;
        });
        let backend = Backend::new(BackendRoute::Direct(connection.clone()), self.server.id);
        started.send_replace(Some(Ok(backend.clone())));

        tokio::select! {
            () = self.serve_run(RunPhase::Running, &run, &backend, &claim, notifications) => {}
            () = listen => {}
        }
        let close_reason = connection.state.get_failure().cloned();
        match &close_reason {
            Some(reason) => tracing::warn!(server, instance, %reason, "ended unexpectedly"),
            None => tracing::info!(server, instance, "stopping"),
        }
        self.update_state(|state| {
            end_run(state, &run);
            state.failure = close_reason.clone().map(|reason| FailureState {
                reason,
                failed_start_count: 0,
                retry_at: Instant::now(),
            });
        });
        if let Some(permit) = &permit {
            permit.mark_stopping();
        }
        connection.close().await;
        offload_io(async { self.record_directory_use() }).await;
        close_reason.is_some()
    }

    /// A run whose server another gateway process runs. Returns `true` if that process ended it.
    async fn run_forwarding(
        &self,
        started: &watch::Sender<StartStatus>,
        client: ForwardingClient,
        attachment: Attachment,
        notifications: EventReceiver,
    ) -> bool {
        let run = started.subscribe();
        let backend = Backend::new(BackendRoute::Forwarded(client), self.server.id);
        let connection_state = backend.get_connection_state();
        self.update_state(|state| state.failure = None);
        started.send_replace(Some(Ok(backend.clone())));
        let claim = DirectoryClaim::default();
        tokio::select! {
            () = self.serve_run(RunPhase::Forwarding, &run, &backend, &claim, notifications) => {}
            () = attachment.relay_notifications(connection_state) => {
                connection_state.close("it was stopped".into());
            }
        }
        self.update_state(|state| end_run(state, &run));
        let was_closed = backend.is_closed();
        connection_state.close("it was stopped".into());
        was_closed
    }

    /// Relays notifications and keeps the catalog current, until the run is to end.
    async fn serve_run(
        &self,
        phase: RunPhase,
        run: &RunHandle,
        backend: &Backend,
        claim: &DirectoryClaim,
        mut notifications: EventReceiver,
    ) {
        let broadcast = |event: &CallEvent| {
            self.broadcast_notification(event);
            claim.broadcast_notification(event);
        };
        tokio::select! {
            () = self.wait_until_idle(phase, |state| end_run(state, run)) => {}
            () = self.pool.shutdown.cancelled() => {}
            () = backend.get_connection_state().wait_until_closed() => {}
            () = async { loop { broadcast(&notifications.next().await) } } => {}
            () = self.run_catalog_refresh_loop(backend, &broadcast) => {}
        }
    }

    /// A shared instance's notification may concern any user's call, so with several users only
    /// list changes and addressed notifications are delivered.
    fn broadcast_notification(&self, event: &CallEvent) {
        let CallEvent::Notification { method, params } = event else { return };
        let user = self.scope.get_user_id();
        if user.is_none()
            && self.pool.process_settings.use_instance_home
            && ListKind::from_notification_method(method).is_none()
            && method != protocol::ELICITATION_COMPLETE_METHOD
        {
            return;
        }
        let config = self.server.config.load();
        self.pool.notifications.publish(user, &config, method, params, |caller| {
            InstanceScope::from_caller(caller, &config) == self.scope
                && !self.is_locked_for(&caller.principal)
        });
    }

    /// Drops `step` as soon as nothing needs the run.
    async fn run_while_needed<T>(
        &self,
        phase: RunPhase,
        run: &RunHandle,
        step: impl Future<Output = Result<T, StartError>>,
    ) -> Result<T, StartError> {
        let stop = |state: &mut InstanceState| {
            let reason = self.get_stop_reason(state);
            end_run(state, run);
            reason
        };
        tokio::select! {
            outcome = step => outcome,
            reason = self.wait_until_idle(phase, stop) => Err(reason),
            () = self.pool.shutdown.cancelled() => Err(StartError::Stopped),
        }
    }

    /// Ends a run whose server did not fail, so the next start is not delayed. Returns `false`.
    fn abort_start(&self, started: &watch::Sender<StartStatus>, error: StartError) -> bool {
        self.update_state(|state| end_run(state, &started.subscribe()));
        started.send_replace(Some(Err(error)));
        false
    }

    /// Ends a run whose server could not start, and delays the next start. Returns `true`.
    fn fail_start(&self, started: &watch::Sender<StartStatus>, cause: ServerFailure) -> bool {
        let instance = self.scope.get_directory_name();
        tracing::warn!(server = self.server.name, instance, reason = %cause, "could not start");
        let failure = add_context("it could not start", cause);
        self.update_state(|state| {
            end_run(state, &started.subscribe());
            state.record_failed_start(failure.clone());
        });
        started.send_replace(Some(Err(StartError::Failed(failure))));
        true
    }

    fn update_state(&self, change: impl FnOnce(&mut InstanceState)) {
        change(&mut self.state.lock());
        self.pool.activity.send_replace(());
    }

    /// Waits for the server's download, and then for admission. An HTTP server needs neither.
    async fn wait_for_admission(self: &Arc<Self>) -> Result<Option<InstancePermit>, StartError> {
        let config = self.server.config.load_full();
        self.wait_for_install().await?;
        match config.as_http() {
            Some(_) if self.count_user_sessions() > MAX_REMOTE_SESSIONS_PER_USER => Err(format!(
                "you have {MAX_REMOTE_SESSIONS_PER_USER} sessions with servers open. Try again \
                 after one has reached its idle timeout."
            )
            .into()),
            Some(_) => Ok(None),
            None => Ok(Some(self.acquire_permit().await?)),
        }
    }

    fn count_user_sessions(&self) -> usize {
        let InstanceScope::Session(user, _) = &self.scope else { return 0 };
        let user_instances =
            self.pool.instances.iter().filter(|other| other.scope.get_user_id() == Some(user));
        user_instances.filter(|other| other.state.lock().run.is_some()).count()
    }

    /// Takes over the results recorded by replaced instances, so that their users get a reset
    /// notice.
    fn inherit_last_results(&self) {
        let is_replaced = |old: &Instance| {
            old.server.id < self.server.id
                && old.server.name == self.server.name
                && old.scope == self.scope
        };
        let replaced = self.pool.instances.iter().filter(|old| is_replaced(old));
        let replaced: Vec<_> = replaced.map(|old| old.clone()).collect();
        for old in replaced {
            let results = std::mem::take(&mut old.state.lock().last_results);
            self.state.lock().last_results.extend(results);
        }
    }

    async fn start_server(
        &self,
        notifications: EventSender,
        claim: &mut DirectoryClaim,
    ) -> Result<Arc<Connection>, StartError> {
        let server = self.server.config.load_full();
        let credential_provider =
            self.pool.credentials.as_ref().and_then(|credentials| {
                credentials.create_provider(&server, self.scope.get_user_id())
            });
        let server = credential_provider.as_ref().map_or(server, |credential_provider| {
            Arc::new(credential_provider.substitute_secrets())
        });
        let InstanceState { has_started, prefers_legacy, .. } = *self.state.lock();
        let start_timeout =
            if has_started { server.connect_timeout_ms } else { server.get_first_start_timeout() };

        let options = StartOptions {
            server,
            process_settings: self.pool.process_settings.clone(),
            directory_name: self.scope.get_directory_name(),
            user: self.scope.get_user_id().cloned(),
            stderr: self.stderr.clone(),
            denials: self.server.denials.clone(),
            prefers_legacy,
            credential_provider,
            run_lock: claim.get_run_lock(),
        };
        self.record_directory_use();

        let abort = self.pool.shutdown.child_token();
        let mut open = pin!(Connection::open(
            &*self.pool.connector,
            &options,
            &self.server.detected_protocol,
            start_timeout,
            &abort,
            notifications
        ));
        let stop = |state: &mut InstanceState| {
            abort.cancel();
            self.get_stop_reason(state)
        };
        let opened = tokio::select! {
            opened = &mut open => opened,
            never = claim.run_handover_loop() => match never {},
            reason = self.wait_until_idle(RunPhase::Starting, stop) => {
                if let Ok(connection) = open.await {
                    connection.close().await;
                }
                return Err(reason);
            }
        };
        if opened.is_err() && self.pool.shutdown.is_cancelled() {
            return Err(StartError::Stopped);
        }
        // The lock is free between two spawns of one start, and is revoked during a suspension.
        if opened.is_err() && claim.is_revoked().await {
            return Err(StartError::Restarted);
        }
        Ok(Arc::new(self.record_start_result(&options, opened).await?))
    }

    /// Waits until the run should stop. `on_idle` runs under the state lock, so no lease can be
    /// acquired in between.
    async fn wait_until_idle<T>(
        &self,
        phase: RunPhase,
        on_idle: impl FnOnce(&mut InstanceState) -> T,
    ) -> T {
        loop {
            let state_changed = self.state_changed.notified();
            let is_removed = self.server.removed_by_reload.is_cancelled();
            let stop_deadline = {
                let mut state = self.state.lock();
                let must_release = state.stop_request == Some(StopRequest::WhenIdle);
                // An activation moves to the server's successor, so it does not block a stop.
                let blocking_kinds: &[LeaseKind] = match (is_removed, must_release) {
                    (true, _) => &[LeaseKind::Call],
                    (false, true) => {
                        &[LeaseKind::Call, LeaseKind::Preparation, LeaseKind::Background]
                    }
                    (false, false) => &LeaseKind::ALL,
                };
                state.is_waiting_for_leases =
                    blocking_kinds.iter().any(|kind| state.get_lease_count(*kind) > 0);
                let warm_idle = self.server.config.load().warm_idle_ms.get();
                let after_last_use = |idle_time| {
                    Some(state.last_used.map_or_else(Instant::now, |time| time + idle_time))
                };
                let stop_deadline = match phase {
                    _ if state.must_stop_now() => Some(Instant::now()),
                    // Its callers have sent nothing yet, and move on to the new definition.
                    RunPhase::Queued | RunPhase::Starting if is_removed => Some(Instant::now()),
                    _ if state.is_waiting_for_leases => None,
                    _ if is_removed => Some(Instant::now()),
                    RunPhase::Starting => None,
                    _ if state.should_stop_when_idle || must_release => Some(Instant::now()),
                    _ if self.is_auto_started() => None,
                    RunPhase::WaitingForDirectory => after_last_use(DIRECTORY_WAIT_GRACE_PERIOD),
                    RunPhase::Queued => Some(Instant::now()),
                    RunPhase::Running => after_last_use(warm_idle),
                    RunPhase::Forwarding => after_last_use(warm_idle.min(FORWARDING_IDLE_TIMEOUT)),
                };
                if stop_deadline.is_some_and(|time| time <= Instant::now()) {
                    return on_idle(&mut state);
                }
                stop_deadline
            };
            tokio::select! {
                () = state_changed => {}
                () = self.server.removed_by_reload.cancelled(), if !is_removed => {}
                Some(()) = OptionFuture::from(stop_deadline.map(sleep_until)) => {}
            }
        }
    }

    /// Restarts an activated or auto-started instance, up to `reconnect_attempts` times. Any other
    /// instance is restarted by its next call.
    async fn reconnect(self: &Arc<Self>) {
        let retry_at = self
            .state
            .lock()
            .failure
            .as_ref()
            .map_or_else(Instant::now, |failure| failure.retry_at);
        self.server.removed_by_reload.run_until_cancelled(sleep_until(retry_at)).await;
        {
            let mut state = self.state.lock();
            let is_needed = state.get_lease_count(LeaseKind::Activation) > 0
                || (self.is_auto_started() && !state.should_stop_when_idle);
            if !is_needed
                || state.run.is_some()
                || state.reconnect_count >= self.server.config.load().reconnect_attempts
            {
                return;
            }
            state.reconnect_count += 1;
        }
        let _ = self.get_or_start_run();
    }

    /// Fetches the catalog now, and after each `list_changed` notification. Never returns.
    async fn run_catalog_refresh_loop(
        &self,
        backend: &Backend,
        broadcast: &(impl Fn(&CallEvent) + Sync),
    ) {
        let connection_state = backend.get_connection_state();
        if self.scope == InstanceScope::Catalog || !self.pool.catalogs.has_catalog(&self.server) {
            // The task that started this run is fetching it.
            connection_state.wait_for_list_change().await;
        }
        for fetch_index in 0..=u64::MAX {
            let changed_lists = connection_state.take_changed_lists();
            let _ = backend.get_current_catalog(self).await;
            // A notification during the fetch may be caused by the fetch, so it is discarded.
            connection_state.take_changed_lists();
            for list in changed_lists.into_iter().filter(|_| fetch_index > 0) {
                broadcast(&CallEvent::Notification {
                    method: list.get_notification_method().into(),
                    params: RawObject::new(),
                });
            }
            sleep(MIN_REFRESH_INTERVAL).await;
            connection_state.wait_for_list_change().await;
        }
    }
}

fn end_run(state: &mut InstanceState, run: &RunHandle) {
    if state.is_current_run(run) {
        state.run = None;
        state.stop_request = None;
    }
}
