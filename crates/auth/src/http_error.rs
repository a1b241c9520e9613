//! The response to a rejected HTTP request: a status code with a JSON-RPC error as the body.

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use gateway_protocol::{
    ErrorCode, MessageError, RawJson, RpcError, call::CallError, headers::JSON_MIME_TYPE,
    serialize_response,
};
use http::{HeaderName, HeaderValue, StatusCode, header};

pub struct HttpError {
    status: StatusCode,
    request_id: RawJson,
    error: RpcError,
    header: Option<Box<(HeaderName, HeaderValue)>>,
}

impl HttpError {
    pub fn new(status: StatusCode, message: impl AsRef<str>) -> Self {
        Self { status, ..RpcError::new(ErrorCode::INVALID_REQUEST, message).into() }
    }

    pub fn with_header(self, name: HeaderName, value: &str) -> Self {
        Self { header: value.parse().ok().map(|value| Box::new((name, value))), ..self }
    }

    pub fn with_request_id(self, id: &RawJson) -> Self {
        Self { request_id: id.clone(), ..self }
    }

    pub fn to_response_body(&self) -> String {
        serialize_response(&self.request_id, Err(&self.error))
    }
}

impl From<RpcError> for HttpError {
    fn from(error: RpcError) -> Self {
        Self { status: StatusCode::BAD_REQUEST, request_id: RawJson::NULL, error, header: None }
    }
}

/// Only an exceeded limit fails a call before its response has started.
impl From<CallError> for HttpError {
    fn from(error: CallError) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, error.get_cause())
            .with_header(header::RETRY_AFTER, "5")
    }
}

impl From<MessageError> for HttpError {
    fn from(MessageError { envelope, error }: MessageError) -> Self {
        Self::from(error).with_request_id(&envelope.id)
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let status = self.status.as_u16();
        tracing::debug!(status, reason = self.error.get_message(), "rejected a request");
        let mut response = build_json_response(self.status, self.to_response_body());
        response.headers_mut().extend(self.header.map(|header| *header));
        response
    }
}

pub fn build_json_response(status: StatusCode, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(JSON_MIME_TYPE));
    response
}
