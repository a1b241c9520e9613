//! Users take turns at the store, and share its quotas.

use futures_util::{FutureExt, future::join_all};
use gateway_auth::{LimitsConfig, RequestLimiter};
use gateway_store::{QueryExecutor, Store};
use serde_json::json;
use tokio::sync::mpsc;

use super::{MIB, connect_new_user};
use crate::support::*;

/// More than either engine's pool has.
const QUERY_COUNT: usize = 20;

#[tokio::test]
async fn slow_queries_delay_no_other_user_heartbeat_or_revocation() {
    let environment = TestEnvironment::new("").await;
    environment.run_checked_command(&["key", "create", "ada"]);
    let store = Store::open(&environment.get_store_location()).await.unwrap();
    let limiter = RequestLimiter::new(LimitsConfig::default(), 1024);
    let (acquired_sender, mut acquired_receiver) = mpsc::unbounded_channel();
    let spawn_endless_query = |user: &str| {
        let store = store.clone();
        let acquired_sender = acquired_sender.clone();
        tokio::spawn(limiter.get_share(&user.into()).schedule(async move {
            let connection = store.readers().acquire().await;
            acquired_sender.send(()).unwrap();
            std::future::pending::<()>().await;
            drop(connection);
        }));
    };

    for _ in 0..QUERY_COUNT {
        spawn_endless_query("ada");
    }
    for _ in 0..2 {
        acquired_receiver.recv().await.unwrap();
    }
    let other_store = store.clone();
    let other_query = async move { other_store.get_setting("missing").await };
    assert_eq!(limiter.get_share(&"bob".into()).schedule(other_query).await.unwrap(), None);
    assert!(acquired_receiver.recv().now_or_never().is_none());

    for index in 0..QUERY_COUNT {
        spawn_endless_query(&format!("user-{index}"));
    }
    acquired_receiver.recv().await.unwrap();
    store.record_heartbeat("node").await.unwrap();
    assert!(store.get_access_version().await.unwrap() > 0);
    assert_eq!(store.with_priority().get_setting("missing").await.unwrap(), None);
}

#[tokio::test]
async fn results_over_one_users_quota_are_kept_and_stop_no_other_users_tasks() {
    let config = format!(
        "results.max_tokens = 0\n[async]\npromote_after_ms = 10\n\
         max_result_bytes_per_user = {MIB}\nmax_result_bytes = {}\n{}",
        2 * MIB,
        build_fixture_table("mock", "")
    );
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let busy = connect_new_user(&environment, &gateway, "ada").await;
    let other = connect_new_user(&environment, &gateway, "bob").await;
    let gate = Gate::closed();
    let arguments = json!({ "gate": gate, "bytes": MIB });
    let task_ids = join_all((0..4).map(|_| busy.start_task("mock__fill", arguments.clone()))).await;
    gate.release();
    for task_id in task_ids {
        assert_eq!(get_result_text(&busy.get_task_result(&task_id).await).len(), MIB);
    }

    let result = busy.call_via_router("mock__sleep", json!({ "ms": 200, "label": "inline" })).await;
    assert_eq!(get_result_text(&result), "slept inline");
    let task_id = other.call_as_task("mock__sleep", json!({ "label": "well" })).await;
    assert_eq!(get_result_text(&other.get_task_result(&task_id).await), "slept well");
}
