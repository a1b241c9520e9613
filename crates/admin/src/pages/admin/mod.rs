//! The admin pages. Every handler takes an `AuthenticatedAdmin`.

mod advisor;
mod audit;
mod charts;
mod config;
mod overview;
mod playground;
mod servers;
mod tasks;
mod users;

use std::sync::Arc;

use axum::{Router, routing::get};

use super::state::PageState;

pub fn build_routes() -> Router<Arc<PageState>> {
    Router::new()
        .route("/admin", get(overview::show_overview))
        .route("/admin/servers", get(servers::list_servers))
        .route(
            "/admin/servers/{name}",
            get(servers::show_server).post(servers::handle_server_action),
        )
        .route("/admin/search", get(playground::show_playground).post(playground::run_tool))
        .route("/admin/tasks", get(tasks::list_tasks).post(tasks::cancel_task))
        .route("/admin/audit", get(audit::show_audit_log))
        .route("/admin/users", get(users::show_users).post(users::handle_user_action))
        .route("/admin/advisor", get(advisor::show_advisor))
        .route("/admin/config", get(config::show_config))
}
