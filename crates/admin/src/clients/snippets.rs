//! Renders the gateway's entry in each client's config format.

use serde_json::{Value, json};

use super::ClientKind;

/// Keys come from `GATEWAY_KEY` wherever the client can read a variable.
pub fn render_config_snippet(client: ClientKind, url: &str, needs_key: bool) -> String {
    // A client without a variable for its project directory is identified by its session.
    let (key, workspace) = match client {
        ClientKind::ClaudeCode => ("${GATEWAY_KEY}", Some("${PWD:-}")),
        ClientKind::Gemini => ("${GATEWAY_KEY}", Some("${PWD}")),
        ClientKind::Cursor | ClientKind::Vscode => {
            ("${env:GATEWAY_KEY}", Some("${workspaceFolder}"))
        }
        ClientKind::Windsurf | ClientKind::Cline => ("${env:GATEWAY_KEY}", None),
        ClientKind::Opencode => ("{env:GATEWAY_KEY}", Some("{env:PWD}")),
        ClientKind::ClaudeDesktop
        | ClientKind::Codex
        | ClientKind::Zed
        | ClientKind::DeepseekHarness => ("<your key>", None),
    };
    let authorization = needs_key.then(|| ("Authorization", format!("Bearer {key}")));
    let headers: Value = authorization
        .into_iter()
        .chain(workspace.map(|name| ("Gateway-Workspace", name.into())))
        .collect();
    let (list, entry) = match client {
        // Its file takes no URL.
        ClientKind::ClaudeDesktop => {
            let env: Value = needs_key.then_some(("GATEWAY_KEY", key)).into_iter().collect();
            (
                "mcpServers",
                json!({ "command": "gateway", "args": ["stdio", "--url", url], "env": env }),
            )
        }
        ClientKind::ClaudeCode | ClientKind::Gemini => {
            ("mcpServers", json!({ "type": "http", "url": url, "headers": headers }))
        }
        ClientKind::Cursor => ("mcpServers", json!({ "url": url, "headers": headers })),
        ClientKind::Vscode => {
            ("servers", json!({ "type": "http", "url": url, "headers": headers }))
        }
        ClientKind::Windsurf => ("mcpServers", json!({ "serverUrl": url, "headers": headers })),
        ClientKind::Cline => {
            ("mcpServers", json!({ "type": "streamableHttp", "url": url, "headers": headers }))
        }
        ClientKind::Zed => ("context_servers", json!({ "url": url, "headers": headers })),
        ClientKind::Opencode => {
            ("mcp", json!({ "type": "remote", "url": url, "headers": headers, "oauth": false }))
        }
        ClientKind::Codex => {
            let key = if needs_key { "bearer_token_env_var = \"GATEWAY_KEY\"\n" } else { "" };
            return format!(
                "[mcp_servers.gateway]\nurl = {}\n{key}env_http_headers = {{ Gateway-Workspace = \"PWD\" }}\n\
                 startup_timeout_sec = 30\ntool_timeout_sec = 120",
                json!(url)
            );
        }
        ClientKind::DeepseekHarness => {
            return format!(
                "- insert:\n    - id: gateway\n      name: '@deepseek-ai/dsh-mcp-client'\n      config:\n        \
                 transport: streamable-http\n        serverName: gateway\n        url: {}\n        headers: {headers}",
                json!(url)
            );
        }
    };
    format!("{:#}", json!({ list: { "gateway": entry } }))
}
