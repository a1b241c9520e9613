//! `${VAR}`, `${VAR:-default}`, `${file:PATH}` and `${config_dir}` in any text setting.
//! `${instance_dir}`, `${user_dir}` and `${user:NAME}` are left for each start to fill in.
//! A bare `$VAR` stays as it is, because passwords contain dollar signs.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{
    diagnostics::{ConfigError, KeyPath, find_closest_match},
    load::{EnvironmentVariables, read_text},
    resolve::resolve_path,
};

/// Their values appear in errors about paths, and are not secret.
const PUBLIC_VARIABLES: [&str; 5] = ["HOME", "PATH", "PWD", "TMPDIR", "USER"];

pub struct VariableExpander<'a> {
    pub variables: &'a EnvironmentVariables,
    pub config_dir: &'a Path,
    pub errors: Vec<ConfigError>,
    pub expanded_values: ExpandedValues,
}

/// Values from outside the config file, which may be secret.
#[derive(Default)]
pub struct ExpandedValues {
    pub values: Vec<ExpandedValue>,
    pub secret_files: Vec<PathBuf>,
    /// Pairs of a server's name and the name of a secret that each user supplies.
    pub user_secrets: Vec<(String, String)>,
}

/// The value of one `${…}` reference.
pub struct ExpandedValue {
    pub path: KeyPath,
    /// The variable's name, or `file:PATH`.
    pub source: String,
    pub value: String,
}

impl VariableExpander<'_> {
    pub fn expand_value(&mut self, path: &mut KeyPath, value: &mut Value) {
        let children: Vec<(String, &mut Value)> = match value {
            Value::Object(table) => {
                table.iter_mut().map(|(key, value)| (key.clone(), value)).collect()
            }
            Value::Array(items) => items
                .iter_mut()
                .enumerate()
                .map(|(index, item)| (index.to_string(), item))
                .collect(),
            Value::String(text) => return *text = self.expand_text(path, text),
            _ => return,
        };
        for (key, child) in children {
            path.push(key);
            self.expand_value(path, child);
            path.pop();
        }
    }

    fn expand_text(&mut self, path: &KeyPath, mut rest: &str) -> String {
        let mut text = String::new();
        while let Some((before, after)) = rest.split_once("${") {
            if let Some(before) = before.strip_suffix('$') {
                text.extend([before, "${"]);
                rest = after;
                continue;
            }
            let closed = after.split_once('}').ok_or_else(|| {
                "a `${` is never closed; write `$${` to mean the text itself".into()
            });
            rest = closed.as_ref().map_or("", |(_, rest)| rest);
            match closed.and_then(|(reference, _)| self.resolve_reference(path, reference)) {
                Ok(value) => text.extend([before, &value]),
                Err(message) => self.errors.push(ConfigError::new(path.clone(), message)),
            }
        }
        text + rest
    }

    fn resolve_reference(&mut self, path: &KeyPath, reference: &str) -> Result<String, String> {
        let (name, default) = reference
            .split_once(":-")
            .map_or((reference, None), |(name, default)| (name, Some(default)));
        let value = if let Some(file) = reference.strip_prefix("file:") {
            let file = resolve_path(self.config_dir, Path::new(file));
            let text = read_text(&file)
                .map_err(|error| format!("cannot read {}: {error}", file.display()))?;
            self.expanded_values.secret_files.push(file);
            text.trim_end_matches(['\r', '\n']).to_owned()
        } else if let Some(secret) = reference.strip_prefix("user:") {
            let is_valid_path =
                path.len() == 4 && path[0] == "servers" && ["env", "headers"].contains(&&*path[2]);
            let is_valid_name = (1..=64).contains(&secret.len())
                && secret.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            return match (is_valid_path, is_valid_name) {
                (false, _) => {
                    Err("`${user:…}` works only in a server's `env` and `headers`".into())
                }
                (_, false) => {
                    Err("the name in `${user:NAME}` has 1 to 64 letters, digits and `_`".into())
                }
                _ => {
                    self.expanded_values.user_secrets.push((path[1].clone(), secret.into()));
                    Ok(format!("${{{reference}}}"))
                }
            };
        } else if name == "config_dir" {
            return Ok(self.config_dir.to_string_lossy().into());
        } else if ["instance_dir", "user_dir"].contains(&name) {
            let placeholder = format!("${{{name}}}");
            let is_per_instance =
                path.get(2).is_some_and(|key| ["args", "env", "cwd"].contains(&key.as_str()));
            return is_per_instance
                .then(|| placeholder.clone())
                .ok_or(format!("{placeholder} works only in `args`, `env` and `cwd`"));
        } else {
            match (self.variables.get(name).filter(|value| !value.is_empty()), default) {
                (Some(value), _) => value.clone(),
                (None, Some(default)) => return Ok(default.into()),
                (None, None) => return Err(self.format_unset_variable_error(name)),
            }
        };
        if !PUBLIC_VARIABLES.contains(&name) {
            self.expanded_values.values.push(ExpandedValue {
                path: path.clone(),
                source: name.into(),
                value: value.clone(),
            });
        }
        Ok(value)
    }

    fn format_unset_variable_error(&self, name: &str) -> String {
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            return "write `${NAME}`, `${NAME:-default}` or `${file:PATH}`, or `$${` to mean the text itself".into();
        }
        let known_names = self.variables.keys().map(String::as_str).chain([
            "instance_dir",
            "user_dir",
            "config_dir",
        ]);
        let suggestion =
            match find_closest_match(name, known_names.filter(|known_name| *known_name != name)) {
                Some(other) => format!("did you mean {other}? Otherwise set it"),
                None => "set it".into(),
            };
        format!(
            "the variable {name} is not set, or is empty; {suggestion}, or give a default with ${{{name}:-…}}"
        )
    }
}
