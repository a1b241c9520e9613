//! Creates the transport that a server's config selects.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use gateway_base::Secret;
use gateway_net::EndpointError;
use gateway_protocol::call::CallError;
use gateway_transport::{
    FallbackTransport, HttpOptions, LegacySseTransport, McpHttpClient, StreamableHttpTransport,
    TokenProvider, Transport,
};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::{ConnectionState, StartOptions, stdio::StdioTransport};
use crate::{
    credentials::CredentialProvider,
    server::{HttpConfig, HttpTransport, UpstreamConfig},
};

/// Opens transports. Tests replace [`DefaultConnector`] with in-memory servers.
pub trait Connector: Send + Sync + 'static {
    /// The error is the cause of an [`super::OpenError::Failed`].
    fn open_transport<'a>(
        &'a self,
        options: &'a StartOptions,
        state: Arc<ConnectionState>,
    ) -> BoxFuture<'a, Result<Box<dyn Transport>, String>>;
}

pub struct DefaultConnector;

impl Connector for DefaultConnector {
    fn open_transport<'a>(
        &'a self,
        options: &'a StartOptions,
        state: Arc<ConnectionState>,
    ) -> BoxFuture<'a, Result<Box<dyn Transport>, String>> {
        Box::pin(async move {
            match &options.server.upstream {
                UpstreamConfig::Http(config) => open_http_transport(config, options, state).await,
                UpstreamConfig::Stdio(config) => {
                    Ok(Box::new(StdioTransport::open(config, options, state).await?) as _)
                }
            }
        })
    }
}

async fn open_http_transport(
    config: &HttpConfig,
    options: &StartOptions,
    state: Arc<ConnectionState>,
) -> Result<Box<dyn Transport>, String> {
    let client = Arc::new(open_http_client(config, options)?);
    Ok(match config.transport {
        HttpTransport::Auto if !options.prefers_legacy => {
            Box::new(FallbackTransport::new(client, state))
        }
        HttpTransport::Auto | HttpTransport::Http => {
            Box::new(StreamableHttpTransport::new(client, state))
        }
        HttpTransport::Sse => {
            let transport = LegacySseTransport::open(client, state).await;
            Box::new(transport.map_err(|error| error.to_string())?)
        }
    })
}

fn open_http_client(config: &HttpConfig, options: &StartOptions) -> Result<McpHttpClient, String> {
    let server = &options.server;
    let url = config.url.expose().parse().map_err(|_| EndpointError::InvalidUrl.to_string())?;
    let mut headers = HeaderMap::new();
    for (name, value) in &config.headers {
        let format_error = || format!("its header `{name}` is not valid");
        let mut value = HeaderValue::from_str(value.expose()).map_err(|_| format_error())?;
        value.set_sensitive(true);
        headers.insert(HeaderName::try_from(name).map_err(|_| format_error())?, value);
    }
    let client = McpHttpClient::open(HttpOptions {
        url,
        headers,
        ca_file: config.ca_file.as_deref(),
        token_provider: options.credential_provider.clone().map(|provider| Box::new(provider) as _),
        max_message_bytes: server.max_message_bytes,
    });
    client.map_err(|error| error.to_string())
}

impl TokenProvider for CredentialProvider {
    fn get_token<'a>(
        &'a self,
        rejected_token: Option<&'a Secret>,
    ) -> BoxFuture<'a, Result<Option<Secret>, CallError>> {
        Box::pin(async move { Ok(self.get_access_token(rejected_token).await?) })
    }

    fn get_reconnect_hint(&self) -> Option<String> {
        self.format_reconnect_hint()
    }
}
