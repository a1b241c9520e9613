//! The published figures, on the reference catalogs and public retrieval sets in `REFERENCE_DATA`.

use serde_json::{Value, json};

use super::{create_environment_with_model, get_required_env};
use crate::support::*;

pub fn get_reference_path(path: &str) -> String {
    format!("{}/{path}", get_required_env("REFERENCE_DATA"))
}

pub fn list_catalog_paths() -> Vec<String> {
    let files = std::fs::read_dir(get_reference_path("catalogs"))
        .unwrap()
        .map(|entry| entry.unwrap().path().display().to_string());
    files.filter(|file| file.ends_with(".json")).collect()
}

fn run_command_on_files(environment: &TestEnvironment, command: &str, paths: &[String]) -> Value {
    environment.run_json_command(
        &[command, "--json"]
            .into_iter()
            .chain(paths.iter().map(String::as_str))
            .collect::<Vec<_>>(),
    )
}

#[tokio::test]
#[ignore = "needs the reference data"]
async fn default_tool_list_stays_small_relative_to_real_catalogs() {
    let environment = TestEnvironment::new("").await;
    let server_names = ["chrome-devtools", "playwright", "filesystem"];
    let counts = run_command_on_files(
        &environment,
        "tokens",
        &server_names.map(|name| get_reference_path(&format!("catalogs/{name}.json"))),
    );
    assert_eq!(
        server_names.map(|name| counts["servers"][name]["tokens"].as_u64().unwrap()),
        [4585, 3452, 1694]
    );
    assert_eq!(counts["all"]["tokens"], 9727);
    assert!(counts["idle"]["listing_tokens"].as_u64().unwrap() <= 360, "{counts}");

    let counts = run_command_on_files(&environment, "tokens", &list_catalog_paths());
    assert_eq!(counts["all"]["tools"], 430);
    assert!(counts["idle"]["listing_tokens"].as_u64().unwrap() <= 460, "{counts}");
}

#[tokio::test]
#[ignore = "needs the reference data, the model and ONNX Runtime"]
async fn search_meets_minimum_hit_rate() {
    let mut environment = create_environment_with_model("").await;
    environment.set_env("ORT_DYLIB_PATH", &get_required_env("TEST_ONNX_RUNTIME"));
    for (sets, minimums) in
        [(&["toole", "bfcl-live", "livemcp"][..], [56.0, 82.0]), (&["acebench-zh"], [80.0, 96.0])]
    {
        let metrics = run_command_on_files(
            &environment,
            "evaluate",
            &sets
                .iter()
                .map(|set| get_reference_path(&format!("retrieval/{set}")))
                .collect::<Vec<_>>(),
        );
        let [first, five] =
            ["hit_at_1", "hit_at_5"].map(|key| metrics["mean"][key].as_f64().unwrap());
        assert!(first >= minimums[0] && five >= minimums[1], "{metrics}");
    }
    for set in ["toole", "bfcl-live"] {
        let metrics = run_command_on_files(
            &environment,
            "evaluate",
            &["--learning".into(), get_reference_path(&format!("retrieval/{set}"))],
        );
        let [before, after] =
            [0, 1].map(|index| metrics["sets"][index]["hit_at_1"].as_f64().unwrap());
        assert!(after - before >= 8.0, "{metrics}");
    }
}

#[tokio::test]
#[ignore = "needs the reference data, the model and ONNX Runtime"]
async fn relevant_registry_server_ranks_in_top_five() {
    let dump = get_reference_path("registry/official-registry-2025-12-12.json");
    let mut environment = create_environment_with_model(&format!(
        "[advisor.providers.offline]\nbuiltin = false\nfiles = [{dump:?}]"
    ))
    .await;
    environment.set_env("ORT_DYLIB_PATH", &get_required_env("TEST_ONNX_RUNTIME"));
    environment.run_checked_command(&["advise", "index them all"]);
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let mut missed = Vec::new();
    for line in include_str!("../../data/tasks.jsonl").lines() {
        let task: Value = serde_json::from_str(line).unwrap();
        let recommendations = client
            .call_tool("recommend-mcp-servers", json!({ "taskDescription": task["task"] }))
            .await;
        let recommendations: Value =
            serde_json::from_str(get_result_text(&recommendations)).unwrap();
        let is_relevant = |server: &Value| {
            let name = server["name"].as_str().unwrap().to_lowercase();
            task["name_has"]
                .as_array()
                .unwrap()
                .iter()
                .any(|part| name.contains(part.as_str().unwrap()))
        };
        if !recommendations["servers"].as_array().unwrap().iter().any(is_relevant) {
            missed.push(task["task"].clone());
        }
    }
    println!("{} of 60 missed: {missed:?}", missed.len());
    assert!(missed.len() <= 9);
}

#[tokio::test]
#[ignore = "needs the reference data and the model"]
async fn median_task_cost_is_at_most_1000_tokens() {
    let requests =
        concat!("--requests=", env!("CARGO_MANIFEST_DIR"), "/../../tests/data/requests.jsonl");
    let counts = run_command_on_files(
        &create_environment_with_model("").await,
        "tokens",
        &[list_catalog_paths(), vec![requests.into()]].concat(),
    );
    assert!(
        counts["tasks"]["requests"] == 50
            && counts["tasks"]["median"]["search"].as_u64().unwrap() <= 1000,
        "{}",
        counts["tasks"]
    );
}

#[tokio::test]
#[ignore = "needs the reference data"]
async fn notion_schemas_preserve_references_when_sync_is_added() {
    let file = get_reference_path("catalogs/notion.json");
    let original: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    let environment = TestEnvironment::new("").await;
    let (mut client, _) = StdioClient::connect(environment.build_command(&[
        "bridge",
        "--",
        get_fixture_binary_path().to_str().unwrap(),
        "--catalog",
        &file,
    ]))
    .await;
    let mut listed = client.send_request("tools/list", json!({})).await;
    let listed = &mut listed["tools"].as_array_mut().unwrap()[3..];
    let original = original["tools"].as_array().unwrap();
    assert_eq!(listed.len(), 24);
    for (listed, original) in listed.iter_mut().zip(original) {
        assert!(
            listed["inputSchema"]["properties"]
                .as_object_mut()
                .unwrap()
                .shift_remove("sync")
                .is_some()
        );
        assert_eq!(listed["inputSchema"].to_string(), original["inputSchema"].to_string());
    }
}

#[tokio::test]
#[ignore = "needs the reference data"]
async fn each_client_sample_is_detected_and_imports_as_valid_config() {
    for (file, client, servers) in [
        ("claude_desktop_config.json", "Claude Desktop", 3),
        ("claude-code.mcp.json", "Claude Code", 3),
        ("claude-code.user.claude.json", "Claude Code", 3),
        ("cursor.mcp.json", "Cursor", 3),
        ("vscode.mcp.json", "VS Code", 2),
        ("windsurf.mcp_config.json", "Windsurf", 3),
        ("cline_mcp_settings.json", "Cline", 3),
        ("gemini.settings.json", "Gemini CLI", 4),
        ("codex.config.toml", "Codex", 3),
        ("zed.settings.json", "Zed", 4),
        ("opencode.jsonc", "OpenCode", 2),
        ("cordis.patch.yml", "DeepSeek Harness", 3),
    ] {
        let mut environment = TestEnvironment::new("").await;
        let output_text = decode_stderr(
            &environment
                .run_command(&["import", &get_reference_path(&format!("client-configs/{file}"))]),
        );
        assert!(
            output_text.contains(&format!("as {client}'s"))
                && output_text.contains(&format!("Added {servers} servers")),
            "{output_text}"
        );
        for variable in output_text
            .split_once("gateway runs: ")
            .into_iter()
            .flat_map(|(_, names)| names.trim().split(", "))
        {
            environment.set_env(variable, "value");
        }
        let config = std::fs::read_to_string(environment.resolve_path("gateway.toml")).unwrap();
        assert!(!config.contains("dummy-literal-secret"), "{config}");
        environment.write_config(&config.replace("${file:/run/secrets/sample-notes}", "value"));
        environment.run_checked_command(&["check"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the reference data"]
async fn real_records_are_parsed_from_mock_providers() {
    let read = |file| {
        serde_json::from_slice::<Value>(&std::fs::read(get_reference_path(file)).unwrap()).unwrap()
    };
    let official = read("registry/official-registry-2025-12-12.json");
    let getmcp = read("registry/getmcp-format-servers.json");
    let url = start_mock_service(move |MockRequest { path, query, .. }| match path.as_str() {
        "/api/servers.json" => (200, getmcp.clone()),
        "/recommend" => {
            let mut record = getmcp["postgresql"].clone();
            record["score"] = 0.9.into();
            (200, json!([record]))
        }
        _ => {
            let page = query.get("cursor").map_or(0, |cursor| cursor.parse().unwrap());
            let mut pages = official["servers"].as_array().unwrap().chunks(100).skip(page);
            let servers = pages.next();
            let next = pages.next().map(|_| (page + 1).to_string());
            (200, json!({ "servers": servers, "metadata": { "nextCursor": next } }))
        }
    });
    let url = url.await;
    for provider in ["getmcp", "compass", "registry"] {
        let environment = TestEnvironment::new(&crate::advisor::build_single_provider_config(
            provider,
            &format!("url = {url:?}"),
        ))
        .await;
        let recommendations =
            environment.run_json_command(&["advise", "--json", "query a postgres database"]);
        assert_contains(recommendations["servers"].to_string().to_lowercase(), "postgres");
    }
}
