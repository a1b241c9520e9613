//! Access to a task through tools, as a resource, and through both native task APIs.

use serde_json::{Value, json};

use crate::{support::*, tasks::create_fast_promotion_environment};

const LONG_SLEEP_MS: u64 = 600_000;

fn build_call_params(tool: &str, arguments: Value) -> Value {
    json!({ "name": "mcp__router__call_tool", "arguments": { "name": format!("mcp__mock__{tool}"), "arguments": arguments } })
}

#[tokio::test]
async fn tasks_are_listed_and_cancelled_only_by_owner() {
    let environment = create_fast_promotion_environment("").await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let ada =
        gateway.connect_with_key(&environment.run_checked_command(&["key", "create", "ada"])).await;
    client.call_tool_text("mock__echo", json!({})).await;
    let mut ids = Vec::new();
    for label in ["first", "second"] {
        ids.push(
            client.start_task("mock__sleep", json!({ "ms": LONG_SLEEP_MS, "label": label })).await,
        );
    }
    let list_pending_tasks = async |client: &Client| {
        get_result_text(&client.call_tool("async_list_pending_tasks", json!({})).await).to_owned()
    };
    assert!(
        list_pending_tasks(&client).await.contains(&ids[0])
            && list_pending_tasks(&client).await.contains(&ids[1])
    );
    assert_eq!(list_pending_tasks(&ada).await, r#"{"tasks":[]}"#);
    assert_contains(
        get_result_text(&ada.call_tool("async_cancel_task", json!({ "taskId": ids[1] })).await),
        "There is no task",
    );

    // Another process can cancel the task only through the store.
    assert_contains(
        environment.run_checked_command(&[
            "call",
            "async_cancel_task",
            &json!({ "taskId": ids[1] }).to_string(),
        ]),
        "is cancelled",
    );
    environment.wait_for_event("mock", "cancelled second").await;
    assert!(
        environment.read_events("mock", "cancelled first").is_empty()
            && !list_pending_tasks(&client).await.contains(&ids[1])
    );
    assert_contains(get_result_text(&client.get_task_result(&ids[1]).await), "was cancelled");
    client.call_tool("async_cancel_task", json!({ "taskId": ids[0] })).await;
    environment.wait_for_event("mock", "cancelled first").await;
}

#[tokio::test]
async fn task_resource_notifies_and_returns_result_in_both_protocol_modes() {
    let environment = create_fast_promotion_environment("").await;
    let gateway = environment.start_gateway_with_catalogs().await;
    for protocol_mode in ProtocolMode::ALL {
        let client = gateway.connect_client(protocol_mode).await;
        let gate = Gate::closed();
        let uri =
            format!("task://{}", client.start_task("mock__sleep", json!({ "gate": gate })).await);
        let read = async || {
            let contents =
                client.request_result("resources/read", json!({ "uri": uri })).await["contents"]
                    .take();
            serde_json::from_str::<Value>(contents[0]["text"].as_str().unwrap()).unwrap()
        };
        assert_eq!(read().await["status"], "working");
        assert_eq!(
            client.request_result("resources/list", json!({})).await["resources"][0]["uri"],
            uri
        );
        if protocol_mode == ProtocolMode::Legacy {
            client.request_result("resources/subscribe", json!({ "uri": uri })).await;
        }
        let mut stream =
            MessageStream::open(&client, json!({ "resourceSubscriptions": [uri] })).await;
        gate.release();
        let update = stream.next().await;
        assert!(
            update["method"] == "notifications/resources/updated" && update["params"]["uri"] == uri
        );
        let task = read().await;
        assert!(task["status"] == "completed" && get_result_text(&task["result"]) == "slept ");
        let missing =
            client.send_request("resources/read", json!({ "uri": "task://nothing" })).await;
        assert_eq!(
            missing["error"]["code"],
            if protocol_mode == ProtocolMode::Modern { -32602 } else { -32002 }
        );
    }
}

#[tokio::test]
async fn modern_client_with_tasks_extension_gets_native_task() {
    let environment = create_fast_promotion_environment("").await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let plain = gateway.connect_client(ProtocolMode::Modern).await;
    let client = gateway.connect_client(ProtocolMode::Modern).await.with_tasks_extension();
    let tool_error = json!({ "content": [], "isError": true });
    for (mut arguments, status, key, value) in [
        (
            json!({ "result": tool_error }),
            "completed",
            "result",
            json!({ "content": [], "isError": true, "resultType": "complete" }),
        ),
        (json!({ "error": 42 }), "failed", "error", json!({ "code": 42, "message": "as asked" })),
    ] {
        let gate = Gate::closed();
        arguments["gate"] = json!(gate);
        let handle = client.request_result("tools/call", build_call_params("raw", arguments)).await;
        assert!(
            handle["resultType"] == "task"
                && handle["status"] == "working"
                && handle["ttlMs"].is_u64(),
            "{handle}"
        );
        let id = json!({ "taskId": handle["taskId"] });
        let mut stream =
            MessageStream::open(&client, json!({ "taskIds": [handle["taskId"]] })).await;
        gate.release();
        let notification = stream.next().await;
        let task = client.request_result("tasks/get", id.clone()).await;
        assert!(
            task["status"] == status && task[key] == value && notification["params"][key] == value,
            "{task}"
        );
        assert_eq!(plain.send_request("tasks/get", id).await["error"]["code"], -32021);
    }

    let one_server = client.with_path("/servers/mock/mcp");
    let id = json!({ "taskId": one_server.call_tool("sleep", json!({ "ms": LONG_SLEEP_MS })).await["taskId"] });
    one_server.request_result("tasks/cancel", id.clone()).await;
    assert_eq!(one_server.request_result("tasks/get", id).await["status"], "cancelled");
    environment.wait_for_event("mock", "cancelled").await;
    assert_eq!(
        client.send_request("tasks/get", json!({ "taskId": "nothing" })).await["error"]["code"],
        -32602
    );
}

#[tokio::test]
async fn legacy_task_request_returns_native_task_immediately() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    assert_eq!(
        client.request_result("tools/list", json!({})).await["tools"][1]["execution"]["taskSupport"],
        "optional"
    );
    let call_with_task = async |tool, arguments| {
        let mut params = build_call_params(tool, arguments);
        params["task"] = json!({ "ttl": 60_000 });
        client.send_request("tools/call", params).await
    };
    let get_task_params = |response: Value| json!({ "taskId": response["result"]["task"]["taskId"].as_str().unwrap() });

    let id = get_task_params(call_with_task("inspect", json!({})).await);
    let result = client.request_result("tasks/result", id.clone()).await;
    assert!(
        result["_meta"]["io.modelcontextprotocol/related-task"] == id
            && !get_result_text(&result).contains("ttl"),
        "{result}"
    );
    assert_eq!(client.send_request("tasks/cancel", id).await["error"]["code"], -32602);
    let id = get_task_params(
        call_with_task("raw", json!({ "result": { "content": [], "isError": true } })).await,
    );
    assert_eq!(client.request_result("tasks/result", id).await["isError"], true);
    let id = get_task_params(call_with_task("sleep", json!({ "ms": LONG_SLEEP_MS })).await);
    assert_eq!(client.request_result("tasks/cancel", id).await["status"], "cancelled");
    assert_contains(
        call_with_task("nothing", json!({})).await["error"].to_string(),
        "Unknown tool",
    );

    for _ in 0..100 {
        call_with_task("echo", json!({})).await;
    }
    let page = client.request_result("tasks/list", json!({})).await;
    assert_eq!(
        [0, 1, 2].map(|index| &page["tasks"][index]["status"]),
        ["completed", "failed", "cancelled"]
    );
    let last = client.request_result("tasks/list", json!({ "cursor": page["nextCursor"] })).await;
    assert!(last["tasks"].as_array().unwrap().len() == 3 && last["nextCursor"].is_null());
}
