//! The application: config, wiring, the MCP front ends, the command line and telemetry.

mod commands;
mod config;
mod descriptors;
mod file_modes;
mod forwarding;
mod front;
mod gateway;
mod logging;
mod pipeline;
mod reload;
mod runtime;
mod signals;
mod stdio_proxy;
mod telemetry;

pub use commands::Cli;
