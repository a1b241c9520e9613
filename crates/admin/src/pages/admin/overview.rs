//! The overview page: usage charts, servers and gateway processes.

use std::sync::{Arc, Weak};

use axum::extract::Query;
use gateway_base::run_blocking;
use gateway_core::{
    Caller, caller::Principal, catalog::CatalogSnapshot, registry::KnownToolQueries,
};
use gateway_lazy::{Exposure, count_definition_bytes, list_all_tools, tokens};
use gateway_protocol::ProtocolVersion;
use maud::{Markup, html};
use parking_lot::Mutex;
use serde::Deserialize;

use super::{
    charts::{ChartSeries, render_bar_chart},
    servers::render_server_table,
};
use crate::{
    node_status::{NodeStatus, list_node_statuses},
    pages::{
        error::PageResult,
        request::AuthenticatedAdmin,
        state::PageState,
        widgets::{
            format_compact_number, format_duration, render_card, render_live_region,
            render_relative_time, render_table,
        },
    },
    usage::{UsageStats, load_time_series},
};

const CHART_BUCKET_COUNT: usize = 60;
/// Each label, with the minutes of one chart bucket.
const TIME_RANGES: [(&str, i64); 3] = [("1 hour", 1), ("1 day", 24), ("1 week", 168)];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct OverviewQuery {
    range: usize,
}

/// The token counts of all tool definitions, and of those that the `search` exposure lists.
#[derive(Clone, Copy)]
struct ToolTokenCounts {
    total_tokens: usize,
    listed_tokens: usize,
    tokens_per_byte: f64,
}

pub async fn show_overview(
    AuthenticatedAdmin(admin): AuthenticatedAdmin,
    Query(OverviewQuery { range }): Query<OverviewQuery>,
) -> PageResult {
    let state = &admin.state;
    let (range_label, bucket_minutes) = TIME_RANGES[range.min(TIME_RANGES.len() - 1)];
    let buckets = load_time_series(&state.store, CHART_BUCKET_COUNT, bucket_minutes).await?;
    let nodes = list_node_statuses(&state.store).await?;
    let changes = state.store.list_tool_changes().await?;
    let token_counts = count_tool_tokens(state.clone()).await;
    let mut total = UsageStats::default();
    for bucket in &buckets {
        total.merge(bucket);
    }
    let estimate_saved_tokens = |stats: &UsageStats| {
        (stats.bytes_saved.max(0) as f64 * token_counts.tokens_per_byte).round()
    };
    let build_series = |name, css_class, get_value: &dyn Fn(&UsageStats) -> f64| ChartSeries {
        name,
        css_class,
        values: buckets.iter().map(get_value).collect(),
    };
    let format_latency =
        |quantile| total.get_latency_quantile_ms(quantile).map_or("–".into(), format_duration);
    let render_tile = |name: &str, value: String, caption: String| html! { div.card.tile { span.quiet { (name) } strong { (value) } span.quiet { (caption) } } };

    let dashboard = html! {
        (render_warnings(&nodes, &admin.build_href("/admin/config")))
        @if total.calls == 0 { p.notice.calm { "No tool was called in this time. " a href=(admin.build_href("/account")) { "Connect a client" } ", or try the " a href=(admin.build_href("/admin/search")) { "playground" } "." } }
        div.tiles {
            (render_tile("Tool calls", format_compact_number(total.calls as f64), format!("{} tasks running", nodes.iter().map(|node| node.running_tasks).sum::<usize>())))
            (render_tile("Errors", format_compact_number(total.errors as f64), format!("{:.1}% of calls", total.errors as f64 * 100.0 / total.calls.max(1) as f64)))
            (render_tile("Median latency", format_latency(0.5), format!("95% within {}", format_latency(0.95))))
            (render_tile("Tokens saved, about", format_compact_number(estimate_saved_tokens(&total)), format!("A model sees {} in place of {}", format_compact_number(token_counts.listed_tokens as f64), format_compact_number(token_counts.total_tokens as f64))))
        }
        div.pair {
            (render_bar_chart("Tool calls", range_label, &[build_series("calls", "accent", &|stats| stats.calls as f64)], format_compact_number))
            (render_bar_chart("Errors", range_label, &[build_series("errors", "bad", &|stats| stats.errors as f64)], format_compact_number))
            (render_bar_chart("Latency", range_label, &[build_series("95th percentile", "faint", &|stats| stats.get_latency_quantile_ms(0.95).unwrap_or(0.0)), build_series("median", "accent", &|stats| stats.get_latency_quantile_ms(0.5).unwrap_or(0.0))], format_duration))
            (render_bar_chart("Tokens saved", range_label, &[build_series("tokens", "accent", &estimate_saved_tokens)], format_compact_number))
        }
        (render_card("Servers", render_server_table(&admin, &nodes, &changes)))
        (render_card("Gateways on this store", render_node_table(&nodes)))
    };
    let content = html! {
        nav.tabs aria-label="Time" { @for (index, (name, _)) in TIME_RANGES.iter().enumerate() { a href={ "?range=" (index) } aria-current=[(*name == range_label).then_some("true")] { (name) } } }
        (render_live_region("figures", dashboard))
    };
    Ok(admin.render_console_page("/admin", "Overview", content))
}

fn render_warnings(nodes: &[NodeStatus], config_page: &str) -> Markup {
    html! {
        @if nodes.iter().any(|node| node.reload_error.is_some()) { p.notice { "The latest edit of the config is not in force. " a href=(config_page) { "See why" } "." } }
        @if nodes.iter().any(|node| !node.unmatched_patterns.is_empty()) { p.notice { "A pattern in the config matches no tool. " a href=(config_page) { "See which" } "." } }
    }
}

fn render_node_table(nodes: &[NodeStatus]) -> Markup {
    let rows = nodes.iter().map(|node| {
        html! { td { code { (node.address) } } td { (node.pid) } td { (render_relative_time(Some(node.started_at))) } td { @if let Some(mib) = node.memory_mib { (mib) " MiB" } } }
    });
    render_table(
        &["Address", "Process", "Started", "Memory, with its servers"],
        rows,
        "None has reported yet.",
    )
}

/// Counting is slow, so the result is cached for each catalog snapshot.
async fn count_tool_tokens(state: Arc<PageState>) -> ToolTokenCounts {
    static TOKEN_COUNT_CACHE: Mutex<Option<(Weak<CatalogSnapshot>, ToolTokenCounts)>> =
        Mutex::new(None);
    run_blocking(move || {
        let caller = Caller::new(Principal::new_local_admin(), ProtocolVersion::MODERN);
        let view = state.registry.get_view(&caller);
        let mut cache = TOKEN_COUNT_CACHE.lock();
        cache.take_if(|(snapshot, _)| snapshot.as_ptr() != Arc::as_ptr(view.snapshot()));
        let compute_counts = || {
            let tools = list_all_tools(&state.lazy.get_name_table(&view), &view);
            let total_tokens = tokens::count_tool_tokens(&tools);
            let bytes = tools.iter().map(count_definition_bytes).sum::<usize>();
            let listed_tokens = tokens::count_tool_tokens(&state.lazy.list_tools(
                &view,
                &caller,
                &Exposure::Search,
            ));
            (
                Arc::downgrade(view.snapshot()),
                ToolTokenCounts {
                    total_tokens,
                    listed_tokens,
                    tokens_per_byte: total_tokens as f64 / bytes.max(1) as f64,
                },
            )
        };
        cache.get_or_insert_with(compute_counts).1
    })
    .await
}
