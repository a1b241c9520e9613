//! The components on which the transport-independent front end depends.

use std::sync::Arc;

use gateway_async_bridge::AsyncBridge;
use gateway_core::{ResourceProvider, registry::Registry};
use gateway_lazy::LazyLayer;
use tokio_util::sync::CancellationToken;

use crate::pipeline::Pipeline;

pub struct McpHandles {
    pub pipeline: Arc<Pipeline>,
    pub registry: Arc<Registry>,
    pub lazy: Arc<LazyLayer>,
    pub bridge: Arc<AsyncBridge>,
    pub resource_providers: Vec<Arc<dyn ResourceProvider>>,
    pub shutdown_token: CancellationToken,
    /// Results depend on the signed-in user, so no shared cache may store them.
    pub has_sign_in: bool,
}
