//! What redaction hides in a server's errors, and what it must leave usable in its catalog.

use serde_json::json;

use crate::{
    catalogs::{build_tool_definition, create_catalog_fixture},
    support::*,
};

#[tokio::test]
async fn redaction_neither_renames_nor_withholds_an_approved_tool() {
    let environment = TestEnvironment::new("").await;
    let build_config = |version: &str| {
        let tools = [
            build_tool_definition("elasticsearch_search", "Searches elasticsearch"),
            build_tool_definition("count", &format!("Counts in elasticsearch {version}")),
        ];
        create_catalog_fixture(&environment, "mock", &tools) + "hold_changes = true\n"
    };
    // Without the password, the unredacted definitions are stored and approved.
    environment.write_config(&build_config("1"));
    environment.run_checked_command(&["search", "count"]);

    environment.write_config(&(build_config("2") + "env.ES_PASSWORD = 'elasticsearch'"));
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await.with_path("/servers/mock/mcp");
    assert_eq!(client.list_tool_names().await, ["elasticsearch_search"]);
    let tool_list = client.request_result("tools/list", json!({})).await;
    assert_eq!(tool_list["tools"][0]["description"], "Searches [hidden]");
    let status = environment.run_checked_command(&["status"]);
    assert_contains(&status, "count (changed)");
    assert!(!status.contains("elasticsearch_search"), "{status}");
}

#[tokio::test]
async fn inherited_and_possible_secrets_are_hidden_in_errors() {
    let mut environment = TestEnvironment::new(
        r#"[servers.mock]
        command = "sh"
        args = ["-c", "echo found $${X_PASSWORD_ENV} $${1#*:} $TEXT >&2", "-u", "bob:Hunter23x"]
        env = { X_PASSWORD_ENV = "Hunter29x", TEXT = "Hunter31x Hunter32x" }"#,
    )
    .await;
    environment.set_env("ALL_PROXY", "bob:Hunter31x@127.0.0.1:1");
    environment.set_env("NO_PROXY", "127.0.0.1,localhost");
    environment.set_env("PIP_INDEX_URL", "https://bob:Hunter32x@mirror.example/simple");
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let result = client.call_via_router("mock__echo", json!({})).await;
    assert_contains(get_result_text(&result), "found [hidden] [hidden] [hidden] [hidden]");
}
