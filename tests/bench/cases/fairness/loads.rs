//! The heaviest load that the default limits permit, for each method and built-in tool.

use http::HeaderMap;
use serde_json::{Value, json};

use crate::harness::{Client, get_task_id};

/// Replaced in each request by a new number, which defeats caches.
pub const COUNTER_PLACEHOLDER: &str = "{counter}";
/// Replaced by the id of a task whose result has `LARGE_BYTES`.
const TASK_PLACEHOLDER: &str = "{task}";
/// Replaced by the id of a stored result of `LARGE_BYTES`.
const RESULT_PLACEHOLDER: &str = "{result}";
/// Replaced, with its quotes, by an array of small objects, which is the slowest JSON to scan.
const RECORDS_PLACEHOLDER: &str = "{records}";

/// Just under `max_message_bytes`.
const LARGE_BYTES: usize = 31 << 20;
/// Just under the size from which a request leaves the relay thread.
const INLINE_BYTES: usize = 15 << 10;
/// `limits.concurrent_calls`.
const CONNECTION_COUNT: usize = 256;
/// The mock holds each result until the gateway reads it, and this many need over 1 GiB.
const LARGE_RESULT_COUNT: usize = 40;

pub struct Load {
    pub name: &'static str,
    pub path: &'static str,
    pub connection_count: usize,
    pub reads_responses: bool,
    message: Value,
    records_bytes: usize,
    protocol_version: &'static str,
}

impl Load {
    fn from_request(name: &'static str, method: &str, params: Value) -> Self {
        Self {
            name,
            path: "/mcp",
            connection_count: CONNECTION_COUNT,
            reads_responses: true,
            message: json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }),
            records_bytes: LARGE_BYTES,
            protocol_version: "2025-11-25",
        }
    }

    fn from_method(method: &'static str, params: Value) -> Self {
        Self::from_request(method, method, params)
    }

    fn from_call(name: &'static str, tool: &str, arguments: Value) -> Self {
        Self::from_request(name, "tools/call", json!({ "name": tool, "arguments": arguments }))
    }

    fn from_tool(tool: &'static str, arguments: Value) -> Self {
        Self::from_call(tool, tool, arguments)
    }

    /// Creates what the message refers to, as the user of `client`.
    pub async fn build_body(&self, client: &mut Client) -> String {
        let mut body = self.message.to_string();
        if body.contains(TASK_PLACEHOLDER) {
            let arguments = json!({ "bytes": LARGE_BYTES, "ms": 100 });
            let handle = client.call_via_router("bench_tasks__fill", arguments).await;
            let task_id = get_task_id(&handle).unwrap();
            client.get_task_result(&task_id).await;
            body = body.replace(TASK_PLACEHOLDER, &task_id);
        }
        if body.contains(RESULT_PLACEHOLDER) {
            let arguments = json!({ "bytes": LARGE_BYTES });
            let preview = client.call_tool("mcp__bench__fill", arguments).await;
            let result_id = preview["_meta"]["gateway/resultId"].as_str().unwrap();
            body = body.replace(RESULT_PLACEHOLDER, result_id);
        }
        let record = r#"{"a":1,"b":"c"},"#;
        let records = record.repeat(self.records_bytes / record.len());
        body.replace(&format!("\"{RECORDS_PLACEHOLDER}\""), &format!("[{records}0]"))
    }

    pub fn build_headers(&self, session_headers: &HeaderMap) -> HeaderMap {
        let mut headers = session_headers.clone();
        // A session would impose its own version.
        headers.remove("mcp-session-id");
        headers.insert("mcp-protocol-version", self.protocol_version.parse().unwrap());
        if let Some(method) = self.message["method"].as_str() {
            headers.insert("mcp-method", method.parse().unwrap());
        }
        headers
    }
}

pub fn list_loads() -> Vec<Load> {
    [list_call_loads(), list_method_loads(), list_task_loads(), list_builtin_tool_loads()]
        .into_iter()
        .flatten()
        .collect()
}

fn list_call_loads() -> Vec<Load> {
    let build_echo = |name, text: &str| {
        let call =
            json!({ "name": "mcp__bench__echo", "arguments": { "text": text }, "sync": true });
        Load::from_call(name, "mcp__router__call_tool", call)
    };
    let build_fill = |name, tool| Load {
        connection_count: LARGE_RESULT_COUNT,
        ..Load::from_call(name, tool, json!({ "bytes": LARGE_BYTES }))
    };
    let small_call = build_echo("", "hi").message;
    vec![
        Load { connection_count: 1024, ..build_echo("Small calls, 1,024 connections", "hi") },
        Load {
            records_bytes: INLINE_BYTES,
            connection_count: 1024,
            ..build_echo("Calls of 15 KiB, 1,024 connections", RECORDS_PLACEHOLDER)
        },
        build_echo("Calls of 31 MiB", RECORDS_PLACEHOLDER),
        Load { path: "/mcp/direct", ..build_fill("Results of 31 MiB", "mcp__bench__fill") },
        build_fill("Previews of 31 MiB", "mcp__bench__fill"),
        Load {
            path: "/mcp/direct",
            reads_responses: false,
            ..build_fill("Unread results of 31 MiB", "mcp__bench__fill")
        },
        build_fill("Tasks with results of 31 MiB", "mcp__bench_tasks__fill"),
        Load {
            message: vec![small_call; 100].into(),
            protocol_version: "2025-03-26",
            ..build_echo("Batches of 100 calls", "")
        },
        Load::from_call("Unknown tools", &"mcp__bench_catalog__x".repeat(40), json!({})),
        Load::from_tool("mcp__bench__activate", json!({})),
    ]
}

fn list_method_loads() -> Vec<Load> {
    let padding = json!({ "padding": RECORDS_PLACEHOLDER });
    let reference = json!({ "type": "ref/prompt", "name": "mcp__bench__greet" });
    let modern_meta = json!({
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    });
    let notification =
        json!({ "jsonrpc": "2.0", "method": "notifications/other", "params": padding });
    let listen = json!({ "notifications": { "toolsListChanged": true }, "_meta": modern_meta });
    vec![
        Load::from_method("ping", padding.clone()),
        Load::from_method("initialize", json!({ "protocolVersion": "2025-11-25" })),
        Load { message: notification, ..Load::from_method("Notifications", Value::Null) },
        Load { path: "/mcp/direct", ..Load::from_method("tools/list", json!({})) },
        Load::from_method("prompts/list", json!({})),
        Load::from_method("resources/list", json!({})),
        Load::from_method(
            "prompts/get",
            json!({ "name": reference["name"], "arguments": padding }),
        ),
        Load::from_method("completion/complete", json!({ "ref": reference, "argument": padding })),
        Load::from_method("logging/setLevel", json!({ "level": "debug" })),
        Load {
            path: "/mcp/direct",
            connection_count: 10_000,
            protocol_version: "2026-07-28",
            ..Load::from_method("subscriptions/listen", listen)
        },
    ]
}

fn list_task_loads() -> Vec<Load> {
    let task = json!({ "taskId": TASK_PLACEHOLDER });
    let resource = json!({ "uri": format!("task://{TASK_PLACEHOLDER}") });
    vec![
        Load::from_method("tasks/get", task.clone()),
        Load::from_method("tasks/result", task.clone()),
        Load::from_method("tasks/list", json!({})),
        Load::from_method("resources/read", resource),
        Load::from_tool(
            "async_get_task_result",
            json!({ "taskId": TASK_PLACEHOLDER, "full": true }),
        ),
        Load::from_tool("async_cancel_task", task),
        Load::from_tool("async_list_pending_tasks", json!({})),
    ]
}

fn list_builtin_tool_loads() -> Vec<Load> {
    let build_query = |bytes: usize| {
        let words = (0..).map(|index| format!("please find the open ticket{index} "));
        let text: String = words.take(bytes / 32).collect();
        format!("{COUNTER_PLACEHOLDER} {text}")
    };
    vec![
        Load::from_tool(
            "mcp__router__search_and_activate",
            json!({ "query": build_query(250 << 10), "limit": 50 }),
        ),
        Load::from_tool(
            "recommend-mcp-servers",
            json!({ "taskDescription": build_query(15 << 10) }),
        ),
        Load::from_tool(
            "mcp__router__read_result",
            json!({ "resultId": RESULT_PLACEHOLDER, "grep": r"x\w*y" }),
        ),
        Load::from_tool("mcp__router__run_script", json!({ "code": "for (;;) {}" })),
        Load::from_tool("install-mcp-server", json!({ "mcpName": "x".repeat(1000) })),
    ]
}
