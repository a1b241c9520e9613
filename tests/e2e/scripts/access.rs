//! A script's calls have its caller's rules, limits and audit.

use serde_json::json;

use super::*;

#[tokio::test]
async fn script_cannot_call_confirm_tools_or_leave_read_only_mode() {
    let config = build_fixture_table("mock", "") + "confirm = ['whoami']";
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let [full, read_only] = ["mcp__router__call_tool", "mcp__router__call_read_only"];
    for (route, call_arguments, expected) in [
        (read_only, "'mcp__mock__echo', { text: 'permitted' }", "permitted"),
        (read_only, "'mcp__mock__count'", "is not marked read-only"),
        (read_only, "'async_cancel_task', { taskId: '1' }", "is not marked read-only"),
        (read_only, "'mcp__router__call_tool', { name: 'mcp__mock__count' }", "Unknown tool"),
        (read_only, "'mcp__router__run_script', { code: '' }", "cannot run another script"),
        (full, "'mcp__router__run_script', { code: '' }", "cannot run another script"),
        (read_only, "'mcp__mock__whoami'", "needs the user's own approval"),
        (full, "'mcp__mock__whoami'", "needs the user's own approval"),
    ] {
        let code = format!("return tools.call({call_arguments})");
        let arguments = json!({ "name": RUN_SCRIPT, "arguments": { "code": code }, "sync": true });
        assert_contains(get_result_text(&client.call_tool(route, arguments).await), expected);
    }
    assert_eq!(environment.read_events("mock", "call"), ["echo"]);

    // A person who runs a script has not named the tools that it calls.
    let arguments = json!({ "code": "return tools.call('mcp__mock__whoami')" }).to_string();
    let output = environment.run_command(&["call", RUN_SCRIPT, &arguments]);
    assert_contains(decode_stdout(&output) + &decode_stderr(&output), "own approval");
}

#[tokio::test]
async fn each_call_is_authorized_and_audited_with_the_script_id() {
    let (environment, gateway, _) =
        start_gateway("[groups.team]\nallow = ['mock/*']\ndeny = ['mock/count']").await;
    let key = environment.run_checked_command(&["key", "create", "ada", "--group", "team"]);
    let client = gateway.connect_with_key(&key).await;
    let code = "await tools.call('mcp__mock__echo'); await tools.call('mcp__mock__count')";
    assert_contains(run_failing_script(&client, code).await, "Unknown tool `mcp__mock__count`");
    client.call_tool_text("mock__echo", json!({})).await;

    let read_calls = || environment.read_audit_entries(&["--user", "ada", "--event", "tools/call"]);
    wait_until("the calls were audited", async || read_calls().len() == 4).await;
    let script_entry = environment.read_audit_entries(&["--tool", RUN_SCRIPT]).remove(0);
    let entries =
        environment.read_audit_entries(&["--script", script_entry["script"].as_str().unwrap()]);
    let mut summaries: Vec<_> = entries
        .iter()
        .map(|entry| ["user", "target", "outcome"].map(|key| entry[key].as_str().unwrap()))
        .collect();
    summaries.sort_unstable();
    let expected =
        [["ada", "count", "refused"], ["ada", "echo", "ok"], ["ada", RUN_SCRIPT, "tool_error"]];
    assert_eq!(summaries, expected);
}

#[tokio::test]
async fn calls_count_against_the_limits_of_the_user() {
    let (_environment, _gateway, client) = start_gateway("limits.concurrent_calls = 2").await;
    let gate = Gate::closed();
    let code = format!("await Promise.all([{0}, {0}])", format_blocked_call(&gate, ""));
    assert_contains(run_failing_script(&client, &code).await, "`limits.concurrent_calls` (2)");
}

#[tokio::test]
async fn script_in_a_task_makes_no_call_after_its_key_is_revoked() {
    let (environment, gateway, _) = start_gateway("async.promote_after_ms = 1").await;
    let [key, other_key] =
        [(); 2].map(|()| environment.run_checked_command(&["key", "create", "ada"]));
    let gate = Gate::closed();
    let code =
        format!("await {}; await tools.call('mcp__mock__count')", format_blocked_call(&gate, ""));
    let client = gateway.connect_with_key(&key).await;
    let task_id = client.start_task("router__run_script", json!({ "code": code })).await;
    environment.wait_for_event("mock", "call sleep").await;
    environment.run_checked_command(&["key", "revoke", &key]);
    wait_until_all_replicas("the key was revoked", async || {
        crate::access::get_ping_status(&gateway, &key).await == 401
    })
    .await;
    gate.release();

    let result = gateway.connect_with_key(&other_key).await.get_task_result(&task_id).await;
    assert_contains(get_result_text(&result), "Your key was revoked");
    assert!(environment.read_events("mock", "call count").is_empty());
}
