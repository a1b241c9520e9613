//! Imports servers from the config files of MCP clients, and renders the gateway's entry for them.

mod command_line;
mod documents;
mod entry;

mod opencode;
mod restrictions;
mod secrets;
mod snippets;
#[cfg(test)]
mod tests;
mod variables;

use std::path::{Path, PathBuf};

pub use entry::ImportedServer;
pub use snippets::render_config_snippet;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum ClientKind {
    ClaudeDesktop,
    ClaudeCode,
    Cursor,
    Vscode,
    Windsurf,
    Cline,
    Gemini,
    Codex,
    Zed,
    Opencode,
    #[value(alias = "cordis", alias = "dsh")]
    DeepseekHarness,
}

/// A message gives a line number and never quotes the line, because these files hold secrets.
#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("line {line} is not valid TOML: {reason}")]
    InvalidToml { line: usize, reason: String },
    #[error("line {line} is not valid YAML")]
    InvalidYaml { line: u64 },
    #[error("line {line} is not valid JSON: {reason}")]
    InvalidJson { line: usize, reason: String },
    #[error("it has no MCP servers where {} keeps them", .0.get_display_name())]
    NoServers(ClientKind),
}

impl ClientKind {
    fn get_metadata(self) -> (&'static str, &'static str) {
        match self {
            Self::ClaudeDesktop => ("Claude Desktop", "claude_desktop_config.json"),
            Self::ClaudeCode => ("Claude Code", ".mcp.json"),
            Self::Cursor => ("Cursor", ".cursor/mcp.json"),
            Self::Vscode => ("VS Code", ".vscode/mcp.json"),
            Self::Windsurf => ("Windsurf", "~/.codeium/windsurf/mcp_config.json"),
            Self::Cline => ("Cline", "cline_mcp_settings.json"),
            Self::Gemini => ("Gemini CLI", ".gemini/settings.json"),
            Self::Codex => ("Codex", "~/.codex/config.toml"),
            Self::Zed => ("Zed", "Zed's settings.json"),
            Self::Opencode => ("OpenCode", "opencode.json"),
            Self::DeepseekHarness => ("DeepSeek Harness", "cordis.patch.yml"),
        }
    }

    pub fn get_display_name(self) -> &'static str {
        self.get_metadata().0
    }

    pub fn get_config_path(self) -> &'static str {
        self.get_metadata().1
    }
}

/// Converts the servers in `text`, the content of `path`. It runs no command and contacts no URL.
pub fn import_servers(
    path: &Path,
    text: &str,
    client: Option<ClientKind>,
) -> Result<(ClientKind, Vec<ImportedServer>), ImportError> {
    let document = documents::parse_document(path, text, client)?;
    let client = client.unwrap_or_else(|| documents::detect_client(path, &document));
    let entries = documents::list_server_entries(client, &document);
    if entries.is_empty() {
        return Err(ImportError::NoServers(client));
    }
    let servers = entries.into_iter().map(|(name, entry)| {
        let restrictions = restrictions::collect_restrictions(client, &document, &name, &entry);
        entry::convert_server_entry(client, &name, &entry, &restrictions)
    });
    Ok((client, servers.collect()))
}

/// Returns the files with Claude Code's tool rules for the project whose `.mcp.json` is `path`.
pub fn find_claude_settings_files(path: &Path) -> Vec<PathBuf> {
    if !path.ends_with(".mcp.json") {
        return Vec::new();
    }
    let is_settings_file = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("settings") && name.ends_with(".json")
    };
    let entries = std::fs::read_dir(path.with_file_name(".claude")).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.map(|entry| entry.path()).filter(is_settings_file).collect();
    files.sort();
    files
}
