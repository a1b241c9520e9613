//! `gateway import`

use std::{path::PathBuf, process::ExitCode};

use anyhow::Context;
use gateway_admin::{ClientKind, ImportedServer, find_claude_settings_files, import_servers};

use super::{
    CommandResult,
    output::{format_count, print_line},
};
use crate::config::{ConfigAppender, ConfigSource, read_text};

#[derive(clap::Args)]
pub struct ImportArgs {
    /// The client's config file
    file: PathBuf,
    /// The client that the file belongs to [default: detected from its name and keys]
    #[arg(long, ignore_case = true)]
    client: Option<ClientKind>,
    /// Print the new tables, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run_import_command(source: &ConfigSource, args: &ImportArgs) -> CommandResult {
    let read_servers =
        || anyhow::Ok(import_servers(&args.file, &read_text(&args.file)?, args.client)?);
    let (client, servers) = read_servers().with_context(|| args.file.display().to_string())?;
    eprintln!(
        "Reading {} as {}'s config{}.",
        args.file.display(),
        client.get_display_name(),
        if args.client.is_none() { " (--client overrides this)" } else { "" }
    );
    for path in find_claude_settings_files(&args.file) {
        eprintln!(
            "warning: {} may deny tools of these servers, and was not read. Copy its rules to `exclude_tools` and `confirm`.",
            path.display()
        );
    }

    let mut appender = ConfigAppender::open(source, "")?;
    for ImportedServer { original_name, name, table, warnings, required_variables } in servers {
        let state = if table.as_ref().is_some_and(|table| table["enabled"] == false) {
            ", turned off"
        } else {
            ""
        };
        let outcome = match table
            .map(|table| appender.add_server(&name, table, &warnings, required_variables))
            .transpose()?
        {
            None => "skipped".into(),
            Some(None) => "is there already".into(),
            Some(Some(name)) => format!("added as `{name}`{state}"),
        };
        eprintln!("\n{}: {outcome}", original_name.escape_debug());
        for warning in &warnings {
            eprintln!("  - {warning}");
        }
    }
    apply_config_changes(appender, args.dry_run)
}

pub fn apply_config_changes(appender: ConfigAppender, dry_run: bool) -> CommandResult {
    if dry_run {
        print_line(appender.appended_text.trim())?;
    } else if appender.added_count > 0 {
        appender.write_config()?;
    }
    eprintln!(
        "\n{} {} to {}.",
        if dry_run { "Would add" } else { "Added" },
        format_count(appender.added_count, "server"),
        appender.config_path.display()
    );
    if !appender.unset_variables.is_empty() {
        eprintln!(
            "Set these variables where the gateway runs: {}",
            Vec::from_iter(appender.unset_variables).join(", ")
        );
    }
    Ok(ExitCode::SUCCESS)
}
