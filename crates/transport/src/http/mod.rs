//! The HTTP transports, and the client that they share.

mod client;
mod events;
mod fallback;
mod legacy_sse;
mod streamable;

pub use client::{HttpOptions, McpHttpClient, TokenProvider, add_mirrored_headers};
pub use events::{McpSseEvent, parse_event_messages};
pub use fallback::FallbackTransport;
pub use legacy_sse::{LegacySseError, LegacySseTransport};
pub use streamable::StreamableHttpTransport;

const SESSION_LOST_CAUSE: &str = "it no longer knows the gateway's session";
