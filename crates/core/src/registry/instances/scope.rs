//! The scope of an instance. Two calls share a process or session if their keys are equal.

use gateway_base::compute_sha256_hex;

use crate::{
    Caller, UserId,
    registry::server::RegisteredServer,
    server::{Isolation, ServerConfig},
};

pub(crate) const SESSION_DIRECTORY_PREFIX: &str = "session-";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum InstanceScope {
    /// Started only to download the server and read its catalog. It never serves a call.
    Catalog,
    Shared,
    User(UserId),
    /// With a hash of the workspace, session or key that identifies the agent.
    Session(UserId, String),
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct InstanceKey {
    pub server_id: u64,
    pub scope: InstanceScope,
    /// A modern HTTP server has no session state, so legacy callers can have a separate connection.
    pub is_for_legacy: bool,
}

impl InstanceKey {
    pub fn from_caller(caller: &Caller, server: &RegisteredServer) -> Self {
        let config = server.config.load();
        let is_for_legacy = config.as_http().is_some() && server.is_newer_than(caller);
        Self {
            server_id: server.id,
            scope: InstanceScope::from_caller(caller, &config),
            is_for_legacy,
        }
    }
}

impl InstanceScope {
    pub fn from_caller(caller: &Caller, server: &ServerConfig) -> Self {
        match server.isolation {
            Isolation::Shared => Self::Shared,
            Isolation::User => Self::User(caller.get_user_id().clone()),
            Isolation::Session => {
                let (kind, name) = match (&caller.workspace, &caller.session) {
                    (Some(workspace), _) => ("workspace", &**workspace),
                    (None, Some(session)) => ("session", &**session),
                    (None, None) => ("key", &*caller.principal.key_id),
                };
                Self::Session(
                    caller.get_user_id().clone(),
                    format!("{:.16}", compute_sha256_hex(format!("{kind} {name}"))),
                )
            }
        }
    }

    /// A shared server may own a port or a lock, so no second copy is started beside it.
    pub fn for_catalog(server: &ServerConfig) -> Self {
        if server.isolation == Isolation::Shared { Self::Shared } else { Self::Catalog }
    }

    pub fn get_user_id(&self) -> Option<&UserId> {
        match self {
            Self::User(user) | Self::Session(user, _) => Some(user),
            Self::Catalog | Self::Shared => None,
        }
    }

    /// The name of the instance directory.
    pub fn get_directory_name(&self) -> String {
        match self {
            Self::Catalog => "catalog".into(),
            Self::Shared => "shared".into(),
            Self::User(user) => format!("user-{}", user.as_str()),
            Self::Session(user, agent_hash) => {
                format!("{SESSION_DIRECTORY_PREFIX}{}-{agent_hash}", user.as_str())
            }
        }
    }
}
