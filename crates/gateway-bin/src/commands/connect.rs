//! `gateway connect`

use std::process::ExitCode;

use gateway_admin::{ClientKind, render_config_snippet};

use super::{CommandResult, load_config, normalize_endpoint_url, output::print_line};
use crate::config::{ConfigSource, LoadScope, Profile};

#[derive(clap::Args)]
pub struct ConnectArgs {
    #[arg(ignore_case = true)]
    client: ClientKind,
    /// The gateway's MCP endpoint [default: from `public_url` or `listen`]
    #[arg(long)]
    url: Option<url::Url>,
}

pub fn run_connect_command(source: &ConfigSource, args: ConnectArgs) -> CommandResult {
    let config = load_config(source, LoadScope::WithoutServers, "error")?;
    // A remote gateway requires authentication.
    let requires_key =
        config.profile == Profile::Web || args.url.is_some() || config.public_url.is_some();
    let url = match args.url {
        Some(url) => normalize_endpoint_url(url).into(),
        None => config.get_endpoint_url(config.listen),
    };
    let snippet = render_config_snippet(args.client, &url, requires_key);
    eprintln!("Add this to {}:\n", args.client.get_config_path());
    print_line(&snippet)?;
    if requires_key {
        let instruction = if snippet.contains("<your key>") {
            "Put your key in place of <your key>"
        } else {
            "Set GATEWAY_KEY to your key where the client runs"
        };
        eprintln!("\n{instruction}. `gateway key create USER` makes one.");
    }
    Ok(ExitCode::SUCCESS)
}
