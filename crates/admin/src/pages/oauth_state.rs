//! Keeps the state of an OAuth or OIDC sign-in in an encrypted cookie, until its callback.
//!
//! Each `state` value has its own cookie, so concurrent sign-ins do not overwrite each other, and a
//! sign-in can complete only in the browser that began it.

use axum::response::{IntoResponse, Redirect, Response};
use gateway_base::time::get_unix_time_ms;
use gateway_core::credentials::{SIGN_IN_TIMEOUT_MS, Vault};
use http::StatusCode;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use url::Url;

use super::{
    error::{PageError, PageResult},
    request::PageRequest,
};

const MAX_COOKIE_BYTES: usize = 4000;

/// The query with which an authorization server redirects back.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct OAuthCallbackQuery {
    pub state: String,
    code: Option<String>,
    error: String,
    pub iss: Option<String>,
}

impl OAuthCallbackQuery {
    pub fn require_code(&self) -> Result<&str, PageError> {
        self.code.as_deref().ok_or_else(|| {
            let message = format!("The sign-in was not completed ({:.64}).", self.error);
            PageError::from_bad_request(message)
        })
    }
}

/// Only [`read_oauth_state`] with the same `context` and `state` can decrypt `payload`.
pub async fn redirect_with_oauth_state(
    request: &PageRequest,
    url: &Url,
    context: &str,
    state: &str,
    payload: &impl Serialize,
) -> PageResult {
    let expires_at = get_unix_time_ms() + SIGN_IN_TIMEOUT_MS;
    let ciphertext =
        get_vault(request).await?.encrypt(&format!("{context} {state}"), &(expires_at, payload));
    if ciphertext.len() > MAX_COOKIE_BYTES {
        let message = "This sign-in's request is too long to be kept in a cookie.";
        return Err(PageError::from_bad_request(message));
    }
    let response = Redirect::to(url.as_str()).into_response();
    Ok(request.set_cookie(response, &format_cookie_name(state), &ciphertext, SIGN_IN_TIMEOUT_MS))
}

pub async fn read_oauth_state<T: DeserializeOwned>(
    request: &PageRequest,
    context: &str,
    state: &str,
) -> Result<T, PageError> {
    let vault = get_vault(request).await?;
    let content: Option<(i64, T)> = request
        .get_cookie(&format_cookie_name(state))
        .and_then(|ciphertext| vault.decrypt(&format!("{context} {state}"), &ciphertext));
    match content {
        Some((expires_at, payload)) if expires_at > get_unix_time_ms() => Ok(payload),
        _ => Err(PageError::new(
            StatusCode::FORBIDDEN,
            "This sign-in was begun in another browser, or too long ago. Begin it again.",
        )),
    }
}

pub fn clear_oauth_state(request: &PageRequest, response: Response, state: &str) -> Response {
    request.set_cookie(response, &format_cookie_name(state), "", 0)
}

async fn get_vault(request: &PageRequest) -> Result<&Vault, PageError> {
    request.state.credentials.get_vault().await.map_err(PageError::from_bad_request)
}

fn format_cookie_name(state: &str) -> String {
    format!("gateway_{state}")
}
