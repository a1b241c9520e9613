//! The races between completion, promotion, cancellation, disconnect and expiry.
//!
//! The clock is paused and advanced manually. The store is a real SQLite file, whose writes
//! complete asynchronously between those steps.

use std::{collections::HashMap, sync::Arc, time::Duration};

use gateway_base::time::Millis;
use gateway_core::{
    Call, CallTarget, Caller, Invocation, Layer, LayerStack, PromotionPolicy, ProtocolVersion,
    RawObject, Resolution,
    caller::Principal,
    catalog::{Catalog, CatalogSnapshot, CatalogView, ServerCatalogEntry},
    server::ServerConfig,
};
use gateway_store::{Store, StoreLocation};
use parking_lot::Mutex;
use rand::prelude::*;
use tokio::time::{sleep, timeout};

use crate::{AsyncBridge, AsyncSettings, TaskOutcome, TaskQueries};

/// For each call number, whether each execution ran to completion.
#[derive(Default)]
struct FakeServer(Mutex<HashMap<u64, Vec<bool>>>);

struct CallRecordGuard {
    server: Arc<FakeServer>,
    call_number: u64,
    is_completed: bool,
}

impl Drop for CallRecordGuard {
    fn drop(&mut self) {
        self.server.0.lock().entry(self.call_number).or_default().push(self.is_completed);
    }
}

impl Layer for FakeServer {
    fn call(self: Arc<Self>, Invocation { params, .. }: Invocation, _: LayerStack) -> Call {
        let mut guard = CallRecordGuard {
            server: self,
            call_number: params.decode_member("number").unwrap(),
            is_completed: false,
        };
        Call::new(async move {
            sleep(Duration::from_millis(params.decode_member("ms").unwrap())).await;
            guard.is_completed = true;
            drop(guard);
            Ok(params)
        })
    }
}

/// Returns whether the caller received the result (`None` if it observed no outcome), and the task
/// id.
async fn run_random_call(
    bridge: Arc<AsyncBridge>,
    server: Arc<FakeServer>,
    view: CatalogView,
    number: u64,
) -> (Option<bool>, Option<String>) {
    let mut rng = StdRng::seed_from_u64(number);
    let mut generate_delay = || Duration::from_millis(rng.random_range(0..40));
    let call_duration = generate_delay();
    let disconnect_delay = generate_delay() * 3;
    let cancel_delay = generate_delay();
    let caller = Caller {
        supports_tasks: true,
        ..Caller::new(Principal::new_local_admin(), ProtocolVersion::MODERN)
    };
    let params = RawObject::new()
        .with_member("number", number)
        .with_member("ms", call_duration.as_millis() as u64);
    let target = view.find_target("s", "t").unwrap();
    let invocation = Invocation {
        caller: caller.clone(),
        target: CallTarget::Upstream(target),
        params: params.clone(),
        is_progress_requested: false,
        promotion_policy: PromotionPolicy::Promote,
        verbatim: false,
        allows_preview: false,
        is_generic_call: false,
        resource_catalog: None,
    };
    let call =
        bridge.promote_call(Resolution::Resolved(invocation), &LayerStack::new(vec![server]));

    let Ok(response) = timeout(disconnect_delay, call.into_result()).await else {
        return (None, None);
    };
    let Some(id) = response.as_ref().unwrap().decode_member::<String>("taskId") else {
        assert_eq!(response, Ok(params));
        return (Some(true), None);
    };
    let user = caller.get_user_id();
    let unreachable_timeout = Duration::from_secs(1 << 30);
    let cancel = async {
        sleep(cancel_delay).await;
        bridge.cancel_task_if_active(user, &id).await.unwrap().map(|snapshot| snapshot.outcome)
    };
    let (awaited_snapshot, outcome_before_cancel) =
        tokio::join!(bridge.wait_for_task(user, &id, sleep(unreachable_timeout), None), cancel);
    let later_snapshot = bridge.get_task(user, &id).await.unwrap();
    // Every snapshot has the same outcome until the task expires.
    let cancelled = outcome_before_cancel.map(|outcome| outcome.unwrap_or(TaskOutcome::Cancelled));
    let outcomes: Vec<_> = [awaited_snapshot.unwrap(), later_snapshot]
        .into_iter()
        .flatten()
        .map(|snapshot| snapshot.outcome.unwrap())
        .chain(cancelled)
        .collect();
    assert!(outcomes.windows(2).all(|pair| pair[0] == pair[1]), "{number}: {outcomes:?}");
    assert!(
        !outcomes.is_empty() || bridge.settings.load().result_ttl_ms.0 < 1000,
        "{number}: its handle does not resolve"
    );
    (outcomes.first().map(|outcome| *outcome == TaskOutcome::Finished(Ok(params))), Some(id))
}

#[tokio::test(start_paused = true)]
async fn each_call_has_exactly_one_outcome() {
    // Tokio does not auto-advance a paused clock while a blocking task runs.
    let (_release_sender, release_receiver) = std::sync::mpsc::channel::<()>();
    tokio::task::spawn_blocking(move || release_receiver.recv());
    let directory = tempfile::tempdir().unwrap();
    let catalog = Catalog::parse(r#"{"tools":[{"name":"t","inputSchema":{}}]}"#.into()).unwrap();
    let catalog_entry = ServerCatalogEntry::new(ServerConfig::from_name("s"), catalog);
    let view = CatalogView::new(
        Arc::new(CatalogSnapshot::new(vec![catalog_entry])),
        Principal::new_local_admin(),
    );

    let mut outcome_counts = HashMap::<_, usize>::new();
    for round in 0..12 {
        let store =
            Store::open(&StoreLocation::Sqlite(directory.path().join(format!("{round}.db"))))
                .await
                .unwrap();
        let result_ttl_ms = Millis(if round % 3 == 0 { 2 } else { 3_600_000 });
        let settings = AsyncSettings {
            promote_after_ms: Millis(10),
            task_timeout_ms: Millis(32),
            result_ttl_ms,
            ..AsyncSettings::default()
        };
        let server = Arc::<FakeServer>::default();
        let bridge = AsyncBridge::new(settings, store.clone(), "process".into());
        let calls: Vec<_> = (round * 40..(round + 1) * 40)
            .map(|number| {
                (
                    number,
                    tokio::spawn(run_random_call(
                        bridge.clone(),
                        server.clone(),
                        view.clone(),
                        number,
                    )),
                )
            })
            .collect();

        let mut rng = StdRng::seed_from_u64(round);
        for step in 0.. {
            if calls.iter().all(|(_, call)| call.is_finished()) && bridge.runners.is_empty() {
                break;
            }
            // After the races are over, the clock waits for the store, whose pool has a timeout.
            tokio::time::advance(Duration::from_millis(u64::from(step < 1000))).await;
            for _ in 0..rng.random_range(0..40) {
                std::thread::sleep(Duration::from_micros(50));
                tokio::task::yield_now().await;
            }
        }

        let mut handle_count = 0;
        for (number, call) in calls {
            let (has_result, id) = call.await.unwrap();
            let [is_completed] = server.0.lock()[&number][..] else {
                panic!("{number} did not run exactly once")
            };
            assert!(
                has_result.is_none_or(|has_result| has_result == is_completed),
                "{number}: the caller's result differs from the server's"
            );
            handle_count += i64::from(id.is_some());
            *outcome_counts.entry((has_result, id.is_some())).or_default() += 1;
        }
        let stored: i64 =
            store.list_task_usage().await.unwrap().iter().map(|(_, usage)| usage.task_count).sum();
        assert_eq!(
            (stored, bridge.count_running_tasks()),
            (handle_count, 0),
            "a task exists for each handle, and no other"
        );
    }
    for kind in [(Some(true), false), (Some(true), true), (Some(false), true), (None, false)] {
        assert!(
            outcome_counts.contains_key(&kind),
            "no call ended as {kind:?}: {outcome_counts:?}"
        );
    }
}
