//! Read-only groups, overrides, `confirm`, and tools that change.

use serde_json::json;

use crate::{catalogs::create_catalog_fixture, support::*};

#[tokio::test]
async fn read_only_group_gets_tools_marked_read_only_by_server_or_operator() {
    let overrides = "tools.count = { read_only = true, description = 'Tally the sheep' }\ntools.inspect.read_only = false\n";
    let groups = "[groups.readers]\nallow = ['*']\nread_only = true\n[groups.sleepers]\nallow = ['mock/sleep']";
    let environment =
        TestEnvironment::new(&[&build_fixture_table("mock", ""), overrides, groups].concat()).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let ada = gateway
        .connect_with_key(&environment.run_checked_command(&[
            "key", "create", "ada", "--group", "readers", "--group", "sleepers",
        ]))
        .await;
    assert_eq!(
        ada.with_path("/servers/mock/mcp").list_tool_names().await,
        ["echo", "sleep", "whoami", "count"]
    );
    let search_result = &ada.search_tools(json!({ "query": "tally sheep" })).await["tools"][0];
    assert_eq!(
        (&search_result["description"], &search_result["readOnly"]),
        (&json!("Tally the sheep"), &json!(true))
    );

    let admin = gateway.connect_client(ProtocolMode::Legacy).await;
    let read = async |tool: &str| {
        admin
            .call_tool(
                "mcp__router__call_read_only",
                json!({ "name": format!("mcp__mock__{tool}") }),
            )
            .await
    };
    assert_eq!(get_result_text(&read("count").await), "1");
    assert_contains(get_result_text(&read("inspect").await), "not marked read-only");
}

#[tokio::test]
async fn confirm_tool_is_pinned_and_rejected_by_generic_call() {
    let environment =
        TestEnvironment::new(&(build_fixture_table("mock", "") + "confirm = ['ECHO']")).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    for generic in ["mcp__router__call_tool", "mcp__router__call_read_only"] {
        assert_contains(
            get_result_text(&client.call_tool(generic, json!({ "name": "mcp__mock__echo" })).await),
            "call it by that name",
        );
    }
    assert!(environment.read_events("mock", "call").is_empty());
    assert_eq!(client.list_tool_names().await[5..], ["mcp__mock__echo"]);
    assert_eq!(
        get_result_text(&client.call_tool("mcp__mock__echo", json!({ "text": "hi" })).await),
        "hi"
    );
    assert_contains(
        environment.run_checked_command(&["call", "mcp__mock__echo", r#"{"text":"by hand"}"#]),
        "by hand",
    );
}

#[tokio::test]
async fn check_and_status_report_unmatched_pattern() {
    let config = build_fixture_table("mock", "")
        + "confirm = ['wipe']\n[groups.g]\nallow = ['mock/e*']\ndeny = ['mock/*delete*', 'mock/CRASH']";
    let environment = TestEnvironment::new(&config).await;
    let _gateway = environment.start_gateway_with_catalogs().await;
    wait_until("the catalog was stored", async || {
        environment.run_checked_command(&["check"]).contains("matches no tool")
    })
    .await;
    for report in
        [environment.run_checked_command(&["check"]), environment.run_checked_command(&["status"])]
    {
        let warnings: Vec<_> =
            report.lines().filter_map(|line| line.strip_suffix(" matches no tool")).collect();
        assert_eq!(
            warnings,
            ["warning: groups.g.deny: `mock/*delete*`", "warning: servers.mock.confirm: `wipe`"]
        );
    }
}

#[tokio::test]
async fn changed_tools_require_approval_and_reordered_defaults_are_ignored() {
    let tool = |name: &str, description: &str, fields: &str| json!({ "name": name, "description": description, "inputSchema": { "properties": { "fields": { "default": fields } } } });
    let environment = TestEnvironment::new("").await;
    let before =
        [tool("echo", "Says it", "a,b,c"), tool("count", "Counts", ""), tool("whoami", "", "")];
    let table = create_catalog_fixture(&environment, "mock", &before)
        + "isolation = 'shared'\nhold_changes = true\n";
    environment.write_config(&table);
    environment.start_gateway_with_catalogs().await.stop();

    create_catalog_fixture(
        &environment,
        "mock",
        &[
            tool("echo", "Says it", "c,a,b"),
            tool("count", "Counts\u{200b} and tells", ""),
            tool("shell", "", ""),
        ],
    );
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await.with_path("/servers/mock/mcp");
    client.call_tool("echo", json!({})).await;
    wait_until("the change was detected", async || client.list_tool_names().await == ["echo"])
        .await;
    assert_eq!(
        client.send_request("tools/call", json!({ "name": "shell" })).await["error"]["code"],
        -32602
    );
    assert_contains(
        environment.run_checked_command(&["status"]),
        "count (changed), shell (new), whoami (removed)",
    );
    assert_contains(
        environment.run_checked_command(&["approve", "mock", "--dry-run"]),
        "- description \"Counts\"\n  + description \"Counts\\u{200b} and tells\"",
    );

    // A config change, such as a rotated token, does not approve pending changes.
    environment.reload_config(&(table + "env = { A = 'b' }")).await;
    environment.run_checked_command(&["approve", "mock", "count"]);
    wait_until("one tool was approved", async || {
        client.list_tool_names().await == ["echo", "count"]
    })
    .await;
    environment.run_checked_command(&["approve", "mock"]);
    wait_until("all tools were approved", async || client.list_tool_names().await.len() == 3).await;
    assert_eq!(environment.run_json_command(&["status", "--json"])["changed_tools"], json!([]));
    gateway.stop();
    assert_eq!(environment.read_audit_entries(&["--event", "tools.changed"]).len(), 1);

    // Reverting to a previously approved definition is also a change.
    create_catalog_fixture(&environment, "mock", &before);
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await.with_path("/servers/mock/mcp");
    client.call_tool("echo", json!({})).await;
    wait_until("the rollback was detected", async || {
        client.list_tool_names().await == ["echo", "whoami"]
    })
    .await;
    assert_contains(environment.run_checked_command(&["status"]), "count (changed)");
}
