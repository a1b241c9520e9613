//! `gateway bridge`: one stdio server under its own names, whose slow calls become tasks.

mod declarations;

use std::{path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::{Context, anyhow, ensure};
use gateway_async_bridge::TaskQueries;
use gateway_base::{Secret, time::Millis};
use gateway_core::{
    UserId,
    caller::Principal,
    fingerprint::{FingerprintKey, compute_format_1_hash},
    permissions::Permissions,
    redaction::build_server_redactor,
    server::{Isolation, ServerConfig, ServerSpec},
};
use gateway_lazy::Exposure;

use super::{CommandResult, load_config};
use crate::{
    config::{ConfigSource, LoadScope, Profile},
    front::stdio,
    gateway::{Gateway, ProcessRole},
    signals,
};

const TARGET_SERVER_NAME: &str = "target";
const DEFAULT_PROMOTION_TIMEOUT: Millis = Millis(1000);

#[derive(clap::Args)]
#[command(after_help = "Variables:
  MCP_TARGET_SERVER  The server's command line, if none follows --
  MCP_TIMEOUT_MS     When a call becomes a task [default: 1000]
  MCP_WORKDIR        Where the server starts [default: here]
  MCP_ENV            Variables for the server, such as 'TOKEN URL=\"https://$HOST\"'")]
pub struct BridgeArgs {
    /// Let the server ask for the client's roots
    #[arg(long)]
    relay_roots: bool,
    /// The server's program and its arguments
    #[arg(last = true)]
    command: Vec<String>,
}

pub async fn run_bridge_command(
    mut source: ConfigSource,
    has_named_config: bool,
    args: BridgeArgs,
) -> CommandResult {
    let shutdown_signal = signals::listen_for_shutdown_signal()?;
    // A gateway.toml that was not named explicitly belongs to another gateway.
    if !has_named_config {
        source.file = None;
    }
    source.profile = Profile::Local;
    let server = build_target_config(&source, args.command)?;

    let mut config = load_config(&source, LoadScope::WithoutServers, "warn")?;
    config.search.embeddings = false;
    config.audit.calls = false;
    config.servers.insert(
        TARGET_SERVER_NAME.into(),
        ServerConfig {
            max_message_bytes: config.max_message_bytes.get(),
            relay_roots: args.relay_roots,
            ..server.clone()
        },
    );
    let gateway = Gateway::new(config, ProcessRole::Bridge).await?;
    let user = derive_user_id(&gateway, &server).await?;
    let principal = Arc::new(Principal::new(user, "bridge", "bridge", Permissions::new_admin()));
    gateway.start_background_tasks().await?;
    stdio::serve_stdio(
        gateway,
        Exposure::Bridge(TARGET_SERVER_NAME.into()),
        principal,
        String::new(),
        shutdown_signal,
    )
    .await;
    Ok(ExitCode::SUCCESS)
}

/// Bridges share a store. The id separates the tasks of those that run different servers.
async fn derive_user_id(gateway: &Gateway, server: &ServerConfig) -> anyhow::Result<UserId> {
    let key_source = gateway.config.load().get_secret_key_source();
    let key = FingerprintKey::load_or_create(&key_source, &gateway.store).await?;
    let format_id = |hash: String| UserId::from(&*format!("bridge-{hash:.16}"));
    let user = format_id(key.hash_server(server));
    gateway.store.reassign_tasks(&format_id(compute_format_1_hash(server)), &user).await?;
    Ok(user)
}

fn build_target_config(
    source: &ConfigSource,
    mut command: Vec<String>,
) -> anyhow::Result<ServerConfig> {
    let get_variable =
        |name| source.variables.get(name).map(|text| text.trim()).filter(|text| !text.is_empty());
    if let Some(line) = get_variable("MCP_TARGET_SERVER").filter(|_| command.is_empty()) {
        // On Windows a backslash is part of a path, and escapes nothing.
        let line = if cfg!(windows) { line.replace('\\', r"\\") } else { line.into() };
        command =
            shlex::split(&line).context("MCP_TARGET_SERVER has a quote that is never closed")?;
    }
    let (program, args) = command
        .split_first()
        .context("name the server: `gateway bridge -- COMMAND…`, or set MCP_TARGET_SERVER")?;
    let cwd =
        std::path::absolute(get_variable("MCP_WORKDIR").map_or_else(|| ".".into(), PathBuf::from))?;
    ensure!(cwd.is_dir(), "MCP_WORKDIR, {}, is not a directory", cwd.display());
    let timeout = get_variable("MCP_TIMEOUT_MS").map(|text| text.parse().map(Millis)).transpose();
    let timeout = timeout
        .map_err(|_| anyhow!("MCP_TIMEOUT_MS must be a whole number of milliseconds"))?
        .unwrap_or(DEFAULT_PROMOTION_TIMEOUT);
    let env = declarations::parse_declarations(
        source.variables.get("MCP_ENV").map_or("", String::as_str),
        &source.variables,
    )
    .context("MCP_ENV")?;

    let defaults = ServerSpec::default();
    let spec = ServerSpec {
        command: Some(if program.contains(std::path::is_separator) {
            cwd.join(program).to_string_lossy().into()
        } else {
            program.clone()
        }),
        args: args.iter().cloned().map(Secret::from).collect(),
        env: env.into_iter().map(|(name, value)| (name, value.into())).collect(),
        cwd: Some(cwd),
        isolation: Isolation::Shared,
        auto_activate: true,
        promote_after_ms: Some(timeout),
        // The call timeout must exceed the promotion timeout.
        tool_call_timeout_ms: defaults
            .tool_call_timeout_ms
            .max(Millis(timeout.0.saturating_mul(2))),
        ..defaults
    };
    let mut server = ServerConfig::from_spec(TARGET_SERVER_NAME, spec);
    let declared_values = server.get_named_values().values().map(Secret::expose);
    server.redactor = build_server_redactor(&server).with_possible_secrets(declared_values);
    server.check_program().map_err(anyhow::Error::msg)?;
    Ok(server)
}
