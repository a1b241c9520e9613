//! Starting, listing, searching by keywords and calling, with many servers and tools.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::search::{load_queries, load_reference_tools, write_copies};
use crate::{
    BenchmarkOptions,
    harness::{
        BenchmarkTarget, Client, ClientEndpoint, MockUpstream, Workload, get_elapsed_ms,
        measure_median_ms,
    },
};

const TOOLS_PER_SERVER: usize = 150;

pub async fn run_benchmark(options: &BenchmarkOptions) {
    let tools = load_reference_tools(options);
    let queries = load_queries(options);
    let mut columns = Vec::new();
    for servers in [20, 200] {
        let directory = tempfile::tempdir().unwrap();
        let mut config = MockUpstream::new_stdio(&[]).build_server_table();
        for number in 0..servers {
            let file = directory.path().join(format!("{number}.json"));
            write_copies(
                &file,
                "tools",
                &tools,
                number * TOOLS_PER_SERVER..(number + 1) * TOOLS_PER_SERVER,
            );
            config += &MockUpstream::new_stdio(&["--catalog", file.to_str().unwrap()])
                .build_named_server_table(&format!("bench{number}"));
        }
        columns.push(
            measure_catalog_operations(&config, servers * TOOLS_PER_SERVER, &queries, options)
                .await,
        );
    }
    println!("| | 20 servers, 3,000 tools | 200 servers, 30,000 tools |\n|---|--:|--:|");
    for ((name, small_result), (_, large_result)) in columns[0].iter().zip(&columns[1]) {
        println!("| {name} | {small_result:.1} | {large_result:.1} |");
    }
}

async fn measure_catalog_operations(
    config: &str,
    tools: usize,
    queries: &[String],
    options: &BenchmarkOptions,
) -> Vec<(String, f64)> {
    let mut rows = Vec::new();
    let mut record_value = |name: &str, value| rows.push((name.to_owned(), value));
    let started_at = Instant::now();
    let mut target = BenchmarkTarget::start_gateway(config).await;
    record_value("First start until ready, ms", get_elapsed_ms(started_at));
    let mut client = Client::connect(target.get_endpoint()).await;
    while client.search_tools("anything").await["incomplete"] != Value::Null
        || !target.process.list_descendants().is_empty()
    {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    record_value("Until every catalog is read, ms", get_elapsed_ms(started_at));
    record_value(
        "Restart until ready, ms",
        measure_median_ms(3, async |_| target.restart().await).await,
    );

    let started_at = Instant::now();
    let mut client = Client::connect(target.get_endpoint()).await;
    client.search_tools(&queries[0]).await;
    record_value("First search after that, ms", get_elapsed_ms(started_at));
    record_value(
        "Search, ms",
        measure_median_ms(queries.len(), async |index| {
            drop(client.search_tools(&queries[index]).await)
        })
        .await,
    );
    record_value(
        "`tools/list`, ms",
        measure_median_ms(9, async |_| drop(client.send_request("tools/list", json!({})).await))
            .await,
    );
    record_value(
        "A misspelt name, ms",
        measure_median_ms(9, async |_| {
            drop(client.call_via_router("bench__ecko", json!({})).await)
        })
        .await,
    );

    let mut direct =
        Client::connect(&ClientEndpoint { path: "/mcp/direct", ..target.get_endpoint().clone() })
            .await;
    let cpu_before = target.process.get_cpu_time_us();
    for _ in 0..10 {
        // The rules hide the tools that delete.
        let listed = direct.send_request("tools/list", json!({})).await;
        assert!(listed["tools"].as_array().unwrap().len() > tools * 9 / 10);
    }
    record_value(
        "`tools/list` under `direct`, CPU ms",
        (target.process.get_cpu_time_us() - cpu_before) / 10e3,
    );
    let calls = Workload::with_small_payload(32, options.get_round_duration())
        .compare_targets(&[&target], 1)
        .await;
    record_value("A call, CPU µs", calls[0].unwrap().cpu_us);
    record_value("Peak MiB", target.process.get_peak_memory_mib());
    for command in [&["status"][..], &["check"], &["search", "send a message"], &["tokens"]] {
        record_value(
            &format!("`gateway {}`, ms", command[0]),
            measure_median_ms(1, async |_| drop(target.run_command(command))).await,
        );
    }
    rows
}
