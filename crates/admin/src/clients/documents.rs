//! Parses a client's config file, detects the client, and lists the server entries.

use std::{collections::BTreeMap, path::Path};

use serde::{Deserialize, de};
use serde_json::Value;
use serde_saphyr::Tagged;

use super::{ClientKind, ImportError, opencode};

/// Replaces a YAML value that is JavaScript.
pub const JAVASCRIPT_PLACEHOLDER: &str = "\u{0}code";

pub fn parse_document(
    path: &Path,
    text: &str,
    client: Option<ClientKind>,
) -> Result<Value, ImportError> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    match (client, extension.as_str()) {
        (Some(ClientKind::Codex), _) | (None, "toml") => toml::from_str(text).map_err(|error| {
            let line = error.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
            ImportError::InvalidToml { line, reason: error.message().into() }
        }),
        (Some(ClientKind::DeepseekHarness), _) | (None, "yml" | "yaml") => {
            serde_saphyr::from_str(text).map(|YamlNode(value)| value).map_err(|error| {
                ImportError::InvalidYaml {
                    line: error.location().map_or(1, |location| location.line()),
                }
            })
        }
        _ => jsonc_parser::parse_to_serde_value(text, &Default::default()).map_err(|error| {
            ImportError::InvalidJson {
                line: error.line_display(),
                reason: error.kind().to_string(),
            }
        }),
    }
}

/// Several clients use `mcpServers` with different semantics. A client-specific key takes
/// precedence over the file name, which users change.
pub fn detect_client(path: &Path, document: &Value) -> ClientKind {
    let has_key = |key: &str| !document[key].is_null();
    let servers: Vec<_> = document["mcpServers"]
        .as_object()
        .into_iter()
        .flat_map(|servers| servers.values())
        .collect();
    let has_entry_key =
        |keys: &[&str]| servers.iter().any(|server| keys.iter().any(|key| !server[key].is_null()));
    let text = document["mcpServers"].to_string();
    let path = std::path::absolute(path).unwrap_or_default();
    let name: String =
        path.iter().rev().take(2).map(|part| part.to_string_lossy().to_lowercase() + "/").collect();
    let heuristics = [
        (ClientKind::DeepseekHarness, document.is_array()),
        (ClientKind::Codex, has_key("mcp_servers")),
        (ClientKind::Zed, has_key("context_servers")),
        (
            ClientKind::Opencode,
            has_key("mcp") && (name.contains("opencode") || opencode::has_opencode_keys(document)),
        ),
        (ClientKind::Vscode, has_key("servers") || document["mcp"]["servers"].is_object()),
        (ClientKind::Opencode, has_key("mcp") && servers.is_empty()),
        (
            ClientKind::ClaudeCode,
            has_key("projects") || has_entry_key(&["headersHelper", "alwaysLoad"]),
        ),
        (ClientKind::Gemini, has_entry_key(&["httpUrl", "trust", "includeTools", "excludeTools"])),
        (ClientKind::Windsurf, has_entry_key(&["serverUrl"])),
        (
            ClientKind::Cline,
            has_entry_key(&["transportType", "autoApprove"])
                || text.contains("\"streamableHttp\"")
                || name.contains("cline"),
        ),
        (ClientKind::Cursor, has_entry_key(&["envFile", "auth"]) || name.contains("cursor")),
        (ClientKind::ClaudeCode, name.starts_with(".mcp.json")),
        (ClientKind::Gemini, name.contains("gemini") || name.starts_with("settings.json")),
        (ClientKind::Windsurf, name.contains("mcp_config")),
        (ClientKind::ClaudeDesktop, has_key("globalShortcut") || name.contains("claude_desktop")),
        (ClientKind::Cursor, text.contains("${env:") || text.contains("${workspaceFolder")),
    ];
    heuristics
        .into_iter()
        .find_map(|(client, is_match)| is_match.then_some(client))
        .unwrap_or(ClientKind::ClaudeCode)
}

/// Returns each server's name and entry.
pub fn list_server_entries(client: ClientKind, document: &Value) -> Vec<(String, Value)> {
    let members =
        |table: &Value| table.as_object().cloned().into_iter().flatten().collect::<Vec<_>>();
    let contains_name = |list: &Value, name: &str| {
        list.as_array().is_some_and(|names| names.iter().any(|listed| listed == name))
    };
    let disable_entries = |entries: Vec<(String, Value)>, is_disabled: &dyn Fn(&str) -> bool| {
        let mark_entry = |(name, mut entry): (String, Value)| {
            if let Some(entry) = entry.as_object_mut().filter(|_| is_disabled(&name)) {
                entry.insert("disabled".into(), true.into());
            }
            (name, entry)
        };
        entries.into_iter().map(mark_entry).collect::<Vec<_>>()
    };
    match client {
        ClientKind::Vscode => {
            [members(&document["servers"]), members(&document["mcp"]["servers"])].concat()
        }
        ClientKind::Codex => members(&document["mcp_servers"]),
        ClientKind::Zed => members(&document["context_servers"]),
        ClientKind::Opencode => opencode::list_servers(document),
        ClientKind::DeepseekHarness => list_cordis_entries(document),
        _ => {
            let projects = members(&document["projects"]);
            let scopes =
                std::iter::once(document).chain(projects.iter().map(|(_, project)| project));
            scopes
                .flat_map(|scope| {
                    disable_entries(members(&scope["mcpServers"]), &|name| {
                        contains_name(&scope["disabledMcpServers"], name)
                    })
                })
                .collect()
        }
    }
}

/// The file also holds other plugins, a manager that is no server, and rows that override by `id`.
fn list_cordis_entries(document: &Value) -> Vec<(String, Value)> {
    let operations = || document.as_array().into_iter().flatten();
    let rows =
        operations().flat_map(|operation| operation["insert"].as_array().into_iter().flatten());
    let servers = rows.filter_map(|row| {
        let mut config = row["config"].as_object().cloned().unwrap_or_default();
        let mut disabled = row["disabled"].clone();
        for patch in operations().filter(|patch| !row["id"].is_null() && patch["id"] == row["id"]) {
            config.extend(patch["config"].as_object().cloned().into_iter().flatten());
            disabled = patch.get("disabled").cloned().unwrap_or(disabled);
        }
        config.insert("disabled".into(), (!disabled.is_null() && disabled != false).into());
        let is_server = config.contains_key("command") || config.contains_key("url");
        let name =
            config.shift_remove("serverName").or_else(|| is_server.then(|| row["id"].clone()))?;
        Some((name.as_str().unwrap_or("server").to_owned(), config.into()))
    });
    servers.collect()
}

/// A YAML value in which [`JAVASCRIPT_PLACEHOLDER`] replaces each node that is tagged `!!js`.
struct YamlNode(Value);

impl<'de> Deserialize<'de> for YamlNode {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Tagged(UntaggedYamlValue(value), tag) = Tagged::deserialize(deserializer)?;
        Ok(Self(if tag.is_some_and(|tag| tag.contains(":js") || tag.starts_with("!js")) {
            JAVASCRIPT_PLACEHOLDER.into()
        } else {
            value
        }))
    }
}

struct UntaggedYamlValue(Value);

impl<'de> Deserialize<'de> for UntaggedYamlValue {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(YamlValueVisitor).map(Self)
    }
}

struct YamlValueVisitor;

macro_rules! visit_scalars {
    ($($method:ident: $kind:ty),*) => {
        $(fn $method<E>(self, value: $kind) -> Result<Value, E> { Ok(value.into()) })*
    };
}

impl<'de> de::Visitor<'de> for YamlValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("any value")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Value, A::Error> {
        let items = Vec::<YamlNode>::deserialize(de::value::SeqAccessDeserializer::new(items))?;
        Ok(items.into_iter().map(|YamlNode(item)| item).collect())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, members: A) -> Result<Value, A::Error> {
        let members = BTreeMap::<String, YamlNode>::deserialize(
            de::value::MapAccessDeserializer::new(members),
        )?;
        Ok(members.into_iter().map(|(key, YamlNode(value))| (key, value)).collect())
    }
}
