//! Middleware for every page: the origin check, security headers, replica routing and error pages.

use std::sync::Arc;

use axum::{
    extract::{FromRequestParts, Request, State},
    middleware::Next,
    response::Response,
};
use gateway_auth::{HttpError, RequestPolicy};
use gateway_scheduler::{Resource, offload_io};
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};

use super::{
    error::PageError,
    files::{FILES_PATH, MAX_UPLOAD_REQUEST_BYTES, read_upload_body},
    forms::read_form_body,
    request::AuthenticatedUser,
    state::PageState,
};

/// It omits `form-action`, which would also block the redirect that ends a consent.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; \
    connect-src 'self'; img-src 'self'; base-uri 'none'; frame-ancestors 'none'";

pub async fn enforce_page_security(
    State(state): State<Arc<PageState>>,
    request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    let is_safe_method = [Method::GET, Method::HEAD].contains(request.method());
    if !is_safe_method && !is_same_origin(&state.request_policy, request.headers()) {
        let message = "Only the gateway's own pages may send this.";
        return Err(HttpError::new(StatusCode::FORBIDDEN, message));
    }
    let mut response = route_to_assigned_replica(&state, request, next).await?;
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
    ] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    Ok(response)
}

pub async fn render_page_error(
    State(state): State<Arc<PageState>>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions_mut().remove::<PageError>() {
        let page = error.render_page(&state.request_policy.get_path_prefix());
        *response.body_mut() = page.into_string().into();
    }
    response
}

/// A page may start or stop its user's instances, so the replica that runs them serves it.
async fn route_to_assigned_replica(
    state: &Arc<PageState>,
    request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    let (mut parts, mut body) = request.into_parts();
    let Ok(session) = AuthenticatedUser::from_request_parts(&mut parts, state).await else {
        return Ok(next.run(Request::from_parts(parts, body)).await);
    };
    let user = &session.principal.user;
    let share = state.limiter.get_share(user);
    // The multipart parser buffers a malformed body whole.
    let is_upload = parts.uri.path() == FILES_PATH && parts.method == Method::POST;
    let _upload_permit = match is_upload {
        true => Some(share.acquire(Resource::RequestBytes, MAX_UPLOAD_REQUEST_BYTES).await),
        false => None,
    };
    if let Some(forwarder) = &state.replica_forwarder {
        let bytes = match is_upload {
            true => share.clone().schedule(offload_io(read_upload_body(body))).await?,
            false => read_form_body(body).await?,
        };
        match forwarder.forward_page_request(user, &parts, session.address, &bytes).await? {
            Some(response) => return Ok(response),
            None => body = bytes.into(),
        }
    }
    let response = next.run(Request::from_parts(parts, body));
    // An admin's pages list all users, tools and tasks, so they are rendered off the relay thread.
    Ok(if is_upload || session.principal.permissions.is_admin() {
        share.schedule(offload_io(response)).await
    } else {
        share.schedule(response).await
    })
}

/// A browser sends at least one of these headers. Other clients are not subject to CSRF.
fn is_same_origin(policy: &RequestPolicy, headers: &HeaderMap) -> bool {
    let get_header =
        |name| headers.get(name).map(|value: &HeaderValue| value.to_str().unwrap_or_default());
    match (get_header("sec-fetch-site"), get_header(header::ORIGIN.as_str())) {
        (Some(site), _) => matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => {
            origin.split_once("://").map(|(_, host)| host) == get_header(header::HOST.as_str())
                || policy.get_base_url(headers).strip_suffix(&policy.get_path_prefix())
                    == Some(origin)
        }
        (None, None) => true,
    }
}
