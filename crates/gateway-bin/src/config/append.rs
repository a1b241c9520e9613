//! Adds servers to the config file. It only appends, so the existing text is unchanged.

use std::{
    collections::BTreeSet,
    fs,
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, ensure};
use serde_json::{Value, json};

use super::{ConfigSource, load::CONFIG_FILE_NAME};

pub struct ConfigAppender {
    pub config_path: PathBuf,
    original_text: String,
    existing_servers: ServerTables,
    /// The new tables.
    pub appended_text: String,
    pub added_count: usize,
    /// The variables that the new tables refer to and that are unset in this process.
    pub unset_variables: BTreeSet<String>,
}

impl ConfigAppender {
    /// `initial_text` is the content of the file if it does not exist yet.
    pub fn open(source: &ConfigSource, initial_text: &str) -> anyhow::Result<Self> {
        let target = source.file.clone().unwrap_or_else(|| CONFIG_FILE_NAME.into());
        let original_text = match fs::read_to_string(&target) {
            Err(error) if error.kind() == ErrorKind::NotFound => initial_text.into(),
            read => read.with_context(|| target.display().to_string())?,
        };
        let existing_servers = parse_server_tables(&original_text).with_context(|| {
            format!("{} is not valid TOML; see `gateway check`", target.display())
        })?;
        Ok(Self {
            config_path: target,
            original_text,
            existing_servers,
            appended_text: String::new(),
            added_count: 0,
            unset_variables: BTreeSet::new(),
        })
    }

    pub fn has_server(&self, name: &str) -> bool {
        self.existing_servers.contains_key(name)
    }

    /// The name of a server that runs the same program or has the same URL.
    pub fn find_duplicate_server(&self, table: &Value) -> Option<&String> {
        let is_duplicate =
            |other: &Value| ["command", "args", "url"].iter().all(|key| other[key] == table[key]);
        self.existing_servers.iter().find(|(_, other)| is_duplicate(other)).map(|(name, _)| name)
    }

    /// Returns the name under which the server was added, or `None` if it already exists. Each note
    /// must be one line.
    pub fn add_server(
        &mut self,
        name: &str,
        table: Value,
        notes: &[String],
        variables: BTreeSet<String>,
    ) -> anyhow::Result<Option<String>> {
        let Some(name) = find_unused_name(name, &table, &self.existing_servers) else {
            return Ok(None);
        };
        let comments: String = notes.iter().map(|note| format!("# {note}\n")).collect();
        self.appended_text +=
            &format!("\n{comments}{}", toml::to_string(&json!({ "servers": { &name: table } }))?);
        self.unset_variables.extend(
            variables
                .into_iter()
                .filter(|name| table["enabled"] != false && std::env::var_os(name).is_none()),
        );
        self.existing_servers.insert(name.clone(), table);
        self.added_count += 1;
        Ok(Some(name))
    }

    pub fn write_config(&self) -> anyhow::Result<()> {
        let appended_text = if self.original_text.contains("\r\n") {
            self.appended_text.replace('\n', "\r\n")
        } else {
            self.appended_text.clone()
        };
        let new_text = if self.original_text.is_empty() {
            appended_text.trim_start().into()
        } else {
            self.original_text.clone() + &appended_text
        };
        ensure!(
            parse_server_tables(&new_text).is_some(),
            "{} defines `servers` as one inline table, which cannot be added to",
            self.config_path.display()
        );
        replace_file_atomically(&self.config_path, &new_text)
            .with_context(|| format!("could not write {}", self.config_path.display()))
    }
}

type ServerTables = serde_json::Map<String, Value>;

fn parse_server_tables(config: &str) -> Option<ServerTables> {
    let root: ServerTables = toml::from_str(config.trim_start_matches('\u{feff}')).ok()?;
    let tables = root.into_iter().filter(|(key, _)| key.eq_ignore_ascii_case("servers"));
    Some(tables.filter_map(|(_, servers)| servers.as_object().cloned()).flatten().collect())
}

/// The first unused name of `name`, `name-2`, …, or `None` if one of them has the same table.
fn find_unused_name(name: &str, table: &Value, existing_servers: &ServerTables) -> Option<String> {
    let mut candidates =
        std::iter::once(name.to_owned()).chain((2..).map(|number| format!("{name:.27}-{number}")));
    candidates
        .find(|name| existing_servers.get(name).is_none_or(|other| other == table))
        .filter(|name| !existing_servers.contains_key(name))
}

/// Atomic, so that neither a crash nor a running gateway sees a partial file.
fn replace_file_atomically(target: &Path, text: &str) -> anyhow::Result<()> {
    let Ok(target) = target.canonicalize() else { return Ok(fs::write(target, text)?) };
    let mut file = tempfile::NamedTempFile::new_in(
        target.parent().ok_or_else(|| anyhow!("it has no parent directory"))?,
    )?;
    file.write_all(text.as_bytes())?;
    let old_metadata = fs::metadata(&target)?;
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        // Only root can change a file's owner, and only root needs to.
        let _ = fchown(file.as_file(), Some(old_metadata.uid()), Some(old_metadata.gid()));
    }
    file.as_file().set_permissions(old_metadata.permissions())?;
    file.as_file().sync_all()?;
    file.persist(target)?;
    Ok(())
}
