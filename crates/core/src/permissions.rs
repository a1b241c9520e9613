//! A user's permissions: the rules of their groups, where `deny` overrides `allow`.

use std::{borrow::Cow, collections::BTreeMap, fmt, sync::Arc};

use serde::Deserialize;
use url::Url;
use wildmatch::WildMatch;

/// A `[groups.<name>]` table.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Group {
    /// Patterns. A user may use what any of their groups allows and none denies.
    pub allow: Vec<AccessPattern>,
    /// Patterns, which match in any letter case.
    pub deny: Vec<AccessPattern>,
    /// Its `allow` covers only tools that are marked read-only, besides prompts and resources.
    pub read_only: bool,
    /// Its members are [admins](access.md#admins), which by itself allows them no further tools.
    pub admin: bool,
    /// Its members may read [`/metrics`](operations.md#metrics).
    pub metrics: bool,
    /// The provider's groups whose members are in this one.
    /// Default: the one of the same name.
    pub oidc_groups: Option<Vec<String>>,
    /// Verified addresses whose owners are in this group, such as `*@example.com`.
    pub oidc_emails: Vec<Glob>,
}

/// The groups of one config, which the address of the allocation identifies.
pub type GroupDefinitions = Arc<BTreeMap<String, Group>>;

/// The groups that a user is in.
#[derive(Clone, Debug, PartialEq)]
pub struct Membership {
    pub groups: Vec<String>,
    pub is_oidc_user: bool,
}

impl Membership {
    pub fn to_permissions(&self, definitions: &BTreeMap<String, Group>) -> Permissions {
        if self.is_oidc_user {
            Permissions::from_groups_strict(&self.groups, definitions)
        } else {
            Permissions::from_groups(&self.groups, definitions)
        }
    }
}

/// A name in which `*` stands for any run of characters.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(with = "String"))]
#[serde(from = "String")]
pub struct Glob(WildMatch);

impl From<String> for Glob {
    fn from(text: String) -> Self {
        Self(WildMatch::new(&text))
    }
}

impl Glob {
    pub fn matches(&self, name: &str) -> bool {
        self.0.matches(name)
    }

    pub fn matches_ignore_case(&self, name: &str) -> bool {
        WildMatch::new_case_insensitive(&self.0.pattern()).matches(name)
    }
}

impl fmt::Display for Glob {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// `server/tool`, where `*` matches any sequence of characters. It names upstream tools, without
/// prefix. The second part is also matched against prompt names and resource URIs.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(with = "String"))]
#[serde(try_from = "String")]
pub struct AccessPattern {
    server: WildMatch,
    tool: WildMatch,
}

impl TryFrom<String> for AccessPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parts = if text == "*" { Some(("*", "*")) } else { text.split_once('/') };
        let (server, tool) = parts
            .filter(|(server, tool)| !server.is_empty() && !tool.is_empty())
            .ok_or(r#"a pattern is written "server/tool", such as "files/*""#)?;
        Ok(Self { server: WildMatch::new(server), tool: WildMatch::new(tool) })
    }
}

impl fmt::Display for AccessPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.server, self.tool)
    }
}

impl AccessPattern {
    pub fn matches(&self, server: &str, tool: &str) -> bool {
        self.server.matches(server) && self.tool.matches(tool)
    }

    pub fn matches_server(&self, server: &str) -> bool {
        self.server.matches(server)
    }

    pub fn get_tool_pattern(&self) -> String {
        self.tool.pattern()
    }

    pub fn to_case_insensitive(&self) -> Self {
        let ignore_case = |part: &WildMatch| WildMatch::new_case_insensitive(&part.pattern());
        Self { server: ignore_case(&self.server), tool: ignore_case(&self.tool) }
    }

    fn matches_all_tools(&self, server: &str) -> bool {
        self.server.matches(server) && self.tool.pattern_chars() == ['*']
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Permissions {
    is_admin: bool,
    has_metrics_access: bool,
    allow_all: bool,
    allow: Vec<AccessPattern>,
    allow_read_only: Vec<AccessPattern>,
    deny: Vec<AccessPattern>,
}

impl Permissions {
    pub fn new_admin() -> Self {
        Self { is_admin: true, allow_all: true, ..Self::default() }
    }

    /// Fails closed: a user without groups has every server only while no group is defined, and a
    /// group that is not defined gives nothing.
    pub fn from_groups(memberships: &[String], definitions: &BTreeMap<String, Group>) -> Self {
        Self {
            allow_all: memberships.is_empty() && definitions.is_empty(),
            ..Self::from_groups_strict(memberships, definitions)
        }
    }

    /// Without the exception for a gateway that has no groups.
    fn from_groups_strict(memberships: &[String], definitions: &BTreeMap<String, Group>) -> Self {
        let mut permissions = Self::default();
        for group in memberships.iter().filter_map(|name| definitions.get(name)) {
            permissions.is_admin |= group.admin;
            permissions.has_metrics_access |= group.metrics;
            let allowed = if group.read_only {
                &mut permissions.allow_read_only
            } else {
                &mut permissions.allow
            };
            allowed.extend_from_slice(&group.allow);
            // A wrong letter case must not disable a deny rule.
            permissions.deny.extend(group.deny.iter().map(AccessPattern::to_case_insensitive));
        }
        permissions
    }

    pub fn is_admin(&self) -> bool {
        self.is_admin
    }

    pub fn can_read_metrics(&self) -> bool {
        self.is_admin || self.has_metrics_access
    }

    pub fn permits_tool(&self, server: &str, tool: &str, is_read_only: bool) -> bool {
        let matches_any = |patterns: &[AccessPattern]| {
            patterns.iter().any(|pattern| pattern.matches(server, tool))
        };
        (self.allow_all
            || matches_any(&self.allow)
            || (is_read_only && matches_any(&self.allow_read_only)))
            && !matches_any(&self.deny)
    }

    fn iter_read_patterns(&self) -> impl Iterator<Item = &AccessPattern> {
        self.allow.iter().chain(&self.allow_read_only)
    }

    /// The caller controls `uri`, so no alternative encoding of it may bypass a rule.
    pub fn permits_uri(&self, server: &str, uri: &str) -> bool {
        if self.has_full_access(server) {
            return true;
        }
        let decoded = decode_percent_escapes(uri);
        // An encoded `?` ends the path only for a server that decodes first.
        let paths = [strip_query(&decoded), &decode_percent_escapes(strip_query(uri))];
        // Patterns such as `read_*` are meant for tools, so only `*` or a pattern with a scheme
        // allows resources.
        let allows = |pattern: &AccessPattern| {
            pattern.matches_all_tools(server)
                || (pattern.tool.pattern_chars().contains(&':')
                    && pattern.matches(server, uri)
                    && paths.iter().all(|path| pattern.matches(server, path)))
        };
        let normalized = normalize_uri(uri);
        let normalized = normalized.as_deref().unwrap_or(uri);
        let variants =
            [uri, &decoded, paths[0], paths[1], normalized, normalized.trim_end_matches('/')];
        let denies = |pattern: &AccessPattern| {
            variants.iter().any(|variant| pattern.matches(server, variant))
        };
        // Parsers drop tabs and line breaks, and read a backslash as a slash.
        let is_ambiguous = decoded.contains(|c: char| c.is_control() || c == '\\')
            || decoded.trim() != decoded
            || paths.into_iter().any(has_noncanonical_segment);
        !is_ambiguous
            && (self.allow_all || self.iter_read_patterns().any(allows))
            && !self.deny.iter().any(denies)
    }

    /// Whether no rule restricts `server`. Only then are unknown methods forwarded to it.
    pub fn has_full_access(&self, server: &str) -> bool {
        (self.allow_all || self.allow.iter().any(|pattern| pattern.matches_all_tools(server)))
            && !self.deny.iter().any(|pattern| pattern.matches_server(server))
    }

    /// Whether `server` is visible to the user, because some tool of it could be permitted.
    pub fn can_access_server(&self, server: &str) -> bool {
        (self.allow_all || self.iter_read_patterns().any(|pattern| pattern.matches_server(server)))
            && !self.deny.iter().any(|pattern| pattern.matches_all_tools(server))
    }
}

fn decode_percent_escapes(text: &str) -> Cow<'_, str> {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy()
}

fn strip_query(uri: &str) -> &str {
    uri.split(['?', '#']).next().unwrap_or_default()
}

fn has_noncanonical_segment(path: &str) -> bool {
    path.split('/').any(|segment| matches!(segment, "." | ".."))
        || path.split_once(':').is_some_and(|(_, rest)| rest.trim_start_matches('/').contains("//"))
}

/// Normalizes as a server's URL parser does: `file:/a` and `file://localhost/a` are `file:///a`.
fn normalize_uri(uri: &str) -> Option<String> {
    let url = Url::parse(uri).ok().filter(Url::has_authority)?;
    let host = url.host_str().filter(|_| url.scheme() != "file").unwrap_or_default();
    let port = url.port().map_or_default(|port| format!(":{port}"));
    let path = decode_percent_escapes(url.path());
    Some(format!("{}://{host}{port}/{}", url.scheme(), path.trim_start_matches('/')))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_groups() -> BTreeMap<String, Group> {
        let groups = serde_json::json!({
            "support": { "allow": ["tickets/*", "files/read_*"] },
            "careful": { "deny": ["*/*Delete*", "files/*"] },
        });
        serde_json::from_value(groups).unwrap()
    }

    #[test]
    fn deny_overrides_allow_across_groups() {
        let permissions =
            Permissions::from_groups(&["support".into(), "careful".into()], &build_groups());
        assert!(
            permissions.permits_tool("tickets", "create", false)
                && permissions.can_access_server("tickets")
        );
        assert!(!permissions.permits_tool("tickets", "bulk_delete", false));
        assert!(
            !permissions.permits_tool("files", "read_file", false)
                && !permissions.can_access_server("files")
        );
    }

    #[test]
    fn alternate_uri_encodings_do_not_bypass_rules() {
        let rules = serde_json::json!({ "g": { "allow": ["s/*read*", "s/file:///docs/*.md"], "deny": ["s/*/docs/secret*"] } });
        let permissions =
            Permissions::from_groups(&["g".into()], &serde_json::from_value(rules).unwrap());
        assert!(permissions.permits_uri("s", "file:///docs/a%20b.md"));
        for uri in [
            "file:///readme",
            "file:///docs/../etc/a.md",
            "file:///docs/%2E%2E/a.md",
            "file:///docs/a.md%3F/../../etc/a.md",
            "file:///docs/a.md%23.pem#.md",
            "file:///docs/key.pem#.md",
            "file:///docs/%73ecret.md",
            "file:///docs//SECRET.md",
            "file:///docs/sec\tret.md",
        ] {
            assert!(!permissions.permits_uri("s", uri), "{uri}");
        }
    }

    #[test]
    fn deny_rule_matches_normalized_uri() {
        let deny = ["s/file:///keys/*", "s/*.pem", "s/https://a.example/keys/*"];
        let rules = serde_json::json!({ "g": { "allow": ["*"], "deny": deny } });
        let permissions =
            Permissions::from_groups(&["g".into()], &serde_json::from_value(rules).unwrap());
        assert!(permissions.permits_uri("s", "file:/docs/a"));
        assert!(permissions.permits_uri("s", "https://a.example:8443/keys/a"));
        for uri in [
            "file:/keys/a",
            "file:keys/a",
            "file:////keys/a",
            "file:///%2Fkeys/a",
            "file://localhost/keys/a",
            "file:///a%3F/../keys/a",
            "file:///a.pem/",
            "https://me@a.example:443/keys/a",
        ] {
            assert!(!permissions.permits_uri("s", uri), "{uri}");
        }
    }

    #[test]
    fn access_fails_closed() {
        assert!(Permissions::from_groups(&[], &BTreeMap::new()).permits_tool("a", "b", false));
        assert!(!Permissions::from_groups(&[], &build_groups()).can_access_server("tickets"));
        assert!(
            !Permissions::from_groups(&["removed".into()], &BTreeMap::new())
                .can_access_server("tickets")
        );
    }
}
