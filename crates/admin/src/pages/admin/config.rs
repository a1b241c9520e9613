//! The page of the active config. It shows no value that may hold a secret.

use gateway_core::{permissions::AccessPattern, server::ServerConfig};
use maud::{Markup, html};
use url::Url;

use crate::{
    node_status::list_node_statuses,
    pages::{
        error::PageResult,
        request::AuthenticatedAdmin,
        widgets::{render_badge, render_card, render_live_region, render_table},
    },
};

pub async fn show_config(AuthenticatedAdmin(admin): AuthenticatedAdmin) -> PageResult {
    let settings = admin.state.settings.load_full();
    let nodes = list_node_statuses(&admin.state.store).await?;
    let render_patterns =
        |patterns: &[AccessPattern]| html! { @for pattern in patterns { code { (pattern) } " " } };
    let groups = settings.auth.groups.iter().map(|(name, group)| {
        let flags = [("admin", group.admin), ("read-only", group.read_only), ("metrics", group.metrics)];
        html! { td { strong { (name) } } td { (render_patterns(&group.allow)) } td { (render_patterns(&group.deny)) } td { @for (flag, is_set) in flags { @if is_set { (render_badge(flag)) " " } } } }
    });
    let content = html! {
        @for node in &nodes { @if let Some(reason) = &node.reload_error {
            (render_card("The latest edit is not in force", html! { pre.notice { (reason) } p.quiet { "The settings below still serve." } }))
        } }
        @for warning in nodes.iter().take(1).flat_map(|node| &node.unmatched_patterns) { p.notice { (warning) } }
        (render_card("Settings", html! { dl { @for (name, value) in &settings.displayed_values { dt { code { (name) } } dd { (value) } } } }))
        (render_card("Servers", render_table(&["Server", "Runs", "Isolation", "Is given", ""], settings.servers.values().map(render_server_row), "There are none.")))
        (render_card("Groups", render_table(&["Group", "Allow", "Deny", ""], groups, "There are none, so every key may use every server.")))
    };
    let content = html! { p.quiet { "Edit the config file to change these. An edit applies within a second." } (render_live_region("config", content)) };
    Ok(admin.render_console_page("/admin/config", "Config", content))
}

fn render_server_row(server: &ServerConfig) -> Markup {
    let origin = server
        .get_url()
        .and_then(|url| Url::parse(url.expose()).ok())
        .map(|url| url.origin().ascii_serialization());
    let flags = [
        ("off", !server.enabled),
        ("sandboxed", server.is_sandboxed()),
        ("personal", server.requires_user_credential()),
        ("holds changes", server.hold_changes),
        ("always on", server.auto_activate),
    ];
    html! {
        td { strong { (server.name) } } td.clipped { code { (server.redactor.redact_diagnostic(&origin.or_else(|| Some(server.get_program()?.command.clone())).unwrap_or_default())) } }
        td { (format!("{:?}", server.isolation).to_lowercase()) }
        td { @for name in server.get_named_values().keys() { code { (name) } " " } }
        td { @for (flag, is_set) in flags { @if is_set { (render_badge(flag)) " " } } }
    }
}
