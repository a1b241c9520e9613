//! Constructs the HTTP server and the authenticator from the gateway's components. No other module
//! of the HTTP front end depends on `Gateway`.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Context;
use gateway_admin::{PageState, build_page_routes};
use gateway_auth::{
    AuthEvent, Authenticator, AuthenticatorOptions, OidcClient, RequestPolicy, TokenSigner,
    build_oauth_routes,
};
use gateway_base::Secret;
use tokio::sync::mpsc;
use tokio_util::task::TaskTracker;

use super::{
    authentication::BearerAuthenticator,
    endpoint::{HttpState, build_mcp_routes},
    monitoring::build_monitoring_routes,
    replica_queries::ReplicaAssignment,
    replicas::{ReplicaRouter, detect_replica_url},
    server::HttpServer,
    session::SessionManager,
};
use crate::{forwarding, front::build_mcp_server, gateway::Gateway};

/// Also spawns the task that cancels the tasks and stops the instances of disabled users.
pub async fn open_authenticator(gateway: &Gateway) -> anyhow::Result<Arc<Authenticator>> {
    let (event_sender, mut event_receiver) = mpsc::unbounded_channel();
    let bridge = gateway.bridge.clone();
    let registry = gateway.registry.clone();
    tokio::spawn(async move {
        while let Some(AuthEvent::UserDisabled(user)) = event_receiver.recv().await {
            bridge.cancel_user_tasks(&user);
            registry.stop_instances(Some(&user), None);
        }
    });
    let admin_key = std::env::var("GATEWAY_ADMIN_KEY").ok().filter(|key| !key.is_empty());
    let options = AuthenticatorOptions {
        store: gateway.store.clone(),
        audit: gateway.audit.clone(),
        settings: gateway.auth_settings.clone(),
        signing_key: &gateway.get_vault().await?.signing_key,
        admin_key: admin_key.map(Secret::from),
        events: event_sender,
    };
    Ok(Authenticator::open(options).await?)
}

/// `authenticator` is `None` under the `local` profile.
pub async fn build_http_server(
    gateway: &Arc<Gateway>,
    authenticator: Option<Arc<Authenticator>>,
    listen_address: SocketAddr,
) -> anyhow::Result<HttpServer> {
    let signer = TokenSigner::new(&gateway.get_vault().await?.signing_key)?;
    let replicas = match authenticator {
        Some(_) => join_cluster(gateway, listen_address, signer.clone())?,
        None => None,
    };
    let forwarding_signer = replicas.is_some().then(|| signer.clone());
    let policy = RequestPolicy::new(gateway.auth_settings.clone(), forwarding_signer);
    let bearer_authenticator = BearerAuthenticator {
        policy: policy.clone(),
        authenticator: authenticator.clone(),
        audit: gateway.audit.clone(),
    };
    let detached_tasks = TaskTracker::new();

    let mut router = build_mcp_routes(HttpState {
        config: gateway.config.clone(),
        registry: gateway.registry.clone(),
        lazy: gateway.lazy.clone(),
        audit: gateway.audit.clone(),
        limiter: gateway.limiter.clone(),
        mcp: build_mcp_server(gateway),
        authenticator: bearer_authenticator.clone(),
        replicas: replicas.clone(),
        sessions: SessionManager::new(signer),
        detached_tasks: detached_tasks.clone(),
    });
    router = router.merge(build_monitoring_routes(
        bearer_authenticator,
        gateway.observers.clone(),
        gateway.shutdown_token.clone(),
    ));
    if let Some(authenticator) = &authenticator {
        router = router.merge(build_oauth_routes(authenticator.clone(), policy.clone()));
    }
    if replicas.is_some() {
        router = router.merge(forwarding::build_router(gateway.registry.get_forwarding().clone()));
    }
    router = router.merge(build_page_routes(PageState {
        settings: gateway.admin_settings.clone(),
        store: gateway.store.clone(),
        audit: gateway.audit.clone(),
        registry: gateway.registry.clone(),
        credentials: gateway.credentials.clone(),
        bridge: gateway.bridge.clone(),
        advisor: gateway.advisor.clone(),
        lazy: gateway.lazy.clone(),
        tool_invoker: gateway.pipeline.clone(),
        limiter: gateway.limiter.clone(),
        request_policy: policy,
        authenticator,
        oidc_client: OidcClient::default(),
        replica_forwarder: replicas.map(|replicas| replicas as _),
        detached_tasks: detached_tasks.clone(),
    }));
    Ok(HttpServer {
        router,
        max_connections: gateway.limiter.max_connections,
        shutdown_token: gateway.shutdown_token.clone(),
        detached_tasks,
    })
}

/// Returns `None` unless the store is PostgreSQL, the only one that replicas share.
fn join_cluster(
    gateway: &Gateway,
    listen_address: SocketAddr,
    signer: TokenSigner,
) -> anyhow::Result<Option<Arc<ReplicaRouter>>> {
    let config = gateway.config.load();
    let Some(database_url) = &config.database_url else { return Ok(None) };
    let url = match &config.replica_url {
        Some(url) => url.as_str().trim_end_matches('/').into(),
        None => detect_replica_url(listen_address, database_url.expose())
            .context("could not determine the address of this replica; set `replica_url`")?,
    };
    gateway.registry.get_forwarding().set_url(url.clone());
    let local_replica = ReplicaAssignment { process_id: gateway.process_id.clone(), url };
    Ok(Some(ReplicaRouter::start(local_replica, gateway.store.clone(), signer)?))
}
