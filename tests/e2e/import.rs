//! `gateway import`, `connect` and `completions`.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

/// Returns the imported servers and the command's messages. A BOM and CRLF must not change them.
async fn import_servers(name: &str, text: &str) -> (Value, String) {
    let environment = TestEnvironment::new("").await;
    let import = |text: String| {
        fs::write(environment.resolve_path(name), text).unwrap();
        let output = environment.run_command(&["import", name, "--dry-run"]);
        assert!(
            output.status.success()
                && !(decode_stdout(&output) + &decode_stderr(&output)).contains("hunter2"),
            "{}",
            decode_stderr(&output)
        );
        (
            toml::from_str::<Value>(&decode_stdout(&output)).unwrap()["servers"].take(),
            decode_stderr(&output),
        )
    };
    let clean = import(text.into());
    assert_eq!(import(format!("\u{feff}{}", text.replace('\n', "\r\n"))), clean);
    clean
}

#[tokio::test]
async fn import_converts_timeouts_and_variables_per_client_format() {
    let entry = r#"{ "a": { "command": "run", "args": ["$A", "${B}", "${env:C}", "{env:D}",], "timeout": 30 } /* mine */ }"#;
    for (file, key, args, (setting, ms)) in [
        (
            ".mcp.json",
            "mcpServers",
            ["$A", "${B}", "$${env:C}", "{env:D}"],
            ("tool_call_timeout_ms", 30),
        ),
        (
            "claude_desktop_config.json",
            "mcpServers",
            ["$A", "$${B}", "$${env:C}", "{env:D}"],
            ("tool_call_timeout_ms", 30),
        ),
        (
            "settings.json",
            "mcpServers",
            ["${A}", "${B}", "$${env:C}", "{env:D}"],
            ("tool_call_timeout_ms", 30),
        ),
        (
            "cline_mcp_settings.json",
            "mcpServers",
            ["$A", "$${B}", "${C}", "{env:D}"],
            ("tool_call_timeout_ms", 30_000),
        ),
        (
            "mcp_config.json",
            "mcpServers",
            ["$A", "$${B}", "${C}", "{env:D}"],
            ("tool_call_timeout_ms", 30),
        ),
        (
            "mcp.json",
            "mcpServers",
            ["$A", "$${B}", "${C}", "{env:D}"],
            ("tool_call_timeout_ms", 30),
        ),
        ("mcp.json", "servers", ["$A", "$${B}", "${C}", "{env:D}"], ("tool_call_timeout_ms", 30)),
        (
            "settings.json",
            "context_servers",
            ["$A", "$${B}", "$${env:C}", "{env:D}"],
            ("tool_call_timeout_ms", 30_000),
        ),
        (
            "opencode.json",
            "mcp",
            ["$A", "$${B}", "$${env:C}", "${D}"],
            ("discovery_timeout_ms", 30),
        ),
    ] {
        let (servers, _) =
            import_servers(file, &format!("// saved by hand\n{{ \"{key}\": {entry}, }}")).await;
        assert_eq!(
            servers["a"],
            json!({ "command": "run", "args": args, setting: ms }),
            "{file} with {key}"
        );
    }
}

#[tokio::test]
async fn import_removes_wrappers_and_omits_secrets() {
    let file = json!({ "mcpServers": {
        "My Browser": { "command": "cmd.exe", "args": ["/C", "npx @playwright/mcp --api-key hunter2 C:\\shots"] },
        "db": { "command": "wsl", "args": ["-d", "Debian", "run", "postgres://u:hunter2@db/x"], "env": { "API_KEY": "hunter2", "PORT": 5 } },
        "desk": { "command": "npx", "args": ["mcp-remote@1", "https://desk.example.com/mcp", "--header", "Authorization: ${H}"], "env": { "H": "Bearer hunter2" } },
        "old": { "url": "https://old.example.com/sse" },
        "socket": { "type": "ws", "url": "wss://example.com" },
    } });
    let (servers, output_text) =
        import_servers("claude_desktop_config.json", &file.to_string()).await;
    let expected = json!({
        "My-Browser": { "command": "npx", "args": ["@playwright/mcp", "--api-key", "${MY_BROWSER_API_KEY}", "C:\\shots"], "isolation": "session" },
        "db": { "command": "run", "args": ["${DB_ARG1}"], "env": { "API_KEY": "${DB_API_KEY}", "PORT": "5" } },
        "desk": { "url": "https://desk.example.com/mcp", "headers": { "Authorization": "Bearer ${DESK_TOKEN}" } },
        "old": { "url": "https://old.example.com/sse" },
    });
    assert_eq!(servers, expected);
    for part in
        ["Windows path", "socket: skipped", "DB_API_KEY, DB_ARG1, DESK_TOKEN, MY_BROWSER_API_KEY"]
    {
        assert_contains(&output_text, part);
    }
}

#[tokio::test]
async fn import_preserves_restrictions_and_executes_no_code() {
    let codex = "[mcp_servers.a]\ncommand = 'run'\nenabled_tools = []\nstartup_timeout_sec = 1.5\nenv_vars = ['X']\nenabled = false";
    let expected = json!({ "command": "run", "env": { "X": "${X}" }, "include_tools": [], "connect_timeout_ms": 1500, "enabled": false });
    assert_eq!(import_servers("config.toml", codex).await.0["a"], expected);
    let opencode = r#"{ "mcp": { "a": { "command": ["run"] }, "b": { "command": ["run"] } }, "tools": { "a_drop*": false, "b*": false } }"#;
    let (servers, _) = import_servers("opencode.jsonc", opencode).await;
    assert_eq!(
        [&servers["a"]["exclude_tools"], &servers["b"]["exclude_tools"]],
        [&json!(["drop*"]), &json!(["*"])]
    );
    let opencode_2 = r#"{
        // Version 2 has its servers where VS Code's settings have theirs.
        "mcp": { "servers": { "a": { "type": "local", "command": ["run", "{env:TEAM}"] } } },
        "permissions": [{ "action": "a_drop*", "resource": "*", "effect": "deny" }],
    }"#;
    let expected = json!({ "command": "run", "args": ["${TEAM}"], "exclude_tools": ["drop*"] });
    assert_eq!(import_servers("copy.jsonc", opencode_2).await.0["a"], expected);

    let cordis = "- insert:\n  - id: x\n    config: { serverName: a, command: run, warmIdleMs: 0, routingHints: [文件] }\n  \
                  - id: x\n    config:\n      serverName: b\n      command: run\n      cwd: !!js evil()\n  - id: y\n    config: { mode: manager }\n";
    let expected = json!({ "a": { "command": "run", "routing_hints": ["文件"], "warm_idle_ms": 0 }, "b": { "command": "run", "enabled": false } });
    assert_eq!(import_servers("cordis.patch.yml", cordis).await.0, expected);
}

#[tokio::test]
async fn import_preserves_existing_config_and_is_idempotent() {
    let before = "# Ours\r\n[servers.mock] # the first\r\ncommand = 'sh'\r\n";
    let environment = TestEnvironment::new(before).await;
    fs::write(
        environment.resolve_path("mcp.json"),
        json!({ "mcpServers": { "mock": { "command": get_fixture_binary_path() } } }).to_string(),
    )
    .unwrap();
    environment.run_checked_command(&["import", "mcp.json"]);
    assert_contains(
        decode_stderr(&environment.run_command(&["import", "mcp.json"])),
        "is there already",
    );
    let added = format!("\r\n[servers.mock-2]\r\ncommand = {:?}\r\n", get_fixture_binary_path());
    assert_eq!(
        fs::read_to_string(environment.resolve_path("gateway.toml")).unwrap(),
        before.to_owned() + &added
    );
    assert_eq!(
        get_result_text(&environment.run_json_command(&[
            "call",
            "mcp__mock-2__echo",
            r#"{"text":"hi"}"#
        ])),
        "hi"
    );

    for (broken, expected_reason) in [
        ("{\n\"a\": hunter2 }".into(), "line 2 is not valid JSON"),
        ("[".repeat(100_000), "not valid JSON"),
        ("{}".into(), "no MCP servers"),
    ] {
        fs::write(environment.resolve_path("mcp.json"), broken).unwrap();
        let output_text = decode_stderr(&environment.run_command(&["import", "mcp.json"]));
        assert!(
            output_text.contains(expected_reason) && !output_text.contains("hunter2"),
            "{output_text}"
        );
    }
}

#[tokio::test]
async fn client_snippet_round_trips_in_each_client_format() {
    let environment = TestEnvironment::new("public_url = \"https://mcp.example.com/mcp/\"").await;
    for client in [
        "claude-desktop",
        "claude-code",
        "cursor",
        "vscode",
        "windsurf",
        "cline",
        "gemini",
        "codex",
        "zed",
        "opencode",
        "deepseek-harness",
    ] {
        fs::write(
            environment.resolve_path("snippet"),
            environment.run_checked_command(&["connect", client]),
        )
        .unwrap();
        let table = environment.run_checked_command(&[
            "import",
            "snippet",
            "--client",
            client,
            "--dry-run",
        ]);
        assert!(
            table.contains("\"https://mcp.example.com/mcp\"")
                && table.contains("${GATEWAY_")
                && !table.contains("enabled"),
            "{table}"
        );
    }
    assert_contains(
        environment.run_checked_command(&["connect", "vscode"]),
        r#""Gateway-Workspace": "${workspaceFolder}""#,
    );
    assert_contains(environment.run_checked_command(&["completions", "bash"]), "set-groups");
}
