//! What the sandbox adds to a server's cold start and to a browser's page load.

use std::time::Instant;

use axum::{response::Html, routing::get};
use serde_json::{Value, json};

use crate::{
    BenchmarkOptions,
    harness::{BenchmarkTarget, Client, compute_median, get_elapsed_ms},
};

const COLD_START_COUNT: usize = 11;
const PAGE_LOAD_COUNT: usize = 41;
const IMAGES_PER_PAGE: usize = 50;
const SERVERS: &str = r#"[servers.bench-node]
command = "npx"
args = ["-y", "@modelcontextprotocol/server-memory@2026.8.31"]
warm_idle_ms = 0
[servers.bench-python]
command = "uvx"
args = ["mcp-server-time==2026.10.19"]
warm_idle_ms = 0
"#;
const BROWSER: &str = r#"command = "npx"
args = ["-y", "@playwright/mcp@0.0.79", "--headless", "--isolated", "--browser", "chromium", "--executable-path", "/usr/bin/chromium", "--no-sandbox", "--config", "CONFIG_PATH"]
"#;
/// Keeps Chromium from contacting its vendor's hosts.
const BROWSER_CONFIG: &str = r#"{"browser": {"launchOptions": {"args": ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]}}}"#;

struct Contender {
    gateway: BenchmarkTarget,
    client: Client,
}

/// The reference is `--baseline`, or else this build without the sandbox.
pub async fn run_benchmark(options: &BenchmarkOptions) {
    let site = start_site().await;
    let config_file = tempfile::NamedTempFile::with_suffix(".json").unwrap();
    std::fs::write(config_file.path(), BROWSER_CONFIG).unwrap();
    let browser = BROWSER.replace("CONFIG_PATH", &config_file.path().to_string_lossy());
    // Naming the site in `env` allows it, and is valid in the config of any release.
    let browser = format!("{browser}env.SITE = '{site}'\n");
    let config = format!(
        "{SERVERS}[servers.bench-cold]\n{browser}warm_idle_ms = 0\n[servers.bench-warm]\n{browser}"
    );
    let reference = match &options.baseline {
        Some(binary) => BenchmarkTarget::start_baseline(binary, &config).await,
        None => BenchmarkTarget::start_gateway(&format!("sandbox = false\n{config}")).await,
    };
    let mut contenders = Vec::new();
    for gateway in [reference, BenchmarkTarget::start_gateway(&config).await] {
        let mut client = Client::connect(gateway.get_endpoint()).await;
        client.search_tools("download every server").await;
        contenders.push(Contender { gateway, client });
    }

    println!("| Case | Reference, ms | With the policy, ms | Change |\n|---|--:|--:|--:|");
    let page = json!({ "url": site });
    for (case, tool, arguments) in [
        ("Cold start, Node.js", "bench-node__read_graph", json!({})),
        ("Cold start, Python", "bench-python__get_current_time", json!({ "timezone": "UTC" })),
        ("Cold start and first page, Chromium", "bench-cold__browser_navigate", page.clone()),
    ] {
        compare_calls(case, &mut contenders, tool, &arguments, true).await;
    }
    compare_calls("Page load", &mut contenders, "bench-warm__browser_navigate", &page, false).await;
}

/// Every response closes its connection, so that each image costs a new one.
async fn start_site() -> String {
    let headers = [("connection", "close"), ("cache-control", "no-store")];
    let page: String = (0..IMAGES_PER_PAGE).map(|index| format!("<img src='/{index}'>")).collect();
    let image = "<svg xmlns='http://www.w3.org/2000/svg' width='9' height='9'/>";
    let router = axum::Router::new().route("/", get((headers, Html(page)))).fallback(get((
        headers,
        [("content-type", "image/svg+xml")],
        image,
    )));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(async { axum::serve(listener, router).await });
    url
}

async fn compare_calls(
    case: &str,
    contenders: &mut [Contender],
    tool: &str,
    arguments: &Value,
    is_cold: bool,
) {
    let call = json!({ "name": format!("mcp__{tool}"), "arguments": arguments, "sync": true });
    let mut samples = [Vec::new(), Vec::new()];
    for round in 0..=if is_cold { COLD_START_COUNT } else { PAGE_LOAD_COUNT } {
        for (Contender { gateway, client }, samples) in contenders.iter_mut().zip(&mut samples) {
            let started_at = Instant::now();
            let result = client.call_tool("mcp__router__call_tool", call.clone()).await;
            assert!(result["content"].is_array() && result["isError"] != true, "{result}");
            // The first round copies the package.
            samples.extend((round > 0).then(|| get_elapsed_ms(started_at)));
            if is_cold {
                super::idle::wait_for_children_exit(gateway).await;
            }
        }
    }
    let [reference_ms, policy_ms] = samples.map(compute_median);
    let change_percent = (policy_ms / reference_ms - 1.0) * 100.0;
    println!("| {case} | {reference_ms:.0} | {policy_ms:.0} | {change_percent:+.1}% |");
}
