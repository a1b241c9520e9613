//! The server pages, which merge the statuses of all gateway processes on the store.

use std::collections::BTreeMap;

use axum::{Form, extract::Path};
use gateway_auth::AccessSnapshot;
use gateway_base::time::format_rfc3339;
use gateway_core::registry::{KnownToolQueries, ServerState, ServerStatus, ToolChange};
use maud::{Markup, html};
use serde::Deserialize;

use crate::{
    error::AdminError,
    node_status::{NodeStatus, list_node_statuses},
    pages::{
        error::{PageError, PageResult},
        request::{AuthenticatedAdmin, AuthenticatedUser, append_query},
        widgets::{
            render_action_button, render_badge, render_card, render_live_region,
            render_relative_time, render_table,
        },
    },
    server_commands::ServerCommand,
    tool_diff::{DefinitionDiff, diff_tool_definitions, escape_nonprintable},
};

#[derive(Deserialize)]
pub struct ServerActionForm {
    #[serde(rename = "act")]
    action: String,
    /// The comma-separated digests of the changes that were shown.
    #[serde(default)]
    digests: String,
}

fn group_statuses_by_server(nodes: &[NodeStatus]) -> BTreeMap<&str, Vec<&ServerStatus>> {
    let mut servers = BTreeMap::<_, Vec<_>>::new();
    for server in nodes.iter().flat_map(|node| &node.servers) {
        servers.entry(&*server.name).or_default().push(server);
    }
    servers
}

fn get_aggregate_state(statuses: &[&ServerStatus]) -> ServerState {
    statuses.iter().map(|status| status.state).min().unwrap_or(ServerState::Stopped)
}

pub fn render_server_table(
    admin: &AuthenticatedUser,
    nodes: &[NodeStatus],
    changes: &[ToolChange],
) -> Markup {
    let rows = group_statuses_by_server(nodes).into_iter().map(|(name, statuses)| {
        let instances = || statuses.iter().flat_map(|status| &status.instances);
        let memory_mib = instances().filter_map(|instance| instance.memory_mib).sum::<u64>();
        let change_count = changes.iter().filter(|change| change.server == name).count();
        html! {
            td { a href=(admin.build_href(&format!("/admin/servers/{name}"))) { strong { (name) } } }
            td { (render_badge(get_aggregate_state(&statuses).as_str())) }
            td {
                @match statuses.iter().find_map(|status| status.tools) { Some(tools) => (tools), None if statuses[0].is_personal => "each user's own", None => "–" }
                @if change_count > 0 { " " span.badge.warn { (change_count) " changed" } }
            }
            td { (instances().count()) } td { @if memory_mib > 0 { (memory_mib) " MiB" } @else { "–" } }
            td.clipped { (statuses.iter().flat_map(|status| &status.problems).next().and_then(|problem| problem.lines().next()).unwrap_or_default()) }
        }
    });
    render_table(
        &["Server", "State", "Tools", "Instances", "Memory", "Problem"],
        rows,
        "There are no servers yet. Add one to the config file, or look under “Find servers”.",
    )
}

pub async fn list_servers(AuthenticatedAdmin(admin): AuthenticatedAdmin) -> PageResult {
    let store = &admin.state.store;
    let servers = render_server_table(
        &admin,
        &list_node_statuses(store).await?,
        &store.list_tool_changes().await?,
    );
    let content = html! { p.quiet { "A stopped server starts with its next call. Its tools stay listed meanwhile." } section.card { (render_live_region("servers", servers)) } };
    Ok(admin.render_console_page("/admin/servers", "Servers", content))
}

pub async fn show_server(
    AuthenticatedAdmin(admin): AuthenticatedAdmin,
    Path(name): Path<String>,
) -> PageResult {
    let state = &admin.state;
    let snapshot = admin.state.registry.get_snapshot();
    let entry = snapshot.find_entry(&name).ok_or(AdminError::UnknownServer)?;
    let nodes = list_node_statuses(&state.store).await?;
    let statuses = group_statuses_by_server(&nodes).remove(&*name).unwrap_or_default();
    let access = AccessSnapshot::load(&state.store).await?;
    let mut changes = state.store.list_tool_changes().await?;
    changes.retain(|change| change.server == name);

    let instances = statuses.iter().flat_map(|status| &status.instances).map(|instance| {
        let user = instance.user.as_deref().and_then(|id| access.users.get(&id.into()));
        html! {
            td { (user.map_or(&instance.name, |user| &user.name)) } td { (render_badge(if instance.running { "running" } else { "starting" })) }
            td { @if let Some(pid) = instance.pid { (pid) } } td { @if let Some(mib) = instance.memory_mib { (mib) " MiB" } } td { (instance.leases) }
        }
    });
    let mut stderr: Vec<_> = statuses.iter().flat_map(|status| &status.stderr).collect();
    stderr.sort_by_key(|(timestamp, _)| *timestamp);
    let details = html! {
        div.row.toolbar {
            (render_badge(get_aggregate_state(&statuses).as_str()))
            (render_action_button("Restart", ServerCommand::Restart.as_str(), &[], Some(&format!("Restart all instances of {name}? Their running calls will fail."))))
            (render_action_button("Stop", ServerCommand::Stop.as_str(), &[], Some(&format!("Stop all instances of {name}? Their running calls will fail."))))
        }
        @for problem in statuses.iter().flat_map(|status| &status.problems) { pre.notice { (problem) } }
        @if !changes.is_empty() { (render_card("Changed tools", render_tool_changes(&changes, entry.server.hold_changes))) }
        (render_card("Instances", render_table(&["For", "State", "Process", "Memory", "In use by"], instances, "None is running. The next call starts one.")))
        (render_card("Recent standard error", html! {
            @if stderr.is_empty() { p.empty { "It has written nothing." } }
            @else { pre { @for (timestamp, line) in stderr { span.quiet { (&format_rfc3339(*timestamp)[11..19]) " " } (line) "\n" } } }
        }))
    };
    let tools = entry.get_tools().iter().map(|tool| {
        let link = admin.build_href(&append_query("/admin/search", &[("query", &tool.name), ("server", &name)]));
        html! { td { a href=(link) { code { (tool.name) } } } td { (tool.get_summary()) } td { (render_badge(if tool.read_only { "read-only" } else { "writes" })) } }
    });
    let content = html! {
        @if !entry.server.description.is_empty() { p.quiet { (entry.server.description) } }
        (render_live_region("state", details))
        (render_card("Tools", render_table(&["Name", "Description", ""], tools, "It lists none, or has not been read yet.")))
    };
    Ok(admin.render_console_page("/admin/servers", &name, content))
}

fn render_tool_changes(changes: &[ToolChange], is_held: bool) -> Markup {
    let digests: Vec<_> = changes.iter().map(|change| &*change.current.digest).collect();
    html! {
        p.quiet { @if is_held { "New and changed tools are withheld until you approve them." } @else { "They are in use already, since " code { "hold_changes" } " is off." } }
        @for change in changes {
            p { code { (escape_nonprintable(&change.current.name)) } " " (render_badge(change.get_kind())) " " span.quiet { (render_relative_time(Some(change.detected_at))) } }
            pre { @for DefinitionDiff { path, old_value, new_value } in diff_tool_definitions(change) {
                @if let Some(text) = old_value { del { "- " (path) " " (text) } "\n" }
                @if let Some(text) = new_value { ins { "+ " (path) " " (text) } "\n" }
            } }
        }
        (render_action_button("Approve these changes", "approve", &[("digests", &digests.join(","))], None))
    }
}

pub async fn handle_server_action(
    AuthenticatedAdmin(admin): AuthenticatedAdmin,
    Path(name): Path<String>,
    Form(ServerActionForm { action, digests }): Form<ServerActionForm>,
) -> PageResult {
    let service = admin.build_admin_service();
    if action == "approve" {
        service.require_enabled_server(&name)?;
        let digests: Vec<_> = digests.split(',').map(String::from).collect();
        service.approve_tool_changes(&name, &digests).await?;
    } else {
        let command = ServerCommand::parse(&action).ok_or_else(PageError::from_unknown_action)?;
        service.send_server_command(&name, command).await?;
    }
    Ok(admin.redirect_to_path(&format!("/admin/servers/{name}")))
}
