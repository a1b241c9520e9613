//! The peak at 32 clients, as the token table and the model are loaded.

use std::time::Duration;

use crate::{
    BenchmarkOptions,
    cases::search::{load_queries, load_reference_tools, write_copies},
    harness::{BenchmarkTarget, Client, MockUpstream, Workload},
};

const TOOL_COUNT: usize = 500;

pub async fn run_benchmark(options: &BenchmarkOptions) {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("tools.json");
    write_copies(&file, "tools", &load_reference_tools(options), 0..TOOL_COUNT);
    let servers = MockUpstream::new_stdio(&[]).build_server_table()
        + &MockUpstream::new_stdio(&["--catalog", file.to_str().unwrap()])
            .build_named_server_table("bench-many");

    println!("| Model | Peak MiB | With the token table |\n|---|--:|--:|");
    for has_model in [false, true] {
        let target =
            BenchmarkTarget::start_gateway(&format!("search.embeddings = {has_model}\n{servers}"))
                .await;
        let mut client = Client::connect(target.get_endpoint()).await;
        while !client.search_tools("echo").await["incomplete"].is_null() {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        let peak_under_load = async || {
            Workload::with_small_payload(32, options.get_round_duration())
                .run_round(&target)
                .await
                .unwrap();
            target.process.get_peak_memory_mib()
        };
        let without_table = peak_under_load().await;
        for query in load_queries(options) {
            client.search_tools(&query).await;
        }
        // The overview counts tokens.
        assert_eq!(
            target.sign_in_browser(None).await.get(&target.build_url("/admin")).await.status,
            200
        );
        println!("| {has_model} | {without_table:.0} | {:.0} |", peak_under_load().await);
    }
}
