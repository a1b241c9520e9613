//! How a server is reached.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use gateway_base::Secret;
use gateway_sandbox::{FilesystemRules, ProgramSpec, ProtectedPathError, ProtectedPaths};

use super::spec::{HttpTransport, OAuthConfig};

#[derive(Clone, Debug, PartialEq)]
pub enum UpstreamConfig {
    Stdio(StdioConfig),
    Http(HttpConfig),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StdioConfig {
    pub program: ProgramSpec,
    /// `None` if the process is not sandboxed.
    pub protected_paths: Option<Arc<ProtectedPaths>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HttpConfig {
    pub url: Secret,
    pub headers: BTreeMap<String, Secret>,
    pub ca_file: Option<PathBuf>,
    pub transport: HttpTransport,
    pub oauth: Option<OAuthConfig>,
}

impl StdioConfig {
    /// `None` if the process is not sandboxed.
    pub fn build_filesystem_rules(
        &self,
    ) -> Option<Result<FilesystemRules, Vec<ProtectedPathError>>> {
        Some(FilesystemRules::new(&self.program, self.protected_paths.as_ref()?))
    }
}

impl UpstreamConfig {
    /// Whether a process or session that was opened under `other` may continue under `self`.
    pub fn is_equivalent(&self, other: &Self) -> bool {
        let (Self::Stdio(new), Self::Stdio(old)) = (self, other) else { return self == other };
        let build_rules = |config: &StdioConfig| config.build_filesystem_rules().map(Result::ok);
        // A process keeps its filesystem rules, also for a file that has since become protected.
        new.program == old.program
            && (new.protected_paths == old.protected_paths || build_rules(new) == build_rules(old))
    }
}
