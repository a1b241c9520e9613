//! `gateway status`. It reads the store, and starts nothing.

use std::{collections::HashMap, process::ExitCode};

use anyhow::Context;
use gateway_admin::{escape_nonprintable, find_unmatched_patterns, list_node_statuses};
use gateway_auth::UserQueries;
use gateway_core::registry::{InstanceStatus, KnownToolQueries, ServerStatus};
use gateway_store::Store;
use serde_json::json;

use super::{
    CommandResult, load_config,
    output::{format_count, format_timestamp, print_line, print_table},
};
use crate::{
    config::{Config, ConfigSource, LoadScope},
    gateway::{load_stored_snapshot, open_store},
};

#[derive(clap::Args)]
pub struct StatusArgs {
    /// Print it as JSON
    #[arg(long)]
    json: bool,
}

/// The status of a config according to the stored catalogs, for when no gateway is running.
pub struct StoredStatus {
    servers: Vec<ServerStatus>,
    pub unmatched_patterns: Vec<String>,
}

impl StoredStatus {
    pub async fn load(config: &Config, store: &Store) -> anyhow::Result<Self> {
        let snapshot = load_stored_snapshot(config, store).await?;
        Ok(Self {
            servers: snapshot.entries().iter().map(ServerStatus::from).collect(),
            unmatched_patterns: find_unmatched_patterns(
                &config.build_admin_settings(),
                &snapshot,
                store,
            )
            .await,
        })
    }
}

pub async fn run_status_command(source: &ConfigSource, args: StatusArgs) -> CommandResult {
    let config = load_config(source, LoadScope::BestEffort, "error")?;
    let store = open_store(&config).await?;
    let result = match args.json {
        true => print_json(&store).await,
        false => print_text(source, &config, &store).await,
    };
    store.close().await;
    result.map(|()| ExitCode::SUCCESS)
}

async fn print_json(store: &Store) -> anyhow::Result<()> {
    let nodes = list_node_statuses(store).await?;
    let changes = store.list_tool_changes().await?;
    let changes = changes
        .iter()
        .map(|change| json!({ "server": change.server, "tool": change.current.name, "change": change.get_kind() }));
    Ok(print_line(json!({ "gateways": nodes, "changed_tools": changes.collect::<Vec<_>>() }))?)
}

async fn print_text(source: &ConfigSource, config: &Config, store: &Store) -> anyhow::Result<()> {
    let nodes = list_node_statuses(store).await?;
    let changes = store.list_tool_changes().await?;
    let users = store.list_users().await?.into_iter();
    let users = users.map(|user| (user.id.as_str().to_owned(), user.name)).collect();

    print_line(format!("Store: {}", config.get_store_location()))?;
    if nodes.is_empty() {
        print_line("No gateway is running on this store.\n")?;
        let full_config = (source.load_config(LoadScope::Full).config)
            .context("the config has errors, which `gateway check` lists")?;
        let status = StoredStatus::load(&full_config, store).await?;
        print_servers(&status.servers, &users)?;
        print_warnings(&status.unmatched_patterns)?;
    }
    for node in nodes {
        let started_at = format_timestamp(node.started_at);
        let tasks = format_count(node.running_tasks, "task");
        print_line(format!(
            "\nGateway at {}, process {}, up since {started_at}, running {tasks}\n",
            node.address, node.pid
        ))?;
        if let Some(reason) = &node.reload_error {
            print_line(format!("The latest edit of the config is not in force:\n{reason}\n"))?;
        }
        print_servers(&node.servers, &users)?;
        print_warnings(&node.unmatched_patterns)?;
    }
    for changes in changes.chunk_by(|a, b| a.server == b.server) {
        let descriptions: Vec<_> = changes
            .iter()
            .map(|change| {
                format!("{} ({})", escape_nonprintable(&change.current.name), change.get_kind())
            })
            .collect();
        let server = &changes[0].server;
        let tool_list = descriptions.join(", ");
        print_line(format!(
            "\n{server}: its tools have changed: {tool_list:.1000}\n    See `gateway approve {server} --dry-run`."
        ))?;
    }
    Ok(())
}

fn print_warnings(warnings: &[String]) -> std::io::Result<()> {
    for warning in warnings {
        print_line(format!("\nwarning: {warning}"))?;
    }
    Ok(())
}

fn print_servers(servers: &[ServerStatus], users: &HashMap<String, String>) -> std::io::Result<()> {
    let format_instance = |instance: &InstanceStatus| {
        let pid = instance.pid.map_or_default(|pid| format!(" (process {pid})"));
        format!(
            "{}{pid}",
            instance.user.as_ref().and_then(|user| users.get(user)).unwrap_or(&instance.name)
        )
    };
    let format_row = |server: &ServerStatus| {
        let instances: Vec<_> = server.instances.iter().map(format_instance).collect();
        let format_optional = |value: Option<String>| value.unwrap_or_else(|| "-".into());
        let tools = format_optional(
            server
                .tools
                .map(|tools| tools.to_string())
                .or(server.is_personal.then(|| "personal".into())),
        );
        [
            server.name.clone(),
            server.state.as_str().into(),
            tools,
            format_optional(server.revision.clone()),
            instances.join(", "),
        ]
    };
    print_table(
        ["SERVER", "STATE", "TOOLS", "PROTOCOL", "INSTANCES"],
        servers.iter().map(format_row),
    )?;
    for server in servers {
        for message in &server.problems {
            print_line(format!("\n{}: {}", server.name, message.replace('\n', "\n    ")))?;
        }
    }
    Ok(())
}
