//! Validates each kind of message that the gateway sends against the protocol's schemas.

use std::{fs, process::Command};

use serde_json::{Value, json};

use super::{clients::CLIENTS_DIRECTORY, get_required_env};
use crate::{input_requests::*, support::*};

/// Each line has a protocol version, a message, and the method that it answers if it is a response.
#[derive(Default)]
struct Transcript(Vec<String>);

impl Transcript {
    fn add_messages(
        &mut self,
        protocol_version: &str,
        method: &str,
        messages: impl IntoIterator<Item = Value>,
    ) {
        let line = |message| {
            json!({ "revision": protocol_version, "answers": method, "message": message })
                .to_string()
        };
        self.0.extend(messages.into_iter().map(line));
    }

    async fn record_request(&mut self, client: &Client, method: &str, params: Value) -> Value {
        let messages =
            client.send_with_input_response(method, params, &build_accept_response("Ada")).await;
        self.add_messages(
            client.headers["mcp-protocol-version"].to_str().unwrap(),
            method,
            messages.clone(),
        );
        messages.last().unwrap()["result"].clone()
    }

    async fn record_tool_call(&mut self, client: &Client, name: &str, arguments: Value) -> Value {
        let params =
            json!({ "name": name, "arguments": arguments, "_meta": { "progressToken": "p" } });
        self.record_request(client, "tools/call", params).await
    }

    async fn record_all_endpoints(
        &mut self,
        client: &Client,
        protocol_version: &str,
        server: &str,
    ) {
        let initialize_params = json!({ "protocolVersion": protocol_version, "capabilities": {}, "clientInfo": { "name": "test", "version": "1" } });
        for path in ["/mcp", "/mcp/activate", "/mcp/direct", &format!("/servers/{server}/mcp")] {
            let client = client.with_path(path);
            match client.protocol_mode {
                ProtocolMode::Legacy => {
                    self.record_request(&client, "initialize", initialize_params.clone()).await
                }
                ProtocolMode::Modern => {
                    self.record_request(&client, "server/discover", json!({})).await
                }
            };
            for method in
                ["tools/list", "prompts/list", "resources/list", "resources/templates/list", "ping"]
            {
                self.record_request(&client, method, json!({})).await;
            }
        }
        let uri = format!("mcp://{server}/note:///open");
        let tool = |name| format!("mcp__{server}__{name}");
        let mut stream = MessageStream::open(
            client,
            json!({ "toolsListChanged": true, "resourceSubscriptions": [uri] }),
        )
        .await;
        let completion_params = json!({ "ref": { "type": "ref/resource", "uri": "task://{taskId}" }, "argument": { "name": "taskId", "value": "" } });
        for (method, params) in [
            ("resources/subscribe", json!({ "uri": uri })),
            ("resources/read", json!({ "uri": uri })),
            ("resources/read", json!({ "uri": "mcp://nothing/a" })),
            ("prompts/get", json!({ "name": tool("greet") })),
            ("completion/complete", completion_params),
            ("logging/setLevel", json!({ "level": "debug" })),
            ("tools/call", build_input_call_params(server, build_elicitation_request("Who?"))),
        ] {
            self.record_request(client, method, params).await;
        }
        let update = json!({ "method": "notifications/resources/updated", "params": { "uri": "note:///open" }, "broadcast": true });
        self.record_tool_call(client, &tool("notify"), update).await;
        self.add_messages(protocol_version, "", [stream.next().await]);
        self.record_request(client, "resources/unsubscribe", json!({ "uri": uri })).await;

        let gate = Gate::closed();
        let handle = self.record_tool_call(client, &tool("sleep"), json!({ "gate": gate })).await;
        gate.release();
        let task: Value = serde_json::from_str(
            &get_result_text(&handle)[get_result_text(&handle).find('{').unwrap()..],
        )
        .unwrap();
        let activating = client.with_path("/mcp/activate");
        for (name, arguments) in [
            ("async_list_pending_tasks", json!({})),
            ("async_get_task_result", task.clone()),
            ("async_cancel_task", task.clone()),
            ("mcp__router__search_and_activate", json!({ "query": "say text back" })),
            ("mcp__router__call_read_only", json!({ "name": tool("count") })),
            ("recommend-mcp-servers", json!({ "query": "weather" })),
            (&tool("activate"), json!({})),
            (&tool("raw"), json!({ "result": { "content": [], "structuredContent": { "a": 1 } } })),
            (&tool("raw"), json!({ "error": -32000 })),
            (&tool("deactivate"), json!({})),
            ("nothing", json!({})),
        ] {
            self.record_tool_call(&activating, name, arguments).await;
        }
        self.record_request(
            client,
            "resources/read",
            json!({ "uri": format!("task://{}", task["taskId"].as_str().unwrap()) }),
        )
        .await;
        self.record_request(client, "resources/list", json!({})).await;
        if protocol_version == "2025-11-25" {
            for final_method in ["tasks/result", "tasks/cancel"] {
                let call = json!({ "name": tool("ask"), "arguments": { "request": build_elicitation_request("Who?"), "ms": 200 }, "task": {} });
                let id = json!({ "taskId": self.record_request(client, "tools/call", call).await["task"]["taskId"] });
                for (method, params) in
                    [("tasks/get", id.clone()), ("tasks/list", json!({})), (final_method, id)]
                {
                    self.record_request(client, method, params).await;
                }
            }
        }
        if protocol_version != "2025-06-18" {
            // The schema of 2025-06-18 has no form for an error without an id.
            self.add_messages(
                protocol_version,
                "",
                [serde_json::from_str(&client.post_body("{").await.1).unwrap()],
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs Python and the reference data"]
async fn every_message_matches_schema_of_its_protocol_version() {
    let servers = [("old", "", "2025-11-25"), ("new", "--modern", "2026-07-28")];
    let table = |(name, protocol_mode, _)| {
        build_fixture_table(
            name,
            &format!("{protocol_mode} --fault library --record ${{config_dir}}/logs/{name}.jsonl"),
        ) + "tools.sleep.promote_after_ms = 50\n"
    };
    let environment = TestEnvironment::new(&servers.map(table).concat()).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let mut transcript = Transcript::default();
    for protocol_version in ["2025-06-18", "2025-11-25", "2026-07-28"] {
        for (server, ..) in servers {
            let key = environment.run_checked_command(&[
                "key",
                "create",
                &format!("{server}-{protocol_version}"),
            ]);
            let client = match protocol_version {
                "2026-07-28" => Client::new(&gateway.url, &key, ProtocolMode::Modern),
                _ => {
                    Client::new(&gateway.url, &key, ProtocolMode::Legacy)
                        .initialize(protocol_version)
                        .await
                }
            };
            transcript
                .record_all_endpoints(
                    &client.with_capabilities(build_input_capabilities()).await,
                    protocol_version,
                    server,
                )
                .await;
        }
    }
    for (server, _, protocol_version) in servers {
        for line in fs::read_to_string(environment.resolve_path(&format!("logs/{server}.jsonl")))
            .unwrap()
            .lines()
        {
            // The gateway tries the handshake of each protocol mode on every server.
            let protocol_version = match () {
                () if line.contains("server/discover") => "2026-07-28",
                () if line.contains(r#""initialize""#) => "2025-11-25",
                () => protocol_version,
            };
            transcript.add_messages(protocol_version, "", [serde_json::from_str(line).unwrap()]);
        }
    }
    assert!(transcript.0.len() > 400);
    fs::write(environment.resolve_path("transcript"), transcript.0.join("\n")).unwrap();
    let mut check = Command::new("python3");
    check
        .arg(format!("{CLIENTS_DIRECTORY}/check_schemas.py"))
        .arg(get_required_env("REFERENCE_DATA") + "/mcp-schema");
    let output = check.arg(environment.resolve_path("transcript")).output().unwrap();
    assert!(output.status.success(), "{}{}", decode_stdout(&output), decode_stderr(&output));
}
