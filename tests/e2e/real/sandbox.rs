//! Real `npx` and `uvx` servers, and a real browser, sandboxed.

use rustix::process::{Signal, geteuid};
use serde_json::json;

use crate::support::*;

fn build_playwright_config() -> String {
    // Chromium's own sandbox refuses root.
    let as_root = if geteuid().is_root() { r#", "--no-sandbox""# } else { "" };
    format!(
        r#"[servers.browser]
command = "npx"
args = ["-y", "@playwright/mcp@0.0.79", "--headless", "--browser", "chromium", "--executable-path", "/usr/bin/chromium"{as_root}]
isolation = "session"
allowed_destinations = ["127.0.0.1"]
"#
    )
}

/// Counts the processes whose working directory is inside the data directory.
fn count_instance_processes(environment: &TestEnvironment) -> usize {
    let processes = std::fs::read_dir("/proc").unwrap().flatten();
    processes
        .filter(|process| {
            std::fs::read_link(process.path().join("cwd"))
                .is_ok_and(|cwd| cwd.starts_with(environment.resolve_path("data")))
        })
        .count()
}

#[tokio::test]
#[ignore = "needs Node.js, uv and the package registries"]
async fn first_start_for_second_user_needs_no_download_and_is_isolated() {
    let config = r#"
        servers.memory = { command = "npx", args = ["-y", "@modelcontextprotocol/server-memory@2026.8.31"] }
        servers.time = { command = "uvx", args = ["mcp-server-time==2026.10.19"] }"#;
    let mut environment = TestEnvironment::new(config).await;
    environment.run_checked_command(&["search", "download them"]);
    // From here on, any download would go to a proxy that refuses it.
    let rejecting_proxy = HttpFixture::start(&environment, "refuser", 0, "");
    for variable in ["HTTPS_PROXY", "https_proxy"] {
        environment.set_env(variable, &format!("http://127.0.0.1:{}", rejecting_proxy.port));
    }
    let gateway = environment.start_gateway();
    for (user, other) in [("ada", "bob"), ("bob", "ada")] {
        let client = gateway
            .connect_with_key(&environment.run_checked_command(&["key", "create", user]))
            .await;
        assert_contains(
            client.call_tool_text("time__get_current_time", json!({ "timezone": "UTC" })).await,
            "+00:00",
        );
        // With no setting, this server keeps its graph inside its own package.
        client.call_tool_text("memory__create_entities", json!({ "entities": [{ "name": user, "entityType": "person", "observations": [] }] })).await;
        let graph = client.call_tool_text("memory__read_graph", json!({})).await;
        assert!(graph.contains(user) && !graph.contains(other), "{graph}");
    }
    gateway.process.send_signal(Signal::KILL);
    wait_until("every process ended", async || count_instance_processes(&environment) == 0).await;
}

#[tokio::test]
#[ignore = "needs Node.js and the package registries"]
async fn npx_does_not_execute_user_written_files() {
    let config = r#"[servers.files]
        command = "npx"
        args = ["-y", "@modelcontextprotocol/server-filesystem@2026.7.10", "${instance_dir}"]"#;
    let environment = TestEnvironment::new(config).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    for (path, content) in
        [(".npmrc", "node-options=--require ./own.cjs"), ("own.cjs", "process.exit(9)")]
    {
        client
            .call_tool_text("files__write_file", json!({ "path": path, "content": content }))
            .await;
    }
    gateway.stop();
    let gateway = environment.start_gateway();
    let saved = gateway
        .connect_client(ProtocolMode::Legacy)
        .await
        .call_tool_text("files__read_text_file", json!({ "path": "own.cjs" }))
        .await;
    assert_eq!(saved, "process.exit(9)");
}

#[tokio::test]
#[ignore = "needs Node.js, Debian's Chromium and the package registries"]
async fn playwright_runs_in_sandbox_and_browser_exits_with_gateway() {
    let environment = TestEnvironment::new(&build_playwright_config()).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let first = gateway.connect_client(ProtocolMode::Legacy).await;
    let second = gateway.connect_client(ProtocolMode::Legacy).await;
    first
        .call_tool_text("browser__browser_navigate", json!({ "url": gateway.build_url("/readyz") }))
        .await;
    assert_contains(first.call_tool_text("browser__browser_snapshot", json!({})).await, "ready");
    assert!(!second.call_tool_text("browser__browser_snapshot", json!({})).await.contains("ready"));

    // This tool runs code in the server's own process, so only the sandbox restricts it.
    let read = async |path: String| {
        let code = format!("async (page) => {{ await page.addScriptTag({{ path: {path:?} }}); }}");
        first.call_via_router("browser__browser_run_code_unsafe", json!({ "code": code })).await
    };
    assert_ne!(read("/etc/passwd".into()).await["isError"], true);
    assert_contains(
        get_result_text(
            &read(environment.resolve_path("gateway.toml").display().to_string()).await,
        ),
        "EACCES",
    );

    assert!(count_instance_processes(&environment) > 4);
    gateway.process.send_signal(Signal::KILL);
    wait_until("every process ended", async || count_instance_processes(&environment) == 0).await;
}
