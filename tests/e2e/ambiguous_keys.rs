//! Duplicates and case variants of the keys that authorization depends on.

use serde_json::json;

use crate::support::*;

/// Each is a method and its `params`.
const AMBIGUOUS_REQUESTS: &[(&str, &str)] = &[
    ("tools/call", r#"{"name":"echo","Name":"shell"}"#),
    ("tools/call", r#"{"name":"shell","n\u0061me":"echo"}"#),
    ("tools/call", r#"{"name":"echo","arguments":{},"argument\u017f":{}}"#),
    ("tools/call", r#"{"name":"echo","Task":{}}"#),
    ("tools/call", r#"{"name":"echo","_Meta":{"progressToken":1}}"#),
    ("tools/call", r#"{"name":"echo","_meta":{"progressTo\u212aen":1}}"#),
    ("tools/call", r#"{"name":"echo","_meta":{"progressToken":1,"\ud800":0}}"#),
    ("tools/call", r#"{"name":"echo"},"Params":{"name":"shell"}"#),
    ("tools/call", r#"{"name":"echo"},"method":"tools/list""#),
    ("Tools/Call", r#"{"name":"shell"}"#),
    ("prompts/get", r#"{"name":"greet","NAME":"secret"}"#),
    ("resources/read", r#"{"uri":"note:///open","URI":"note:///secret"}"#),
    ("resources/subscribe", r#"{"uri":"note:///secret","uri":"note:///open"}"#),
    ("completion/complete", r#"{"ref":{"type":"ref/prompt","name":"greet"},"Ref":{}}"#),
    ("completion/complete", r#"{"ref":{"type":"ref/prompt","name":"greet","Name":"secret"}}"#),
    ("subscriptions/listen", r#"{"notifications":{"ResourceSubscriptions":["note:///secret"]}}"#),
    ("tasks/get", r#"{"taskId":"a","taskID":"b"}"#),
    ("custom/echo", r#"{"_meta":{"io.modelcontextprotocol/ClientInfo":{}}}"#),
];

fn format_request(method: &str, params: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":1,"method":"{method}","params":{params}}}"#)
}

#[tokio::test]
async fn ambiguous_keys_are_rejected_on_each_method_and_transport() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "--fault library")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let (mut stdio_client, _) = StdioClient::connect(environment.build_command(&["stdio"])).await;
    for (method, params) in AMBIGUOUS_REQUESTS {
        let request = format_request(method, params);
        let (status, body) = client.with_path("/servers/mock/mcp").post_body(request.clone()).await;
        assert_eq!(status, 400, "{request}: {body}");
        assert_eq!(client.post_body(request.clone()).await, (400, body.clone()));
        stdio_client.send_line(request).await;
        assert_eq!(stdio_client.read_message().await.to_string(), body);
    }
    assert!(environment.read_events("mock", "call").is_empty());
}

#[tokio::test]
async fn ambiguity_check_covers_only_arguments_read_by_gateway() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "--fault library")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let call_tool = async |name: &str, arguments: &str| {
        let params = format!(r#"{{"name":"{name}","arguments":{arguments}}}"#);
        client.post_body(format_request("tools/call", &params)).await.1
    };
    for (name, arguments) in [
        ("mcp__router__call_tool", r#"{"name":"mcp__mock__shell","name":"mcp__mock__echo"}"#),
        ("mcp__router__call_read_only", r#"{"name":"mcp__mock__echo","Name":"mcp__mock__shell"}"#),
        ("mcp__mock__inspect", r#"{"region":"eu","Region":"us"}"#),
        ("mcp__router__call_tool", r#"{"name":"mcp__mock__inspect","arguments":{"REGION":"us"}}"#),
        ("async_cancel_task", r#"{"taskId":"a","taskId":"b"}"#),
    ] {
        assert_contains(call_tool(name, arguments).await, "In `arguments`, the key");
    }
    assert!(environment.read_events("mock", "call").is_empty());

    let arguments = r#"{"name":1,"Name":2,"uri":3,"uri":4,"region":"eu"}"#;
    let response = call_tool("mcp__mock__inspect", arguments).await;
    assert_contains(response, &arguments.replace('"', "\\\""));
    let params = json!({ "say": "hi", "Name": 1, "URI": 2 });
    assert_eq!(
        client.with_path("/servers/mock/mcp").request_result("custom/echo", params).await["echoed"],
        "hi"
    );
}

#[tokio::test]
async fn duplicate_mirrored_header_is_rejected() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let request = client.build_request(1, "tools/call", json!({ "name": "mcp__mock__echo" }));
    let response = request.header("mcp-name", "mcp__mock__shell").send().await.unwrap();
    assert_eq!(response.status(), 400);
    assert_contains(response.text().await.unwrap(), "`mcp-name` is repeated");
}
