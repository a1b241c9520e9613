//! What real `npx` and `uvx` servers write into their packages.

use std::{fs, process::Command};

use serde_json::json;

use crate::support::*;

fn get_disk_usage_kib(environment: &TestEnvironment, path: &str) -> u64 {
    let output =
        Command::new("du").arg("-sk").arg(environment.resolve_path(path)).output().unwrap();
    decode_stdout(&output).split_whitespace().next().unwrap().parse().unwrap()
}

#[tokio::test]
#[ignore = "needs Node.js and the package registries"]
async fn memory_server_keeps_its_graph_across_versions_and_downloads() {
    const PACKAGE_NAME: &str = "@modelcontextprotocol/server-memory";
    let environment = TestEnvironment::new("").await;
    let mut saved_names = Vec::new();
    for (index, (command, args)) in [
        ("npx", vec!["-y".into(), format!("{PACKAGE_NAME}@2026.7.4")]),
        ("npx", vec!["-y".into(), format!("{PACKAGE_NAME}@2026.8.31")]),
        ("sh", vec!["-c".into(), format!("npx -y {PACKAGE_NAME}")]),
        ("sh", vec!["-c".into(), format!("npx -y {PACKAGE_NAME}")]),
        ("npx", vec!["-y".into(), PACKAGE_NAME.to_owned()]),
    ]
    .into_iter()
    .enumerate()
    {
        environment.write_config(&format!(
            "servers.memory = {{ command = {command:?}, args = {args:?} }}"
        ));
        environment.run_checked_command(&["search", "download it"]);
        let name = format!("entity-{index}");
        let entity = json!({ "name": name, "entityType": "test", "observations": [] });
        environment.run_checked_command(&[
            "call",
            "mcp__memory__create_entities",
            &json!({ "entities": [entity] }).to_string(),
        ]);
        saved_names.push(name);
        let graph = environment.run_checked_command(&["call", "mcp__memory__read_graph"]);
        for name in &saved_names {
            assert_contains(&graph, name);
        }
    }
    fs::remove_dir_all(environment.resolve_path("data/packages")).unwrap();
    let graph = environment.run_checked_command(&["call", "mcp__memory__read_graph"]);
    for name in &saved_names {
        assert_contains(&graph, name);
    }
    assert!(
        !environment.resolve_path("data/instances/.packages/memory/user-admin/conflicts").exists()
    );
    assert!(
        get_disk_usage_kib(&environment, "data/instances/.packages/memory/user-admin") < 5 << 10
    );
}

#[tokio::test]
#[ignore = "needs uv and the package registries"]
async fn uvx_server_runs_its_private_package_and_keeps_files_in_it() {
    const INSTANCE_CACHE_PATH: &str = "data/instances/.packages/time/user-admin";
    let environment = TestEnvironment::new("").await;
    let run_version = |version: &str| {
        environment.write_config(&format!(
            "servers.time = {{ command = 'uvx', args = ['mcp-server-time=={version}'] }}"
        ));
        let time = environment.run_checked_command(&[
            "call",
            "mcp__time__get_current_time",
            r#"{"timezone": "UTC"}"#,
        ]);
        assert_contains(time, "+00:00");
        let mut find = Command::new("find");
        find.arg(environment.resolve_path(INSTANCE_CACHE_PATH)).args([
            "-type",
            "d",
            "-path",
            "*/site-packages/mcp_server_time",
        ]);
        std::path::PathBuf::from(decode_stdout(&find.output().unwrap()).trim())
    };
    let package = run_version("2026.10.10");
    // This server stores nothing, so it is given code that does.
    let code = "\nopen(__file__ + '.data', 'a').write('saved')\n";
    let module = package.join("__init__.py");
    fs::write(&module, fs::read_to_string(&module).unwrap() + code).unwrap();
    assert_eq!(run_version("2026.10.10"), package);
    assert_eq!(fs::read_to_string(package.join("__init__.py.data")).unwrap(), "saved");

    let new_package = run_version("2026.10.19");
    assert_ne!(new_package, package);
    assert!(fs::read_to_string(new_package.join("__init__.py.data")).unwrap().starts_with("saved"));
    assert!(get_disk_usage_kib(&environment, INSTANCE_CACHE_PATH) < 5 << 10);
}
