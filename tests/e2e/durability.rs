//! Tasks under crashes, limits and a failing store.

use std::{collections::HashMap, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;
use rand::prelude::*;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{support::*, tasks::create_fast_promotion_environment};

const RECORD_TASK_INSERTS_SQL: &str = "CREATE TABLE task_inserts (id TEXT);
    CREATE TRIGGER record_insert AFTER INSERT ON tasks
    BEGIN INSERT INTO task_inserts VALUES (NEW.id); END";

#[tokio::test]
async fn task_of_killed_gateway_fails_with_unknown_outcome_and_is_not_rerun() {
    let environment = create_fast_promotion_environment("").await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let id = gateway
        .connect_client(ProtocolMode::Legacy)
        .await
        .start_task("mock__sleep", json!({ "ms": 600_000 }))
        .await;
    environment.wait_for_event("mock", "call sleep").await;
    drop(gateway);
    let gateway = environment.start_gateway();
    assert_contains(
        get_result_text(
            &gateway.connect_client(ProtocolMode::Legacy).await.get_task_result(&id).await,
        ),
        "The outcome is unknown",
    );
    assert_eq!(environment.read_events("mock", "call sleep").len(), 1);
}

#[tokio::test]
async fn slow_call_over_task_limit_stays_synchronous_until_results_expire() {
    for limit in
        ["max_tasks", "max_tasks_per_user", "max_result_bytes", "max_result_bytes_per_user"]
    {
        let environment = create_fast_promotion_environment(&format!("async.{limit} = 1")).await;
        let gateway = environment.start_gateway_with_catalogs().await;
        let client = gateway.connect_client(ProtocolMode::Legacy).await;
        let id = client.call_as_task("mock__echo", json!({})).await;
        client.get_task_result(&id).await;
        assert_cannot_create_task(&client, limit).await;
        let ada = gateway
            .connect_with_key(&environment.run_checked_command(&["key", "create", "ada"]))
            .await;
        if limit.ends_with("user") {
            ada.get_task_result(&ada.call_as_task("mock__echo", json!({})).await).await;
        } else {
            assert_cannot_create_task(&ada, limit).await;
        }

        environment.execute_sql("UPDATE tasks SET expires_at = 0").await;
        assert_contains(get_result_text(&client.get_task_result(&id).await), "may have expired");
        gateway.stop();
        let gateway = environment.start_gateway();
        gateway
            .connect_client(ProtocolMode::Legacy)
            .await
            .call_as_task("mock__echo", json!({}))
            .await;
    }
}

#[tokio::test]
async fn results_are_delivered_during_store_failure_and_persisted_after_recovery() {
    let environment = create_fast_promotion_environment("").await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let gate = Gate::closed();
    let id = client.start_task("mock__echo", json!({ "gate": gate, "text": "early" })).await;
    environment.execute_sql("ALTER TABLE tasks RENAME TO away").await;
    assert_eq!(
        get_result_text(
            &client.call_via_router("mock__echo", json!({ "ms": 300, "text": "inline" })).await
        ),
        "inline"
    );
    gate.release();
    assert_eq!(get_result_text(&client.get_task_result(&id).await), "early");
    environment.execute_sql("ALTER TABLE away RENAME TO tasks").await;
    gateway.stop();
    assert_eq!(
        get_result_text(
            &environment
                .start_gateway()
                .connect_client(ProtocolMode::Legacy)
                .await
                .get_task_result(&id)
                .await
        ),
        "early"
    );
}

#[tokio::test]
async fn inline_call_does_not_wait_for_store_write() {
    let environment = create_fast_promotion_environment("").await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    environment
        .reload_config(
            &("async.promote_after_ms = 1".to_owned() + &build_fixture_table("mock", "")),
        )
        .await;
    if environment.is_sqlite() {
        environment.execute_sql(RECORD_TASK_INSERTS_SQL).await;
    }
    let lock = environment.lock_tasks().await;
    // Starting the server outlasts `promote_after_ms`, so the task's insert is waiting for the
    // lock.
    let gate = Gate::closed();
    let call = client.call_via_router("mock__echo", json!({ "gate": gate, "text": "inline" }));
    let result = gate.release_after(call, environment.wait_for_event("mock", "call echo")).await;
    assert_eq!(get_result_text(&result), "inline");
    drop(lock);

    // PostgreSQL waits for a lock without a timeout, so there the response is the proof. SQLite
    // times out, so the insert must still have been pending when the response arrived.
    if environment.is_sqlite() {
        let mut connection = environment.execute_sql("SELECT 1").await;
        wait_until("the pending insert completed", async || {
            let query = sqlx::query_scalar::<_, i64>("SELECT COUNT(*) FROM task_inserts");
            query.fetch_one(&mut connection).await.unwrap() == 1
        })
        .await;
    }
}

async fn assert_cannot_create_task(client: &Client, limit: &str) {
    let params = json!({ "name": "mcp__mock__echo", "task": {} });
    let response = client.send_request("tools/call", params).await;
    assert_contains(response["error"].to_string(), "did not run");
    // The sleep outlasts `promote_after_ms`.
    let result = client.call_via_router("mock__echo", json!({ "ms": 300, "text": "done" })).await;
    assert_eq!(get_result_text(&result), "done", "{limit}");
}

/// What clients observed, by task id: the call's label, and the final state if they received one.
type ObservedTasks = Mutex<HashMap<String, (String, Option<Value>)>>;

/// `CRASH_ROUNDS` sets the number of kills.
#[tokio::test]
async fn random_kills_preserve_handles_results_and_at_most_once_execution() {
    let rounds = std::env::var("CRASH_ROUNDS").map_or(6, |rounds| rounds.parse().unwrap());
    let environment = TestEnvironment::new(
        &("async.promote_after_ms = 1\nlimits.calls_per_second = 100000".to_owned()
            + &build_fixture_table("mock", "")),
    )
    .await;
    environment.start_gateway_with_catalogs().await.stop();
    let observed_tasks = ObservedTasks::default();
    let mut rng = StdRng::seed_from_u64(5);
    for round in 0..rounds {
        let gateway = environment.start_gateway();
        let client = gateway.connect_client(ProtocolMode::Modern).await.with_tasks_extension();
        let workers = join_all(
            (0..4).map(|worker| run_task_workload(&client, &observed_tasks, round * 4 + worker)),
        );
        let kill = async {
            tokio::time::sleep(Duration::from_millis(rng.random_range(20..500))).await;
            gateway.process.send_signal(Signal::KILL);
        };
        tokio::join!(workers, kill);
    }

    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await.with_tasks_extension();
    let mut statuses = HashMap::<String, usize>::new();
    let ids: Vec<_> = observed_tasks.lock().keys().cloned().collect();
    for id in ids {
        wait_until("the task ended", async || {
            client.request_result("tasks/get", json!({ "taskId": id })).await["status"] != "working"
        })
        .await;
        let task = client.request_result("tasks/get", json!({ "taskId": id })).await;
        *statuses.entry(task["status"].to_string()).or_default() += 1;
        verify_task(&observed_tasks, &id, task);
    }
    let mut calls = environment.read_events("mock", "call echo");
    println!("{rounds} kills, {} calls, tasks by status: {statuses:?}", calls.len());
    assert!(statuses.contains_key("\"completed\""));
    calls.sort();
    assert!(calls.windows(2).all(|pair| pair[0] != pair[1]), "a call ran twice");
}

/// Creates, reads and cancels tasks until the gateway exits.
async fn run_task_workload(
    client: &Client,
    observed_tasks: &ObservedTasks,
    worker: u64,
) -> Option<()> {
    let mut rng = StdRng::seed_from_u64(worker);
    let send_request = async |method, params| {
        let body = client.build_request(1, method, params).send().await.ok()?.bytes().await.ok()?;
        let mut response: Value = serde_json::from_slice(&body).unwrap();
        assert!(response["error"].is_null(), "{response}");
        Some(response["result"].take())
    };
    let mut task_ids = Vec::new();
    for step in 0.. {
        let label = format!("{worker}-{step}");
        let arguments = json!({ "ms": rng.random_range(1..60), "label": label, "text": label });
        if let Some(id) =
            send_request("tools/call", json!({ "name": "mcp__mock__echo", "arguments": arguments }))
                .await?["taskId"]
                .as_str()
        {
            observed_tasks.lock().insert(id.into(), (label, None));
            task_ids.push(id.to_owned());
        }
        if let Some(newest) = task_ids.last().filter(|_| rng.random_bool(0.2)) {
            send_request("tasks/cancel", json!({ "taskId": newest })).await?;
        }
        if let Some(id) = task_ids.choose(&mut rng) {
            verify_task(
                observed_tasks,
                id,
                send_request("tasks/get", json!({ "taskId": id })).await?,
            );
        }
    }
    None
}

fn verify_task(observed_tasks: &ObservedTasks, id: &str, task: Value) {
    let mut observed_tasks = observed_tasks.lock();
    let (label, final_state) = observed_tasks.get_mut(id).unwrap();
    assert!(task["status"] != "completed" || get_result_text(&task["result"]) == label, "{task}");
    assert!(
        task["status"] != "failed" || task["error"].to_string().contains("outcome is unknown"),
        "{task}"
    );
    if task["status"] != "working" || final_state.is_some() {
        assert_eq!(final_state.get_or_insert_with(|| task.clone()), &task);
    }
}
