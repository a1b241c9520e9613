//! `gateway backup` and `gateway restore`

use std::{
    fs::File,
    io::{self, BufReader, BufWriter, IsTerminal},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, ensure};
use gateway_admin::{BackupSummary, RestoreScope, restore_archive, write_archive};
use gateway_core::{
    audit::{AuditEntry, AuditOutcome},
    credentials::SECRET_KEY_ENV_VAR,
};

use super::{CommandResult, load_config, open_admin_service, output::format_count};
use crate::{
    config::{Config, ConfigSource, LoadScope},
    gateway::open_store,
};

#[derive(clap::Args)]
pub struct BackupArgs {
    /// The archive to create, or - for standard output
    file: PathBuf,
}

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// The archive, or - for standard input
    file: PathBuf,
    /// Do not restore the instance directories, as when moving to PostgreSQL
    #[arg(long)]
    store_only: bool,
}

pub async fn run_backup_command(
    source: &ConfigSource,
    BackupArgs { file }: BackupArgs,
) -> CommandResult {
    let config = load_config(source, LoadScope::WithoutServers, "error")?;
    ensure!(
        !config.get_store_location().is_missing_file(),
        "there is no store at {}",
        config.get_store_location()
    );
    let store = open_store(&config).await?;
    let store_location = config.get_store_location();
    let instances_directory = config.build_process_settings().get_instances_directory();
    let summary = if file == Path::new("-") {
        ensure!(
            !io::stdout().is_terminal(),
            "standard output is a terminal; redirect it to a file"
        );
        // `main` treats only a bare `io::Error` for a closed pipe as success.
        let result = write_archive(
            &store,
            &store_location,
            &instances_directory,
            BufWriter::new(io::stdout()),
        )
        .await;
        result.context("the archive is incomplete")?
    } else {
        ensure!(!file.exists(), "{} exists", file.display());
        // The file is renamed only when it is complete, and only its owner can read it.
        let output_directory = std::path::absolute(&file)?.with_file_name("");
        let temporary_file = tempfile::NamedTempFile::new_in(&output_directory)
            .with_context(|| output_directory.display().to_string())?;
        let summary = write_archive(
            &store,
            &store_location,
            &instances_directory,
            BufWriter::new(temporary_file.as_file()),
        )
        .await?;
        temporary_file.as_file().sync_all()?;
        temporary_file.persist_noclobber(&file)?;
        summary
    };
    store.close().await;
    report_summary(config, "backup", "Saved", summary).await
}

pub async fn run_restore_command(
    source: &ConfigSource,
    RestoreArgs { file, store_only }: RestoreArgs,
) -> CommandResult {
    let config = load_config(source, LoadScope::WithoutServers, "error")?;
    let input: Box<dyn io::Read> = match file == Path::new("-") {
        true => Box::new(io::stdin()),
        false => Box::new(File::open(&file).with_context(|| file.display().to_string())?),
    };
    let scope = if store_only { RestoreScope::StoreOnly } else { RestoreScope::StoreAndFiles };
    let instances_directory = config.build_process_settings().get_instances_directory();
    let summary = restore_archive(
        &config.get_store_location(),
        &instances_directory,
        BufReader::new(input),
        scope,
    )
    .await
    .context("nothing was restored")?;
    report_summary(config, "restore", "Restored", summary).await
}

async fn report_summary(
    config: Config,
    event: &str,
    verb: &str,
    summary: BackupSummary,
) -> CommandResult {
    let BackupSummary { row_count, file_count, omitted_paths, modified_paths } = summary;
    eprintln!(
        "Store: {}\n{verb} {} and {}.",
        config.get_store_location(),
        format_count(row_count, "row"),
        format_count(file_count, "file")
    );
    let key_path = config.get_secret_key_source().file;
    eprintln!(
        "A backup does not include the config or the secret key ({SECRET_KEY_ENV_VAR}, or else {}), without which its store cannot be used.",
        key_path.display()
    );
    let service = open_admin_service(config).await?;
    service.record_audit_entry(AuditEntry::new(event, AuditOutcome::Ok)).await?;
    service.store.close().await;
    for path in modified_paths {
        eprintln!(
            "warning: {path:?} changed while its directory was read, so its copy may be inconsistent"
        );
    }
    for path in &omitted_paths {
        eprintln!("error: the archive omits {path}");
    }
    Ok(if omitted_paths.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
