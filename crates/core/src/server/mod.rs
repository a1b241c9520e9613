//! A server's config in resolved form. `spec` has the table as written.

mod failure;
mod spec;
mod upstream;

use std::collections::{BTreeMap, BTreeSet};

pub use failure::ServerFailure;
use gateway_base::{Secret, time::Millis};
use gateway_redaction::Redactor;
use gateway_sandbox::{NetworkRules, ProgramSpec};
pub use spec::{
    DEFAULT_MAX_MESSAGE_BYTES, HttpTransport, Isolation, OAuthConfig, OAuthGrant, ProtocolSetting,
    ServerSpec, ToolConfig,
};
pub use upstream::{HttpConfig, StdioConfig, UpstreamConfig};

use crate::permissions::{Glob, GroupDefinitions};

/// Precedes the name of a secret that each user supplies, in `env` and `headers`.
pub const USER_SECRET_PREFIX: &str = "${user:";

/// A field that [`ServerSpec`] has too is documented there.
#[derive(Clone, Debug, PartialEq)]
pub struct ServerConfig {
    pub name: String,
    pub upstream: UpstreamConfig,
    /// Redacts the secrets in this config.
    pub redactor: Redactor,
    /// The names of the secrets that each user supplies.
    pub user_secrets: BTreeSet<String>,
    /// The groups of the same config. They decide access to the server, so a reload replaces a
    /// server and its rules in one step.
    pub groups: Option<GroupDefinitions>,

    pub enabled: bool,
    pub description: String,
    pub routing_hints: Vec<String>,
    pub include_tools: Option<Vec<Glob>>,
    pub exclude_tools: Vec<Glob>,
    pub confirm: Vec<Glob>,
    pub hold_changes: bool,
    pub protocol: ProtocolSetting,
    pub relay_questions: bool,
    pub relay_roots: bool,
    pub isolation: Isolation,
    pub auto_activate: bool,
    pub release_on_turn_end: bool,
    pub reconnect_attempts: u32,
    pub max_instances: usize,
    pub memory_mib: u32,
    pub warm_idle_ms: Millis,
    pub session_retention_ms: Option<Millis>,
    pub connect_timeout_ms: Millis,
    pub first_start_timeout_ms: Option<Millis>,
    pub discovery_timeout_ms: Millis,
    pub max_tool_list_pages: usize,
    pub max_message_bytes: usize,
    pub tool_call_timeout_ms: Millis,
    pub input_timeout_ms: Millis,
    pub promote_after_ms: Option<Millis>,
    pub tools: BTreeMap<String, ToolConfig>,
}

impl ServerConfig {
    /// The result has no sandbox, redactor, user secrets or groups, which depend on the whole config.
    pub fn from_spec(name: &str, spec: ServerSpec) -> Self {
        let upstream = match spec.url {
            Some(url) => UpstreamConfig::Http(HttpConfig {
                url,
                headers: spec.headers,
                ca_file: spec.ca_file,
                transport: spec.transport,
                oauth: spec.oauth,
            }),
            None => {
                let mut program = ProgramSpec {
                    name: name.into(),
                    command: spec.command.unwrap_or_default(),
                    args: spec.args,
                    env: spec.env,
                    cwd: spec.cwd,
                    read_paths: spec.read_paths,
                    write_paths: spec.write_paths,
                    network: NetworkRules::default(),
                };
                program.network =
                    NetworkRules::new(spec.network, spec.allowed_destinations, &program);
                UpstreamConfig::Stdio(StdioConfig { program, protected_paths: None })
            }
        };
        Self {
            name: name.into(),
            upstream,
            redactor: Redactor::default(),
            user_secrets: BTreeSet::new(),
            groups: None,
            enabled: spec.enabled,
            description: spec.description,
            routing_hints: spec.routing_hints,
            include_tools: spec.include_tools,
            exclude_tools: spec.exclude_tools,
            confirm: spec.confirm,
            hold_changes: spec.hold_changes,
            protocol: spec.protocol,
            relay_questions: spec.relay_questions,
            relay_roots: spec.relay_roots,
            isolation: spec.isolation,
            auto_activate: spec.auto_activate,
            release_on_turn_end: spec.release_on_turn_end,
            reconnect_attempts: spec.reconnect_attempts,
            max_instances: spec.max_instances,
            memory_mib: spec.memory_mib,
            warm_idle_ms: spec.warm_idle_ms,
            session_retention_ms: spec.session_retention_ms,
            connect_timeout_ms: spec.connect_timeout_ms,
            first_start_timeout_ms: spec.first_start_timeout_ms,
            discovery_timeout_ms: spec.discovery_timeout_ms,
            max_tool_list_pages: spec.max_tool_list_pages,
            max_message_bytes: spec.max_message_bytes,
            tool_call_timeout_ms: spec.tool_call_timeout_ms,
            input_timeout_ms: spec.input_timeout_ms,
            promote_after_ms: spec.promote_after_ms,
            tools: spec.tools,
        }
    }

    pub fn from_name(name: &str) -> Self {
        Self::from_spec(name, ServerSpec::default())
    }

    pub fn as_stdio(&self) -> Option<&StdioConfig> {
        match &self.upstream {
            UpstreamConfig::Stdio(stdio) => Some(stdio),
            UpstreamConfig::Http(_) => None,
        }
    }

    pub fn as_http(&self) -> Option<&HttpConfig> {
        match &self.upstream {
            UpstreamConfig::Http(http) => Some(http),
            UpstreamConfig::Stdio(_) => None,
        }
    }

    pub fn uses_user_directory(&self) -> bool {
        self.get_program()
            .is_some_and(|program| program.has_placeholder(gateway_sandbox::USER_DIR_PLACEHOLDER))
    }

    /// Returns `None` if `async.promote_after_ms` applies to `tool_name`.
    pub fn get_promotion_delay(&self, tool_name: &str) -> Option<Millis> {
        self.tools.get(tool_name).and_then(|tool| tool.promote_after_ms).or(self.promote_after_ms)
    }

    pub fn get_call_timeout(&self, tool_name: &str) -> Millis {
        let tool = self.tools.get(tool_name);
        tool.and_then(|tool| tool.tool_call_timeout_ms).unwrap_or(self.tool_call_timeout_ms)
    }

    pub fn get_program(&self) -> Option<&ProgramSpec> {
        Some(&self.as_stdio()?.program)
    }

    pub fn get_url(&self) -> Option<&Secret> {
        Some(&self.as_http()?.url)
    }

    pub fn get_oauth(&self) -> Option<&OAuthConfig> {
        self.as_http()?.oauth.as_ref()
    }

    pub fn get_args(&self) -> &[Secret] {
        self.get_program().map_or(&[], |program| &program.args)
    }

    /// Its `env` or its `headers`.
    pub fn get_named_values(&self) -> &BTreeMap<String, Secret> {
        match &self.upstream {
            UpstreamConfig::Stdio(stdio) => &stdio.program.env,
            UpstreamConfig::Http(http) => &http.headers,
        }
    }

    pub fn get_named_values_mut(&mut self) -> &mut BTreeMap<String, Secret> {
        match &mut self.upstream {
            UpstreamConfig::Stdio(stdio) => &mut stdio.program.env,
            UpstreamConfig::Http(http) => &mut http.headers,
        }
    }

    /// Checks that a stdio server's program exists. The error is redacted, and says what to install.
    pub fn check_program(&self) -> Result<(), String> {
        match self.get_program().map(ProgramSpec::find_executable) {
            Some(Err(error)) => Err(self.redactor.redact_diagnostic(&error.to_string())),
            _ => Ok(()),
        }
    }

    pub fn is_sandboxed(&self) -> bool {
        self.as_stdio().is_some_and(|stdio| stdio.protected_paths.is_some())
    }

    /// Whether its command, perhaps through a shell, downloads the server before it runs it.
    pub fn uses_package_runner(&self) -> bool {
        self.get_program().is_some_and(|program| {
            gateway_sandbox::uses_package_runner(&program.command, &program.args)
        })
    }

    pub fn get_first_start_timeout(&self) -> Millis {
        let default = if self.uses_package_runner() { Millis(180_000) } else { Millis(0) };
        self.first_start_timeout_ms.unwrap_or(default.max(self.connect_timeout_ms))
    }

    /// Whether the operator lets anyone use this tool.
    pub fn is_tool_enabled(&self, tool: &str) -> bool {
        let is_included = |globs: &[Glob]| globs.iter().any(|glob| glob.matches(tool));
        self.include_tools.as_deref().is_none_or(is_included)
            && !self.exclude_tools.iter().any(|glob| glob.matches_ignore_case(tool))
    }

    pub fn requires_confirmation(&self, tool: &str) -> bool {
        self.confirm.iter().any(|glob| glob.matches_ignore_case(tool))
    }

    /// Whether each user must connect it before they can use it.
    pub fn requires_user_credential(&self) -> bool {
        !self.user_secrets.is_empty() || self.uses_user_oauth()
    }

    pub fn uses_user_oauth(&self) -> bool {
        self.get_oauth().is_some_and(|oauth| oauth.grant == OAuthGrant::User)
    }
}

/// Whether a word of a command line names a browser server, which one user's agents must not share.
pub fn is_browser_server_name(word: &str) -> bool {
    const BROWSER_SERVER_NAMES: [&str; 6] =
        ["playwright", "chrome-devtools", "puppeteer", "browsermcp", "browser-use", "selenium"];
    BROWSER_SERVER_NAMES.iter().any(|name| word.to_lowercase().contains(name))
}
