//! The web pages. They are rendered on the server, and every value in them is escaped.

mod account;
mod admin;
mod connect;
mod consent;
mod error;
mod files;
mod forms;
mod keys;
mod layout;
mod middleware;
mod oauth_state;
mod request;
mod sign_in;
mod state;
mod widgets;

use std::sync::Arc;

use axum::{
    Router,
    middleware::from_fn_with_state,
    routing::{get, post},
};

use self::forms::{MAX_FORM_BYTES, ResponseCache};
pub use self::{
    forms::{FormSubmission, FormSubmissionQueries},
    state::{PageState, ReplicaForwarder},
};

pub fn build_page_routes<S>(state: PageState) -> Router<S> {
    let state = Arc::new(state);
    let mut routes = Router::new()
        .route("/", get(account::redirect_to_start_page))
        .route("/account", get(account::show_account).post(account::handle_account_action))
        .merge(admin::build_routes())
        .route("/assets/{file}", get(layout::serve_asset))
        .route(
            "/connect/{server}",
            get(connect::show_connect_form).post(connect::submit_connect_form),
        )
        .route("/oauth/callback", get(connect::handle_oauth_callback));
    if state.authenticator.is_some() {
        routes = routes
            .route("/sign-in", get(sign_in::show_sign_in_form).post(sign_in::sign_in_with_key))
            .route("/sign-in/oidc", get(sign_in::redirect_to_provider))
            .route("/sign-in/oidc/callback", get(sign_in::handle_oidc_callback))
            .route("/sign-out", post(sign_in::handle_sign_out))
            .route(
                "/oauth/authorize",
                get(consent::show_consent_form).post(consent::submit_consent_form),
            );
    }
    let form_state = (state.clone(), ResponseCache::default());
    // Innermost first.
    let error_layer = from_fn_with_state(state.clone(), middleware::render_page_error);
    // Files are streamed, so they bypass the middleware that buffers forms and pages.
    let file_routes = Router::new()
        .route("/account/files", get(files::download_file).post(files::upload_file))
        .route_layer(error_layer.clone());
    let routes = routes
        .route_layer(error_layer)
        .route_layer(from_fn_with_state(form_state, forms::deduplicate_submissions))
        .merge(file_routes)
        .route_layer(from_fn_with_state(state.clone(), middleware::enforce_page_security));
    state.request_policy.apply_security_layers(routes, MAX_FORM_BYTES).with_state(state)
}
