//! Shared test support: a gateway in a temporary directory, an MCP client and the mock upstream.

mod browser;
mod client;
mod environment;
mod gate;
mod mock_service;
mod nginx;
mod oauth_server;
mod streams;
mod tls;

use std::{
    io::{BufRead, BufReader},
    net::SocketAddr,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

pub use browser::{Browser, Page};
pub use client::{Client, HTTP_CLIENT, ProtocolMode, get_result_text};
pub use environment::{
    Gateway, TestEnvironment, WORKER_THREADS_VARIABLE, decode_stderr, decode_stdout,
};
pub use gate::Gate;
pub use mock_service::*;
pub use nginx::Nginx;
pub use oauth_server::MockOAuthServer;
use rustix::process::{Pid, Signal, kill_process};
pub use streams::{MessageStream, StdioClient};
pub use tls::{create_tls_acceptor, start_tls_proxy};

/// Limits how long a failing test waits. No test asserts on speed.
const TEST_TIMEOUT: Duration = Duration::from_mins(1);

pub fn get_fixture_binary_path() -> PathBuf {
    let path = Path::new(env!("CARGO_BIN_EXE_gateway")).with_file_name("examples").join("fixture");
    assert!(path.exists(), "build the mock first: cargo build --example fixture");
    path
}

/// A `[servers.<name>]` table that runs the mock, logging to `<name>.log`. More keys may follow it.
pub fn build_fixture_table(name: &str, options: &str) -> String {
    let log = format!("${{config_dir}}/logs/{name}.log");
    let args: Vec<_> = ["--log", &log].into_iter().chain(options.split_whitespace()).collect();
    format!(
        "\n[servers.{name}]\ncommand = {:?}\nargs = {args:?}\nwrite_paths = [\"logs\"]\n",
        get_fixture_binary_path()
    )
}

/// The mock as an HTTP server, logging to `<name>.log`.
pub struct HttpFixture {
    pub port: u16,
    _process: ChildGuard,
}

impl HttpFixture {
    pub fn start(environment: &TestEnvironment, name: &str, port: u16, options: &str) -> Self {
        let mut command = Command::new(get_fixture_binary_path());
        command
            .args(["--http", &port.to_string(), "--log"])
            .arg(environment.resolve_path(&format!("logs/{name}.log")));
        Self::from_command(command.args(options.split_whitespace()))
    }

    /// Starts a server that prints its port as its first line of output.
    pub fn from_command(command: &mut Command) -> Self {
        let mut process = ChildGuard(command.stdout(Stdio::piped()).spawn().unwrap());
        let port =
            BufReader::new(process.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        Self { port: port.parse().unwrap(), _process: process }
    }

    pub fn build_server_table(&self, name: &str) -> String {
        format!("\n[servers.{name}]\nurl = \"http://127.0.0.1:{}/mcp\"\n", self.port)
    }
}

/// Killed when dropped.
pub struct ChildGuard(pub Child);

impl ChildGuard {
    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A zombie process counts as exited.
pub fn is_alive(pid: u64) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// A loopback port that is bound but not listening. It refuses connections, and the kernel assigns
/// it to no other test. A program that sets `SO_REUSEADDR` can still listen on it.
pub struct ReservedPort {
    pub address: SocketAddr,
    _socket: tokio::net::TcpSocket,
}

pub fn reserve_port() -> ReservedPort {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    ReservedPort { address: socket.local_addr().unwrap(), _socket: socket }
}

pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let started_at = Instant::now();
    while !condition().await {
        assert!(started_at.elapsed() < TEST_TIMEOUT, "timed out waiting until {description}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Waits for a change that each replica applies separately. nginx alternates between the two, so
/// two consecutive successes cover both.
pub async fn wait_until_all_replicas(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    wait_until(description, async || condition().await && condition().await).await;
}

#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, expected: &str) {
    assert!(text.as_ref().contains(expected), "{expected:?} is not in:\n{:.4000}", text.as_ref());
}
