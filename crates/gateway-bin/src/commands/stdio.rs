//! `gateway stdio`

use std::process::ExitCode;

use gateway_base::generate_random_hex;
use gateway_core::caller::Principal;
use url::Url;

use super::{CommandResult, load_config, normalize_endpoint_url};
use crate::{
    config::{ConfigSource, LoadScope},
    front::stdio,
    gateway::{Gateway, ProcessRole},
    reload, signals, stdio_proxy,
};

#[derive(clap::Args)]
pub struct StdioArgs {
    /// Connect to the gateway at this MCP endpoint, with the key in GATEWAY_KEY, in place of running one
    #[arg(long)]
    url: Option<Url>,
    /// Share instances of servers with `isolation = "session"` with others of this name [default: with nobody]
    #[arg(long, value_name = "NAME")]
    workspace: Option<String>,
}

pub async fn run_stdio_command(source: ConfigSource, args: StdioArgs) -> CommandResult {
    let shutdown_signal = signals::listen_for_shutdown_signal()?;
    let workspace = args.workspace.unwrap_or_else(generate_random_hex::<12>);
    if let Some(url) = args.url.map(normalize_endpoint_url) {
        stdio_proxy::run_stdio_proxy(
            url,
            source.variables.get("GATEWAY_KEY").cloned(),
            &workspace,
            shutdown_signal,
        )
        .await?;
        return Ok(ExitCode::SUCCESS);
    }
    let gateway =
        Gateway::new(load_config(&source, LoadScope::Full, "info")?, ProcessRole::Gateway).await?;
    gateway.start_background_tasks().await?;
    reload::spawn_config_watcher(gateway.clone(), source)?;
    gateway.start_status_publisher("stdio".into());
    let exposure = gateway.config.load().exposure.into();
    stdio::serve_stdio(gateway, exposure, Principal::new_local_admin(), workspace, shutdown_signal)
        .await;
    Ok(ExitCode::SUCCESS)
}
