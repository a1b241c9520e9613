//! The handles that the pages use.

use std::{net::IpAddr, sync::Arc};

use axum::response::Response;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use gateway_advisor::Advisor;
use gateway_async_bridge::AsyncBridge;
use gateway_auth::{Authenticator, HttpError, OidcClient, RequestLimiter, RequestPolicy};
use gateway_core::{
    ToolInvoker, UserId, audit::AuditLog, credentials::CredentialManager, registry::Registry,
};
use gateway_lazy::LazyLayer;
use gateway_store::Store;
use http::request::Parts;
use tokio_util::task::TaskTracker;

use crate::settings::SharedAdminSettings;

pub struct PageState {
    pub settings: SharedAdminSettings,
    pub store: Store,
    pub audit: Arc<AuditLog>,
    pub registry: Arc<Registry>,
    pub credentials: Arc<CredentialManager>,
    pub bridge: Arc<AsyncBridge>,
    pub advisor: Arc<Advisor>,
    pub lazy: Arc<LazyLayer>,
    pub tool_invoker: Arc<dyn ToolInvoker>,
    pub limiter: Arc<RequestLimiter>,
    pub request_policy: Arc<RequestPolicy>,
    /// `None` under the `local` profile, which has no sign-in.
    pub authenticator: Option<Arc<Authenticator>>,
    pub oidc_client: OidcClient,
    pub replica_forwarder: Option<Arc<dyn ReplicaForwarder>>,
    /// Form handlers that continue after their connection has closed.
    pub detached_tasks: TaskTracker,
}

impl PageState {
    pub(super) fn get_authenticator(&self) -> &Authenticator {
        self.authenticator.as_deref().expect("sign-in routes exist only with an authenticator")
    }
}

pub trait ReplicaForwarder: Send + Sync {
    /// Sends a request to the assigned replica of `user`. Returns `None` if that is this one.
    fn forward_page_request<'a>(
        &'a self,
        user: &'a UserId,
        parts: &'a Parts,
        client_address: IpAddr,
        body: &'a Bytes,
    ) -> BoxFuture<'a, Result<Option<Response>, HttpError>>;
}
