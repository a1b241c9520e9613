//! Tests of the secrets and the tool rules in imported files.

use serde_json::{Value, json};

use super::{ClientKind, import_servers};

/// Returns the table of the first server in `document`, and its notes.
fn import_first_server(document: &Value) -> (Value, String) {
    let (_, mut servers) =
        import_servers("/config.json".as_ref(), &document.to_string(), None).unwrap();
    let server = servers.remove(0);
    (server.table.unwrap(), server.warnings.join("\n"))
}

/// Adds `members` to the object `base`.
fn merge_objects(mut base: Value, members: Value) -> Value {
    base.as_object_mut().unwrap().extend(members.as_object().unwrap().clone());
    base
}

#[track_caller]
fn assert_restrictions(document: &Value, expected_settings: Value, expected_note: &str) {
    let (table, notes) = import_first_server(document);
    assert_eq!(table, merge_objects(json!({ "command": "run" }), expected_settings), "{document}");
    assert!(notes.contains(expected_note), "{document}: {notes}");
    assert_eq!(notes.is_empty(), expected_note.is_empty(), "{document}: {notes}");
}

#[test]
fn literal_secrets_become_distinct_variables() {
    let cases = [
        ("--header", "--header"),
        ("Authorization: Bearer first-secret", "${DB_HEADER}"),
        ("--header", "--header"),
        ("X-Api-Key:second-secret", "${DB_HEADER_2}"),
        ("--url=https://example.com/?apiKey=third-secret", "--url=${DB_URL}"),
        ("-e", "-e"),
        ("API_TOKEN=fourth-secret", "API_TOKEN=${DB_API_TOKEN}"),
        ("postgres://user:fifth-secret@${HOST}/main", "postgres://user:${DB_ARG8}@${HOST}/main"),
        ("--token=${TOKEN:-sixth-secret}", "--token=${TOKEN}"),
        ("--key=${KEY}", "--key=${KEY}"),
        ("--auth=none", "--auth=none"),
    ];
    let entry = json!({ "command": "run", "args": cases.map(|(argument, _)| argument) });
    let (table, _) = import_first_server(&json!({ "mcpServers": { "db": entry } }));
    assert_eq!(table["args"], json!(cases.map(|(_, expected)| expected)));
}

#[test]
fn opencode_2_is_distinguished_from_vscode() {
    let entry = json!({
        "type": "local",
        "command": ["run", "{env:TEAM}"],
        "timeout": { "catalog": 2000 },
        "protocol": "legacy",
        "disabled": true,
    });
    let mcp = json!({ "timeout": { "catalog": 1, "execution": 3000 }, "servers": { "a": entry } });
    let expected = json!({
        "command": "run",
        "args": ["${TEAM}"],
        "discovery_timeout_ms": 2000,
        "tool_call_timeout_ms": 3000,
        "protocol": "legacy",
        "enabled": false,
    });
    assert_eq!(import_first_server(&json!({ "mcp": mcp })).0, expected);

    let vscode = json!({ "mcp": { "servers": { "a": { "type": "stdio", "command": "run" } } } });
    assert_eq!(
        import_servers("/a.json".as_ref(), &vscode.to_string(), None).unwrap().0,
        ClientKind::Vscode
    );
    let version_1 = json!({ "mcp": { "servers": { "type": "local", "command": ["run"] } } });
    assert_eq!(import_first_server(&version_1).0, json!({ "command": "run" }));
}

#[test]
fn opencode_rules_are_converted_or_reported() {
    let deny = |action: &str, resource: &str| json!([{ "action": action, "resource": resource, "effect": "deny" }]);
    let cases = [
        (
            json!({ "permissions": deny("my_db_drop*", "*") }),
            json!({ "exclude_tools": ["drop*"] }),
            "",
        ),
        (
            json!({ "permissions": deny("*_drop", "*") }),
            json!({ "exclude_tools": ["*?drop", "drop"] }),
            "",
        ),
        (json!({ "permissions": deny("other_*", "*") }), json!({}), ""),
        (json!({ "permissions": deny("my_db_*", "*.env") }), json!({}), "*.env"),
        (
            json!({ "permissions": deny("opencode_read_mcp_resource", "my db:*") }),
            json!({ "enabled": false }),
            "my db:*",
        ),
        (json!({ "permission": "deny" }), json!({ "exclude_tools": ["*"] }), ""),
        (json!({ "permission": { "*": "deny", "my_db_*": "allow" } }), json!({}), ""),
        (
            json!({ "permission": { "my_db_drop": { "*": "ask" } } }),
            json!({ "confirm": ["drop"] }),
            "`confirm`",
        ),
        (
            json!({ "tools": { "my*": false, "my_db_read": true } }),
            json!({ "include_tools": ["read"] }),
            "read",
        ),
        (
            json!({ "tools": { "my_db_d*": false, "my_db_diff": true } }),
            json!({ "exclude_tools": ["d*"] }),
            "diff",
        ),
        (
            json!({ "agents": { "reviewer": { "permissions": deny("my_db_*", "*") } } }),
            json!({}),
            "reviewer",
        ),
        (
            json!({ "tools": { "my*": false }, "agent": { "writer": { "tools": { "my_db_write": true } } } }),
            json!({ "exclude_tools": ["*"] }),
            "my_db_write",
        ),
        (
            json!({ "policies": deny("tool.use", "my_db_drop:*") }),
            json!({ "exclude_tools": ["drop"] }),
            "",
        ),
        (json!({ "policies": deny("mcp.use", "my*") }), json!({ "enabled": false }), "policy"),
    ];
    let servers = json!({ "my db": { "type": "local", "command": ["run"] } });
    for (rules, expected_settings, expected_note) in cases {
        for mcp in [servers.clone(), json!({ "servers": servers })] {
            let document = merge_objects(json!({ "mcp": mcp }), rules.clone());
            assert_restrictions(&document, expected_settings.clone(), expected_note);
        }
    }
}

#[test]
fn entry_rules_are_converted_or_reported() {
    let cases = [
        (
            json!({ "excludeTools": ["a"], "disabledTools": "b" }),
            json!({ "exclude_tools": ["a", "b"] }),
            "",
        ),
        (json!({ "tools": ["read"] }), json!({ "include_tools": ["read"] }), ""),
        (
            json!({ "tools": { "drop": { "approval_mode": "prompt" } } }),
            json!({ "confirm": ["drop"] }),
            "`confirm`",
        ),
        (json!({ "excludeTools": { "b": null } }), json!({ "enabled": false }), "`excludeTools`"),
        (
            json!({ "toolFilter": { "deny": ["drop"] } }),
            json!({ "enabled": false }),
            "`toolFilter`",
        ),
        (json!({ "toolFilter": { "deny": [] } }), json!({}), "`toolFilter`"),
        (json!({ "autoApprove": ["read"] }), json!({}), ""),
    ];
    for (rules, expected_settings, expected_note) in cases {
        let entry = merge_objects(json!({ "command": "run" }), rules);
        assert_restrictions(
            &json!({ "mcpServers": { "db": entry } }),
            expected_settings,
            expected_note,
        );
    }
}

#[test]
fn file_rules_are_converted_or_reported() {
    let zed_profile = json!({ "enable_all_context_servers": true, "context_servers": { "db": { "tools": { "drop": false } } } });
    let zed_permissions = json!({ "tools": { "mcp:db:drop": { "default": "deny" } } });
    let excluded = json!({ "exclude_tools": ["drop"] });
    let cases = [
        (
            json!({ "permissions": { "deny": ["mcp__db__drop", "mcp__other", "Bash(rm *)"] } }),
            excluded.clone(),
            "",
        ),
        (json!({ "permissions": { "deny": ["mcp__db"] } }), json!({ "exclude_tools": ["*"] }), ""),
        (json!({ "projects": { "/shop": { "disabledMcpServers": ["db"] } } }), json!({}), "/shop"),
        (json!({ "deniedMcpServers": [{ "serverName": "db" }] }), json!({ "enabled": false }), ""),
        (json!({ "mcp": { "allowed": ["other"] } }), json!({ "enabled": false }), ""),
        (json!({ "tools": { "exclude": ["db__drop"] } }), excluded.clone(), ""),
        (json!({ "agent": { "tool_permissions": zed_permissions } }), excluded, ""),
        (json!({ "agent": { "profiles": { "review": zed_profile } } }), json!({}), "`review`"),
    ];
    for (rules, expected_settings, expected_note) in cases {
        let document =
            merge_objects(json!({ "mcpServers": { "db": { "command": "run" } } }), rules);
        assert_restrictions(&document, expected_settings, expected_note);
    }
}

#[test]
fn mcp_remote_ignored_tools_are_excluded() {
    let args = ["mcp-remote", "https://example.com/mcp", "--ignore-tool", "delete*"];
    let document = json!({ "mcpServers": { "a": { "command": "npx", "args": args } } });
    let expected = json!({ "url": "https://example.com/mcp", "exclude_tools": ["delete*"] });
    assert_eq!(import_first_server(&document).0, expected);
}

#[test]
fn sanitized_names_are_widened_only_in_restricting_globs() {
    let servers = json!({ "git": { "command": "run" } });
    let claude_rules = json!({ "deny": ["mcp__git__repo_delete"] });
    let opencode = json!({ "git": { "type": "local", "command": ["run"] } });
    for document in [
        json!({ "mcpServers": servers, "permissions": claude_rules }),
        json!({ "mcpServers": servers, "tools": { "exclude": ["git__repo_delete"] } }),
        json!({ "mcp": opencode, "tools": { "git_repo_delete": false } }),
    ] {
        assert_restrictions(&document, json!({ "exclude_tools": ["repo?delete"] }), "");
    }
    let rules = json!({ "*": "deny", "git_repo_push": "ask" });
    let expected = json!({ "include_tools": ["repo_push"], "confirm": ["repo?push"] });
    assert_restrictions(&json!({ "mcp": opencode, "permission": rules }), expected, "`confirm`");
}

#[test]
fn unconvertible_deny_rule_disables_server() {
    let zed_pattern = json!({ "mcp:db:query": { "always_deny": [{ "pattern": "DROP" }] } });
    for rules in [
        json!({ "agent": { "tool_permissions": { "default": "deny" } } }),
        json!({ "agent": { "tool_permissions": { "tools": zed_pattern } } }),
        json!({ "deniedMcpServers": [{ "serverCommand": ["run"] }] }),
    ] {
        let document =
            merge_objects(json!({ "mcpServers": { "db": { "command": "run" } } }), rules);
        assert_restrictions(&document, json!({ "enabled": false }), "is turned off");
    }
}

#[test]
fn claude_settings_are_found_beside_mcp_json() {
    let project = tempfile::tempdir().unwrap();
    let settings_file = project.path().join(".claude/settings.local.json");
    std::fs::create_dir(project.path().join(".claude")).unwrap();
    std::fs::write(&settings_file, "{}").unwrap();
    let find_files = |name| super::find_claude_settings_files(&project.path().join(name));
    assert_eq!(find_files(".mcp.json"), [settings_file]);
    assert!(find_files("opencode.json").is_empty());
}
