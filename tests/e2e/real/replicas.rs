//! Failure handling with two replicas behind nginx, on a dedicated PostgreSQL server.

use std::{collections::HashSet, process::Command, time::Duration};

use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use sqlx::{Connection, PgConnection};

use crate::support::*;

struct PostgresServer {
    directory: String,
    url: String,
}

impl PostgresServer {
    fn start() -> Self {
        let started = Self::run_script("", "start_postgres; echo -n $postgres_dir $postgres_url");
        let (directory, url) = started.split_once(' ').unwrap();
        Self { directory: directory.into(), url: url.into() }
    }

    fn run_pg_ctl(&self, subcommand: &str) {
        let script = format!(
            "postgres_tool pg_ctl {subcommand} --silent --wait -D $postgres_dir -l $postgres_dir/log"
        );
        Self::run_script(&self.directory, &script);
    }

    fn run_script(directory: &str, script: &str) -> String {
        let mut bash = Command::new("bash");
        bash.args(["-ec", &format!("source .ci/tools.sh; {script}")])
            .env("postgres_dir", directory);
        let output =
            bash.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).output().unwrap();
        assert!(output.status.success(), "{}", decode_stderr(&output));
        decode_stdout(&output)
    }
}

impl Drop for PostgresServer {
    fn drop(&mut self) {
        Self::run_script(&self.directory, "stop_postgres");
    }
}

async fn start_replicas_with_users(
    postgres: &PostgresServer,
) -> (TestEnvironment, Gateway, Vec<Client>) {
    let mut environment = TestEnvironment::new(
        &(build_fixture_table("mock", "") + "tools.sleep.promote_after_ms = 20"),
    )
    .await;
    environment.set_env("GATEWAY_DATABASE_URL", &postgres.url);
    let gateway = environment.start_replicas();
    let mut clients = Vec::new();
    for index in 0..6 {
        let key = environment.run_checked_command(&["key", "create", &format!("user{index}")]);
        // Each user sends an odd number of requests, so that the replica assignments alternate.
        clients.push(Client::new(&gateway.url, &key, ProtocolMode::Modern));
        clients[index].with_path("/servers/mock/mcp").call_tool("echo", json!({})).await;
    }
    (environment, gateway, clients)
}

/// Returns `None` if the response was lost.
async fn try_call_sleep(client: &Client, label: &str, ms: u64) -> Option<Value> {
    let call = json!({ "name": "mcp__mock__sleep", "arguments": { "ms": ms, "label": label } });
    let response = client
        .clone()
        .with_tasks_extension()
        .build_request(1, "tools/call", call)
        .send()
        .await
        .ok()?;
    let answer: Value = serde_json::from_str(&response.text().await.ok()?).ok()?;
    answer.get("result").cloned()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs nginx and PostgreSQL"]
async fn replica_kill_under_load_preserves_results_and_at_most_once_execution() {
    let postgres = PostgresServer::start();
    let (environment, gateway, clients) = start_replicas_with_users(&postgres).await;
    let workloads = clients.iter().enumerate().map(async |(user, client)| {
        let mut finished = Vec::new();
        let mut interrupted = Vec::new();
        for round in 0..30 {
            if (user, round) == (0, 15) {
                gateway.process.send_signal(Signal::KILL);
            }
            let label = format!("{user}-{round}");
            let Some(task) = try_call_sleep(client, &label, 100)
                .await
                .and_then(|result| result.get("taskId").cloned())
            else {
                continue;
            };
            tokio::time::sleep(Duration::from_millis(150)).await;
            let get = client.clone().with_tasks_extension().build_request(
                2,
                "tasks/get",
                json!({ "taskId": task }),
            );
            let state =
                async { get.send().await.ok()?.text().await.ok() }.await.unwrap_or_default();
            if state.contains("completed") { &mut finished } else { &mut interrupted }
                .push((task, label));
        }
        (finished, interrupted)
    });
    for ((finished, interrupted), client) in join_all(workloads).await.into_iter().zip(&clients) {
        assert!(finished.len() >= 10);
        for (task, label) in finished {
            assert_eq!(
                get_result_text(&client.get_task_result(task.as_str().unwrap()).await),
                format!("slept {label}")
            );
        }
        for (task, _) in interrupted {
            let get = async || {
                client
                    .clone()
                    .with_tasks_extension()
                    .request_result("tasks/get", json!({ "taskId": task }))
                    .await
            };
            wait_until("the task ended", async || get().await["status"] != "working").await;
        }
        assert_eq!(client.call_tool_text("mock__echo", json!({ "text": "still" })).await, "still");
    }
    let calls = environment.read_events("mock", "call sleep");
    assert!(calls.len() >= 60);
    assert_eq!(calls.iter().collect::<HashSet<_>>().len(), calls.len());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs nginx and PostgreSQL"]
async fn calls_continue_in_per_user_instances_during_postgresql_restart() {
    let postgres = PostgresServer::start();
    let (environment, gateway, clients) = start_replicas_with_users(&postgres).await;
    let mut count = 0;
    let mut call_all = async || {
        count += 1;
        // One more than the users, so that each comes through both replicas.
        clients[0].call_tool_text("mock__echo", json!({ "text": "" })).await;
        for client in &clients {
            assert_eq!(client.call_tool_text("mock__count", json!({})).await, count.to_string());
        }
    };
    call_all().await;
    let gate = Gate::closed();
    let task =
        clients[0].start_task("mock__sleep", json!({ "gate": gate, "label": "through" })).await;
    for subcommand in ["stop", "restart"] {
        postgres.run_pg_ctl(subcommand);
        if subcommand == "stop" {
            gate.release();
        }
        // Longer than the heartbeat timeout of a replica.
        let deadline =
            tokio::time::Instant::now() + gateway_store::HEARTBEAT_TIMEOUT + Duration::from_secs(2);
        while tokio::time::Instant::now() < deadline {
            call_all().await;
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
    assert_eq!(get_result_text(&clients[0].get_task_result(&task).await), "slept through");
    gateway
        .connect_with_key(&environment.run_checked_command(&["key", "create", "late"]))
        .await
        .get_process_info("mock")
        .await;
    gateway.stop();
    assert_eq!(
        environment.read_audit_entries(&["--tool", "count", "--limit", "100000"]).len(),
        count * clients.len()
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs nginx and PostgreSQL"]
async fn users_of_suspended_replica_are_reassigned() {
    let postgres = PostgresServer::start();
    let mut environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    environment.set_env("GATEWAY_DATABASE_URL", &postgres.url);
    let assigned = environment.start_gateway_with_catalogs().await;
    let other = environment.start_gateway();
    let initial_pid =
        assigned.connect_client(ProtocolMode::Modern).await.get_server_pid("mock").await;
    let client = other.connect_client(ProtocolMode::Modern).await;
    assert_eq!(client.get_server_pid("mock").await, initial_pid);
    assigned.process.send_signal(Signal::STOP);
    wait_until("another replica served a call", async || {
        tokio::time::timeout(Duration::from_secs(2), client.get_server_pid("mock"))
            .await
            .is_ok_and(|pid| pid != initial_pid)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn shared_server_runs_in_one_replica_for_users_of_both_replicas() {
    let postgres = PostgresServer::start();
    let mut environment =
        TestEnvironment::new(&(build_fixture_table("mock", "") + "isolation = 'shared'")).await;
    environment.set_env("GATEWAY_DATABASE_URL", &postgres.url);
    environment.start_gateway_with_catalogs().await.stop();
    let first = environment.start_single_gateway();
    let second = environment.start_single_gateway();
    let ada =
        first.connect_with_key(&environment.run_checked_command(&["key", "create", "ada"])).await;
    let bob =
        second.connect_with_key(&environment.run_checked_command(&["key", "create", "bob"])).await;
    for (client, expected_count) in [(&ada, "1"), (&bob, "2"), (&ada, "3"), (&bob, "4")] {
        assert_eq!(client.call_tool_text("mock__count", json!({})).await, expected_count);
    }
    first.stop();
    assert_eq!(bob.call_tool_text("mock__count", json!({})).await, "1");
}

/// Resumes the stopped processes when it is dropped.
struct StoppedProcesses(Vec<Pid>);

impl Drop for StoppedProcesses {
    fn drop(&mut self) {
        for pid in &self.0 {
            let _ = kill_process(*pid, Signal::CONT);
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and nginx"]
async fn hung_database_connections_are_replaced() {
    let postgres = PostgresServer::start();
    let (environment, _gateway, clients) = start_replicas_with_users(&postgres).await;
    let mut connection = PgConnection::connect(&postgres.url).await.unwrap();
    let list_backends = sqlx::query_scalar(
        "SELECT pid FROM pg_stat_activity
         WHERE backend_type = 'client backend' AND pid <> pg_backend_pid() AND state = 'idle'",
    );
    let pids: Vec<i32> = list_backends.fetch_all(&mut connection).await.unwrap();
    let backends = StoppedProcesses(pids.into_iter().filter_map(Pid::from_raw).collect());
    assert!(!backends.0.is_empty());
    for pid in &backends.0 {
        kill_process(*pid, Signal::STOP).unwrap();
    }

    let task_id = clients[0].call_as_task("mock__sleep", json!({ "label": "well" })).await;
    assert_eq!(get_result_text(&clients[0].get_task_result(&task_id).await), "slept well");
    environment.run_checked_command(&["user", "disable", "user0"]);
    wait_until_all_replicas("the key was rejected", async || {
        clients[0].post_body("{}").await.0 == 401
    })
    .await;
}
