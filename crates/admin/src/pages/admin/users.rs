//! Users and their keys.

use axum::Form;
use gateway_auth::AccessSnapshot;
use gateway_core::UserId;
use maud::html;

use crate::pages::{
    error::{PageError, PageResult},
    keys::{KeyActionForm, render_key_fields, render_key_table, render_new_key_page},
    request::AuthenticatedAdmin,
    widgets::{
        render_action_button, render_badge, render_card, render_live_region, render_relative_time,
        render_table,
    },
};

pub async fn show_users(AuthenticatedAdmin(admin): AuthenticatedAdmin) -> PageResult {
    let access = AccessSnapshot::load(&admin.state.store).await?;
    let settings = admin.state.settings.load_full();
    let mut users: Vec<_> = access.users.values().collect();
    users.sort_by_key(|user| user.name.to_lowercase());
    let rows = users.into_iter().map(|user| {
        let user_field = [("user", &*user.name)];
        let is_admin_user = user.id == UserId::new_admin();
        html! {
            td { strong { (user.name) } }
            td {
                @if is_admin_user { span.quiet { "may use everything" } }
                @else if user.oidc_subject.is_some() || settings.auth.groups.is_empty() { (user.groups.join(", ")) }
                @else {
                    form.inline method="post" {
                        input type="hidden" name="user" value=(user.name);
                        input.small name="groups" value=(user.groups.join(", ")) aria-label={ "Groups of " (user.name) };
                        button.small name="act" value="set-groups" { "Save" }
                    }
                }
            }
            td { @if user.oidc_subject.is_some() { "OIDC, " (render_relative_time(user.oidc_signed_in_at.filter(|timestamp| *timestamp > 0))) } @else { "Key" } }
            td { (render_badge(if user.disabled_at.is_some() { "disabled" } else { "active" })) }
            td.actions {
                @if user.disabled_at.is_some() { (render_action_button("Enable", "enable", &user_field, None)) }
                @else if !is_admin_user { (render_action_button("Disable", "disable", &user_field, Some(&format!("Disable the user {}, and stop their tasks and servers?", user.name)))) }
            }
        }
    });
    let groups: Vec<_> = settings.auth.groups.keys().map(String::as_str).collect();
    let content = html! {
        (render_card("Make a key", html! {
            form.row method="post" {
                label { "User, who is made if new" input name="user" required; }
                @if !groups.is_empty() { label { "Groups of a new user" input name="groups" placeholder=(groups.join(", ")); } }
                (render_key_fields())
            }
        }))
        (render_card("Users", render_table(&["User", "Groups", "Signs in by", "State", ""], rows, "")))
        (render_card("Keys and OAuth grants", render_live_region("keys", render_key_table(&admin, &access, access.keys.iter(), true))))
    };
    Ok(admin.render_console_page("/admin/users", "Users and keys", content))
}

pub async fn handle_user_action(
    AuthenticatedAdmin(admin): AuthenticatedAdmin,
    Form(form): Form<KeyActionForm>,
) -> PageResult {
    let service = admin.build_admin_service();
    let name = form.user.trim();
    let groups = form
        .groups
        .split(',')
        .map(str::trim)
        .filter(|group| !group.is_empty())
        .map(String::from)
        .collect();
    match form.action.as_str() {
        "create" => {
            let request = form.to_create_key_request("")?;
            let user = service.get_or_create_user(name, groups).await?;
            let key = service.create_key(&user, request).await?;
            return Ok(render_new_key_page(&admin, "/admin/users", name, &key.secret, false));
        }
        "revoke" => service.revoke_key(&form.id, None).await?,
        "set-groups" => drop(service.set_groups(name, groups).await?),
        action @ ("disable" | "enable") => {
            drop(service.set_user_disabled(name, action == "disable").await?)
        }
        _ => return Err(PageError::from_unknown_action()),
    }
    Ok(admin.redirect_to_path("/admin/users"))
}
