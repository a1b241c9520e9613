//! Making, listing and reading tasks, and what 10,000 running ones cost the inline calls beside
//! them.

use std::time::Instant;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::{
    BenchmarkOptions,
    harness::{
        BenchmarkTarget, Client, MockUpstream, Workload, get_result_text, get_task_id,
        measure_median_ms,
    },
};

const RUNNING_TASK_COUNT: usize = 10_000;
const CLIENT_COUNT: usize = 50;
const SAMPLE_COUNT: usize = 99;

/// The ids of this many new tasks. A call that ends before its task is stored makes none.
async fn create_tasks(target: &BenchmarkTarget, count: usize, arguments: &Value) -> Vec<String> {
    let create_batch = async |_| {
        let mut client = Client::connect(target.get_endpoint()).await;
        let mut ids = Vec::new();
        while ids.len() < count / CLIENT_COUNT {
            ids.extend(get_task_id(
                &client.call_via_router("bench__sleep", arguments.clone()).await,
            ));
        }
        ids
    };
    join_all((0..CLIENT_COUNT).map(create_batch)).await.concat()
}

pub async fn run_benchmark(options: &BenchmarkOptions) {
    let table =
        MockUpstream::new_stdio(&[]).build_server_table() + "tools.sleep.promote_after_ms = 1";
    let store = options.postgres.as_ref().map(|url| format!("database_url = {url:?}\n"));
    let target = BenchmarkTarget::start_gateway(&(store.unwrap_or_default() + &table)).await;
    let mut client = Client::connect(target.get_endpoint()).await;
    let mut ids = Vec::new();
    let label = "x".repeat(2000);

    println!(
        "| Stored tasks | Made a second | Reading one, ms | A page of all, ms | The pending ones, ms |\n|--:|--:|--:|--:|--:|"
    );
    for count in [1000, 10_000] {
        let started_at = Instant::now();
        let additional_count = count - ids.len();
        ids.extend(
            create_tasks(&target, additional_count, &json!({ "ms": 300, "label": label })).await,
        );
        let rate = additional_count as f64 / started_at.elapsed().as_secs_f64();
        for id in &ids {
            assert!(get_result_text(&client.get_task_result(id).await).ends_with(&label));
        }
        let read = measure_median_ms(SAMPLE_COUNT, async |index| {
            drop(client.get_task_result(&ids[index * count / SAMPLE_COUNT]).await)
        })
        .await;
        let all = measure_median_ms(SAMPLE_COUNT, async |_| {
            drop(client.send_request("tasks/list", json!({})).await)
        })
        .await;
        let pending = measure_median_ms(SAMPLE_COUNT, async |_| {
            drop(client.call_tool("async_list_pending_tasks", json!({})).await)
        })
        .await;
        println!("| {count} | {rate:.0} | {read:.2} | {all:.2} | {pending:.2} |");
    }

    let load = Workload::with_small_payload(32, options.get_round_duration());
    let baseline = BenchmarkTarget::start_gateway(&table).await;
    load.run_round(&target).await;
    let before = target.process.get_resident_memory_mib();
    create_tasks(&target, RUNNING_TASK_COUNT, &json!({ "ms": 3_000_000 })).await;
    let rounds = load.compare_targets(&[&target, &baseline], 5).await;
    let added = target.process.get_resident_memory_mib() - before;
    let rate_ratio = rounds[0].unwrap().calls_per_second / rounds[1].unwrap().calls_per_second;
    println!(
        "\n{RUNNING_TASK_COUNT} running tasks add {added:.0} MiB, and inline calls run at {rate_ratio:.2}× the rate of a gateway without them."
    );
}
