//! Requests to URLs that the operator did not supply, such as those in OAuth metadata.
//!
//! They reach a private network only if `private_networks` lists it. The client connects to exactly
//! the addresses that it checked, and follows no redirects.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use gateway_base::run_blocking;
use http::{Request, Response, StatusCode, header};
use reqwest::redirect;
use serde::de::DeserializeOwned;
use url::Url;

use gateway_base::is_public_address;

use crate::{
    BodyError, ClientError, NetworkPattern, client::build_client_with_ca_file,
    create_client_builder, describe_error, is_event_stream, read_body,
};

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BODY_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("it is not a URL")]
    InvalidUrl,
    #[error("the host `{0:.128}` cannot be resolved")]
    UnresolvedHost(String),
    #[error(
        "`{0:.128}` is on a private network, or lacks HTTPS; the operator can name it in \
         `private_networks`"
    )]
    ForbiddenHost(String),
    #[error(transparent)]
    Client(#[from] ClientError),
    /// The message contains no URL.
    #[error("{0}")]
    Transport(String),
    #[error("it did not answer within {} s", REQUEST_TIMEOUT.as_secs())]
    TimedOut,
    #[error("its response is incomplete, or larger than 1 MiB")]
    UnreadableBody,
    #[error("it answered HTTP {0}")]
    Status(StatusCode),
    #[error("its response is not the JSON that was expected")]
    UnexpectedJson,
}

impl From<reqwest::Error> for RequestError {
    fn from(error: reqwest::Error) -> Self {
        Self::Transport(describe_error(error))
    }
}

/// The cause is dropped, because reqwest's body errors contain the URL.
impl From<BodyError> for RequestError {
    fn from(_: BodyError) -> Self {
        Self::UnreadableBody
    }
}

#[derive(Clone, Default)]
pub struct RestrictedHttpClient {
    pub private_networks: Vec<NetworkPattern>,
    pub ca_file: Option<PathBuf>,
}

impl RestrictedHttpClient {
    /// Returns a client that may also reach the host of `url`, which must come from the config.
    pub fn with_trusted_host(&self, url: &str, ca_file: Option<&PathBuf>) -> Self {
        let mut private_networks = self.private_networks.clone();
        if let Ok(url) = Url::parse(url)
            && let Some(host) = url.host_str()
        {
            private_networks.push(NetworkPattern::Name(host.into()));
        }
        Self { private_networks, ca_file: ca_file.or(self.ca_file.as_ref()).cloned() }
    }

    pub async fn get_json<T: DeserializeOwned>(
        &self,
        url: &str,
        bearer_token: Option<&str>,
    ) -> Result<T, RequestError> {
        let mut request = Request::get(url).header(header::ACCEPT, "application/json");
        if let Some(token) = bearer_token {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        let request = request.body(Vec::new()).map_err(|_| RequestError::InvalidUrl)?;
        let response = self.send_request(request).await?;
        if !response.status().is_success() {
            return Err(RequestError::Status(response.status()));
        }
        serde_json::from_slice(response.body()).map_err(|_| RequestError::UnexpectedJson)
    }

    /// The body of an event stream is not read, since it may never end.
    pub async fn send_request(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Vec<u8>>, RequestError> {
        let response = self.execute_request(request.try_into()?);
        tokio::time::timeout(REQUEST_TIMEOUT, response).await.map_err(|_| RequestError::TimedOut)?
    }

    async fn execute_request(
        &self,
        request: reqwest::Request,
    ) -> Result<Response<Vec<u8>>, RequestError> {
        let addresses = self.resolve_allowed_addresses(request.url()).await?;
        let builder = create_client_builder()
            .redirect(redirect::Policy::none())
            .resolve_to_addrs(request.url().host_str().unwrap_or_default(), &addresses);
        let ca_file = self.ca_file.clone();
        let client =
            run_blocking(move || build_client_with_ca_file(builder, ca_file.as_deref())).await?;
        let response = Response::from(client.execute(request).await?);
        let mut buffered_response = Response::new(Vec::new());
        *buffered_response.status_mut() = response.status();
        *buffered_response.headers_mut() = response.headers().clone();
        if !is_event_stream(&response) {
            *buffered_response.body_mut() = read_body(response, MAX_BODY_BYTES).await?.into();
        }
        Ok(buffered_response)
    }

    async fn resolve_allowed_addresses(&self, url: &Url) -> Result<Vec<SocketAddr>, RequestError> {
        let host = url.host_str().unwrap_or_default();
        let port = url.port_or_known_default().unwrap_or(443);
        let is_trusted_host = self.private_networks.contains(&NetworkPattern::Name(host.into()));
        let resolved = match tokio::net::lookup_host(format!("{host}:{port}")).await {
            Ok(resolved) => resolved,
            // Behind a proxy, this machine may have no DNS.
            Err(_) if is_trusted_host => return Ok(Vec::new()),
            Err(_) => return Err(RequestError::UnresolvedHost(host.into())),
        };
        let is_allowed = |address: IpAddr| {
            is_trusted_host
                || self.private_networks.iter().any(|network| network.contains(address))
                || (is_public_address(address) && url.scheme() == "https")
        };
        let allowed: Vec<_> = resolved.filter(|address| is_allowed(address.ip())).collect();
        if allowed.is_empty() {
            return Err(RequestError::ForbiddenHost(host.into()));
        }
        Ok(allowed)
    }
}
