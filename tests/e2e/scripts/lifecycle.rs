//! Unawaited calls, cancellation, input requests and promotion.

use serde_json::json;

use super::*;
use crate::input_requests::{
    build_accept_response, build_elicitation_request, build_input_capabilities,
};

#[tokio::test]
async fn unawaited_calls_finish_before_the_result() {
    let (_environment, _gateway, client) = start_gateway("scripts.concurrent_calls = 1").await;
    let code = "const counts = [await tools.call('mcp__mock__count')];
        [1, 2, 3].forEach(async () => counts.push(await tools.call('mcp__mock__count')));
        setTimeout(() => {}, 1e9);
        return counts";
    let expected = "[1,2,3,4]
These calls were not awaited, and have finished:
2-4. mcp__mock__count: succeeded
Timers that did not run: 1.";
    assert_eq!(run_script(&client, code).await, expected);

    let error = run_failing_script(&client, "\ntools.call('mcp__mock__raw', { error: 7 })").await;
    assert_contains(
        error,
        "did not await was rejected. ToolError: mcp__mock__raw: as asked\nLine 2",
    );
}

#[tokio::test]
async fn failure_cancels_running_calls_and_drops_queued_ones() {
    let (environment, _gateway, client) = start_gateway("scripts.concurrent_calls = 2").await;
    let [first_gate, other_gate] = [Gate::closed(), Gate::closed()];
    let code = format!(
        "const first = {};\n{1}; {1}; {1};\nawait first; throw new Error('stop')",
        format_blocked_call(&first_gate, "first"),
        format_blocked_call(&other_gate, "other"),
    );
    let started = environment.wait_for_event("mock", "call sleep other");
    let error = first_gate.release_after(run_failing_script(&client, &code), started).await;
    assert_contains(&error, r#"label="first": succeeded"#);
    assert_contains(&error, r#"label="other": cancelled, outcome unknown"#);
    assert_contains(&error, "Queued calls that did not run: 2.");
    environment.wait_for_event("mock", "cancelled other").await;
}

#[tokio::test]
async fn cancelling_a_script_cancels_its_calls() {
    let settings = "async.promote_after_ms = 1\nscripts.max_running = 1";
    let (environment, _gateway, client) = start_gateway(settings).await;
    let gate = Gate::closed();
    let arguments = json!({ "code": format_blocked_call(&gate, "inline"), "sync": true });
    let params = json!({ "name": RUN_SCRIPT, "arguments": arguments });
    let _request = tokio::spawn(client.build_request(700, "tools/call", params).send());
    environment.wait_for_event("mock", "call sleep inline").await;
    client.send_notification("notifications/cancelled", json!({ "requestId": 700 })).await;
    environment.wait_for_event("mock", "cancelled inline").await;

    let arguments = json!({ "code": format_blocked_call(&gate, "task") });
    let task_id = client.start_task("router__run_script", arguments).await;
    environment.wait_for_event("mock", "call sleep task").await;
    client.call_tool("async_cancel_task", json!({ "taskId": task_id })).await;
    environment.wait_for_event("mock", "cancelled task").await;
}

#[tokio::test]
async fn slow_script_becomes_one_task_whose_calls_have_its_deadline() {
    let config = format!(
        "async.promote_after_ms = 1{}tools.sleep.tool_call_timeout_ms = 2",
        build_fixture_table("mock", "")
    );
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let gate = Gate::closed();
    let code = format!("return {}", format_blocked_call(&gate, "late"));
    let task_id = client.start_task("router__run_script", json!({ "code": code })).await;
    environment.wait_for_event("mock", "call sleep late").await;
    let pending = client.call_tool("async_list_pending_tasks", json!({})).await;
    assert!(!get_result_text(&pending).contains("sleep"), "{pending}");
    gate.release();
    assert_eq!(get_result_text(&client.get_task_result(&task_id).await), "slept late");
}

#[tokio::test]
async fn input_requests_of_concurrent_calls_reach_the_client() {
    let tables = build_fixture_table("old", "--fault library")
        + &build_fixture_table("new", "--fault library --modern");
    let environment = TestEnvironment::new(&tables).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let code = format!(
        "const request = {};
         const ask = server => tools.call(`mcp__${{server}}__ask`, {{ request }});
         const responses = await Promise.all(['old', 'new', 'new'].map(ask));
         return responses.map(response => (response.result ?? response).content.name)",
        build_elicitation_request("Who?")
    );
    let params = json!({ "name": RUN_SCRIPT, "arguments": { "code": code, "sync": true } });
    for protocol_mode in ProtocolMode::ALL {
        let client = gateway.connect_client(protocol_mode).await;
        let client = client.with_capabilities(build_input_capabilities()).await;
        let response = build_accept_response("Ada");
        let messages =
            client.send_with_input_response("tools/call", params.clone(), &response).await;
        assert_eq!(get_result_text(&messages.last().unwrap()["result"]), r#"["Ada","Ada","Ada"]"#);
    }
}
