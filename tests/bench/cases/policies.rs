//! The overhead of access rules and auditing, and the effect of one user's flood on another's
//! latency.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::{
    BenchmarkOptions,
    harness::{BenchmarkTarget, Client, MockUpstream, Workload, compute_median, get_result_text},
};

const ROUND_COUNT: usize = 5;
const FLOOD_CLIENT_COUNT: usize = 64;

pub async fn run_benchmark(options: &BenchmarkOptions) {
    let table = MockUpstream::new_stdio(&[]).build_server_table();
    let duration = options.get_round_duration();
    let targets = [
        BenchmarkTarget::start_admin_gateway(&format!("audit.calls = false\n{table}")).await,
        BenchmarkTarget::start_gateway(&table).await,
    ];
    let rounds = Workload::with_small_payload(32, duration)
        .compare_targets(&targets.each_ref(), ROUND_COUNT)
        .await;
    let [off, on] = [0, 1].map(|index| rounds[index].unwrap().calls_per_second);
    println!(
        "{off:.0} calls/s as admin without audit, {on:.0} with rules and audit: {:.0}%",
        on / off * 100.0
    );
    drop(targets);

    let target =
        BenchmarkTarget::start_gateway(&format!("limits.calls_per_second = 200\n{table}")).await;
    let mut other = Client::connect(target.get_endpoint()).await;
    let flood_endpoint = target.create_user("flooder");
    let call_echo = async |client: &mut Client| {
        client.call_via_router("bench__echo", json!({ "text": "hello" })).await
    };
    let mut latencies = [Vec::new(), Vec::new()];
    for iteration in 0..2 * ROUND_COUNT {
        let mut flood = tokio::task::JoinSet::new();
        // The rate limiter refills during this sleep, so that the handshakes succeed.
        tokio::time::sleep(Duration::from_secs(1)).await;
        let clients =
            (0..FLOOD_CLIENT_COUNT * (iteration % 2)).map(|_| Client::connect(&flood_endpoint));
        for mut client in futures_util::future::join_all(clients).await {
            flood.spawn(async move {
                loop {
                    call_echo(&mut client).await;
                }
            });
        }
        let end = Instant::now() + duration;
        while Instant::now() < end {
            tokio::time::sleep(Duration::from_millis(10)).await;
            let started_at = Instant::now();
            assert_eq!(get_result_text(&call_echo(&mut other).await), "hello");
            latencies[iteration % 2].push(started_at.elapsed().as_secs_f64() * 1e6);
        }
    }
    let [baseline, flooded] = latencies.map(compute_median);
    println!(
        "Another user's median is {baseline:.0} µs when it is quiet, and {flooded:.0} in a flood: {:.2}×",
        flooded / baseline
    );
}
