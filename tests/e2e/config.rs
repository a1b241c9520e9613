//! Reading the settings, and reporting their errors.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn check_reports_each_error_with_line_and_correction() {
    let config = r#"public_url = "hunter2.example.com"
[servers.files]
comand = "sh"
warm_idle_ms = "5 minutes"
isolation = "usr"
args = [
  "-y",
  "${TICKET_TOKEN}",
]
[servers."bad name"]
url = "hunter2"
[servers.empty]
[groups.support]
allow = ["files"]
[profile.local]
serach = {}
[profile.prod]
"#;
    let mut environment = TestEnvironment::new(config).await;
    environment.set_env("TICKETS_TOKEN", "hunter2");
    environment.set_env("GATEWAY_ASYNC__WAIT_MS", "hunter2");
    environment.set_env("GATEWAY_PORT", "tcp://gateway:8080");
    let output = environment.run_command(&["check"]);
    assert_eq!(output.status.code(), Some(1));
    let expected = r#"GATEWAY_ASYNC__WAIT_MS: error: async.wait_ms: must be a whole number, 0 or more, without a unit
gateway.toml:1: error: public_url: must be a whole URL, such as "https://mcp.example.com"
gateway.toml:3: error: servers.files.comand: unknown key; did you mean `command`?
gateway.toml:4: error: servers.files.warm_idle_ms: must be a whole number, 0 or more, without a unit
gateway.toml:5: error: servers.files.isolation: must be one of "user", "shared", "session"
gateway.toml:8: error: servers.files.args.1: the variable TICKET_TOKEN is not set, or is empty; did you mean TICKETS_TOKEN? Otherwise set it, or give a default with ${TICKET_TOKEN:-…}
gateway.toml:10: error: servers.bad name: a server's name has 1 to 32 letters, digits, `_` and `-`
gateway.toml:11: error: servers.bad name.url: must be a whole URL, such as "https://example.com/mcp"
gateway.toml:12: error: servers.empty: needs `command` (a local program) or `url` (a remote server)
gateway.toml:14: error: groups.support.allow.0: a pattern is written "server/tool", such as "files/*"
gateway.toml:16: error: profile.local.serach: unknown key; did you mean `search`?
gateway.toml:17: error: profile.prod: the tables here are [profile.local] and [profile.web]; choose one with --profile
Found 12 errors.
"#;
    assert_eq!(decode_stdout(&output), expected);
    assert_contains(decode_stderr(&environment.run_command(&["serve"])), "gateway.toml:3: error");
}

#[tokio::test]
async fn toml_syntax_error_omits_source_text() {
    let environment = TestEnvironment::new(
        "[servers.a]\ncommand = \"sh\"\nenv = { TOKEN = hunter2 }\n\n[limits]\nspeed = 1\n",
    )
    .await;
    let report = decode_stdout(&environment.run_command(&["check"]));
    assert_contains(&report, "gateway.toml:3: error: not valid TOML");
    assert!(!report.contains("hunter2"), "{report}");
    assert_contains(
        decode_stdout(&environment.run_command(&["check", "--config", "absent.toml"])),
        "absent.toml: error: cannot be read",
    );
}

#[tokio::test]
async fn later_layers_override_earlier_layers_and_variables_expand() {
    let env = r#"env = { A = "file", B = "file", C = "file", D = "${UNSET:-default} $HOME $${x} ${file:secret.txt} ${instance_dir}" }"#;
    let profiles = "\n[profile.web.servers.my-mock.env]\nB = \"web\"\nC = \"web\"\n[profile.local.servers.my-mock.env]\nA = \"${UNSET}\"";
    let mut environment =
        TestEnvironment::new(&(build_fixture_table("my-mock", "") + env + profiles)).await;
    std::fs::write(environment.resolve_path("secret.txt"), "\u{feff}from a file\r\n").unwrap();
    environment.set_env("GATEWAY_SERVERS__MY_MOCK__ENV__C", "007");
    let gateway = environment.start_gateway();
    let observed =
        gateway.connect_client(ProtocolMode::Legacy).await.get_process_info("my-mock").await;
    let expanded =
        format!("default $HOME ${{x}} from a file {}", observed["cwd"].as_str().unwrap());
    assert_eq!(
        ["A", "B", "C", "D"].map(|name| &observed["env"][name]),
        [&json!("file"), &json!("web"), &json!("007"), &json!(expanded)]
    );
}

#[tokio::test]
async fn config_accepts_bom_crlf_and_key_case_variants() {
    let saved = "\u{feff}# A comment\r\n[Servers.Mock]\r\nCommand = 'sh' # the shell\r\nwarmIdleMs = 5\r\nisolation = \"Shared\"\r\n";
    let environment = TestEnvironment::new(saved).await;
    assert!(
        environment
            .run_checked_command(&["check"])
            .ends_with("\nValid under the web profile: 1 server (Mock).")
    );
    environment.write_config(&format!("{saved}warm_idle_ms = 6\r\n"));
    assert_contains(
        decode_stdout(&environment.run_command(&["check"])),
        "servers.Mock.warmIdleMs: `warm_idle_ms` is set twice",
    );
}

#[tokio::test]
async fn local_profile_requires_no_key_and_rejects_non_loopback_addresses() {
    let mut environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    environment.profile = "local";
    let gateway = environment.start_gateway();
    let cwd =
        gateway.connect_client(ProtocolMode::Legacy).await.get_process_info("mock").await["cwd"]
            .take();
    assert_eq!(std::path::Path::new(cwd.as_str().unwrap()), environment.resolve_path(""));
    environment.write_config("listen = \"0.0.0.0:8080\"");
    assert_contains(
        decode_stdout(&environment.run_command(&["check"])),
        "gateway.toml:1: error: listen: the local profile has no sign-in",
    );
}

#[tokio::test]
async fn starter_config_is_used_without_file_and_reports_missing_requirements() {
    let mut environment = TestEnvironment::new("").await;
    std::fs::remove_file(environment.resolve_path("gateway.toml")).unwrap();
    let empty_directory = environment.resolve_path("logs").display().to_string();
    for variable in ["PATH", "HOME", "XDG_CONFIG_HOME"] {
        environment.set_env(variable, &empty_directory);
    }
    let gateway = environment.start_gateway_with_catalogs().await;
    assert_contains(environment.read_log(), "`npx` was not found: install Node.js");
    assert_contains(environment.read_log(), "`uvx` was not found: install uv");
    let list = gateway
        .connect_client(ProtocolMode::Legacy)
        .await
        .request_result("tools/list", json!({}))
        .await;
    assert_contains(list.to_string(), "files, memory, time");
}

#[tokio::test]
async fn unmatchable_rule_is_reported() {
    let rules =
        "[groups.g]\ndeny = [\n\"a\",\n\"b\",\n\"mock/mcp__mock__shell\",\n\"mokc/shell\",\n]";
    let report = decode_stdout(
        &TestEnvironment::new(&(rules.to_owned() + &build_fixture_table("mock", "")))
            .await
            .run_command(&["check"]),
    );
    for part in [
        ":3: error: groups.g.deny.0",
        ":4: error: groups.g.deny.1",
        "without the gateway's prefix",
        "matches no server's name",
    ] {
        assert_contains(&report, part);
    }
}

/// More than all other threads of a gateway, so that the total shows how many workers it has.
const WORKER_COUNT: usize = 64;

async fn count_gateway_threads(environment: &TestEnvironment) -> usize {
    let gateway = environment.start_single_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    assert_eq!(client.call_tool_text("mock__echo", json!({ "text": "hi" })).await, "hi");
    let thread_directory = format!("/proc/{}/task", gateway.process.0.id());
    let thread_count = std::fs::read_dir(thread_directory).unwrap().count();
    gateway.stop();
    thread_count
}

#[tokio::test]
async fn worker_threads_sets_thread_count_and_variable_overrides_file() {
    let config = format!("worker_threads = {WORKER_COUNT}") + &build_fixture_table("mock", "");
    let mut environment = TestEnvironment::new(&config).await;
    environment.env.retain(|(variable, _)| variable != WORKER_THREADS_VARIABLE);
    let thread_count = count_gateway_threads(&environment).await;
    assert!((WORKER_COUNT + 1..2 * WORKER_COUNT).contains(&thread_count), "{thread_count} threads");

    environment.set_env(WORKER_THREADS_VARIABLE, "1");
    let thread_count = count_gateway_threads(&environment).await;
    assert!(thread_count < WORKER_COUNT / 2, "{thread_count} threads");
}

#[tokio::test]
async fn worker_threads_out_of_range_is_rejected() {
    let mut environment = TestEnvironment::new("").await;
    for value in ["0", "1025"] {
        environment.set_env(WORKER_THREADS_VARIABLE, value);
        let output = environment.run_command(&["check"]);
        assert!(!output.status.success(), "{value}");
        assert_contains(decode_stdout(&output), "error: worker_threads");
    }
}
