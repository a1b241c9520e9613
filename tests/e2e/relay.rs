//! Calls pass unchanged between any client and any server.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::*;

const SERVER_NAMES: [&str; 6] = ["old", "new", "oldhttp", "newhttp", "oldsse", "newsse"];

/// Starts a server for each protocol mode and transport.
async fn start_all_server_variants() -> (TestEnvironment, Gateway, Vec<HttpFixture>) {
    let environment = TestEnvironment::new("").await;
    let mut config = build_fixture_table("old", "") + &build_fixture_table("new", "--modern");
    let mut mocks = Vec::new();
    for (name, options) in SERVER_NAMES[2..].iter().zip(["", "--modern", "--sse", "--modern --sse"])
    {
        let mock = HttpFixture::start(&environment, name, 0, options);
        config += &(mock.build_server_table(name)
            + "headers = { Authorization = \"Bearer upstream-token\" }\n");
        mocks.push(mock);
    }
    environment.write_config(&config);
    let gateway = environment.start_gateway();
    (environment, gateway, mocks)
}

#[tokio::test]
async fn calls_succeed_for_each_protocol_combination_and_transport() {
    let (environment, gateway, _mocks) = start_all_server_variants().await;
    for protocol_mode in ProtocolMode::ALL {
        let client = gateway.connect_client(protocol_mode).await;
        for server in SERVER_NAMES {
            let result = client
                .call_via_router(&format!("{server}__echo"), json!({ "text": "héllo 文\n" }))
                .await;
            assert_eq!(get_result_text(&result), "héllo 文\n", "{protocol_mode:?} to {server}");
            assert_eq!(
                result["resultType"],
                if protocol_mode == ProtocolMode::Modern { json!("complete") } else { Value::Null }
            );
            let failing =
                json!({ "name": format!("mcp__{server}__raw"), "arguments": { "error": 42 } });
            assert_eq!(
                client.send_request("tools/call", failing).await["error"],
                json!({ "code": 42, "message": "as asked" })
            );
        }
        client.call_tool_text("newhttp__inspect", json!({ "region": "north" })).await;
    }
    // The server gets its own credential and its mirrored parameter, never the caller's key.
    assert_eq!(
        environment.read_events("newhttp", "headers").last().unwrap(),
        "Bearer upstream-token|north"
    );
}

#[tokio::test]
async fn number_precision_key_order_and_unknown_fields_are_preserved() {
    let (_environment, gateway, _mocks) = start_all_server_variants().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let unusual_json =
        r#"{"z":123456789012345678901234567890,"a":1.10,"new":{"b":1e2,"a":"\u00e9"}}"#;
    let call = |tool: String, arguments: String| {
        let inner = format!(r#"{{"name":"mcp__{tool}","arguments":{arguments}}}"#);
        let params = format!(
            r#"{{"name":"mcp__router__call_tool","future":{unusual_json},"_meta":{{"trace":1}},"arguments":{inner}}}"#
        );
        client.post_body(format!(r#"{{"jsonrpc":"2.0","id":18446744073709551617,"method":"tools/call","params":{params}}}"#))
    };
    for server in SERVER_NAMES {
        let result = format!(
            r#"{{"content":[{{"type":"hologram","depth":{unusual_json}}}],"later":{unusual_json}}}"#
        );
        let (_, reply) =
            call(format!("{server}__raw"), format!("{{\r\n \"result\": {result}}}")).await;
        assert_eq!(
            reply,
            format!(r#"{{"jsonrpc":"2.0","id":18446744073709551617,"result":{result}}}"#)
        );

        let (_, reply) = call(format!("{server}__inspect"), unusual_json.into()).await;
        let received = serde_json::from_str::<Value>(&reply).unwrap()["result"].take();
        for part in [
            &format!(r#""arguments":{unusual_json}"#),
            &format!(r#""future":{unusual_json}"#),
            r#""trace":1"#,
        ] {
            assert_contains(get_result_text(&received), part);
        }
    }
}

#[tokio::test]
async fn responses_are_routed_correctly_for_duplicate_request_ids() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let gates: Vec<_> = (0..40).map(|_| Gate::closed()).collect();
    let call_echo = async |n: usize| {
        let params = json!({ "name": "mcp__mock__echo", "arguments": { "text": format!("<{n}>"), "gate": gates[n], "label": format!("<{n}>"), "sync": true } });
        assert_contains(
            client
                .build_request(1, "tools/call", params)
                .send()
                .await
                .unwrap()
                .text()
                .await
                .unwrap(),
            &format!("<{n}>"),
        );
    };
    let release_in_reverse = async {
        wait_until("all calls were running", async || {
            environment.read_events("mock", "call echo").len() == gates.len()
        })
        .await;
        for (index, gate) in gates.iter().enumerate().rev() {
            gate.release();
            environment.wait_for_event("mock", &format!("finished <{index}>")).await;
        }
    };
    tokio::join!(join_all((0..gates.len()).map(call_echo)), release_in_reverse);
}

#[tokio::test]
async fn progress_uses_client_progress_token() {
    let (_environment, gateway, _mocks) = start_all_server_variants().await;
    for (protocol_mode, server) in ProtocolMode::ALL.into_iter().flat_map(|protocol_mode| {
        ["old", "new", "oldsse", "newsse"].map(|server| (protocol_mode, server))
    }) {
        let client = gateway.connect_client(protocol_mode).await;
        let mut params =
            json!({ "name": format!("mcp__{server}__sleep"), "arguments": { "ms": 20 } });
        assert_eq!(client.collect_messages("tools/call", params.clone()).await.len(), 1);
        params["_meta"]["progressToken"] = "mine".into();
        let messages = client.collect_messages("tools/call", params).await;
        assert_eq!(
            messages[0]["params"],
            json!({ "progressToken": "mine", "progress": 1, "total": 2, "message": "halfway" })
        );
    }
}

#[tokio::test]
async fn cancellation_reaches_server_in_each_protocol_combination() {
    let (environment, gateway, _mocks) = start_all_server_variants().await;
    for (protocol_mode, server) in ProtocolMode::ALL
        .into_iter()
        .flat_map(|protocol_mode| SERVER_NAMES.map(|server| (protocol_mode, server)))
    {
        let client = gateway.connect_client(protocol_mode).await;
        let label = format!("{protocol_mode:?}");
        let inner = json!({ "name": format!("mcp__{server}__sleep"), "arguments": { "ms": 600_000, "label": label }, "sync": true });
        let call = tokio::spawn(
            client
                .build_request(
                    7,
                    "tools/call",
                    json!({ "name": "mcp__router__call_tool", "arguments": inner }),
                )
                .send(),
        );
        environment.wait_for_event(server, &format!("call sleep {label}")).await;
        match protocol_mode {
            ProtocolMode::Legacy => {
                client.send_notification("notifications/cancelled", json!({ "requestId": 7 })).await
            }
            ProtocolMode::Modern => call.abort(),
        }
        environment.wait_for_event(server, &format!("cancelled {label}")).await;
    }
}

#[tokio::test]
async fn legacy_client_disconnect_does_not_cancel_call() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_gateway();
    let gate = Gate::closed();
    // The modern call is the control: its later disconnect is seen, and does cancel.
    for protocol_mode in [ProtocolMode::Legacy, ProtocolMode::Modern] {
        let arguments =
            json!({ "gate": gate, "label": format!("{protocol_mode:?}"), "sync": true });
        let params = json!({ "name": "mcp__mock__sleep", "arguments": arguments });
        let client = gateway.connect_client(protocol_mode).await;
        let call = tokio::spawn(client.build_request(1, "tools/call", params).send());
        environment.wait_for_event("mock", &format!("call sleep {protocol_mode:?}")).await;
        call.abort();
    }
    environment.wait_for_event("mock", "cancelled Modern").await;
    gate.release();
    environment.wait_for_event("mock", "finished Legacy").await;
}

#[tokio::test]
async fn legacy_client_receives_structured_content_as_object() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "--modern")).await;
    let gateway = environment.start_gateway();
    let arguments = json!({ "result": { "content": [], "structuredContent": [1] } });
    let result = gateway
        .connect_client(ProtocolMode::Legacy)
        .await
        .call_via_router("mock__raw", arguments)
        .await;
    assert_eq!(result, json!({ "content": [], "structuredContent": { "result": [1] } }));
}

#[tokio::test]
async fn modern_request_headers_and_versions_are_validated() {
    let environment = TestEnvironment::new("").await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let discovered = client.request_result("server/discover", json!({})).await;
    assert_eq!(
        (&discovered["supportedVersions"][0], &discovered["cacheScope"]),
        (&json!("2026-07-28"), &json!("private"))
    );

    let build_meta = |version: &str| json!({ "io.modelcontextprotocol/protocolVersion": version, "io.modelcontextprotocol/clientCapabilities": {} });
    for (method, header_method, header_version, meta, expected) in [
        ("tools/list", "tools/call", "2026-07-28", build_meta("2026-07-28"), (400, -32020)),
        ("tools/list", "tools/list", "2025-11-25", build_meta("2026-07-28"), (400, -32020)),
        ("tools/list", "tools/list", "2099-01-01", build_meta("2099-01-01"), (400, -32022)),
        ("tools/list", "tools/list", "2026-07-28", json!({}), (400, -32602)),
        ("ping", "ping", "2026-07-28", build_meta("2026-07-28"), (404, -32601)),
    ] {
        let client = client
            .with_header("mcp-method", header_method)
            .with_header("mcp-protocol-version", header_version);
        let (status, body) = client
            .post_body(
                json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": { "_meta": meta } })
                    .to_string(),
            )
            .await;
        assert_eq!(
            (
                status,
                serde_json::from_str::<Value>(&body).unwrap()["error"]["code"].as_i64().unwrap()
            ),
            expected,
            "{body}"
        );
    }
}
