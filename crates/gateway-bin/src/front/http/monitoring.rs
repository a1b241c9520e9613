//! The liveness, readiness and metrics routes.

use std::sync::Arc;

use axum::{
    Router,
    extract::State,
    response::{IntoResponse, Response},
    routing::get,
};
use gateway_auth::HttpError;
use gateway_core::permissions::Permissions;
use http::{StatusCode, header, request::Parts};
use tokio_util::sync::CancellationToken;

use super::authentication::BearerAuthenticator;
use crate::telemetry::RequestObservers;

pub fn build_monitoring_routes(
    authenticator: BearerAuthenticator,
    observers: Arc<RequestObservers>,
    shutdown_token: CancellationToken,
) -> Router {
    Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(check_readiness).with_state(shutdown_token))
        .route("/metrics", get(serve_metrics).with_state((authenticator, observers)))
}

/// A failed upstream server or an unavailable store does not affect readiness, because other calls
/// still succeed.
async fn check_readiness(
    State(shutdown_token): State<CancellationToken>,
) -> (StatusCode, &'static str) {
    if shutdown_token.is_cancelled() {
        (StatusCode::SERVICE_UNAVAILABLE, "stopping\n")
    } else {
        (StatusCode::OK, "ready\n")
    }
}

async fn serve_metrics(
    State((authenticator, observers)): State<(BearerAuthenticator, Arc<RequestObservers>)>,
    request: Parts,
) -> Result<Response, HttpError> {
    let policy = &authenticator.policy;
    let address = policy.get_client_address(&request);
    let principal = authenticator.authenticate_request(&request, address).await?;
    if !principal.check_permissions(&policy.settings.load().groups, Permissions::can_read_metrics) {
        let message =
            "`/metrics` requires the key of an admin, or of a group with `metrics = true`.";
        return Err(HttpError::new(StatusCode::FORBIDDEN, message));
    }
    let body = match observers.telemetry.get() {
        Some(telemetry) => telemetry.render_prometheus_metrics().await,
        None => String::new(),
    };
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], body).into_response())
}
