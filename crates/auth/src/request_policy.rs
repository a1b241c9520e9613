//! What all HTTP routes derive from a request before authentication: the client address, the base
//! URL, and whether `Host` and `Origin` are allowed.

use std::{net::IpAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{DefaultBodyLimit, Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
};
use gateway_net::is_loopback;
use http::{HeaderMap, HeaderValue, StatusCode, header, request::Parts, uri::Authority};
use url::{Position, Url};

use crate::{ForwardingToken, HttpError, SharedAuthSettings, TokenSigner};

/// The time limit for receiving a request body.
pub const BODY_TIMEOUT: Duration = Duration::from_mins(2);

/// The remote address of the TCP connection. The HTTP server adds it as a request extension.
#[derive(Clone, Copy)]
pub struct PeerAddress(pub IpAddr);

pub struct RequestPolicy {
    pub settings: SharedAuthSettings,
    /// Verifies the [`ForwardingToken`] of another replica. `None` in a standalone gateway.
    forwarding_signer: Option<TokenSigner>,
}

impl RequestPolicy {
    pub fn new(settings: SharedAuthSettings, forwarding_signer: Option<TokenSigner>) -> Arc<Self> {
        Arc::new(Self { settings, forwarding_signer })
    }

    /// Behind trusted proxies, this is the last untrusted address in `X-Forwarded-For`.
    pub fn get_client_address(&self, request: &Parts) -> IpAddr {
        if let Some(signer) = &self.forwarding_signer
            && let Some(token) = ForwardingToken::from_headers(signer, &request.headers)
        {
            return token.client_address;
        }
        let settings = self.settings.load();
        let PeerAddress(mut address) =
            *request.extensions.get().expect("the HTTP server adds `PeerAddress`");
        let values = request.headers.get_all("x-forwarded-for").iter().rev();
        let mut hops = values.flat_map(|value| value.to_str().unwrap_or_default().rsplit(','));
        while settings.trusted_proxies.iter().any(|proxy| proxy.contains(address))
            && let Some(hop) = hops.next().and_then(|hop| hop.trim().parse::<IpAddr>().ok())
        {
            address = hop.to_canonical();
        }
        address
    }

    /// The URL at which the client reaches the gateway. Call [`Self::check_host`] first.
    pub fn get_base_url(&self, headers: &HeaderMap) -> String {
        if let Some(base_url) = &self.settings.load().public_base_url {
            return base_url.clone();
        }
        let is_https = headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
        let scheme = if is_https { "https" } else { "http" };
        let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
        format!("{scheme}://{}", host.unwrap_or_default())
    }

    /// The path under which a reverse proxy serves the gateway, without a trailing slash.
    pub fn get_path_prefix(&self) -> String {
        let settings = self.settings.load();
        let base_url = settings.public_base_url.as_ref().and_then(|url| Url::parse(url).ok());
        base_url.map_or_default(|url| url.path().trim_end_matches('/').into())
    }

    /// Prevents DNS rebinding, in which a web page resolves its own host name to the gateway.
    pub fn check_host(&self, headers: &HeaderMap) -> Result<(), HttpError> {
        let authority =
            headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let host = authority.as_ref().map_or("", Authority::host).trim_end_matches('.');
        if self.is_allowed_host(host) {
            return Ok(());
        }
        let message = format!(
            "The host `{host:.128}` is not allowed. Set `public_url`, or add the host to \
             `allowed_hosts`."
        );
        Err(HttpError::new(StatusCode::FORBIDDEN, message))
    }

    /// Prevents cross-origin requests from web pages.
    pub fn check_origin(&self, headers: &HeaderMap) -> Result<(), HttpError> {
        let Some(origin) = headers.get(header::ORIGIN) else { return Ok(()) };
        let origin = origin.to_str().ok().and_then(|origin| Url::parse(origin).ok());
        if origin.is_some_and(|origin| self.is_allowed_origin(&origin)) {
            return Ok(());
        }
        let message = "Requests from this Origin are not allowed. Add it to `allowed_origins`.";
        Err(HttpError::new(StatusCode::FORBIDDEN, message))
    }

    /// For routes that are reachable without a key. Checks `Host`, limits the size and duration of
    /// a request, and makes `Cache-Control: no-store` the default.
    pub fn apply_security_layers<S: Clone + Send + Sync + 'static>(
        self: &Arc<Self>,
        routes: Router<S>,
        max_body_bytes: usize,
    ) -> Router<S> {
        routes
            .layer(DefaultBodyLimit::max(max_body_bytes))
            .route_layer(from_fn_with_state(self.clone(), enforce_request_policy))
    }

    fn is_allowed_host(&self, host: &str) -> bool {
        if is_loopback(host) {
            return true;
        }
        let settings = self.settings.load();
        settings.allowed_hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(host))
            || (settings.allows_internal_hosts && is_internal_host(host))
    }

    fn is_allowed_origin(&self, origin: &Url) -> bool {
        let is_same_origin =
            |allowed: &Url| allowed[..Position::AfterPort] == origin[..Position::AfterPort];
        origin.host_str().is_some_and(is_loopback)
            || self.settings.load().allowed_origins.iter().any(is_same_origin)
    }
}

/// Public DNS cannot rebind an IP address, or a single-label name such as a Compose service name.
fn is_internal_host(host: &str) -> bool {
    let is_ip_address = || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    !host.is_empty() && (!host.contains('.') || is_ip_address())
}

async fn enforce_request_policy(
    State(policy): State<Arc<RequestPolicy>>,
    request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    policy.check_host(request.headers())?;
    let response = tokio::time::timeout(BODY_TIMEOUT, next.run(request)).await;
    let mut response = response.unwrap_or_else(|_| StatusCode::REQUEST_TIMEOUT.into_response());
    response
        .headers_mut()
        .entry(header::CACHE_CONTROL)
        .or_insert(HeaderValue::from_static("no-store"));
    Ok(response)
}
