//! Calls to an upstream that responds immediately, through each gateway.

use crate::{
    BenchmarkOptions,
    harness::{BenchmarkTarget, MockUpstream, Payload, Workload},
};

const ROUND_COUNT: usize = 7;
/// Name, clients, and bytes of text each way.
const BENCHMARK_CASES: [(&str, usize, usize); 6] = [
    ("stdio, 1 client", 1, 32),
    ("stdio, 32 clients", 32, 32),
    ("HTTP, 1 client", 1, 32),
    ("HTTP, 32 clients", 32, 32),
    ("stdio, 1 MiB, 4 clients", 4, 1 << 20),
    ("HTTP, 1 MiB, 4 clients", 4, 1 << 20),
];

pub async fn run_benchmark(options: &BenchmarkOptions) {
    println!(
        "| Case | Gateway | Calls/s | CPU µs/call | Median µs | Peak MiB |\n|---|---|--:|--:|--:|--:|"
    );
    for (case, clients, bytes) in
        BENCHMARK_CASES.into_iter().filter(|case| case.0.contains(&options.filter))
    {
        let upstream = if case.starts_with("HTTP") {
            MockUpstream::start_http(&[])
        } else {
            MockUpstream::new_stdio(&[])
        };
        // The peers return a large result whole too.
        let settings = if bytes > 8_000 { "results.max_tokens = 0\n" } else { "" };
        let mut targets = vec![
            BenchmarkTarget::start_gateway(&(settings.to_owned() + &upstream.build_server_table()))
                .await,
            BenchmarkTarget::start_bare_relay(&upstream).await,
        ];
        if let Some(binary) = &options.baseline {
            let settings = upstream.build_server_table();
            targets.push(BenchmarkTarget::start_baseline(binary, &settings).await);
        }
        if let Some(peer) = &options.peer {
            targets.push(BenchmarkTarget::start_mcp_proxy(peer, &upstream).await);
        }
        let load = Workload {
            client_count: clients,
            payload: Payload::from_repeated_text("some text ", bytes),
            duration: options.get_round_duration(),
        };
        let rounds = load.compare_targets(&targets.iter().collect::<Vec<_>>(), ROUND_COUNT).await;

        let gateway_stats = rounds[0].expect("the gateway answers");
        for (target, round) in targets.iter().zip(&rounds) {
            let cells = round.map_or("no answer in time | | ".into(), |stats| {
                format!(
                    "{:.0} | {:.0} | {:.0}",
                    stats.calls_per_second, stats.cpu_us, stats.latency_us
                )
            });
            println!(
                "| {case} | {} | {cells} | {:.1} |",
                target.name,
                target.process.get_peak_memory_mib()
            );
        }
        for (target, other) in targets.iter().zip(rounds).skip(1) {
            let Some(other) = other else { continue };
            let rate = gateway_stats.calls_per_second / other.calls_per_second;
            let cpu = gateway_stats.cpu_us / other.cpu_us;
            let latency = gateway_stats.latency_us / other.latency_us;
            println!(
                "| {case} | ours ÷ {} | {rate:.2}× | {cpu:.2}× | {latency:.2}× | |",
                target.name
            );
        }
    }
}
