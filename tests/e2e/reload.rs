//! Reloading the config of a running gateway.

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

async fn wait_for_reloads(environment: &TestEnvironment, times: usize) {
    wait_until("the config was reloaded", async || {
        environment.read_log().matches("reloaded the config").count() == times
    })
    .await;
}

#[tokio::test]
async fn unchanged_servers_keep_their_processes_and_running_calls_finish() {
    let environment = TestEnvironment::new(
        &["kept", "changed", "removed"].map(|name| build_fixture_table(name, "")).concat(),
    )
    .await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let [kept, changed, removed] = [
        client.get_server_pid("kept").await,
        client.get_server_pid("changed").await,
        client.get_server_pid("removed").await,
    ];
    let mut stream = MessageStream::open(&client, json!({})).await;
    let running = client.clone();
    let gate = Gate::closed();
    let arguments = json!({ "gate": gate, "text": "done" });
    let running =
        tokio::spawn(async move { running.call_tool_text("removed__echo", arguments).await });
    environment.wait_for_event("removed", "call echo").await;

    environment.write_config(
        &(build_fixture_table("kept", "")
            + "routing_hints = [\"new\"]"
            + &build_fixture_table("changed", "")
            + "env.A = \"1\""
            + &build_fixture_table("added", "")),
    );
    assert_eq!(stream.next().await["method"], "notifications/tools/list_changed");
    assert_eq!(client.get_server_pid("kept").await, kept);
    assert_eq!(client.get_process_info("changed").await["env"]["A"], "1");
    client.call_tool_text("added__echo", json!({})).await;
    assert_contains(
        get_result_text(&client.call_via_router("removed__echo", json!({})).await),
        "Unknown tool",
    );
    gate.release();
    assert_eq!(running.await.unwrap(), "done");
    wait_until("the replaced processes exited", async || !is_alive(changed) && !is_alive(removed))
        .await;
}

#[tokio::test]
async fn invalid_config_edit_keeps_previous_config_and_reports_error() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let pid = client.get_server_pid("mock").await;
    for (edit, expected_reason) in [
        ("[servers.mock]\ncomand = 1", "did you mean `command`"),
        ("log_level = \"warn\"", "only with a restart"),
        ("[[[", "not valid TOML"),
    ] {
        environment.write_config(edit);
        wait_until("the status named the reload error", async || {
            environment.run_checked_command(&["status"]).contains(expected_reason)
        })
        .await;
        assert_contains(environment.read_log(), expected_reason);
        assert_eq!(client.get_server_pid("mock").await, pid);
    }
    environment.write_config(&build_fixture_table("mock", ""));
    wait_until("status cleared", async || {
        !environment.run_checked_command(&["status"]).contains("not in force")
    })
    .await;
}

#[tokio::test]
async fn sighup_rereads_secret_files_and_applies_rules_to_active_keys() {
    let config = build_fixture_table("mock", "") + "env.TOKEN = \"${file:token}\"\n";
    let environment = TestEnvironment::new(&config).await;
    std::fs::write(environment.resolve_path("token"), "first").unwrap();
    let gateway = environment.start_gateway();
    let ada =
        gateway.connect_with_key(&environment.run_checked_command(&["key", "create", "ada"])).await;
    assert_eq!(ada.get_process_info("mock").await["env"]["TOKEN"], "first");
    std::fs::write(environment.resolve_path("token"), "second").unwrap();
    gateway.process.send_signal(Signal::HUP);
    wait_for_reloads(&environment, 1).await;
    assert_eq!(ada.get_process_info("mock").await["env"]["TOKEN"], "second");
    environment.write_config(&(config + "[groups.others]"));
    wait_until("ada lost access", async || {
        ada.call_via_router("mock__echo", json!({})).await["isError"] == true
    })
    .await;
}

#[tokio::test]
async fn server_removed_while_starting_or_waiting_leaves_no_stale_instance() {
    let waiting = build_fixture_table("waiting", "--fail-while ${config_dir}/logs/broken")
        + "auto_activate = true\nisolation = \"shared\"\nreconnect_attempts = 99\n";
    // It stays in the config, and fails and retries on the same schedule.
    let control = waiting.replace("logs/broken", "logs").replace("waiting", "control");
    let config = waiting + &control + &build_fixture_table("starting", "--fault hang");
    let environment = TestEnvironment::new(&config).await;
    std::fs::write(environment.resolve_path("logs/broken"), "").unwrap();
    let gateway = environment.start_gateway();
    environment.wait_for_event("starting", "start").await;
    environment.wait_for_event("waiting", "start").await;
    environment.write_config(&control);
    wait_for_reloads(&environment, 1).await;
    let hanging = environment.read_events("starting", "start")[0].parse().unwrap();
    wait_until("the starting process exited", async || !is_alive(hanging)).await;

    std::fs::remove_file(environment.resolve_path("logs/broken")).unwrap();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let count_starts = |server| environment.read_events(server, "start").len();
    let expected_count = count_starts("waiting").max(count_starts("control")) + 2;
    wait_until("the control server was retried twice", async || {
        count_starts("control") >= expected_count
    })
    .await;
    assert!(
        environment.read_events("waiting", "request").is_empty()
            && !client.with_path("/mcp/direct").is_tool_listed("mcp__waiting__echo").await
    );
}

#[tokio::test]
async fn changed_server_waits_for_old_process_and_reports_state_reset() {
    let config = |version: u8| {
        let script = format!("{}; sleep 1", get_fixture_binary_path().display());
        format!(
            "sandbox = false\n[servers.mock]\ncommand = \"flock\"\nargs = [\"-n\", \"${{instance_dir}}/lock\", \"sh\", \"-c\", {script:?}]\nenv.VERSION = \"{version}\"\nisolation = \"shared\""
        )
    };
    let environment = TestEnvironment::new(&config(1)).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    client.get_process_info("mock").await;
    environment.write_config(&config(2));
    wait_for_reloads(&environment, 1).await;
    assert_contains(client.call_via_router("mock__whoami", json!({})).await.to_string(), "reset");
}
