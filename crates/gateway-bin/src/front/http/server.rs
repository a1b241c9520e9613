//! The accept loop. It replaces `axum::serve`, which has no timeout for idle connections.

use std::{pin::pin, time::Duration};

use axum::{Router, serve::Listener};
use gateway_auth::{HttpError, PeerAddress};
use http::StatusCode;
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::net::TcpListener;
use tokio_io_timeout::TimeoutWriter;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::connections::ConnectionLimiter;

/// Also the idle timeout. It exceeds that of common load balancers, so that they close first.
const HEADER_TIMEOUT: Duration = Duration::from_mins(2);
/// A call cannot complete while its client does not read, so the connection is closed after this.
const WRITE_TIMEOUT: Duration = Duration::from_mins(1);

pub struct HttpServer {
    pub router: Router,
    pub max_connections: usize,
    pub shutdown_token: CancellationToken,
    /// Calls that continue after their client has disconnected.
    pub detached_tasks: TaskTracker,
}

impl HttpServer {
    /// Accepts connections until `shutdown_token` is cancelled, then waits for all calls.
    pub async fn serve(self, mut listener: TcpListener) {
        let router = self.router.fallback(async || {
            HttpError::new(StatusCode::NOT_FOUND, "No such route. The MCP endpoint is /mcp.")
        });
        // This converts each handler into a service once, instead of on every request.
        let service = TowerToHyperService::new(router.with_state(()));
        let connections = TaskTracker::new();
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
        let mut limiter = ConnectionLimiter::new(self.max_connections);
        while let Some((stream, peer)) =
            self.shutdown_token.run_until_cancelled(Listener::accept(&mut listener)).await
            && let Some(state) =
                self.shutdown_token.run_until_cancelled(limiter.admit_connection()).await
        {
            let eviction_token = state.eviction_token.clone();
            let _ = stream.set_nodelay(true);
            let mut stream = TimeoutWriter::new(stream);
            stream.set_timeout(Some(WRITE_TIMEOUT));
            let peer_address = PeerAddress(peer.ip().to_canonical());
            let service = service.clone();
            let service = service_fn(move |mut request: http::Request<_>| {
                request.extensions_mut().insert(peer_address);
                request.extensions_mut().insert(state.clone());
                service.call(request)
            });
            let connection = builder.serve_connection(TokioIo::new(Box::pin(stream)), service);
            let shutdown_token = self.shutdown_token.child_token();
            connections.spawn(eviction_token.run_until_cancelled_owned(async move {
                let mut connection = pin!(connection.with_upgrades());
                if shutdown_token.run_until_cancelled(&mut connection).await.is_none() {
                    connection.as_mut().graceful_shutdown();
                    let _ = connection.await;
                }
            }));
        }
        drop(listener);
        connections.close();
        connections.wait().await;
        self.detached_tasks.close();
        self.detached_tasks.wait().await;
    }
}
