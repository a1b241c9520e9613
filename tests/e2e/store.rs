//! The store's API, on the engine of this test run.

use futures_util::future::join_all;
use gateway_advisor::VectorQueries;
use gateway_async_bridge::{TaskOutcome, TaskQueries, TaskRecord, TaskStatus, TaskUsage};
use gateway_base::time::get_unix_time_ms;
use gateway_core::{
    CallError, RawObject, UserId,
    credentials::KeySource,
    fingerprint::{Fingerprint, FingerprintKey},
    registry::CatalogQueries,
    server::ServerConfig,
};
use gateway_store::{Store, StoreError};

use crate::support::*;

async fn open_store() -> (TestEnvironment, Store) {
    let environment = TestEnvironment::new("").await;
    let store = Store::open(&environment.get_store_location()).await.unwrap();
    (environment, store)
}

async fn add_task(store: &Store, id: &str, process: &str) {
    let now = get_unix_time_ms();
    let user = UserId::new_admin();
    let status = TaskStatus::Working;
    let task = TaskRecord {
        id: id.into(),
        user,
        server: "s".into(),
        tool: "t".into(),
        status,
        is_tool_error: false,
        created_at: now,
        updated_at: now,
        expires_at: now + 600_000,
    };
    store.add_task(&task, process).await.unwrap();
}

async fn get_outcome(store: &Store, id: &str) -> Option<TaskOutcome> {
    store.get_task(&UserId::new_admin(), id).await.unwrap().unwrap().1
}

#[tokio::test]
async fn new_store_can_be_opened_concurrently() {
    let environment = TestEnvironment::new("").await;
    let keys = join_all((0..6).map(async |n| {
        Store::open(&environment.get_store_location())
            .await
            .unwrap()
            .get_or_insert_setting("first", &n.to_string())
            .await
            .unwrap()
    }))
    .await;
    assert!(keys.iter().all(|key| *key == keys[0]));
}

#[tokio::test]
async fn store_from_newer_release_is_rejected() {
    let (environment, _store) = open_store().await;
    environment.execute_sql("INSERT INTO format_versions VALUES (99)").await;
    std::assert_matches!(
        Store::open(&environment.get_store_location()).await.err(),
        Some(StoreError::UnsupportedSchemaVersion { found: 99, .. })
    );
}

#[tokio::test]
async fn catalogs_and_vectors_round_trip() {
    let (environment, store) = open_store().await;
    let source = KeySource { env_value: None, file: environment.resolve_path("secret.key") };
    let key = FingerprintKey::load_or_create(&source, &store).await.unwrap();
    let server = ServerConfig::from_name("s");
    let fingerprint = Fingerprint::new(&server, Some(&key));
    let document = "'); DROP TABLE catalogs; -- 文";
    store.save_catalog("s", &fingerprint, None, Some("old")).await.unwrap();
    store.save_catalog("s", &fingerprint, None, Some(document)).await.unwrap();
    assert_eq!(store.get_catalog("s", &fingerprint, None).await.unwrap().unwrap(), document);
    let other = Fingerprint::new(&ServerConfig { relay_roots: true, ..server }, Some(&key));
    assert_eq!(store.get_catalog("s", &other, None).await.unwrap(), None);

    let hashes: Vec<String> = (0..1200).map(|n| n.to_string()).collect();
    let hashes: Vec<&str> = hashes.iter().map(String::as_str).collect();
    store.save_vectors("m", &[("7", &[0.0, -1.5]), ("1100", &[f32::MIN_POSITIVE])]).await.unwrap();
    let search_result = store.load_vectors("m", &hashes).await.unwrap();
    assert_eq!(
        search_result,
        [("7".into(), vec![0.0, -1.5]), ("1100".into(), vec![f32::MIN_POSITIVE])].into()
    );
    assert!(store.load_vectors("other", &hashes).await.unwrap().is_empty());
}

#[tokio::test]
async fn task_completes_once_and_then_expires() {
    let (_environment, store) = open_store().await;
    let result = TaskOutcome::Finished(Ok(RawObject::parse(r#"{"n":1.10}"#, 8).unwrap()));
    add_task(&store, "kept", "p").await;
    assert!(store.end_task("kept", &result, 600_000).await.unwrap());
    assert!(!store.end_task("kept", &TaskOutcome::Cancelled, 600_000).await.unwrap());
    assert_eq!(get_outcome(&store, "kept").await, Some(result.clone()));

    add_task(&store, "expired", "p").await;
    store.end_task("expired", &result, 0).await.unwrap();
    assert_eq!(store.get_task(&UserId::new_admin(), "expired").await.unwrap(), None);
    store.delete_expired_tasks().await.unwrap();
    assert_eq!(
        store.list_task_usage().await.unwrap(),
        [(UserId::new_admin(), TaskUsage { task_count: 1, bytes: 21 })]
    );
}

#[tokio::test]
async fn late_status_update_does_not_register_node_again() {
    let (_environment, store) = open_store().await;
    store.register_node("node").await.unwrap();
    store.update_node_status("node", "running").await.unwrap();
    assert_eq!(store.list_node_statuses().await.unwrap(), ["running"]);
    store.deregister_node("node").await.unwrap();
    store.update_node_status("node", "late").await.unwrap();
    assert!(store.list_node_statuses().await.unwrap().is_empty());
}

#[tokio::test]
async fn recovery_affects_only_tasks_of_dead_processes() {
    let (environment, store) = open_store().await;
    for process in ["alive", "stale"] {
        store.record_heartbeat(process).await.unwrap();
    }
    environment.execute_sql("UPDATE processes SET heartbeat_at = 0 WHERE id = 'stale'").await;
    for process in ["alive", "stale", "unknown"] {
        add_task(&store, process, process).await;
    }
    let ending = TaskOutcome::Finished(Err(CallError::Unknown("it died".into())));
    assert_eq!(store.end_orphaned_tasks(&ending, 600_000).await.unwrap(), 2);
    assert_eq!(get_outcome(&store, "alive").await, None);
    assert_eq!(get_outcome(&store, "stale").await, Some(ending));
}

#[tokio::test]
async fn orphaned_outcome_is_replaced_but_final_outcome_or_purge_is_not() {
    let (_environment, store) = open_store().await;
    let unknown = TaskOutcome::Finished(Err(CallError::Unknown("no heartbeat".into())));
    let result = TaskOutcome::Finished(Ok(RawObject::new()));
    for id in ["completed", "cancelled", "failed", "purged"] {
        add_task(&store, id, "suspended").await;
    }
    store.end_task("failed", &unknown, 600_000).await.unwrap();
    assert_eq!(store.end_orphaned_tasks(&unknown, 600_000).await.unwrap(), 3);
    assert!(store.end_task("completed", &result, 600_000).await.unwrap());
    assert!(store.end_task("cancelled", &TaskOutcome::Cancelled, 600_000).await.unwrap());
    assert_eq!(store.find_resumable_tasks("suspended").await.unwrap(), ["purged"]);

    let expected_endings =
        [("completed", result.clone()), ("cancelled", TaskOutcome::Cancelled), ("failed", unknown)];
    for (id, expected) in expected_endings {
        store.resume_task(id, 600_000).await.unwrap();
        assert!(!store.end_task(id, &result, 600_000).await.unwrap(), "{id}");
        assert_eq!(get_outcome(&store, id).await, Some(expected));
    }
    store.purge_user(UserId::ADMIN).await.unwrap();
    assert!(!store.end_task("purged", &result, 600_000).await.unwrap());
    assert_eq!(store.list_task_usage().await.unwrap(), []);
}

#[tokio::test]
async fn running_task_is_retained_after_system_suspend_past_expiry() {
    let (environment, store) = open_store().await;
    add_task(&store, "task", "process").await;
    environment.execute_sql("UPDATE tasks SET expires_at = 0").await;
    store.delete_expired_tasks().await.unwrap();
    assert_eq!(store.find_resumable_tasks("process").await.unwrap(), ["task"]);
    store.resume_task("task", 600_000).await.unwrap();
    let (task, _) = store.get_task(&UserId::new_admin(), "task").await.unwrap().unwrap();
    assert_eq!(task.status, TaskStatus::Working);
}

#[tokio::test]
async fn status_matches_outcome_while_task_is_orphaned_and_resumed() {
    let (_environment, store) = open_store().await;
    add_task(&store, "task", "suspended").await;
    let orphaned = TaskOutcome::Finished(Err(CallError::Unknown("no heartbeat".into())));
    let write = async {
        for _ in 0..50 {
            store.end_orphaned_tasks(&orphaned, 600_000).await.unwrap();
            store.resume_task("task", 600_000).await.unwrap();
        }
        store.end_orphaned_tasks(&orphaned, 600_000).await.unwrap();
        let result = TaskOutcome::Finished(Ok(RawObject::new()));
        store.end_task("task", &result, 600_000).await.unwrap();
    };
    let read = async {
        loop {
            let stored = store.get_task(&UserId::new_admin(), "task").await.unwrap();
            let (task, outcome) = stored.expect("the task exists throughout");
            let expected = outcome.map_or(TaskStatus::Working, |outcome| outcome.get_status());
            assert_eq!(task.status, expected);
            if task.status == TaskStatus::Completed {
                return;
            }
        }
    };
    tokio::join!(write, read);
}
