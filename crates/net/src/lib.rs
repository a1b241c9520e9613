//! The outbound HTTP stack.
//!
//! | Client | Use |
//! |---|---|
//! | [`Endpoint`] | Many requests to one configured URL, on hyper's connection pool |
//! | [`build_client`] | Other requests to configured URLs, on reqwest |
//! | [`RestrictedHttpClient`] | URLs from third parties, which must not reach private networks |
//!
//! All of them take their TLS configuration from `tls`, and select a proxy with hyper-util's
//! matcher, which reads `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`.

mod address_policy;
mod body;
mod client;
mod endpoint;
mod error;
mod oauth_token;
mod restricted_client;
mod sse;
mod tls;

pub use address_policy::{NetworkPattern, is_loopback, is_secure_url};
pub use body::{BodyError, read_body};
pub use client::{build_client, build_http1_client, create_client_builder};
pub use endpoint::{
    Endpoint, EndpointError, EndpointRequest, EndpointResponse, SendError, take_credentials,
};
pub use error::describe_error;
pub use oauth_token::{OAuthTokens, TokenClient, TokenError, compute_pkce_challenge};
pub use restricted_client::{REQUEST_TIMEOUT, RequestError, RestrictedHttpClient};
pub use sse::{
    EVENT_STREAM_MIME_TYPE, OversizedDataSink, SseData, SseEvent, decode_sse_events,
    is_event_stream,
};
pub use tls::{CertificateError, ClientError, read_certificates};

const USER_AGENT: &str = concat!("gateway/", env!("CARGO_PKG_VERSION"));
