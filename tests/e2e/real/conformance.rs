//! The official conformance suite, through `/servers/<name>/mcp`, to a server on the official SDK.

use std::{collections::BTreeMap, fs, process::Command};

use serde_json::{Value, json};

use super::clients::CLIENTS_DIRECTORY;
use crate::support::*;

const LEGACY_VERSION: &str = "2025-11-25";
const MODERN_VERSION: &str = "2026-07-28";

/// The suite expects these to be tasks at once. A legacy server creates none, so the gateway does.
const TASK_TOOLS: [&str; 5] =
    ["slow_compute", "failing_job", "protocol_error_job", "confirm_delete", "multi_input"];

/// docs/protocol.md gives the rule that excludes each.
const LEGACY_SERVER_EXCLUDED_SCENARIOS: [&str; 5] = [
    "input-required-result-basic-elicitation",
    "input-required-result-capability-check",
    "input-required-result-ignore-extra-params",
    "server-stateless",
    "tasks-required-task-error",
];

/// By scenario, the checks that failed or warned.
async fn run_suite(
    protocol_version: &str,
    protocol_mode: &str,
    transport: &str,
) -> BTreeMap<String, Vec<String>> {
    let script = format!("{CLIENTS_DIRECTORY}/conformance/server.mjs");
    let args = [&script, "--era", protocol_mode, "--transport", transport];
    let remote =
        (transport != "stdio").then(|| HttpFixture::from_command(Command::new("node").args(args)));
    let mut config = match &remote {
        Some(remote) if transport == "sse" => {
            remote.build_server_table("fixture").replace("/mcp", "/sse")
        }
        Some(remote) => remote.build_server_table("fixture"),
        None => format!("[servers.fixture]\ncommand = 'node'\nargs = {args:?}\n"),
    };
    config += "relay_roots = true\n";
    if protocol_mode == "legacy" {
        config.extend(TASK_TOOLS.map(|tool| format!("tools.{tool}.promote_after_ms = 0\n")));
        config += "tools.test_tool_with_task.promote_after_ms = 500\n";
    }
    let mut environment = TestEnvironment::new(&config).await;
    environment.profile = "local";
    let gateway = environment.start_gateway_with_catalogs().await;

    let output = Command::new("npx")
        .args([
            "--no-install",
            "conformance",
            "server",
            "--requirements",
            protocol_version,
            "--url",
        ])
        .arg(gateway.build_url("/servers/fixture/mcp"))
        .arg("-o")
        .arg(environment.resolve_path("results"))
        .current_dir(CLIENTS_DIRECTORY)
        .output()
        .unwrap();
    let directories = fs::read_dir(environment.resolve_path("results"))
        .unwrap_or_else(|_| panic!("{}", decode_stderr(&output)));
    let scenarios = directories.map(|directory| directory.unwrap().path()).map(|directory| {
        // It is named `server-<scenario>-<time>`.
        let name = directory.file_name().unwrap().to_str().unwrap();
        let checks: Vec<Value> =
            serde_json::from_slice(&fs::read(directory.join("checks.json")).unwrap()).unwrap();
        let failed = checks
            .iter()
            .filter(|check| check["status"] == "FAILURE" || check["status"] == "WARNING");
        let failed = failed.map(|check| format!("{}: {}", check["id"], check["errorMessage"]));
        (name["server-".len()..name.len() - 25].to_owned(), failed.collect())
    });
    scenarios.collect()
}

async fn assert_conformance(
    protocol_version: &str,
    protocol_mode: &str,
    transport: &str,
    exceptions: &[&str],
) {
    let mut scenarios = run_suite(protocol_version, protocol_mode, transport).await;
    // The count includes unscored scenarios, among them the ten for tasks.
    assert_eq!(scenarios.len(), if protocol_version == MODERN_VERSION { 50 } else { 33 });
    scenarios.retain(|_, failed| !failed.is_empty());
    assert!(
        scenarios.keys().eq(exceptions),
        "{protocol_version} to {protocol_mode} over {transport}: {scenarios:#?}"
    );
}

#[tokio::test]
#[ignore = "needs Node.js and the suite"]
async fn every_legacy_scenario_passes() {
    for transport in ["http", "stdio", "sse"] {
        assert_conformance(LEGACY_VERSION, "legacy", transport, &[]).await;
    }
}

#[tokio::test]
#[ignore = "needs Node.js and the suite"]
async fn every_modern_scenario_passes() {
    for transport in ["http", "stdio"] {
        assert_conformance(MODERN_VERSION, "modern", transport, &[]).await;
    }
}

#[tokio::test]
#[ignore = "needs Node.js and the suite"]
async fn legacy_scenarios_pass_on_modern_server() {
    for transport in ["http", "stdio"] {
        assert_conformance(LEGACY_VERSION, "modern", transport, &[]).await;
    }
}

#[tokio::test]
#[ignore = "needs Node.js and the suite"]
async fn applicable_modern_scenarios_pass_on_legacy_server() {
    for transport in ["http", "stdio"] {
        assert_conformance(MODERN_VERSION, "legacy", transport, &LEGACY_SERVER_EXCLUDED_SCENARIOS)
            .await;
    }
}

/// Such a server may have tools that work in only one protocol mode, as the Python SDK's own
/// fixture has.
#[tokio::test]
#[ignore = "needs the Python SDK"]
async fn dual_mode_server_is_called_in_caller_protocol_mode() {
    let script = format!("{CLIENTS_DIRECTORY}/dual_protocol_server.py");
    let remote = HttpFixture::from_command(Command::new("python3").arg(&script).arg("--http"));
    let local =
        format!("[servers.local]\ncommand = 'python3'\nargs = [{script:?}]\nsandbox = false");
    let environment = TestEnvironment::new(&(local + &remote.build_server_table("remote"))).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    for (protocol_mode, protocol_version) in
        [(ProtocolMode::Legacy, LEGACY_VERSION), (ProtocolMode::Modern, MODERN_VERSION)]
    {
        assert_eq!(
            gateway
                .connect_client(protocol_mode)
                .await
                .call_tool_text("remote__get_protocol_version", json!({}))
                .await,
            protocol_version
        );
        let user_client = Client::connect(
            &gateway.url,
            &environment.run_checked_command(&["key", "create", protocol_version]),
            protocol_mode,
        )
        .await;
        assert_eq!(
            user_client.call_tool_text("local__get_protocol_version", json!({})).await,
            protocol_version
        );
    }
}
