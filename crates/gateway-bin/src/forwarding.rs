//! The HTTP route on which other gateway processes forward requests to this one's instances.

use std::{io, net::Ipv4Addr, sync::Arc};

use axum::{
    Router,
    extract::{Request, State},
    response::{IntoResponse, Response},
    routing::get,
    serve::ListenerExt,
};
use gateway_core::registry::{FORWARDING_PROTOCOL, ForwardingState};
use gateway_scheduler::Share;
use http::{StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

/// A replica also mounts the route on its main port, which other replicas can reach.
pub fn build_router<S>(forwarding: Arc<ForwardingState>) -> Router<S> {
    Router::new().route("/internal/instance", get(handle_upgrade_request)).with_state(forwarding)
}

/// Serves the route on a free loopback port, for the processes on this machine.
pub async fn listen_on_loopback(forwarding: Arc<ForwardingState>) -> io::Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    forwarding.set_url(format!("http://{}", listener.local_addr()?));
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    tokio::spawn(axum::serve(listener, build_router::<()>(forwarding)).into_future());
    Ok(())
}

/// The bearer token is that of one run, which only a reader of the data directory knows.
async fn handle_upgrade_request(
    State(forwarding): State<Arc<ForwardingState>>,
    request: Request,
) -> Response {
    let get_header = |name| request.headers().get(name)?.to_str().ok();
    let token = get_header(header::AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer "));
    let held_run = token.and_then(|token| forwarding.find_run(token));
    let is_supported = get_header(header::UPGRADE) == Some(FORWARDING_PROTOCOL);
    let Some(held_run) = held_run.filter(|_| is_supported) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    tokio::spawn(async move {
        if let Ok(stream) = hyper::upgrade::on(request).await {
            Share::get_unlimited().schedule(held_run.serve_connection(TokioIo::new(stream))).await;
        }
    });
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, FORWARDING_PROTOCOL)];
    (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
}
