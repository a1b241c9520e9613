//! Loads the settings in layers. Later layers win: defaults, the file, its profile table,
//! variables, flags.

use std::{
    collections::BTreeMap,
    io::{self, Read},
    net::SocketAddr,
    path::{Path, PathBuf},
};

use figment::{Figment, providers::Serialized};
use gateway_base::compute_sha256;
use serde::Deserialize;
use serde_json::{Value, json};
use toml::de::{DeTable, DeValue};

use super::{
    Config, INHERITED_SERVER_KEYS, Profile,
    diagnostics::{ConfigDiagnostic, ConfigError, KeyPath, LineMap, normalize_key},
    environment,
    expand::{ExpandedValues, VariableExpander},
    get_platform_directories,
    repair::{extract_config, get_value_at_path, repair_tree},
    resolve::resolve_config,
    validate::validate_config,
};

pub const STARTER_CONFIG: &str = include_str!("../../../../config/starter.toml");
pub const CONFIG_FILE_NAME: &str = "gateway.toml";
const MAX_FILE_BYTES: u64 = 32 << 20;

pub type EnvironmentVariables = BTreeMap<String, String>;

/// Everything that the settings are read from.
#[derive(Clone)]
pub struct ConfigSource {
    /// `None` selects the starter config.
    pub file: Option<PathBuf>,
    pub profile: Profile,
    pub listen: Option<SocketAddr>,
    pub variables: EnvironmentVariables,
}

#[derive(Clone, Copy, PartialEq)]
pub enum LoadScope {
    Full,
    /// Revoking a key must work in a shell that lacks the servers' secrets.
    WithoutServers,
    /// Also tolerates errors: an invalid edit must not block `gateway status` or a revocation.
    BestEffort,
}

pub struct LoadedConfig {
    /// `None` if any diagnostic is an error.
    pub config: Option<Config>,
    pub diagnostics: Vec<ConfigDiagnostic>,
}

struct ConfigLayer {
    source: String,
    /// The key path of `tree` in the file, or `None` for a layer from another source.
    prefix: Option<KeyPath>,
    tree: Value,
}

impl ConfigSource {
    pub fn new(explicit_file: Option<PathBuf>, profile: Profile) -> Self {
        let default_files = [PathBuf::from(CONFIG_FILE_NAME)]
            .into_iter()
            .chain(get_platform_directories().map(|dirs| dirs.config_dir().join(CONFIG_FILE_NAME)));
        let file = explicit_file.or_else(|| default_files.into_iter().find(|file| file.exists()));
        let text = |os: std::ffi::OsString| os.into_string().ok();
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| Some((text(name)?, text(value)?)))
            .collect();
        Self { file, profile, listen: None, variables }
    }

    pub fn get_display_name(&self) -> String {
        self.file
            .as_ref()
            .map_or_else(|| "the starter config".into(), |file| file.display().to_string())
    }

    pub fn load_config(&self, scope: LoadScope) -> LoadedConfig {
        match self.file.as_deref().map_or_else(|| Ok(STARTER_CONFIG.into()), read_text) {
            Ok(text) => self.load_text(&text, scope),
            Err(error) => {
                let error = ConfigError::new(Vec::new(), format!("cannot be read: {error}"));
                LoadedConfig {
                    config: None,
                    diagnostics: vec![ConfigDiagnostic::from_error(
                        &self.get_display_name(),
                        None,
                        error,
                    )],
                }
            }
        }
    }

    pub(super) fn load_text(&self, text: &str, scope: LoadScope) -> LoadedConfig {
        let mut diagnostics = Vec::new();
        let (file, lines) = self.parse_toml(text, &mut diagnostics);
        let layers = self.build_layers(file, &lines, scope, &mut diagnostics);
        let figment = layers.iter().fold(Figment::new(), |figment, layer| {
            figment.merge(Serialized::defaults(&layer.tree))
        });
        let mut merged: Value = figment.extract().expect("any tree is a JSON value");

        let config_dir = self.get_config_directory();
        let (config, errors) = self.build_config(&mut merged, &config_dir, scope);
        for error in errors {
            // The last layer that has the key, or else the longest prefix of its path.
            let depth = |layer: &&ConfigLayer| {
                (0..=error.path.len())
                    .rev()
                    .find(|n| get_value_at_path(&layer.tree, &error.path[..*n]).is_some())
            };
            // A key that no layer sets is reported as missing from the file.
            let layer =
                layers.iter().filter(|layer| depth(layer).is_some_and(|n| n > 0)).max_by_key(depth);
            let layer = layer.unwrap_or_else(|| find_file_layer(&layers));
            diagnostics.push(layer.locate_error(&lines, error));
        }
        let config = config.map(|config| Config {
            file_digest: self.file.as_ref().map(|_| compute_sha256(text)),
            ..config
        });
        diagnostics.sort();
        diagnostics.dedup();
        LoadedConfig {
            config: config.filter(|_| {
                scope == LoadScope::BestEffort
                    || diagnostics.iter().all(|diagnostic| diagnostic.is_warning)
            }),
            diagnostics,
        }
    }

    fn parse_toml(&self, text: &str, diagnostics: &mut Vec<ConfigDiagnostic>) -> (Value, LineMap) {
        let (table, mut errors) = DeTable::parse_recoverable(text);
        let lines = LineMap::new(text, &DeValue::Table(table.get_ref().clone()));
        let tree = Value::deserialize(toml::de::Deserializer::from(table))
            .map_err(|error| errors.push(error));
        let mut reported_line = None;
        for error in errors {
            // One syntax error often causes several parser errors on its line.
            let line = error.span().map(|span| lines.get_line_at_offset(span.start));
            if std::mem::replace(&mut reported_line, line) != line || line.is_none() {
                let message = format!("not valid TOML: {}", error.message().replace('\n', "; "));
                diagnostics.push(ConfigDiagnostic::from_error(
                    &self.get_display_name(),
                    line,
                    ConfigError::new(Vec::new(), message),
                ));
            }
        }
        (tree.unwrap_or_else(|()| json!({})), lines)
    }

    /// The active layers, each with its keys checked. The other profile's table is checked too.
    fn build_layers(
        &self,
        mut file: Value,
        lines: &LineMap,
        scope: LoadScope,
        diagnostics: &mut Vec<ConfigDiagnostic>,
    ) -> Vec<ConfigLayer> {
        let new_file_layer = |prefix: KeyPath, tree| ConfigLayer {
            source: self.get_display_name(),
            prefix: Some(prefix),
            tree,
        };
        let new_layer =
            |source: &str, tree| ConfigLayer { source: source.into(), prefix: None, tree };
        let repair_layer = |mut layer: ConfigLayer, diagnostics: &mut Vec<ConfigDiagnostic>| {
            if scope != LoadScope::Full
                && let Some(table) = layer.tree.as_object_mut()
            {
                table.retain(|key, _| normalize_key(key) != "servers");
            }
            let errors = repair_tree(&mut layer.tree, false);
            diagnostics.extend(errors.into_iter().map(|error| layer.locate_error(lines, error)));
            layer
        };

        let key = file
            .as_object()
            .and_then(|file| file.keys().find(|key| normalize_key(key) == "profile").cloned());
        let profiles = key.and_then(|key| file.as_object_mut()?.shift_remove(&key));
        let mut layers = vec![repair_layer(new_file_layer(Vec::new(), file), diagnostics)];
        if self.profile == Profile::Web {
            layers.insert(0, new_layer("the web profile", json!({ "listen": "0.0.0.0:8080" })));
        }
        let tables = match profiles {
            Some(Value::Object(tables)) => tables.into_iter().collect(),
            other => Vec::from_iter(other.map(|value| (String::new(), value))),
        };
        for (name, tree) in tables {
            let layer = new_file_layer(vec!["profile".into(), name.clone()], tree);
            if !layer.tree.is_object() || !["local", "web"].contains(&normalize_key(&name).as_str())
            {
                let message = "the tables here are [profile.local] and [profile.web]; choose one with --profile";
                diagnostics.push(layer.locate_error(lines, ConfigError::new(Vec::new(), message)));
            } else if let (layer, true) =
                (repair_layer(layer, diagnostics), normalize_key(&name) == self.profile.as_str())
            {
                layers.push(layer);
            }
        }
        let file = &find_file_layer(&layers).tree;
        for (name, tree) in environment::build_layers(&self.variables, file, diagnostics) {
            layers.push(repair_layer(new_layer(&name, tree), diagnostics));
        }
        layers
            .extend(self.listen.map(|address| new_layer("--listen", json!({ "listen": address }))));
        layers
    }

    fn get_config_directory(&self) -> PathBuf {
        let file = std::path::absolute(self.file.as_deref().unwrap_or(Path::new(CONFIG_FILE_NAME)))
            .unwrap_or_default();
        file.parent().map_or_default(Path::to_owned)
    }

    /// Expands, deserializes, resolves and validates the merged tree.
    fn build_config(
        &self,
        merged: &mut Value,
        config_dir: &Path,
        scope: LoadScope,
    ) -> (Option<Config>, Vec<ConfigError>) {
        let new_expander = || VariableExpander {
            variables: &self.variables,
            config_dir,
            errors: Vec::new(),
            expanded_values: ExpandedValues::default(),
        };
        let mut expander = new_expander();
        let servers = merged.get_mut("servers").and_then(Value::as_object_mut);
        for server in servers.into_iter().flat_map(|servers| servers.values_mut()) {
            let mut enabled = server["enabled"].clone();
            new_expander().expand_value(&mut Vec::new(), &mut enabled);
            // A disabled server needs no variables.
            if extract_config(&json!({ "servers": { "": { "enabled": enabled } } }))
                .is_ok_and(|probe| !probe.server_specs[""].enabled)
            {
                // Its secret files remain protected from the other servers.
                let mut unused = new_expander();
                unused.expand_value(&mut Vec::new(), server);
                expander.expanded_values.secret_files.extend(unused.expanded_values.secret_files);
                *server = json!({ "enabled": false });
            }
        }
        expander.expand_value(&mut Vec::new(), merged);
        let VariableExpander { mut errors, expanded_values, .. } = expander;
        let mut later_errors = repair_tree(merged, true);
        apply_server_defaults(merged);

        let config = extract_config(merged).ok().map(|mut config| {
            config.profile = self.profile;
            resolve_config(&mut config, self.file.as_deref(), config_dir, &expanded_values);
            later_errors.extend(validate_config(&config, scope));
            config
        });
        // A setting that could not be expanded also fails validation, so that duplicate is dropped.
        later_errors.retain(|next| errors.iter().all(|first| first.path != next.path));
        errors.extend(later_errors);
        (config, errors)
    }
}

impl ConfigLayer {
    fn locate_error(&self, lines: &LineMap, mut error: ConfigError) -> ConfigDiagnostic {
        error.path.splice(0..0, self.prefix.iter().flatten().cloned());
        let line = self.prefix.as_ref().and_then(|_| lines.get_key_line(&error.path));
        ConfigDiagnostic::from_error(&self.source, line, error)
    }
}

/// The file without its profile tables.
fn find_file_layer(layers: &[ConfigLayer]) -> &ConfigLayer {
    layers.iter().find(|layer| layer.prefix.is_some()).expect("the file is always a layer")
}

fn apply_server_defaults(tree: &mut Value) {
    for key in INHERITED_SERVER_KEYS {
        let Some(default) = tree.get(key).cloned() else { continue };
        let servers = tree
            .get_mut("servers")
            .and_then(Value::as_object_mut)
            .into_iter()
            .flat_map(|table| table.values_mut());
        for server in servers.filter_map(Value::as_object_mut) {
            server.entry(key).or_insert_with(|| default.clone());
        }
    }
}

/// Reads a UTF-8 file of up to `MAX_FILE_BYTES`, without its byte order mark.
pub fn read_text(file: &Path) -> io::Result<String> {
    let text = io::read_to_string(std::fs::File::open(file)?.take(MAX_FILE_BYTES + 1))?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("it is larger than 32 MiB"));
    }
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
