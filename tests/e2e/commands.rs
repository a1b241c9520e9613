//! The `search`, `call`, `tokens`, `status` and `evaluate` commands.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn search_call_and_tokens_commands_work_without_running_gateway() {
    let environment = TestEnvironment::new(
        &("async.promote_after_ms = 1".to_owned() + &build_fixture_table("mock", "")),
    )
    .await;
    let expected_output = "TOOL              DESCRIPTION\nmcp__mock__count  Increase a counter that lives in memory\nmatch: clear";
    assert_eq!(
        environment.run_checked_command(&["search", "increase", "counter"]),
        expected_output
    );
    assert_contains(
        environment.run_checked_command(&["search", "counter", "--explain"]),
        "mcp__mock__count  1.000",
    );
    assert_eq!(
        get_result_text(&environment.run_json_command(&[
            "call",
            "mcp__mock__echo",
            r#"{"text":"hi","ms":50}"#
        ])),
        "hi"
    );

    let unknown = environment.run_command(&["call", "mcp__mock__ecko"]);
    assert_eq!(unknown.status.code(), Some(1));
    assert_contains(decode_stdout(&unknown), "Did you mean mcp__mock__echo");
    assert_contains(
        decode_stderr(&environment.run_command(&["call", "mcp__mock__echo", "{text"])),
        "the arguments: invalid JSON",
    );

    let tokens = environment.run_json_command(&["tokens", "--json"]);
    assert_eq!((&tokens["all"]["tools"], &tokens["idle"]["tools"]), (&json!(10), &json!(5)));
    assert!(tokens["idle"]["listing_tokens"].as_u64().unwrap() <= 360, "{tokens}");
    assert!(
        environment.read_events("mock", "start").iter().all(|pid| !is_alive(pid.parse().unwrap()))
    );
    assert_contains(environment.run_checked_command(&["status"]), "No gateway is running");
}

#[tokio::test]
async fn status_lists_users_of_running_instances() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "--modern")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    gateway
        .connect_with_key(&environment.run_checked_command(&["key", "create", "ada"]))
        .await
        .call_tool_text("mock__echo", json!({}))
        .await;
    wait_until("the status listed the instance", async || {
        environment
            .run_checked_command(&["status"])
            .contains("mock    running  10     2026-07-28  ada (process")
    })
    .await;
}

#[tokio::test]
async fn key_revocation_does_not_require_server_secrets() {
    let environment =
        TestEnvironment::new("[servers.remote]\nurl = \"${NOT_IN_THIS_SHELL}\"").await;
    let output = environment.run_command(&[
        "key",
        "revoke",
        &environment.run_checked_command(&["key", "create", "ada"]),
    ]);
    assert!(output.status.success());
    assert_contains(
        decode_stderr(&output),
        &format!("Store: {}", environment.get_store_location()),
    );
}

#[tokio::test]
async fn evaluate_counts_hits() {
    let environment = TestEnvironment::new("").await;
    let tool =
        |name, description| json!({ "name": name, "description": description, "inputSchema": {} });
    let catalog = json!({ "servers": [{ "name": "s", "tools": [tool("a", "Send mail"), tool("b", "Send a fax")] }] });
    let query = |query, tool| {
        json!({ "query": query, "relevant": [{ "server": "s", "tool": tool }] }).to_string() + "\n"
    };
    std::fs::write(environment.resolve_path("catalog.json"), catalog.to_string()).unwrap();
    std::fs::write(
        environment.resolve_path("queries.jsonl"),
        [query("mail", "a"), query("fax", "b"), query("send mail", "b"), query("sing", "a")]
            .concat(),
    )
    .unwrap();
    let mean = environment.run_json_command(&["evaluate", ".", "--json"])["mean"].take();
    assert_eq!((&mean["hit_at_1"], &mean["hit_at_5"]), (&json!(50.0), &json!(75.0)));
}
