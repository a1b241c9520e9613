//! The MCP front ends. They convert a request of either protocol mode to the form that the
//! pipeline takes, and convert each response back.

mod exchange;
mod handles;
pub mod http;
pub mod in_flight;
mod initialize;
mod input_channel;
pub mod lines;
mod notification_streams;
mod request;
mod resources;
mod server;
mod sessions;
pub mod stdio;
mod suspended_calls;
mod version_compat;

use std::sync::Arc;

use self::{
    exchange::{OutgoingMessage, RequestExchange},
    handles::McpHandles,
    server::McpServer,
};
use crate::{config::Profile, gateway::Gateway};

fn build_mcp_server(gateway: &Gateway) -> Arc<McpServer> {
    McpServer::new(McpHandles {
        pipeline: gateway.pipeline.clone(),
        registry: gateway.registry.clone(),
        lazy: gateway.lazy.clone(),
        bridge: gateway.bridge.clone(),
        resource_providers: gateway.resource_providers.clone(),
        shutdown_token: gateway.shutdown_token.clone(),
        has_sign_in: gateway.config.load().profile == Profile::Web,
    })
}
