//! Searching tools and servers at two sizes, with the real model: while they are indexed, and
//! after.

use std::{
    fs,
    ops::Range,
    path::Path,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{
    BenchmarkOptions,
    harness::{
        BenchmarkTarget, Client, MockUpstream, Workload, compute_median, get_elapsed_ms,
        get_result_text,
    },
};

const QUERY_COUNT: usize = 100;

pub fn load_queries(options: &BenchmarkOptions) -> Vec<String> {
    let query =
        |line| serde_json::from_str::<Value>(line).unwrap()["query"].as_str().unwrap().into();
    options
        .read_reference_file("retrieval/toole/queries.jsonl")
        .lines()
        .take(QUERY_COUNT)
        .map(query)
        .collect()
}

fn load_servers(file: &str, options: &BenchmarkOptions) -> Vec<Value> {
    let mut list: Value = serde_json::from_str(&options.read_reference_file(file)).unwrap();
    serde_json::from_value(list["servers"].take()).unwrap()
}

pub fn load_reference_tools(options: &BenchmarkOptions) -> Vec<Value> {
    let servers = load_servers("retrieval/mcpzero-catalog/catalog.json", options);
    servers.iter().flat_map(|server| server["tools"].as_array().unwrap().clone()).collect()
}

pub async fn run_benchmark(options: &BenchmarkOptions) {
    let queries = load_queries(options);
    let tools = load_reference_tools(options);
    let records = load_servers("registry/official-registry-2025-12-12.json", options);
    let records: Vec<_> = records.iter().map(|record| record["server"].clone()).collect();

    println!(
        "| Searched | Indexing, s | Relay meanwhile | Search meanwhile, ms | New query, ms | Embedded before, ms | Peak MiB |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("list.json");
    for count in [tools.len(), tools.len() * 10] {
        write_copies(&file, "tools", &tools, 0..count);
        let config = MockUpstream::new_stdio(&["--catalog", file.to_str().unwrap()])
            .build_named_server_table("many");
        let call = |query: &String| json!({ "name": "mcp__router__search_and_activate", "arguments": { "query": query } });
        measure_search(&format!("{count} tools"), &config, queries.iter().map(call).collect())
            .await;
    }
    for count in [3_000, 30_000] {
        write_copies(&file, "servers", &records, 0..count);
        let config = format!("[advisor.providers.offline]\nfiles = [{file:?}]");
        let call = |query: &String| json!({ "name": "recommend-mcp-servers", "arguments": { "taskDescription": query } });
        measure_search(&format!("{count} servers"), &config, queries.iter().map(call).collect())
            .await;
    }
}

/// Writes copies of `originals` with unique names, so that each is embedded.
pub fn write_copies(file: &Path, key: &str, originals: &[Value], numbers: Range<usize>) {
    let copies = numbers.map(|number| {
        let original = &originals[number % originals.len()];
        let mut copy = original.clone();
        copy["name"] = format!("{}_{number}", original["name"].as_str().unwrap()).into();
        copy
    });
    fs::write(file, json!({ key: copies.collect::<Vec<_>>() }).to_string()).unwrap();
}

async fn measure_search(name: &str, config: &str, searches: Vec<Value>) {
    let table = MockUpstream::new_stdio(&[]).build_server_table();
    let target =
        BenchmarkTarget::start_admin_gateway(&format!("search.embeddings = true\n{table}{config}"))
            .await;
    let mut client = Client::connect(target.get_endpoint()).await;
    let mut search = async |params: &Value| {
        let started_at = Instant::now();
        let result = client.send_request("tools/call", params.clone()).await;
        (
            get_elapsed_ms(started_at),
            serde_json::from_str::<Value>(get_result_text(&result)).unwrap()["incomplete"]
                .is_null(),
        )
    };
    let relay_rate = async || {
        Workload::with_small_payload(32, Duration::from_secs(1))
            .run_round(&target)
            .await
            .unwrap()
            .calls_per_second
    };

    let started_at = Instant::now();
    let mut rates = Vec::new();
    let mut indexing_latencies = Vec::new();
    while let (ms, false) = search(&searches[0]).await {
        indexing_latencies.push(ms);
        if rates.len() < 4 {
            rates.push(relay_rate().await);
        } else {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
    let indexing = started_at.elapsed().as_secs_f64();
    let baseline = compute_median(vec![relay_rate().await, relay_rate().await, relay_rate().await]);

    // In the second pass, the query vector is cached. Only ranking and the response remain.
    let mut passes = [Vec::new(), Vec::new()];
    for times in &mut passes {
        for params in &searches[1..] {
            times.push(search(params).await.0);
        }
    }
    let [new, cached] = passes.map(compute_median);
    let rate_ratio = compute_median(rates) / baseline;
    let indexing_latencies = compute_median(indexing_latencies);
    let peak = target.process.get_peak_memory_mib();
    println!(
        "| {name} | {indexing:.0} | {rate_ratio:.2}× | {indexing_latencies:.1} | {new:.2} | {cached:.2} | {peak:.0} |"
    );
}
