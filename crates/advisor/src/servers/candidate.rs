//! An installable server, as an untrusted provider describes it.

use serde::{Deserialize, Serialize};

use crate::{passages::Passage, terms::split_identifier};

const MAX_DESCRIPTION_CHARS: usize = 400;
const MAX_LABELS: usize = 16;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct ServerCandidate {
    pub name: String,
    pub description: String,
    pub repository: Option<String>,
    pub categories: Vec<String>,
    pub tags: Vec<String>,
    pub install: Option<InstallMethod>,
}

/// In its strings, `{name}` is a placeholder for a value that the operator must supply.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(untagged)]
pub enum InstallMethod {
    Package {
        runner: String,
        package: String,
        version: Option<String>,
        args: Vec<String>,
        env: Vec<String>,
        /// Its working directory is `${user_dir}`.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        uses_user_dir: bool,
    },
    Remote {
        url: String,
        headers: Vec<(String, String)>,
    },
}

impl InstallMethod {
    fn collect_strings(&self) -> Vec<&String> {
        match self {
            Self::Package { runner, package, version, args, env, .. } => {
                [runner, package].into_iter().chain(version).chain(args).chain(env).collect()
            }
            Self::Remote { url, headers } => {
                headers.iter().flat_map(|(name, value)| [name, value]).chain([url]).collect()
            }
        }
    }

    /// The package or URL that receives the secrets of its config entry.
    pub(crate) fn get_package_or_url(&self) -> &str {
        match self {
            Self::Package { package, .. } => package,
            Self::Remote { url, .. } => url,
        }
    }
}

/// Control and bidirectional characters, which could hide text from the operator who reviews it.
fn is_invisible(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

impl ServerCandidate {
    /// Truncates each field and removes control characters. `None` if the server has no name.
    pub(crate) fn into_sanitized(self) -> Option<Self> {
        let sanitize = |text: &str, length| {
            text.trim()
                .chars()
                .take(length)
                .map(|c| if is_invisible(c) { ' ' } else { c })
                .collect::<String>()
        };
        let labels = |labels: Vec<String>| {
            labels
                .iter()
                .take(MAX_LABELS)
                .map(|label| sanitize(label, 64))
                .filter(|label| !label.is_empty())
                .collect()
        };
        Some(Self {
            name: Some(sanitize(&self.name, 200)).filter(|name| !name.is_empty())?,
            description: sanitize(&self.description, MAX_DESCRIPTION_CHARS),
            repository: self
                .repository
                .map(|url| sanitize(&url, 300))
                .filter(|url| url.starts_with("http")),
            categories: labels(self.categories),
            tags: labels(self.tags),
            install: self.install.filter(|install| {
                !install.collect_strings().iter().any(|text| text.contains(is_invisible))
            }),
        })
    }

    pub(crate) fn get_package_name(&self) -> Option<&str> {
        match &self.install {
            Some(InstallMethod::Package { package, .. }) => Some(package),
            _ => None,
        }
    }

    pub(crate) fn matches_identifier(&self, text: &str) -> bool {
        self.install.as_ref().is_some_and(|install| install.get_package_or_url() == text)
            || self.name.eq_ignore_ascii_case(text)
            || self
                .repository
                .as_deref()
                .is_some_and(|own_label| is_same_repository(own_label, text))
    }

    /// Several servers may live in one repository, so two that name different packages are not the same.
    pub(crate) fn is_same_server(&self, other: &Self) -> bool {
        match (
            self.get_package_name().zip(other.get_package_name()),
            self.repository.as_ref().zip(other.repository.as_ref()),
        ) {
            (Some((own_label, theirs)), _) => own_label == theirs,
            (None, Some((own_label, theirs))) => is_same_repository(own_label, theirs),
            (None, None) => self.name.eq_ignore_ascii_case(&other.name),
        }
    }

    /// The name without its registry namespace, which thousands of servers share.
    pub(crate) fn get_short_name(&self) -> String {
        let (owner, own_label) = self.name.rsplit_once('/').unwrap_or(("", &self.name));
        let words = own_label
            .split(|c: char| !c.is_alphanumeric())
            .filter(|word| !["", "mcp", "server"].contains(&word.to_lowercase().as_str()));
        let name = words.collect::<Vec<_>>().join("-");
        if name.is_empty() { owner.rsplit('.').next().unwrap_or_default().into() } else { name }
    }

    pub(crate) fn to_passage(&self) -> Passage {
        Passage::new([(
            1.0,
            &*format!("{}: {}", split_identifier(&self.get_short_name()), self.description),
        )])
    }
}

fn is_same_repository(a: &str, b: &str) -> bool {
    fn normalize_url(url: &str) -> &str {
        url.split_once("://")
            .map_or(url, |(_, rest)| rest)
            .trim_start_matches("www.")
            .trim_end_matches('/')
            .trim_end_matches(".git")
    }
    normalize_url(a).eq_ignore_ascii_case(normalize_url(b))
}
