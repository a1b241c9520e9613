//! `gateway publish`

use std::path::PathBuf;

use anyhow::Context;
use gateway_core::{
    RawObject,
    audit::{AuditEntry, AuditOutcome},
    catalog::Catalog,
    fingerprint::{Fingerprint, FingerprintKey},
    registry::{CatalogQueries, KnownTool, KnownToolQueries},
};

use super::{CommandResult, output::format_count, with_store};
use crate::config::{ConfigSource, LoadScope, read_text};

#[derive(clap::Args)]
pub struct PublishArgs {
    /// A server that each user connects
    server: String,
    /// Publish the tools that this user's credential lists
    #[arg(long, default_value = "admin")]
    user: String,
    /// Publish the tools of this saved `tools/list` result
    #[arg(long, conflicts_with = "user")]
    file: Option<PathBuf>,
    /// Publish none
    #[arg(long, conflicts_with_all = ["user", "file"])]
    withdraw: bool,
}

pub async fn run_publish_command(source: &ConfigSource, args: PublishArgs) -> CommandResult {
    with_store(source, LoadScope::Full, async |service| {
        let server = service
            .settings
            .servers
            .get(&args.server)
            .filter(|server| server.requires_user_credential());
        let server = server.context("no server of this name takes personal credentials")?;
        let key =
            FingerprintKey::load_or_create(&service.settings.secret_key_source, &service.store)
                .await?;
        let fingerprint = Fingerprint::new(server, Some(&key));
        let name = &args.server;
        let text = match &args.file {
            _ if args.withdraw => None,
            Some(file) => Some(read_text(file).with_context(|| file.display().to_string())?),
            None => {
                let stored_catalog = service
                    .store
                    .get_catalog(name, &fingerprint, Some(&service.get_user(&args.user).await?.id))
                    .await?;
                Some(stored_catalog.with_context(|| {
                    format!(
                        "{} has not connected `{name}`; name somebody who has with --user",
                        args.user
                    )
                })?)
            }
        };
        // Publish only tools: resources, prompts and instructions may reveal that user's data.
        let parse_tools = |text| {
            let full_catalog = Catalog::parse(text)?;
            Catalog::new(
                RawObject::new(),
                full_catalog.protocol_version,
                full_catalog.tools.iter().map(|tool| tool.definition.to_json()).collect(),
                RawObject::new(),
            )
        };
        let catalog = text.map(parse_tools).transpose().map_err(anyhow::Error::msg)?;
        // Publishing a tool also approves it.
        if let Some(catalog) = &catalog {
            let tools: Vec<_> =
                catalog.tools.iter().map(|tool| KnownTool::from_tool(tool)).collect();
            service.store.record_tools(name, &tools).await?;
            service
                .store
                .approve_tools(name, &tools.into_iter().map(|tool| tool.digest).collect::<Vec<_>>())
                .await?;
        }
        service
            .store
            .save_catalog(name, &fingerprint, None, catalog.as_ref().map(Catalog::get_document))
            .await?;
        let tools = format_count(catalog.map_or(0, |catalog| catalog.tools.len()), "tool");
        eprintln!("Published {tools} of {name}.");
        service
            .record_audit_entry(
                AuditEntry {
                    server: name.into(),
                    ..AuditEntry::new("catalog.publish", AuditOutcome::Ok)
                }
                .with_detail(tools),
            )
            .await?;
        Ok(())
    })
    .await
}
