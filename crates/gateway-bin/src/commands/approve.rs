//! `gateway approve`

use gateway_admin::{DefinitionDiff, diff_tool_definitions, escape_nonprintable};
use gateway_core::registry::KnownToolQueries;

use super::{
    CommandResult,
    output::{format_count, format_timestamp, print_line},
    with_store,
};
use crate::config::{ConfigSource, LoadScope};

#[derive(clap::Args)]
pub struct ApproveArgs {
    server: String,
    /// Only these tools, by their upstream names [default: all that have changed]
    tools: Vec<String>,
    /// Only show the changes
    #[arg(long)]
    dry_run: bool,
}

pub async fn run_approve_command(source: &ConfigSource, args: ApproveArgs) -> CommandResult {
    with_store(source, LoadScope::WithoutServers, async |service| {
        let mut changes = service.store.list_tool_changes().await?;
        changes.retain(|change| {
            change.server == args.server
                && (args.tools.is_empty() || args.tools.contains(&change.current.name))
        });
        anyhow::ensure!(
            !changes.is_empty() || args.dry_run,
            "no such change of `{}` is waiting; `gateway status` lists them",
            args.server
        );
        for change in &changes {
            print_line(format!(
                "{}: {}, seen {}",
                escape_nonprintable(&change.current.name),
                change.get_kind(),
                format_timestamp(change.detected_at)
            ))?;
            for DefinitionDiff { path, old_value, new_value } in diff_tool_definitions(change) {
                if let Some(text) = old_value {
                    print_line(format!("  - {path} {text}"))?;
                }
                if let Some(text) = new_value {
                    print_line(format!("  + {path} {text}"))?;
                }
            }
        }
        if !args.dry_run {
            let digests: Vec<_> = changes.into_iter().map(|change| change.current.digest).collect();
            service.approve_tool_changes(&args.server, &digests).await?;
            eprintln!("Approved {}.", format_count(digests.len(), "change"));
        }
        Ok(())
    })
    .await
}
