//! Connections to upstream servers. A [`Transport`] carries messages, and a [`Connection`] hides
//! the differences between the legacy and the modern protocol from the registry.

mod catalog_fetch;
mod connection;
mod connector;
mod denials;
mod error;
mod handshake;
mod input_requests;
mod log_level;
mod modern_call;
mod process;
mod roots;
mod router;
mod rpc_client;
mod start_options;
mod state;
mod stdio;
mod subscriptions;
mod tasks;

pub use connection::Connection;
pub use connector::{Connector, DefaultConnector};
pub use denials::DenialHistory;
pub use error::OpenError;
pub use gateway_transport::{Transport, UpstreamRequest};
pub use handshake::DetectedProtocol;
pub use router::CallContext;
pub use start_options::StartOptions;
pub use state::ConnectionState;
