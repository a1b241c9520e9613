//! The page that finds installable servers. It does not change the config.

use axum::extract::Query;
use gateway_advisor::servers::RecommendationRequest;
use maud::html;
use serde::Deserialize;

use crate::pages::{
    error::{PageError, PageResult},
    request::AuthenticatedAdmin,
    widgets::render_copyable_text,
};

const MAX_DISPLAYED_SERVERS: usize = 6;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AdvisorQuery {
    query: String,
}

pub async fn show_advisor(
    AuthenticatedAdmin(admin): AuthenticatedAdmin,
    Query(AdvisorQuery { query }): Query<AdvisorQuery>,
) -> PageResult {
    let request =
        RecommendationRequest { text: query.clone(), categories: Vec::new(), tags: Vec::new() };
    let recommendations = if query.is_empty() {
        None
    } else {
        Some(
            admin
                .state
                .advisor
                .get_server_finder()
                .recommend_servers(&request)
                .await
                .map_err(PageError::from_bad_request)?,
        )
    };
    let content = html! {
        form.card.row role="search" {
            label.broad { "What should it do?" input type="search" name="query" value=(query) required autofocus; }
            button.primary { "Find" }
        }
        @if let Some(recommendations) = recommendations {
            @for (provider, reason) in recommendations.provider_errors.iter().chain(&recommendations.incomplete_reasons) { p.notice { (provider) ": " (reason) } }
            @if recommendations.servers.is_empty() { p.empty { "No server fits. Try other words." } }
            @else { p.quiet { "These are strangers' programs. Review one before you add its entry to the config file." } }
            @for candidate in recommendations.servers.iter().take(MAX_DISPLAYED_SERVERS) {
                section.card {
                    div.heading { h2 { (candidate.server.name) } span.quiet { "from " (candidate.providers.join(", ")) } }
                    p { (candidate.server.description) }
                    @if let Some(url) = candidate.server.repository.as_ref().filter(|url| url.starts_with("https://")) { p { a href=(url) rel="noreferrer" { (url) } } }
                    @match candidate.server.build_config_entry(None, None) {
                        Ok(entry) => {
                            (render_copyable_text(&entry.to_toml()))
                            @if !entry.variables.is_empty() { p.quiet { "It needs the variables " (Vec::from_iter(entry.variables).join(", ")) "." } }
                        }
                        Err(reason) => p.quiet { (reason) },
                    }
                }
            }
        } @else { p.empty { "Describe a task, such as “run SQL”, to find servers that you could add." } }
    };
    Ok(admin.render_console_page("/admin/advisor", "Find servers", content))
}
