//! Sign-in with a key or by OIDC, and sign-out.

use axum::{
    Form,
    extract::Query,
    response::{IntoResponse, Response},
};
use gateway_auth::{
    AuthError, AuthSettings, KeyKind, KeyQueries, KeyRecord, OidcConfig, OidcError, OidcSignInState,
};
use gateway_base::{compute_sha256_hex, generate_random_hex, time::get_unix_time_ms};
use gateway_core::{
    UserId,
    audit::{AuditEntry, AuditOutcome, AuditPartition},
};
use http::{HeaderValue, StatusCode};
use maud::html;
use serde::Deserialize;

use super::{
    error::{PageError, PageResult},
    oauth_state::{
        OAuthCallbackQuery, clear_oauth_state, read_oauth_state, redirect_with_oauth_state,
    },
    request::{AuthenticatedUser, PageRequest, SESSION_COOKIE_NAME, append_query},
};

const SESSION_TTL_MS: i64 = 12 * 3_600_000;
const OIDC_STATE_CONTEXT: &str = "sign-in";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SignInForm {
    next: String,
    key: String,
}

pub async fn show_sign_in_form(
    request: PageRequest,
    Query(SignInForm { next, .. }): Query<SignInForm>,
) -> Response {
    render_sign_in_form(&request, &next, None)
}

fn render_sign_in_form(request: &PageRequest, next: &str, error_message: Option<&str>) -> Response {
    let has_provider = request.state.settings.load().auth.oidc.is_some();
    let content = html! {
        @if let Some(reason) = error_message { p.notice role="alert" { (reason) } }
        @if has_provider {
            p { a.button.primary.wide href=(request.build_href(&append_query("/sign-in/oidc", &[("next", next)]))) { "Continue with your team account" } }
        }
        form method="post" action=(request.build_href("/sign-in")) {
            input type="hidden" name="next" value=(next);
            label { "Your gateway key" input type="password" name="key" placeholder="gw_…" required autofocus[!has_provider]; }
            button.wide.primary[!has_provider] { "Sign in" }
        }
    };
    request.render_dialog("Sign in", content)
}

pub async fn sign_in_with_key(
    request: PageRequest,
    Form(SignInForm { next, key }): Form<SignInForm>,
) -> PageResult {
    let (status, reason) = match request
        .state
        .get_authenticator()
        .authenticate_secret(key.trim(), request.address)
        .await
    {
        Ok(key) if key.record.kind == KeyKind::Api => {
            let _permit = request
                .state
                .limiter
                .acquire_call_permit(&key.record.user)
                .map_err(|error| PageError::from_bad_request(error.get_cause()))?;
            return begin_session(&request, &key.record.user, &key.record.id, &next).await;
        }
        Err(AuthError::Throttled { seconds }) => (
            StatusCode::TOO_MANY_REQUESTS,
            format!("Too many sign-ins have failed. Try again in {seconds} s."),
        ),
        _ => (StatusCode::FORBIDDEN, "This key is wrong, has expired or was revoked.".into()),
    };
    Ok((status, render_sign_in_form(&request, &next, Some(&reason))).into_response())
}

async fn begin_session(
    request: &PageRequest,
    user: &UserId,
    parent_key_id: &str,
    next: &str,
) -> PageResult {
    let secret = generate_random_hex::<24>();
    let name = format!("browser at {}", request.address);
    let record = KeyRecord::new(generate_random_hex::<6>(), user.clone(), KeyKind::Browser, &name);
    let record = KeyRecord {
        sha256: compute_sha256_hex(&secret),
        parent: parent_key_id.into(),
        expires_at: Some(get_unix_time_ms() + SESSION_TTL_MS),
        ..record
    };
    request.state.store.add_key(&record).await?;
    request.state.get_authenticator().refresh_keys().await?;
    if let Some(key) = request.state.get_authenticator().find_key_by_id(&record.id).await {
        let method = if parent_key_id.is_empty() {
            "by OIDC".into()
        } else {
            format!("with key {parent_key_id}")
        };
        let entry = AuditEntry::new("sign_in", AuditOutcome::Ok)
            .with_actor(&key.principal, Some(request.address));
        request.state.audit.record_entry(AuditPartition::User(user), &entry.with_detail(method));
    }
    // Prevents an open redirect. Browsers read a backslash as a slash, and skip tabs.
    let is_local_path = next.starts_with('/')
        && !next[1..].starts_with(['/', '\\'])
        && next.bytes().all(|byte| byte.is_ascii_graphic());
    Ok(request.set_cookie(
        request.redirect_to_path(if is_local_path { next } else { "/" }),
        SESSION_COOKIE_NAME,
        &secret,
        SESSION_TTL_MS,
    ))
}

pub async fn handle_sign_out(session: AuthenticatedUser) -> PageResult {
    session.state.store.revoke_key(&session.principal.key_id).await?;
    session.state.get_authenticator().refresh_keys().await?;
    let mut response = session.redirect_to_path("/sign-in");
    // Otherwise Back could show signed-in pages from the browser's caches.
    response.headers_mut().insert("clear-site-data", HeaderValue::from_static(r#""cache""#));
    Ok(session.set_cookie(response, SESSION_COOKIE_NAME, "", 0))
}

fn get_oidc_config(settings: &AuthSettings) -> Result<&OidcConfig, PageError> {
    let message = "This gateway has no provider to sign in with.";
    settings.oidc.as_ref().ok_or_else(|| PageError::new(StatusCode::NOT_FOUND, message))
}

fn report_provider_error(reason: OidcError) -> PageError {
    tracing::warn!(%reason, "a sign-in by OIDC failed");
    let message = format!("The team's provider could not be used: {reason}.");
    PageError::new(StatusCode::BAD_GATEWAY, message)
}

pub async fn redirect_to_provider(
    request: PageRequest,
    Query(SignInForm { next, .. }): Query<SignInForm>,
) -> PageResult {
    let settings = request.state.settings.load().auth.clone();
    let oidc = get_oidc_config(&settings)?;
    let redirect_uri = request.get_base_url() + "/sign-in/oidc/callback";
    let result = request.state.oidc_client.begin_sign_in(&settings, oidc, redirect_uri).await;
    let (url, sign_in) = result.map_err(report_provider_error)?;
    redirect_with_oauth_state(&request, &url, OIDC_STATE_CONTEXT, &sign_in.state, &(&sign_in, next))
        .await
}

pub async fn handle_oidc_callback(
    request: PageRequest,
    Query(callback): Query<OAuthCallbackQuery>,
) -> PageResult {
    let state = &request.state;
    let settings = state.settings.load().auth.clone();
    let oidc = get_oidc_config(&settings)?;
    let authenticator = state.get_authenticator();
    let (sign_in, next): (OidcSignInState, String) =
        read_oauth_state(&request, OIDC_STATE_CONTEXT, &callback.state).await?;
    if let Some(delay) = authenticator.get_retry_delay(request.address) {
        let seconds = delay.as_secs() + 1;
        let message = format!("Too many sign-ins have failed. Reload this page in {seconds} s.");
        return Err(PageError::new(StatusCode::TOO_MANY_REQUESTS, message));
    }
    let code = callback.require_code()?;
    let claims = match state.oidc_client.finish_sign_in(&settings, oidc, &sign_in, code).await {
        Ok(claims) => claims,
        Err(error) => {
            authenticator.record_failure(request.address, "");
            return Err(report_provider_error(error));
        }
    };
    let reject_sign_in = |detail: &'static str, message: &str| {
        let subject = format!("{:.255}", claims["sub"].as_str().unwrap_or_default());
        let entry = AuditEntry {
            address: Some(request.address),
            ..AuditEntry::new("sign_in", AuditOutcome::Refused)
        };
        let entry = entry.with_target(subject).with_detail(detail);
        state.audit.record_entry(AuditPartition::Unauthenticated, &entry);
        PageError::new(StatusCode::FORBIDDEN, message)
    };
    let provider_groups =
        oidc.get_provider_groups(&settings.groups, &claims).map_err(|reason| {
            tracing::warn!(%reason, "refused a sign-in by OIDC");
            reject_sign_in("groups_unknown", &format!("Your groups are unknown, because {reason}."))
        })?;
    let user =
        oidc.authorize_user(&state.store, &settings.groups, &claims, &provider_groups).await?;
    let user = user.ok_or_else(|| {
        let message = "Your account is not admitted to this gateway. Ask its operator.";
        reject_sign_in("not_admitted", message)
    })?;
    let response = begin_session(&request, &user.id, "", &next).await?;
    Ok(clear_oauth_state(&request, response, &callback.state))
}
