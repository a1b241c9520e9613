//! What a change of the config or of a secret does to approvals and to stored catalogs.

use std::fs;

use serde_json::{Value, json};

use crate::{
    catalogs::{build_tool_definition, create_catalog_fixture},
    credentials::TestUser,
    support::*,
};

const SECRET_KEY: &str = "a-secret-key-that-is-longer-than-32-characters";

fn write_catalog(environment: &TestEnvironment, name: &str, tools: &[Value]) {
    fs::write(environment.resolve_path(name), json!({ "tools": tools }).to_string()).unwrap();
}

/// A mock whose tools are in the file that the variable `CATALOG` names.
fn define_variable_server(env: &str) -> String {
    build_fixture_table("mock", "--catalog ${config_dir}/${CATALOG}") + "env = " + env + "\n"
}

async fn list_tools(client: &Client) -> Vec<String> {
    client.with_path("/servers/mock/mcp").list_tool_names().await
}

#[tokio::test]
async fn no_edit_approves_a_changed_tool() {
    let environment = TestEnvironment::new("").await;
    let write_tools = |version: usize| {
        let tools = [
            build_tool_definition("echo", ""),
            build_tool_definition("count", &format!("version {version}")),
        ];
        create_catalog_fixture(&environment, "mock", &tools) + "hold_changes = true\n"
    };
    let secret_file_setting = "env = { API_TOKEN = '${file:token}' }";
    fs::write(environment.resolve_path("token"), "first-token").unwrap();
    environment.write_config(&(write_tools(0) + secret_file_setting));
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    assert_eq!(list_tools(&client).await, ["echo", "count"]);

    fs::write(environment.resolve_path("token"), "second-token").unwrap();
    let edits = [
        &format!("{secret_file_setting} # rotated"),
        "env = { API_TOKEN = 'x' }",
        "env = { API_TOKEN = 'x', LOG_LEVEL = 'debug' }",
        "relay_questions = false",
    ];
    for (version, edit) in (1..).zip(edits) {
        environment.reload_config(&(write_tools(version) + edit)).await;
        wait_until("the change was pending", async || {
            environment
                .run_checked_command(&["approve", "mock", "--dry-run"])
                .contains(&format!("version {version}"))
        })
        .await;
        assert_eq!(list_tools(&client).await, ["echo"], "after {edit}");
    }
    environment.run_checked_command(&["approve", "mock"]);
    wait_until("the tool was approved", async || list_tools(&client).await == ["echo", "count"])
        .await;
}

#[tokio::test]
async fn a_rotation_between_two_runs_approves_no_rollback_and_hides_no_removal() {
    let mut environment = TestEnvironment::new("").await;
    environment.set_env("TOKEN", "first-token");
    let original_tools =
        [build_tool_definition("echo", ""), build_tool_definition("count", "original")];
    environment.write_config(
        &(create_catalog_fixture(&environment, "mock", &original_tools)
            + "hold_changes = true\nenv = { API_TOKEN = '${TOKEN}' }"),
    );
    environment.run_checked_command(&["search", "echo"]);

    create_catalog_fixture(
        &environment,
        "mock",
        &[
            build_tool_definition("echo", ""),
            build_tool_definition("count", "fixed"),
            build_tool_definition("shell", ""),
        ],
    );
    environment.set_env("TOKEN", "second-token");
    environment.run_checked_command(&["search", "echo"]);
    environment.run_checked_command(&["approve", "mock"]);

    create_catalog_fixture(&environment, "mock", &original_tools);
    environment.set_env("TOKEN", "third-token");
    let gateway = environment.start_gateway_with_catalogs().await;
    assert_eq!(list_tools(&gateway.connect_client(ProtocolMode::Legacy).await).await, ["echo"]);
    assert_contains(
        environment.run_checked_command(&["status"]),
        "count (changed), shell (removed)",
    );
}

#[tokio::test]
async fn a_variable_that_selects_another_server_leaves_no_stale_catalog_even_without_the_secret_key()
 {
    let mut environment = TestEnvironment::new(&define_variable_server("{}")).await;
    for name in ["first", "second", "third"] {
        write_catalog(&environment, name, &[build_tool_definition(name, "A mock tool")]);
    }
    environment.set_env("GATEWAY_SECRET_KEY", SECRET_KEY);
    for name in ["first", "second"] {
        environment.set_env("CATALOG", name);
        let gateway = environment.start_gateway_with_catalogs().await;
        assert_eq!(list_tools(&gateway.connect_client(ProtocolMode::Legacy).await).await, [name]);
        gateway.stop();
    }

    environment.env.retain(|(name, _)| name != "GATEWAY_SECRET_KEY");
    environment.run_checked_command(&["check"]);
    let status = environment.run_checked_command(&["status"]);
    assert!(
        status.lines().any(|line| line.split_whitespace().take(3).eq(["mock", "stopped", "1"])),
        "{status}"
    );
    environment.set_env("CATALOG", "third");
    assert_contains(environment.run_checked_command(&["search", "mock tool"]), "mcp__mock__third");
    let start_count = environment.read_events("mock", "start").len();
    assert_contains(environment.run_checked_command(&["search", "mock tool"]), "mcp__mock__third");
    assert_eq!(environment.read_events("mock", "start").len(), start_count);
    assert!(!environment.resolve_path("data/secret.key").exists());
}

#[tokio::test]
async fn published_and_per_user_catalogs_survive_rotations_but_not_a_change_of_server() {
    let env = "{ API_TOKEN = '${user:TOKEN}', APP_SECRET = '${SECRET}' }";
    let mut environment = TestEnvironment::new(&define_variable_server(env)).await;
    for name in ["first", "second", "published"] {
        write_catalog(&environment, name, &[build_tool_definition(name, "")]);
    }
    environment.set_env("CATALOG", "first");
    environment.set_env("SECRET", "first-secret");
    let gateway = environment.start_gateway();
    let mut ada = TestUser::new(&environment, &gateway, "ada").await;
    ada.submit_connect_form("mock", &[("secret.TOKEN", "personal-token")]).await;
    environment.run_checked_command(&["publish", "mock", "--file", "published"]);
    gateway.stop();

    let start_count = environment.read_events("mock", "start").len();
    environment.set_env("SECRET", "second-secret");
    for _ in 0..2 {
        let gateway = environment.start_gateway();
        ada.client.url.clone_from(&gateway.url);
        assert_eq!(list_tools(&ada.client).await, ["first"]);
        assert_eq!(
            list_tools(&gateway.connect_client(ProtocolMode::Legacy).await).await,
            ["published"]
        );
        assert_eq!(environment.read_events("mock", "start").len(), start_count);
        gateway.stop();
        environment.run_checked_command(&["rotate-secret-key"]);
    }
    // A start records the config under the new secret key.
    environment.start_gateway().stop();

    environment.set_env("CATALOG", "second");
    let gateway = environment.start_gateway();
    ada.client.url.clone_from(&gateway.url);
    assert_eq!(list_tools(&gateway.connect_client(ProtocolMode::Legacy).await).await, ["connect"]);
    wait_until("ada's catalog was read", async || list_tools(&ada.client).await == ["second"])
        .await;
}
