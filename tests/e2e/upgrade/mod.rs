//! Stores and backups that a released binary wrote open with all their contents.

mod fixtures;

use std::{fs, io::Read};

use flate2::read::{GzDecoder, GzEncoder};
use serde_json::{Value, json};

use self::fixtures::{Installation, get_fixture_path};
use crate::{catalogs::build_tool_definition, support::*};

const APPROVAL_REQUIRED_SERVERS: [&str; 2] = ["held", "held_with_secret"];

#[tokio::test(flavor = "multi_thread")]
async fn format_1_store_opens() {
    assert_all_contents(Installation::load_store().await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn format_1_sqlite_backup_restores() {
    assert_all_contents(Installation::restore_backup("sqlite").await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn format_1_postgres_backup_restores() {
    assert_all_contents(Installation::restore_backup("postgres").await).await;
}

#[tokio::test]
async fn failed_restore_of_older_format_leaves_empty_store_in_current_format() {
    let environment = TestEnvironment::new("").await;
    let backup_path = get_fixture_path("sqlite/backup.tar.gz");
    let backup = fs::read(&backup_path).unwrap();
    // The checksum at the end fails after every row was inserted.
    fs::write(environment.resolve_path("truncated.tgz"), &backup[..backup.len() - 4]).unwrap();
    assert_contains(
        decode_stderr(&environment.run_command(&["restore", "truncated.tgz"])),
        "cut short",
    );
    assert!(!environment.run_checked_command(&["user", "list"]).contains("ada"));

    let mut archive = Vec::new();
    GzDecoder::new(&*backup).read_to_end(&mut archive).unwrap();
    // The content of the first entry, `format`, follows its 512-byte header.
    archive[512] = b'0';
    let mut format_0 = Vec::new();
    GzEncoder::new(&*archive, Default::default()).read_to_end(&mut format_0).unwrap();
    fs::write(environment.resolve_path("format-0.tgz"), format_0).unwrap();
    assert_contains(
        decode_stderr(&environment.run_command(&["restore", "format-0.tgz"])),
        "not a backup",
    );

    environment.run_checked_command(&["restore", backup_path.to_str().unwrap()]);
    assert_contains(environment.run_checked_command(&["user", "list"]), "ada");
}

#[tokio::test]
async fn tool_changed_during_upgrade_requires_approval() {
    assert_offline_change_requires_approval(Installation::load_store().await).await;
}

#[tokio::test]
async fn a_secret_that_was_rotated_during_the_upgrade_approves_no_tool() {
    let mut installation = Installation::load_store().await;
    installation.environment.set_env("OPERATOR_TOKEN", "operator-token-2");
    assert_offline_change_requires_approval(installation).await;
}

#[tokio::test]
async fn the_upgrade_erases_unkeyed_fingerprints_and_keeps_catalogs_and_approvals() {
    for operator_token in ["operator-token-1", "operator-token-2"] {
        let mut installation = Installation::load_store().await;
        installation.environment.set_env("OPERATOR_TOKEN", operator_token);
        let environment = &installation.environment;
        let query = sqlx::query_scalar("SELECT fingerprint FROM baselines");
        let old_hashes: Vec<String> =
            query.fetch_all(&mut environment.execute_sql("SELECT 1").await).await.unwrap();
        assert_eq!(old_hashes.len(), 5);
        // A reading of this server would now list nothing.
        fs::write(environment.resolve_path("catalogs/forge.json"), r#"{"tools":[]}"#).unwrap();

        let gateway = environment.start_gateway_with_catalogs().await;
        let ada = gateway.connect_with_key(installation.get_key("ada")).await;
        let bob = gateway.connect_with_key(installation.get_key("bob")).await;
        assert_eq!(list_tools(&ada, "forge").await, ["echo", "whoami"]);
        assert_eq!(list_tools(&bob, "forge").await, ["echo"]);
        assert_approvals(&installation, &ada).await;
        gateway.stop();

        let mut stored_bytes =
            fs::read(environment.resolve_path("data/gateway.db")).unwrap_or_default();
        GzDecoder::new(&*environment.run_command(&["backup", "-"]).stdout)
            .read_to_end(&mut stored_bytes)
            .unwrap();
        let stored_text = String::from_utf8_lossy(&stored_bytes);
        for hash in old_hashes {
            assert!(!stored_text.contains(&hash), "{hash} is still stored");
        }
    }
}

#[tokio::test]
async fn the_bridge_reads_a_task_that_was_stored_under_its_format_1_user_id() {
    let mut installation = Installation::load_store().await;
    installation.environment.set_env("MCP_WORKDIR", "/");
    installation.environment.set_env("MCP_ENV", "API_TOKEN=bridge-token");
    let Installation { environment, manifest } = &installation;
    // The id that the release derives from this command, directory and variable.
    environment.execute_sql("UPDATE tasks SET user_id = 'bridge-56e00018ec3aa0b9'").await;
    let (mut client, _) =
        StdioClient::connect(environment.build_command(&["bridge", "--", "fixture"])).await;
    let result =
        client.call_tool("async_get_task_result", json!({ "taskId": manifest["task_id"] })).await;
    assert_eq!(get_result_text(&result), "slept ünï");
    let mut archive = String::new();
    GzDecoder::new(&*environment.run_command(&["backup", "-"]).stdout)
        .read_to_string(&mut archive)
        .unwrap();
    assert!(!archive.contains("bridge-56e00018ec3aa0b9"));
}

async fn assert_offline_change_requires_approval(installation: Installation) {
    let environment = &installation.environment;
    let tools = [
        build_tool_definition("echo", "echo"),
        build_tool_definition("whoami", "changed during the upgrade"),
    ];
    fs::write(
        environment.resolve_path("catalogs/held.json"),
        json!({ "tools": tools }).to_string(),
    )
    .unwrap();
    let gateway = environment.start_gateway_with_catalogs().await;
    let ada = gateway.connect_with_key(installation.get_key("ada")).await;
    for server in APPROVAL_REQUIRED_SERVERS {
        ada.call_tool_text(&format!("{server}__echo"), json!({})).await;
        wait_until("whoami was withheld", async || list_tools(&ada, server).await == ["echo"])
            .await;
        assert_contains(
            environment.run_checked_command(&["approve", server, "--dry-run"]),
            "changed during the upgrade",
        );
    }
}

async fn assert_all_contents(mut installation: Installation) {
    let oauth_server = installation.start_mocks().await;
    let Installation { environment, manifest } = &installation;
    assert_stored_tool_counts(environment);
    let gateway = environment.start_gateway_with_catalogs().await;
    let ada = gateway.connect_with_key(installation.get_key("ada")).await;
    let bob = gateway.connect_with_key(installation.get_key("bob")).await;

    assert_access(&installation, &gateway).await;
    assert_grant_refreshes(&manifest["grant"], &gateway).await;

    // The per-user catalogs and the published one are listed without a request to their servers.
    assert_eq!(list_tools(&ada, "desk").await, ["whoami", "leak", "only_ada"]);
    assert!(oauth_server.state.lock().requested_paths.is_empty());
    assert_eq!(list_tools(&ada, "forge").await, ["echo", "whoami"]);
    assert_eq!(list_tools(&bob, "forge").await, ["echo"]);

    assert_eq!(ada.get_process_info("forge").await["env"]["API_TOKEN"], "personal-token");
    assert_eq!(ada.call_tool_text("desk__whoami", json!({})).await, "ada");
    assert_eq!(oauth_server.state.lock().refresh_count, 1);

    assert_eq!(
        get_result_text(&ada.get_task_result(manifest["task_id"].as_str().unwrap()).await),
        "slept ünï"
    );
    let command = json!({ "command": "cd; cat link; readlink link" });
    assert_eq!(ada.call_tool_text("notes__shell", command).await, "kept\ndrafts/ünï.txt");

    // Only ada's learned vector ranks `whoami` above `echo`.
    wait_until("the tools were embedded", async || {
        search_best_tool(&bob).await == "mcp__notes__echo"
    })
    .await;
    assert_eq!(search_best_tool(&ada).await, "mcp__notes__whoami");

    assert_approvals(&installation, &ada).await;
    let exported_entries = environment.read_audit_entries(&["--limit", "1000"]);
    for entry in manifest["audit"].as_array().unwrap() {
        assert!(exported_entries.contains(entry), "the audit export lacks {entry}");
    }
}

/// `status` starts no server, so its counts come from the stored catalogs.
fn assert_stored_tool_counts(environment: &TestEnvironment) {
    let status = environment.run_checked_command(&["status"]);
    for (server, tool_count) in
        [("notes", "4"), ("held", "4"), ("held_with_secret", "4"), ("forge", "1")]
    {
        let is_expected_row =
            |line: &str| line.split_whitespace().take(3).eq([server, "stopped", tool_count]);
        assert!(
            status.lines().any(is_expected_row),
            "{server} has no stored catalog in:\n{status}"
        );
    }
}

async fn assert_access(installation: &Installation, gateway: &Gateway) {
    let eve = gateway.connect_with_key(installation.get_key("eve")).await;
    assert_eq!(list_tools(&eve, "notes").await, ["echo"]);
    for name in ["revoked", "disabled"] {
        let client = Client::new(&gateway.url, installation.get_key(name), ProtocolMode::Legacy);
        assert_eq!(client.post_body("{}").await.0, 401, "the {name} key was accepted");
    }
    let cookies = serde_json::from_value(installation.manifest["cookies"].clone()).unwrap();
    let page = Browser(cookies).get(&gateway.build_url("/account")).await;
    assert_eq!(page.url.path(), "/account");
    assert_contains(page.text, "Editor");
}

async fn assert_grant_refreshes(grant: &Value, gateway: &Gateway) {
    let fields = [
        ("grant_type", "refresh_token"),
        ("client_id", grant["client_id"].as_str().unwrap()),
        ("refresh_token", grant["refresh_token"].as_str().unwrap()),
    ];
    let response = Browser::default().post(&gateway.build_url("/oauth/token"), &fields).await;
    let tokens: Value = serde_json::from_str(&response.text).unwrap();
    let client = gateway.connect_with_key(crate::oauth::get_access_token(&tokens)).await;
    assert_eq!(client.call_tool_text("notes__echo", json!({ "text": "hello" })).await, "hello");
}

/// The same tools are approved and pending as under the release, also after the servers have run.
async fn assert_approvals(installation: &Installation, client: &Client) {
    let Installation { environment, manifest } = installation;
    for server in APPROVAL_REQUIRED_SERVERS {
        client.call_tool_text(&format!("{server}__echo"), json!({})).await;
        assert_eq!(list_tools(client, server).await, ["echo", "whoami"]);
    }
    assert_eq!(
        environment.run_json_command(&["status", "--json"])["changed_tools"],
        manifest["changed_tools"]
    );
    environment.run_checked_command(&["approve", "held"]);
    wait_until("the pending tools were listed", async || {
        list_tools(client, "held").await == ["echo", "whoami", "shell", "count"]
    })
    .await;
}

async fn list_tools(client: &Client, server: &str) -> Vec<String> {
    client.with_path(&format!("/servers/{server}/mcp")).list_tool_names().await
}

async fn search_best_tool(client: &Client) -> Value {
    let arguments = json!({ "query": "knock knock", "serverName": "notes" });
    client.search_tools(arguments).await["tools"][0]["name"].take()
}
