//! Official clients of both protocol modes search, call and follow a task, on real servers from npm
//! and PyPI. Each runs the steps in `tests/clients/steps.json`.

use std::{path::Path, process::Command};

use rmcp::{
    model::{CallToolRequestParams, ProtocolVersion},
    service::{ClientLifecycleMode, ClientServiceExt},
    transport::{
        StreamableHttpClientTransport, streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use serde_json::{Value, json};

use super::create_environment_with_model;
use crate::{catalogs::create_catalog_fixture, support::*};

pub const CLIENTS_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/clients");

pub const EVERYTHING_SERVER_CONFIG: &str = r#"
[servers.everything]
command = "npx"
args = ["-y", "@modelcontextprotocol/server-everything@2026.8.31"]
"#;

pub const GIT_SERVER_CONFIG: &str = r#"
[servers.git]
command = "uvx"
# Later releases of GitPython need a newer Git than Debian has.
args = ["--with", "gitpython==3.2.1", "mcp-server-git==2026.10.19", "--repository", "${config_dir}/repository"]
cwd = "repository"
write_paths = ["repository"]
"#;

pub fn run_client(program: &str, script: &str, url: &str, key: &str, args: &[&str]) {
    let output = Command::new("timeout")
        .args(["240", program])
        .arg(Path::new(CLIENTS_DIRECTORY).join(script))
        .arg(url)
        .args(args)
        .env("KEY", key)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{script} {args:?}:\n{}{}",
        decode_stdout(&output),
        decode_stderr(&output)
    );
}

#[tokio::test]
#[ignore = "needs Node.js, uv, the clients and the package registries"]
async fn official_clients_search_call_and_await_task_on_real_servers() {
    let environment = create_environment_with_model(
        &[
            include_str!("../../../config/starter.toml"),
            EVERYTHING_SERVER_CONFIG,
            GIT_SERVER_CONFIG,
        ]
        .concat(),
    )
    .await;
    let init = Command::new("git")
        .args(["init", "--quiet", "--initial-branch=trunk"])
        .arg(environment.resolve_path("repository"))
        .status();
    assert!(init.unwrap().success());
    // The README's example. It also reads the catalogs and embeds them.
    assert_contains(
        environment.run_checked_command(&["search", "save a note"]),
        "mcp__files__write_file",
    );
    let gateway = environment.start_gateway_with_catalogs().await;

    for (program, script, client) in [
        ("node", "search_and_call.mjs", "1.x"),
        ("node", "search_and_call.mjs", "2.x-legacy"),
        ("node", "search_and_call.mjs", "2.x-modern"),
        ("python3", "search_and_call.py", "legacy"),
        ("python3", "search_and_call.py", "modern"),
    ] {
        // A new user for each, so that every client meets servers that are not running.
        let key =
            environment.run_checked_command(&["key", "create", &format!("{program}-{client}")]);
        run_client(program, script, &gateway.url, &key, &[client]);
    }
    let modern =
        ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::V_2026_07_28] };
    for mode in [ClientLifecycleMode::Initialize, modern] {
        run_rmcp_scenario(&gateway, mode).await;
    }
}

async fn run_rmcp_scenario(gateway: &Gateway, mode: ClientLifecycleMode) {
    let config =
        StreamableHttpClientTransportConfig::with_uri(&*gateway.url).auth_header(&gateway.key);
    let client =
        ().serve_with_lifecycle(StreamableHttpClientTransport::from_config(config), mode)
            .await
            .unwrap();
    assert_eq!(client.list_all_tools().await.unwrap().len(), 5);
    let call = async |name: &'static str, arguments: Value| {
        let params =
            CallToolRequestParams::new(name).with_arguments(arguments.as_object().unwrap().clone());
        let result = json!(client.call_tool(params).await.unwrap());
        assert_ne!(result["isError"], true, "{result}");
        get_result_text(&result).to_owned()
    };
    let steps: Vec<Value> = serde_json::from_str(include_str!("../../clients/steps.json")).unwrap();
    for step in steps {
        let search_result =
            call("mcp__router__search_and_activate", json!({ "query": step["query"] })).await;
        assert!(
            search_result.contains(&step["tool"].to_string())
                && !search_result.contains("\"incomplete\""),
            "{search_result}"
        );
        let mut response = call(
            "mcp__router__call_tool",
            json!({ "name": step["tool"], "arguments": step["arguments"] }),
        )
        .await;
        assert!(step["slow"] != true || response.contains("taskId"), "{response}");
        while let Some(index) = response.find(r#"{"taskId""#) {
            response =
                call("async_get_task_result", serde_json::from_str(&response[index..]).unwrap())
                    .await;
        }
        assert_contains(response, step["expect"].as_str().unwrap());
    }
    client.cancel().await.unwrap();
}

#[tokio::test]
#[ignore = "needs Node.js, the clients and the package registries"]
async fn short_timeout_and_strict_clients_get_slow_results_and_native_tasks_interoperate() {
    let environment = TestEnvironment::new("").await;
    let schema =
        json!({ "type": "object", "properties": { "n": { "type": "number" } }, "required": ["n"] });
    let strict =
        json!({ "name": "raw", "inputSchema": { "type": "object" }, "outputSchema": schema });
    environment.write_config(
        &(create_catalog_fixture(&environment, "mock", &[strict]) + EVERYTHING_SERVER_CONFIG),
    );
    let gateway = environment.start_gateway_with_catalogs().await;
    // Started first, so that its start is no part of the slow call.
    let warm_up =
        gateway.connect_with_key(&environment.run_checked_command(&["key", "create", "ada"])).await;
    warm_up.call_tool_text("everything__echo", json!({ "message": "up" })).await;
    std::thread::scope(|scope| {
        let runs =
            [("node", "slow_call.mjs"), ("python3", "slow_call.py"), ("node", "native_tasks.mjs")];
        let clients = [
            &["1.x", "2.x-legacy", "2.x-modern"][..],
            &["legacy", "modern"],
            &["2.x-legacy", "2.x-modern"],
        ];
        for ((program, script), client) in runs
            .into_iter()
            .zip(clients)
            .flat_map(|(run, clients)| clients.iter().map(move |client| (run, client)))
        {
            let url = gateway.build_url("/mcp/direct");
            let key = environment.run_checked_command(&["key", "create", "ada"]);
            scope.spawn(move || run_client(program, script, &url, &key, &[client]));
        }
    });
}
