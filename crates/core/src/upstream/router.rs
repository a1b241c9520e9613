//! Maps a server's messages to the in-flight calls of one connection.
//!
//! A message on a call's own HTTP stream belongs to that call. On stdio and on a session's stream
//! a message has no such address, and may arrive long after the call that caused it. It is therefore
//! delivered only while the connection has served a single user. Heuristics select among that
//! user's clients.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use gateway_base::time::Millis;
use gateway_protocol::{
    ErrorCode, LIST_ROOTS_METHOD, LOG_MESSAGE_METHOD, RawJson, RawObject, RpcError,
    call::{CallEvent, EventSender, InputRequest, InputResponse},
    meta, take_meta,
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::{Caller, UserId, server::ServerConfig};

pub(super) const MAX_PENDING_INPUT_REQUESTS: usize = 64;
/// The concurrent input requests of a call arrive within this time. After it, the call is blocked.
const INPUT_REQUEST_BATCH_WINDOW: Duration = Duration::from_millis(200);
/// How long a cancelled call remains a possible source of an unaddressed message.
const LATE_REQUEST_WINDOW: Duration = Duration::from_mins(1);
const CALL_SERIALIZATION_TIMEOUT: Duration = Duration::from_secs(10);
const CONFLICT_POLL_INTERVAL: Duration = Duration::from_millis(25);

/// The caller of a request, and the channel for its events.
#[derive(Clone)]
pub struct CallContext {
    pub caller: Caller,
    pub emitter: EventSender,
    pub is_progress_requested: bool,
    /// See [`crate::Invocation::verbatim`].
    pub verbatim: bool,
}

/// Which of a server's requests are relayed to callers.
pub(super) struct RelaySettings {
    relay_questions: bool,
    relay_roots: bool,
    pub input_timeout: Millis,
}

impl RelaySettings {
    pub fn from_server_config(server: &ServerConfig) -> Self {
        Self {
            relay_questions: server.relay_questions,
            relay_roots: server.relay_roots,
            input_timeout: server.input_timeout_ms,
        }
    }

    pub fn check_relay_enabled(&self, method: &str) -> Result<(), RpcError> {
        let (is_enabled, setting) = match method {
            LIST_ROOTS_METHOD => (self.relay_roots, "relay_roots"),
            _ => (self.relay_questions, "relay_questions"),
        };
        if is_enabled {
            return Ok(());
        }
        let message = format!(
            "The gateway relays `{method:.64}` only from a server with `{setting} = true`."
        );
        Err(RpcError::new(ErrorCode::METHOD_NOT_FOUND, message))
    }
}

pub(super) struct MessageRouter {
    pub settings: RelaySettings,
    next_id: AtomicU64,
    state: Mutex<RouterState>,
}

type ToolDigest = [u8; 32];

#[derive(Default)]
struct RouterState {
    /// Oldest first.
    calls: BTreeMap<u64, CallEntry>,
    /// When each client last cancelled a call of each tool.
    cancelled_calls: HashMap<(ClientKey, Option<ToolDigest>), Instant>,
    served_users: ServedUsers,
    /// The tools that have sent an unaddressed input request. Their calls are serialized.
    eliciting_tools: HashSet<ToolDigest>,
}

/// The users whose messages the server has received on this connection.
#[derive(Default, PartialEq)]
enum ServedUsers {
    #[default]
    None,
    Single(UserId),
    Multiple,
}

#[derive(PartialEq, Eq, Hash)]
struct ClientKey {
    user: UserId,
    /// Without it, two requests of one user may or may not come from the same client.
    session_or_workspace: Option<Arc<str>>,
}

impl ClientKey {
    fn from_caller(caller: &Caller) -> Self {
        let session_or_workspace = caller.session.clone().or_else(|| caller.workspace.clone());
        Self { user: caller.get_user_id().clone(), session_or_workspace }
    }
}

struct CallEntry {
    context: Arc<CallContext>,
    tool_digest: Option<ToolDigest>,
    task_id: Option<RawJson>,
    input_requests: Vec<InputRequestEntry>,
}

struct InputRequestEntry {
    /// The server's JSON-RPC id.
    id: RawJson,
    close_token: CancellationToken,
    received_at: Instant,
}

impl CallEntry {
    /// Returns the age of the latest open input request.
    fn get_input_wait_duration(&self) -> Option<Duration> {
        let latest = self.input_requests.iter().rfind(|entry| !entry.close_token.is_cancelled())?;
        Some(latest.received_at.elapsed())
    }

    fn is_requesting_input(&self) -> bool {
        self.get_input_wait_duration().is_some_and(|age| age < INPUT_REQUEST_BATCH_WINDOW)
    }

    fn is_blocked_on_input(&self) -> bool {
        self.get_input_wait_duration().is_some_and(|age| age >= INPUT_REQUEST_BATCH_WINDOW)
    }

    /// Whether confusing this call with a call of `caller` could send a message to the wrong client.
    fn conflicts_with(&self, caller: &Caller) -> bool {
        let client = ClientKey::from_caller(&self.context.caller);
        client != ClientKey::from_caller(caller)
            || (client.session_or_workspace.is_none() && !self.is_blocked_on_input())
    }
}

impl MessageRouter {
    pub fn new(settings: RelaySettings) -> Self {
        Self { settings, next_id: AtomicU64::new(1), state: Mutex::default() }
    }

    pub fn allocate_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    pub fn record_user(&self, user: &UserId) {
        self.state.lock().record_user(user);
    }

    pub fn has_served_multiple_users(&self) -> bool {
        self.state.lock().served_users == ServedUsers::Multiple
    }

    /// Waits up to [`CALL_SERIALIZATION_TIMEOUT`] for conflicting calls to end.
    pub async fn register_call<'a>(
        &'a self,
        context: &'a Arc<CallContext>,
        tool_digest: Option<ToolDigest>,
    ) -> InFlightCall<'a> {
        let id = self.allocate_id();
        let mut remaining_time = CALL_SERIALIZATION_TIMEOUT;
        loop {
            {
                let mut state = self.state.lock();
                if remaining_time.is_zero()
                    || !state.has_blocking_call(&context.caller, tool_digest)
                {
                    let entry = CallEntry {
                        context: context.clone(),
                        tool_digest,
                        task_id: None,
                        input_requests: Vec::new(),
                    };
                    state.record_user(context.caller.get_user_id());
                    state.calls.insert(id, entry);
                    return InFlightCall { id, context, router: self, is_completed: false };
                }
            }
            sleep(CONFLICT_POLL_INTERVAL).await;
            remaining_time = remaining_time.saturating_sub(CONFLICT_POLL_INTERVAL);
        }
    }

    pub fn route_progress(&self, params: RawObject) {
        let state = self.state.lock();
        if let Some(call) =
            params.decode_member("progressToken").and_then(|id| state.calls.get(&id))
        {
            call.context.emitter.emit(CallEvent::Progress(params));
        }
    }

    /// Returns `event` if it belongs to no call.
    pub fn route_notification(&self, event: CallEvent, call_id: Option<u64>) -> Option<CallEvent> {
        let state = self.state.lock();
        let target_id = call_id.or_else(|| state.find_unambiguous_call());
        let Some(call) = target_id.and_then(|id| state.calls.get(&id)) else { return Some(event) };
        if let CallEvent::Notification { method, params } = &event
            && method == LOG_MESSAGE_METHOD
            && !call.context.caller.accepts_log_message(params)
        {
            return call_id.is_none().then_some(event);
        }
        call.context.emitter.emit(event);
        None
    }

    /// Forwards a legacy server's request to a caller. The future resolves to `None` if the server
    /// cancels the request.
    pub fn route_input_request(
        &self,
        id: &RawJson,
        method: &str,
        mut params: RawObject,
        call_id: Option<u64>,
    ) -> Result<impl Future<Output = Option<InputResponse>> + use<>, RpcError> {
        self.settings.check_relay_enabled(method)?;
        let task_id = take_meta(&mut params, meta::RELATED_TASK)
            .and_then(|task| task.as_object()?.remove("taskId"));
        let request = RawObject::new().with_member("method", method).with_member("params", params);

        let mut state = self.state.lock();
        let target_id = call_id
            .or_else(|| state.find_call_by_task_id(task_id.as_ref()?))
            .or_else(|| state.infer_requesting_call());
        let Some(call) = target_id.and_then(|id| state.calls.get_mut(&id)) else {
            let message = state.describe_unattributed_request();
            return Err(RpcError::new(ErrorCode::INTERNAL_ERROR, message));
        };
        if let Err(error) = call.context.caller.capabilities.check_request_support(&request) {
            // The legacy protocol has no error code for a missing capability.
            return Err(RpcError::new(ErrorCode::METHOD_NOT_FOUND, error.get_message()));
        }
        call.input_requests.retain(|entry| !entry.close_token.is_cancelled());
        if call.input_requests.len() >= MAX_PENDING_INPUT_REQUESTS {
            let message =
                format!("A call may have {MAX_PENDING_INPUT_REQUESTS} requests open at once.");
            return Err(RpcError::new(ErrorCode::INTERNAL_ERROR, message));
        }

        let key = format!("request-{}", self.allocate_id());
        let (input_request, pending_input) = InputRequest::new(key, request);
        let close_token = input_request.get_close_token();
        call.input_requests.push(InputRequestEntry {
            id: id.clone(),
            close_token: close_token.clone(),
            received_at: Instant::now(),
        });
        call.context.emitter.emit(CallEvent::InputRequired(vec![input_request].into()));
        let timeout = self.settings.input_timeout;
        Ok(async move {
            tokio::select! {
                biased;
                response = pending_input.wait_for_response(timeout) => Some(response),
                () = close_token.cancelled() => None,
            }
        })
    }

    pub fn cancel_input_request(&self, id: Option<&RawJson>) {
        let state = self.state.lock();
        for entry in state.calls.values().flat_map(|call| &call.input_requests) {
            if Some(&entry.id) == id {
                entry.close_token.cancel();
            }
        }
    }
}

impl RouterState {
    fn record_user(&mut self, user: &UserId) {
        match &self.served_users {
            ServedUsers::None => self.served_users = ServedUsers::Single(user.clone()),
            ServedUsers::Single(first_user) if first_user != user => {
                self.served_users = ServedUsers::Multiple;
                // Serializing calls can no longer make a request attributable.
                self.eliciting_tools.clear();
            }
            ServedUsers::Single(_) | ServedUsers::Multiple => {}
        }
    }

    fn is_eliciting_tool(&self, tool_digest: Option<ToolDigest>) -> bool {
        tool_digest.is_some_and(|digest| self.eliciting_tools.contains(&digest))
    }

    /// Every conflicting call blocks an eliciting tool. It blocks another tool only while it is
    /// sending input requests.
    fn has_blocking_call(&self, caller: &Caller, tool_digest: Option<ToolDigest>) -> bool {
        if self.eliciting_tools.is_empty() {
            return false;
        }
        let is_serialized = self.is_eliciting_tool(tool_digest);
        self.calls.values().any(|call| {
            call.conflicts_with(caller) && (is_serialized || call.is_requesting_input())
        })
    }

    fn describe_unattributed_request(&self) -> &'static str {
        if self.calls.is_empty() {
            "No call is in progress, so the gateway has nobody to ask."
        } else if self.served_users == ServedUsers::Multiple {
            "This request does not identify its call, and the shared instance has served several \
             users, so it could reach the wrong one. The operator must set this server's \
             `isolation` to `user`."
        } else {
            "Other calls are running on this server, or were within the last minute, so the \
             gateway cannot tell whom to ask. Try the call again."
        }
    }

    fn find_call_by_task_id(&self, task_id: &RawJson) -> Option<u64> {
        let (id, _) = self.calls.iter().find(|(_, call)| call.task_id.as_ref() == Some(task_id))?;
        Some(*id)
    }

    /// Returns the call for an unaddressed message, unless another client may have caused it.
    fn find_unambiguous_call(&self) -> Option<u64> {
        if self.served_users == ServedUsers::Multiple {
            return None;
        }
        // The wrong call of one session still reaches the right client, but its request ends with
        // that call. So prefer a call that is running, and then one of an eliciting tool.
        let (id, call) = self.calls.iter().max_by_key(|(_, call)| {
            (!call.is_blocked_on_input(), self.is_eliciting_tool(call.tool_digest))
        })?;
        let has_conflict = self.calls.iter().any(|(other_id, other_call)| {
            other_id != id && other_call.conflicts_with(&call.context.caller)
        });
        (!has_conflict && !self.has_recent_foreign_cancellation(call)).then_some(*id)
    }

    /// Whether another client cancelled a call within [`LATE_REQUEST_WINDOW`]. That call is ignored
    /// if `call` is of an eliciting tool and the cancelled call was not.
    fn has_recent_foreign_cancellation(&self, call: &CallEntry) -> bool {
        self.cancelled_calls.iter().any(|((client, tool_digest), cancelled_at)| {
            cancelled_at.elapsed() < LATE_REQUEST_WINDOW
                && *client != ClientKey::from_caller(&call.context.caller)
                && (self.is_eliciting_tool(*tool_digest)
                    || !self.is_eliciting_tool(call.tool_digest))
        })
    }

    /// Also records the call's tool as eliciting or, if the call is ambiguous, every running tool.
    fn infer_requesting_call(&mut self) -> Option<u64> {
        if self.served_users == ServedUsers::Multiple {
            return None;
        }
        let call_id = self.find_unambiguous_call();
        let candidate_tools: Vec<_> = self
            .calls
            .iter()
            .filter(|(id, _)| call_id.is_none_or(|call_id| call_id == **id))
            .filter_map(|(_, call)| call.tool_digest)
            .collect();
        if !candidate_tools.iter().any(|digest| self.eliciting_tools.contains(digest)) {
            self.eliciting_tools.extend(candidate_tools);
        }
        call_id
    }
}

/// A registered call, which is removed on drop. Its `id` is also its progress token.
pub(super) struct InFlightCall<'a> {
    pub id: u64,
    pub context: &'a CallContext,
    router: &'a MessageRouter,
    is_completed: bool,
}

impl InFlightCall<'_> {
    pub fn set_task_id(&self, task_id: &RawJson) {
        if let Some(call) = self.router.state.lock().calls.get_mut(&self.id) {
            call.task_id = Some(task_id.clone());
        }
    }

    pub fn mark_completed(mut self) {
        self.is_completed = true;
    }
}

impl Drop for InFlightCall<'_> {
    fn drop(&mut self) {
        let mut state = self.router.state.lock();
        let tool_digest = state.calls.remove(&self.id).and_then(|call| call.tool_digest);
        if !self.is_completed {
            let client = ClientKey::from_caller(&self.context.caller);
            state
                .cancelled_calls
                .retain(|_, cancelled_at| cancelled_at.elapsed() < LATE_REQUEST_WINDOW);
            state.cancelled_calls.insert((client, tool_digest), Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use gateway_protocol::{self as protocol, Capabilities, ProtocolVersion, call::EventReceiver};
    use serde_json::json;

    use super::*;
    use crate::{caller::Principal, permissions::Permissions};

    const TOOL_DIGEST: Option<[u8; 32]> = Some([0; 32]);

    fn create_call_context(user: &str) -> (Arc<CallContext>, EventReceiver) {
        let principal =
            Arc::new(Principal::new(user.into(), user, "key", Permissions::new_admin()));
        let caller = Caller {
            capabilities: Capabilities(json!({ "elicitation": {} }).into()),
            ..Caller::new(principal, ProtocolVersion::LATEST_LEGACY)
        };
        let (emitter, events) = EventReceiver::channel();
        (
            Arc::new(CallContext {
                caller,
                emitter,
                is_progress_requested: false,
                verbatim: false,
            }),
            events,
        )
    }

    fn create_router() -> MessageRouter {
        MessageRouter::new(RelaySettings {
            relay_questions: true,
            relay_roots: false,
            input_timeout: Millis(1000),
        })
    }

    fn request_input(router: &MessageRouter, params: RawObject, call_id: Option<u64>) -> bool {
        router.route_input_request(&1.into(), protocol::ELICITATION_METHOD, params, call_id).is_ok()
    }

    #[tokio::test(start_paused = true)]
    async fn unattributed_message_is_not_delivered_after_second_user() {
        let router = create_router();
        let (ada, _ada_events) = create_call_context("ada");
        let (bob, mut bob_events) = create_call_context("bob");
        for _ in 0..2 {
            let call = router.register_call(&ada, TOOL_DIGEST).await;
            assert!(request_input(&router, RawObject::new(), None));
            call.mark_completed();
        }

        let _call = router.register_call(&bob, TOOL_DIGEST).await;
        for delay in [Duration::ZERO, Duration::from_hours(24)] {
            sleep(delay).await;
            assert!(!request_input(&router, RawObject::new(), None));
            let log = CallEvent::Notification {
                method: protocol::LOG_MESSAGE_METHOD.into(),
                params: RawObject::new(),
            };
            assert!(router.route_notification(log, None).is_some());
        }
        assert!(bob_events.next().now_or_never().is_none());
    }

    #[tokio::test]
    async fn request_with_call_id_is_delivered_with_multiple_users() {
        let router = create_router();
        let (ada, mut ada_events) = create_call_context("ada");
        let (bob, mut bob_events) = create_call_context("bob");
        let ada_call = router.register_call(&ada, TOOL_DIGEST).await;
        let _bob_call = router.register_call(&bob, TOOL_DIGEST).await;
        let call_id = Some(ada_call.id);
        ada_call.set_task_id(&"t".into());
        let task_params =
            protocol::with_meta(RawObject::new(), meta::RELATED_TASK, json!({ "taskId": "t" }));

        assert!(request_input(&router, RawObject::new(), call_id));
        assert!(request_input(&router, task_params.clone(), None));
        assert_eq!(std::iter::from_fn(|| ada_events.next().now_or_never()).count(), 2);
        ada_call.mark_completed();
        assert!(!request_input(&router, RawObject::new(), call_id));
        assert!(!request_input(&router, task_params, None));
        assert!(bob_events.next().now_or_never().is_none());
    }
}
