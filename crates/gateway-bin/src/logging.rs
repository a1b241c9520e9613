//! Logs go to standard error or a file, so that standard output holds only a command's result.

use std::{fs::File, io::IsTerminal};

use anyhow::Context;
use parking_lot::Mutex;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{EnvFilter, fmt::writer::BoxMakeWriter};

use crate::config::{Config, LogFormat, Profile};

/// Further lines are dropped while the log file's volume is this far behind.
const MAX_QUEUED_LINES: usize = 8192;

/// Stops the thread that writes the log file when it is dropped.
static FILE_WRITER_GUARD: Mutex<Option<WorkerGuard>> = Mutex::new(None);

/// `RUST_LOG` overrides the level. Libraries' own logs stay off, since they may print addresses,
/// except for the report of a failed export.
pub fn init_logging(config: &Config, default_level: &str) -> anyhow::Result<()> {
    let level = config.log_level.map_or(default_level, |level| level.as_str());
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| EnvFilter::new(format!("gateway={level},opentelemetry_sdk=error")));
    let is_terminal = config.log_file.is_none() && std::io::stderr().is_terminal();
    let writer = match &config.log_file {
        Some(path) => {
            let file =
                File::options().create(true).append(true).open(path).context("`log_file`")?;
            let (writer, guard) =
                NonBlockingBuilder::default().buffered_lines_limit(MAX_QUEUED_LINES).finish(file);
            *FILE_WRITER_GUARD.lock() = Some(guard);
            BoxMakeWriter::new(writer)
        }
        None => BoxMakeWriter::new(std::io::stderr),
    };
    let subscriber =
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(writer).with_target(false);
    let defaults_to_json = config.profile == Profile::Web && !is_terminal;
    match config.log_format.unwrap_or(if defaults_to_json {
        LogFormat::Json
    } else {
        LogFormat::Text
    }) {
        LogFormat::Json => subscriber.json().flatten_event(true).init(),
        LogFormat::Text => subscriber.with_ansi(is_terminal).init(),
    }
    Ok(())
}

/// Writes the queued lines to the log file. Call it last.
pub fn flush_log_file() {
    drop(FILE_WRITER_GUARD.lock().take());
}
