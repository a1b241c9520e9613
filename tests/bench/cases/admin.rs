//! The commands that use the store, and each admin page, as the audit log grows to a million
//! entries.

use std::time::Duration;

use crate::harness::{BenchmarkTarget, MockUpstream, Workload, measure_median_ms};

#[rustfmt::skip]
const CLI_COMMANDS: [&str; 23] = [
    "status", "check", "search echo", "call mcp__bench__echo", "tokens", "connect cursor", "advise postgres", "forget",
    "approve bench --dry-run", "key create bob", "key list", "user list", "user set-groups bob team",
    "user disable bob", "user enable bob", "user purge bob",
    "audit", "audit --user admin", "audit --tool absent", "audit --format jsonl", "audit --format csv",
    "backup backup.tar.gz", "rotate-secret-key",
];
#[rustfmt::skip]
const PAGE_PATHS: [&str; 12] = [
    "/admin", "/admin/servers", "/admin/servers/bench", "/admin/search?query=echo", "/admin/tasks", "/admin/audit",
    "/admin/audit?user=ada", "/admin/audit?tool=absent", "/admin/users", "/admin/advisor", "/admin/config", "/account",
];

pub async fn run_benchmark() {
    let small_result = measure_latencies(100_000).await;
    let large_result = measure_latencies(1_000_000).await;
    println!("| Milliseconds | 100,000 entries | 1,000,000 |\n|---|--:|--:|");
    for (name, (small_result, large_result)) in
        PAGE_PATHS.iter().chain(&CLI_COMMANDS).zip(small_result.iter().zip(large_result))
    {
        println!("| `{name}` | {small_result:.0} | {large_result:.0} |");
    }
}

async fn measure_latencies(entries: usize) -> Vec<f64> {
    let mut target =
        BenchmarkTarget::start_gateway(&MockUpstream::new_stdio(&[]).build_server_table()).await;
    let mut calls = 0;
    let mut times = Vec::new();
    while calls < entries {
        calls += Workload::with_small_payload(32, Duration::from_millis(200))
            .run_round(&target)
            .await
            .unwrap()
            .call_count;
    }
    let mut browser = target.sign_in_browser(None).await;
    for page in PAGE_PATHS {
        times.push(
            measure_median_ms(3, async |_| {
                assert_eq!(browser.get(&target.build_url(page)).await.status, 200)
            })
            .await,
        );
    }
    for command in CLI_COMMANDS {
        if command == "rotate-secret-key" {
            target.stop();
        }
        let arguments: Vec<_> = command.split(' ').collect();
        times.push(measure_median_ms(1, async |_| drop(target.run_command(&arguments))).await);
    }
    times
}
