//! Converts text from a client's file to the gateway's variable syntax.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{ClientKind, documents::JAVASCRIPT_PLACEHOLDER};

/// Converts the values of one server, and collects warnings.
pub struct ServerEntryConverter {
    pub client: ClientKind,
    pub server_name: String,
    pub warnings: Vec<String>,
    /// The variables that the result refers to.
    pub required_variables: BTreeSet<String>,
    /// A required value could not be converted, so the server is disabled.
    pub is_incomplete: bool,
    /// The secret that each generated variable replaces.
    pub secrets_by_variable: BTreeMap<String, String>,
}

impl ServerEntryConverter {
    pub fn new(client: ClientKind, server: &str) -> Self {
        Self {
            client,
            server_name: server.into(),
            warnings: Vec::new(),
            required_variables: BTreeSet::new(),
            is_incomplete: false,
            secrets_by_variable: BTreeMap::new(),
        }
    }

    /// Removes control characters, because `warning` may quote the file, and is printed in comments
    /// and on a terminal.
    pub fn add_warning(&mut self, warning: impl AsRef<str>) {
        let warning = warning.as_ref().replace(char::is_control, " ");
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub fn disable_server(&mut self, reason: impl AsRef<str>) {
        self.is_incomplete = true;
        self.add_warning(reason);
    }

    pub fn create_variable_reference(&mut self, name: &str) -> String {
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        self.required_variables.insert(name.clone());
        format!("${{{name}}}")
    }

    /// Converts the client's variables in `value` to the gateway's syntax, and escapes all other
    /// text.
    pub fn convert_scalar(&mut self, value: &Value) -> String {
        let source = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        if source == JAVASCRIPT_PLACEHOLDER {
            self.disable_server("A value is JavaScript (!!js), which is never run. Write it out, and turn the server on.");
            return String::new();
        }
        let mut text = String::new();
        let mut rest = source.as_str();
        while let Some(next) = rest.chars().next() {
            let (converted, length) =
                self.parse_leading_variable(rest).unwrap_or_else(|| match rest.starts_with("${") {
                    true => ("$${".into(), 2),
                    false => (next.into(), next.len_utf8()),
                });
            if converted.starts_with("${") && text.ends_with('$') {
                // `$${` would be an escape, so the dollar signs become the default of an unnamed
                // variable.
                let dollar_signs = text.split_off(text.trim_end_matches('$').len());
                text += &format!("${{:-{dollar_signs}}}");
            }
            text += &converted;
            rest = &rest[length..];
        }
        text
    }

    /// Returns the converted variable at the start of `text`, and its length in `text`.
    fn parse_leading_variable(&mut self, text: &str) -> Option<(String, usize)> {
        let parse_delimited = |open: &str, close: char| {
            let rest = text.strip_prefix(open)?;
            let inner = &rest[..rest.char_indices().take(1024).find(|(_, c)| *c == close)?.0];
            Some((inner, open.len() + inner.len() + 1))
        };
        let is_name = |name: &str| {
            name.starts_with(|c: char| !c.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        match self.client {
            ClientKind::ClaudeDesktop
            | ClientKind::Codex
            | ClientKind::Zed
            | ClientKind::DeepseekHarness => None,
            ClientKind::ClaudeCode | ClientKind::Gemini if text.starts_with("${") => {
                match parse_delimited("${", '}')? {
                    (name, length) if is_name(name) => {
                        Some((self.create_variable_reference(name), length))
                    }
                    (inner, length) => inner
                        .split_once(":-")
                        .filter(|(name, _)| is_name(name))
                        .map(|_| (format!("${{{inner}}}"), length)),
                }
            }
            ClientKind::ClaudeCode => None,
            ClientKind::Gemini => {
                if parse_delimited("%", '%').is_some_and(|(name, _)| is_name(name)) {
                    self.add_warning("%NAME% is a variable only on Windows, and was kept as text. Write ${NAME} if you meant one.");
                }
                let name = text
                    .strip_prefix('$')?
                    .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
                    .next()
                    .filter(|name| is_name(name))?;
                Some((self.create_variable_reference(name), name.len() + 1))
            }
            ClientKind::Opencode => parse_delimited("{", '}')
                .and_then(|(inner, length)| Some((self.convert_prefixed_variable(inner)?, length))),
            ClientKind::Cursor | ClientKind::Vscode | ClientKind::Windsurf | ClientKind::Cline => {
                let (inner, length) = parse_delimited("${", '}')?;
                Some((
                    self.convert_prefixed_variable(inner)
                        .or_else(|| self.convert_editor_variable(inner))?,
                    length,
                ))
            }
        }
    }

    fn convert_prefixed_variable(&mut self, inner: &str) -> Option<String> {
        match inner.split_once(':')? {
            (_, "") => None,
            ("env", name) => Some(self.create_variable_reference(name)),
            ("file", _) => Some(format!("${{{inner}}}")),
            ("input", id) => Some(self.create_variable_reference(&id.to_uppercase())),
            _ => None,
        }
    }

    fn convert_editor_variable(&mut self, name: &str) -> Option<String> {
        let variable = match name {
            "/" | "pathSeparator" => return Some("/".into()),
            "userHome" => "HOME",
            "workspaceFolder" | "workspaceRoot" => "WORKSPACE_FOLDER",
            "workspaceFolderBasename" => "WORKSPACE_FOLDER_BASENAME",
            _ => return None,
        };
        self.add_warning(format!("${{{name}}} is on your own machine, and became ${{{variable}}}. For a directory of each user's own, write ${{instance_dir}}."));
        Some(self.create_variable_reference(variable))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conversion_preserves_literals_and_variable_references() {
        for (input, expected) in [("a$$${env:B}", "a${:-$$}${B}"), ("${env:}", "$${env:}")] {
            let mut converter = ServerEntryConverter::new(ClientKind::Cursor, "a");
            assert_eq!(converter.convert_scalar(&input.into()), expected);
        }
    }
}
