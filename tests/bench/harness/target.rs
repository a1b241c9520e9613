//! A gateway under measurement, in a directory of its own.

use std::{
    fs,
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{
    Browser, ClientEndpoint, MockUpstream, ToolRoute, process::ChildGuard, stdio::StdioConnection,
};

const ADMIN_KEY: &str = "benchmark-key-0123456789";
const ACCESS_RULES_CONFIG: &str =
    "[groups.team]\nallow = ['bench*/*']\ndeny = ['*/shell', '*/*delete*']\n";
/// Defaults for settings that a benchmark omits. Without embeddings, nothing is downloaded.
const DEFAULT_SETTINGS: [(&str, &str); 3] = [
    ("data_dir", "'data'"),
    ("limits.calls_per_second", "10000000"),
    ("search.embeddings", "false"),
];
const GATEWAY_BINARY: &str = env!("CARGO_BIN_EXE_gateway");

pub struct BenchmarkTarget {
    pub name: &'static str,
    pub endpoints: Vec<ClientEndpoint>,
    pub process: ChildGuard,
    port: u16,
    command: Command,
    directory: TempDir,
}

fn find_free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn build_gateway_command(binary: &Path, directory: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(binary);
    command.args(arguments).current_dir(directory).env("RUST_LOG", "error");
    command
        .env("GATEWAY_CONFIG", "gateway.toml")
        .env("GATEWAY_PROFILE", "web")
        .env("GATEWAY_ADMIN_KEY", ADMIN_KEY);
    command
}

/// Writes by a rename, so that a running gateway never reads a partial file.
fn write_config(directory: &Path, settings: &str) {
    let defaults = DEFAULT_SETTINGS.iter().filter(|(key, _)| !settings.contains(key));
    let defaults: String = defaults.map(|(key, value)| format!("{key} = {value}\n")).collect();
    let rules = if settings.contains("[groups.team]") { "" } else { ACCESS_RULES_CONFIG };
    fs::write(directory.join("new.toml"), [&defaults, settings, "\n", rules].concat()).unwrap();
    fs::rename(directory.join("new.toml"), directory.join("gateway.toml")).unwrap();
}

impl BenchmarkTarget {
    /// The endpoint belongs to an ordinary user, to whom the access rules apply.
    pub async fn start_gateway(settings: &str) -> Self {
        let mut target = Self::start_admin_gateway(settings).await;
        target.endpoints = vec![target.create_user("ada")];
        target
    }

    /// Like [`Self::start_gateway`], with another build of the gateway.
    pub async fn start_baseline(binary: &Path, settings: &str) -> Self {
        let mut target = Self::start_binary("baseline", binary, settings).await;
        target.endpoints = vec![target.create_user("ada")];
        target
    }

    pub async fn start_admin_gateway(settings: &str) -> Self {
        Self::start_binary("gateway", GATEWAY_BINARY.as_ref(), settings).await
    }

    async fn start_binary(name: &'static str, binary: &Path, settings: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let port = find_free_port();
        write_config(directory.path(), settings);
        let command = build_gateway_command(
            binary,
            directory.path(),
            &["serve", "--listen", &format!("127.0.0.1:{port}")],
        );
        Self::start(
            name,
            command,
            directory,
            ClientEndpoint { port, path: "/mcp", ..ClientEndpoint::default() },
        )
        .await
    }

    /// One of the commands that speak MCP on their standard input and output.
    pub fn start_stdio_gateway(
        arguments: &[&str],
        settings: &str,
        key: &str,
        echo: ToolRoute,
    ) -> Self {
        let directory = tempfile::tempdir().unwrap();
        write_config(directory.path(), settings);
        let mut command =
            build_gateway_command(GATEWAY_BINARY.as_ref(), directory.path(), arguments);
        command.env("GATEWAY_PROFILE", "local").env("GATEWAY_KEY", key);
        let mut process =
            ChildGuard(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        let endpoints = vec![ClientEndpoint {
            pipe: Some(StdioConnection::from_child(&mut process.0)),
            echo_route: echo,
            ..ClientEndpoint::default()
        }];
        Self { name: "gateway", endpoints, process, port: 0, command, directory }
    }

    pub async fn start_mcp_proxy(binary: &Path, upstream: &MockUpstream) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let port = find_free_port();
        let transport = if upstream.url.is_some() { "http" } else { "stdio" };
        let config = format!(
            "[proxy]\nname = 'peer'\nseparator = '__'\n[proxy.listen]\nhost = '127.0.0.1'\nport = {port}\n\
             [observability]\naudit = false\nlog_level = 'warn'\n\
             [[backends]]\nname = 'bench'\ntransport = '{transport}'\n{}",
            upstream.settings
        );
        let file = directory.path().join("config.toml");
        let mut command = Command::new(binary);
        fs::write(&file, config).unwrap();
        command.arg("--config").arg(file).env("RUST_LOG", "error");
        let endpoint = ClientEndpoint {
            port,
            path: "/",
            echo_route: ToolRoute::Direct("bench__echo"),
            ..ClientEndpoint::default()
        };
        Self::start("mcp-proxy", command, directory, endpoint).await
    }

    pub async fn start_bare_relay(upstream: &MockUpstream) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let port = find_free_port();
        command.args(["bare", &port.to_string()]).args(&upstream.url);
        let endpoint = ClientEndpoint {
            port,
            path: "/",
            echo_route: ToolRoute::Direct("echo"),
            ..ClientEndpoint::default()
        };
        Self::start("bare relay", command, tempfile::tempdir().unwrap(), endpoint).await
    }

    async fn start(
        name: &'static str,
        mut command: Command,
        directory: TempDir,
        endpoint: ClientEndpoint,
    ) -> Self {
        let process = ChildGuard(command.stdout(Stdio::null()).spawn().unwrap());
        let port = endpoint.port;
        let endpoints = vec![ClientEndpoint { key: ADMIN_KEY.into(), ..endpoint }];
        let mut target = Self { name, endpoints, process, port, command, directory };
        target.wait_until_ready().await;
        target
    }

    async fn wait_until_ready(&mut self) {
        while super::HTTP_CLIENT.get(self.build_url("/readyz")).send().await.is_err() {
            assert!(self.process.0.try_wait().unwrap().is_none(), "{} ended", self.name);
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    pub fn stop(&mut self) {
        kill_process(Pid::from_child(&self.process.0), Signal::TERM).unwrap();
        assert!(self.process.0.wait().unwrap().success());
    }

    /// Kills the process, so that it cannot flush anything, and starts it again.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = ChildGuard(self.command.spawn().unwrap());
        self.wait_until_ready().await;
    }

    pub fn get_endpoint(&self) -> &ClientEndpoint {
        &self.endpoints[0]
    }

    pub fn build_url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn update_config(&self, settings: &str) {
        write_config(self.directory.path(), settings);
    }

    pub fn try_run_command(&self, arguments: &[&str]) -> Output {
        let binary = self.command.get_program().as_ref();
        build_gateway_command(binary, self.directory.path(), arguments).output().unwrap()
    }

    /// The standard output of a command that must succeed.
    pub fn run_command(&self, arguments: &[&str]) -> String {
        let Output { status, stdout, stderr } = self.try_run_command(arguments);
        assert!(status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    pub fn create_user(&self, name: &str) -> ClientEndpoint {
        let key = self.run_command(&["key", "create", name, "--group", "team"]).trim().into();
        ClientEndpoint { key, ..self.get_endpoint().clone() }
    }

    pub async fn sign_in_browser(&self, key: Option<&str>) -> Browser {
        let mut browser = Browser::default();
        browser.post(&self.build_url("/sign-in"), &[("key", key.unwrap_or(ADMIN_KEY))]).await;
        browser
    }
}
