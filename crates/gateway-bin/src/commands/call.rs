//! `gateway call`

use std::{io::Read, process::ExitCode};

use anyhow::{Context, anyhow, ensure};
use gateway_core::{CallError, CallOrigin, RawObject, ToolInvoker};
use gateway_protocol::MAX_REQUEST_DEPTH;

use super::{CommandResult, output::print_line, with_gateway};
use crate::config::{ConfigSource, LoadScope};

#[derive(clap::Args)]
pub struct CallArgs {
    /// The tool's name, such as mcp__time__get_current_time
    name: String,
    /// Its arguments as a JSON object, or - to read them from standard input
    #[arg(default_value = "{}", value_name = "JSON")]
    arguments: String,
}

/// The call stays synchronous, because a task would end with this process.
pub async fn run_call_command(source: &ConfigSource, args: CallArgs) -> CommandResult {
    with_gateway(source, LoadScope::Full, async |gateway, caller| {
        let max_bytes = gateway.config.load().max_message_bytes.get();
        let text = match args.arguments.as_str() {
            "-" => std::io::read_to_string(std::io::stdin().take(max_bytes as u64 + 1))
                .context("standard input")?,
            _ => args.arguments,
        };
        ensure!(
            text.len() <= max_bytes,
            "the arguments are larger than `max_message_bytes` ({max_bytes})"
        );
        let arguments =
            RawObject::parse(text.trim_start_matches('\u{feff}').to_owned(), MAX_REQUEST_DEPTH)
                .context("the arguments")?;

        let result = gateway
            .pipeline
            .invoke_tool(caller, &args.name, arguments, CallOrigin::Person)
            .into_result()
            .await
            .or_else(CallError::into_tool_result)
            .map_err(|error| anyhow!("{error}"))?;
        print_line(result.to_json().as_text())?;
        Ok(if result.is_true("isError") { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    })
    .await
}
