//! The key form and the key table of the account page and the users page.

use axum::response::Response;
use gateway_auth::{AccessSnapshot, AdminKeySource, Authenticator, KeyKind, KeyRecord, KeyState};
use maud::{Markup, html};
use serde::Deserialize;

use super::{
    error::PageError,
    request::AuthenticatedUser,
    widgets::{
        render_action_button, render_badge, render_card, render_copyable_text,
        render_relative_time, render_table,
    },
};
use crate::{service::CreateKeyRequest, time_input::parse_duration_ms};

/// The fields of the forms on both pages.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct KeyActionForm {
    #[serde(rename = "act")]
    pub action: String,
    pub id: String,
    name: String,
    expires: String,
    pub user: String,
    pub groups: String,
}

impl KeyActionForm {
    pub fn to_create_key_request(&self, parent: &str) -> Result<CreateKeyRequest, PageError> {
        let ttl_ms = (!self.expires.is_empty())
            .then(|| parse_duration_ms(&self.expires))
            .transpose()
            .map_err(PageError::from_bad_request)?;
        Ok(CreateKeyRequest { name: self.name.clone(), ttl_ms, parent: parent.into() })
    }
}

pub fn render_new_key_page(
    session: &AuthenticatedUser,
    return_path: &str,
    user: &str,
    secret: &str,
    has_parent: bool,
) -> Response {
    let content = html! {
        p { "It is shown only this once." @if has_parent { " It ends with the key that you signed in with." } }
        (render_copyable_text(secret))
        a.button href=(session.build_href(return_path)) { "Done" }
    };
    session.render_console_page(
        return_path,
        "New key",
        render_card(&format!("For {user}"), content),
    )
}

pub fn render_key_fields() -> Markup {
    html! {
        label { "What it is for" input name="name" maxlength="100" placeholder="laptop"; }
        label { "Expires" select name="expires" {
            @for (value, name) in [("90d", "In 90 days"), ("7d", "In a week"), ("365d", "In a year"), ("", "Never")] { option value=(value) { (name) } }
        } }
        button.primary name="act" value="create" { "Make a key" }
    }
}

/// Lists the keys that are not revoked, newest first.
pub fn render_key_table<'a>(
    session: &AuthenticatedUser,
    access: &AccessSnapshot,
    keys: impl DoubleEndedIterator<Item = &'a KeyRecord>,
    has_user_column: bool,
) -> Markup {
    let settings = session.state.settings.load();
    let authenticator = session.state.authenticator.as_deref();
    let admin_key_source =
        authenticator.map_or(AdminKeySource::Unknown, Authenticator::get_admin_key_source);
    let keys = keys
        .rev()
        .filter(|key| key.kind != KeyKind::Browser)
        .map(|key| (key, access.get_key_state(key, &settings.auth, admin_key_source)));
    let rows = keys.filter(|(_, state)| *state != KeyState::Revoked).map(|(key, state)| {
        let user_name = &access.users[&key.user].name;
        let key_name = if key.name.is_empty() { String::new() } else { format!(" (“{}”)", key.name) };
        let revoke_prompt = format!("Revoke {user_name}'s key {}{key_name}, and all that was signed in with it?", key.id);
        let can_confirm = !has_user_column && key.credential_cutoff > session.principal.credential_cutoff;
        let confirm_prompt = format!("Another person made the key {}{key_name}, and may have a copy. Let it use your connected accounts?", key.id);
        html! {
            td { code { (key.id) } }
            @if has_user_column { td { (user_name) } }
            td { bdi { (key.name) } @if key.kind == KeyKind::Grant { " " (render_badge("OAuth")) } @if key.credential_cutoff > 0 { " " (render_badge("unconfirmed")) } }
            td { (render_relative_time(key.last_used_at)) } td { (render_relative_time(key.expires_at)) } td { (render_badge(state.as_str())) }
            td.actions {
                @if can_confirm { (render_action_button("Confirm", "confirm", &[("id", &key.id)], Some(&confirm_prompt))) " " }
                (render_action_button("Revoke", "revoke", &[("id", &key.id)], Some(&revoke_prompt)))
            }
        }
    });
    let columns: Vec<_> = ["Id", "User", "Name", "Last used", "Expires", "State", ""]
        .into_iter()
        .filter(|column| has_user_column || *column != "User")
        .collect();
    render_table(&columns, rows, "There are no keys yet.")
}
