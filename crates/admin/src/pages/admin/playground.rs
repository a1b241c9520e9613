//! The playground: runs a tool search with its scores explained, and calls a tool.

use std::sync::Arc;

use axum::{Form, extract::Query};
use gateway_auth::{AccessSnapshot, UserQueries};
use gateway_core::{
    CallOrigin, Caller,
    audit::{AuditEntry, AuditOutcome},
    ranking::{RelevanceScore, SearchHit},
};
use gateway_lazy::SearchRequest;
use gateway_protocol::{MAX_REQUEST_DEPTH, RawJson, RawObject, call::CallError};
use maud::{Markup, html};
use serde::Deserialize;
use serde_json::Value;

use crate::pages::{
    error::PageResult,
    request::{AuthenticatedAdmin, AuthenticatedUser},
    widgets::{format_duration, render_badge, render_card},
};

const MAX_DISPLAYED_BYTES: usize = 200_000;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PlaygroundForm {
    query: String,
    server: String,
    /// The user whose view is searched.
    user: String,
    tool: String,
    arguments: String,
}

pub async fn show_playground(
    AuthenticatedAdmin(admin): AuthenticatedAdmin,
    Query(form): Query<PlaygroundForm>,
) -> PageResult {
    let service = admin.build_admin_service();
    let mut caller = admin.to_caller();
    if !form.user.is_empty() {
        let user = service.get_user(&form.user).await?;
        if user.id != admin.principal.user {
            let mut principal =
                AccessSnapshot::build_principal(&user, "", &service.settings.auth.groups);
            // A catalog that was fetched with a user's credential is private to that user.
            principal.credential_cutoff = i64::MAX;
            caller.principal = Arc::new(principal);
        }
        service
            .record_audit_entry(
                AuditEntry::new("search.as_user", AuditOutcome::Ok).with_target(user.name),
            )
            .await?;
    }
    let results = if form.query.is_empty() {
        html! { p.empty { "Describe a task, such as “save a note”, to see what a model would find and why." } }
    } else {
        render_search_results(&admin, &caller, &form).await
    };
    let content = html! {
        form.card.row role="search" {
            label.broad { "Task" input type="search" name="query" value=(form.query) required autofocus; }
            label { "Server" select name="server" {
                option value="" { "Any" }
                @for entry in admin.state.registry.get_snapshot().entries() { option selected[entry.server.name == form.server] { (entry.server.name) } }
            } }
            label { "As seen by" select name="user" {
                option value="" { "Me" }
                @for user in service.store.list_users().await? { option selected[user.name == form.user] { (user.name) } }
            } }
            button.primary { "Search" }
        }
        (results)
    };
    Ok(admin.render_console_page("/admin/search", "Playground", content))
}

async fn render_search_results(
    admin: &AuthenticatedUser,
    caller: &Caller,
    form: &PlaygroundForm,
) -> Markup {
    let lazy = &admin.state.lazy;
    let view = admin.state.registry.get_view(caller);
    let search = SearchRequest {
        server: Some(form.server.clone()).filter(|server| !server.is_empty()),
        ..SearchRequest::new(&form.query)
    };
    let result = match lazy.search_tools(&view, &search).await {
        Ok(result) => result,
        Err(reason) => return html! { p.notice { (reason) } },
    };
    let ranking = &result.ranking;
    let names = lazy.get_name_table(&view);
    html! {
        p { "Match: " (render_badge(ranking.confidence.as_str())) @if let Some(reason) = &ranking.degradation_reason { " " span.quiet { (reason) } } }
        @if ranking.hits.is_empty() { p.empty { "No tool that this user may use fits." } }
        @for SearchHit { target, score, matched_example } in &ranking.hits {
            section.card {
                div.heading { h2 { code { (names.get_tool_name(target)) } } (render_badge(if target.tool.read_only { "read-only" } else { "writes" })) }
                p { (target.tool.get_summary()) }
                (render_score(score))
                @if let Some(example) = matched_example { p.quiet { "Matched the example “" (example) "”" } }
                details {
                    summary { "Run it, as yourself" }
                    pre { (format_json(&target.tool.input_schema)) }
                    (render_run_form(&names.get_tool_name(target), &build_argument_template(&target.tool.input_schema)))
                }
            }
        }
        details.card { summary { "The answer as a model gets it" } pre { (lazy.render_search_response(&view, result).await) } }
    }
}

fn render_score(score: &RelevanceScore) -> Markup {
    html! {
        @if score.get_total() == 0.0 { p.quiet { "Not ranked: the query or the choice of server leads here." } } @else {
            div.score {
                strong { (format!("{:.2}", score.get_total())) }
                svg viewBox="0 0 1 1" preserveAspectRatio="none" aria-hidden="true" {
                    rect.faint width=(score.get_total()) height="1" {}
                    rect.accent width=(score.vector_score) height="1" {}
                }
                span.legend.accent { (format!("{:.2} by meaning", score.vector_score)) @if let Some(cosine) = score.cosine { (format!(" (cosine {cosine:.2}, of which {:.2} learnt)", score.feedback_boost)) } }
                span.legend.faint { (format!("{:.2} by words (BM25 {:.1})", score.text_score, score.bm25)) }
            }
        }
    }
}

fn format_json(json: &RawJson) -> String {
    let text = json
        .decode::<Value>()
        .filter(|_| json.as_text().len() < MAX_DISPLAYED_BYTES)
        .map_or_else(|| json.as_text().into(), |value| format!("{value:#}"));
    // A precision in a format string panics above 65,535.
    let prefix = &text[..text.floor_char_boundary(MAX_DISPLAYED_BYTES)];
    if prefix.len() < text.len() { format!("{prefix}…") } else { text }
}

/// Returns an object with an empty string for each required argument.
fn build_argument_template(schema: &RawJson) -> String {
    let required: Vec<String> =
        schema.as_object().and_then(|schema| schema.decode_member("required")).unwrap_or_default();
    format!("{:#}", Value::Object(required.into_iter().map(|name| (name, "".into())).collect()))
}

fn render_run_form(tool: &str, arguments: &str) -> Markup {
    html! {
        form method="post" {
            input type="hidden" name="tool" value=(tool);
            label { "Arguments, as JSON" textarea name="arguments" rows="5" spellcheck="false" { (arguments) } }
            button.primary { "Run" }
        }
    }
}

pub async fn run_tool(
    AuthenticatedAdmin(admin): AuthenticatedAdmin,
    Form(PlaygroundForm { tool, arguments, .. }): Form<PlaygroundForm>,
) -> PageResult {
    let state = &admin.state;
    let started_at = std::time::Instant::now();
    let outcome = match RawObject::parse(arguments.clone(), MAX_REQUEST_DEPTH) {
        Ok(arguments) => {
            let invoker = &state.tool_invoker;
            invoker
                .invoke_tool(admin.to_caller(), &tool, arguments, CallOrigin::Person)
                .into_result()
                .await
        }
        Err(reason) => Err(CallError::NotRun(format!("the arguments: {reason}"))),
    };
    let is_ok = outcome.as_ref().is_ok_and(|result| !result.is_true("isError"));
    let result = html! {
        p { (render_badge(if is_ok { "ok" } else { "failed" })) " " span.quiet { (format_duration(started_at.elapsed().as_secs_f64() * 1000.0)) } }
        pre { @match outcome { Ok(result) => (format_json(&result.to_json())), Err(error) => (error) } }
    };
    Ok(admin.render_console_page(
        "/admin/search",
        &tool,
        html! { (render_card("Result", result)) (render_card("Run it again", render_run_form(&tool, &arguments))) },
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_result_is_truncated_at_char_boundary() {
        let prefix = format_json(&"é".repeat(MAX_DISPLAYED_BYTES).into());
        assert!(prefix.ends_with("é…") && prefix.len() <= MAX_DISPLAYED_BYTES + '…'.len_utf8());
    }
}
