//! A mock HTTP service whose responses come from a closure.

use std::{collections::HashMap, sync::Arc};

use axum::{Router, body::Bytes};
use http::{HeaderMap, StatusCode, Uri};
use serde_json::Value;

pub struct MockRequest {
    pub path: String,
    pub query: HashMap<String, String>,
    pub bearer_token: String,
    pub body: Value,
}

/// The status value with which the service never responds.
pub const NO_RESPONSE_STATUS: u16 = 0;

/// Returns the service's URL. The service runs until the test ends.
pub async fn start_mock_service(
    handler: impl Fn(MockRequest) -> (u16, Value) + Send + Sync + 'static,
) -> String {
    let handler = Arc::new(handler);
    let handle = async move |uri: Uri, headers: HeaderMap, body: Bytes| {
        let query = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let authorization =
            headers.get("authorization").map_or("", |value| value.to_str().unwrap());
        let (status, body) = handler(MockRequest {
            path: uri.path().into(),
            query: query.into_owned().collect(),
            bearer_token: authorization.trim_start_matches("Bearer ").into(),
            body: serde_json::from_slice(&body).unwrap_or_default(),
        });
        if status == NO_RESPONSE_STATUS {
            std::future::pending::<()>().await;
        }
        (StatusCode::from_u16(status).unwrap(), body.to_string())
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().fallback(handle)).into_future());
    url
}
