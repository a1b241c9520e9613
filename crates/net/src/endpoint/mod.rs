//! Requests to one URL, directly on hyper's connection pool, which is faster than reqwest.

mod connector;

use std::{error::Error, path::Path, sync::LazyLock, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, header};
use http_body_util::Full;
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioTimer},
};
use percent_encoding::percent_decode_str;
use url::Url;

use self::connector::EndpointConnector;
use crate::{ClientError, USER_AGENT, error::format_error_chain, tls::TrustedRoots};

const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(90);
const MAX_REFUSED_STREAM_RETRIES: usize = 2;

pub type EndpointResponse = http::Response<hyper::body::Incoming>;

#[derive(Debug, thiserror::Error)]
pub enum EndpointError {
    #[error("its `url` is not a URL")]
    InvalidUrl,
    #[error(transparent)]
    Client(#[from] ClientError),
}

/// A request received no response. The variants differ in whether a retry is safe.
#[derive(Debug, thiserror::Error)]
pub enum SendError {
    /// The server did not process the request.
    #[error("{0}")]
    NotSent(String),
    /// The server may have processed the request.
    #[error("{0}")]
    Interrupted(String),
}

#[derive(Clone)]
pub struct Endpoint {
    pool: ConnectionPool,
    /// Without user name and password.
    url: Url,
    uri: Uri,
    default_headers: HeaderMap,
}

#[derive(Clone)]
struct ConnectionPool {
    client: Client<EndpointConnector, Full<Bytes>>,
    connector: EndpointConnector,
}

pub struct EndpointRequest {
    method: Method,
    /// These override the endpoint's default headers.
    pub headers: Vec<(HeaderName, HeaderValue)>,
    body: Bytes,
}

impl EndpointRequest {
    pub fn new(method: Method) -> Self {
        Self { method, headers: Vec::with_capacity(6), body: Bytes::new() }
    }

    pub fn post_json(body: String) -> Self {
        Self { body: body.into(), ..Self::new(Method::POST) }
            .with_header(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))
    }

    #[must_use]
    pub fn with_header(mut self, name: HeaderName, value: impl Into<Option<HeaderValue>>) -> Self {
        if let Some(value) = value.into() {
            self.headers.push((name, value));
        }
        self
    }
}

impl ConnectionPool {
    fn new(trusted_roots: TrustedRoots) -> Self {
        let connector = EndpointConnector::new(trusted_roots);
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(POOL_IDLE_TIMEOUT)
            // A few unread HTTP/2 streams must not exhaust the connection's flow-control window.
            .http2_initial_connection_window_size(1 << 30)
            .build(connector.clone());
        Self { client, connector }
    }
}

impl Endpoint {
    /// Endpoints without a `ca_file` share one connection pool.
    pub fn open(
        mut url: Url,
        mut default_headers: HeaderMap,
        ca_file: Option<&Path>,
    ) -> Result<Self, EndpointError> {
        static SHARED_POOL: LazyLock<ConnectionPool> =
            LazyLock::new(|| ConnectionPool::new(TrustedRoots::default()));
        let pool = match ca_file {
            Some(_) => ConnectionPool::new(TrustedRoots::load(ca_file)?),
            None => SHARED_POOL.clone(),
        };
        if let Some(credentials) = take_credentials(&mut url) {
            default_headers.entry(header::AUTHORIZATION).or_insert(credentials);
        }
        let uri = url.as_str().parse().map_err(|_| EndpointError::InvalidUrl)?;
        if let Some(credentials) = pool.connector.get_proxy_authorization(&uri) {
            default_headers.insert(header::PROXY_AUTHORIZATION, credentials);
        }
        default_headers.entry(header::USER_AGENT).or_insert(HeaderValue::from_static(USER_AGENT));
        Ok(Self { pool, url, uri, default_headers })
    }

    /// Returns `None` if `reference` has another origin, which must not receive the default headers.
    pub fn resolve_same_origin_url(&self, reference: &str) -> Option<Self> {
        let mut url = self.url.join(reference).ok()?;
        if url.origin() != self.url.origin() {
            return None;
        }
        take_credentials(&mut url);
        Some(Self { uri: url.as_str().parse().ok()?, url, ..self.clone() })
    }

    /// Returns the endpoint that produced `response`, which differs from `self` after a redirect.
    pub fn get_final_endpoint<'a>(&'a self, response: &'a EndpointResponse) -> &'a Self {
        response.extensions().get().unwrap_or(self)
    }

    /// Follows one same-origin 307 or 308, which frameworks use to append a trailing slash.
    pub async fn send_request(
        &self,
        request: &EndpointRequest,
    ) -> Result<EndpointResponse, SendError> {
        let response = self.send_without_redirect(request).await?;
        // Boxed to keep this future small.
        let Some(target) = self.get_redirect_target(&response).map(Box::new) else {
            return Ok(response);
        };
        let mut response = target.send_without_redirect(request).await?;
        response.extensions_mut().insert(*target);
        Ok(response)
    }

    fn get_redirect_target(&self, response: &EndpointResponse) -> Option<Self> {
        match response.status() {
            StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT => {
                let location = response.headers().get(header::LOCATION)?;
                self.resolve_same_origin_url(location.to_str().ok()?)
            }
            _ => None,
        }
    }

    async fn send_without_redirect(
        &self,
        request: &EndpointRequest,
    ) -> Result<EndpointResponse, SendError> {
        let mut remaining_retries = MAX_REFUSED_STREAM_RETRIES;
        loop {
            match self.pool.client.request(self.build_http_request(request)).await {
                Ok(response) => return Ok(response),
                Err(error) if remaining_retries > 0 && is_refused_stream(&error) => {
                    remaining_retries -= 1;
                }
                Err(error) if error.is_connect() || is_refused_stream(&error) => {
                    return Err(SendError::NotSent(format_error_chain(&error)));
                }
                Err(error) => return Err(SendError::Interrupted(format_error_chain(&error))),
            }
        }
    }

    fn build_http_request(&self, request: &EndpointRequest) -> http::Request<Full<Bytes>> {
        // hyper adds `Host` and `Content-Length`.
        let header_count = self.default_headers.len() + request.headers.len() + 2;
        let mut headers = HeaderMap::with_capacity(header_count);
        for (name, value) in &self.default_headers {
            headers.insert(name, value.clone());
        }
        for (name, value) in &request.headers {
            headers.insert(name, value.clone());
        }
        let mut http_request = http::Request::new(Full::new(request.body.clone()));
        *http_request.method_mut() = request.method.clone();
        *http_request.uri_mut() = self.uri.clone();
        *http_request.headers_mut() = headers;
        http_request
    }
}

/// HTTP/2 guarantees that a request was not processed after a graceful GOAWAY or REFUSED_STREAM.
fn is_refused_stream(error: &dyn Error) -> bool {
    let mut causes = std::iter::successors(error.source(), |cause| (*cause).source());
    causes.find_map(|cause| cause.downcast_ref::<h2::Error>()).is_some_and(|error| {
        let expected_reason =
            if error.is_go_away() { h2::Reason::NO_ERROR } else { h2::Reason::REFUSED_STREAM };
        error.is_remote() && error.reason() == Some(expected_reason)
    })
}

/// Removes the user name and password from `url`, and returns them as an `Authorization` value.
pub fn take_credentials(url: &mut Url) -> Option<HeaderValue> {
    let credentials = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    url.set_username("").ok()?;
    url.set_password(None).ok()?;
    if credentials == ":" {
        return None;
    }
    let encoded = BASE64_STANDARD.encode(percent_decode_str(&credentials).collect::<Vec<_>>());
    let mut value = HeaderValue::try_from(format!("Basic {encoded}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}
