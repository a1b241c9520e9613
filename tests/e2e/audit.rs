//! The audit log.

use serde_json::{Value, json};

use crate::support::*;

fn summarize_entries(entries: &[Value]) -> Vec<String> {
    let line = |entry: &Value| {
        let parts =
            ["event", "server", "target", "outcome", "detail"].map(|key| entry[key].as_str());
        parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
    };
    entries.iter().rev().map(line).collect()
}

#[tokio::test]
async fn calls_rejections_tasks_and_admin_actions_are_audited_and_flushed_at_shutdown() {
    let rules =
        "tools.sleep.promote_after_ms = 1\n[groups.g]\nallow = ['*']\ndeny = ['mock/shell']";
    let environment = TestEnvironment::new(&(build_fixture_table("mock", "") + rules)).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let key = environment
        .run_checked_command(&["key", "create", "ada", "--group", "g", "--name", "laptop"]);
    let ada = gateway.connect_with_key(&key).await;
    ada.call_tool_text("mock__echo", json!({ "text": "private words" })).await;
    ada.call_via_router("mock__shell", json!({})).await;
    ada.call_via_router("mock__nothing", json!({})).await;
    let task = ada.call_as_task("mock__sleep", json!({})).await;
    ada.get_task_result(&task).await;
    ada.call_via_router("mock__crash", json!({})).await;
    wait_until("the key's last use was recorded", async || {
        environment
            .run_checked_command(&["key", "list"])
            .lines()
            .last()
            .unwrap()
            .matches("never")
            .count()
            == 1
    })
    .await;
    gateway.stop();

    let calls = environment.read_audit_entries(&["--user", "ADA", "--server", "mock"]);
    let expected = [
        "tools/call mock echo ok",
        "tools/call mock shell refused forbidden",
        "tools/call mock sleep task",
        "task.end mock sleep ok",
        "tools/call mock crash unknown",
    ];
    assert_eq!(summarize_entries(&calls), expected);
    let echo = calls.last().unwrap();
    assert_eq!(
        [&echo["user"], &echo["key"], &echo["client"], &echo["address"]],
        ["ada", &key[3..15], "test", "127.0.0.1"]
    );
    assert!(["micros", "bytes_in", "bytes_out"].iter().all(|key| echo[key].as_u64() > Some(0)));
    assert_eq!(environment.read_audit_entries(&["--task", &task]).len(), 3);
    assert_eq!(
        summarize_entries(&environment.read_audit_entries(&[
            "--outcome",
            "refused",
            "--limit",
            "1"
        ])),
        ["tools/call mcp__mock__nothing refused unknown"]
    );
    assert_eq!(
        summarize_entries(&environment.read_audit_entries(&[
            "--event",
            "key.create",
            "--since",
            "1h"
        ])),
        [format!("key.create {} ok for ada", &key[3..15])]
    );
    assert!(
        environment.read_audit_entries(&["--until", "2020-01-01"]).is_empty()
            && !json!(environment.read_audit_entries(&[])).to_string().contains("private words")
    );
}

#[tokio::test]
async fn rejected_subscriptions_and_malformed_calls_are_audited() {
    let rules = "[groups.g]\nallow = ['*']\ndeny = ['mock/note:*']";
    let environment =
        TestEnvironment::new(&(build_fixture_table("mock", "--fault library") + rules)).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let ada = Client::new(
        &gateway.url,
        &environment.run_checked_command(&["key", "create", "ada", "--group", "g"]),
        ProtocolMode::Modern,
    );
    let listen =
        json!({ "notifications": { "resourceSubscriptions": ["mcp://mock/note:///open"] } });
    let mut stream = MessageStream::from_response(
        ada.build_request(1, "subscriptions/listen", listen).send().await.unwrap(),
    );
    stream.next().await;
    ada.send_request("subscriptions/listen", json!({})).await;
    ada.send_request("tools/call", json!({ "name": "a", "requestState": "made up" })).await;
    gateway.stop();
    let entries = summarize_entries(&environment.read_audit_entries(&["--user", "ada"])).join("\n");
    for entry in [
        "refused forbidden_or_unknown",
        "subscriptions/listen error -32602",
        "tools/call error -32602",
    ] {
        assert_contains(&entries, entry);
    }
}

#[tokio::test]
async fn payload_capture_follows_config_and_csv_escapes_formulas() {
    let environment = TestEnvironment::new(
        &("audit = { arguments = true, results = true, max_payload_bytes = 13 }".to_owned()
            + &build_fixture_table("mock", "")),
    )
    .await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    client.call_tool_text("mock__echo", json!({ "text": "ä".repeat(100_000) })).await;
    client.send_request("tools/call", json!({ "name": "=1+1,\"x\"\n\u{0}" })).await;
    gateway.stop();
    let entry = &environment.read_audit_entries(&["--tool", "echo"])[0];
    assert_eq!([&entry["arguments"], &entry["result"]], [r#"{"text":"ää"#, r#"{"content":[{"#]);
    assert_contains(
        environment.run_checked_command(&["audit", "--format", "csv"]),
        ",\"'=1+1,\"\"x\"\"\n",
    );
}

#[tokio::test]
async fn audit_overflow_drops_only_flooding_user_entries_and_records_gaps() {
    let environment = TestEnvironment::new(
        &("audit.max_bytes = 65536\nlimits.calls_per_second = 100000".to_owned()
            + &build_fixture_table("mock", "")),
    )
    .await;
    environment.start_gateway_with_catalogs().await.stop();
    environment.execute_sql("INSERT INTO processes VALUES ('killed', 1000, '')").await;
    let gateway = environment.start_gateway();
    let ada =
        gateway.connect_with_key(&environment.run_checked_command(&["key", "create", "ada"])).await;
    let eve =
        gateway.connect_with_key(&environment.run_checked_command(&["key", "create", "eve"])).await;
    ada.call_tool_text("mock__echo", json!({})).await;
    for _ in 0..400 {
        eve.send_request("tools/call", json!({ "name": "x".repeat(400) })).await;
    }
    wait_until("the flood's entries were deleted", async || {
        environment.read_audit_entries(&["--user", "eve"]).len() < 40
            && !environment
                .read_audit_entries(&["--user", "eve", "--event", "audit.gap"])
                .is_empty()
    })
    .await;
    assert_eq!(
        (
            environment.read_audit_entries(&["--user", "ada", "--tool", "echo"]).len(),
            environment.read_audit_entries(&["--event", "key.create"]).len()
        ),
        (1, 2)
    );
    assert_contains(
        json!(environment.read_audit_entries(&["--event", "audit.gap"])).to_string(),
        "a gateway died",
    );
}

#[tokio::test]
async fn audit_write_failure_blocks_no_calls_and_loses_no_entries() {
    let environment = TestEnvironment::new(
        &("log_level = 'debug'".to_owned() + &build_fixture_table("mock", "")),
    )
    .await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    environment.execute_sql("ALTER TABLE audit RENAME TO away").await;
    let count_failed_writes = || {
        let log = environment.read_log();
        log.matches("no such table: audit").count()
            + log.matches(r#"audit\" does not exist"#).count()
    };
    for _ in 0..3 {
        client.call_tool_text("mock__sleep", json!({})).await;
        let initial_count = count_failed_writes();
        wait_until("an audit write failed", async || count_failed_writes() > initial_count).await;
    }
    environment.execute_sql("ALTER TABLE away RENAME TO audit").await;
    gateway.stop();
    assert_eq!(environment.read_audit_entries(&["--tool", "sleep"]).len(), 3);
}
