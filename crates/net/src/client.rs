//! reqwest clients with the shared TLS configuration.

use std::path::Path;

use reqwest::{Client, ClientBuilder};
use rustls::ClientConfig;

use crate::{ClientError, USER_AGENT, describe_error, tls::TrustedRoots};

/// Pass the configured builder to [`build_client`] or [`build_http1_client`].
pub fn create_client_builder() -> ClientBuilder {
    Client::builder().user_agent(USER_AGENT)
}

/// Blocks while it reads the system's certificate authorities.
pub fn build_client(builder: ClientBuilder) -> Result<Client, ClientError> {
    build_client_with_ca_file(builder, None)
}

/// Like [`build_client`], for connections that are upgraded to another protocol.
pub fn build_http1_client(builder: ClientBuilder) -> Result<Client, ClientError> {
    let tls_configs = TrustedRoots::default().into_tls_configs()?;
    build_with_tls_config(builder.http1_only(), tls_configs.http1_only)
}

pub(crate) fn build_client_with_ca_file(
    builder: ClientBuilder,
    ca_file: Option<&Path>,
) -> Result<Client, ClientError> {
    let tls_configs = TrustedRoots::load(ca_file)?.into_tls_configs()?;
    build_with_tls_config(builder, tls_configs.http2)
}

fn build_with_tls_config(
    builder: ClientBuilder,
    tls_config: ClientConfig,
) -> Result<Client, ClientError> {
    let client = builder.tls_backend_preconfigured(tls_config).build();
    client.map_err(|error| ClientError::Builder(describe_error(error)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// reqwest downcasts the configuration at run time, which fails if it links another rustls.
    #[test]
    fn reqwest_accepts_shared_tls_config() {
        build_client(create_client_builder()).unwrap();
        build_http1_client(create_client_builder()).unwrap();
    }
}
