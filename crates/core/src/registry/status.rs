//! The status of each server and its instances.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::{
    Registry,
    instances::instance::{Instance, LeaseKind},
};
use crate::catalog::ServerCatalogEntry;

const MAX_STDERR_LINES: usize = 40;

/// In order of precedence, for combining the states from several gateway processes.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ServerState {
    Running,
    Starting,
    Failing,
    Stopped,
}

impl ServerState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Starting => "starting",
            Self::Failing => "failing",
            Self::Stopped => "stopped",
        }
    }
}

#[derive(Debug, Deserialize, Serialize)]
pub struct ServerStatus {
    pub name: String,
    pub state: ServerState,
    /// Absent until its catalog has been read.
    pub tools: Option<usize>,
    /// It needs a per-user credential, so it has no shared catalog unless one was published.
    pub is_personal: bool,
    pub revision: Option<String>,
    pub problems: Vec<String>,
    pub instances: Vec<InstanceStatus>,
    /// The latest lines of all its instances, each with its time.
    pub stderr: Vec<(i64, String)>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct InstanceStatus {
    /// The name of its instance directory.
    pub name: String,
    pub user: Option<String>,
    pub running: bool,
    pub pid: Option<u32>,
    pub leases: usize,
    /// Filled in by the component that publishes the status.
    pub memory_mib: Option<u64>,
}

impl Registry {
    pub fn get_status(&self) -> Vec<ServerStatus> {
        let mut servers: HashMap<_, _> = self
            .get_snapshot()
            .entries()
            .iter()
            .map(|entry| (entry.server.name.clone(), ServerStatus::from(entry)))
            .collect();
        for server in self.servers.load().values() {
            if let Some(status) = servers.get_mut(&server.name) {
                status.problems.extend(server.denials.list_recent());
            }
        }
        for instance in self.pool.instances.iter() {
            if let Some(server) = servers.get_mut(&instance.server.name) {
                add_instance(server, &instance);
            }
        }
        let mut servers: Vec<_> = servers.into_values().collect();
        for server in servers.iter_mut().filter(|server| !server.instances.is_empty()) {
            server.instances.sort_by(|a, b| a.name.cmp(&b.name));
            server.state = if server.instances.iter().any(|instance| instance.running) {
                ServerState::Running
            } else {
                ServerState::Starting
            };
        }
        servers.sort_by(|a, b| a.name.cmp(&b.name));
        servers
    }
}

impl From<&ServerCatalogEntry> for ServerStatus {
    fn from(entry: &ServerCatalogEntry) -> Self {
        let catalog = entry.upstream_catalog.as_deref();
        let withheld = catalog
            .iter()
            .flat_map(|catalog| &catalog.withheld_reasons)
            .map(|reason| format!("withheld: {reason}"));
        ServerStatus {
            name: entry.server.name.clone(),
            state: if entry.fetch_error.is_some() {
                ServerState::Failing
            } else {
                ServerState::Stopped
            },
            tools: catalog.map(|catalog| catalog.tools.len()),
            is_personal: entry.server.requires_user_credential(),
            revision: catalog.map(|catalog| catalog.protocol_version.to_string()),
            problems: entry.fetch_error.iter().map(ToString::to_string).chain(withheld).collect(),
            instances: Vec::new(),
            stderr: Vec::new(),
        }
    }
}

fn add_instance(server: &mut ServerStatus, instance: &Instance) {
    server.stderr.extend(instance.stderr.get_lines());
    server.stderr.sort_by_key(|(time, _)| *time);
    server.stderr.drain(..server.stderr.len().saturating_sub(MAX_STDERR_LINES));
    let state = instance.state.lock();
    if let Some(failure) =
        state.failure.as_ref().filter(|_| !instance.server.removed_by_reload.is_cancelled())
        && !server.problems.contains(&failure.reason.to_string())
    {
        server.problems.push(failure.reason.to_string());
        server.state = ServerState::Failing;
    }
    let backend = state.get_backend();
    let connection = backend.as_ref().and_then(|backend| backend.get_connection());
    // The process that runs the server reports its instance.
    let is_forwarded = backend.is_some() && connection.is_none();
    if state.run.is_some() && !is_forwarded {
        if instance.server.removed_by_reload.is_cancelled()
            && state.get_lease_count(LeaseKind::Call) > 0
        {
            server.problems.push(format!(
                "instance `{}` runs the previous config until it is idle or the server is restarted",
                instance.scope.get_directory_name()
            ));
        }
        server.instances.push(InstanceStatus {
            name: instance.scope.get_directory_name(),
            user: instance.scope.get_user_id().map(|user| user.as_str().into()),
            running: connection.is_some(),
            pid: connection.and_then(|connection| connection.get_pid()),
            leases: state.count_leases(),
            memory_mib: None,
        });
    }
}
