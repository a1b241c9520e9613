//! Error responses in the format of RFC 6749.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use gateway_store::StoreError;
use http::StatusCode;
use serde_json::json;

/// The message is the `error_description`.
#[derive(Debug, thiserror::Error)]
pub enum OAuthError {
    #[error("The body must be a JSON object with an array `redirect_uris`.")]
    InvalidClientMetadata,
    #[error(
        "Each redirect URI must use HTTPS, a loopback host or a private-use scheme, and have no \
         fragment. `redirect_uris` is limited to 1,000 bytes."
    )]
    InvalidRedirectUri,
    #[error("{0}")]
    InvalidGrant(&'static str),
    #[error("The user consented to another `resource`.")]
    InvalidTarget,
    #[error("`grant_type` must be authorization_code or refresh_token.")]
    UnsupportedGrantType,
    #[error("The gateway's store is unavailable. Try again shortly.")]
    Store(#[from] StoreError),
}

impl OAuthError {
    pub fn get_error_code(&self) -> &'static str {
        match self {
            Self::InvalidClientMetadata => "invalid_client_metadata",
            Self::InvalidRedirectUri => "invalid_redirect_uri",
            Self::InvalidGrant(_) => "invalid_grant",
            Self::InvalidTarget => "invalid_target",
            Self::UnsupportedGrantType => "unsupported_grant_type",
            Self::Store(_) => "temporarily_unavailable",
        }
    }
}

impl IntoResponse for OAuthError {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Store(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        let body = json!({ "error": self.get_error_code(), "error_description": self.to_string() });
        (status, Json(body)).into_response()
    }
}
