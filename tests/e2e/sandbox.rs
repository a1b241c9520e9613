//! What a server under `web` can access. These tests need Landlock, and `/usr/bin/python3`.

mod network;
mod processes_and_modes;
mod proxy;
pub mod python_server;
mod sockets;

use std::fs;

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn sandbox_allows_instance_directory_and_allowed_paths_but_no_protected_paths() {
    let path_settings =
        "read_paths = [\"docs\"]\nwrite_paths = [\"logs\", \"out\"]\nenv.TOKEN = \"${file:token}\"";
    let mock = build_fixture_table("mock", "--fail-while ${config_dir}/never")
        .replace("write_paths = [\"logs\"]", path_settings);
    let environment =
        TestEnvironment::new(&(mock + &build_fixture_table("free", "") + "sandbox = false")).await;
    for directory in ["docs", "out", "elsewhere"] {
        fs::create_dir(environment.resolve_path(directory)).unwrap();
        fs::write(environment.resolve_path(directory).join("file"), "text").unwrap();
    }
    fs::write(environment.resolve_path("token"), "text").unwrap();
    let gateway = environment.start_gateway();
    let admin = gateway.connect_client(ProtocolMode::Legacy).await;
    let ada =
        gateway.connect_with_key(&environment.run_checked_command(&["key", "create", "ada"])).await;
    admin.call_tool_text("mock__shell", json!({ "command": "echo text > mine" })).await;
    let admin_directory = admin.get_process_info("mock").await["cwd"].take();
    let root = environment.resolve_path("").display().to_string();
    let pid = gateway.process.0.id();

    let succeeds = async |server: &str, command: &str| {
        let command = format!("cd {root}; ({command}) >/dev/null 2>&1 && echo yes");
        ada.call_tool_text(&format!("{server}__shell"), json!({ "command": command })).await
            == "yes"
    };
    for allowed in [
        "echo a > ~/a && mkdir ~/b && mv ~/a ~/b/ && mktemp",
        "cat docs/file /etc/passwd",
        "echo a > out/file",
    ] {
        assert!(succeeds("mock", allowed).await, "{allowed}");
    }
    for forbidden in [
        "cat gateway.toml",
        "cat token",
        "ls data",
        "cat elsewhere/file",
        "echo a > docs/file",
        "ln -sf $PWD/gateway.toml ~/link && cat ~/link",
        &format!("cat {admin_directory}/mine"),
        &format!("kill -0 {pid}"),
    ] {
        assert!(
            !succeeds("mock", forbidden).await && succeeds("free", forbidden).await,
            "{forbidden}"
        );
    }
    for private in ["cat data/gateway.db".into(), format!("cat /proc/{pid}/environ")] {
        assert!(!succeeds("mock", &private).await, "{private}");
    }
    assert!(!succeeds("mock", "chown 65534 elsewhere/file").await);
    assert_contains(environment.run_checked_command(&["check"]), &format!("{root}docs"));
}

#[tokio::test]
async fn filesystem_rule_exposing_protected_path_is_config_error() {
    let environment = TestEnvironment::new("").await;
    fs::create_dir_all(environment.resolve_path("data/instances/a/user-b")).unwrap();
    fs::create_dir(environment.resolve_path("keys")).unwrap();
    fs::write(environment.resolve_path("keys/a"), "text").unwrap();
    std::os::unix::fs::symlink(environment.resolve_path("data"), environment.resolve_path("link"))
        .unwrap();
    for (setting, expected_reason) in [
        ("args = [\"${config_dir}\"]", "the config file"),
        ("args = [\"--root=/\"]", "the config file"),
        ("cwd = \".\"", "the config file"),
        ("read_paths = [\"link\"]", "the data directory"),
        (
            "read_paths = [\"keys\"]\n[servers.off]\nenabled = false\nenv.A = \"${file:keys/a}\"",
            "holds a secret",
        ),
        ("write_paths = [\"data/instances/a/user-b\"]", "the data directory"),
    ] {
        environment.write_config(&format!("[servers.a]\ncommand = \"sh\"\n{setting}"));
        let report = decode_stdout(&environment.run_command(&["check"]));
        assert!(
            report.starts_with("gateway.toml:3: error") && report.contains(expected_reason),
            "{report}"
        );
        environment.run_checked_command(&["check", "--profile", "local"]);
    }
}

#[tokio::test]
async fn script_in_config_directory_can_read_its_package_but_not_config() {
    let environment = TestEnvironment::new(
        "[servers.mock]\ncommand = \"sh\"\nargs = [\"${config_dir}/server.sh\"]",
    )
    .await;
    fs::write(environment.resolve_path("server.sh"), "exec \"$(dirname \"$0\")/bin/program\"")
        .unwrap();
    fs::create_dir(environment.resolve_path("bin")).unwrap();
    fs::hard_link(get_fixture_binary_path(), environment.resolve_path("bin/program"))
        .or_else(|_| {
            fs::copy(get_fixture_binary_path(), environment.resolve_path("bin/program")).map(drop)
        })
        .unwrap();
    for name in ["helper.py", "other.token", ".env", "gateway.toml~"] {
        fs::write(environment.resolve_path(name), name).unwrap();
    }
    let gateway = environment.start_gateway();
    let command = format!(
        "cd {}; cat helper.py other.token .env gateway.toml~ gateway.toml data/gateway.db 2>/dev/null",
        environment.resolve_path("").display()
    );
    assert_eq!(
        gateway
            .connect_client(ProtocolMode::Legacy)
            .await
            .call_tool_text("mock__shell", json!({ "command": command }))
            .await,
        "helper.py"
    );
}

#[tokio::test]
async fn running_server_loses_access_to_newly_configured_secret_file() {
    let mock =
        build_fixture_table("mock", "") + "env.SSL_CERT_FILE = \"${config_dir}/elsewhere/file\"\n";
    let environment = TestEnvironment::new(&mock).await;
    fs::create_dir(environment.resolve_path("elsewhere")).unwrap();
    fs::write(environment.resolve_path("elsewhere/file"), "text").unwrap();
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let command = json!({ "command": "cat $SSL_CERT_FILE 2>/dev/null || echo refused" });
    assert_eq!(client.call_tool_text("mock__shell", command.clone()).await, "text");
    environment.write_config(
        &(mock + "[servers.off]\nenabled = false\nenv.A = \"${file:elsewhere/file}\""),
    );
    wait_until("the file access was denied", async || {
        client.call_tool_text("mock__shell", command.clone()).await == "refused"
    })
    .await;
}

#[tokio::test]
#[ignore = "needs uv and the package registries"]
async fn uvx_ignores_settings_in_user_directory() {
    let config = r#"servers.time = { command = "uvx", args = ["mcp-server-time==2026.10.19"] }"#;
    let environment = TestEnvironment::new(config).await;
    environment.run_checked_command(&["search", "download it"]);
    let settings = environment.resolve_path("data/instances/time/user-admin/.config/uv");
    fs::create_dir_all(&settings).unwrap();
    fs::write(settings.join("uv.toml"), "required-version = '==0.0.1'").unwrap();
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let time = client.call_tool_text("time__get_current_time", json!({ "timezone": "UTC" })).await;
    assert_contains(time, "+00:00");
}
