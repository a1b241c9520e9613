//! A minimal MCP client that sends arbitrary messages and returns responses unchanged.

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use http::HeaderMap;
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use super::{Gate, MessageStream};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProtocolMode {
    Legacy,
    Modern,
}

impl ProtocolMode {
    pub const ALL: [Self; 2] = [Self::Legacy, Self::Modern];
}

#[derive(Clone)]
pub struct Client {
    pub url: String,
    pub protocol_mode: ProtocolMode,
    pub headers: HeaderMap,
    /// The capabilities that it declares in `initialize`, or in each modern request.
    pub capabilities: Value,
    next_id: Arc<AtomicU64>,
}

/// It has no connection pool, because each test has its own runtime.
pub static HTTP_CLIENT: LazyLock<reqwest::Client> = LazyLock::new(|| {
    reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .pool_max_idle_per_host(0)
        .timeout(super::TEST_TIMEOUT)
        .build()
        .unwrap()
});

impl Client {
    /// Creates a client without a handshake.
    pub fn new(url: &str, key: &str, protocol_mode: ProtocolMode) -> Self {
        let version =
            if protocol_mode == ProtocolMode::Modern { "2026-07-28" } else { "2025-11-25" };
        let client = Self {
            url: url.into(),
            protocol_mode,
            headers: HeaderMap::new(),
            capabilities: json!({}),
            next_id: Arc::default(),
        };
        client
            .with_header("authorization", &format!("Bearer {key}"))
            .with_header("content-type", "application/json")
            .with_header("accept", "application/json, text/event-stream")
            .with_header("mcp-protocol-version", version)
    }

    pub async fn connect(url: &str, key: &str, protocol_mode: ProtocolMode) -> Self {
        let client = Self::new(url, key, protocol_mode);
        if protocol_mode == ProtocolMode::Modern {
            client
        } else {
            client.initialize("2025-11-25").await
        }
    }

    pub async fn initialize(self, version: &str) -> Self {
        let initialize_params = json!({ "protocolVersion": version, "capabilities": self.capabilities, "clientInfo": { "name": "test", "version": "1" } });
        let response = self.build_request(0, "initialize", initialize_params).send().await.unwrap();
        assert_eq!(response.status(), 200);
        self.with_header("mcp-session-id", response.headers()["mcp-session-id"].to_str().unwrap())
            .with_header("mcp-protocol-version", version)
    }

    pub fn with_header(&self, header: &'static str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.insert(header, value.parse().unwrap());
        client
    }

    pub fn build_http_request(&self, method: http::Method) -> RequestBuilder {
        HTTP_CLIENT.request(method, &self.url).headers(self.headers.clone())
    }

    /// Posts `body` unchanged, and returns the response's status and body.
    pub async fn post_body(&self, body: impl Into<reqwest::Body>) -> (u16, String) {
        let response = self.build_http_request(http::Method::POST).body(body).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    pub fn build_request(&self, id: u64, method: &str, mut params: Value) -> RequestBuilder {
        let mut request = self.build_http_request(http::Method::POST);
        if self.protocol_mode == ProtocolMode::Modern {
            params["_meta"]["io.modelcontextprotocol/protocolVersion"] = "2026-07-28".into();
            params["_meta"]["io.modelcontextprotocol/clientCapabilities"] =
                self.capabilities.clone();
            request = request.header("mcp-method", method);
            if let Some(name) =
                ["name", "uri", "taskId"].iter().find_map(|key| params[key].as_str())
            {
                request = request.header("mcp-name", name);
            }
        }
        request.body(
            json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params }).to_string(),
        )
    }

    /// Returns the notifications of the request, followed by its response.
    pub async fn collect_messages(&self, method: &str, params: Value) -> Vec<Value> {
        let id = self.next_id.fetch_add(1, Relaxed) + 1;
        let body =
            self.build_request(id, method, params).send().await.unwrap().text().await.unwrap();
        let texts = body.lines().filter_map(|line| {
            line.strip_prefix("data: ").or(line.starts_with('{').then_some(line))
        });
        let messages: Vec<Value> = texts.map(|text| serde_json::from_str(text).unwrap()).collect();
        assert_eq!(
            messages.last().map(|response| &response["id"]),
            Some(&id.into()),
            "{body:.500}"
        );
        messages
    }

    /// Returns a client of the same user and protocol mode that declares `capabilities`.
    pub async fn with_capabilities(&self, capabilities: Value) -> Self {
        let client = Self { capabilities, ..self.clone() };
        let version = self.headers["mcp-protocol-version"].to_str().unwrap();
        if self.protocol_mode == ProtocolMode::Modern {
            client
        } else {
            client.initialize(version).await
        }
    }

    /// Sends `input_response` for each input request. Returns all received messages, response last.
    pub async fn send_with_input_response(
        &self,
        method: &str,
        mut params: Value,
        input_response: &Value,
    ) -> Vec<Value> {
        let mut messages = Vec::new();
        if self.protocol_mode == ProtocolMode::Legacy {
            let mut stream = MessageStream::from_response(
                self.build_request(1, method, params).send().await.unwrap(),
            );
            while let Some(message) = stream.try_next().await {
                if message["method"].is_string() && !message["id"].is_null() {
                    let reply =
                        json!({ "jsonrpc": "2.0", "id": message["id"], "result": input_response });
                    assert_eq!(self.post_body(reply.to_string()).await.0, 202);
                }
                messages.push(message);
            }
            return messages;
        }
        loop {
            messages.extend(self.collect_messages(method, params.clone()).await);
            let result = &messages.last().unwrap()["result"];
            let Some(input_requests) = result["inputRequests"].as_object() else { return messages };
            params["inputResponses"] =
                input_requests.keys().map(|key| (key, input_response.clone())).collect();
            params["requestState"] = result["requestState"].clone();
        }
    }

    pub async fn send_request(&self, method: &str, params: Value) -> Value {
        self.collect_messages(method, params).await.pop().unwrap()
    }

    pub async fn request_result(&self, method: &str, params: Value) -> Value {
        let mut response = self.send_request(method, params).await;
        assert!(response["error"].is_null(), "{response}");
        response["result"].take()
    }

    pub async fn send_notification(&self, method: &str, params: Value) {
        let (status, body) = self
            .post_body(json!({ "jsonrpc": "2.0", "method": method, "params": params }).to_string())
            .await;
        assert_eq!(status, 202, "{body}");
    }

    /// Returns a client of the same session for the endpoint `path`.
    pub fn with_path(&self, path: &str) -> Self {
        Self {
            url: format!(
                "{}{path}",
                self.url.split_inclusive('/').take(3).collect::<String>().trim_end_matches('/')
            ),
            ..self.clone()
        }
    }

    pub fn with_tasks_extension(self) -> Self {
        Self {
            capabilities: json!({ "extensions": { "io.modelcontextprotocol/tasks": {} } }),
            ..self
        }
    }

    pub async fn is_tool_listed(&self, tool: &str) -> bool {
        self.list_tool_names().await.iter().any(|name| name == tool)
    }

    pub async fn list_tool_names(&self) -> Vec<String> {
        let list = self.request_result("tools/list", json!({})).await;
        list["tools"]
            .as_array()
            .unwrap()
            .iter()
            .map(|tool| tool["name"].as_str().unwrap().into())
            .collect()
    }

    /// Calls the tool `name` directly.
    pub async fn call_tool(&self, name: &str, arguments: Value) -> Value {
        self.request_result("tools/call", json!({ "name": name, "arguments": arguments })).await
    }

    /// Calls `mcp__<name>` through `call_tool`, as a model does.
    pub async fn call_via_router(&self, name: &str, arguments: Value) -> Value {
        self.call_tool(
            "mcp__router__call_tool",
            json!({ "name": format!("mcp__{name}"), "arguments": arguments }),
        )
        .await
    }

    /// Calls a tool with `sync`, asserts success, and returns the result's text.
    pub async fn call_tool_text(&self, name: &str, arguments: Value) -> String {
        let router_arguments =
            json!({ "name": format!("mcp__{name}"), "arguments": arguments, "sync": true });
        let result = self.call_tool("mcp__router__call_tool", router_arguments).await;
        assert_ne!(result["isError"], true, "{result}");
        get_result_text(&result).into()
    }

    pub async fn get_process_info(&self, server: &str) -> Value {
        serde_json::from_str(&self.call_tool_text(&format!("{server}__whoami"), json!({})).await)
            .unwrap()
    }

    pub async fn get_server_pid(&self, server: &str) -> u64 {
        self.get_process_info(server).await["pid"].as_u64().unwrap()
    }

    pub async fn search_tools(&self, arguments: Value) -> Value {
        let result = self.call_tool("mcp__router__search_and_activate", arguments).await;
        serde_json::from_str(get_result_text(&result)).unwrap_or_else(|_| panic!("{result}"))
    }

    /// Calls a slow tool, and returns the id from its handle.
    pub async fn start_task(&self, name: &str, arguments: Value) -> String {
        let handle = self.call_via_router(name, arguments).await;
        let arguments =
            get_result_text(&handle).find('{').unwrap_or_else(|| panic!("no handle: {handle}"));
        serde_json::from_str::<Value>(&get_result_text(&handle)[arguments..]).unwrap()["taskId"]
            .as_str()
            .unwrap()
            .into()
    }

    /// Blocks a call until the gateway has promoted it, then releases it. Returns the task id.
    pub async fn call_as_task(&self, name: &str, mut arguments: Value) -> String {
        let gate = Gate::closed();
        arguments["gate"] = json!(gate);
        let task_id = self.start_task(name, arguments).await;
        gate.release();
        task_id
    }

    pub async fn get_task_result(&self, id: &str) -> Value {
        self.call_tool("async_get_task_result", json!({ "taskId": id })).await
    }
}

pub fn get_result_text(result: &Value) -> &str {
    result["content"][0]["text"].as_str().unwrap_or_else(|| panic!("no text in {result}"))
}
