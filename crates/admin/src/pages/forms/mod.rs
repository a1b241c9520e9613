//! Middleware that makes every POST form idempotent, without code in the form or its handler.
//!
//! Each rendered page gets a random token in its forms. A submission is identified by that token,
//! its URL and its input. The first request claims the submission in the store and runs the
//! handler. A duplicate gets the first response while that is in memory, and a 409 page after that.
//!
//! A 4xx response releases the claim, so a handler must not return one after a non-idempotent
//! change. A response with the [`Repeatable`] extension releases it too.

mod queries;
mod responses;
mod token;

use std::sync::Arc;

use axum::{
    body::{Body, to_bytes},
    extract::{FromRequestParts, Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use gateway_auth::HttpError;
use gateway_base::compute_sha256_hex;
use http::{HeaderValue, Method, StatusCode, header};
use maud::html;

pub use self::{
    queries::{FormSubmission, FormSubmissionQueries},
    responses::{Repeatable, ResponseCache},
};
use self::{
    responses::{BufferedResponse, CacheReservation, MAX_ENTRIES_PER_USER, is_repeatable},
    token::{FormToken, rewrite_post_form_tags},
};
use super::{
    request::{AuthenticatedUser, PageRequest},
    state::PageState,
};

pub const MAX_FORM_BYTES: usize = 1 << 20;

pub async fn read_form_body(body: Body) -> Result<Bytes, HttpError> {
    let result = to_bytes(body, MAX_FORM_BYTES).await;
    result.map_err(|_| HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, "A form may have 1 MiB."))
}

pub async fn deduplicate_submissions(
    State((state, cache)): State<(Arc<PageState>, ResponseCache)>,
    request: Request,
    next: Next,
) -> Response {
    if request.method() == Method::POST {
        return handle_post(&state, &cache, request, next).await;
    }
    let query = request.uri().query().unwrap_or_default().to_owned();
    let mut response = buffer_response(next.run(request).await).await;
    if contains_main_form(&response) {
        response = allow_history_cache(response, &query);
    }
    response.map(Body::from)
}

async fn handle_post(
    state: &Arc<PageState>,
    cache: &ResponseCache,
    request: Request,
    next: Next,
) -> Response {
    let (mut parts, body) = request.into_parts();
    // Without a session, a request can only sign in. It must not write a claim to the store.
    let Ok(session) = AuthenticatedUser::from_request_parts(&mut parts, state).await else {
        let response = next.run(Request::from_parts(parts, body)).await;
        return buffer_response(response).await.map(Body::from);
    };
    let body = match read_form_body(body).await {
        Ok(body) => body,
        Err(error) => return error.into_response(),
    };
    let Some(token) = FormToken::parse_from_form(&body) else {
        let message = "The form has no valid `form_token`. Open its page again, and resubmit it.";
        return render_rejection(&session, StatusCode::BAD_REQUEST, message).map(Body::from);
    };
    // The body includes the token, which is not stored. So the digest reveals no submitted secret.
    let submission = FormSubmission {
        user: session.principal.user.clone(),
        digest: compute_sha256_hex([parts.uri.to_string().as_bytes(), b"\n", &body].concat()),
        issued_at: token.issued_at,
    };

    let session = Arc::new(session);
    let response = match cache.reserve_entry(&submission, &session.principal.key_id) {
        CacheReservation::First(pending) => {
            let request = Request::from_parts(parts, body.into());
            let task_session = session.clone();
            let subscription = pending.subscribe();
            // A double click aborts the first request, whose handler must still run to completion.
            state.detached_tasks.spawn(async move {
                pending
                    .complete(process_submission(&task_session, &submission, request, next).await);
            });
            subscription.wait_for_response().await
        }
        CacheReservation::Duplicate(subscription) => {
            let response = subscription.wait_for_response().await;
            response.map(add_duplicate_warning)
        }
        CacheReservation::LimitReached => {
            let message = format!(
                "{MAX_ENTRIES_PER_USER} of your forms are still being processed. Resubmit this one later."
            );
            Some(render_rejection(&session, StatusCode::TOO_MANY_REQUESTS, &message))
        }
    };
    let response = response.unwrap_or_else(|| {
        let message = "The form's handler failed. Check its effect before you resubmit it.";
        render_rejection(&session, StatusCode::INTERNAL_SERVER_ERROR, message)
    });
    response.map(Body::from)
}

async fn process_submission(
    session: &AuthenticatedUser,
    submission: &FormSubmission,
    request: Request,
    next: Next,
) -> BufferedResponse {
    let store = &session.state.store;
    match store.claim_form_submission(submission).await {
        Ok(true) => {}
        Ok(false) => {
            let message = "This form was already submitted, so it was not processed again. \
                           The first response is no longer available. If it showed a key that you \
                           did not copy, revoke that key and make another. If it allowed a client \
                           that is not connected, start again in that client.";
            return render_rejection(session, StatusCode::CONFLICT, message);
        }
        Err(error) => {
            let message = format!("The form was not processed, because the store failed: {error}");
            return render_rejection(session, StatusCode::SERVICE_UNAVAILABLE, &message);
        }
    }
    let response = buffer_response(next.run(request).await).await;
    if (response.status().is_client_error() || is_repeatable(&response))
        && let Err(error) = store.release_form_submission(submission).await
    {
        tracing::warn!(%error, "could not release the claim of a form submission");
    }
    response
}

/// Reads the body into memory, and adds a token to the forms of an HTML page.
async fn buffer_response(response: Response) -> BufferedResponse {
    let (parts, body) = response.into_parts();
    let body = to_bytes(body, usize::MAX).await.expect("pages are rendered in memory");
    map_html(BufferedResponse::from_parts(parts, body), |page| {
        FormToken::generate().insert_into_forms(page)
    })
}

fn get_html(response: &BufferedResponse) -> Option<&str> {
    let content_type = response.headers().get(header::CONTENT_TYPE)?;
    if !content_type.as_bytes().starts_with(b"text/html") {
        return None;
    }
    str::from_utf8(response.body()).ok()
}

fn map_html(
    mut response: BufferedResponse,
    transform: impl FnOnce(&str) -> String,
) -> BufferedResponse {
    if let Some(page) = get_html(&response).map(transform) {
        *response.body_mut() = page.into();
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    response
}

/// The sign-out form of every page is outside `main`.
fn contains_main_form(response: &BufferedResponse) -> bool {
    let main = get_html(response).and_then(|page| page.split_once("<main"));
    main.is_some_and(|(_, content)| content.contains(token::TOKEN_FIELD_NAME))
}

/// Lets Back restore the page from the browser's cache. Under `no-store` it would be fetched again,
/// with a new token. `Vary` invalidates the cached copy when the session changes.
fn allow_history_cache(mut response: BufferedResponse, query: &str) -> BufferedResponse {
    let headers = response.headers_mut();
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("private, no-cache"));
    headers.insert(header::VARY, HeaderValue::from_static("cookie"));
    // A POST to the page's own URL would invalidate the cached copy too.
    let separator = if query.is_empty() { "" } else { "&" };
    let action = html! { "?" (query) (separator) "submit" };
    map_html(response, |page| {
        rewrite_post_form_tags(page, |tag| match tag.contains(r#" action=""#) {
            true => tag.into(),
            false => tag.replacen('>', &format!(r#" action="{}">"#, action.0), 1),
        })
    })
}

fn add_duplicate_warning(response: BufferedResponse) -> BufferedResponse {
    let notice = html! {
        p.notice role="status" { "This form was submitted more than once, and processed once. This is the first response." }
    };
    map_html(response, |page| page.replacen("</h1>", &format!("</h1>{}", notice.0), 1))
}

fn render_rejection(request: &PageRequest, status: StatusCode, message: &str) -> BufferedResponse {
    let content = html! { p role="alert" { (message) } a.button href=(request.build_href("/")) { "Continue" } };
    let page = super::layout::render_dialog(&request.path_prefix, "Form not processed", content);
    let mut response = BufferedResponse::new(Bytes::from(page.into_string()));
    *response.status_mut() = status;
    let content_type = HeaderValue::from_static("text/html; charset=utf-8");
    response.headers_mut().insert(header::CONTENT_TYPE, content_type);
    response
}
