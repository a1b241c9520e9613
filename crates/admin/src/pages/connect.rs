//! The page on which a user enters their credential for a server, so that no model sees it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use axum::{
    Form,
    extract::{Path, Query},
    response::Response,
};
use gateway_base::Secret;
use gateway_core::{
    audit::{AuditEntry, AuditOutcome},
    credentials::{CredentialState, PendingSignIn},
    server::ServerConfig,
};
use gateway_sandbox::directory_lock::StartGuard;
use http::StatusCode;
use maud::html;
use serde::Deserialize;

use super::{
    error::{PageError, PageResult},
    forms::Repeatable,
    oauth_state::{
        OAuthCallbackQuery, clear_oauth_state, read_oauth_state, redirect_with_oauth_state,
    },
    request::AuthenticatedUser,
};
use crate::instance_directories::{DirectoryError, lock_empty_directories};

const MAX_SECRET_BYTES: usize = 16 << 10;
/// A first start may download the server, which continues after the response.
const CATALOG_FETCH_TIMEOUT: Duration = Duration::from_secs(20);
const CREDENTIAL_LOCKED_MESSAGE: &str = "Another person made the key that you signed in with, so it cannot use your existing credential. \
    Connect again, or sign in by OIDC or with an older key and confirm this key on your account page.";

#[derive(Deserialize)]
pub struct ConnectQuery {
    user: Option<String>,
}

pub async fn show_connect_form(
    session: AuthenticatedUser,
    Path(name): Path<String>,
    Query(query): Query<ConnectQuery>,
) -> PageResult {
    check_link_user(&session, &query)?;
    let server = find_per_user_server(&session, &name)?;
    let credential_state = session.state.credentials.get_state(&session.principal, &server);
    let is_connected = credential_state == CredentialState::Usable;
    let user = session.principal.user.as_str();
    let action = session.build_href(&format!("/connect/{name}?user={user}"));
    let content = html! {
        @if !server.description.is_empty() { p.quiet { (server.description) } }
        p { "The gateway will use this account only for " strong { (session.principal.name) } ", and no model gets to see its secrets." }
        @if is_connected { p.notice { "It is connected already. What you give now takes the place of that." } }
        @if credential_state == CredentialState::Locked { p.notice { (CREDENTIAL_LOCKED_MESSAGE) } }
        form method="post" action=(action) {
            @for secret in &server.user_secrets {
                label { (secret) input type="password" name={ "secret." (secret) } required autocomplete="off"; }
            }
            div.row {
                button.primary { @if server.uses_user_oauth() { "Continue to sign in" } @else { "Connect" } }
                @if is_connected { button.danger name="disconnect" value="yes" formnovalidate { "Disconnect" } }
            }
        }
    };
    Ok(session.render_dialog(&format!("Connect {name}"), content))
}

pub async fn submit_connect_form(
    session: AuthenticatedUser,
    Path(name): Path<String>,
    Query(query): Query<ConnectQuery>,
    Form(form): Form<HashMap<String, String>>,
) -> PageResult {
    check_link_user(&session, &query)?;
    let server = find_per_user_server(&session, &name)?;
    let _permit = session.acquire_call_permit()?;
    if form.contains_key("disconnect") {
        return disconnect_server(&session, &server).await;
    }
    let secrets = parse_secrets(&server, &form)?;
    if server.uses_user_oauth() {
        return begin_sign_in(&session, &server, &secrets).await;
    }
    let locks = lock_instance_directories(&session, &server).await?;
    let credentials = &session.state.credentials;
    credentials
        .store_secrets(&session.principal.user, &server, secrets)
        .await
        .map_err(PageError::from_bad_request)?;
    apply_credential_change(&session, "credential.give", &server).await?;
    drop(locks);
    Ok(verify_connection(&session, &server).await)
}

pub async fn handle_oauth_callback(
    session: AuthenticatedUser,
    Query(callback): Query<OAuthCallbackQuery>,
) -> PageResult {
    let (sign_in, name): (PendingSignIn, String) =
        read_oauth_state(&session, &format_state_context(&session), &callback.state).await?;
    let server = find_per_user_server(&session, &name)?;
    let _permit = session.acquire_call_permit()?;
    if !sign_in.matches_issuer(callback.iss.as_deref()) {
        return Err(PageError::from_bad_request(
            "The answer came from another authorization server than the one that was asked.",
        ));
    }
    let code = callback.require_code()?;
    let locks = lock_instance_directories(&session, &server).await?;
    let credentials = &session.state.credentials;
    let result = credentials.finish_sign_in(&session.principal.user, &server, sign_in, code).await;
    result.map_err(|reason| {
        PageError::new(StatusCode::BAD_GATEWAY, format!("The sign-in could not end: {reason}."))
    })?;
    apply_credential_change(&session, "credential.give", &server).await?;
    drop(locks);
    let response = verify_connection(&session, &server).await;
    Ok(clear_oauth_state(&session, response, &callback.state))
}

fn check_link_user(session: &AuthenticatedUser, query: &ConnectQuery) -> Result<(), PageError> {
    if query.user.as_ref().is_some_and(|user| user != session.principal.user.as_str()) {
        let name = &session.principal.name;
        let message = format!("This link was made for somebody else. You are signed in as {name}.");
        return Err(PageError::new(StatusCode::FORBIDDEN, message));
    }
    Ok(())
}

fn find_per_user_server(
    session: &AuthenticatedUser,
    name: &str,
) -> Result<Arc<ServerConfig>, PageError> {
    let view = session.state.registry.get_view(&session.to_caller());
    match view.find_server(name) {
        Some(entry) if entry.server.requires_user_credential() => Ok(entry.server.clone()),
        _ => Err(PageError::new(
            StatusCode::NOT_FOUND,
            "There is no server of this name for you to connect.",
        )),
    }
}

fn parse_secrets(
    server: &ServerConfig,
    form: &HashMap<String, String>,
) -> Result<BTreeMap<String, Secret>, PageError> {
    let mut secrets = BTreeMap::new();
    for name in &server.user_secrets {
        let value = form.get(&format!("secret.{name}")).map_or("", |value| value.trim());
        if !(1..=MAX_SECRET_BYTES).contains(&value.len()) || value.contains(char::is_control) {
            let message = format!("{name} must be one line of up to 16 KiB.");
            return Err(PageError::from_bad_request(message));
        }
        secrets.insert(name.clone(), value.to_owned().into());
    }
    Ok(secrets)
}

async fn disconnect_server(session: &AuthenticatedUser, server: &ServerConfig) -> PageResult {
    let credentials = &session.state.credentials;
    if credentials.get_state(&session.principal, server) == CredentialState::Locked {
        return Err(PageError::new(StatusCode::FORBIDDEN, CREDENTIAL_LOCKED_MESSAGE));
    }
    credentials.erase_credential(&session.principal.user, server).await?;
    apply_credential_change(session, "credential.erase", server).await?;
    let content = html! { p { "The gateway has erased your credential." } };
    Ok(session.render_dialog(&format!("{} is disconnected", server.name), content))
}

async fn begin_sign_in(
    session: &AuthenticatedUser,
    server: &ServerConfig,
    secrets: &BTreeMap<String, Secret>,
) -> PageResult {
    let credentials = &session.state.credentials;
    let redirect_uri = session.get_base_url() + "/oauth/callback";
    let result = credentials.begin_sign_in(server, &redirect_uri).await;
    let (url, sign_in) = result.map_err(|reason| {
        PageError::new(StatusCode::BAD_GATEWAY, format!("The sign-in could not begin: {reason}."))
    })?;
    if !secrets.is_empty() {
        credentials
            .stage_secrets(&session.principal.user, server, &sign_in, secrets)
            .await
            .map_err(PageError::from_bad_request)?;
    }
    let context = format_state_context(session);
    let payload = (&sign_in, &server.name);
    let mut response =
        redirect_with_oauth_state(session, &url, &context, &sign_in.state, &payload).await?;
    // A user who cancels at the provider comes back to the same form.
    response.extensions_mut().insert(Repeatable);
    Ok(response)
}

fn format_state_context(session: &AuthenticatedUser) -> String {
    format!("connection of {}", session.principal.user.as_str())
}

async fn lock_instance_directories(
    session: &AuthenticatedUser,
    server: &ServerConfig,
) -> Result<Vec<StartGuard>, PageError> {
    let state = &session.state;
    let process_settings = state.settings.load().process.clone();
    let result = lock_empty_directories(
        &state.registry,
        &state.credentials,
        process_settings,
        &session.principal,
        server,
    )
    .await;
    result.map_err(|error| match error {
        DirectoryError::ContainsFiles => PageError::new(StatusCode::FORBIDDEN, error),
        DirectoryError::InUse | DirectoryError::Io(_) => {
            PageError::new(StatusCode::CONFLICT, error)
        }
    })
}

async fn apply_credential_change(
    session: &AuthenticatedUser,
    event: &str,
    server: &ServerConfig,
) -> Result<(), PageError> {
    let entry = AuditEntry::new(event, AuditOutcome::Ok);
    session.record_audit_entry(AuditEntry { server: (&server.name).into(), ..entry });
    session.state.registry.sync_from_store().await.map_err(PageError::from_bad_request)
}

/// Fetches the catalog with the new credential, and renders the outcome.
async fn verify_connection(session: &AuthenticatedUser, server: &ServerConfig) -> Response {
    let registry = session.state.registry.clone();
    let caller = session.to_caller();
    let name = server.name.clone();
    let fetch = tokio::spawn(async move { registry.ensure_catalog(&caller, &name).await });
    if let Ok(Ok(Err(error))) = tokio::time::timeout(CATALOG_FETCH_TIMEOUT, fetch).await {
        let content = html! {
            p { "Your credential is saved, but the server gave no tools:" }
            pre { (error) }
            a.button href=(session.build_href(&format!("/connect/{}", server.name))) { "Try again" }
        };
        return session.render_dialog(&format!("{} does not work yet", server.name), content);
    }
    let content = html! { p { "You can close this page, and go back to your client." } };
    session.render_dialog(&format!("{} is connected", server.name), content)
}
