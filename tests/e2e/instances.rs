//! Servers run only while needed, once for each user.

use futures_util::future::join_all;
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn concurrent_first_calls_start_one_instance() {
    let gate = Gate::released();
    let config = build_fixture_table("mock", &gate.to_start_option()) + "promote_after_ms = 1";
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    gate.close();
    // Each task handle proves that its call is waiting for the start.
    let task_ids = join_all((0..30).map(|_| client.start_task("mock__whoami", json!({})))).await;
    gate.release();
    let pid = client.get_server_pid("mock").await;
    for task_id in task_ids {
        let result = client.get_task_result(&task_id).await;
        assert_contains(get_result_text(&result), &format!(r#""pid":{pid},"#));
    }
    assert_eq!(
        environment.read_events("mock", "start").len(),
        2,
        "once for the catalog, once for the calls"
    );
}

#[tokio::test]
async fn instances_are_per_user_unless_shared() {
    let environment = TestEnvironment::new(
        &(build_fixture_table("own", "")
            + &build_fixture_table("common", "")
            + "isolation = \"shared\""),
    )
    .await;
    let gateway = environment.start_gateway();
    let client = async |user| {
        gateway.connect_with_key(&environment.run_checked_command(&["key", "create", user])).await
    };
    let ada = client("ada").await;
    let ada_again = client("ada").await;
    let bob = client("bob").await;
    let ada_info = ada.get_process_info("own").await;
    let bob_info = bob.get_process_info("own").await;
    assert!(ada_info["pid"] != bob_info["pid"] && ada_info["cwd"] != bob_info["cwd"]);
    for variable in ["HOME", "TMPDIR"] {
        let directory = std::fs::canonicalize(ada_info["env"][variable].as_str().unwrap()).unwrap();
        assert_eq!(directory.to_str(), ada_info["cwd"].as_str());
    }
    assert_eq!(ada_info["pid"], ada_again.get_server_pid("own").await);
    assert_eq!(ada.get_server_pid("common").await, bob.get_server_pid("common").await);
}

#[tokio::test]
async fn idle_instance_stops_and_next_call_reports_restart() {
    let tables = ["mock", "control"].map(|name| {
        build_fixture_table(name, "") + "warm_idle_ms = 100\npromote_after_ms = 600000"
    });
    let environment = TestEnvironment::new(&tables.concat()).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let pid = client.get_server_pid("mock").await;
    wait_until("the server stopped", async || !is_alive(pid)).await;
    let gate = Gate::closed();
    let call = client.call_via_router("mock__count", json!({ "gate": gate }));
    let outlast_idle_time = async {
        environment.wait_for_event("mock", "call count").await;
        let control_pid = client.get_server_pid("control").await;
        wait_until("the control server stopped", async || !is_alive(control_pid)).await;
    };
    let result = gate.release_after(call, outlast_idle_time).await;
    assert_eq!(
        get_result_text(&result),
        "1",
        "a running call holds the instance past its idle time"
    );
    assert_contains(result["content"][1]["text"].as_str().unwrap(), "was reset");
}

#[tokio::test]
async fn list_and_search_after_restart_start_no_instance() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    environment.start_gateway_with_catalogs().await.stop();
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    assert_eq!(client.list_tool_names().await.len(), 5);
    assert_eq!(
        client.search_tools(json!({ "query": "result bytes unchanged" })).await["match"],
        "several"
    );
    assert_contains(environment.run_checked_command(&["search", "counter"]), "mcp__mock__count");
    gateway.stop();
    assert_eq!(environment.read_events("mock", "start").len(), 1);

    environment.write_config(&build_fixture_table("mock", "--page-size 3"));
    let _gateway = environment.start_gateway_with_catalogs().await;
    assert_eq!(environment.read_events("mock", "start").len(), 2, "a changed config is read again");
    assert_eq!(environment.get_server_status("mock")["tools"], 10);
}

#[tokio::test]
async fn shutdown_drains_calls_and_terminates_children() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let pid = client.get_server_pid("mock").await;
    let gate = Gate::closed();
    let arguments = json!({ "gate": gate, "label": "on" });
    let call = tokio::spawn(async move { client.call_tool_text("mock__sleep", arguments).await });
    environment.wait_for_event("mock", "call sleep").await;
    gateway.begin_shutdown();
    wait_until_all_replicas("the shutdown began", async || {
        let response = HTTP_CLIENT.get(gateway.build_url("/readyz")).send().await;
        !response.is_ok_and(|response| response.status() == 200)
    })
    .await;
    gate.release();
    assert!(gateway.wait_for_exit().success());
    assert!(!is_alive(pid));
    assert_eq!(call.await.unwrap(), "slept on");
}

#[tokio::test]
async fn session_isolation_uses_workspace_then_session_then_key() {
    let environment =
        TestEnvironment::new(&(build_fixture_table("mock", "") + "isolation = \"session\"")).await;
    let gateway = environment.start_gateway();
    let first = gateway.connect_client(ProtocolMode::Legacy).await;
    let second = gateway.connect_client(ProtocolMode::Legacy).await;
    let modern = gateway.connect_client(ProtocolMode::Modern).await;
    let with_workspace = |client: &Client| client.with_header("gateway-workspace", "../shop");
    let workspace_info = with_workspace(&first).get_process_info("mock").await;
    assert_eq!(
        (&workspace_info, &workspace_info),
        (
            &with_workspace(&second).get_process_info("mock").await,
            &with_workspace(&modern).get_process_info("mock").await
        )
    );

    let ada = with_workspace(
        &gateway
            .connect_with_key(&environment.run_checked_command(&["key", "create", "ada"]))
            .await,
    );
    let mut directories =
        std::collections::HashSet::from([workspace_info["env"]["HOME"].to_string()]);
    for client in [&first, &second, &modern, &ada] {
        assert!(
            directories.insert(client.get_process_info("mock").await["env"]["HOME"].to_string())
        );
    }
    assert_eq!(
        modern.get_server_pid("mock").await,
        gateway.connect_client(ProtocolMode::Modern).await.get_server_pid("mock").await
    );

    let pid = first.get_server_pid("mock").await;
    assert_eq!(first.build_http_request(http::Method::DELETE).send().await.unwrap().status(), 204);
    wait_until("the session's instance stopped", async || !is_alive(pid)).await;
    assert!(is_alive(workspace_info["pid"].as_u64().unwrap()));
}

#[tokio::test]
async fn unclosed_sessions_do_not_accumulate_processes() {
    for limit_config in [
        "capacity.max_instances = 2\n{}",
        "capacity.max_instances_per_user = 2\n{}",
        "{}max_instances = 2",
    ] {
        let environment = TestEnvironment::new(
            &limit_config
                .replace("{}", &(build_fixture_table("mock", "") + "isolation = \"session\"\n")),
        )
        .await;
        let gateway = environment.start_gateway_with_catalogs().await;
        let mut pids = Vec::new();
        for _ in 0..5 {
            pids.push(
                gateway.connect_client(ProtocolMode::Legacy).await.get_server_pid("mock").await,
            );
        }
        // The instances with the longest idle time were evicted.
        assert_eq!(
            pids.into_iter().map(is_alive).collect::<Vec<_>>(),
            [false, false, false, true, true],
            "{limit_config}"
        );
    }
}

#[tokio::test]
async fn empty_session_directory_is_removed_24h_after_last_use() {
    let environment = TestEnvironment::new("").await;
    let directory = |name| environment.resolve_path("data/instances/mock").join(name);
    for (name, hours) in [("session-old", 25), ("session-new", 23), ("user-old", 9000)] {
        std::fs::create_dir_all(directory(name)).unwrap();
        let modified_at =
            std::time::SystemTime::now() - std::time::Duration::from_secs(hours * 3600);
        std::fs::File::open(directory(name)).unwrap().set_modified(modified_at).unwrap();
    }
    let _gateway = environment.start_gateway();
    wait_until("the directory was removed", async || !directory("session-old").exists()).await;
    assert!(directory("session-new").exists() && directory("user-old").exists());
}

#[tokio::test]
async fn failing_and_hanging_servers_do_not_block_other_servers() {
    let options = |n| match n % 20 {
        0 => "--fault hang",
        1 => "--fail-while /dev/null",
        _ => "",
    };
    // The hanging servers outlast the test, so waiting for one of them would fail it.
    let servers: String =
        (0..200).map(|n| build_fixture_table(&format!("s{n}"), options(n))).collect();
    let environment =
        TestEnvironment::new(&format!("connect_timeout_ms = 600000\n{servers}")).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    assert_eq!(client.list_tool_names().await.len(), 5);
    assert_eq!(client.call_tool_text("s199__echo", json!({ "text": "hi" })).await, "hi");
    let direct = client.with_path("/mcp/direct");
    wait_until("the 180 working servers were listed", async || {
        direct.list_tool_names().await.len() == 180 * 10 + 5
    })
    .await;
    assert_eq!(client.call_via_router("s21__echo", json!({})).await["isError"], true);
    assert!(gateway.stop().success());
}

#[tokio::test]
async fn long_instance_path_gets_short_tmpdir_whose_removal_preserves_files() {
    let server = "a-server-whose-name-is-long";
    let environment = TestEnvironment::new(&build_fixture_table(server, "")).await;
    let gateway = environment.start_gateway();
    let shell = format!("{server}__shell");
    let command = json!({ "command": "echo kept > $TMPDIR/file; echo $TMPDIR" });
    let tmpdir =
        gateway.connect_client(ProtocolMode::Legacy).await.call_tool_text(&shell, command).await;
    gateway.stop();
    assert!(tmpdir.len() <= 60 && std::fs::symlink_metadata(tmpdir).is_err());
    assert_eq!(
        environment
            .start_gateway()
            .connect_client(ProtocolMode::Legacy)
            .await
            .call_tool_text(&shell, json!({ "command": "cat ~/file" }))
            .await,
        "kept"
    );
}
