//! End-to-end tests: the real binary, over real sockets and pipes.
//!
//! They run on SQLite, or on PostgreSQL if `TEST_POSTGRES_URL` names a server. The upstream is the
//! mock in `tests/fixture`, except under `real`, whose tests are ignored unless asked for.

mod access;
mod activation;
mod advisor;
mod ambiguous_keys;
mod app_tools;
mod approvals;
mod atomic_reload;
mod audit;
mod back_pressure;
mod backup;
mod bad_input;
mod bridge;
mod catalogs;
mod child_processes;
mod commands;
mod config;
mod credential_changes;
mod credentials;
mod deferred_calls;
mod durability;
mod embeddings;
mod erasure;
mod exposures;
mod forms;
mod import;
mod input_requests;
mod instances;
mod invalid_messages;
mod issuer_binding;
mod oauth;
mod oidc;
mod packages;
mod prompts_and_resources;
mod real;
mod relay;
mod reload;
mod remote_servers;
mod revocation;
mod route_matrix;
mod routing;
mod rules;
mod sandbox;
mod search;
mod single_writer;
mod store;
mod support;
mod suspension;
mod task_api;
mod tasks;
mod telemetry;
mod unconfirmed_keys;
mod upgrade;
mod withheld_tools;
