//! `gateway serve`

use std::{net::SocketAddr, process::ExitCode};

use anyhow::Context;
use gateway_auth::{AdminKeySource, Authenticator};
use serde_json::json;
use tokio::net::TcpListener;

use super::{CommandResult, load_config, output::print_line};
use crate::{
    config::{Config, ConfigSource, LoadScope, Profile},
    descriptors::raise_open_file_limit,
    front::http::{build_http_server, open_authenticator},
    gateway::{Gateway, ProcessRole},
    reload, signals,
};

#[derive(clap::Args)]
pub struct ServeArgs {
    /// The address to listen on [default: 127.0.0.1:8080, or 0.0.0.0:8080 under the web profile]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
}

pub async fn run_serve_command(mut source: ConfigSource, args: ServeArgs) -> CommandResult {
    source.listen = args.listen;
    let config = load_config(&source, LoadScope::Full, "info")?;
    let shutdown_signal = signals::listen_for_shutdown_signal()?;
    raise_open_file_limit();
    // Bind before creating the admin key: it is shown only once, so no later step may fail.
    let listener = TcpListener::bind(config.listen).await;
    let listener = listener.with_context(|| {
        format!("could not listen on {}; choose another address with --listen", config.listen)
    })?;
    let address = listener.local_addr()?;

    let gateway = Gateway::new(config, ProcessRole::Gateway).await?;
    gateway.address.get_or_init(|| address);
    let config = gateway.config.load_full();
    gateway.credentials.settings.store(gateway.build_credential_settings(&config));
    let authenticator = match config.profile {
        Profile::Web => Some(open_authenticator(&gateway).await?),
        Profile::Local => None,
    };
    let http_server = build_http_server(&gateway, authenticator.clone(), address).await?;
    gateway.start_background_tasks().await?;
    reload::spawn_config_watcher(gateway.clone(), source.clone())?;
    let url = config.get_endpoint_url(address);
    print_startup_banner(&source, &config, &url, authenticator.as_deref()).await?;
    tracing::info!(%address, profile = config.profile.as_str(), servers = config.servers.len(), "listening");
    gateway.start_status_publisher(url);
    let server = tokio::spawn(http_server.serve(listener));

    shutdown_signal.await;
    tracing::info!("stopping");
    gateway.drain_and_shut_down(server).await;
    Ok(ExitCode::SUCCESS)
}

async fn print_startup_banner(
    source: &ConfigSource,
    config: &Config,
    url: &str,
    authenticator: Option<&Authenticator>,
) -> anyhow::Result<()> {
    let mut lines = vec![
        format!("  URL        {url}"),
        format!("  Admin      {}admin", url.trim_end_matches("mcp")),
    ];
    let mut entry = json!({ "type": "http", "url": url });
    if let Some(authenticator) = authenticator {
        let created_key = authenticator.create_initial_admin_key().await?;
        lines.push(match &created_key {
            Some(key) => format!(
                "  Admin key  {key}\n             It is shown only this once. Keep it safe."
            ),
            None if matches!(
                authenticator.get_admin_key_source(),
                AdminKeySource::FromEnvironment { .. }
            ) =>
            {
                "  Admin key  from GATEWAY_ADMIN_KEY".into()
            }
            None => {
                "  Admin key  as shown at the first start; `gateway key create admin` makes another"
                    .into()
            }
        });
        let key = created_key.unwrap_or_else(|| "<your key>".into());
        entry["headers"] = json!({ "Authorization": format!("Bearer {key}") });
    }
    lines.extend([
        format!("  Config     {}", source.get_display_name()),
        format!("  Store      {}", config.get_store_location()),
    ]);
    let snippet = json!({ "mcpServers": { "gateway": entry } });
    Ok(print_line(format!(
        "The gateway is running.\n\n{}\n\nPaste this into your MCP client's config:\n\n{snippet:#}\n",
        lines.join("\n")
    ))?)
}
