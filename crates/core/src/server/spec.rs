//! A `[servers.<name>]` table as written. Its doc comments are the text of `docs/settings.md`.

use std::{collections::BTreeMap, path::PathBuf};

use gateway_base::{Secret, time::Millis};
use gateway_sandbox::{DestinationPattern, NetworkMode};
use serde::Deserialize;

use crate::permissions::Glob;

pub const DEFAULT_MAX_MESSAGE_BYTES: usize = 32 << 20;

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct ServerSpec {
    /// A disabled server needs none of its variables.
    pub enabled: bool,
    /// A description of the server, which search indexes.
    pub description: String,
    /// Words that [lead a search](tools.md#routing) to this server.
    pub routing_hints: Vec<String>,
    /// Globs over its own tool names. A tool that matches none is hidden from everyone.
    /// Default: all.
    pub include_tools: Option<Vec<Glob>>,
    /// Globs over its own tool names, in any letter case. A matching tool is hidden from everyone.
    pub exclude_tools: Vec<Glob>,
    /// Globs of tools that can be called only
    /// [under their own names](access.md#overrides-and-confirmation).
    pub confirm: Vec<Glob>,
    /// Withholds [new and changed tools](access.md#changed-tools) until they are approved.
    pub hold_changes: bool,

    /// The program of a stdio server. No shell is involved.
    pub command: Option<String>,
    /// The program's arguments.
    pub args: Vec<Secret>,
    /// Added to the [inherited variables](servers.md#child-processes).
    pub env: BTreeMap<String, Secret>,
    /// Where the program starts.
    /// Default: by [profile](configuration.md#profiles).
    pub cwd: Option<PathBuf>,
    /// Whether it is [sandboxed](sandbox.md) under `web`.
    pub sandbox: bool,
    /// Paths that it may read besides its instance directory.
    pub read_paths: Vec<PathBuf>,
    /// Paths that it may write besides its instance directory.
    pub write_paths: Vec<PathBuf>,
    /// What it may [connect to](sandbox.md#network) when it is sandboxed.
    pub network: NetworkMode,
    /// Further [destinations](sandbox.md#allowing-a-destination) that it may connect to, up to 256:
    /// host names, `*.` wildcards, addresses and networks, each with an optional port.
    pub allowed_destinations: Vec<DestinationPattern>,

    /// The endpoint of an HTTP server.
    pub url: Option<Secret>,
    /// Sent with every request to `url`.
    pub headers: BTreeMap<String, Secret>,
    /// A PEM file of further certificate authorities, for `url`.
    pub ca_file: Option<PathBuf>,
    /// For `url`: `http` is streamable HTTP, and `sse` the old HTTP+SSE.
    pub transport: HttpTransport,
    /// How to [sign in](credentials.md#oauth) to a server with `url`.
    pub oauth: Option<OAuthConfig>,

    /// `legacy` or `modern` skips [detection](protocol.md#what-works).
    pub protocol: ProtocolSetting,
    /// Whether it may [ask the caller](protocol.md#input-requests) for elicitation and
    /// sampling.
    pub relay_questions: bool,
    /// Whether it may ask the caller for roots.
    pub relay_roots: bool,
    /// Who shares an [instance](servers.md#instances).
    pub isolation: Isolation,
    /// Lists its tools always, and never lets it idle out.
    pub auto_activate: bool,
    /// `false` makes a session hold it [across turns](endpoints.md#activation).
    pub release_on_turn_end: bool,
    /// Restarts of a held instance that dies. A call that succeeds restores them.
    pub reconnect_attempts: u32,
    /// The maximum number of its processes.
    pub max_instances: usize,
    /// The expected memory use of one of its processes.
    pub memory_mib: u32,
    /// How long an unused instance keeps running.
    pub warm_idle_ms: Millis,
    /// How long after its last use a session's [directory](servers.md#instances) is deleted, with
    /// its files.
    /// Default: files are kept.
    pub session_retention_ms: Option<Millis>,
    /// For a start and its handshake.
    pub connect_timeout_ms: Millis,
    /// For an instance's first start, which may download the server.
    /// Default: `connect_timeout_ms`, and at least 180,000 for `npx`, `uvx` and other package
    /// runners.
    pub first_start_timeout_ms: Option<Millis>,
    /// For each page of its tool list.
    pub discovery_timeout_ms: Millis,
    /// The most pages that its tool list may have.
    pub max_tool_list_pages: usize,
    /// The maximum size of one response, and of its tool list.
    pub max_message_bytes: usize,
    /// For a call that stays synchronous, its server's start included.
    pub tool_call_timeout_ms: Millis,
    /// How long an input request waits for the caller's response.
    pub input_timeout_ms: Millis,
    /// When a running call becomes a [task](tasks.md).
    /// Default: `async.promote_after_ms`.
    pub promote_after_ms: Option<Millis>,
    /// Settings for one tool, under the server's own name for it.
    pub tools: BTreeMap<String, ToolConfig>,
}

impl Default for ServerSpec {
    fn default() -> Self {
        Self {
            enabled: true,
            description: String::new(),
            routing_hints: Vec::new(),
            include_tools: None,
            exclude_tools: Vec::new(),
            confirm: Vec::new(),
            hold_changes: false,
            command: None,
            args: Vec::new(),
            env: BTreeMap::new(),
            cwd: None,
            sandbox: true,
            read_paths: Vec::new(),
            write_paths: Vec::new(),
            network: NetworkMode::Public,
            allowed_destinations: Vec::new(),
            url: None,
            headers: BTreeMap::new(),
            ca_file: None,
            transport: HttpTransport::Auto,
            oauth: None,
            protocol: ProtocolSetting::Auto,
            relay_questions: true,
            relay_roots: false,
            isolation: Isolation::User,
            auto_activate: false,
            release_on_turn_end: true,
            reconnect_attempts: 1,
            max_instances: 128,
            memory_mib: 128,
            warm_idle_ms: Millis(300_000),
            session_retention_ms: None,
            connect_timeout_ms: Millis(30_000),
            first_start_timeout_ms: None,
            discovery_timeout_ms: Millis(60_000),
            max_tool_list_pages: 100,
            max_message_bytes: DEFAULT_MAX_MESSAGE_BYTES,
            tool_call_timeout_ms: Millis(60_000),
            input_timeout_ms: Millis(600_000),
            promote_after_ms: None,
            tools: BTreeMap::new(),
        }
    }
}

/// A `[servers.<name>.tools.<tool>]` table.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct ToolConfig {
    /// When a running call becomes a [task](tasks.md).
    /// Default: the server's.
    pub promote_after_ms: Option<Millis>,
    /// For a call that stays synchronous.
    /// Default: the server's.
    pub tool_call_timeout_ms: Option<Millis>,
    /// [Overrides](access.md#overrides-and-confirmation) whether the tool is marked read-only.
    pub read_only: Option<bool>,
    /// Replaces the tool's own description.
    pub description: Option<String>,
    /// [Requests](tools.md#example-requests) that should find the tool.
    pub examples: Vec<String>,
}

/// A `[servers.<name>.oauth]` table.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct OAuthConfig {
    /// With `user` each user signs in. With `client_credentials` the gateway signs in as itself,
    /// for all users.
    pub grant: OAuthGrant,
    /// A client that you registered, with the redirect URI `<public_url>/oauth/callback`. Without
    /// one, the gateway registers itself.
    pub client_id: Option<String>,
    /// The secret that goes with `client_id`.
    pub client_secret: Option<Secret>,
    /// The only [authorization server](credentials.md#the-issuer) that may be used.
    /// Default: with `client_secret`, the first one seen.
    pub issuer: Option<String>,
    /// The scopes to ask for.
    /// Default: those that the server asks for.
    pub scopes: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema, serde::Serialize))]
#[serde(rename_all = "snake_case")]
pub enum OAuthGrant {
    /// Each user signs in.
    #[default]
    User,
    /// The gateway signs in as itself, for all.
    ClientCredentials,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema, serde::Serialize))]
#[serde(rename_all = "snake_case")]
pub enum ProtocolSetting {
    Auto,
    Legacy,
    Modern,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema, serde::Serialize))]
#[serde(rename_all = "snake_case")]
pub enum HttpTransport {
    Auto,
    /// Streamable HTTP.
    Http,
    /// The HTTP+SSE of revision 2024-11-05.
    Sse,
}

/// Who shares an instance, and with it the server's state.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema, serde::Serialize))]
#[serde(rename_all = "snake_case")]
pub enum Isolation {
    User,
    Shared,
    Session,
}
