//! Many active users, and many idle sessions with an open stream.

use std::time::Instant;

use futures_util::{StreamExt, stream};

use crate::{
    BenchmarkOptions,
    harness::{BenchmarkTarget, Client, MockUpstream, Workload, get_elapsed_ms},
};

pub async fn run_benchmark(options: &BenchmarkOptions) {
    // Each user has a separate session with this upstream.
    let upstream = MockUpstream::start_http(&[]);
    let mut target = BenchmarkTarget::start_gateway(&upstream.build_server_table()).await;
    println!(
        "| Users, all calling | Calls/s | CPU µs a call | MiB | A new key's first call, ms |\n|--:|--:|--:|--:|--:|"
    );
    for users in [100, 1000] {
        for number in target.endpoints.len()..users {
            target.endpoints.push(target.create_user(&format!("user{number}")));
        }
        let round = Workload::with_small_payload(users, options.get_round_duration())
            .compare_targets(&[&target], 3)
            .await[0]
            .unwrap();
        let endpoint = target.create_user(&format!("newcomer{users}"));
        let started_at = Instant::now();
        Client::connect(&endpoint)
            .await
            .call_via_router("bench__echo", serde_json::json!({}))
            .await;
        let first_call = get_elapsed_ms(started_at);
        let memory = target.process.get_resident_memory_mib();
        println!(
            "| {users} | {:.0} | {:.0} | {memory:.0} | {first_call:.1} |",
            round.calls_per_second, round.cpu_us
        );
    }

    println!(
        "\n| Idle sessions | Opened in, s | MiB | CPU at rest | Calls/s beside them |\n|--:|--:|--:|--:|--:|"
    );
    target.restart().await;
    let mut streams = Vec::new();
    for sessions in [0, 1000, 10_000] {
        let started_at = Instant::now();
        let endpoints = target.endpoints.iter().cycle().take(sessions - streams.len());
        let opening = stream::iter(endpoints)
            .map(async |endpoint| Client::connect(endpoint).await.open_session_stream().await);
        streams.extend(opening.buffered(64).collect::<Vec<_>>().await);
        let opened = started_at.elapsed().as_secs_f64();
        let cpu_before = target.process.get_cpu_time_us();
        // As long as the pause between a stream's keep-alive comments.
        tokio::time::sleep(std::time::Duration::from_secs(10)).await;
        let percent = (target.process.get_cpu_time_us() - cpu_before) / 1e5;
        let memory = target.process.get_resident_memory_mib();
        let rate = Workload::with_small_payload(32, options.get_round_duration())
            .compare_targets(&[&target], 3)
            .await[0]
            .unwrap()
            .calls_per_second;
        println!("| {sessions} | {opened:.1} | {memory:.0} | {percent:.1}% | {rate:.0} |");
    }
}
