//! The client side of the MCP transports.
//!
//! A [`Transport`] sends requests to one server and returns their responses. It passes all other
//! messages to a [`TransportHandler`]. The transports differ in how they read and write messages,
//! and share one multiplexer for everything else.

mod handler;
mod http;
mod multiplexer;
mod stdio;
#[cfg(test)]
mod tests;
mod transport;

pub use self::{
    handler::{ServerRequestReply, TransportHandler},
    http::{
        FallbackTransport, HttpOptions, LegacySseError, LegacySseTransport, McpHttpClient,
        McpSseEvent, StreamableHttpTransport, TokenProvider, add_mirrored_headers,
        parse_event_messages,
    },
    multiplexer::spawn_background_task,
    stdio::StdioSession,
    transport::{STOPPED_CAUSE, Transport, UpstreamRequest},
};
