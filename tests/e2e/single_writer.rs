//! One process writes each instance directory, across gateway processes and reloads.

mod interrupted_starts;

use std::{fs, process::Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

/// The mock's `sleep` then runs until it is cancelled.
const LONG_SLEEP_MS: u64 = 3_600_000;

/// A mock that fails to start while another process runs in its directory.
fn define_exclusive_server(version: u32, options: &str) -> String {
    let fixture = get_fixture_binary_path().display().to_string();
    let args = ["-n", "${instance_dir}/lock", &fixture, "--log", "${config_dir}/logs/mock.log"];
    let args: Vec<_> = args.into_iter().chain(options.split_whitespace()).collect();
    format!(
        "[servers.mock]\ncommand = 'flock'\nargs = {args:?}\nsandbox = false\n\
         env.VERSION = '{version}'\ntools.sleep.promote_after_ms = 1\n"
    )
}

fn parse_text(result: &Value) -> Value {
    serde_json::from_str(get_result_text(result)).unwrap_or_else(|_| panic!("{result}"))
}

async fn get_version(client: &Client) -> Value {
    client.get_process_info("mock").await["env"]["VERSION"].take()
}

async fn start_blocking_task(
    environment: &TestEnvironment,
    client: &Client,
    label: &str,
) -> String {
    let task_id =
        client.start_task("mock__sleep", json!({ "ms": LONG_SLEEP_MS, "label": label })).await;
    environment.wait_for_event("mock", &format!("call sleep {label}")).await;
    task_id
}

async fn cancel_task(client: &Client, task_id: &str) {
    client.call_tool("async_cancel_task", json!({ "taskId": task_id })).await;
}

fn build_sync_call(tool: &str, arguments: Value) -> Value {
    let arguments =
        json!({ "name": format!("mcp__mock__{tool}"), "arguments": arguments, "sync": true });
    json!({ "name": "mcp__router__call_tool", "arguments": arguments })
}

async fn call_sync(client: &mut StdioClient, tool: &str) -> Value {
    client.send_request("tools/call", build_sync_call(tool, json!({}))).await
}

#[tokio::test]
async fn command_and_stdio_gateways_forward_to_running_instance() {
    for profile in ["web", "local"] {
        let mut environment = TestEnvironment::new(&define_exclusive_server(1, "")).await;
        environment.profile = profile;
        let gateway = environment.start_gateway_with_catalogs().await;
        let client = gateway.connect_client(ProtocolMode::Legacy).await;
        assert_eq!(client.call_tool_text("mock__count", json!({})).await, "1");
        assert_eq!(
            get_result_text(&environment.run_json_command(&["call", "mcp__mock__count"])),
            "2"
        );
        let (mut stdio_client, _) =
            StdioClient::connect(environment.build_command(&["stdio"])).await;
        assert_eq!(get_result_text(&call_sync(&mut stdio_client, "count").await), "3");
        assert_eq!(client.call_tool_text("mock__count", json!({})).await, "4");

        let result = r#"{"content":[],"big":12345678901234567890123,"unknown":1.50}"#;
        let arguments = format!(r#"{{"result":{result}}}"#);
        assert_eq!(
            environment.run_checked_command(&["call", "mcp__mock__raw", &arguments]),
            result
        );
    }
}

#[tokio::test]
async fn forwarded_requests_keep_progress_input_subscriptions_and_cancellation() {
    for options in ["--fault library", "--fault library --modern"] {
        let environment = TestEnvironment::new(&define_exclusive_server(1, options)).await;
        let gateway = environment.start_gateway_with_catalogs().await;
        let (mut holder, _) = StdioClient::connect(environment.build_command(&["stdio"])).await;
        let pid = parse_text(&call_sync(&mut holder, "whoami").await)["pid"].clone();
        let client =
            gateway.connect_client(ProtocolMode::Legacy).await.with_path("/servers/mock/mcp");
        let client = client.with_capabilities(json!({ "elicitation": {} })).await;
        assert_eq!(parse_text(&client.call_tool("whoami", json!({})).await)["pid"], pid);

        let params = json!({ "name": "echo", "arguments": { "report": true }, "_meta": { "progressToken": 7 } });
        let messages = client.collect_messages("tools/call", params).await;
        assert_eq!(messages[0]["params"]["message"], "halfway");
        assert_eq!(messages[0]["params"]["progressToken"], 7);

        let request = json!({ "method": "elicitation/create", "params": { "message": "Sure?" } });
        let params = json!({ "name": "ask", "arguments": { "request": request } });
        let answer = json!({ "action": "accept" });
        let messages = client.send_with_input_response("tools/call", params, &answer).await;
        assert_eq!(messages[0]["params"]["message"], "Sure?");
        assert_eq!(parse_text(&messages.last().unwrap()["result"]), answer);

        let mut stream = MessageStream::open(&client, json!({})).await;
        client.request_result("resources/subscribe", json!({ "uri": "note:///open" })).await;
        let method = "notifications/resources/updated";
        let update =
            json!({ "method": method, "params": { "uri": "note:///open" }, "broadcast": true });
        holder.send_request("tools/call", build_sync_call("notify", update)).await;
        while stream.next().await["method"] != method {}

        let combined = client.with_path("/mcp");
        let task_id = start_blocking_task(&environment, &combined, "forwarded").await;
        cancel_task(&combined, &task_id).await;
        environment.wait_for_event("mock", "cancelled forwarded").await;
    }
}

#[tokio::test]
async fn forwarding_process_takes_over_when_lock_holder_exits() {
    let environment = TestEnvironment::new(&define_exclusive_server(1, "")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let (mut holder, _) = StdioClient::connect(environment.build_command(&["stdio"])).await;
    assert_eq!(get_result_text(&call_sync(&mut holder, "count").await), "1");
    assert_eq!(client.call_tool_text("mock__count", json!({})).await, "2");
    assert!(holder.close().await);
    let result = client
        .call_tool(
            "mcp__router__call_tool",
            build_sync_call("count", json!({}))["arguments"].take(),
        )
        .await;
    assert_eq!(get_result_text(&result), "1");
    assert_contains(result.to_string(), "reset");
}

#[tokio::test]
async fn command_holding_directory_lock_waits_for_forwarded_calls() {
    let environment = TestEnvironment::new(&define_exclusive_server(1, "")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let gate = environment.resolve_path("logs/gate");
    let script = format!("until [ -e {} ]; do sleep 0.02; done", gate.display());
    let mut command = environment.build_command(&[
        "call",
        "mcp__mock__shell",
        &json!({ "command": script }).to_string(),
    ]);
    let stderr_file = fs::File::create(environment.resolve_path("call.log")).unwrap();
    let mut command =
        ChildGuard(command.stdout(Stdio::null()).stderr(stderr_file).spawn().unwrap());
    environment.wait_for_event("mock", "call shell").await;

    // The mock handles one `shell` call at a time, so this call is in its input until the gate opens.
    let task_id = client.start_task("mock__sleep", json!({ "ms": LONG_SLEEP_MS })).await;
    wait_until("the call was forwarded", async || {
        environment.get_server_status("mock")["instances"].as_array().is_some_and(Vec::is_empty)
    })
    .await;
    fs::write(gate, "").unwrap();
    environment.wait_for_event("mock", "call sleep").await;
    assert_eq!(client.call_tool_text("mock__count", json!({})).await, "1");
    assert!(command.0.try_wait().unwrap().is_none());
    cancel_task(&client, &task_id).await;
    wait_until("the command exited", async || command.0.try_wait().unwrap().is_some()).await;
    assert!(command.0.wait().unwrap().success());
}

#[tokio::test]
async fn directory_stays_locked_until_server_of_killed_gateway_exits() {
    let environment =
        TestEnvironment::new(&define_exclusive_server(1, "--fault ignore-sigterm")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let old_pid = gateway.connect_client(ProtocolMode::Legacy).await.get_server_pid("mock").await;
    drop(gateway);
    let new_pid = parse_text(&environment.run_json_command(&["call", "mcp__mock__whoami"]))["pid"]
        .as_u64()
        .unwrap();
    assert!(new_pid != old_pid && !is_alive(old_pid));
}

#[tokio::test]
async fn suspended_lock_holder_loses_lock_and_never_runs_call() {
    let environment = TestEnvironment::new(&define_exclusive_server(1, "")).await.with_sqlite();
    let holder = environment.start_single_gateway();
    let client = holder.connect_client(ProtocolMode::Legacy).await;
    let old_pid = client.get_server_pid("mock").await;
    // In a write transaction, a suspended process would also block the store.
    let store_lock = environment.lock_tasks().await;
    holder.process.send_signal(Signal::STOP);
    drop(store_lock);
    assert_eq!(get_result_text(&environment.run_json_command(&["call", "mcp__mock__count"])), "1");
    assert!(!is_alive(old_pid));
    holder.process.send_signal(Signal::CONT);
    wait_until("the holder resumed", async || {
        client.call_via_router("mock__echo", json!({})).await["isError"] != true
    })
    .await;
    assert_eq!(environment.read_events("mock", "call count").len(), 1);
}

#[tokio::test]
async fn call_is_never_served_with_definition_from_other_config() {
    let environment = TestEnvironment::new(&define_exclusive_server(1, "")).await;
    fs::write(environment.resolve_path("other.toml"), define_exclusive_server(2, "")).unwrap();
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    assert_eq!(get_version(&client).await, "1");
    let result =
        environment.run_json_command(&["call", "--config", "other.toml", "mcp__mock__whoami"]);
    assert_eq!(parse_text(&result)["env"]["VERSION"], "2");
    assert_eq!(get_version(&client).await, "1");
}

#[tokio::test]
async fn local_servers_with_different_definitions_and_no_instance_directory_run_concurrently() {
    let mut environment =
        TestEnvironment::new(&(build_fixture_table("mock", "") + "env.VERSION = '1'")).await;
    environment.profile = "local";
    fs::write(
        environment.resolve_path("other.toml"),
        build_fixture_table("mock", "") + "env.VERSION = '2'",
    )
    .unwrap();
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let pid = client.get_server_pid("mock").await;
    let result =
        environment.run_json_command(&["call", "--config", "other.toml", "mcp__mock__whoami"]);
    assert_eq!(parse_text(&result)["env"]["VERSION"], "2");
    assert_eq!(client.get_server_pid("mock").await, pid);
}

#[tokio::test]
async fn forwarding_route_requires_instance_token_and_registered_port() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_gateway();
    gateway.connect_client(ProtocolMode::Legacy).await.get_server_pid("mock").await;
    let record =
        fs::read(environment.resolve_path("data/instances/.locks/mock/user-admin.holder")).unwrap();
    let record: Value = serde_json::from_slice(&record).unwrap();
    let url = format!("{}/internal/instance", record["url"].as_str().unwrap());
    let instance_token = record["token"].as_str().unwrap();
    let main_port_url = gateway.build_url("/internal/instance");
    let mut cases = vec![(&url, &*gateway.key, 404), (&url, instance_token, 101)];
    // On PostgreSQL the gateway is a replica, and the record has its main port.
    if std::env::var_os("TEST_POSTGRES_URL").is_none() {
        cases.push((&main_port_url, instance_token, 404));
    }
    for (url, token, expected_status) in cases {
        let request = HTTP_CLIENT.get(url).bearer_auth(token).header("connection", "upgrade");
        let response = request.header("upgrade", "gateway-instance/1").send().await.unwrap();
        assert_eq!(response.status(), expected_status);
    }
}

#[tokio::test]
async fn old_process_accepts_calls_across_reloads_until_idle() {
    for isolation in ["user", "shared"] {
        let define =
            |version| define_exclusive_server(version, "") + &format!("isolation = '{isolation}'");
        let environment = TestEnvironment::new(&define(1)).await;
        let gateway = environment.start_gateway_with_catalogs().await;
        let client = gateway.connect_client(ProtocolMode::Legacy).await;
        let task_id = start_blocking_task(&environment, &client, "long").await;
        for version in [2, 3] {
            environment.reload_config(&define(version)).await;
            assert_eq!(get_version(&client).await, "1");
            let result = environment.run_json_command(&["call", "mcp__mock__whoami"]);
            assert_eq!(parse_text(&result)["env"]["VERSION"], "1");
        }
        wait_until("status named the instance", async || {
            environment.run_checked_command(&["status"]).contains("runs the previous config")
        })
        .await;
        cancel_task(&client, &task_id).await;
        wait_until("the new process served", async || get_version(&client).await == "3").await;
    }
}

async fn send_server_command(gateway: &Gateway, action: &str) {
    let mut browser = Browser::sign_in_with_key(gateway, &gateway.key).await;
    browser.post(&gateway.build_url("/admin/servers/mock"), &[("act", action)]).await;
}

#[tokio::test]
async fn restart_stops_old_process_of_reloaded_server() {
    let environment = TestEnvironment::new(&define_exclusive_server(1, "")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let task_id = start_blocking_task(&environment, &client, "long").await;
    environment.reload_config(&define_exclusive_server(2, "")).await;
    send_server_command(&gateway, "restart").await;
    assert_contains(client.get_task_result(&task_id).await.to_string(), "outcome is unknown");
    assert_eq!(get_version(&client).await, "2");
}

/// A mock whose start blocks while `logs/blocked` exists.
fn define_gated_server(version: u32) -> String {
    let script = format!(
        "echo waiting {version} >> logs/mock.log; while [ -e logs/blocked ]; do sleep 0.02; done; exec {}",
        get_fixture_binary_path().display()
    );
    format!(
        "[servers.mock]\ncommand = 'sh'\nargs = ['-c', {script:?}]\ncwd = '.'\nsandbox = false\n\
         protocol = 'legacy'\nenv.VERSION = '{version}'\n"
    )
}

#[tokio::test]
async fn call_waiting_for_catalog_uses_later_reloads() {
    let environment = TestEnvironment::new(&define_gated_server(1)).await;
    fs::write(environment.resolve_path("logs/blocked"), "").unwrap();
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let task_id = client.start_task("mock__whoami", json!({})).await;
    for version in [2, 3] {
        environment.reload_config(&define_gated_server(version)).await;
        environment.wait_for_event("mock", &format!("waiting {version}")).await;
    }
    fs::remove_file(environment.resolve_path("logs/blocked")).unwrap();
    assert_eq!(parse_text(&client.get_task_result(&task_id).await)["env"]["VERSION"], "3");
}

#[tokio::test]
async fn restart_or_stop_during_start_is_not_start_failure() {
    let environment =
        TestEnvironment::new(&(define_gated_server(1) + "promote_after_ms = 1")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let wait_for_starts = async |count: usize| {
        wait_until("it began to start", async || {
            environment.read_events("mock", "waiting").len() >= count
        })
        .await
    };
    fs::write(environment.resolve_path("logs/blocked"), "").unwrap();
    let stopped_task = client.start_task("mock__count", json!({})).await;
    wait_for_starts(2).await;
    send_server_command(&gateway, "stop").await;
    assert_contains(client.get_task_result(&stopped_task).await.to_string(), "did not run");

    let restarted_task = client.start_task("mock__count", json!({})).await;
    wait_for_starts(3).await;
    send_server_command(&gateway, "restart").await;
    wait_for_starts(4).await;
    fs::remove_file(environment.resolve_path("logs/blocked")).unwrap();
    assert_eq!(get_result_text(&client.get_task_result(&restarted_task).await), "1");
    assert!(!environment.read_log().contains("could not start"), "{}", environment.read_log());
}
