//! `gateway check`

use std::{collections::BTreeSet, path::PathBuf, process::ExitCode, time::Duration};

use gateway_core::server::ServerConfig;
use gateway_sandbox::{NetworkMode, NetworkRules};
use tokio::time::timeout;

use super::{
    CommandResult,
    output::{format_count, print_line},
    status::StoredStatus,
};
use crate::{
    config::{Config, ConfigSource, LoadScope, LoadedConfig},
    gateway::open_store,
};

const STORE_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn run_check_command(source: &ConfigSource) -> CommandResult {
    let LoadedConfig { config, diagnostics } = source.load_config(LoadScope::Full);
    for diagnostic in &diagnostics {
        print_line(diagnostic)?;
    }
    let Some(config) = config else {
        let error_count = diagnostics.iter().filter(|diagnostic| !diagnostic.is_warning).count();
        print_line(format!("Found {}.", format_count(error_count, "error")))?;
        return Ok(ExitCode::FAILURE);
    };
    for server in config.servers.values().filter(|server| server.enabled) {
        if let Some(Ok(rules)) = server.as_stdio().and_then(|stdio| stdio.build_filesystem_rules())
        {
            let format_paths = |paths: &BTreeSet<PathBuf>| {
                paths.iter().map(|path| format!(", {}", path.display())).collect::<String>()
            };
            print_line(format!(
                "{} reads the system{}; it writes its instance directory{}{}; it connects to {}",
                server.name,
                format_paths(&rules.read),
                if server.uses_user_directory() { ", the user's directory" } else { "" },
                format_paths(&rules.write),
                describe_network(server)
            ))?;
        }
    }
    // An unreachable database does not make the config invalid.
    if let Ok(Ok(warnings)) = timeout(STORE_TIMEOUT, load_unmatched_patterns(&config)).await {
        for warning in warnings {
            print_line(format!("warning: {warning}"))?;
        }
    }
    let servers: Vec<_> = config
        .servers
        .values()
        .filter(|server| server.enabled)
        .map(|server| &*server.name)
        .collect();
    let names =
        if servers.is_empty() { String::new() } else { format!(" ({})", servers.join(", ")) };
    print_line(format!(
        "Valid under the {} profile: {}{names}.",
        config.profile.as_str(),
        format_count(servers.len(), "server")
    ))?;
    Ok(ExitCode::SUCCESS)
}

fn describe_network(server: &ServerConfig) -> String {
    let Some(NetworkRules { mode, destinations, .. }) =
        server.get_program().map(|program| &program.network)
    else {
        return String::new();
    };
    let defaults = match mode {
        NetworkMode::Any => return "any address".into(),
        NetworkMode::Public => "public addresses, its own listeners",
        NetworkMode::None => "its own listeners",
    };
    let listed: String = destinations.iter().map(|pattern| format!(", {pattern}")).collect();
    // A destination can come from a secret in `args` or `env`.
    format!("{defaults}{}", server.redactor.redact_diagnostic(&listed))
}

/// Does not create the store if it is missing.
async fn load_unmatched_patterns(config: &Config) -> anyhow::Result<Vec<String>> {
    if config.get_store_location().is_missing_file() {
        return Ok(Vec::new());
    }
    let store = open_store(config).await?;
    let status = StoredStatus::load(config, &store).await;
    store.close().await;
    Ok(status?.unmatched_patterns)
}
