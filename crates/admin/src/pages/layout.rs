//! The page layouts and their static assets.

use axum::{
    extract::Path,
    response::{Html, IntoResponse, Response},
};
use gateway_core::caller::Principal;
use http::{StatusCode, header};
use maud::{DOCTYPE, Markup, html};

pub async fn serve_asset(Path(file): Path<String>) -> Response {
    let (content_type, content) = match file.as_str() {
        "style.css" => ("text/css; charset=utf-8", include_str!("assets/style.css")),
        "console.css" => ("text/css; charset=utf-8", include_str!("assets/console.css")),
        "console.js" => ("text/javascript; charset=utf-8", include_str!("assets/console.js")),
        "live.js" => ("text/javascript; charset=utf-8", include_str!("assets/live.js")),
        "icon.svg" => ("image/svg+xml", include_str!("assets/icon.svg")),
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    ([(header::CONTENT_TYPE, content_type), (header::CACHE_CONTROL, "max-age=300")], content)
        .into_response()
}

pub fn build_html_response(page: Markup) -> Response {
    Html(page.into_string()).into_response()
}

fn render_document(path_prefix: &str, title: &str, head: Markup, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · gateway" }
                link rel="stylesheet" href={ (path_prefix) "/assets/style.css" };
                link rel="icon" href={ (path_prefix) "/assets/icon.svg" };
                (head)
            }
            body { (body) }
        }
    }
}

fn render_logo(path_prefix: &str) -> Markup {
    html! { a.brand href={ (path_prefix) "/" } { img src={ (path_prefix) "/assets/icon.svg" } alt="" width="24" height="24"; "gateway" } }
}

pub fn render_dialog(path_prefix: &str, title: &str, content: Markup) -> Markup {
    render_document(
        path_prefix,
        title,
        html! {},
        html! { main.dialog { (render_logo(path_prefix)) section.card { h1 { (title) } (content) } } },
    )
}

const ADMIN_PAGES: [(&str, &str); 8] = [
    ("/admin", "Overview"),
    ("/admin/servers", "Servers"),
    ("/admin/search", "Playground"),
    ("/admin/tasks", "Tasks"),
    ("/admin/audit", "Audit trail"),
    ("/admin/users", "Users and keys"),
    ("/admin/advisor", "Find servers"),
    ("/admin/config", "Config"),
];

/// Renders a page with the navigation, in which the link to `section` is marked as current.
pub fn render_console_page(
    path_prefix: &str,
    principal: &Principal,
    can_sign_out: bool,
    section: &str,
    title: &str,
    content: Markup,
) -> Response {
    let head = html! {
        link rel="stylesheet" href={ (path_prefix) "/assets/console.css" };
        script src={ (path_prefix) "/assets/console.js" } defer {}
        script src={ (path_prefix) "/assets/live.js" } type="module" {}
    };
    let pages = ADMIN_PAGES
        .into_iter()
        .filter(|_| principal.permissions.is_admin())
        .chain([("/account", "My account")]);
    let body = html! {
        a.skip href="#content" { "Skip to content" }
        div.console {
            header {
                (render_logo(path_prefix))
                nav aria-label="Pages" {
                    @for (path, name) in pages {
                        a href={ (path_prefix) (path) } aria-current=[(path == section).then_some("page")] { (name) }
                    }
                }
                form.who method="post" action={ (path_prefix) "/sign-out" } {
                    span.quiet { (principal.name) }
                    @if can_sign_out { button.small { "Sign out" } }
                }
            }
            main #content { h1 { (title) } (content) }
        }
        div.refresh-status role="status" {
            p.notice #stale hidden { "The gateway does not answer, so this may be out of date." }
            p.notice.calm #paused hidden { "Updates are paused under the pointer, focus or selection. Move it away to resume." }
        }
    };
    build_html_response(render_document(path_prefix, title, head, body))
}
