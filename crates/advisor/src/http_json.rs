//! JSON requests to providers. An error never includes the URL or the body, which may hold a
//! secret.

use std::time::Duration;

use gateway_base::{Secret, run_blocking};
use gateway_net::{build_client, create_client_builder, describe_error, read_body};
use reqwest::{Client, Method, RequestBuilder};
use serde::de::DeserializeOwned;
use tokio::sync::OnceCell;

const MAX_RESPONSE_BYTES: usize = 128 << 20;
/// Bounds work that continues after the search that started it has timed out.
const REQUEST_TIMEOUT: Duration = Duration::from_mins(1);

pub struct JsonRequestError {
    pub status: Option<u16>,
    message: String,
}

impl From<String> for JsonRequestError {
    fn from(message: String) -> Self {
        Self { status: None, message }
    }
}

impl From<JsonRequestError> for String {
    fn from(error: JsonRequestError) -> Self {
        error.message
    }
}

pub async fn build_request(
    method: Method,
    url: &str,
    bearer: Option<&Secret>,
) -> Result<RequestBuilder, String> {
    static HTTP_CLIENT: OnceCell<Client> = OnceCell::const_new();
    let client = HTTP_CLIENT
        .get_or_try_init(|| {
            run_blocking(|| build_client(create_client_builder().timeout(REQUEST_TIMEOUT)))
        })
        .await
        .map_err(|error| error.to_string())?;
    let request = client.request(method, url);
    Ok(bearer.into_iter().fold(request, |request, key| request.bearer_auth(key.expose())))
}

pub async fn fetch_json<T: DeserializeOwned + Send + 'static>(
    request: RequestBuilder,
) -> Result<T, JsonRequestError> {
    let response = request.send().await.map_err(describe_error)?;
    let status = response.status();
    if !status.is_success() {
        return Err(JsonRequestError {
            status: Some(status.as_u16()),
            message: format!("it answered HTTP {status}"),
        });
    }
    let body = read_body(response, MAX_RESPONSE_BYTES).await.map_err(|error| error.to_string())?;
    let parsed = run_blocking(move || serde_json::from_slice(&body)).await;
    Ok(parsed.map_err(|_| "its answer is not the JSON that its API describes".to_owned())?)
}
