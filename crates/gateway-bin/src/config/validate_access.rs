//! Validation of the settings for sign-in, groups and per-user credentials.

use gateway_core::server::{Isolation, OAuthGrant, ServerConfig, ServerSpec};
use gateway_net::{NetworkPattern, is_secure_url};
use url::Url;

use super::{Config, validate::ConfigValidator};

pub fn validate_access(validator: &mut ConfigValidator, config: &Config) {
    validator.check_condition(
        config.trusted_proxies.iter().all(|proxy| matches!(proxy, NetworkPattern::Addresses(_))),
        &["trusted_proxies"],
        r#"each must be an address or a network, such as "10.0.0.0/8""#,
    );
    validator.check_condition(
        config.audit.max_bytes >= 64 << 10,
        &["audit", "max_bytes"],
        "must be 65536 or more",
    );
    validator.check_condition(
        config.audit.max_payload_bytes <= 1 << 20,
        &["audit", "max_payload_bytes"],
        "may be 1048576 at most",
    );
    validator.check_condition(
        config.audit.max_age_ms.0 >= 60_000,
        &["audit", "max_age_ms"],
        "must be 60000 or more, since older entries are erased",
    );
    for (name, group) in config.groups.iter() {
        validator.check_condition(
            !group.read_only || !group.allow.is_empty(),
            &["groups", name, "read_only"],
            "narrows only this group's own `allow`, which is empty",
        );
    }
    if let Some(oidc) = &config.oidc {
        validator.check_condition(
            Url::parse(&oidc.issuer).is_ok_and(|url| is_secure_url(&url)),
            &["oidc", "issuer"],
            "must be the provider's https:// URL",
        );
        validator.check_condition(!oidc.client_id.is_empty(), &["oidc"], "needs `client_id`");
        validator.check_condition(
            !oidc.allowed_groups.is_empty() || !oidc.allowed_domains.is_empty(),
            &["oidc"],
            "admits nobody; name `allowed_groups` or `allowed_domains`",
        );
        validator.check_condition(
            oidc.scopes.iter().any(|scope| scope == "openid"),
            &["oidc", "scopes"],
            r#"must include "openid""#,
        );
        validator.check_condition(
            oidc.lapse_after_ms.0 > 0,
            &["oidc", "lapse_after_ms"],
            "must be above 0",
        );
        validator.check_condition(
            oidc.allowed_domains.iter().all(|domain| !domain.contains(['@', '*'])),
            &["oidc", "allowed_domains"],
            r#"each must be one whole domain, such as "example.com""#,
        );
        if config.groups.is_empty() {
            validator.add_warning(
                &["oidc"],
                "there is no [groups.<name>] table, so those who sign in this way may use nothing"
                    .into(),
            );
        }
    }
    for (name, server) in config.servers.iter().filter(|(_, server)| server.enabled) {
        validate_credentials(validator, name, &config.server_specs[name], server);
    }
}

fn validate_credentials(
    validator: &mut ConfigValidator,
    name: &str,
    spec: &ServerSpec,
    server: &ServerConfig,
) {
    validator.check_condition(
        server.isolation != Isolation::Shared
            || !(server.requires_user_credential() || server.relay_roots),
        &["servers", name, "isolation"],
        r#"cannot be "shared" for a server that takes each user's own credential or roots"#,
    );
    validator.check_condition(
        server.isolation != Isolation::Shared || !server.uses_user_directory(),
        &["servers", name, "isolation"],
        r#"cannot be "shared" for a server that uses `${user_dir}`"#,
    );
    let Some(oauth) = &spec.oauth else { return };
    let path = ["servers", name, "oauth"];
    validator.check_condition(spec.url.is_some(), &path, "is for a server with `url`");
    validator.check_condition(
        oauth.issuer.as_ref().is_none_or(|issuer| {
            Url::parse(issuer).is_ok_and(|url| matches!(url.scheme(), "https" | "http"))
        }),
        &path,
        "needs a URL as `issuer`, the same as in the authorization server's metadata",
    );
    validator.check_condition(
        oauth.client_id.as_deref() != Some(""),
        &path,
        "has an empty `client_id`",
    );
    validator.check_condition(
        spec.headers.keys().all(|header| !header.eq_ignore_ascii_case("authorization")),
        &path,
        "sets the header Authorization itself, so take that out of `headers`",
    );
    validator.check_condition(
        oauth.client_secret.is_none() || oauth.client_id.is_some(),
        &path,
        "has `client_secret` without `client_id`",
    );
    validator.check_condition(
        oauth.grant == OAuthGrant::User || oauth.client_secret.is_some(),
        &path,
        "needs `client_id` and `client_secret` for client credentials",
    );
}

#[cfg(test)]
mod tests {
    use crate::config::{ConfigSource, EnvironmentVariables, LoadScope, Profile};

    const OIDC_CONFIG: &str = r#"
        groups.staff.allow = ["*"]
        oidc.issuer = "https://id.example.com"
        oidc.client_id = "gateway"
        oidc.allowed_domains = ["example.com"]
    "#;
    const SERVER_CONFIG: &str = "[servers.a]\nurl = 'https://example.com/mcp'\n";

    /// Whether each is only a warning, and its message.
    fn collect_diagnostics(text: &str) -> Vec<(bool, String)> {
        let variables = EnvironmentVariables::new();
        let source = ConfigSource { file: None, profile: Profile::Local, listen: None, variables };
        let diagnostics = source.load_text(text, LoadScope::Full).diagnostics;
        diagnostics
            .into_iter()
            .map(|diagnostic| (diagnostic.is_warning, diagnostic.message))
            .collect()
    }

    #[track_caller]
    fn assert_single_error(text: &str, expected_prefix: &str) {
        let mut errors = collect_diagnostics(text);
        errors.retain(|(is_warning, _)| !is_warning);
        assert!(
            matches!(&errors[..], [(_, message)] if message.starts_with(expected_prefix)),
            "{text}: {errors:?}"
        );
    }

    #[test]
    fn boundary_values_are_accepted() {
        let text = format!(
            "trusted_proxies = ['10.0.0.0/8', '::1']
             audit = {{ max_bytes = 65536, max_payload_bytes = 1048576, max_age_ms = 60000 }}
             {OIDC_CONFIG}{SERVER_CONFIG}isolation = 'shared'
             oauth = {{ grant = 'client_credentials', client_id = 'a', client_secret = 'b' }}"
        );
        assert_eq!(collect_diagnostics(&text), []);
    }

    #[test]
    fn invalid_proxy_audit_and_group_settings_are_rejected() {
        for (key, value) in [
            ("trusted_proxies", "['proxy.example.com']"),
            ("audit.max_bytes", "65535"),
            ("audit.max_payload_bytes", "1048577"),
            ("audit.max_age_ms", "59999"),
            ("groups.staff.read_only", "true"),
        ] {
            assert_single_error(&format!("{key} = {value}"), key);
        }
    }

    #[test]
    fn invalid_oidc_settings_are_rejected() {
        for (valid_text, invalid_text, error) in [
            ("https:", "http:", "oidc.issuer:"),
            ("gateway", "", "oidc: needs `client_id`"),
            (r#"["example.com"]"#, "[]", "oidc: admits nobody"),
            (r#"["example.com"]"#, "['*.example.com']", "oidc.allowed_domains:"),
            (r#"["example.com"]"#, "['@example.com']", "oidc.allowed_domains:"),
        ] {
            assert_single_error(&OIDC_CONFIG.replace(valid_text, invalid_text), error);
        }
        assert_single_error(&format!("{OIDC_CONFIG}oidc.scopes = ['email']"), "oidc.scopes:");
        assert_single_error(
            &format!("{OIDC_CONFIG}oidc.lapse_after_ms = 0"),
            "oidc.lapse_after_ms:",
        );
    }

    #[test]
    fn oidc_without_groups_produces_warning() {
        let diagnostics = collect_diagnostics(
            &(OIDC_CONFIG.replace("groups.staff", "# groups.staff") + SERVER_CONFIG),
        );
        assert!(
            matches!(&diagnostics[..], [(true, message)] if message.starts_with("oidc:")),
            "{diagnostics:?}"
        );
    }

    #[test]
    fn per_user_server_rejects_shared_isolation() {
        for setting in ["oauth = {}", "headers.Key = '${user:KEY}'", "relay_roots = true"] {
            let text = format!("{SERVER_CONFIG}isolation = 'shared'\n{setting}");
            assert_single_error(&text, "servers.a.isolation:");
        }
    }

    #[test]
    fn invalid_server_oauth_settings_are_rejected() {
        for (settings, error) in [
            ("oauth.client_id = ''", "has an empty"),
            ("oauth = {}\nheaders.AUTHORIZATION = 'a'", "sets the header"),
            ("oauth.client_secret = 'a'", "has `client_secret` without"),
            ("oauth = { issuer = 'id.example.com' }", "needs a URL as `issuer`"),
            ("oauth = { grant = 'client_credentials', client_id = 'a' }", "needs `client_id` and"),
        ] {
            assert_single_error(
                &format!("{SERVER_CONFIG}{settings}"),
                &format!("servers.a.oauth: {error}"),
            );
        }
        assert_single_error(
            "servers.a = { command = 'sh', oauth = {} }",
            "servers.a.oauth: is for",
        );
    }
}
