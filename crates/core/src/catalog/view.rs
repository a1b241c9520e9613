//! An immutable snapshot of all catalogs, and one caller's view of it.
//!
//! Only a [`CatalogView`] can create a [`ToolTarget`], and the registry calls only targets. So
//! access rules are enforced here for listing, ranking and calling.

use std::sync::Arc;

use gateway_protocol::catalog::{Catalog, CatalogItem, CatalogItemKind, Tool, ToolSource};

use crate::{
    RawJson, RawObject, UserId,
    caller::Principal,
    permissions::Permissions,
    server::{ServerConfig, ServerFailure},
};

#[derive(Clone)]
pub struct ServerCatalogEntry {
    pub server: Arc<ServerConfig>,
    /// The last fetched catalog, with overrides applied and unapproved tools removed.
    pub catalog: Option<Arc<Catalog>>,
    /// The last fetched catalog, unmodified.
    pub upstream_catalog: Option<Arc<Catalog>>,
    /// The failure of the latest fetch.
    pub fetch_error: Option<ServerFailure>,
}

impl ServerCatalogEntry {
    /// For a catalog that comes from no running server.
    pub fn new(server: ServerConfig, catalog: impl Into<Option<Catalog>>) -> Self {
        let catalog = catalog.into().map(Arc::new);
        Self {
            server: Arc::new(server),
            upstream_catalog: catalog.clone(),
            catalog,
            fetch_error: None,
        }
    }

    pub fn get_tools(&self) -> &[Arc<Tool>] {
        self.catalog.as_ref().map_or(&[], |catalog| &catalog.tools)
    }

    pub fn get_items(&self, kind: CatalogItemKind) -> &[CatalogItem] {
        self.catalog.as_ref().map_or(&[], |catalog| catalog.get_items(kind))
    }

    /// Whether the first fetch is still in progress.
    pub fn is_pending(&self) -> bool {
        self.catalog.is_none() && self.fetch_error.is_none()
    }
}

#[derive(Default)]
pub struct CatalogSnapshot {
    /// Sorted by server name.
    entries: Vec<ServerCatalogEntry>,
}

impl CatalogSnapshot {
    pub fn new(mut entries: Vec<ServerCatalogEntry>) -> Self {
        entries.sort_by(|a, b| a.server.name.cmp(&b.server.name));
        Self { entries }
    }

    /// The entries of all servers, without access checks. For indexing and administration.
    pub fn entries(&self) -> &[ServerCatalogEntry] {
        &self.entries
    }

    pub fn find_entry(&self, server: &str) -> Option<&ServerCatalogEntry> {
        self.find_index(server).map(|index| &self.entries[index])
    }

    /// A copy in which `entry` replaces the entry of the same server.
    pub(crate) fn with_entry(&self, entry: ServerCatalogEntry) -> Self {
        let mut entries = self.entries.clone();
        if let Some(index) = self.find_index(&entry.server.name) {
            entries[index] = entry;
        }
        Self { entries }
    }

    fn find_index(&self, server: &str) -> Option<usize> {
        self.entries.binary_search_by(|entry| entry.server.name.as_str().cmp(server)).ok()
    }
}

#[derive(Clone)]
pub struct CatalogView {
    snapshot: Arc<CatalogSnapshot>,
    principal: Arc<Principal>,
    server_filter: Option<String>,
}

impl CatalogView {
    pub fn new(snapshot: Arc<CatalogSnapshot>, principal: Arc<Principal>) -> Self {
        Self { snapshot, principal, server_filter: None }
    }

    pub fn with_server_filter(&self, server: &str) -> Self {
        Self { server_filter: Some(server.into()), ..self.clone() }
    }

    /// The snapshot behind the view, as a key for what is derived from it.
    pub fn snapshot(&self) -> &Arc<CatalogSnapshot> {
        &self.snapshot
    }

    pub fn principal(&self) -> &Principal {
        &self.principal
    }

    pub fn get_user_id(&self) -> &UserId {
        &self.principal.user
    }

    pub fn list_servers(&self) -> impl Iterator<Item = &ServerCatalogEntry> {
        self.snapshot.entries.iter().filter(|entry| self.is_server_visible(entry))
    }

    pub fn find_server(&self, name: &str) -> Option<&ServerCatalogEntry> {
        self.snapshot.find_entry(name).filter(|entry| self.is_server_visible(entry))
    }

    /// Whether the caller's model may find and call `tool`.
    pub fn permits_tool(&self, server: &ServerConfig, tool: &Tool) -> bool {
        !tool.is_app_only && self.is_authorized(server, tool)
    }

    fn is_authorized(&self, server: &ServerConfig, tool: &Tool) -> bool {
        let permits_tool = |permissions: &Permissions| {
            permissions.permits_tool(&server.name, &tool.name, tool.read_only)
        };
        self.can_access_server(server)
            && (tool.source == ToolSource::ConnectPlaceholder
                || (server.is_tool_enabled(&tool.name)
                    && self.principal.check_access(server, permits_tool)))
    }

    /// `id` is a prompt's name, a URI or a URI template.
    pub fn permits_item(&self, server: &ServerConfig, kind: CatalogItemKind, id: &str) -> bool {
        self.can_access_server(server)
            && self.principal.check_access(server, |permissions| match kind {
                CatalogItemKind::Prompt => permissions.permits_tool(&server.name, id, true),
                CatalogItemKind::Resource | CatalogItemKind::Template => {
                    permissions.permits_uri(&server.name, id)
                }
            })
    }

    pub fn list_items<'a>(
        &self,
        entry: &'a ServerCatalogEntry,
        kind: CatalogItemKind,
    ) -> impl Iterator<Item = &'a CatalogItem> {
        entry
            .get_items(kind)
            .iter()
            .filter(move |item| self.permits_item(&entry.server, kind, &item.id))
    }

    pub fn has_full_access(&self, server: &ServerConfig) -> bool {
        self.can_access_server(server)
            && self
                .principal
                .check_access(server, |permissions| permissions.has_full_access(&server.name))
    }

    pub fn find_target(&self, server: &str, tool: &str) -> Option<ToolTarget> {
        self.find_target_including_app_only(server, tool).filter(|target| !target.tool.is_app_only)
    }

    /// For an endpoint of one server, where the client itself hides app-only tools from its model.
    pub fn find_target_including_app_only(&self, server: &str, tool: &str) -> Option<ToolTarget> {
        let entry = self.snapshot.find_entry(server)?;
        self.authorize_target(entry, entry.catalog.as_ref()?.find_tool(tool)?)
    }

    /// A target for a tool that the server does not list. No rule may restrict the server's tools.
    pub fn resolve_unlisted_target(&self, server: &str, tool: &str) -> Option<ToolTarget> {
        let entry = self.find_server(server).filter(|entry| self.has_full_access(&entry.server))?;
        let config = &entry.server;
        let is_unrestricted = config.include_tools.is_none()
            && config.exclude_tools.is_empty()
            && !config.hold_changes;
        let definition = RawObject::new()
            .with_member("name", tool)
            .with_member("inputSchema", RawJson::EMPTY_OBJECT);
        let tool =
            Tool { source: ToolSource::Unlisted, ..Tool::parse(&definition.into(), 0).ok()? };
        self.authorize_target(entry, &Arc::new(tool))
            .filter(|_| is_unrestricted && entry.upstream_catalog.is_some())
    }

    pub fn list_targets(&self) -> impl Iterator<Item = ToolTarget> {
        self.snapshot.entries.iter().flat_map(|entry| self.list_server_targets(entry))
    }

    pub fn list_server_targets(
        &self,
        entry: &ServerCatalogEntry,
    ) -> impl Iterator<Item = ToolTarget> {
        self.list_targets_including_app_only(entry).filter(|target| !target.tool.is_app_only)
    }

    /// See [`Self::find_target_including_app_only`].
    pub fn list_targets_including_app_only(
        &self,
        entry: &ServerCatalogEntry,
    ) -> impl Iterator<Item = ToolTarget> {
        entry.get_tools().iter().filter_map(move |tool| self.authorize_target(entry, tool))
    }

    fn authorize_target(&self, entry: &ServerCatalogEntry, tool: &Arc<Tool>) -> Option<ToolTarget> {
        self.is_authorized(&entry.server, tool)
            .then(|| ToolTarget { server: entry.server.clone(), tool: tool.clone() })
    }

    fn can_access_server(&self, server: &ServerConfig) -> bool {
        self.server_filter.as_ref().is_none_or(|name| *name == server.name)
            && self
                .principal
                .check_access(server, |permissions| permissions.can_access_server(&server.name))
    }

    fn is_server_visible(&self, entry: &ServerCatalogEntry) -> bool {
        let tools = entry.get_tools();
        self.can_access_server(&entry.server)
            && (tools.is_empty()
                || tools.iter().any(|tool| self.is_authorized(&entry.server, tool))
                || CatalogItemKind::ALL
                    .into_iter()
                    .any(|kind| self.list_items(entry, kind).next().is_some()))
    }
}

/// A tool that the caller may use.
#[derive(Clone)]
#[non_exhaustive]
pub struct ToolTarget {
    pub server: Arc<ServerConfig>,
    pub tool: Arc<Tool>,
}

impl PartialEq for ToolTarget {
    fn eq(&self, other: &Self) -> bool {
        self.server.name == other.server.name && self.tool.name == other.tool.name
    }
}
