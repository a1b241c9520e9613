//! Runs Python in a sandboxed server, and opens the listeners that it connects to.

use std::net::TcpListener;

use serde_json::{Value, json};

use crate::support::*;

/// A `[servers.<name>]` table for `tests/fixture/python_server.py`. More keys may follow it.
pub fn build_python_table(name: &str, extra_args: &[&str]) -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixture/python_server.py");
    let script = std::fs::canonicalize(script).unwrap();
    let args = [&[script.to_str().unwrap()], extra_args].concat();
    format!("\n[servers.{name}]\ncommand = \"/usr/bin/python3\"\nargs = {args:?}\n")
}

/// A listener on loopback. The kernel completes connections to it, and queues them.
pub struct TestListener {
    pub socket: TcpListener,
    pub port: u16,
}

impl TestListener {
    pub fn bind() -> Self {
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        socket.set_nonblocking(true).unwrap();
        Self { port: socket.local_addr().unwrap().port(), socket }
    }

    /// Counts the connections since the previous call.
    pub fn count_connections(&self) -> usize {
        self.socket.incoming().map_while(Result::ok).count()
    }
}

impl Client {
    /// Asserts success, and returns the value of the last expression.
    pub async fn run_python(&self, server: &str, code: &str) -> String {
        self.call_tool_text(&format!("{server}__run"), json!({ "code": code })).await
    }

    /// Returns the name of the error, or "ok".
    pub async fn try_connect(&self, server: &str, host: &str, port: u16) -> String {
        let code = format!("get_errno(socket.create_connection, ('{host}', {port}))");
        self.run_python(server, &code).await
    }

    /// Asserts that the call fails, and returns all text of its result.
    pub async fn get_failure_text(&self, tool: &str, arguments: Value) -> String {
        let arguments =
            json!({ "name": format!("mcp__{tool}"), "arguments": arguments, "sync": true });
        let result = self.call_tool("mcp__router__call_tool", arguments).await;
        assert_eq!(result["isError"], true, "{result}");
        result["content"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|block| block["text"].as_str())
            .collect()
    }
}

pub async fn connect_user(environment: &TestEnvironment, gateway: &Gateway, name: &str) -> Client {
    gateway.connect_with_key(&environment.run_checked_command(&["key", "create", name])).await
}
