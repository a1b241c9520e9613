//! `gateway audit`

use std::io::{self, BufWriter, Write};

use gateway_admin::{AuditFilter, AuditReader, parse_timestamp_ms};
use gateway_base::time::format_rfc3339;
use gateway_core::{RawObject, audit::AuditEntry};

use super::{
    CommandResult,
    output::{format_timestamp, print_table},
    with_store,
};
use crate::config::{ConfigSource, LoadScope};

const DEFAULT_ROW_LIMIT: usize = 100;
const CSV_COLUMNS: [&str; 17] = [
    "at",
    "event",
    "outcome",
    "user",
    "key",
    "client",
    "address",
    "server",
    "target",
    "task",
    "micros",
    "bytes_in",
    "bytes_out",
    "detail",
    "arguments",
    "result",
    "script",
];

#[derive(clap::Args)]
pub struct AuditArgs {
    #[arg(long)]
    user: Option<String>,
    #[arg(long, value_name = "KEY_ID")]
    key: Option<String>,
    /// A method, such as tools/call, or an admin action, such as key.create
    #[arg(long)]
    event: Option<String>,
    #[arg(long)]
    server: Option<String>,
    /// A tool's upstream name, or the target of an admin action
    #[arg(long, visible_alias = "target")]
    tool: Option<String>,
    #[arg(long, value_name = "ID")]
    task: Option<String>,
    /// A script and the calls that it made
    #[arg(long, value_name = "ID")]
    script: Option<String>,
    #[arg(long, value_parser = ["ok", "tool_error", "error", "not_run", "unknown", "cancelled", "task", "refused", "held", "lost"])]
    outcome: Option<String>,
    /// A date, a timestamp, or how long ago, such as 12h
    #[arg(long, value_name = "WHEN", value_parser = parse_timestamp_ms)]
    since: Option<i64>,
    #[arg(long, value_name = "WHEN", value_parser = parse_timestamp_ms)]
    until: Option<i64>,
    /// Only the newest N [default: 100 in a table, and all in an export]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    #[arg(long, value_enum, default_value = "table", ignore_case = true)]
    format: AuditOutputFormat,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum AuditOutputFormat {
    Table,
    Jsonl,
    Csv,
}

pub async fn run_audit_command(source: &ConfigSource, args: AuditArgs) -> CommandResult {
    with_store(source, LoadScope::BestEffort, async |service| {
        let user = match &args.user {
            Some(name) => Some(service.get_user(name).await?),
            None => None,
        };
        let filter = AuditFilter {
            user,
            key: args.key.unwrap_or_default(),
            event: args.event.unwrap_or_default(),
            server: args.server.unwrap_or_default(),
            target: args.tool.unwrap_or_default(),
            task: args.task.unwrap_or_default(),
            script: args.script.unwrap_or_default(),
            outcome: args.outcome.unwrap_or_default(),
            since: args.since,
            until: args.until,
        };
        let reader = AuditReader::new(service.store.clone(), filter);
        match args.format {
            AuditOutputFormat::Table => Ok(print_audit_table(
                reader.read_entries(args.limit.unwrap_or(DEFAULT_ROW_LIMIT)).await?,
            )?),
            format => export_entries(reader, format, args.limit.unwrap_or(usize::MAX)).await,
        }
    })
    .await
}

/// Oldest first, so that the latest is next to the prompt.
fn print_audit_table(entries: Vec<AuditEntry<'_>>) -> io::Result<()> {
    let rows = entries.into_iter().rev().map(|entry| {
        let target_parts: Vec<_> =
            [&*entry.server, &entry.target].into_iter().filter(|part| !part.is_empty()).collect();
        let duration_ms = if entry.micros > 0 {
            format!("{:.1}", entry.micros as f64 / 1000.0)
        } else {
            String::new()
        };
        let target = format!("{:.80}", target_parts.join("/"));
        let address = entry.address.map_or_default(|address| address.to_string());
        [
            format_timestamp(entry.at),
            entry.user.into(),
            address,
            entry.event.into(),
            target,
            entry.outcome.as_str().into(),
            duration_ms,
            entry.detail.into(),
        ]
    });
    print_table(["TIME", "USER", "FROM", "EVENT", "TARGET", "OUTCOME", "MS", "DETAIL"], rows)
}

async fn export_entries(
    mut reader: AuditReader,
    format: AuditOutputFormat,
    mut limit: usize,
) -> anyhow::Result<()> {
    let mut jsonl_writer = BufWriter::new(io::stdout());
    let mut csv_writer = csv::Writer::from_writer(io::stdout());
    // `main` recognizes a closed pipe only as a bare `io::Error`.
    let to_io_error = |error: csv::Error| match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        _ => io::Error::other("a row could not be written"),
    };
    if format == AuditOutputFormat::Csv {
        csv_writer.write_record(CSV_COLUMNS).map_err(to_io_error)?;
    }
    while limit > 0
        && let Some(mut entries) = reader.next().await?
    {
        entries.truncate(limit);
        limit -= entries.len();
        for entry in entries
            .iter()
            .map(|entry| RawObject::from_value(entry).with_member("at", format_rfc3339(entry.at)))
        {
            match format {
                AuditOutputFormat::Csv => csv_writer
                    .write_record(CSV_COLUMNS.map(|column| format_csv_cell(&entry, column)))
                    .map_err(to_io_error)?,
                _ => writeln!(jsonl_writer, "{}", entry.to_json().as_text())?,
            }
        }
    }
    Ok(jsonl_writer.flush().and(csv_writer.flush())?)
}

/// Escapes a cell that a spreadsheet would evaluate as a formula.
fn format_csv_cell(entry: &RawObject, column: &str) -> String {
    let text =
        entry.get(column).map_or_default(|value| value.as_str().unwrap_or(value.as_text().into()));
    let is_formula =
        text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']);
    if is_formula { format!("'{text}") } else { text.into() }
}
