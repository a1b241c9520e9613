//! One user sends the heaviest load of each method and built-in tool in turn, under the default
//! limits. Meanwhile other users call and search, and one is disabled.

mod flood;
mod loads;

use std::time::{Duration, Instant};

use serde_json::json;
use tokio::time::sleep;

use self::flood::{Flood, FloodStats};
use super::search::{load_queries, load_reference_tools, write_copies};
use crate::{
    BenchmarkOptions,
    harness::{
        BenchmarkTarget, Client, ClientEndpoint, HTTP_CLIENT, MockUpstream, compute_median,
        get_elapsed_ms, get_result_text,
    },
};

/// Keeps the probes below their own rate limit.
const PROBE_INTERVAL: Duration = Duration::from_millis(8);
const SEARCH_INTERVAL: Duration = Duration::from_millis(60);

struct Probes {
    caller: Client,
    searcher: Client,
    queries: Vec<String>,
    search_count: usize,
}

/// In milliseconds.
struct Latencies {
    call_p99: f64,
    search_median: f64,
}

impl Probes {
    /// Probes for `duration`, and further while `is_load_starting`.
    async fn measure_latencies(
        &mut self,
        duration: Duration,
        is_load_starting: impl Fn() -> bool,
    ) -> Latencies {
        let end = Instant::now() + duration;
        let is_running = || Instant::now() < end || is_load_starting();
        let measure_calls = async {
            let mut samples = Vec::new();
            while is_running() {
                let started_at = Instant::now();
                let arguments = json!({ "text": "hi" });
                let result = self.caller.call_via_router("bench__echo", arguments).await;
                assert_eq!(get_result_text(&result), "hi");
                samples.push(get_elapsed_ms(started_at));
                sleep(PROBE_INTERVAL).await;
            }
            samples.sort_by(f64::total_cmp);
            samples[samples.len() * 99 / 100]
        };
        let measure_searches = async {
            let mut samples = Vec::new();
            // Each round asks the same queries, and the number keeps them out of the cache.
            for query in self.queries.iter().cycle().take_while(|_| is_running()) {
                self.search_count += 1;
                let query = format!("{query} {}", self.search_count);
                let started_at = Instant::now();
                assert!(self.searcher.search_tools(&query).await["incomplete"].is_null());
                samples.push(get_elapsed_ms(started_at));
                sleep(SEARCH_INTERVAL).await;
            }
            compute_median(samples)
        };
        let (call_p99, search_median) = tokio::join!(measure_calls, measure_searches);
        Latencies { call_p99, search_median }
    }
}

/// From the start of the command until the user's key is rejected, in milliseconds.
async fn measure_revocation(target: &BenchmarkTarget, name: &str, user: &ClientEndpoint) -> f64 {
    let started_at = Instant::now();
    target.run_command(&["user", "disable", name]);
    let send_request = || HTTP_CLIENT.post(target.build_url("/mcp")).bearer_auth(&user.key).send();
    while !matches!(send_request().await.unwrap().status().as_u16(), 401 | 429) {
        sleep(PROBE_INTERVAL).await;
    }
    get_elapsed_ms(started_at)
}

pub async fn run_benchmark(options: &BenchmarkOptions) {
    let directory = tempfile::tempdir().unwrap();
    let catalog = directory.path().join("tools.json");
    let tools = load_reference_tools(options);
    write_copies(&catalog, "tools", &tools, 0..tools.len());
    let large_server = MockUpstream::new_stdio(&["--catalog", catalog.to_str().unwrap()]);
    let target = BenchmarkTarget::start_admin_gateway(&format!(
        "limits.calls_per_second = 200\nsearch.embeddings = true\n\
         {}promote_after_ms = 60000\n{}tools.fill.promote_after_ms = 1\n{}",
        MockUpstream::new_stdio(&["--fault", "library"]).build_server_table(),
        MockUpstream::new_stdio(&[]).build_named_server_table("bench_tasks"),
        large_server.build_named_server_table("bench_catalog"),
    ))
    .await;
    let mut probes = Probes {
        caller: Client::connect(&target.create_user("caller")).await,
        searcher: Client::connect(&target.create_user("searcher")).await,
        queries: load_queries(options),
        search_count: 0,
    };
    probes.caller.call_via_router("bench__echo", json!({})).await;
    while !probes.searcher.search_tools("read a file").await["incomplete"].is_null() {
        sleep(Duration::from_millis(500)).await;
    }

    let duration = options.get_round_duration();
    let quiet = probes.measure_latencies(duration, || false).await;
    println!(
        "Without load, a call takes {:.1} ms at p99, and a search {:.1} ms at the median.\n",
        quiet.call_p99, quiet.search_median
    );
    println!(
        "| Load | Responses | Longest, bytes | Call, p99 ms | Search, times quiet | Revocation, ms | Resident MiB | Peak MiB so far |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");
    let loads = loads::list_loads().into_iter().filter(|load| load.name.contains(&options.filter));
    for (index, load) in loads.enumerate() {
        let busy_name = format!("busy{index}");
        let leaving_name = format!("leaving{index}");
        let busy_user = target.create_user(&busy_name);
        let leaving_user = target.create_user(&leaving_name);
        let mut leaving_client = Client::connect(&leaving_user).await;
        leaving_client.send_request("ping", json!({})).await;

        let name = load.name;
        let flood = Flood::start(load, busy_user).await;
        let latencies = probes.measure_latencies(duration, || flood.is_starting()).await;
        let revocation_ms = measure_revocation(&target, &leaving_name, &leaving_user).await;
        let resident_mib = target.process.get_resident_memory_mib();
        // Disabling the user also ends the calls that would outlive their connections.
        target.run_command(&["user", "disable", &busy_name]);
        let FloodStats { response_count, max_response_bytes } = flood.stop();
        println!(
            "| {name} | {response_count} | {max_response_bytes} | {:.1} | {:.1} | {revocation_ms:.0} | {resident_mib:.0} | {:.0} |",
            latencies.call_p99,
            latencies.search_median / quiet.search_median,
            target.process.get_peak_memory_mib()
        );
        sleep(Duration::from_secs(1)).await;
    }
}
