//! The same requests to real servers, directly and through the gateway.

use std::{fs, process::Command};

use serde_json::{Value, json};

use super::clients::{EVERYTHING_SERVER_CONFIG, GIT_SERVER_CONFIG};
use crate::support::*;

const FILESYSTEM_SERVER_CONFIG: &str = r#"
[servers.files]
command = "npx"
args = ["-y", "@modelcontextprotocol/server-filesystem@2026.7.10", "${config_dir}/repository"]
"#;

fn build_requests(server: &str, repository: &str) -> Vec<(&'static str, Value)> {
    let call = |name: &str, arguments: Value| {
        ("tools/call", json!({ "name": name, "arguments": arguments }))
    };
    let file = format!("{repository}/naïve.txt");
    let in_repository = json!({ "repo_path": repository });
    let direct_result = match server {
        "everything" => vec![
            call("echo", json!({ "message": "héllo \u{1f600}\n" })),
            call("echo", json!({})),
            call("get-sum", json!({ "a": 1e21, "b": 0.1 })),
            call("get-tiny-image", json!({})),
            call("get-annotated-message", json!({ "messageType": "error", "includeImage": true })),
            call("get-resource-links", json!({ "count": 3 })),
            call("get-structured-content", json!({ "location": "Chicago" })),
            ("resources/read", json!({ "uri": "demo://resource/static/document/features.md" })),
            ("resources/read", json!({ "uri": "demo://nothing" })),
            ("prompts/get", json!({ "name": "args-prompt", "arguments": { "city": "Oslo" } })),
            ("prompts/get", json!({ "name": "nothing" })),
            (
                "completion/complete",
                json!({ "ref": { "type": "ref/prompt", "name": "completable-prompt" }, "argument": { "name": "department", "value": "E" } }),
            ),
            ("logging/setLevel", json!({ "level": "error" })),
        ],
        "files" => vec![
            call("read_text_file", json!({ "path": file })),
            call("read_media_file", json!({ "path": file })),
            call("read_text_file", json!({ "path": "/outside" })),
            call("directory_tree", json!({ "path": repository })),
            call(
                "edit_file",
                json!({ "path": file, "edits": [{ "oldText": "one", "newText": "1" }], "dryRun": true }),
            ),
        ],
        _ => vec![
            call("git_status", in_repository.clone()),
            call("git_diff_unstaged", in_repository.clone()),
            call("git_log", in_repository),
            call("git_show", json!({ "repo_path": repository, "revision": "nothing" })),
        ],
    };
    let common = [
        "tools/list",
        "prompts/list",
        "resources/list",
        "resources/templates/list",
        "ping",
        "custom/nothing",
    ];
    common.map(|method| (method, json!({}))).into_iter().chain(direct_result).collect()
}

/// Removes the fields that the gateway changes according to docs/protocol.md.
fn strip_documented_changes(mut response: Value) -> String {
    for tool in response.get_mut("tools").and_then(Value::as_array_mut).into_iter().flatten() {
        tool.as_object_mut().unwrap().shift_remove("execution");
    }
    // As text, so that the order of keys counts.
    response.to_string()
}

#[tokio::test]
#[ignore = "needs Node.js, uv and the package registries"]
async fn real_server_responses_are_identical_through_gateway() {
    // The git server writes its keys in another order in each protocol mode.
    let config = [
        EVERYTHING_SERVER_CONFIG,
        FILESYSTEM_SERVER_CONFIG,
        GIT_SERVER_CONFIG,
        "protocol = 'legacy'",
    ]
    .concat();
    let mut environment = TestEnvironment::new(&config).await;
    environment.profile = "local";
    let home = environment.resolve_path("");
    let repository = environment.resolve_path("repository");
    fs::create_dir(&repository).unwrap();
    let setup_script = "git init -q && echo one > naïve.txt && git add . && \
                   git -c user.name=a -c user.email=a@example.com commit -qm first && echo two >> naïve.txt";
    assert!(
        Command::new("sh")
            .args(["-c", setup_script])
            .current_dir(&repository)
            .status()
            .unwrap()
            .success()
    );
    let gateway = environment.start_gateway_with_catalogs().await;

    let config: Value =
        toml::from_str(&config.replace("${config_dir}/", home.to_str().unwrap())).unwrap();
    for (name, server) in config["servers"].as_object().unwrap() {
        let mut command = Command::new(server["command"].as_str().unwrap());
        command.args(server["args"].as_array().unwrap().iter().map(|arg| arg.as_str().unwrap()));
        // The capabilities that the gateway declares, since a server's tools may depend on them.
        let capabilities =
            json!({ "elicitation": { "form": {}, "url": {} }, "sampling": { "tools": {} } });
        let initialize_params = json!({ "protocolVersion": "2025-11-25", "capabilities": capabilities, "clientInfo": { "name": "test", "version": "1" } });
        let mut direct = StdioClient::spawn(command);
        let gateway_client = gateway
            .connect_client(ProtocolMode::Legacy)
            .await
            .with_path(&format!("/servers/{name}/mcp"));
        let direct_result = direct.send_request("initialize", initialize_params.clone()).await;
        let relayed = gateway_client.request_result("initialize", initialize_params).await;
        direct.send_line(json!({ "jsonrpc": "2.0", "method": "notifications/initialized" })).await;
        // Some tools are added when that notification has been handled.
        direct.send_request("ping", json!({})).await;
        for key in ["serverInfo", "instructions", "protocolVersion"] {
            assert_eq!(direct_result[key], relayed[key]);
        }
        for (method, params) in build_requests(name, repository.to_str().unwrap()) {
            let direct_result = direct.send_request(method, params.clone()).await;
            let relayed = gateway_client.send_request(method, params.clone()).await;
            let relayed = relayed.get("result").unwrap_or(&relayed["error"]).clone();
            assert_eq!(
                strip_documented_changes(direct_result),
                strip_documented_changes(relayed),
                "{name}: {method} {params}"
            );
        }
    }
}
