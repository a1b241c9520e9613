//! A server's requests for elicitation, sampling and roots.

use serde_json::{Value, json};

use crate::support::*;

pub fn build_elicitation_request(message: &str) -> Value {
    let schema = json!({ "type": "object", "properties": { "name": { "type": "string" } } });
    json!({ "method": "elicitation/create", "params": { "message": message, "requestedSchema": schema } })
}

pub fn build_accept_response(name: &str) -> Value {
    json!({ "action": "accept", "content": { "name": name } })
}

pub fn build_input_capabilities() -> Value {
    json!({ "elicitation": {}, "sampling": {}, "roots": {} })
}

/// Returns the params of a `tools/call` that makes the server send `request` to the client.
pub fn build_input_call_params(server: &str, request: Value) -> Value {
    let arguments =
        json!({ "name": format!("mcp__{server}__ask"), "arguments": { "request": request } });
    json!({ "name": "mcp__router__call_tool", "arguments": arguments })
}

fn parse_input_response(messages: &[Value]) -> Value {
    let output_text = get_result_text(&messages.last().unwrap()["result"]);
    serde_json::from_str(output_text).unwrap_or_else(|_| output_text.into())
}

/// The mock as `old` and `new` on stdio, and as `old_http` and `new_http`.
async fn start_all_upstreams(
    settings: &str,
) -> (TestEnvironment, [HttpFixture; 2], [&'static str; 4]) {
    let environment = TestEnvironment::new("").await;
    let remote = [("old_http", "--sse"), ("new_http", "--modern")].map(|(name, protocol_mode)| {
        HttpFixture::start(&environment, name, 0, &format!("{protocol_mode} --fault library"))
    });
    let tables = [
        build_fixture_table("old", "--fault library"),
        build_fixture_table("new", "--fault library --modern"),
        remote[0].build_server_table("old_http"),
        remote[1].build_server_table("new_http"),
    ];
    environment.write_config(&tables.map(|table| table + settings).concat());
    (environment, remote, ["old", "new", "old_http", "new_http"])
}

#[tokio::test]
async fn each_input_request_kind_completes_in_each_protocol_combination() {
    let (environment, _remote, servers) = start_all_upstreams("relay_roots = true").await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let sampling =
        json!({ "method": "sampling/createMessage", "params": { "messages": [], "maxTokens": 1 } });
    let sample =
        json!({ "role": "assistant", "model": "m", "content": { "type": "text", "text": "hi" } });
    let cases = [
        (build_elicitation_request("Who?"), build_accept_response("Ada")),
        (sampling, sample),
        (json!({ "method": "roots/list" }), json!({ "roots": [{ "uri": "file:///work" }] })),
    ];
    for protocol_mode in ProtocolMode::ALL {
        let client = gateway
            .connect_client(protocol_mode)
            .await
            .with_capabilities(build_input_capabilities())
            .await;
        for server in servers {
            for (request, input_response) in &cases {
                let call = build_input_call_params(server, request.clone());
                let messages =
                    client.send_with_input_response("tools/call", call, input_response).await;
                assert_eq!(
                    parse_input_response(&messages),
                    *input_response,
                    "{protocol_mode:?} to {server}"
                );
            }
        }
    }
}

#[tokio::test]
async fn unsupported_input_request_is_rejected_immediately() {
    let (environment, _remote, servers) = start_all_upstreams("").await;
    let gateway = environment.start_gateway_with_catalogs().await;
    for protocol_mode in ProtocolMode::ALL {
        let incapable_client = gateway.connect_client(protocol_mode).await;
        let capable_client = incapable_client.with_capabilities(build_input_capabilities()).await;
        for server in servers {
            let rejection = incapable_client
                .send_request(
                    "tools/call",
                    build_input_call_params(server, build_elicitation_request("Who?")),
                )
                .await;
            assert_contains(rejection.to_string(), "elicitation");
            let roots = build_input_call_params(server, json!({ "method": "roots/list" }));
            assert_contains(
                capable_client.send_request("tools/call", roots).await.to_string(),
                "relay_roots",
            );
        }
    }
}

#[tokio::test]
async fn shared_server_input_request_is_routed_only_to_originating_caller() {
    let (environment, _remote, servers) = start_all_upstreams("isolation = 'shared'").await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let mut clients = Vec::new();
    for (user, protocol_mode) in
        [("ada", ProtocolMode::Legacy), ("bob", ProtocolMode::Modern), ("cy", ProtocolMode::Legacy)]
    {
        let client = Client::connect(
            &gateway.url,
            &environment.run_checked_command(&["key", "create", user]),
            protocol_mode,
        )
        .await;
        clients.push((user, client.with_capabilities(build_input_capabilities()).await));
    }
    for server in servers {
        for round in 0..5 {
            let calls = clients.iter().map(async |(user, client)| {
                let call = build_input_call_params(
                    server,
                    build_elicitation_request(&format!("for {user}")),
                );
                let messages = client
                    .send_with_input_response("tools/call", call, &build_accept_response(user))
                    .await;
                let transcript = json!(messages).to_string();
                assert_eq!(
                    transcript.matches("for ").count(),
                    transcript.matches(&format!("for {user}")).count()
                );
                // On stdio a legacy server does not identify the call that asks.
                if server == "old" && (round > 0 || transcript.contains("several users")) {
                    assert_contains(&transcript, "has served several users");
                    assert!(!transcript.contains(&format!("for {user}")), "{transcript}");
                } else {
                    assert_eq!(
                        parse_input_response(&messages),
                        build_accept_response(user),
                        "{server}, round {round}"
                    );
                }
            });
            futures_util::future::join_all(calls).await;
        }
    }
}

#[tokio::test]
async fn shared_stdio_server_can_request_input_until_second_user_calls() {
    let environment = TestEnvironment::new(
        &(build_fixture_table("old", "--fault library") + "isolation = 'shared'"),
    )
    .await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let ada = gateway
        .connect_client(ProtocolMode::Legacy)
        .await
        .with_capabilities(build_input_capabilities())
        .await;
    let call = build_input_call_params("old", build_elicitation_request("Who?"));
    for _ in 0..2 {
        let messages = ada
            .send_with_input_response("tools/call", call.clone(), &build_accept_response("Ada"))
            .await;
        assert_eq!(parse_input_response(&messages), build_accept_response("Ada"));
    }
    let bob =
        gateway.connect_with_key(&environment.run_checked_command(&["key", "create", "bob"])).await;
    bob.request_result("resources/subscribe", json!({ "uri": "mcp://old/note:///open" })).await;
    let messages =
        ada.send_with_input_response("tools/call", call, &build_accept_response("Ada")).await;
    assert_contains(parse_input_response(&messages).to_string(), "has served several users");
}

#[tokio::test]
async fn suspended_call_resumes_once_and_only_for_same_user_and_request() {
    let environment = TestEnvironment::new(&build_fixture_table("old", "--fault library")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway
        .connect_client(ProtocolMode::Modern)
        .await
        .with_capabilities(build_input_capabilities())
        .await;
    let other = client.with_header(
        "authorization",
        &format!("Bearer {}", environment.run_checked_command(&["key", "create", "bob"])),
    );
    let mut call = build_input_call_params("old", build_elicitation_request("Who?"));
    let suspended = client.request_result("tools/call", call.clone()).await;
    let key = suspended["inputRequests"].as_object().unwrap().keys().next().unwrap();
    call["requestState"] = suspended["requestState"].clone();
    call["inputResponses"] = json!({ key: build_accept_response("Ada") });
    let mut changed = call.clone();
    changed["arguments"]["name"] = "mcp__old__echo".into();

    assert_eq!(other.send_request("tools/call", call.clone()).await["error"]["code"], -32602);
    assert_eq!(client.send_request("tools/call", changed).await["error"]["code"], -32602);
    assert_eq!(
        parse_input_response(&client.collect_messages("tools/call", call.clone()).await),
        build_accept_response("Ada")
    );
    assert_eq!(client.send_request("tools/call", call).await["error"]["code"], -32602);
    assert_eq!(environment.read_events("old", "call ask").len(), 1);
}

#[tokio::test]
async fn task_input_request_is_sent_to_waiting_client() {
    let (environment, _remote, servers) = start_all_upstreams("promote_after_ms = 1").await;
    let gateway = environment.start_gateway_with_catalogs().await;
    for server in servers {
        let name = format!("{server}__ask");
        let arguments = json!({ "request": build_elicitation_request("Who?") });
        for protocol_mode in ProtocolMode::ALL {
            let client = gateway
                .connect_client(protocol_mode)
                .await
                .with_capabilities(build_input_capabilities())
                .await;
            let id = client.call_as_task(&name, arguments.clone()).await;
            let wait = json!({ "name": "async_get_task_result", "arguments": { "taskId": id } });
            assert_eq!(
                parse_input_response(
                    &client
                        .send_with_input_response("tools/call", wait, &build_accept_response("Ada"))
                        .await
                ),
                build_accept_response("Ada")
            );
        }

        let mut native = gateway.connect_client(ProtocolMode::Modern).await.with_tasks_extension();
        native.capabilities["elicitation"] = json!({});
        let gate = Gate::closed();
        let arguments = json!({ "request": arguments["request"], "gate": gate });
        let id = json!({ "taskId": native.call_via_router(&name, arguments).await["taskId"] });
        gate.release();
        let wait_for_status = async |status: &str| {
            let get = async || native.request_result("tasks/get", id.clone()).await;
            wait_until(status, async || get().await["status"] == status).await;
            get().await
        };
        let pending_task = wait_for_status("input_required").await;
        let key = pending_task["inputRequests"].as_object().unwrap().keys().next().unwrap();
        let mut update = id.clone();
        update["inputResponses"] = json!({ key: build_accept_response("Bob") });
        native.request_result("tasks/update", update).await;
        assert_eq!(
            parse_input_response(&[wait_for_status("completed").await]),
            build_accept_response("Bob")
        );
    }
}

#[tokio::test]
async fn server_caching_roots_receives_roots_of_each_calling_client() {
    let environment = TestEnvironment::new(
        &(build_fixture_table("old", "--fault library --fault cache-roots") + "relay_roots = true"),
    )
    .await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let call = json!({ "name": "mcp__old__ask", "arguments": {} });
    for protocol_mode in ProtocolMode::ALL {
        let incapable_client = gateway.connect_client(protocol_mode).await;
        let a = incapable_client.with_capabilities(build_input_capabilities()).await;
        let b = incapable_client.with_capabilities(build_input_capabilities()).await;
        let calls =
            [(&a, "a"), (&b, "b"), (&a, "a"), (&b, "b")].map(async |(client, directory)| {
                let roots = json!({ "roots": [{ "uri": format!("file:///{directory}") }] });
                assert_eq!(
                    parse_input_response(
                        &client.send_with_input_response("tools/call", call.clone(), &roots).await
                    ),
                    roots
                );
            });
        futures_util::future::join_all(calls).await;
        assert!(
            !incapable_client
                .send_request("tools/call", call.clone())
                .await
                .to_string()
                .contains("file:")
        );
    }
}

#[tokio::test]
async fn unattributed_log_from_shared_server_is_dropped() {
    let environment = TestEnvironment::new(
        &(build_fixture_table("old", "--fault library") + "isolation = 'shared'"),
    )
    .await;
    let gateway = environment.start_gateway_with_catalogs().await;
    gateway
        .connect_with_key(&environment.run_checked_command(&["key", "create", "ada"]))
        .await
        .call_tool_text("old__echo", json!({}))
        .await;
    let log = json!({ "method": "notifications/message", "params": { "level": "error", "data": "about Ada" } });
    let call = json!({ "name": "mcp__old__notify", "arguments": log });
    assert_eq!(
        gateway
            .connect_client(ProtocolMode::Legacy)
            .await
            .collect_messages("tools/call", call)
            .await
            .len(),
        1
    );
}

#[tokio::test]
async fn url_elicitation_completion_notifies_only_originating_session() {
    let environment = TestEnvironment::new(&build_fixture_table("old", "--fault library")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let other = gateway.connect_client(ProtocolMode::Legacy).await.with_path("/servers/old/mcp");
    let recipient =
        other.with_path("/mcp").with_capabilities(json!({ "elicitation": { "url": {} } })).await;
    let mut recipient_stream = MessageStream::open(&recipient, json!({})).await;
    let mut other_stream = MessageStream::open(&other, json!({})).await;
    let url_request = json!({ "mode": "url", "url": "https://example.com", "message": "Go", "elicitationId": "e" });
    recipient
        .send_with_input_response(
            "tools/call",
            build_input_call_params(
                "old",
                json!({ "method": "elicitation/create", "params": url_request }),
            ),
            &json!({ "action": "accept" }),
        )
        .await;
    let completion = json!({ "method": "notifications/elicitation/complete", "params": { "elicitationId": "e" } });
    other.call_tool("notify", completion).await;
    assert_eq!(recipient_stream.next().await["params"]["elicitationId"], "e");
    other.call_tool("set_tools", json!({})).await;
    assert_eq!(other_stream.next().await["method"], "notifications/tools/list_changed");
}
