//! Faulty child processes, and termination of all their descendants.

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

/// Starts a mock under a shell. Both ignore EOF and SIGTERM, and a descendant has its own session.
async fn start_sigterm_ignoring_process_tree(
    extra_config: &str,
) -> (TestEnvironment, Gateway, [u64; 2]) {
    let script = format!(
        "trap '' TERM; {} --fault ignore-sigterm; true",
        get_fixture_binary_path().display()
    );
    let environment = TestEnvironment::new(&format!("[servers.mock]\ncommand = \"sh\"\nargs = [\"-c\", {script:?}]\nread_paths = [{:?}]\n{extra_config}", get_fixture_binary_path())).await;
    let gateway = environment.start_gateway();
    let command = "setsid sleep 600 </dev/null >/dev/null 2>&1 & echo $PPID $!";
    let pids = gateway
        .connect_client(ProtocolMode::Legacy)
        .await
        .call_tool_text("mock__shell", json!({ "command": command }))
        .await;
    let pids: Vec<u64> = pids.split(' ').map(|pid| pid.parse().unwrap()).collect();
    assert!(pids.iter().copied().all(is_alive));
    (environment, gateway, pids.try_into().unwrap())
}

#[tokio::test]
async fn descendants_exit_when_gateway_is_killed() {
    let (_environment, gateway, pids) = start_sigterm_ignoring_process_tree("").await;
    gateway.process.send_signal(Signal::KILL);
    wait_until("the processes exited", async || !pids.into_iter().any(is_alive)).await;
}

#[tokio::test]
async fn descendants_exit_on_gateway_shutdown() {
    let (_environment, gateway, pids) = start_sigterm_ignoring_process_tree("").await;
    assert!(gateway.stop().success() && !pids.into_iter().any(is_alive));
}

#[tokio::test]
async fn descendants_exit_when_idle_instance_stops() {
    let (_environment, _gateway, pids) =
        start_sigterm_ignoring_process_tree("warm_idle_ms = 0").await;
    wait_until("the processes exited", async || !pids.into_iter().any(is_alive)).await;
}

#[tokio::test]
async fn large_stderr_and_non_protocol_stdout_are_tolerated() {
    let environment =
        TestEnvironment::new(&build_fixture_table("mock", "--fault stdout-noise")).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    for _ in 0..4 {
        assert_eq!(
            client
                .call_tool_text("mock__fill", json!({ "stderr_bytes": 500_000, "bytes": 1 }))
                .await,
            "x"
        );
    }
    assert_contains(environment.read_log(), r#""skipped_lines":2"#);
}

#[tokio::test]
async fn multibyte_characters_split_across_reads_are_decoded() {
    let environment = TestEnvironment::new("").await;
    let remote = HttpFixture::start(&environment, "remote", 0, "--sse");
    environment.write_config(
        &("results.max_tokens = 0".to_owned()
            + &build_fixture_table("slow", "--fault bytewise-writes")
            + &remote.build_server_table("remote")),
    );
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    for (server, sent) in [("slow", "文字🙂".into()), ("remote", "文字🙂".repeat(100_000))]
    {
        assert!(
            client.call_tool_text(&format!("{server}__echo"), json!({ "text": sent })).await
                == sent
        );
    }
}

#[tokio::test]
async fn oversized_response_fails_only_its_own_call() {
    let environment = TestEnvironment::new("").await;
    let plain = HttpFixture::start(&environment, "plain", 0, "");
    let streamed = HttpFixture::start(&environment, "streamed", 0, "--sse");
    environment.write_config(
        &[
            "max_message_bytes = 1000000\nresults.max_tokens = 0",
            &build_fixture_table("piped", ""),
            &plain.build_server_table("plain"),
            &streamed.build_server_table("streamed"),
        ]
        .concat(),
    );
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    for server in ["piped", "plain", "streamed"] {
        let pid = client.get_server_pid(server).await;
        let tool = format!("{server}__fill");
        assert_contains(
            get_result_text(&client.call_via_router(&tool, json!({ "bytes": 3_000_000 })).await),
            "larger than `max_message_bytes`",
        );
        assert_eq!(client.call_tool_text(&tool, json!({ "bytes": 900_000 })).await.len(), 900_000);
        assert_eq!(client.get_server_pid(server).await, pid);
    }
}

#[tokio::test]
async fn crash_fails_calls_with_unknown_outcome_appears_in_status_and_recovers() {
    let environment = TestEnvironment::new(
        &(build_fixture_table("mock", "")
            + &build_fixture_table("common", "")
            + "isolation = \"shared\""),
    )
    .await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let pid = client.get_server_pid("mock").await;
    let result = client.call_via_router("mock__crash", json!({})).await;
    for part in ["outcome is unknown", "exit status: 7", "crashing as asked"] {
        assert_contains(get_result_text(&result), part);
    }
    wait_until("the status was failing", async || {
        environment.get_server_status("mock")["state"] == "failing"
    })
    .await;
    assert_ne!(client.get_server_pid("mock").await, pid);
    wait_until("status cleared", async || {
        environment.get_server_status("mock")["problems"] == json!([])
    })
    .await;
    assert_eq!(
        environment.read_events("mock", "call crash").len(),
        1,
        "a call that may have run is not sent again"
    );
    assert!(
        !get_result_text(&client.call_via_router("common__crash", json!({})).await)
            .contains("crashing"),
        "a shared server's stderr may contain other users' data"
    );
}

#[tokio::test]
async fn failed_start_is_retried_after_backoff() {
    let environment = TestEnvironment::new(&build_fixture_table(
        "mock",
        "--fail-while ${config_dir}/logs/broken",
    ))
    .await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    std::fs::write(environment.resolve_path("logs/broken"), "").unwrap();
    assert_contains(
        get_result_text(&client.call_via_router("mock__echo", json!({})).await),
        "could not start",
    );
    wait_until("the start backoff applied", async || {
        get_result_text(&client.call_via_router("mock__echo", json!({})).await)
            .contains("can be tried again in")
    })
    .await;
    std::fs::remove_file(environment.resolve_path("logs/broken")).unwrap();
    wait_until("the server recovered", async || {
        client.call_via_router("mock__echo", json!({})).await["isError"] != true
    })
    .await;
}

#[tokio::test]
async fn first_start_has_separate_timeout() {
    let gate = Gate::released();
    // The delay exceeds `connect_timeout_ms`.
    let options = format!("--start-delay-ms 400 {}", gate.to_start_option());
    let environment = TestEnvironment::new(
        &(build_fixture_table("mock", &options)
            + "connect_timeout_ms = 100\nfirst_start_timeout_ms = 60000"),
    )
    .await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    client.call_tool_text("mock__echo", json!({})).await;
    gate.close();
    client.call_via_router("mock__crash", json!({})).await;
    assert_contains(
        get_result_text(&client.call_via_router("mock__echo", json!({})).await),
        "did not answer within 100 ms",
    );
}

#[tokio::test]
async fn child_inherits_certificate_settings_but_no_gateway_secrets() {
    let mut environment =
        TestEnvironment::new(&(build_fixture_table("mock", "") + "env = { OWN = \"1\" }")).await;
    environment.set_env("AWS_SECRET_ACCESS_KEY", "hunter2");
    environment.set_env("NODE_EXTRA_CA_CERTS", "/company.pem");
    environment.set_env("no_proxy", "127.0.0.1");
    let gateway = environment.start_gateway();
    let env =
        gateway.connect_client(ProtocolMode::Legacy).await.get_process_info("mock").await["env"]
            .take();
    assert_eq!(
        [&env["OWN"], &env["NODE_EXTRA_CA_CERTS"], &env["no_proxy"]],
        ["1", "/company.pem", "127.0.0.1"]
    );
    assert!(
        ["hunter2", "GATEWAY_", "MCP_SHIM"].iter().all(|word| !env.to_string().contains(word)),
        "{env}"
    );
}

#[tokio::test]
async fn server_is_probed_once_after_probe_rejection_timeout_or_crash() {
    let servers =
        [("refuses", ""), ("ignores", "--fault silent-probe"), ("dies", "--fault exit-on-probe")];
    let environment = TestEnvironment::new(
        &servers.map(|(name, options)| build_fixture_table(name, options)).concat(),
    )
    .await;
    environment.start_gateway_with_catalogs().await.stop();
    let gateway = environment.start_gateway();
    for (server, _) in servers {
        gateway
            .connect_client(ProtocolMode::Modern)
            .await
            .call_tool_text(&format!("{server}__echo"), json!({}))
            .await;
        assert_eq!(environment.read_events(server, "request server/discover").len(), 1, "{server}");
    }
}
