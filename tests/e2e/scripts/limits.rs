//! The engine's limits and confinement.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::*;

/// Returns the PID of the gateway's only engine.
fn find_engine_pid(gateway: &Gateway) -> u64 {
    let parent_line = format!("PPid:\t{}\n", gateway.process.0.id());
    let is_engine = |pid: &u64| {
        let read_file =
            |name| fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default();
        read_file("cmdline").starts_with("mcp-script") && read_file("status").contains(&parent_line)
    };
    let entries = fs::read_dir("/proc").unwrap();
    let mut pids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.find(is_engine).expect("an engine is running")
}

#[tokio::test]
async fn endless_computation_ends_at_the_cpu_limit() {
    let (_environment, _gateway, client) = start_gateway("scripts.cpu_ms = 100").await;
    for (code, expected_line) in [
        ("\nwhile (true) Math.random()", "Line 2"),
        ("for (;;) try { for (;;); } catch {}", ""),
        ("await tools.call('mcp__mock__echo'); for (;;) await null", ""),
        ("/(a+)+$/.test('a'.repeat(100) + '!')", ""),
        // QuickJS does not check for interrupts inside this function, so the process is killed.
        ("Array.prototype.lastIndexOf.call({ length: 2 ** 53 - 1 }, 1)", ""),
    ] {
        let error = run_failing_script(&client, code).await;
        assert_contains(&error, "more than 100 ms of CPU time (`scripts.cpu_ms`)");
        assert_contains(&error, expected_line);
    }
    assert_eq!(run_script(&client, "return 1").await, "1");
}

#[tokio::test]
async fn excessive_allocation_and_recursion_end_in_errors() {
    let (_environment, _gateway, client) =
        start_gateway("scripts.max_memory_bytes = 4_000_000").await;
    let memory_error = "more than 4000000 bytes of memory (`scripts.max_memory_bytes`)";
    for (code, expected) in [
        ("return 'x'.repeat(2 ** 29)", memory_error),
        ("new Uint8Array(2 ** 30)", memory_error),
        ("const list = []; for (;;) list.push({ list })", memory_error),
        ("for (globalThis.list = null; ; ) list = { list }", memory_error),
        ("await tools.call('mcp__mock__fill', { bytes: 5e6 })", memory_error),
        ("const recurse = () => recurse() + 1; recurse()", "Maximum call stack size exceeded"),
        ("JSON.parse('['.repeat(1e6))", "Maximum call stack size exceeded"),
        (&"(".repeat(100_000), "Maximum call stack size exceeded"),
    ] {
        assert_contains(run_failing_script(&client, code).await, expected);
    }
}

#[tokio::test]
async fn calls_messages_and_log_are_bounded() {
    let settings = "scripts.max_calls = 3\nresults.max_tokens = 0\nmax_message_bytes = 2_000_000";
    let (environment, _gateway, client) = start_gateway(settings).await;
    let error = run_failing_script(&client, "for (;;) await tools.call('mcp__mock__count')").await;
    assert_contains(error, "at most 3 calls (`scripts.max_calls`)");
    assert_eq!(environment.read_events("mock", "call count").len(), 3);

    for code in
        ["return 'x'.repeat(3e6)", "tools.call('mcp__mock__echo', { text: 'x'.repeat(3e6) })"]
    {
        assert_contains(run_failing_script(&client, code).await, "(`max_message_bytes`)");
    }
    let code = "let value = {}; for (let i = 0; i < 200; i++) value = { value }; await tools.call('a', value)";
    assert_contains(run_failing_script(&client, code).await, "nested more than 128 levels");

    let text =
        run_script(&client, "for (let i = 0; i < 9; i++) console.log('é'.repeat(2e5))").await;
    assert!(text.len() < 1_100_000 && text.ends_with("The log was truncated at 1048576 bytes."));
}

#[tokio::test]
async fn script_ends_at_its_timeout() {
    let (_environment, _gateway, client) = start_gateway("scripts.timeout_ms = 50").await;
    let code = "await new Promise(resolve => setTimeout(resolve, 1e9))";
    assert_contains(run_failing_script(&client, code).await, "50 ms (`scripts.timeout_ms`)");
}

#[tokio::test]
async fn engine_is_confined_and_its_crash_fails_only_its_script() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_single_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let gate = Gate::closed();
    let code = format!("console.log('before'); await {}", format_blocked_call(&gate, "crash"));
    let kill_engine = async {
        environment.wait_for_event("mock", "call sleep crash").await;
        let pid = find_engine_pid(&gateway);
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        assert_contains(&status, "NoNewPrivs:\t1\n");
        assert_contains(&status, "Seccomp:\t2\n");
        // The engine is not dumpable, so only root can read these.
        if rustix::process::geteuid().is_root() {
            assert_eq!(fs::read(format!("/proc/{pid}/environ")).unwrap(), b"");
            assert_eq!(fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(), 3);
        }
        kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::ABORT).unwrap();
    };
    let error = tokio::join!(run_failing_script(&client, &code), kill_engine).0;
    for expected in ["Its engine crashed (signal: 6", "cancelled, outcome unknown", "\nbefore"] {
        assert_contains(&error, expected);
    }
    environment.wait_for_event("mock", "cancelled crash").await;
    assert_eq!(run_script(&client, "return 1").await, "1");
}

#[tokio::test]
async fn engine_ends_with_its_task_and_with_its_gateway() {
    let settings = "async.promote_after_ms = 1\nscripts.cpu_ms = 600_000";
    let environment =
        TestEnvironment::new(&(settings.to_owned() + &build_fixture_table("mock", ""))).await;
    let gateway = environment.start_single_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let gate = Gate::closed();
    let start_engine = async |label: &str, code_suffix: &str| {
        let code = format_blocked_call(&gate, label) + code_suffix;
        let task_id = client.start_task("router__run_script", json!({ "code": code })).await;
        environment.wait_for_event("mock", &format!("call sleep {label}")).await;
        (task_id, find_engine_pid(&gateway))
    };
    let (task_id, pid) = start_engine("busy", "; for (;;);").await;
    client.call_tool("async_cancel_task", json!({ "taskId": task_id })).await;
    wait_until("the busy engine has ended", async || !is_alive(pid)).await;

    let (_, pid) = start_engine("idle", "").await;
    gateway.process.send_signal(Signal::KILL);
    wait_until("the idle engine has ended", async || !is_alive(pid)).await;
}

#[tokio::test]
async fn script_beyond_the_user_limit_waits_and_delays_no_other_user() {
    let settings = "async.promote_after_ms = 1\nscripts.max_running_per_user = 1";
    let (environment, gateway, client) = start_gateway(settings).await;
    let gate = Gate::closed();
    let arguments = json!({ "code": format_blocked_call(&gate, "first") });
    client.start_task("router__run_script", arguments).await;
    environment.wait_for_event("mock", "call sleep first").await;
    let arguments = json!({ "code": "return tools.call('mcp__mock__count')" });
    let task_id = client.start_task("router__run_script", arguments).await;

    let key = environment.run_checked_command(&["key", "create", "ada"]);
    assert_eq!(run_script(&gateway.connect_with_key(&key).await, "return 2").await, "2");
    assert!(environment.read_events("mock", "call count").is_empty());
    gate.release();
    assert_eq!(get_result_text(&client.get_task_result(&task_id).await), "1");
}
