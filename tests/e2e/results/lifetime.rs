//! Who can read a stored result, and for how long.

use super::*;

async fn is_readable(client: &Client, id: &str) -> bool {
    read_result(client, id, json!({ "limit": 1 })).await["isError"] != true
}

async fn query_number(environment: &TestEnvironment, query: &'static str) -> i64 {
    let mut connection = environment.execute_sql("SELECT 1").await;
    sqlx::query_scalar(query).fetch_one(&mut connection).await.unwrap()
}

const COUNT_CHUNKS: &str = "SELECT COUNT(*) FROM result_chunks";

#[tokio::test]
async fn result_survives_restart_and_restore_and_goes_with_its_user() {
    let environment = create_environment(SMALL_THRESHOLD).await;
    let gateway = environment.start_gateway();
    let key = environment.run_checked_command(&["key", "create", "ada"]);
    let client = gateway.connect_with_key(&key).await;
    echo_text(&client, "small").await;
    assert_eq!(query_number(&environment, COUNT_CHUNKS).await, 0);
    let text = generate_lines(5_000);
    let id = get_result_id(&echo_text(&client, &text).await);
    assert!(!is_readable(&gateway.connect_client(ProtocolMode::Modern).await, &id).await);
    gateway.stop();

    let restored_environment = restore_backup(&environment).await;
    for environment in [&environment, &restored_environment] {
        let gateway = environment.start_gateway();
        let client = gateway.connect_with_key(&key).await;
        assert_eq!(
            get_result_text(&read_result(&client, &id, json!({ "full": true })).await),
            text
        );
        environment.run_checked_command(&["user", "purge", "ada"]);
        assert_eq!(query_number(environment, COUNT_CHUNKS).await, 0);
    }
}

#[tokio::test]
async fn read_postpones_expiry_and_expired_result_is_deleted() {
    let environment = create_environment(SMALL_THRESHOLD).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let id = get_result_id(&echo_text(&client, &generate_lines(500)).await);
    let query = "SELECT expires_at FROM results";
    let first_expiry = query_number(&environment, query).await;
    environment.execute_sql("UPDATE results SET expires_at = expires_at - 1800000").await;
    assert!(is_readable(&client, &id).await);
    assert!(query_number(&environment, query).await >= first_expiry);

    environment.execute_sql("UPDATE results SET expires_at = 1").await;
    assert!(!is_readable(&client, &id).await);
    gateway.stop();
    let _gateway = environment.start_gateway();
    wait_until("the chunks were deleted", async || {
        query_number(&environment, COUNT_CHUNKS).await == 0
    })
    .await;
}

#[tokio::test]
async fn quota_evicts_only_own_least_recently_read_results() {
    let quota = "results.max_bytes_per_user = 25000\nresults.max_bytes = 35000";
    let environment = create_environment(&format!("{SMALL_THRESHOLD}{quota}")).await;
    let gateway = environment.start_gateway();
    let connect = async |user| {
        gateway.connect_with_key(&environment.run_checked_command(&["key", "create", user])).await
    };
    let [ada, bob, eve] = [connect("ada").await, connect("bob").await, connect("eve").await];
    let text = generate_lines(500);
    let store_text = async |client| get_result_id(&echo_text(client, &text).await);
    let bob_id = store_text(&bob).await;
    let first_id = store_text(&ada).await;
    let second_id = store_text(&ada).await;
    environment.execute_sql("UPDATE results SET expires_at = expires_at - 1000").await;
    assert!(is_readable(&ada, &first_id).await);
    let third_id = store_text(&ada).await;
    assert!(!is_readable(&ada, &second_id).await);

    let oversized_text = generate_lines(2_000);
    assert_eq!(get_result_text(&echo_text(&ada, &oversized_text).await), oversized_text);
    assert_eq!(get_result_text(&echo_text(&eve, &text).await), text);
    for (client, id) in [(&ada, &first_id), (&ada, &third_id), (&bob, &bob_id)] {
        assert!(is_readable(client, id).await);
    }
}

#[tokio::test]
async fn task_result_is_previewed_and_expires_with_its_task() {
    let environment =
        create_environment(&format!("{SMALL_THRESHOLD}async.promote_after_ms = 1")).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let text = generate_lines(500);
    let task_id = client.call_as_task("mock__echo", json!({ "text": text })).await;
    let id = get_result_id(&client.get_task_result(&task_id).await);
    assert!(is_readable(&client, &id).await);
    let query = "SELECT ABS(tasks.expires_at - results.expires_at) FROM tasks, results";
    assert!(query_number(&environment, query).await < 60_000);

    let arguments = json!({ "taskId": task_id });
    let full_arguments = json!({ "taskId": task_id, "full": true });
    let wrapper = json!({ "name": "async_get_task_result", "arguments": arguments, "full": true });
    let direct_client = client.with_path("/mcp/direct");
    let modern_client = gateway.connect_client(ProtocolMode::Modern).await.with_tasks_extension();
    let modern_task =
        modern_client.with_path("/mcp/direct").request_result("tasks/get", arguments.clone()).await;
    for result in [
        client.call_tool("async_get_task_result", full_arguments).await,
        client.call_tool("mcp__router__call_read_only", wrapper).await,
        direct_client.get_task_result(&task_id).await,
        direct_client.request_result("tasks/result", arguments.clone()).await,
        modern_task["result"].clone(),
    ] {
        assert_eq!(get_result_text(&result), text);
    }
    assert_eq!(get_result_id(&client.request_result("tasks/result", arguments.clone()).await), id);
    assert_eq!(
        get_result_id(&modern_client.request_result("tasks/get", arguments).await["result"]),
        id
    );
}

#[tokio::test]
async fn losing_access_to_tool_ends_access_to_its_results() {
    let build_config = |deny: &str| {
        let server = build_fixture_table("mock", "");
        format!(
            "{SMALL_THRESHOLD}async.promote_after_ms = 1\n[groups.staff]\nallow = ['*']\ndeny = [{deny}]\n{server}"
        )
    };
    let environment = TestEnvironment::new(&build_config("")).await;
    let gateway = environment.start_gateway();
    let key = environment.run_checked_command(&["key", "create", "ada", "--group", "staff"]);
    let client = Client::connect(&gateway.url, &key, ProtocolMode::Legacy).await;
    let task_id = client.call_as_task("mock__echo", json!({ "text": generate_lines(500) })).await;
    let id = get_result_id(&client.get_task_result(&task_id).await);
    let other_id =
        get_result_id(&call_synchronously(&client, "fill", json!({ "bytes": 40_000 })).await);

    environment.reload_config(&build_config("'mock/echo'")).await;
    wait_until_all_replicas("access ended", async || !is_readable(&client, &id).await).await;
    let call = |arguments| json!({ "name": "async_get_task_result", "arguments": arguments });
    for (method, params) in [
        ("resources/read", json!({ "uri": format!("result://{id}") })),
        ("resources/read", json!({ "uri": format!("task://{task_id}") })),
        ("tools/call", call(json!({ "taskId": task_id }))),
        ("tools/call", call(json!({ "taskId": task_id, "full": true }))),
        ("tasks/result", json!({ "taskId": task_id })),
    ] {
        assert_contains(
            client.send_request(method, params).await.to_string(),
            "no such stored result",
        );
    }
    assert!(is_readable(&client, &other_id).await);
}
