//! The command line. Each subcommand has a file of its own.

mod advise;
mod approve;
mod audit;
mod backup;
mod bridge;
mod call;
mod check;
mod connect;
mod evaluate;
mod import;
mod keys;
pub(crate) mod output;
mod publish;
mod rotate;
mod search;
mod serve;
mod status;
mod stdio;
mod tokens;
mod users;

use std::{path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::bail;
use clap::{CommandFactory, Parser, Subcommand};
use gateway_admin::{Actor, AdminService, list_node_statuses};
use gateway_core::{Caller, ProtocolVersion, audit::AuditLog, caller::Principal};
use gateway_store::StoreLocation;
use url::Url;

use crate::{
    config::{Config, ConfigSource, LoadScope, LoadedConfig, Profile, format_diagnostics},
    gateway::{Gateway, ProcessRole, open_store},
    logging,
};

/// A self-hosted MCP gateway: one URL, tool search, servers on demand and durable tasks
#[derive(Parser)]
#[command(name = "gateway", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The config file [default: ./gateway.toml, then the user's config directory, then the starter config]
    #[arg(long, global = true, env = "GATEWAY_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Who the gateway is for
    #[arg(
        long,
        global = true,
        env = "GATEWAY_PROFILE",
        value_enum,
        default_value_t,
        ignore_case = true,
        value_name = "NAME"
    )]
    profile: Profile,
}

#[derive(Subcommand)]
enum Command {
    /// Run the HTTP gateway
    Serve(serve::ServeArgs),
    /// Run the gateway over stdio, or connect a stdio client to a running one
    Stdio(stdio::StdioArgs),
    /// Put one stdio server behind the gateway, so that its slow calls become tasks
    Bridge(bridge::BridgeArgs),
    /// Show what a model would find
    Search(search::SearchArgs),
    /// Call a tool and print its result
    Call(call::CallArgs),
    /// Count the tokens that tools cost, with and without the gateway
    Tokens(tokens::TokensArgs),
    /// Show the servers, and what is running
    Status(status::StatusArgs),
    /// Report every error in the config
    Check,
    /// Find a server that is not installed
    Advise(advise::AdviseArgs),
    /// Add such a server to the config
    Add(advise::AddArgs),
    /// Delete the recorded search feedback
    Forget {
        /// The user whose feedback to delete [default: all users]
        user: Option<String>,
    },
    /// Add the servers of an MCP client's config to the gateway's
    Import(import::ImportArgs),
    /// Print what to put into an MCP client's config
    Connect(connect::ConnectArgs),
    /// Create, list and revoke API keys
    #[command(subcommand)]
    Key(keys::KeyCommand),
    /// List users, set their groups, and disable them
    #[command(subcommand)]
    User(users::UserCommand),
    /// Show how a server's tools have changed, and accept that
    Approve(approve::ApproveArgs),
    /// Let users who have not connected a server find its tools
    Publish(publish::PublishArgs),
    /// Show or export the audit trail
    Audit(Box<audit::AuditArgs>),
    /// Save the store and the instance directories, even while a gateway is running
    Backup(backup::BackupArgs),
    /// Fill an empty store and data directory from a backup
    Restore(backup::RestoreArgs),
    /// Encrypt the stored credentials under a new secret key
    RotateSecretKey,
    /// Measure search on sets of labelled queries
    Evaluate(evaluate::EvaluateArgs),
    /// Print completions for a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

type CommandResult = anyhow::Result<ExitCode>;

impl Cli {
    /// Starts the async runtime, and runs the command to its end.
    pub fn run(self) -> CommandResult {
        let source = ConfigSource::new(self.config.clone(), self.profile);
        let is_server =
            matches!(self.command, Command::Serve(_) | Command::Stdio(_) | Command::Bridge(_));
        // The command loads the config again, and reports its errors.
        let config = is_server.then(|| source.load_config(LoadScope::BestEffort).config).flatten();
        let runtime =
            crate::runtime::build_runtime(config.and_then(|config| config.worker_threads))?;
        let result = runtime.block_on(self.run_command(source));
        // An embedding or a read of standard input may still be running, and is no longer needed.
        runtime.shutdown_background();
        logging::flush_log_file();
        result
    }

    async fn run_command(self, source: ConfigSource) -> CommandResult {
        let has_named_config = self.config.is_some();
        match self.command {
            Command::Serve(args) => serve::run_serve_command(source, args).await,
            Command::Stdio(args) => stdio::run_stdio_command(source, args).await,
            Command::Bridge(args) => {
                bridge::run_bridge_command(source, has_named_config, args).await
            }
            Command::Advise(args) => advise::run_advise_command(&source, args).await,
            Command::Add(args) => advise::run_add_command(&source, args).await,
            Command::Forget { user } => users::run_forget_command(&source, user).await,
            Command::Import(args) => import::run_import_command(&source, &args),
            Command::Connect(args) => connect::run_connect_command(&source, args),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "gateway", &mut script);
                output::print_line(String::from_utf8_lossy(&script))?;
                Ok(ExitCode::SUCCESS)
            }
            Command::Search(args) => search::run_search_command(&source, args).await,
            Command::Call(args) => call::run_call_command(&source, args).await,
            Command::Tokens(args) => tokens::run_tokens_command(&source, args).await,
            Command::Status(args) => status::run_status_command(&source, args).await,
            Command::Check => check::run_check_command(&source).await,
            Command::Key(command) => keys::run_key_command(&source, command).await,
            Command::User(command) => users::run_user_command(&source, command).await,
            Command::Approve(args) => approve::run_approve_command(&source, args).await,
            Command::Publish(args) => publish::run_publish_command(&source, args).await,
            Command::Audit(args) => audit::run_audit_command(&source, *args).await,
            Command::Backup(args) => backup::run_backup_command(&source, args).await,
            Command::Restore(args) => backup::run_restore_command(&source, args).await,
            Command::RotateSecretKey => rotate::run_rotate_command(&source).await,
            Command::Evaluate(args) => evaluate::run_evaluate_command(&source, args).await,
        }
    }
}

/// Loads the config and initializes logging. Warnings are logged, and errors fail the command.
fn load_config(source: &ConfigSource, scope: LoadScope, log_level: &str) -> anyhow::Result<Config> {
    let LoadedConfig { config, diagnostics } = source.load_config(scope);
    let Some(config) = config else {
        bail!("the config has errors\n{}", format_diagnostics(&diagnostics));
    };
    logging::init_logging(&config, log_level)?;
    if config.profile == Profile::Web {
        gateway_sandbox::disable_process_dumps()?;
    }
    for warning in &diagnostics {
        tracing::warn!("{warning}");
    }
    Ok(config)
}

/// Opens the store, with the command line as the actor in audit entries.
async fn open_admin_service(config: Config) -> anyhow::Result<AdminService> {
    let store = open_store(&config).await?;
    let audit = AuditLog::new(store.clone(), config.audit);
    Ok(AdminService {
        audit,
        store,
        settings: config.build_admin_settings().into(),
        actor: Actor::CommandLine,
    })
}

/// Runs `operation` on the store only, so that it works while a gateway is running.
async fn with_store(
    source: &ConfigSource,
    scope: LoadScope,
    operation: impl AsyncFnOnce(&AdminService) -> anyhow::Result<()>,
) -> CommandResult {
    let config = load_config(source, scope, "error")?;
    let service = match (scope == LoadScope::BestEffort)
        .then(|| source.load_config(LoadScope::WithoutServers))
    {
        Some(LoadedConfig { config: None, diagnostics }) => {
            let message = format!("the config has errors\n{}", format_diagnostics(&diagnostics));
            let Some(service) = open_admin_service_if_gateway_running(config).await else {
                bail!(message)
            };
            eprintln!("warning: {message}");
            service
        }
        _ => open_admin_service(config).await?,
    };
    eprintln!("Store: {}", service.settings.store_location);
    let result = operation(&service).await;
    service.store.close().await;
    result.map(|()| ExitCode::SUCCESS)
}

/// An invalid config may name the wrong store. A running gateway confirms that it is correct.
async fn open_admin_service_if_gateway_running(config: Config) -> Option<AdminService> {
    if matches!(config.get_store_location(), StoreLocation::Sqlite(file) if !file.exists()) {
        return None;
    }
    let service = open_admin_service(config).await.ok()?;
    let nodes = list_node_statuses(&service.store).await.ok()?;
    (!nodes.is_empty()).then_some(service)
}

/// Runs `operation` as the admin on an in-process gateway, then stops the servers it started.
async fn with_gateway(
    source: &ConfigSource,
    scope: LoadScope,
    operation: impl AsyncFnOnce(&Arc<Gateway>, Caller) -> CommandResult,
) -> CommandResult {
    let gateway = Gateway::new(load_config(source, scope, "error")?, ProcessRole::Gateway).await?;
    let run = async {
        let result = operation(
            &gateway,
            Caller::new(Principal::new_local_admin(), ProtocolVersion::LATEST_LEGACY),
        )
        .await;
        // Stopping this command's servers would end the calls that other gateways forward to them.
        let forwarding = gateway.registry.get_forwarding();
        if forwarding.get_operation_count() > 0 {
            eprintln!("Waiting for the calls that another gateway process has forwarded…");
        }
        forwarding.wait_until_idle().await;
        result
    };
    let result = tokio::select! {
        result = run => result,
        _ = tokio::signal::ctrl_c() => Ok(ExitCode::from(130)),
    };
    gateway.shut_down().await;
    result
}

/// Fetches the pending catalogs, and prints a warning for each failure.
async fn read_catalogs(gateway: &Gateway) {
    let pending_count =
        gateway.registry.get_snapshot().entries().iter().filter(|entry| entry.is_pending()).count();
    if pending_count > 0 {
        eprintln!(
            "Starting {} once, to read the tools…",
            output::format_count(pending_count, "server")
        );
    }
    gateway.registry.fetch_all_catalogs().await;
    for entry in gateway.registry.get_snapshot().entries() {
        if let Some(error) = &entry.fetch_error {
            eprintln!("warning: server `{}`: {error}", entry.server.name);
        }
    }
}

/// Replaces the root path of `url` with `/mcp`.
fn normalize_endpoint_url(mut url: Url) -> Url {
    if url.path() == "/" {
        url.set_path("/mcp");
    }
    url
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mcp_path_is_appended_only_to_root_url() {
        for (input, expected) in [
            ("https://example.com", "https://example.com/mcp"),
            ("https://example.com?team=a", "https://example.com/mcp?team=a"),
            ("https://example.com/mcp/direct", "https://example.com/mcp/direct"),
        ] {
            assert_eq!(normalize_endpoint_url(input.parse().unwrap()).as_str(), expected);
        }
    }
}
