//! The destination of an instance's requests: the server, or the gateway process that runs it.

use std::sync::Arc;

use gateway_protocol as protocol;
use parking_lot::Mutex;

use super::instance::{Instance, Lease};
use crate::{
    BoxFuture, CallError, Caller, EventSender, RawObject, UserId,
    audit::RejectionReason,
    catalog::{Catalog, Tool},
    registry::{
        catalogs::FetchResult, error::RegistryError, forwarding::ForwardingClient,
        server::RegisteredServer,
    },
    server::{ServerConfig, ServerFailure},
    upstream::{CallContext, Connection, ConnectionState},
};

pub(crate) struct Backend {
    route: BackendRoute,
    server_id: u64,
    /// Equal for two backends that reach the same process or session.
    run_id: u64,
    latest_catalog: Mutex<Option<FetchedCatalog>>,
    /// Makes concurrent callers share one fetch.
    fetch_lock: tokio::sync::Mutex<()>,
}

pub(crate) enum BackendRoute {
    Direct(Arc<Connection>),
    Forwarded(ForwardingClient),
}

#[derive(Clone)]
struct FetchedCatalog {
    catalog: Arc<Catalog>,
    /// The server's count of `list_changed` notifications when the fetch began.
    list_change_count: u64,
}

pub(crate) struct BackendRequest<'a> {
    pub context: &'a Arc<CallContext>,
    pub method: &'a str,
    pub params: RawObject,
    pub tool: Option<&'a Tool>,
    /// The server has `hold_changes`, so the tool must be approved as this instance lists it.
    pub requires_approval: bool,
}

#[derive(Default)]
pub(crate) struct BackendResponse {
    pub result: RawObject,
    /// The user's previous result came from an earlier process or session.
    pub was_reset: bool,
}

impl Backend {
    pub fn new(route: BackendRoute, server_id: u64) -> Arc<Self> {
        let run_id = match &route {
            BackendRoute::Direct(_) => rand::random(),
            BackendRoute::Forwarded(client) => client.get_run_id(),
        };
        Arc::new(Self {
            route,
            server_id,
            run_id,
            latest_catalog: Mutex::default(),
            fetch_lock: Default::default(),
        })
    }

    pub fn get_connection_state(&self) -> &Arc<ConnectionState> {
        match &self.route {
            BackendRoute::Direct(connection) => &connection.state,
            BackendRoute::Forwarded(client) => &client.connection_state,
        }
    }

    /// Whether this backend's catalog may be that of a definition that `server` has replaced. A
    /// holder also serves forwarded requests with such a process, and stores its own catalogs.
    pub fn is_provisional_for(&self, server: &RegisteredServer) -> bool {
        self.server_id != server.id || self.get_connection().is_none()
    }

    pub fn is_closed(&self) -> bool {
        self.get_connection_state().get_close_reason().is_some()
    }

    /// `None` if another gateway process runs the server.
    pub fn get_connection(&self) -> Option<&Arc<Connection>> {
        match &self.route {
            BackendRoute::Direct(connection) => Some(connection),
            BackendRoute::Forwarded(_) => None,
        }
    }

    pub async fn call(
        &self,
        lease: &Lease,
        request: &BackendRequest<'_>,
    ) -> Result<BackendResponse, CallError> {
        let BackendRequest { context, method, params, tool, requires_approval } = request;
        let is_new_run =
            || tool.is_some() && lease.record_result(context.caller.get_user_id(), self.run_id);
        // The rare paths are boxed, so that other calls do not carry their size.
        match &self.route {
            BackendRoute::Direct(connection) => {
                if let Some(tool) = tool.filter(|_| *requires_approval) {
                    Box::pin(self.check_approval(&lease.instance, &tool.name, &context.caller))
                        .await?;
                }
                let result =
                    connection.execute_call(context, method, params.clone(), *tool).await?;
                Ok(BackendResponse { result, was_reset: is_new_run() && connection.is_stateful() })
            }
            BackendRoute::Forwarded(client) => {
                let mut response = Box::pin(client.call(request)).await?;
                // The holder does not know of results from the holders before it.
                response.was_reset |= is_new_run();
                Ok(response)
            }
        }
    }

    /// The caller's view may come from another instance, or from before a `list_changed`
    /// notification.
    async fn check_approval(
        &self,
        instance: &Instance,
        tool_name: &str,
        caller: &Caller,
    ) -> Result<(), RegistryError> {
        let catalog = self.get_current_catalog(instance).await?;
        let approvals = instance.server.approvals.load();
        if catalog
            .find_tool(tool_name)
            .is_some_and(|tool| approvals.approved.contains(&tool.digest))
        {
            return Ok(());
        }
        caller.recorder.record_rejection(RejectionReason::Forbidden);
        Err(RegistryError::ToolNotApproved { tool: tool_name.into() })
    }

    /// Fetches and publishes the catalog, unless the server has announced no change since the last
    /// fetch.
    pub async fn get_current_catalog(&self, instance: &Instance) -> FetchResult {
        let _guard = self.fetch_lock.lock().await;
        let list_change_count = self.get_connection_state().get_list_change_count();
        let latest = self.latest_catalog.lock().clone();
        if let Some(latest) =
            latest.as_ref().filter(|latest| latest.list_change_count == list_change_count)
        {
            return Ok(latest.catalog.clone());
        }
        let Instance { pool, server, scope, .. } = instance;
        let catalog = match scope.get_user_id() {
            Some(user) => {
                let is_new_run = latest.is_none() && self.get_connection().is_some();
                pool.fetch_user_catalog(server, user, self, is_new_run).await?
            }
            None => pool.fetch_shared_catalog(server, self).await?,
        };
        let fetched = FetchedCatalog { catalog: catalog.clone(), list_change_count };
        *self.latest_catalog.lock() = Some(fetched);
        Ok(catalog)
    }

    /// Returns `true` only if the latest catalog is known and has no such tool.
    pub fn is_tool_missing(&self, name: &str) -> bool {
        self.latest_catalog
            .lock()
            .as_ref()
            .is_some_and(|latest| latest.catalog.find_tool(name).is_none())
    }

    pub async fn fetch_catalog(&self, config: &ServerConfig) -> Result<Catalog, ServerFailure> {
        match &self.route {
            BackendRoute::Direct(connection) => Ok(connection.fetch_catalog(config).await?),
            BackendRoute::Forwarded(client) => client.fetch_catalog().await,
        }
    }

    pub async fn send_notification(&self, user: &UserId, method: &str, params: RawObject) {
        match &self.route {
            BackendRoute::Direct(connection) if method == protocol::ROOTS_CHANGED_METHOD => {
                connection.clear_roots_cache()
            }
            BackendRoute::Direct(connection) => {
                connection.record_user(user);
                connection.send_notification(method, params).await;
            }
            BackendRoute::Forwarded(client) => client.send_notification(user, method, params).await,
        }
    }

    /// Returns when the server has acknowledged. Updates flow until the returned future ends or is
    /// dropped.
    pub async fn subscribe(
        &self,
        user: &UserId,
        uri: &str,
        emitter: EventSender,
    ) -> Result<BoxFuture<'static, ()>, CallError> {
        match &self.route {
            BackendRoute::Direct(connection) => {
                connection.record_user(user);
                connection.clone().subscribe_to_resource(uri, emitter).await
            }
            BackendRoute::Forwarded(client) => client.subscribe(user, uri, emitter).await,
        }
    }
}
