//! The mock server, which is this program with the first argument `fixture`.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use serde_json::json;

use super::process::ChildGuard;

pub struct MockUpstream {
    /// The TOML keys of its transport, which are the same for both gateways.
    pub settings: String,
    pub url: Option<String>,
    _server: Option<ChildGuard>,
}

impl MockUpstream {
    pub fn new_stdio(options: &[&str]) -> Self {
        let executable = std::env::current_exe().unwrap();
        let arguments = [&["fixture"], options].concat();
        let settings = format!("command = {}\nargs = {}", json!(executable), json!(arguments));
        Self { settings, url: None, _server: None }
    }

    pub fn start_http(options: &[&str]) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["fixture", "--http", "0"]).args(options).stdout(Stdio::piped());
        let mut server = ChildGuard(command.spawn().unwrap());
        let port = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let url = format!("http://127.0.0.1:{port}/mcp");
        Self { settings: format!("url = {url:?}"), url: Some(url), _server: Some(server) }
    }

    pub fn build_server_table(&self) -> String {
        self.build_named_server_table("bench")
    }

    pub fn build_named_server_table(&self, name: &str) -> String {
        format!("[servers.{name}]\n{}\n", self.settings)
    }
}
