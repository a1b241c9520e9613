//! The HTTP front end.

mod authentication;
mod body;
mod connections;
mod endpoint;
mod mirrored_headers;
mod monitoring;
mod replica_queries;
mod replicas;
mod response;
mod server;
mod session;
mod setup;

pub use setup::{build_http_server, open_authenticator};
