//! Shared page components.

use gateway_base::time::{format_rfc3339, get_unix_time_ms};
use maud::{Markup, html};

/// `live.js` refreshes `content` every few seconds.
pub fn render_live_region(id: &str, content: Markup) -> Markup {
    html! { div id=(id) data-live { (content) } }
}

pub fn render_card(title: &str, content: Markup) -> Markup {
    html! { section.card { h2 { (title) } (content) } }
}

/// Renders `empty_message` if there are no rows.
pub fn render_table(
    columns: &[&str],
    rows: impl IntoIterator<Item = Markup>,
    empty_message: &str,
) -> Markup {
    let rows: Vec<_> = rows.into_iter().collect();
    html! {
        @if rows.is_empty() { p.empty { (empty_message) } } @else {
            div.scroll tabindex="0" {
                table {
                    thead { tr { @for column in columns { th scope="col" { (column) } } } }
                    tbody { @for row in rows { tr { (row) } } }
                }
            }
        }
    }
}

pub fn render_badge(state: &str) -> Markup {
    let css_class = match state {
        "running" | "ok" | "active" | "completed" | "connected" | "clear" => "good",
        "starting" | "working" | "task" | "held" | "new" | "changed" | "removed" | "lapsed"
        | "refused" | "several" => "warn",
        "failing" | "failed" | "error" | "tool_error" | "unknown" | "not_run" | "lost"
        | "disabled" => "bad",
        _ => "",
    };
    html! { span class={ "badge " (css_class) } { (state.replace('_', " ")) } }
}

/// Renders a form that posts `action` and `fields` to the current page.
pub fn render_action_button(
    label: &str,
    action: &str,
    fields: &[(&str, &str)],
    confirmation: Option<&str>,
) -> Markup {
    html! {
        form.inline method="post" data-confirm=[confirmation] {
            @for (name, value) in fields { input type="hidden" name=(name) value=(value); }
            button.small.danger[confirmation.is_some()] name="act" value=(action) { (label) }
        }
    }
}

pub fn render_copyable_text(text: &str) -> Markup {
    html! { div.copyable { pre { (text) } button.small type="button" data-copy { "Copy" } } }
}

/// Renders the time since or until `timestamp_ms`.
pub fn render_relative_time(timestamp_ms: Option<i64>) -> Markup {
    let Some(timestamp_ms) = timestamp_ms else { return html! { span.quiet { "never" } } };
    let seconds = (get_unix_time_ms() - timestamp_ms) / 1000;
    let duration = match seconds.abs() {
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    };
    html! { time datetime=(format_rfc3339(timestamp_ms)) title=(format_rfc3339(timestamp_ms)) { @if seconds < 0 { "in " (duration) } @else { (duration) " ago" } } }
}

/// Formats 1234 as "1.2k".
pub fn format_compact_number(number: f64) -> String {
    let (scaled, unit) = [(1e9, "G"), (1e6, "M"), (1e3, "k")]
        .into_iter()
        .find(|(threshold, _)| number >= *threshold)
        .map_or((number, ""), |(threshold, unit)| (number / threshold, unit));
    let text = if scaled < 100.0 { format!("{scaled:.1}") } else { format!("{scaled:.0}") };
    format!("{}{unit}", text.trim_end_matches(".0"))
}

pub fn format_duration(duration_ms: f64) -> String {
    if duration_ms < 1000.0 {
        format!("{} ms", format_compact_number(duration_ms))
    } else {
        format!("{} s", format_compact_number(duration_ms / 1000.0))
    }
}
