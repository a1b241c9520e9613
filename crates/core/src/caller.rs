//! The identity and the capabilities of a request's sender.

use std::{net::IpAddr, sync::Arc};

use gateway_protocol::{Capabilities, LogLevel};
pub use gateway_store::UserId;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{
    ProtocolVersion,
    audit::RequestRecorder,
    permissions::{GroupDefinitions, Membership, Permissions},
    server::ServerConfig,
};

/// An authenticated user and their key.
#[derive(Debug)]
pub struct Principal {
    pub user: UserId,
    pub name: String,
    pub key_id: String,
    /// Under the config in which the key was last resolved. For a server, use
    /// [`Self::check_access`].
    pub permissions: Permissions,
    /// `None` if the permissions are the same under every config.
    permission_source: Option<PermissionSource>,
    /// It cannot use per-user credentials that were stored up to this time. It is 0 unless another
    /// person created its key.
    pub credential_cutoff: i64,
    /// Cancelled when the key is no longer valid. That ends its calls and streams, but not its
    /// tasks.
    pub revoked: CancellationToken,
    /// Also cancelled when the permissions change. Streams then end, so that clients reopen them.
    pub outdated: CancellationToken,
}

/// The inputs of `permissions`, for computing them under another config.
#[derive(Debug)]
struct PermissionSource {
    membership: Membership,
    definitions: GroupDefinitions,
    /// The permissions under the most recently requested other config.
    cache: Mutex<Option<(GroupDefinitions, Arc<Permissions>)>>,
}

impl PermissionSource {
    fn compute_permissions(&self, definitions: &GroupDefinitions) -> Arc<Permissions> {
        let mut cache = self.cache.lock();
        cache.take_if(|(cached, _)| !Arc::ptr_eq(cached, definitions));
        let compute =
            || (definitions.clone(), Arc::new(self.membership.to_permissions(definitions)));
        cache.get_or_insert_with(compute).1.clone()
    }
}

impl Principal {
    pub fn new(user: UserId, name: &str, key_id: &str, permissions: Permissions) -> Self {
        let revoked = CancellationToken::new();
        Self {
            user,
            name: name.into(),
            key_id: key_id.into(),
            permissions,
            permission_source: None,
            credential_cutoff: 0,
            outdated: revoked.child_token(),
            revoked,
        }
    }

    /// Derives the permissions from the user's groups.
    pub fn with_membership(self, membership: Membership, definitions: &GroupDefinitions) -> Self {
        let permissions = membership.to_permissions(definitions);
        let source = PermissionSource {
            membership,
            definitions: definitions.clone(),
            cache: Mutex::default(),
        };
        Self { permissions, permission_source: Some(source), ..self }
    }

    /// Applies `predicate` to the user's permissions under the config that `server` is from.
    pub fn check_access(
        &self,
        server: &ServerConfig,
        predicate: impl FnOnce(&Permissions) -> bool,
    ) -> bool {
        match &server.groups {
            Some(definitions) => self.check_permissions(definitions, predicate),
            None => predicate(&self.permissions),
        }
    }

    /// Applies `predicate` to the user's permissions under `definitions`. They are recomputed only
    /// during a reload.
    pub fn check_permissions(
        &self,
        definitions: &GroupDefinitions,
        predicate: impl FnOnce(&Permissions) -> bool,
    ) -> bool {
        match &self.permission_source {
            Some(source) if !Arc::ptr_eq(&source.definitions, definitions) => {
                predicate(&source.compute_permissions(definitions))
            }
            _ => predicate(&self.permissions),
        }
    }

    /// Whether a stream that was opened as `other` may continue.
    pub fn has_same_access(&self, other: &Self) -> bool {
        self.permissions == other.permissions
            && self.credential_cutoff == other.credential_cutoff
            && self.get_membership() == other.get_membership()
    }

    fn get_membership(&self) -> Option<&Membership> {
        self.permission_source.as_ref().map(|source| &source.membership)
    }

    /// The admin user, for unauthenticated local access.
    pub fn new_local_admin() -> Arc<Self> {
        Arc::new(Self::new(UserId::new_admin(), UserId::ADMIN, "local", Permissions::new_admin()))
    }
}

#[derive(Clone, Debug)]
pub struct Caller {
    pub principal: Arc<Principal>,
    pub protocol_version: ProtocolVersion,
    /// The legacy session that the request belongs to.
    pub session: Option<Arc<str>>,
    /// The name from the client's `clientInfo`.
    pub client: Option<Arc<str>>,
    /// The `Gateway-Workspace` header, which separates one user's agents.
    pub workspace: Option<Arc<str>>,
    /// A modern request has declared the tasks extension.
    pub supports_tasks: bool,
    pub capabilities: Capabilities,
    /// The minimum severity of the log messages that it has requested.
    pub log_level: Option<LogLevel>,
    pub address: Option<IpAddr>,
    /// The script that makes this call on the user's behalf.
    pub script_id: Option<Arc<str>>,
    /// The request came through `call_read_only`, so a built-in tool must have no side effects.
    pub is_read_only: bool,
    /// Records this request for the audit log and telemetry.
    pub recorder: RequestRecorder,
}

impl Caller {
    pub fn new(principal: Arc<Principal>, protocol_version: ProtocolVersion) -> Self {
        Self {
            principal,
            protocol_version,
            session: None,
            client: None,
            workspace: None,
            supports_tasks: false,
            capabilities: Capabilities::default(),
            log_level: None,
            address: None,
            script_id: None,
            is_read_only: false,
            recorder: RequestRecorder::default(),
        }
    }

    /// Without a level, a legacy client gets every log message, and a modern one none.
    pub fn accepts_log_message(&self, message: &crate::RawObject) -> bool {
        match self.log_level {
            Some(min_level) => {
                message.decode_member("level").is_none_or(|level: LogLevel| level >= min_level)
            }
            None => !self.protocol_version.is_modern(),
        }
    }

    pub fn get_user_id(&self) -> &UserId {
        &self.principal.user
    }
}
