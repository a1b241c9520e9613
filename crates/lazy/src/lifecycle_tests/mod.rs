//! Activation and the registry together, on a paused clock.

mod mock_servers;

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use gateway_base::time::Millis;
use gateway_core::{
    BoxFuture, Call, CallError, Caller, LayerStack, ProtocolVersion, RawObject, Resolution,
    ToolRequest,
    caller::Principal,
    catalog::CatalogView,
    permissions::Permissions,
    ranking::{Ranker, Ranking},
    registry::{CapacityLimits, Registry},
    server::{Isolation, ServerConfig, ServerSpec, StdioConfig, UpstreamConfig},
};
use gateway_sandbox::ProcessSettings;
use rand::prelude::*;
use tokio::time::sleep;

use self::mock_servers::FakeConnector;
use crate::{Exposure, LazyLayer, LazySettings, NamingScheme};

const ONE_SECOND: Duration = Duration::from_secs(1);

struct NoopRanker;

impl Ranker for NoopRanker {
    fn rank_tools<'a>(
        &'a self,
        _: &'a CatalogView,
        _: &'a str,
        _: usize,
    ) -> BoxFuture<'a, Ranking> {
        Box::pin(async { Ranking::default() })
    }
}

struct TestHarness {
    connector: FakeConnector,
    registry: Arc<Registry>,
    lazy: Arc<LazyLayer>,
}

fn build_process_settings() -> ProcessSettings {
    ProcessSettings {
        download_directory: None,
        cache_name_salt: Default::default(),
        data_dir: "/nonexistent".into(),
        use_instance_home: false,
        is_sandbox_supported: false,
        get_available_memory: || None,
    }
}

fn build_server_config(name: &str) -> ServerConfig {
    ServerConfig::from_spec(
        name,
        ServerSpec { command: Some("first".into()), ..ServerSpec::default() },
    )
}

fn get_stdio_config_mut(server: &mut ServerConfig) -> &mut StdioConfig {
    let UpstreamConfig::Stdio(stdio) = &mut server.upstream else {
        panic!("{} is not a stdio server", server.name)
    };
    stdio
}

fn build_caller(user: &str, session: usize) -> Caller {
    let permissions = Permissions::from_groups(&[], &Default::default());
    let principal = Principal::new(user.into(), user, user, permissions);
    Caller {
        session: Some(format!("{user}{session}").into()),
        ..Caller::new(Arc::new(principal), ProtocolVersion::LATEST_LEGACY)
    }
}

fn build_capacity_limits(instances: usize) -> CapacityLimits {
    CapacityLimits {
        max_instances: NonZeroUsize::new(instances).unwrap(),
        ..CapacityLimits::default()
    }
}

impl TestHarness {
    async fn new(
        seed: u64,
        process_settings: ProcessSettings,
        servers: Vec<ServerConfig>,
        limits: CapacityLimits,
    ) -> Self {
        let connector = FakeConnector::new(seed);
        let registry = Registry::new(Box::new(connector.clone()), process_settings, None);
        registry.configure(servers, limits).await;
        registry.fetch_all_catalogs().await;
        sleep(ONE_SECOND).await;
        let naming = NamingScheme { prefix: String::new(), max_length: 64 };
        let settings = LazySettings {
            naming,
            token_budget: 1000,
            pinned_tools: Vec::new(),
            promotion_delay: Millis(4_000),
            has_previews: true,
            turn_idle_timeout: Millis(60_000),
            max_sessions_per_user: 1000,
            session_idle_timeout: Millis(600_000),
        };
        Self {
            connector,
            lazy: LazyLayer::new(settings, registry.clone(), Arc::new(NoopRanker), &[]),
            registry,
        }
    }

    fn call_tool(&self, caller: &Caller, server: &str, tool: &str) -> Call {
        let params = RawObject::new().with_member("name", format!("{server}__{tool}"));
        let request = ToolRequest::new(caller.clone(), params, false).unwrap();
        let turn_guard = self.lazy.sessions.track_call(caller);
        let layers = LayerStack::new(vec![self.registry.clone()]);
        let call = match self.lazy.resolver.resolve_call(request, &Exposure::Activate, None) {
            Resolution::Resolved(invocation) => layers.call(invocation),
            Resolution::Pending(pending) => Call::from_deferred(async move {
                pending
                    .invocation
                    .await
                    .map_or_else(Call::from_result, |invocation| layers.call(invocation))
            }),
            Resolution::Rejected(call) => call,
        };
        call.with_guard(turn_guard)
    }

    fn list_running_instances(&self) -> Vec<String> {
        let mut running: Vec<_> = self
            .connector
            .0
            .lock()
            .running
            .keys()
            .map(|(server, _, directory)| format!("{server}/{directory}"))
            .collect();
        running.sort();
        running
    }
}

#[tokio::test(start_paused = true)]
async fn random_events_cause_no_lease_leak_duplicate_start_or_stale_catalog() {
    for seed in 0..150 {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut servers = vec![
            ServerConfig { warm_idle_ms: Millis(0), ..build_server_config("a") },
            ServerConfig { isolation: Isolation::Shared, ..build_server_config("b") },
            ServerConfig {
                isolation: Isolation::Session,
                release_on_turn_end: false,
                reconnect_attempts: 3,
                ..build_server_config("c")
            },
        ];
        let max_instances = *[3, 6, 100].choose(&mut rng).unwrap();
        let harness = TestHarness::new(
            seed,
            build_process_settings(),
            servers.clone(),
            build_capacity_limits(max_instances),
        )
        .await;
        let callers = [build_caller("ada", 0), build_caller("ada", 1), build_caller("bob", 0)];
        harness.connector.0.lock().failure_rate = 0.1;

        let mut calls = Vec::new();
        for step in 0..120 {
            let caller = callers.choose(&mut rng).unwrap();
            let server_index = rng.random_range(0..servers.len());
            let name = servers[server_index].name.clone();
            match rng.random_range(0..14) {
                0..=3 => {
                    calls.push(tokio::spawn(harness.call_tool(caller, &name, "work").into_result()))
                }
                4 | 5 => calls
                    .push(tokio::spawn(harness.call_tool(caller, &name, "activate").into_result())),
                6 => calls.push(tokio::spawn(
                    harness.call_tool(caller, &name, "deactivate").into_result(),
                )),
                7 => {
                    if let Some(call) = calls.last() {
                        call.abort();
                    }
                }
                8 => harness.lazy.sessions.end_turn(caller),
                9 => harness.lazy.sessions.end_session(caller),
                10 => harness.connector.crash_server(&name),
                11 => harness.connector.change_tools(&name),
                12 => harness.registry.prewarm_instance(caller, &name),
                _ => {
                    match rng.random_range(0..3) {
                        0 => {
                            get_stdio_config_mut(&mut servers[server_index]).program.command =
                                format!("step {step}")
                        }
                        1 => {
                            servers[server_index].enabled = !servers[server_index].enabled;
                            get_stdio_config_mut(&mut servers[server_index]).program.command =
                                format!("step {step}");
                        }
                        _ => servers[server_index].warm_idle_ms = Millis(rng.random_range(0..5000)),
                    }
                    harness
                        .registry
                        .configure(servers.clone(), build_capacity_limits(max_instances))
                        .await;
                    harness.registry.start_background_instances();
                }
            }
            sleep(Duration::from_millis(
                *[0, 0, 1, 50, 300, 2000, 70_000].choose(&mut rng).unwrap(),
            ))
            .await;
        }
        for call in calls {
            let result = tokio::time::timeout(ONE_SECOND * 600, call)
                .await
                .unwrap_or_else(|_| panic!("{seed}: a call never ended"));
            assert!(!result.as_ref().is_err_and(|error| error.is_panic()), "{seed}");
            if let Ok(Err(error)) = result {
                let cause = error.get_cause();
                let is_from_reload = cause.contains("was stopped") || cause.contains("has changed");
                assert!(!is_from_reload, "{seed}: {cause}");
            }
        }

        // The catalog of each running instance must be current.
        harness.connector.0.lock().failure_rate = 0.0;
        sleep(ONE_SECOND * 5).await;
        for (caller, config) in
            callers.iter().flat_map(|caller| servers.iter().map(move |config| (caller, config)))
        {
            let is_caller_directory = |directory: &str| {
                directory == "shared" || directory.contains(caller.get_user_id().as_str())
            };
            let state = harness.connector.0.lock();
            if state
                .running
                .keys()
                .any(|(name, _, directory)| *name == config.name && is_caller_directory(directory))
            {
                let current =
                    format!("edition{}", state.catalog_versions.get(&config.name).unwrap_or(&0));
                assert!(
                    harness.registry.get_view(caller).find_target(&config.name, &current).is_some(),
                    "{seed}: {} is stale",
                    config.name
                );
            }
        }
        sleep(ONE_SECOND * 4000).await;
        assert_eq!(harness.list_running_instances(), [""; 0], "{seed}: a lease has leaked");
        assert!(
            harness.lazy.sessions.is_empty()
                && harness.registry.get_status().iter().all(|server| server.instances.is_empty()),
            "{seed}"
        );
        let state = harness.connector.0.lock();
        assert!(
            state.invariant_violations.is_empty() && state.peak_process_count <= max_instances,
            "{seed}: {:?}, {} at once",
            state.invariant_violations,
            state.peak_process_count
        );
    }
}

#[tokio::test(start_paused = true)]
async fn activation_expires_after_60s_and_instance_stops_300s_later() {
    let harness = TestHarness::new(
        0,
        build_process_settings(),
        vec![build_server_config("a")],
        CapacityLimits::default(),
    )
    .await;
    let ada = build_caller("ada", 0);
    harness.call_tool(&ada, "a", "activate").into_result().await.unwrap();
    let is_listed = || {
        harness
            .lazy
            .sessions
            .find_session(&ada)
            .is_some_and(|session| session.is_server_listed("a"))
    };
    for (seconds, listed, running) in [(59, true, 1), (2, false, 1), (298, false, 1), (2, false, 0)]
    {
        sleep(ONE_SECOND * seconds).await;
        assert_eq!((is_listed(), harness.list_running_instances().len()), (listed, running));
    }
}

#[tokio::test(start_paused = true)]
async fn reconnect_attempts_are_bounded_and_reset_by_successful_call() {
    let harness = TestHarness::new(
        0,
        build_process_settings(),
        vec![build_server_config("a")],
        CapacityLimits::default(),
    )
    .await;
    let ada = build_caller("ada", 0);
    let is_restarted_after_crash = async || {
        harness.connector.crash_server("a");
        sleep(ONE_SECOND * 5).await;
        !harness.list_running_instances().is_empty()
    };
    harness.call_tool(&ada, "a", "work").into_result().await.unwrap();
    assert!(!is_restarted_after_crash().await, "an instance without a lease was restarted");
    harness.call_tool(&ada, "a", "activate").into_result().await.unwrap();
    assert_eq!([is_restarted_after_crash().await, is_restarted_after_crash().await], [true, false]);
    harness.call_tool(&ada, "a", "work").into_result().await.unwrap();
    assert!(is_restarted_after_crash().await);
}

#[tokio::test(start_paused = true)]
async fn low_memory_evicts_idle_instance_for_call_but_not_for_search() {
    let low_memory_settings =
        ProcessSettings { get_available_memory: || Some(100 << 20), ..build_process_settings() };
    let harness = TestHarness::new(
        0,
        low_memory_settings,
        vec![build_server_config("a")],
        CapacityLimits::default(),
    )
    .await;
    let ada = build_caller("ada", 0);
    let bob = build_caller("bob", 0);
    harness.call_tool(&ada, "a", "work").into_result().await.unwrap();
    harness.registry.prewarm_instance(&bob, "a");
    sleep(ONE_SECOND * 20).await;
    assert_eq!(harness.list_running_instances(), ["a/user-ada"]);
    harness.call_tool(&bob, "a", "activate").into_result().await.unwrap();
    assert_eq!(harness.list_running_instances(), ["a/user-bob"]);
    let error = harness.call_tool(&ada, "a", "work").into_result().await.unwrap_err();
    assert!(
        matches!(&error, CallError::NotRun(reason) if reason.contains("memory is short")),
        "{error}"
    );
}

#[tokio::test(start_paused = true)]
async fn instances_start_in_fifo_order() {
    let limits =
        CapacityLimits { concurrent_starts: NonZeroUsize::MIN, ..CapacityLimits::default() };
    let harness =
        TestHarness::new(0, build_process_settings(), vec![build_server_config("a")], limits).await;
    let users = ["u1", "u2", "u3", "u4"];
    for user in users {
        tokio::spawn(harness.call_tool(&build_caller(user, 0), "a", "work").into_result());
        tokio::task::yield_now().await;
    }
    for started in 1..=users.len() {
        while harness.list_running_instances().len() < started {
            sleep(Duration::from_micros(500)).await;
        }
        assert_eq!(
            harness.list_running_instances(),
            users[..started].iter().map(|user| format!("a/user-{user}")).collect::<Vec<_>>()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn server_is_admin_only_when_sandbox_is_unavailable() {
    let mut sandboxed_server = build_server_config("a");
    get_stdio_config_mut(&mut sandboxed_server).protected_paths = Some(Arc::default());
    let harness = TestHarness::new(
        0,
        build_process_settings(),
        vec![sandboxed_server],
        CapacityLimits::default(),
    )
    .await;
    let error =
        harness.call_tool(&build_caller("ada", 0), "a", "work").into_result().await.unwrap_err();
    assert!(error.get_cause().contains("sandbox = false"));
    assert!(
        harness
            .call_tool(
                &Caller::new(Principal::new_local_admin(), ProtocolVersion::MODERN),
                "a",
                "work"
            )
            .into_result()
            .await
            .is_ok()
    );
}

#[tokio::test(start_paused = true)]
async fn auto_activate_retains_user_instances_but_not_session_instances() {
    let build_auto_start_server = |name, isolation| ServerConfig {
        auto_activate: true,
        isolation,
        ..build_server_config(name)
    };
    let servers = vec![
        build_auto_start_server("a", Isolation::User),
        build_auto_start_server("b", Isolation::Session),
    ];
    let harness =
        TestHarness::new(0, build_process_settings(), servers, CapacityLimits::default()).await;
    for session in 0..3 {
        harness.registry.auto_start_user_instances(&build_caller("ada", session));
    }
    sleep(ONE_SECOND * 5).await;
    assert_eq!(harness.list_running_instances().len(), 4);
    sleep(ONE_SECOND * 600).await;
    assert_eq!(harness.list_running_instances(), ["a/user-ada"]);
}
