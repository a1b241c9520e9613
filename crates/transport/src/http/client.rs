//! HTTP requests to an MCP endpoint: authorization, the session id, and mirrored headers.

use std::{path::Path, sync::Arc, time::Duration};

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use futures_util::{Stream, future::BoxFuture};
use gateway_base::Secret;
use gateway_net::{
    BodyError, Endpoint, EndpointError, EndpointRequest, EndpointResponse, SendError,
    decode_sse_events, read_body,
};
use gateway_protocol::{
    RawObject,
    call::CallError,
    headers::{self, ParamHeader},
};
use http::{HeaderMap, HeaderValue, StatusCode, header};
use url::Url;

use super::McpSseEvent;
use crate::TransportHandler;

/// Supplies the bearer token of each request.
pub trait TokenProvider: Send + Sync {
    /// `rejected_token` has just received a 401, and must be renewed.
    fn get_token<'a>(
        &'a self,
        rejected_token: Option<&'a Secret>,
    ) -> BoxFuture<'a, Result<Option<Secret>, CallError>>;

    /// Returns the instructions for a user whose credential was rejected.
    fn get_reconnect_hint(&self) -> Option<String>;
}

pub struct HttpOptions<'a> {
    pub url: Url,
    /// Sent with every request.
    pub headers: HeaderMap,
    pub ca_file: Option<&'a Path>,
    pub token_provider: Option<Box<dyn TokenProvider>>,
    pub max_message_bytes: usize,
}

pub struct McpHttpClient {
    pub(super) endpoint: Endpoint,
    token_provider: Option<Box<dyn TokenProvider>>,
    max_message_bytes: usize,
    session_id: ArcSwapOption<HeaderValue>,
}

impl McpHttpClient {
    pub fn open(options: HttpOptions<'_>) -> Result<Self, EndpointError> {
        let HttpOptions { url, mut headers, ca_file, token_provider, max_message_bytes } = options;
        let accepted_types = HeaderValue::from_static("application/json, text/event-stream");
        headers.insert(header::ACCEPT, accepted_types);
        let endpoint = Endpoint::open(url, headers, ca_file)?;
        Ok(Self { endpoint, token_provider, max_message_bytes, session_id: ArcSwapOption::empty() })
    }

    pub fn has_session(&self) -> bool {
        self.session_id.load().is_some()
    }

    /// Whether `status` means that the server has discarded the session, and ran nothing.
    pub fn is_session_lost(&self, status: StatusCode) -> bool {
        status == StatusCode::NOT_FOUND && self.has_session()
    }

    /// Sends an `initialize` request. The session id of the response replaces any earlier one.
    pub async fn start_session(
        &self,
        request: EndpointRequest,
    ) -> Result<EndpointResponse, CallError> {
        let response = self.send_request_to(&self.endpoint, request).await?;
        if let Some(session_id) = response.headers().get(headers::SESSION_ID_HEADER) {
            self.session_id.store(Some(Arc::new(session_id.clone())));
        }
        Ok(response)
    }

    /// Sends `request` with the session id, if there is one.
    pub fn send_request(
        &self,
        request: EndpointRequest,
    ) -> impl Future<Output = Result<EndpointResponse, CallError>> + Send {
        let session_id = self.session_id.load().as_deref().cloned();
        let request = request.with_header(headers::SESSION_ID_HEADER, session_id);
        self.send_request_to(&self.endpoint, request)
    }

    /// Sends `request`, and ignores its response, any error and the expiry of `timeout`.
    pub async fn send_best_effort_request(&self, request: EndpointRequest, timeout: Duration) {
        let _ = tokio::time::timeout(timeout, self.send_request(request)).await;
    }

    /// A server that returns 401 has run nothing, so the request is retried with a renewed token.
    pub(super) async fn send_request_to(
        &self,
        endpoint: &Endpoint,
        mut request: EndpointRequest,
    ) -> Result<EndpointResponse, CallError> {
        let Some(token_provider) = &self.token_provider else {
            return endpoint.send_request(&request).await.map_err(to_call_error);
        };
        let token = token_provider.get_token(None).await?;
        set_bearer_token(&mut request, token.as_ref())?;
        {
            let response = endpoint.send_request(&request).await.map_err(to_call_error)?;
            if token.is_none() || response.status() != StatusCode::UNAUTHORIZED {
                return Ok(response);
            }
        }
        let renewed_token = token_provider.get_token(token.as_ref()).await?;
        set_bearer_token(&mut request, renewed_token.as_ref())?;
        endpoint.send_request(&request).await.map_err(to_call_error)
    }

    pub async fn read_body(&self, response: EndpointResponse) -> Result<Bytes, CallError> {
        read_body(response, self.max_message_bytes).await.map_err(|error| {
            CallError::Unknown(match error {
                BodyError::TooLarge { max_bytes } => {
                    format!("its response was larger than `max_message_bytes` ({max_bytes})")
                }
                BodyError::Interrupted(cause) => cause,
            })
        })
    }

    pub fn read_events(
        &self,
        response: EndpointResponse,
    ) -> impl Stream<Item = Result<McpSseEvent, BodyError>> + Send + Unpin + use<> {
        Box::pin(decode_sse_events(response, self.max_message_bytes))
    }

    pub(super) fn describe_error_response(
        &self,
        status: StatusCode,
        body: &[u8],
        handler: &dyn TransportHandler,
    ) -> String {
        match &self.token_provider {
            // The body is omitted, since it may contain the rejected token.
            Some(token_provider) if status == StatusCode::UNAUTHORIZED => {
                match token_provider.get_reconnect_hint() {
                    Some(hint) => format!("it refused the credential, so {hint}"),
                    None => "it refused the gateway's token".into(),
                }
            }
            _ => format!("it answered HTTP {status}: {}", handler.sanitize_output(body)),
        }
    }
}

/// Adds the headers in which a modern request repeats its method, target and `param_headers`.
pub fn add_mirrored_headers(
    request: &mut EndpointRequest,
    method: &str,
    params: &RawObject,
    param_headers: &[ParamHeader],
) {
    request.headers.push((headers::METHOD_HEADER, headers::encode_value(method)));
    if let Some(name) = headers::get_target_name(method, params) {
        request.headers.push((headers::NAME_HEADER, headers::encode_value(&name)));
    }
    request.headers.extend(ParamHeader::build_headers(param_headers, params));
}

fn set_bearer_token(
    request: &mut EndpointRequest,
    token: Option<&Secret>,
) -> Result<(), CallError> {
    request.headers.retain(|(name, _)| name != header::AUTHORIZATION);
    if let Some(token) = token {
        let mut value = HeaderValue::try_from(format!("Bearer {}", token.expose()))
            .map_err(|_| CallError::NotRun("its token is not a valid header value".into()))?;
        value.set_sensitive(true);
        request.headers.push((header::AUTHORIZATION, value));
    }
    Ok(())
}

fn to_call_error(error: SendError) -> CallError {
    match error {
        SendError::NotSent(cause) => CallError::NotRun(cause),
        SendError::Interrupted(cause) => CallError::Unknown(cause),
    }
}
