//! The account page: client setup, the user's keys, files and server credentials.

use axum::{Form, extract::Query, response::Response};
use clap::ValueEnum;
use gateway_auth::AccessSnapshot;
use gateway_core::credentials::CredentialState;
use maud::html;
use serde::Deserialize;

use super::{
    error::{PageError, PageResult},
    files::{delete_file, render_files},
    keys::{KeyActionForm, render_key_fields, render_key_table, render_new_key_page},
    request::AuthenticatedUser,
    widgets::{render_badge, render_card, render_copyable_text, render_table},
};
use crate::clients::{ClientKind, render_config_snippet};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AccountQuery {
    client: String,
    /// The subdirectory whose files are listed.
    directory: String,
}

pub async fn redirect_to_start_page(session: AuthenticatedUser) -> Response {
    session.redirect_to_path(if session.principal.permissions.is_admin() {
        "/admin"
    } else {
        "/account"
    })
}

pub async fn show_account(
    session: AuthenticatedUser,
    Query(AccountQuery { client, directory }): Query<AccountQuery>,
) -> PageResult {
    let state = &session.state;
    let url = session.get_base_url() + "/mcp";
    let selected_client = ClientKind::from_str(&client, true).unwrap_or(ClientKind::ClaudeCode);
    let has_sign_in = session.state.authenticator.is_some();
    let instructions = html! {
        p { "Give your client this URL." @if has_sign_in { " If it can sign in, it will open this gateway's page and ask you." } }
        (render_copyable_text(&url))
        nav.tabs aria-label="Clients" {
            @for client in ClientKind::value_variants() {
                @let name = client.to_possible_value().map_or_default(|value| value.get_name().to_owned());
                a href={ "?client=" (name) } aria-current=[(*client == selected_client).then_some("true")] { (client.get_display_name()) }
            }
        }
        p.quiet { @if has_sign_in { "To use a key in place of that, add" } @else { "Or add" } " this to " code { (selected_client.get_config_path()) } "." }
        (render_copyable_text(&render_config_snippet(selected_client, &url, has_sign_in)))
    };
    let view = state.registry.get_view(&session.to_caller());
    let servers = view.list_servers().filter(|entry| entry.server.requires_user_credential()).map(|entry| {
        let server = &entry.server;
        let (label, action) = match state.credentials.get_state(&session.principal, server) {
            CredentialState::Usable => ("connected", "Change"),
            CredentialState::Missing => ("not connected", "Connect"),
            CredentialState::Locked => ("locked for this key", "Connect"),
        };
        html! {
            td { strong { (server.name) } } td { (server.description) } td { (render_badge(label)) }
            td.actions { a.button.small href=(session.build_href(&format!("/connect/{}", server.name))) { (action) } }
        }
    });
    let access = AccessSnapshot::load(&state.store).await?;
    let user_keys = access.keys.iter().filter(|key| key.user == session.principal.user);
    let files = render_files(&session, &directory).await;
    let content = html! {
        (render_card("Connect a client", instructions))
        (render_card("Your accounts with servers", render_table(&["Server", "About", "State", ""], servers, "None of your servers needs an account of your own.")))
        @if has_sign_in {
            (render_card("Your keys and clients", html! { (render_key_table(&session, &access, user_keys, false)) form.row method="post" { (render_key_fields()) } }))
        }
        (render_card("Your files", files))
    };
    Ok(session.render_console_page("/account", "My account", content))
}

pub async fn handle_account_action(
    session: AuthenticatedUser,
    Form(form): Form<KeyActionForm>,
) -> PageResult {
    let _permit = session.acquire_call_permit()?;
    let service = session.build_admin_service();
    match form.action.as_str() {
        "create" => {
            let request = form.to_create_key_request(&session.parent_key_id)?;
            let key = service.create_own_key(request).await?;
            let has_parent = !session.parent_key_id.is_empty();
            let user_name = &session.principal.name;
            return Ok(render_new_key_page(
                &session,
                "/account",
                user_name,
                &key.secret,
                has_parent,
            ));
        }
        "revoke" => service.revoke_key(&form.id, Some(&session.principal.user)).await?,
        "confirm" => service.confirm_key(&form.id).await?,
        "delete_file" => return delete_file(&session, &form.id).await,
        _ => return Err(PageError::from_unknown_action()),
    }
    Ok(session.redirect_to_path("/account"))
}
