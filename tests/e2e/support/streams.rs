//! Readers of message streams: server-sent events, and a process's standard output.

use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout},
    time::timeout,
};

use super::{Client, ProtocolMode, TEST_TIMEOUT};

pub struct MessageStream {
    response: reqwest::Response,
    buffer: Vec<u8>,
}

impl MessageStream {
    /// A legacy session's GET stream, or a modern `subscriptions/listen` with this filter.
    pub async fn open(client: &Client, filter: Value) -> Self {
        let request = match client.protocol_mode {
            ProtocolMode::Legacy => client.build_http_request(http::Method::GET),
            ProtocolMode::Modern => {
                client.build_request(77, "subscriptions/listen", json!({ "notifications": filter }))
            }
        };
        let response = request.send().await.unwrap();
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        let mut stream = Self::from_response(response);
        if client.protocol_mode == ProtocolMode::Modern {
            assert_eq!(stream.next().await["method"], "notifications/subscriptions/acknowledged");
        }
        stream
    }

    /// Plain JSON counts as a stream of one message.
    pub fn from_response(response: reqwest::Response) -> Self {
        Self { response, buffer: Vec::new() }
    }

    pub async fn next(&mut self) -> Value {
        self.try_next().await.expect("the stream ended")
    }

    pub async fn try_next(&mut self) -> Option<Value> {
        loop {
            while let Some(end) = self.buffer.iter().position(|byte| *byte == b'\n') {
                let line: Vec<u8> = self.buffer.drain(..=end).collect();
                if let Some(data) = line.strip_prefix(b"data: ") {
                    return Some(serde_json::from_slice(data).unwrap());
                }
            }
            match self.response.chunk().await.unwrap() {
                Some(chunk) => self.buffer.extend(chunk),
                None => return serde_json::from_slice(&std::mem::take(&mut self.buffer)).ok(),
            }
        }
    }

    /// Returns all messages until the end of the stream.
    pub async fn collect_remaining(mut self) -> Vec<Value> {
        let mut messages = Vec::new();
        while let Some(message) = self.try_next().await {
            messages.push(message);
        }
        messages
    }
}

/// A client of a stdio gateway.
pub struct StdioClient {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    pub notifications: Vec<Value>,
}

impl StdioClient {
    pub fn spawn(command: Command) -> Self {
        let mut command = tokio::process::Command::from(command);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        Self {
            lines: BufReader::new(child.stdout.take().unwrap()).lines(),
            child,
            notifications: Vec::new(),
        }
    }

    /// Returns the client and the result of `initialize`.
    pub async fn connect(command: Command) -> (Self, Value) {
        let mut client = Self::spawn(command);
        let initialize_result = client
            .send_request(
                "initialize",
                json!({ "protocolVersion": "2025-11-25", "capabilities": {} }),
            )
            .await;
        client.send_line(json!({ "jsonrpc": "2.0", "method": "notifications/initialized" })).await;
        (client, initialize_result)
    }

    pub async fn send_line(&mut self, line: impl ToString) {
        self.child
            .stdin
            .as_mut()
            .unwrap()
            .write_all((line.to_string() + "\n").as_bytes())
            .await
            .unwrap();
    }

    pub async fn read_message(&mut self) -> Value {
        serde_json::from_str(
            &timeout(TEST_TIMEOUT, self.lines.next_line())
                .await
                .unwrap()
                .unwrap()
                .expect("the process closed its standard output"),
        )
        .unwrap()
    }

    /// Returns the response's `result`, or its `error` if it has none.
    pub async fn send_request(&mut self, method: &str, params: Value) -> Value {
        self.send_line(json!({ "jsonrpc": "2.0", "id": "r", "method": method, "params": params }))
            .await;
        loop {
            match self.read_message().await {
                response if response["id"] == "r" => {
                    return response.get("result").unwrap_or(&response["error"]).clone();
                }
                other => self.notifications.push(other),
            }
        }
    }

    pub async fn call_tool(&mut self, name: &str, arguments: Value) -> Value {
        self.send_request("tools/call", json!({ "name": name, "arguments": arguments })).await
    }

    pub async fn wait_for_notification(&mut self, method: &str) {
        while !self.notifications.iter().any(|notification| notification["method"] == method) {
            let next = self.read_message().await;
            self.notifications.push(next);
        }
    }

    /// Closes the process's standard input, and returns whether it exited successfully.
    pub async fn close(mut self) -> bool {
        timeout(TEST_TIMEOUT, self.child.wait()).await.unwrap().unwrap().success()
    }
}
