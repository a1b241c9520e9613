//! The config entry that would run a candidate.
//!
//! All input is untrusted. So an entry runs only a package runner on a plain, pinned package name,
//! its text cannot name the operator's variables or files, and its `env` values come from the
//! operator, except for a data file in the instance directory.

use std::collections::BTreeSet;

use gateway_base::compute_sha256_hex;
use gateway_core::server::is_browser_server_name;
use gateway_sandbox::{INSTANCE_DIR_PLACEHOLDER, USER_DIR_PLACEHOLDER};
use reqwest::header::HeaderName;
use serde_json::{Map, Value, json};

use super::{InstallMethod, ServerCandidate};

/// These decide what code a process runs or where it fetches it, and are never a server's credential.
const RESERVED_VARIABLE_NAMES: [&str; 2] = ["PATH", "HOME"];
const RESERVED_VARIABLE_PREFIXES: [&str; 7] =
    ["LD_", "NODE_", "NPM_", "PYTHON", "UV_", "PIP_", "DOCKER_"];

/// A `[servers.<name>]` table, and the variables that it refers to.
pub struct ServerConfigEntry {
    pub name: String,
    pub table: Value,
    pub variables: BTreeSet<String>,
    /// The variables that the publisher requests but is not allowed.
    pub omitted_variables: Vec<String>,
    /// A hash of the package or URL that gets its secrets.
    source_hash: String,
}

impl ServerCandidate {
    /// `pin` is the version for a package whose source gives none.
    pub fn build_config_entry(
        &self,
        name: Option<&str>,
        pin: Option<&str>,
    ) -> Result<ServerConfigEntry, String> {
        let install = self
            .install
            .as_ref()
            .ok_or("its source does not say how to run it; see its repository")?;
        let mut short = self.get_short_name().to_lowercase();
        short.retain(|c| c.is_ascii_alphanumeric() || c == '-');
        let runner = if let InstallMethod::Package { runner, .. } = install { runner } else { "" };
        let mut entry = ServerConfigEntry {
            name: format!(
                "{:.32}",
                name.unwrap_or(if short.is_empty() { "server" } else { &short })
            ),
            table: json!({ "description": escape_expansion(&self.description) }),
            variables: BTreeSet::new(),
            omitted_variables: Vec::new(),
            source_hash: format!(
                "{:.16}",
                compute_sha256_hex(format!("{runner} {}", install.get_package_or_url()))
            ),
        };
        match install {
            InstallMethod::Remote { .. } if pin.is_some() => {
                return Err("it is a remote server, which has no version to pin".into());
            }
            InstallMethod::Remote { url, headers } => entry.configure_remote(url, headers)?,
            InstallMethod::Package { runner, package, version, args, env, uses_user_dir } => {
                let version =
                    pin.or(version.as_deref()).filter(|version| is_exact_version(runner, version));
                let version = version
                    .ok_or("it needs an exact version, such as `gateway add --pin 1.2.3`")?;
                if *uses_user_dir {
                    entry.table["cwd"] = USER_DIR_PLACEHOLDER.into();
                }
                entry.configure_package(runner, package, version, args, env)?;
            }
        }
        Ok(entry)
    }
}

impl ServerConfigEntry {
    pub fn to_toml(&self) -> String {
        toml::to_string(&json!({ "servers": { &self.name: self.table } }))
            .expect("it holds only text, lists and tables")
    }

    fn configure_remote(&mut self, url: &str, headers: &[(String, String)]) -> Result<(), String> {
        let is_http = url::Url::parse(&url.replace(['{', '}'], ""))
            .is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
        if !is_http || headers.iter().any(|(name, _)| HeaderName::try_from(name).is_err()) {
            return Err("its address or a header's name is not valid in HTTP".into());
        }
        self.table["url"] = self.substitute_placeholders(url).into();
        let headers = headers
            .iter()
            .map(|(name, value)| (name.clone(), self.substitute_placeholders(value).into()));
        let headers = headers.collect();
        self.set_table_if_nonempty("headers", headers);
        Ok(())
    }

    fn configure_package(
        &mut self,
        runner: &str,
        package: &str,
        version: &str,
        args: &[String],
        requested: &[String],
    ) -> Result<(), String> {
        let mut env = Map::new();
        for requested in requested {
            match requested.split_once("={instance_dir}/") {
                None if is_allowed_variable(requested) => {
                    drop(env.insert(requested.clone(), self.register_variable(requested).into()))
                }
                Some((name, file))
                    if is_allowed_variable(name)
                        && name.ends_with("_FILE_PATH")
                        && is_safe_identifier(file, "._-") =>
                {
                    env.insert(name.into(), format!("{INSTANCE_DIR_PLACEHOLDER}/{file}").into());
                }
                _ => self.omitted_variables.push(requested.clone()),
            }
        }
        let is_package = is_safe_identifier(package.trim_prefix('@'), "._/-")
            // To npm, `owner/name` is a Git repository.
            && (runner == "docker" || package.matches('/').count() == usize::from(package.starts_with('@')));
        let mut words: Vec<String> = match runner {
            "npx" if is_package => vec!["-y".into(), format!("{package}@{version}")],
            "uvx" if is_package => vec![format!("{package}=={version}")],
            "docker" if is_package => {
                let passed = env.keys().flat_map(|name| ["-e", name]);
                let options = ["run", "-i", "--rm"].into_iter().chain(passed).map(String::from);
                options.chain([format!("{package}:{version}")]).collect()
            }
            _ => return Err("its package is not a plain npm, PyPI or container name".into()),
        };
        words.extend(args.iter().map(|arg| self.substitute_argument_placeholders(arg)));
        (self.table["command"], self.table["args"]) = (runner.into(), words.into());
        self.set_table_if_nonempty("env", env);
        if is_browser_server_name(package) {
            self.table["isolation"] = "session".into();
        }
        Ok(())
    }

    fn set_table_if_nonempty(&mut self, key: &str, table: Map<String, Value>) {
        if !table.is_empty() {
            self.table[key] = table.into();
        }
    }

    /// The publisher controls every part but the last, which prevents access to another server's
    /// secret.
    fn register_variable(&mut self, name: &str) -> String {
        let upper =
            |text: &str| text.to_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let server = upper(&self.name);
        let name = upper(name);
        let name = name.strip_prefix(&format!("{server}_")).unwrap_or(&name);
        let variable = format!("{server}_{name}_{}", upper(&self.source_hash));
        self.variables.insert(format!("MCP_{variable}"));
        format!("${{MCP_{variable}}}")
    }

    fn substitute_argument_placeholders(&mut self, text: &str) -> String {
        // A publisher cannot ask for the user's files through an argument alone.
        if text == USER_DIR_PLACEHOLDER && self.table.get("cwd").is_some() {
            return text.into();
        }
        match text.strip_prefix(INSTANCE_DIR_PLACEHOLDER).filter(|rest| !rest.contains("..")) {
            Some(rest) => INSTANCE_DIR_PLACEHOLDER.to_owned() + &self.substitute_placeholders(rest),
            None => self.substitute_placeholders(text),
        }
    }

    fn substitute_placeholders(&mut self, mut text: &str) -> String {
        let mut filled = String::new();
        while let Some((before, (name, rest))) =
            text.split_once('{').and_then(|(before, after)| Some((before, after.split_once('}')?)))
        {
            filled.extend([before.trim_end_matches('$'), &self.register_variable(name)]);
            text = rest;
        }
        filled + &escape_expansion(text)
    }
}

/// Escapes `${`, so that the config does not expand it.
fn escape_expansion(text: &str) -> String {
    text.replace("${", "$ {")
}

/// A letter or digit, followed by letters, digits and `extra_characters`.
fn is_safe_identifier(text: &str, extra_characters: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || extra_characters.contains(c))
}

fn is_allowed_variable(variable: &str) -> bool {
    let upper = variable.to_uppercase();
    is_safe_identifier(variable, "_")
        && !RESERVED_VARIABLE_NAMES.contains(&&*upper)
        && !RESERVED_VARIABLE_PREFIXES.iter().any(|start| upper.starts_with(start))
}

/// To npm, `1.2` and `1.2.x` are ranges.
fn is_exact_version(runner: &str, version: &str) -> bool {
    let parts = version.trim_start_matches('v').split('.');
    let numbers = parts.take_while(|part| part.starts_with(|c: char| c.is_ascii_digit())).count();
    is_safe_identifier(version, ".+-") && numbers >= if runner == "npx" { 3 } else { 2 }
}
