//! Work that grows with a payload or a catalog, and file I/O, stay off the relay thread.
//!
//! The tests compare the CPU time of threads, which does not depend on the machine's load.

use std::fs;

use serde_json::json;

use super::MIB;
use crate::support::*;

/// The user and system time in a `stat` file of `/proc`, in clock ticks.
fn read_cpu_ticks(path: &str) -> u64 {
    let stat = fs::read_to_string(path).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

/// Repeats `work` until the gateway has used enough CPU time to compare.
async fn assert_mostly_offloaded(gateway: &Gateway, label: &str, mut work: impl AsyncFnMut()) {
    const MIN_TOTAL_TICKS: u64 = 60;
    let pid = gateway.process.0.id();
    let read_total_ticks = || read_cpu_ticks(&format!("/proc/{pid}/stat"));
    let read_relay_ticks = || read_cpu_ticks(&format!("/proc/{pid}/task/{pid}/stat"));
    let initial_total_ticks = read_total_ticks();
    let initial_relay_ticks = read_relay_ticks();
    while read_total_ticks() - initial_total_ticks < MIN_TOTAL_TICKS {
        work().await;
    }
    let total_ticks = read_total_ticks() - initial_total_ticks;
    let relay_ticks = read_relay_ticks() - initial_relay_ticks;
    assert!(relay_ticks * 2 < total_ticks, "{label}: {relay_ticks} of {total_ticks} ticks");
}

/// With one worker thread, the main thread is the relay thread.
fn start_single_threaded_gateway(environment: &mut TestEnvironment) -> Gateway {
    environment.set_env(WORKER_THREADS_VARIABLE, "1");
    environment.set_env("GATEWAY_ASYNC__PROMOTE_AFTER_MS", "60000");
    environment.start_single_gateway()
}

#[tokio::test]
async fn large_arguments_and_results_are_processed_off_the_relay_thread() {
    let mut environment = TestEnvironment::new("").await;
    let json_server = HttpFixture::start(&environment, "json", 0, "");
    let sse_server = HttpFixture::start(&environment, "sse", 0, "--sse");
    let servers = build_fixture_table("stdio", "")
        + "env = { API_TOKEN = 'secret-123456' }\ntools.echo.promote_after_ms = 10\n"
        + &json_server.build_server_table("json")
        + &sse_server.build_server_table("sse");
    environment.write_config(&servers);
    let gateway = start_single_threaded_gateway(&mut environment);
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let records = vec![json!({ "a": 1, "b": "c" }); MIB / 16];

    let result =
        json!({ "isError": true, "content": [], "structuredContent": { "rows": records } });
    for server in ["stdio", "json", "sse"] {
        client.call_tool_text(&format!("{server}__count"), json!({})).await;
        let arguments =
            json!({ "name": format!("mcp__{server}__raw"), "arguments": { "result": result } });
        let params = json!({ "name": "mcp__router__call_tool", "arguments": arguments });
        let body = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
        let body = body.to_string();
        assert_mostly_offloaded(&gateway, server, async || {
            assert_contains(client.post_body(body.clone()).await.1, r#""isError":true"#);
        })
        .await;
    }

    let task_id = client.call_as_task("stdio__echo", json!({ "text": records })).await;
    let arguments = json!({ "taskId": task_id, "full": true });
    let params = json!({ "name": "async_get_task_result", "arguments": arguments });
    assert_mostly_offloaded(&gateway, "task", async || {
        let response = client.build_request(1, "tools/call", params.clone()).send().await.unwrap();
        assert!(response.bytes().await.unwrap().len() > MIB);
    })
    .await;
}

#[tokio::test]
async fn large_catalog_is_listed_and_searched_off_the_relay_thread() {
    let mut environment = TestEnvironment::new("").await;
    let build_tool = |index| {
        let description = format!("Read record {index} of the archive");
        json!({ "name": format!("read_{index}"), "description": description, "inputSchema": { "type": "object" } })
    };
    let catalog = environment.resolve_path("logs/catalog.json");
    let tools: Vec<_> = (0..5000).map(build_tool).collect();
    fs::write(&catalog, json!({ "tools": tools }).to_string()).unwrap();
    let options = format!("--catalog {}", catalog.display());
    environment.write_config(&build_fixture_table("mock", &options));
    let gateway = start_single_threaded_gateway(&mut environment);
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let direct_client = client.with_path("/mcp/direct");
    wait_until("the tools were listed", async || {
        direct_client.is_tool_listed("mcp__mock__read_0").await
    })
    .await;

    assert_mostly_offloaded(&gateway, "list", async || {
        let response =
            direct_client.build_request(1, "tools/list", json!({})).send().await.unwrap();
        assert_contains(response.text().await.unwrap(), "read_4999");
    })
    .await;
    assert_mostly_offloaded(&gateway, "search", async || {
        let response =
            client.search_tools(json!({ "query": "read a record of the archive" })).await;
        assert!(response["tools"][0].is_object());
    })
    .await;
    assert_mostly_offloaded(&gateway, "stream", async || {
        let response = direct_client.build_http_request(http::Method::GET).send().await.unwrap();
        assert_eq!(response.status(), 200);
    })
    .await;
}

#[tokio::test]
async fn calls_continue_while_the_log_file_blocks() {
    let mut environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let fifo = environment.resolve_path("log.fifo");
    assert!(std::process::Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    // Nobody reads the pipe, so a write blocks once it holds 64 KiB.
    let _pipe = fs::File::options().read(true).write(true).open(&fifo).unwrap();
    environment.set_env("GATEWAY_LOG_FILE", fifo.to_str().unwrap());
    environment.set_env("GATEWAY_LOG_LEVEL", "debug");
    let gateway = start_single_threaded_gateway(&mut environment);
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    // Each rejection is logged in over 100 bytes.
    for _ in 0..700 {
        assert_eq!(client.post_body("{}").await.0, 400);
    }
    assert_eq!(client.call_tool_text("mock__echo", json!({ "text": "hi" })).await, "hi");
}
