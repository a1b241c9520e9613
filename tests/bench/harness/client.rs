//! A minimal MCP client for either protocol mode, with its own connection and session.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use bytes::{Buf, Bytes, buf::Chain};
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::Incoming,
    client::conn::http1::{SendRequest, handshake},
};
use hyper_util::rt::TokioIo;
use memchr::memmem;
use serde_json::{Value, json};

use super::stdio::StdioConnection;

const CALL_TOOL_NAME: &str = "mcp__router__call_tool";
const MODERN_META: &str = r#""io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{},"io.modelcontextprotocol/clientInfo":{"name":"bench","version":"1"}"#;

/// How clients reach a gateway, and the mock's `echo` tool behind it.
#[derive(Clone, Default)]
pub struct ClientEndpoint {
    pub port: u16,
    pub path: &'static str,
    pub key: String,
    /// Replaces `port`, `path` and `key`.
    pub pipe: Option<Arc<StdioConnection>>,
    pub is_modern: bool,
    pub requests_progress: bool,
    pub echo_route: ToolRoute,
}

#[derive(Clone, Copy, Default)]
pub enum ToolRoute {
    #[default]
    ViaCallTool,
    Direct(&'static str),
}

pub struct Client {
    pub endpoint: ClientEndpoint,
    transport: ClientTransport,
    headers: HeaderMap,
}

/// A prefix, a payload and a suffix, so that a large payload is not copied.
type RequestBody = Full<Chain<Chain<Bytes, Bytes>, Bytes>>;

enum ClientTransport {
    Http(SendRequest<RequestBody>),
    Pipe(Arc<StdioConnection>),
}

fn build_body([start, middle, end]: [Bytes; 3]) -> RequestBody {
    Full::new(start.chain(middle).chain(end))
}

impl Client {
    pub async fn connect(endpoint: &ClientEndpoint) -> Self {
        let transport = match &endpoint.pipe {
            Some(pipe) => ClientTransport::Pipe(pipe.clone()),
            None => {
                let stream =
                    tokio::net::TcpStream::connect(("127.0.0.1", endpoint.port)).await.unwrap();
                stream.set_nodelay(true).unwrap();
                let (sender, connection) = handshake(TokioIo::new(stream)).await.unwrap();
                tokio::spawn(connection);
                ClientTransport::Http(sender)
            }
        };
        let mut client = Self { endpoint: endpoint.clone(), transport, headers: HeaderMap::new() };
        client.set_header("host", &format!("127.0.0.1:{}", endpoint.port));
        client.set_header("authorization", &format!("Bearer {}", endpoint.key));
        client.set_header("content-type", "application/json");
        client.set_header("accept", "application/json, text/event-stream");
        client.set_header(
            "mcp-protocol-version",
            if endpoint.is_modern { "2026-07-28" } else { "2025-11-25" },
        );
        if !endpoint.is_modern {
            let info = json!({ "name": "bench", "version": "1" });
            let initialize_params =
                json!({ "protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": info });
            client.send_request("initialize", initialize_params).await;
            let done = r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#;
            client.send_message(None, [done.into(), Bytes::new(), Bytes::new()]).await;
        }
        client
    }

    pub fn get_headers(&self) -> &HeaderMap {
        &self.headers
    }

    fn set_header(&mut self, name: &'static str, value: &str) {
        self.headers.insert(name, HeaderValue::from_str(value).unwrap());
    }

    /// A new id, and a request up to the members of its params.
    fn build_request_prefix(&mut self, method: &str, name: Option<&str>) -> (u64, String) {
        // Clients on one pipe must not share an id.
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let mut text = format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"{method}","params":{{"#);
        if self.endpoint.is_modern {
            self.set_header("mcp-method", method);
            self.set_header("mcp-name", name.unwrap_or_default());
            text.extend([r#""_meta":{"#, MODERN_META, "},"]);
        } else if self.endpoint.requests_progress {
            text += r#""_meta":{"progressToken":1},"#;
        }
        (id, text)
    }

    /// The result. Any error fails the benchmark.
    pub async fn send_request(&mut self, method: &str, params: Value) -> Value {
        let (id, start) = self.build_request_prefix(method, params["name"].as_str());
        let text = match &params.to_string()[1..] {
            "}" => format!("{}}}}}", start.trim_end_matches(',')),
            members => format!("{start}{members}}}"),
        };
        let reply = self.send_message(Some(id), [text.into(), Bytes::new(), Bytes::new()]).await;
        let mut reply: Value = serde_json::from_slice(&reply).unwrap();
        assert!(reply["id"] == id && reply["result"].is_object(), "{method}: {reply}");
        reply["result"].take()
    }

    pub async fn call_tool(&mut self, name: &str, arguments: Value) -> Value {
        self.send_request("tools/call", json!({ "name": name, "arguments": arguments })).await
    }

    /// `name` is a server's and its tool's.
    pub async fn call_via_router(&mut self, name: &str, arguments: Value) -> Value {
        self.call_tool(
            CALL_TOOL_NAME,
            json!({ "name": format!("mcp__{name}"), "arguments": arguments }),
        )
        .await
    }

    pub async fn search_tools(&mut self, query: &str) -> Value {
        let result =
            self.call_tool("mcp__router__search_and_activate", json!({ "query": query })).await;
        serde_json::from_str(get_result_text(&result)).unwrap()
    }

    pub async fn get_task_result(&mut self, id: &str) -> Value {
        self.call_tool("async_get_task_result", json!({ "taskId": id })).await
    }

    /// Calls `echo` with the JSON that `start` and `rest` make together. Gives the id and the
    /// reply.
    pub async fn call_echo(&mut self, start: &str, rest: Bytes) -> (u64, Bytes) {
        let (name, inner, end) = match self.endpoint.echo_route {
            ToolRoute::ViaCallTool => {
                (CALL_TOOL_NAME, r#"{"name":"mcp__bench__echo","arguments":"#, "}}}}")
            }
            ToolRoute::Direct(name) => (name, "", "}}}"),
        };
        let (id, mut text) = self.build_request_prefix("tools/call", Some(name));
        let report = if self.endpoint.requests_progress { r#""report":true,"# } else { "" };
        text.extend([
            r#""name":""#,
            name,
            r#"","arguments":"#,
            inner,
            "{",
            report,
            r#""text":"#,
            start,
        ]);
        (id, self.send_message(Some(id), [text.into(), rest, end.into()]).await)
    }

    /// The session's own stream, which stays open until it is dropped.
    pub async fn open_session_stream(mut self) -> Response<Incoming> {
        self.send_http_request(
            Request::get(self.endpoint.path).body(build_body(Default::default())).unwrap(),
        )
        .await
    }

    async fn send_http_request(&mut self, mut request: Request<RequestBody>) -> Response<Incoming> {
        let ClientTransport::Http(sender) = &mut self.transport else {
            panic!("this request requires the HTTP transport")
        };
        request.headers_mut().clone_from(&self.headers);
        sender.ready().await.unwrap();
        let response = sender.send_request(request).await.unwrap();
        assert!(response.status().is_success(), "{}", response.status());
        if let Some(session) = response.headers().get("mcp-session-id") {
            self.headers.insert("mcp-session-id", session.clone());
        }
        response
    }

    /// The response's JSON, whether it came plain or as the last event of a stream.
    async fn send_message(&mut self, id: Option<u64>, message: [Bytes; 3]) -> Bytes {
        if let ClientTransport::Pipe(pipe) = &self.transport {
            return pipe.send_message(id, &message.each_ref().map(|part| &part[..])).await;
        }
        let response = self
            .send_http_request(Request::post(self.endpoint.path).body(build_body(message)).unwrap())
            .await;
        let reply = response.collect().await.unwrap().to_bytes();
        match reply.first() {
            None | Some(b'{') => reply,
            _ => {
                let start = memmem::find_iter(&reply, "data:").last().unwrap() + "data:".len();
                reply.slice(start..start + memchr::memchr(b'\n', &reply[start..]).unwrap())
            }
        }
    }
}

pub fn get_result_text(result: &Value) -> &str {
    result["content"][0]["text"].as_str().unwrap_or_else(|| panic!("{result}"))
}

/// The task's id, if the result is a handle.
pub fn get_task_id(result: &Value) -> Option<String> {
    Some(result["content"][1]["uri"].as_str()?.strip_prefix("task://")?.into())
}
