//! Three real servers: the memory that stopping them saves, and the time that starting them costs.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::{
    BenchmarkTarget, Client, compute_median, get_elapsed_ms, process::read_memory_mib,
};

const SAMPLE_COUNT: usize = 5;
/// Each server, and a tool of it that does real work. For the first two, that includes starting
/// Chromium.
const SERVER_TOOL_CALLS: [(&str, &str); 3] = [
    ("chrome-devtools", "list_pages"),
    ("playwright", "browser_snapshot"),
    ("filesystem", "list_allowed_directories"),
];

fn build_config() -> String {
    // Chromium's own sandbox refuses root.
    let [devtools, playwright] = if rustix::process::geteuid().is_root() {
        [r#", "--chrome-arg=--no-sandbox""#, r#", "--no-sandbox""#]
    } else {
        [""; 2]
    };
    format!(
        r#"[servers.chrome-devtools]
command = "npx"
args = ["-y", "chrome-devtools-mcp@1.7.0", "--headless", "--executable-path=/usr/bin/chromium", "--no-usage-statistics", "--no-performance-crux"{devtools}]
env.CHROME_DEVTOOLS_MCP_NO_UPDATE_CHECKS = "1"
[servers.playwright]
command = "npx"
args = ["-y", "@playwright/mcp@0.0.79", "--headless", "--browser", "chromium", "--executable-path", "/usr/bin/chromium"{playwright}]
[servers.filesystem]
command = "npx"
args = ["-y", "@modelcontextprotocol/server-filesystem@2026.7.10", "${{instance_dir}}"]"#
    )
}

/// The milliseconds that a call takes.
async fn measure_call_ms(client: &mut Client, server: &str, tool: &str) -> f64 {
    let started_at = Instant::now();
    let name = format!("mcp__{server}__{tool}");
    let result =
        client.call_tool("mcp__router__call_tool", json!({ "name": name, "sync": true })).await;
    assert!(result["content"].is_array() && result["isError"] != true, "{result}");
    get_elapsed_ms(started_at)
}

pub async fn wait_for_children_exit(gateway: &BenchmarkTarget) {
    while !gateway.process.list_descendants().is_empty() {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

fn report_memory(state: &str, gateway: &BenchmarkTarget) {
    // Proportional sizes, so that pages which processes share count once.
    let children = gateway.process.list_descendants();
    let children_mib: f64 =
        children.iter().map(|pid| read_memory_mib(*pid, "smaps_rollup", "Pss:")).sum();
    println!(
        "| {state} | {} | {:.0} |",
        children.len(),
        gateway.process.get_resident_memory_mib() + children_mib
    );
}

pub async fn run_benchmark() {
    let mut gateway = BenchmarkTarget::start_admin_gateway(&build_config()).await;
    let mut client = Client::connect(gateway.get_endpoint()).await;
    println!("| Server | Cold, ms | Warm, ms |\n|---|--:|--:|");
    for (server, tool) in SERVER_TOOL_CALLS {
        // The first call also downloads it.
        measure_call_ms(&mut client, server, tool).await;
    }
    for (server, tool) in SERVER_TOOL_CALLS {
        let mut cold = Vec::new();
        let mut warm = Vec::new();
        for _ in 0..SAMPLE_COUNT {
            for (server, _) in SERVER_TOOL_CALLS {
                measure_call_ms(&mut client, server, "deactivate").await;
            }
            wait_for_children_exit(&gateway).await;
            cold.push(measure_call_ms(&mut client, server, tool).await);
            warm.push(measure_call_ms(&mut client, server, tool).await);
        }
        println!("| {server} | {:.0} | {:.0} |", compute_median(cold), compute_median(warm));
    }

    gateway.restart().await;
    let mut client = Client::connect(gateway.get_endpoint()).await;
    assert_eq!(
        client.send_request("tools/list", json!({})).await["tools"].as_array().unwrap().len(),
        4
    );
    let found = client.search_tools("take a screenshot").await;
    assert!(found.to_string().contains("take_screenshot"), "{found}");
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(gateway.process.list_descendants().is_empty(), "listing or searching started a server");

    println!("\n| State | Child processes | MiB, with the gateway |\n|---|--:|--:|");
    report_memory("Idle, after a restart, a listing and a search", &gateway);
    for (server, _) in SERVER_TOOL_CALLS {
        measure_call_ms(&mut client, server, "activate").await;
    }
    report_memory("All three running", &gateway);
    for (server, tool) in SERVER_TOOL_CALLS {
        measure_call_ms(&mut client, server, tool).await;
    }
    report_memory("All three running, with their browsers", &gateway);
}
