//! Config errors, each with its location and a suggested correction. No message quotes a value or a
//! line, since either may hold a secret.

use std::{collections::HashMap, fmt};

use toml::de::DeValue;

/// The keys that lead to a setting. A list's items have their index as key.
pub type KeyPath = Vec<String>;

pub fn build_key_path(keys: &[&str]) -> KeyPath {
    keys.iter().map(|key| (*key).to_owned()).collect()
}

/// An error that has a key path but no source or line yet.
pub struct ConfigError {
    pub path: KeyPath,
    pub message: String,
    /// A warning does not prevent the gateway from starting.
    pub is_warning: bool,
}

impl ConfigError {
    pub fn new(path: KeyPath, message: impl Into<String>) -> Self {
        Self { path, message: message.into(), is_warning: false }
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConfigDiagnostic {
    /// A file, a variable or a flag.
    pub source: String,
    pub line: Option<usize>,
    pub is_warning: bool,
    pub message: String,
}

impl ConfigDiagnostic {
    pub fn from_error(source: &str, line: Option<usize>, error: ConfigError) -> Self {
        let keys = error.path.iter().map(|key| format!("{:.64}", key.escape_debug().to_string()));
        let message = match keys.collect::<Vec<_>>().join(".") {
            path if path.is_empty() => error.message,
            path => format!("{path}: {}", error.message),
        };
        Self { source: source.into(), line, is_warning: error.is_warning, message }
    }
}

impl fmt::Display for ConfigDiagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map_or_default(|line| format!(":{line}"));
        write!(
            f,
            "{}{line}: {}: {}",
            self.source,
            if self.is_warning { "warning" } else { "error" },
            self.message
        )
    }
}

/// Formats one line for each diagnostic.
pub fn format_diagnostics(diagnostics: &[ConfigDiagnostic]) -> String {
    diagnostics.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")
}

/// Gives the same result for `warm_idle_ms`, `warmIdleMs` and `Warm-Idle-MS`.
pub fn normalize_key(key: &str) -> String {
    key.replace(['_', '-'], "").to_lowercase()
}

/// The candidate of which `word` is most likely a misspelling.
pub fn find_closest_match<'a>(
    word: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let word = normalize_key(&format!("{word:.64}"));
    let similarity = |candidate: &str| {
        let candidate = normalize_key(candidate);
        let is_substring = word.len() >= 4 && candidate.contains(&word);
        strsim::normalized_damerau_levenshtein(&word, &candidate).max(if is_substring {
            0.65
        } else {
            0.0
        })
    };
    let scored = candidates.into_iter().map(|candidate| (similarity(candidate), candidate));
    scored
        .filter(|(score, _)| *score >= 0.6)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// The line number of each key in a TOML file.
#[derive(Default)]
pub struct LineMap {
    newline_offsets: Vec<usize>,
    lines_by_exact_path: HashMap<KeyPath, usize>,
    /// For keys whose spelling was corrected after parsing.
    lines_by_normalized_path: HashMap<KeyPath, usize>,
}

impl LineMap {
    pub fn new(text: &str, root: &DeValue<'_>) -> Self {
        let mut map = Self {
            newline_offsets: text.match_indices('\n').map(|(index, _)| index).collect(),
            ..Self::default()
        };
        map.record_key_lines(&mut Vec::new(), root);
        map
    }

    fn record_key_lines(&mut self, path: &mut KeyPath, value: &DeValue<'_>) {
        let children: Vec<_> = match value {
            DeValue::Table(table) => table
                .iter()
                .map(|(key, value)| (key.get_ref().to_string(), key.span(), value))
                .collect(),
            DeValue::Array(items) => items
                .iter()
                .enumerate()
                .map(|(index, item)| (index.to_string(), item.span(), item))
                .collect(),
            _ => return,
        };
        for (key, span, value) in children {
            path.push(key);
            let line = self.get_line_at_offset(span.start);
            self.lines_by_exact_path.insert(path.clone(), line);
            self.lines_by_normalized_path
                .insert(path.iter().map(|key| normalize_key(key)).collect(), line);
            self.record_key_lines(path, value.get_ref());
            path.pop();
        }
    }

    pub fn get_line_at_offset(&self, offset: usize) -> usize {
        self.newline_offsets.partition_point(|index| *index < offset) + 1
    }

    /// The line of the key, or else of the nearest enclosing table.
    pub fn get_key_line(&self, path: &[String]) -> Option<usize> {
        let normalized_path: KeyPath = path.iter().map(|key| normalize_key(key)).collect();
        let line = |length| {
            self.lines_by_exact_path
                .get(&path[..length])
                .or_else(|| self.lines_by_normalized_path.get(&normalized_path[..length]))
        };
        (1..=path.len()).rev().find_map(line).copied()
    }
}
