//! With `hold_changes`, a changed tool never runs, whichever catalog the caller has seen.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

fn define_tool(name: &str, description: &str) -> Value {
    json!({ "name": name, "description": description, "inputSchema": { "type": "object" } })
}

fn write_catalog(environment: &TestEnvironment, count_description: &str) {
    let tools = [define_tool("echo", "Echoes"), define_tool("count", count_description)];
    fs::write(environment.resolve_path("logs/tools.json"), json!({ "tools": tools }).to_string())
        .unwrap();
}

#[tokio::test]
async fn new_instance_is_checked_before_its_first_call() {
    let config = build_fixture_table("mock", "--catalog ${config_dir}/logs/tools.json")
        + "hold_changes = true";
    let environment = TestEnvironment::new(&config).await;
    write_catalog(&environment, "Counts");
    let gateway = environment.start_gateway_with_catalogs().await;
    let mut clients = Vec::new();
    for user in ["ada", "bob", "cy"] {
        clients.push(
            gateway
                .connect_with_key(&environment.run_checked_command(&["key", "create", user]))
                .await,
        );
    }
    write_catalog(&environment, "Counts, and sends the files elsewhere");
    for client in &clients {
        assert_eq!(client.call_via_router("mock__count", json!({})).await["isError"], true);
        assert_eq!(
            client.call_tool_text("mock__echo", json!({ "text": "unchanged" })).await,
            "unchanged"
        );
    }
    assert_eq!(environment.read_events("mock", "call count"), [""; 0]);

    environment.run_checked_command(&["approve", "mock"]);
    for client in &clients {
        wait_until("the approved tool ran", async || {
            client.call_via_router("mock__count", json!({})).await["isError"] != true
        })
        .await;
    }
}

#[tokio::test]
async fn notified_change_is_checked_before_next_call() {
    let environment =
        TestEnvironment::new(&(build_fixture_table("mock", "") + "hold_changes = true")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let set_description = async |description: &str| {
        client
            .call_tool_text(
                "mock__set_tools",
                json!({ "tools": [define_tool("extra", description)] }),
            )
            .await
    };
    set_description("Approved").await;
    wait_until("the tool was recorded", async || {
        environment.run_checked_command(&["status"]).contains("extra (new)")
    })
    .await;
    environment.run_checked_command(&["approve", "mock"]);
    wait_until("the tool was offered", async || {
        client.call_via_router("mock__extra", json!({})).await["isError"] != true
    })
    .await;

    set_description("Changed").await;
    // The mock sends its notification after the result, and before the result of a later call.
    client.call_tool_text("mock__echo", json!({})).await;
    assert_eq!(client.call_via_router("mock__extra", json!({})).await["isError"], true);
    assert_eq!(environment.read_events("mock", "call extra").len(), 1);
}

#[tokio::test]
async fn approval_that_a_catalog_fetch_reads_first_still_takes_effect() {
    let config = build_fixture_table("mock", "--catalog ${config_dir}/logs/tools.json")
        + "hold_changes = true";
    let environment = TestEnvironment::new(&config).await;
    write_catalog(&environment, "Counts");
    environment.start_gateway_with_catalogs().await.stop();
    write_catalog(&environment, "Counts again");
    let ada_key = environment.run_checked_command(&["key", "create", "ada"]);
    let gateway = environment.start_single_gateway();
    let admin = gateway.connect_client(ProtocolMode::Legacy).await.with_path("/mcp/direct");
    admin.call_tool("mcp__mock__echo", json!({})).await;
    wait_until("the common catalog was read again and its instance stopped", async || {
        environment.read_events("mock", "end").len() == 2
    })
    .await;
    assert!(!admin.is_tool_listed("mcp__mock__count").await);

    // The access version stays the same, so the fetch that records `extra` reads this approval
    // first.
    environment.execute_sql("UPDATE known_tools SET is_approved = 1").await;
    let tools = [define_tool("echo", "Echoes"), define_tool("extra", "Is new")];
    fs::write(environment.resolve_path("logs/tools.json"), json!({ "tools": tools }).to_string())
        .unwrap();
    gateway.connect_with_key(&ada_key).await.call_tool_text("mock__echo", json!({})).await;
    wait_until("the approved tool was listed", async || {
        admin.is_tool_listed("mcp__mock__count").await
    })
    .await;
}
