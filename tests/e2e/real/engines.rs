//! The search engines that the gateway indexes into: real Meilisearch and seekdb, with the real
//! model.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use super::create_environment_with_model;
use crate::support::*;

const INJECTION_TEXT: &str = r#"x" OR tags EXISTS'); DROP TABLE mcp_servers; -- \"#;

/// With `provider` alone: it finds by embeddings, filters, writes only changes, and takes text as
/// text.
async fn assert_indexing_and_search(provider: &str, settings: &str, wrong_password: &str) {
    let config = |extra_config: &str| {
        format!(
            "log_level = \"info\"\n[advisor]\nprovider = \"{provider}\"\nfallback_order = []\ntimeout_ms = 120000\nproviders.offline.files = [\"own.json\"]\n[advisor.providers.{provider}]\n{settings}\n{extra_config}"
        )
    };
    let mut environment = create_environment_with_model(&config("")).await;
    let write_records = |records: Value| {
        std::fs::write(environment.resolve_path("own.json"), records.to_string()).unwrap()
    };
    // More than one page of documents.
    let others = (0..1000).map(|number| json!({ "name": format!("number-{number}") }));
    let tides = json!({ "name": "tides", "description": format!("Tide tables. {INJECTION_TEXT}"), "tags": ["sea"] });
    write_records(others.chain([tides]).collect());
    let advise = |args: &[&str]| {
        environment.run_json_command(&[&["advise", "--json"], args].concat())["servers"].take()
    };

    assert_eq!(advise(&["when is high water at the coast"])[0]["name"], "tides");
    assert_contains(advise(&["automate a web browser"]).to_string(), "playwright");
    let filtered = advise(&["tide tables", "--tag", "SEA"]);
    assert!(
        filtered.as_array().unwrap().len() == 1 && filtered[0]["providers"] == json!([provider]),
        "{filtered}"
    );
    assert_eq!(advise(&[INJECTION_TEXT, "--tag", INJECTION_TEXT]), json!([]));

    write_records(json!([]));
    let output = environment.run_command(&["advise", "when is high water at the coast"]);
    assert!(!decode_stdout(&output).contains("tides"));
    assert_contains(decode_stderr(&output), r#""written":0,"deleted":1001"#);

    environment.set_env(wrong_password, "wrong");
    assert_contains(
        decode_stderr(&environment.run_command(&["advise", "a b"])),
        &format!("Every provider failed. {provider}: "),
    );
}

#[tokio::test]
#[ignore = "needs Meilisearch and the model"]
async fn meilisearch_is_indexed_and_searched() {
    const MASTER_KEY: &str = "a-master-key-for-this-test";
    let directory = tempfile::tempdir().unwrap();
    let reserved_port = reserve_port();
    let address = reserved_port.address;
    let mut command = Command::new("meilisearch");
    command.args([
        "--no-analytics",
        "--master-key",
        MASTER_KEY,
        "--http-addr",
        &address.to_string(),
    ]);
    let _server =
        ChildGuard(command.current_dir(&directory).stderr(Stdio::null()).spawn().unwrap());
    wait_until("the server was listening", async || std::net::TcpStream::connect(address).is_ok())
        .await;
    let settings = format!("url = \"http://{address}\"\napi_key = {MASTER_KEY:?}");
    assert_indexing_and_search("meilisearch", &settings, "MEILISEARCH_API_KEY").await;
}

#[tokio::test]
#[ignore = "needs seekdb and the model"]
async fn seekdb_is_indexed_and_searched() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new("python");
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/clients/run_seekdb.py"));
    command.arg(directory.path()).current_dir(&directory).env("TELEMETRY_ENABLED", "false");
    let mut server_process =
        ChildGuard(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(server_process.0.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap() == "ready"));
    let settings =
        format!("socket = {:?}\ndatabase = \"test\"", directory.path().join("run/sql.sock"));
    assert_indexing_and_search("oceanbase", &settings, "OCEANBASE_PASSWORD").await;
}
