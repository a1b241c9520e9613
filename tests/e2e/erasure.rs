//! Deleted data leaves the store's files, and the files shrink.

use std::fs;

use gateway_async_bridge::{TaskOutcome, TaskQueries, TaskRecord, TaskStatus};
use gateway_auth::UserQueries;
use gateway_base::time::get_unix_time_ms;
use gateway_core::{
    UserId,
    audit::{AuditBatch, AuditQueries},
};
use gateway_store::Store;
use rand::prelude::*;
use serde_json::json;

use crate::support::*;

const CONTENT_MARKER: &str = "salary-record ";
const BYTES_PER_MIB: u64 = 1 << 20;

fn list_store_files(environment: &TestEnvironment) -> Vec<std::path::PathBuf> {
    let paths =
        ["data/gateway.db", "data/gateway.db-wal"].map(|name| environment.resolve_path(name));
    paths.into_iter().filter(|path| path.exists()).collect()
}

/// A child process reads the files, since closing one here would release this process's SQLite
/// locks.
fn contains_text(environment: &TestEnvironment, text: &str) -> bool {
    let mut grep = std::process::Command::new("grep");
    let status = grep.args(["-qaF", text]).args(list_store_files(environment)).status().unwrap();
    assert!(matches!(status.code(), Some(0 | 1)), "{status}");
    status.success()
}

fn get_store_bytes(environment: &TestEnvironment) -> u64 {
    list_store_files(environment).iter().map(|path| fs::metadata(path).unwrap().len()).sum()
}

async fn create_user(environment: &TestEnvironment, store: &Store, name: &str) -> UserId {
    environment.run_checked_command(&["key", "create", name]);
    store.find_user_by_name(name).await.unwrap().unwrap().id
}

async fn add_task(store: &Store, user: &UserId, id: &str) {
    let task = TaskRecord {
        id: id.into(),
        user: user.clone(),
        server: "server".into(),
        tool: "tool".into(),
        status: TaskStatus::Working,
        is_tool_error: false,
        created_at: get_unix_time_ms(),
        updated_at: get_unix_time_ms(),
        expires_at: get_unix_time_ms() + 600_000,
    };
    store.add_task(&task, "process").await.unwrap();
}

async fn complete_task(store: &Store, id: &str, text: &str) {
    let ending =
        TaskOutcome::Finished(Ok(gateway_core::RawObject::from_value(&json!({ "text": text }))));
    assert!(store.end_task(id, &ending, 600_000).await.unwrap());
}

/// Completes tasks of mixed sizes out of order, which makes SQLite move rows between pages.
async fn add_interleaved_results(store: &Store, texts_by_user: &[(UserId, &str)]) {
    let mut rng = StdRng::seed_from_u64(1);
    let mut pending = Vec::new();
    for index in 0..1500 {
        let (user, text) = texts_by_user.choose(&mut rng).unwrap();
        add_task(store, user, &index.to_string()).await;
        pending.push((
            index.to_string(),
            text.repeat(*[3, 10, 40, 200, 900].choose(&mut rng).unwrap()),
        ));
        if pending.len() > rng.random_range(1..20) {
            let (id, text) = pending.swap_remove(rng.random_range(0..pending.len()));
            complete_task(store, &id, &text).await;
        }
    }
    for (id, text) in pending {
        complete_task(store, &id, &text).await;
    }
}

#[tokio::test]
async fn purge_erases_only_target_user_results() {
    let environment = TestEnvironment::new("").await.with_sqlite();
    let store = Store::open(&environment.get_store_location()).await.unwrap();
    let ada = create_user(&environment, &store, "ada").await;
    let bob = create_user(&environment, &store, "bob").await;
    add_interleaved_results(&store, &[(ada, CONTENT_MARKER), (bob.clone(), "retained-text ")])
        .await;
    let mut expected_usage = store.list_task_usage().await.unwrap();
    expected_usage.retain(|(user, _)| *user == bob);
    let initial_bytes = get_store_bytes(&environment);
    assert!(contains_text(&environment, CONTENT_MARKER));

    let output = environment.run_command(&["user", "purge", "ada"]);
    assert_contains(decode_stderr(&output), "recorded tool definitions remain");
    assert!(!contains_text(&environment, CONTENT_MARKER));
    assert!(contains_text(&environment, "retained-text"));
    assert!(get_store_bytes(&environment) < initial_bytes * 2 / 3);
    assert_eq!(store.list_task_usage().await.unwrap(), expected_usage);
}

#[tokio::test]
async fn running_gateway_erases_expired_results_and_audit_entries() {
    let environment = TestEnvironment::new("").await.with_sqlite();
    let store = Store::open(&environment.get_store_location()).await.unwrap();
    add_interleaved_results(&store, &[(UserId::new_admin(), CONTENT_MARKER)]).await;
    add_task(&store, &UserId::new_admin(), "large").await;
    complete_task(&store, "large", &CONTENT_MARKER.repeat(500_000)).await;
    let old_batch = AuditBatch { entries: CONTENT_MARKER.repeat(200_000), ..AuditBatch::default() };
    store.insert_audit_batches(&[old_batch]).await.unwrap();
    environment.execute_sql("UPDATE tasks SET expires_at = 0").await;
    assert!(get_store_bytes(&environment) > 10 * BYTES_PER_MIB);

    let _gateway = environment.start_gateway();
    wait_until("the files shrank", async || get_store_bytes(&environment) < BYTES_PER_MIB).await;
    assert!(!contains_text(&environment, CONTENT_MARKER));
}

#[tokio::test]
async fn store_without_auto_vacuum_is_rebuilt_without_deleted_text() {
    let environment = TestEnvironment::new("").await.with_sqlite();
    let store = Store::open(&environment.get_store_location()).await.unwrap();
    for (id, text) in
        [("deleted", CONTENT_MARKER.repeat(300_000)), ("retained", "retained-text".into())]
    {
        add_task(&store, &UserId::new_admin(), id).await;
        complete_task(&store, id, &text).await;
    }
    let expected_task = store.get_task(&UserId::new_admin(), "retained").await.unwrap();
    environment
        .execute_sql(
            "PRAGMA auto_vacuum = NONE; VACUUM; PRAGMA secure_delete = OFF;
         DELETE FROM tasks WHERE id = 'deleted'; PRAGMA wal_checkpoint(TRUNCATE)",
        )
        .await;
    assert!(contains_text(&environment, CONTENT_MARKER));

    let _gateway = environment.start_gateway();
    wait_until("the files shrank", async || get_store_bytes(&environment) < BYTES_PER_MIB).await;
    assert!(!contains_text(&environment, CONTENT_MARKER));
    assert_eq!(store.get_task(&UserId::new_admin(), "retained").await.unwrap(), expected_task);
    let mut connection = environment.execute_sql("SELECT 1 FROM tasks").await;
    let auto_vacuum = sqlx::query_scalar::<_, i64>("PRAGMA auto_vacuum");
    assert_eq!(auto_vacuum.fetch_one(&mut connection).await.unwrap(), 2);
}

#[tokio::test]
async fn purge_fails_during_long_read_and_can_be_retried() {
    let environment = TestEnvironment::new("").await.with_sqlite();
    let store = Store::open(&environment.get_store_location()).await.unwrap();
    add_task(&store, &create_user(&environment, &store, "ada").await, "task").await;
    complete_task(&store, "task", CONTENT_MARKER).await;

    let reader = environment.execute_sql("BEGIN; SELECT COUNT(*) FROM tasks").await;
    let output = environment.run_command(&["user", "purge", "ada"]);
    assert!(!output.status.success());
    assert_contains(decode_stderr(&output), "may still be readable");
    assert_contains(decode_stderr(&output), "such as a backup");
    sqlx::Connection::close(reader).await.unwrap();
    environment.run_checked_command(&["user", "purge", "ada"]);
    assert!(!contains_text(&environment, CONTENT_MARKER));
}
