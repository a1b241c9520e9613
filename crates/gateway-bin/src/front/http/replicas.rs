//! Each user is assigned to one replica, and the other replicas forward that user's requests to it.
//!
//! So a user's instances, activations, suspended calls, subscriptions and limits are all in one
//! process, and the layers need no knowledge of replicas.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use axum::{body::Body, response::Response};
use bytes::Bytes;
use gateway_admin::ReplicaForwarder;
use gateway_auth::{FORWARDING_TOKEN_HEADER, ForwardingToken, HttpError, TokenSigner};
use gateway_core::UserId;
use gateway_net::{create_client_builder, describe_error};
use gateway_store::{HEARTBEAT_TIMEOUT, Store};
use http::{HeaderMap, StatusCode, header, request::Parts, uri::PathAndQuery};
use parking_lot::RwLock;
use tokio::time::{Instant, timeout};
use url::Url;

use super::replica_queries::{ReplicaAssignment, ReplicaQueries};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Exceeds the SSE keep-alive interval, so it elapses only if the other machine is down.
const READ_TIMEOUT: Duration = Duration::from_secs(90);
/// Shorter than the server's idle timeout, so that the client closes an idle connection first.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// If a claim takes longer, the request is served locally.
const ASSIGNMENT_CLAIM_TIMEOUT: Duration = Duration::from_millis(500);
const ASSIGNMENT_REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const MAX_FORWARDING_ATTEMPTS: usize = 2;
const DEFAULT_POSTGRES_PORT: u16 = 5432;

pub struct ReplicaRouter {
    local_replica: ReplicaAssignment,
    store: Store,
    signer: TokenSigner,
    client: reqwest::Client,
    assignments: RwLock<HashMap<UserId, CachedAssignment>>,
}

struct CachedAssignment {
    replica: ReplicaAssignment,
    cached_at: Instant,
}

impl ReplicaRouter {
    /// Spawns the task that refreshes the assignments from `store`.
    pub fn start(
        local_replica: ReplicaAssignment,
        store: Store,
        signer: TokenSigner,
    ) -> reqwest::Result<Arc<Self>> {
        let client = create_client_builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT)
            .pool_idle_timeout(POOL_IDLE_TIMEOUT)
            .build()?;
        let router =
            Arc::new(Self { local_replica, store, signer, client, assignments: RwLock::default() });
        tokio::spawn(router.clone().run_assignment_refresh_loop());
        Ok(router)
    }

    /// While the store is unavailable, the cached assignments stay in effect.
    async fn run_assignment_refresh_loop(self: Arc<Self>) {
        let mut store_available_since = Instant::now();
        loop {
            let queried_at = Instant::now();
            match self.store.list_replica_assignments().await {
                Ok(stored) if queried_at.elapsed() < HEARTBEAT_TIMEOUT / 2 => {
                    let mut cache = self.assignments.write();
                    // Right after a store outage, the heartbeats of all replicas are stale.
                    if store_available_since.elapsed() > HEARTBEAT_TIMEOUT {
                        cache.retain(|user, cached| {
                            cached.cached_at > queried_at || stored.contains_key(user)
                        });
                    }
                    for (user, replica) in stored {
                        // A claim that completed during the query is newer than its result.
                        if cache.get(&user).is_none_or(|cached| cached.cached_at < queried_at) {
                            cache.insert(user, CachedAssignment { replica, cached_at: queried_at });
                        }
                    }
                }
                _ => store_available_since = Instant::now(),
            }
            tokio::time::sleep(ASSIGNMENT_REFRESH_INTERVAL).await;
        }
    }

    /// Returns the response of the user's replica, or `None` if this one must serve the request.
    pub async fn forward_request(
        &self,
        user: &UserId,
        request: &Parts,
        client_address: IpAddr,
        body: &Bytes,
    ) -> Result<Option<Response>, HttpError> {
        if let Some(token) = ForwardingToken::from_headers(&self.signer, &request.headers) {
            if token.process_id == self.local_replica.process_id {
                return Ok(None);
            }
            // This process listens on the address of a replica that has exited.
            let message = "The replica that this request is addressed to has exited.";
            return Err(HttpError::new(StatusCode::MISDIRECTED_REQUEST, message));
        }
        let cached_replica = self.assignments.read().get(user).map(|cached| cached.replica.clone());
        let mut replica = match cached_replica {
            Some(replica) => replica,
            None => self.claim_assignment(user, "").await,
        };
        // A request is retried only if it provably was not delivered.
        for _ in 0..MAX_FORWARDING_ATTEMPTS {
            if replica == self.local_replica {
                break;
            }
            let reason = match self.send_request(&replica, request, client_address, body).await {
                Ok(response) if response.status() != StatusCode::MISDIRECTED_REQUEST => {
                    return Ok(Some(convert_forwarded_response(response)));
                }
                Ok(_) => "another process listens on its address".into(),
                Err(error) if error.is_connect() => describe_error(error),
                Err(error) => {
                    let reason = describe_error(error);
                    tracing::warn!(reason, "a request to another replica failed");
                    let message = "The outcome is unknown, so check before you repeat the call: \
                                   the replica that received it did not respond.";
                    return Err(HttpError::new(StatusCode::BAD_GATEWAY, message));
                }
            };
            tracing::warn!(
                url = replica.url,
                reason,
                "reassigning a user from an unreachable replica; if it is running, check `replica_url`"
            );
            replica = self.claim_assignment(user, &replica.process_id).await;
        }
        Ok(None)
    }

    async fn claim_assignment(&self, user: &UserId, unreachable_id: &str) -> ReplicaAssignment {
        let claim = self.store.claim_replica_assignment(user, &self.local_replica, unreachable_id);
        let Ok(Ok(replica)) = timeout(ASSIGNMENT_CLAIM_TIMEOUT, claim).await else {
            return self.local_replica.clone();
        };
        let cached = CachedAssignment { replica: replica.clone(), cached_at: Instant::now() };
        self.assignments.write().insert(user.clone(), cached);
        replica
    }

    async fn send_request(
        &self,
        replica: &ReplicaAssignment,
        request: &Parts,
        client_address: IpAddr,
        body: &Bytes,
    ) -> reqwest::Result<reqwest::Response> {
        let path = request.uri.path_and_query().map_or("", PathAndQuery::as_str);
        let token = ForwardingToken { process_id: replica.process_id.clone(), client_address };
        let mut headers = request.headers.clone();
        strip_hop_by_hop_headers(&mut headers);
        headers.remove(FORWARDING_TOKEN_HEADER);
        self.client
            .request(request.method.clone(), format!("{}{path}", replica.url))
            .headers(headers)
            .header(FORWARDING_TOKEN_HEADER, token.to_header_value(&self.signer))
            .body(body.clone())
            .send()
            .await
    }
}

fn strip_hop_by_hop_headers(headers: &mut HeaderMap) {
    for name in [
        header::CONNECTION,
        header::TRANSFER_ENCODING,
        header::CONTENT_LENGTH,
        header::EXPECT,
        header::UPGRADE,
    ] {
        headers.remove(name);
    }
}

fn convert_forwarded_response(response: reqwest::Response) -> Response {
    let mut response = http::Response::from(response).map(Body::new);
    strip_hop_by_hop_headers(response.headers_mut());
    response
}

/// The default `replica_url`. For a wildcard `listen_address`, its host is the address of the
/// interface that routes to the database.
pub fn detect_replica_url(listen_address: SocketAddr, database_url: &str) -> Option<String> {
    let mut ip = listen_address.ip();
    if ip.is_unspecified() {
        ip = find_source_address(ip, &Url::parse(database_url).ok()?)?;
    }
    Some(format!("http://{}", SocketAddr::new(ip, listen_address.port())))
}

fn find_source_address(wildcard_ip: IpAddr, database_url: &Url) -> Option<IpAddr> {
    // All clients of a Unix socket are on this machine.
    if database_url.host_str().is_none_or(|host| host.starts_with('%')) {
        return Some(Ipv4Addr::LOCALHOST.into());
    }
    let addresses = database_url.socket_addrs(|| Some(DEFAULT_POSTGRES_PORT)).ok()?;
    let socket = UdpSocket::bind((wildcard_ip, 0)).ok()?;
    // Connecting a UDP socket selects a route, and sends no packet.
    socket.connect(&*addresses).ok()?;
    Some(socket.local_addr().ok()?.ip().to_canonical())
}

impl ReplicaForwarder for ReplicaRouter {
    fn forward_page_request<'a>(
        &'a self,
        user: &'a UserId,
        parts: &'a Parts,
        client_address: IpAddr,
        body: &'a Bytes,
    ) -> gateway_core::BoxFuture<'a, Result<Option<Response>, HttpError>> {
        Box::pin(self.forward_request(user, parts, client_address, body))
    }
}
