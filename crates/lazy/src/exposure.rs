//! The ways in which an endpoint offers tools.

use gateway_core::Caller;

#[derive(Clone, Debug, PartialEq)]
pub enum Exposure {
    /// Five fixed tools, and the pinned tools.
    Search,
    /// Also the activation tools of each server, and the tools of the session's active servers.
    Activate,
    Direct,
    /// One server, unchanged.
    Server(String),
    /// One server with its upstream names, and the task tools.
    Bridge(String),
}

impl Exposure {
    /// A tool list may vary only by session, and the modern protocol has no sessions.
    pub fn resolve_for_caller(self, caller: &Caller) -> Self {
        if self == Self::Activate && caller.session.is_none() { Self::Search } else { self }
    }

    pub fn get_single_server(&self) -> Option<&str> {
        match self {
            Self::Server(server) | Self::Bridge(server) => Some(server),
            Self::Search | Self::Activate | Self::Direct => None,
        }
    }

    pub fn has_search_tool(&self) -> bool {
        matches!(self, Self::Search | Self::Activate)
    }

    /// Whether the gateway adds the parameter `sync` to listed tools.
    pub(crate) fn has_sync_parameter(&self) -> bool {
        matches!(self, Self::Activate | Self::Direct | Self::Bridge(_))
    }
}
