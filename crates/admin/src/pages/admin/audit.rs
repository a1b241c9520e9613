//! The audit log page, newest first.

use axum::extract::Query;
use gateway_base::time::format_rfc3339;
use maud::html;
use serde::Deserialize;

use crate::{
    audit_reader::{AuditFilter, AuditReader},
    pages::{
        error::PageResult,
        request::{AuthenticatedAdmin, append_query},
        widgets::{format_duration, render_badge, render_live_region, render_table},
    },
};

const AUDIT_PAGE_SIZE: usize = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AuditQuery {
    user: String,
    event: String,
    server: String,
    tool: String,
    task: String,
    outcome: String,
    until: Option<i64>,
}

pub async fn show_audit_log(
    AuthenticatedAdmin(admin): AuthenticatedAdmin,
    Query(query): Query<AuditQuery>,
) -> PageResult {
    let service = admin.build_admin_service();
    let AuditQuery { user, event, server, tool, task, outcome, until } = &query;
    let filter_fields = [
        ("user", &**user),
        ("event", event),
        ("server", server),
        ("tool", tool),
        ("task", task),
        ("outcome", outcome),
    ];
    let filter = AuditFilter {
        user: if user.is_empty() { None } else { Some(service.get_user(user).await?) },
        event: event.clone(),
        server: server.clone(),
        target: tool.clone(),
        task: task.clone(),
        outcome: outcome.clone(),
        until: *until,
        ..AuditFilter::default()
    };
    let entries = AuditReader::new(service.store, filter).read_entries(AUDIT_PAGE_SIZE).await?;
    let rows = entries.iter().map(|entry| {
        html! {
            td { time { (format_rfc3339(entry.at)[..19].replace('T', " ")) } }
            td title={ "Key " (entry.key) ", client " (entry.client) } { (entry.user) } td.quiet { @if let Some(address) = entry.address { (address) } }
            td { (entry.event) }
            td.clipped { (entry.server) @if !entry.server.is_empty() && !entry.target.is_empty() { "/" } (entry.target) }
            td { (render_badge(entry.outcome.as_str())) } td { @if entry.micros > 0 { (format_duration(entry.micros as f64 / 1000.0)) } } td.clipped title=(entry.detail) { (entry.detail) }
        }
    });
    let results = html! {
        (render_table(&["Time (UTC)", "User", "From", "Event", "Target", "Outcome", "Took", "Detail"], rows, "No entry fits."))
        // The next page starts at this page's last millisecond, so that no entry is skipped.
        @if let Some(last) = entries.last().filter(|_| entries.len() == AUDIT_PAGE_SIZE) {
            @let end = (last.at - i64::from(Some(last.at) == *until)).to_string();
            a.button.small href=(admin.build_href(&append_query("/admin/audit", &[&filter_fields[..], &[("until", &end)]].concat()))) { "Older" }
        }
    };
    // A filter may scan the whole log, so a filtered page is not refreshed.
    let is_live = until.is_none() && filter_fields.iter().all(|(_, value)| value.is_empty());
    let content = html! {
        form.card.row role="search" {
            @for (name, value) in filter_fields { label { span.capital { (name) } input name=(name) value=(value); } }
            button.primary { "Filter" }
        }
        section.card { @if is_live { (render_live_region("entries", results)) } @else { (results) } }
        p.quiet { "To export it, run " code { "gateway audit --format csv" } "." }
    };
    Ok(admin.render_console_page("/admin/audit", "Audit trail", content))
}
