//! The error that a page handler returns.

use axum::response::{Html, IntoResponse, Response};
use gateway_store::StoreError;
use http::StatusCode;
use maud::{Markup, html};

use super::layout::render_dialog;
use crate::error::AdminError;

pub type PageResult = Result<Response, PageError>;

/// The `render_page_error` middleware renders it, because links need the path prefix.
#[derive(Clone)]
pub struct PageError {
    status: StatusCode,
    message: String,
}

impl PageError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }

    pub fn from_bad_request(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn from_unknown_action() -> Self {
        Self::from_bad_request("There is no such action.")
    }

    pub fn render_page(&self, path_prefix: &str) -> Markup {
        render_dialog(path_prefix, "That did not work", html! { p role="alert" { (self.message) } })
    }
}

impl From<StoreError> for PageError {
    fn from(error: StoreError) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
    }
}

impl From<AdminError> for PageError {
    fn from(error: AdminError) -> Self {
        let status = match error {
            AdminError::Store(_) | AdminError::AuditWrite(_) => StatusCode::SERVICE_UNAVAILABLE,
            AdminError::UnknownServer => StatusCode::NOT_FOUND,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, error)
    }
}

impl IntoResponse for PageError {
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self), Html("")).into_response()
    }
}
