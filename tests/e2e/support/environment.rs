//! One installation: a config, a store, and the gateway processes that use them.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Command, ExitStatus, Output, Stdio},
};

use gateway_base::generate_random_hex;
use gateway_store::StoreLocation;
use rustix::process::Signal;
use serde_json::Value;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tempfile::TempDir;

use super::{Browser, ChildGuard, Client, Nginx, ProtocolMode, wait_until};

/// The test run's value is passed to each gateway, and selects its scheduler.
pub const WORKER_THREADS_VARIABLE: &str = "GATEWAY_WORKER_THREADS";

pub struct TestEnvironment {
    directory: TempDir,
    database_url: Option<String>,
    pub env: Vec<(String, String)>,
    pub profile: &'static str,
    /// The soft and hard limit on the descriptors of each process.
    pub open_file_limit: Option<usize>,
}

impl TestEnvironment {
    /// Search is by keywords only, so that nothing is downloaded.
    pub async fn new(config: &str) -> Self {
        let mut environment = Self {
            directory: tempfile::tempdir().unwrap(),
            database_url: None,
            env: Vec::new(),
            profile: "web",
            open_file_limit: None,
        };
        environment.set_env("GATEWAY_SEARCH__EMBEDDINGS", "false");
        environment
            .set_env("GATEWAY_DATA_DIR", &environment.resolve_path("data").to_string_lossy());
        if let Ok(worker_count) = std::env::var(WORKER_THREADS_VARIABLE) {
            environment.set_env(WORKER_THREADS_VARIABLE, &worker_count);
        }
        if let Ok(server) = std::env::var("TEST_POSTGRES_URL") {
            let schema = format!("test_{}", generate_random_hex::<8>());
            let mut connection = PgConnection::connect(&server).await.unwrap();
            sqlx::query(AssertSqlSafe(format!("CREATE SCHEMA {schema}")))
                .execute(&mut connection)
                .await
                .unwrap();
            let url = format!("{server}?options=-csearch_path%3D{schema}");
            environment.set_env("GATEWAY_DATABASE_URL", &url);
            environment.database_url = Some(url);
        }
        fs::create_dir(environment.resolve_path("logs")).unwrap();
        environment.write_config(config);
        environment
    }

    pub fn with_sqlite(mut self) -> Self {
        self.env.retain(|(variable, _)| variable != "GATEWAY_DATABASE_URL");
        Self { database_url: None, ..self }
    }

    pub fn is_sqlite(&self) -> bool {
        self.database_url.is_none()
    }

    pub fn set_env(&mut self, variable: &str, value: &str) {
        self.env.push((variable.into(), value.into()));
    }

    pub fn write_config(&self, config: &str) {
        fs::write(self.resolve_path("gateway.new"), config).unwrap();
        fs::rename(self.resolve_path("gateway.new"), self.resolve_path("gateway.toml")).unwrap();
    }

    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn get_store_location(&self) -> StoreLocation {
        self.database_url.clone().map_or_else(
            || StoreLocation::Sqlite(self.resolve_path("data/gateway.db")),
            |url| StoreLocation::Postgres(url.into()),
        )
    }

    /// Runs SQL directly on the store, and returns the connection.
    pub async fn execute_sql(&self, statement: &str) -> sqlx::AnyConnection {
        sqlx::any::install_default_drivers();
        let url = self
            .database_url
            .clone()
            .unwrap_or_else(|| format!("sqlite:{}", self.get_store_location()));
        let mut connection = sqlx::AnyConnection::connect(&url).await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(statement)).execute(&mut connection).await.unwrap();
        connection
    }

    /// Until the connection is dropped, no task can be written.
    pub async fn lock_tasks(&self) -> sqlx::AnyConnection {
        self.execute_sql(if self.database_url.is_some() {
            "BEGIN; LOCK TABLE tasks"
        } else {
            "BEGIN IMMEDIATE"
        })
        .await
    }

    pub fn build_command(&self, args: &[&str]) -> Command {
        let binary = env!("CARGO_BIN_EXE_gateway");
        let mut command = Command::new(binary);
        if let Some(limit) = self.open_file_limit {
            command = Command::new("sh");
            command.args(["-c", &format!(r#"ulimit -n {limit} && exec "$0" "$@""#), binary]);
        }
        command
            .args(args)
            .current_dir(self.directory.path())
            .env("GATEWAY_PROFILE", self.profile)
            .env_remove(WORKER_THREADS_VARIABLE)
            .env_remove("RUST_LOG");
        command.envs(self.env.iter().cloned()).stdin(Stdio::null());
        command
    }

    pub fn run_command(&self, args: &[&str]) -> Output {
        self.build_command(args).output().unwrap()
    }

    /// Runs a command, asserts success, and returns its standard output.
    pub fn run_checked_command(&self, args: &[&str]) -> String {
        let output = self.run_command(args);
        assert!(
            output.status.success(),
            "{args:?}: {}{}",
            decode_stdout(&output),
            decode_stderr(&output)
        );
        decode_stdout(&output).trim().into()
    }

    pub fn run_json_command(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.run_checked_command(args)).unwrap()
    }

    /// Returns the matching audit entries, newest first.
    pub fn read_audit_entries(&self, filter: &[&str]) -> Vec<Value> {
        let lines = self.run_checked_command(&[&["audit", "--format", "jsonl"], filter].concat());
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Returns the status that the running gateway reports for `server`.
    pub fn get_server_status(&self, server: &str) -> Value {
        let status = self.run_json_command(&["status", "--json"]);
        let servers = status["gateways"][0]["servers"].as_array().into_iter().flatten();
        servers.into_iter().find(|status| status["name"] == server).cloned().unwrap_or_default()
    }

    fn has_replicas(&self) -> bool {
        std::env::var_os("TEST_REPLICAS").is_some() && self.profile == "web" && !self.is_sqlite()
    }

    /// With `TEST_REPLICAS` set, starts two replicas behind a round-robin nginx.
    pub fn start_gateway(&self) -> Gateway {
        if self.has_replicas() { self.start_replicas() } else { self.start_single_gateway() }
    }

    pub fn start_replicas(&self) -> Gateway {
        self.add_second_replica(self.start_single_gateway())
    }

    fn add_second_replica(&self, first: Gateway) -> Gateway {
        let second = self.start_single_gateway();
        let Nginx { url, process } = Nginx::start_proxy(self, &[&first, &second]);
        Gateway { url, auxiliary_processes: vec![second.process, process], ..first }
    }

    pub fn start_single_gateway(&self) -> Gateway {
        let log = fs::File::options()
            .create(true)
            .append(true)
            .open(self.resolve_path("gateway.log"))
            .unwrap();
        let mut command = self.build_command(&["serve", "--listen", "127.0.0.1:0"]);
        let mut process = ChildGuard(command.stdout(Stdio::piped()).stderr(log).spawn().unwrap());
        let mut lines =
            BufReader::new(process.0.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let mut startup_output = String::new();
        while !startup_output.ends_with("\n}\n") {
            startup_output += &(lines
                .next()
                .unwrap_or_else(|| panic!("the gateway did not start: {}", self.read_log()))
                + "\n");
        }
        let snippet: Value =
            serde_json::from_str(&startup_output[startup_output.find("\n{").unwrap()..]).unwrap();
        let entry = &snippet["mcpServers"]["gateway"];
        let key = entry["headers"]["Authorization"]
            .as_str()
            .and_then(|value| value.strip_prefix("Bearer "));
        if let Some(key) = key.filter(|key| key.starts_with("gw_")) {
            fs::write(self.resolve_path("admin.key"), key).unwrap();
        }
        let key = fs::read_to_string(self.resolve_path("admin.key")).unwrap_or_default();
        Gateway {
            url: entry["url"].as_str().unwrap().into(),
            key,
            startup_output,
            process,
            auxiliary_processes: Vec::new(),
        }
    }

    /// Starts a gateway, and waits until each catalog fetch has ended and its server has stopped.
    pub async fn start_gateway_with_catalogs(&self) -> Gateway {
        let gateway = self.start_single_gateway();
        wait_until("the catalogs were fetched", async || {
            let has_finished_fetch = |server: &Value| {
                server["state"] == "failing"
                    || server["is_personal"] == true
                    || (server["state"] == "stopped" && !server["tools"].is_null())
            };
            let status = self.run_json_command(&["status", "--json"]);
            let mut gateways = status["gateways"].as_array().unwrap().iter();
            gateways.any(|node| {
                node["pid"] == gateway.process.0.id()
                    && node["servers"].as_array().unwrap().iter().all(has_finished_fetch)
            })
        })
        .await;
        // The second replica starts last, because concurrent starts may fetch a catalog twice.
        if self.has_replicas() { self.add_second_replica(gateway) } else { gateway }
    }

    pub fn read_log(&self) -> String {
        fs::read_to_string(self.resolve_path("gateway.log")).unwrap_or_default()
    }

    /// Writes the config, and waits until every replica has reloaded it.
    pub async fn reload_config(&self, text: &str) {
        let count_reloads = || self.read_log().matches("reloaded the config").count();
        let expected = count_reloads() + if self.has_replicas() { 2 } else { 1 };
        self.write_config(text);
        wait_until("the config was reloaded", async || count_reloads() >= expected).await;
    }

    /// Returns the remainder of each line in a mock's log that starts with `event`.
    pub fn read_events(&self, server: &str, event: &str) -> Vec<String> {
        let log = fs::read_to_string(self.resolve_path(&format!("logs/{server}.log")))
            .unwrap_or_default();
        log.lines().filter_map(|line| Some(line.strip_prefix(event)?.trim().into())).collect()
    }

    pub async fn wait_for_event(&self, server: &str, event: &str) {
        wait_until(&format!("{server} logged {event:?}"), async || {
            !self.read_events(server, event).is_empty()
        })
        .await;
    }
}

pub struct Gateway {
    pub url: String,
    /// The admin key.
    pub key: String,
    pub startup_output: String,
    pub process: ChildGuard,
    /// A second replica and nginx, if there are any.
    pub auxiliary_processes: Vec<ChildGuard>,
}

impl Gateway {
    pub async fn connect_client(&self, protocol_mode: ProtocolMode) -> Client {
        Client::connect(&self.url, &self.key, protocol_mode).await
    }

    pub async fn connect_with_key(&self, key: &str) -> Client {
        Client::connect(&self.url, key, ProtocolMode::Legacy).await
    }

    pub fn build_url(&self, path: &str) -> String {
        format!("{}{path}", self.url.strip_suffix("/mcp").unwrap())
    }

    /// Returns the peak resident memory of the process.
    pub fn get_peak_memory_mib(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.0.id())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() / 1024
    }

    pub fn stop(self) -> ExitStatus {
        self.begin_shutdown();
        self.wait_for_exit()
    }

    pub fn begin_shutdown(&self) {
        self.process.send_signal(Signal::TERM);
        if let Some(replica) = self.auxiliary_processes.first() {
            replica.send_signal(Signal::TERM);
        }
    }

    pub fn wait_for_exit(mut self) -> ExitStatus {
        if let Some(replica) = self.auxiliary_processes.first_mut() {
            replica.0.wait().unwrap();
        }
        self.process.0.wait().unwrap()
    }
}

impl Browser {
    pub async fn sign_in_with_key(gateway: &Gateway, key: &str) -> Self {
        let mut browser = Self::default();
        browser.post(&gateway.build_url("/sign-in"), &[("key", key)]).await;
        assert!(browser.0.contains_key("gateway_session"));
        browser
    }
}

pub fn decode_stdout(output: &Output) -> String {
    String::from_utf8_lossy(&output.stdout).into()
}

pub fn decode_stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}
