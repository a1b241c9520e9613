//! The page of all users' tasks. It does not show their results, which are private.

use axum::Form;
use gateway_async_bridge::{TaskQueries, TaskStatus};
use gateway_auth::AccessSnapshot;
use gateway_base::time::get_unix_time_ms;
use maud::html;
use serde::Deserialize;

use crate::pages::{
    error::PageResult,
    request::{AuthenticatedAdmin, append_query},
    widgets::{
        format_duration, render_action_button, render_badge, render_live_region,
        render_relative_time, render_table,
    },
};

const MAX_DISPLAYED_TASKS: i64 = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CancelTaskForm {
    id: String,
    user: String,
}

pub async fn list_tasks(AuthenticatedAdmin(admin): AuthenticatedAdmin) -> PageResult {
    let store = &admin.state.store;
    let tasks = store.list_latest_tasks(MAX_DISPLAYED_TASKS).await?;
    let access = AccessSnapshot::load(store).await?;
    let rows = tasks.iter().map(|task| {
        let is_working = task.status == TaskStatus::Working;
        let short_id = format!("{:.8}", task.id);
        let user_name = access.users.get(&task.user).map_or(task.user.as_str(), |user| &user.name);
        let confirmation = format!("Cancel {user_name}'s task {short_id} ({}/{})? It may have done part of its work.", task.server, task.tool);
        html! {
            td { a href=(admin.build_href(&append_query("/admin/audit", &[("task", &task.id)]))) { code { (short_id) } } }
            td { (user_name) }
            td.clipped { (task.server) "/" (task.tool) }
            td { (render_badge(if task.is_tool_error { "tool_error" } else { task.status.as_str() })) }
            td { (render_relative_time(Some(task.created_at))) }
            td { (format_duration((if is_working { get_unix_time_ms() } else { task.updated_at } - task.created_at) as f64)) }
            td.actions { @if is_working { (render_action_button("Cancel", "cancel", &[("id", &task.id), ("user", task.user.as_str())], Some(&confirmation))) } }
        }
    });
    let tasks = render_table(
        &["Task", "User", "Tool", "State", "Began", "Took", ""],
        rows,
        "There are no tasks. A call becomes one when it is slow.",
    );
    Ok(admin.render_console_page(
        "/admin/tasks",
        "Tasks",
        html! { section.card { (render_live_region("tasks", tasks)) } },
    ))
}

pub async fn cancel_task(
    AuthenticatedAdmin(admin): AuthenticatedAdmin,
    Form(CancelTaskForm { id, user }): Form<CancelTaskForm>,
) -> PageResult {
    let service = admin.build_admin_service();
    service.cancel_task(&admin.state.bridge, &user.as_str().into(), &id).await?;
    Ok(admin.redirect_to_path("/admin/tasks"))
}
