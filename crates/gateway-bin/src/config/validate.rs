//! Validation rules that the types cannot express.

use gateway_advisor::{
    embedding::ModelFiles,
    examples::{MAX_EXAMPLE_CHARS, MAX_EXAMPLES_PER_TOOL},
};
use gateway_core::server::{HttpTransport, ProtocolSetting, ServerConfig, ServerSpec};
use gateway_net::read_certificates;
use gateway_sandbox::{NetworkMode, starts_with_placeholder};
use http::{HeaderName, HeaderValue};
use url::Url;

use super::{
    Config, LoadScope, Profile,
    diagnostics::{ConfigError, build_key_path},
    validate_access::validate_access,
};

const MAX_ALLOWED_DESTINATIONS: usize = 256;

#[derive(Default)]
pub struct ConfigValidator(Vec<ConfigError>);

impl ConfigValidator {
    pub fn check_condition(&mut self, is_valid: bool, path: &[&str], message: &str) {
        if !is_valid {
            self.add_error(path, message);
        }
    }

    fn add_error(&mut self, path: &[&str], message: &str) {
        self.0.push(ConfigError::new(build_key_path(path), message));
    }

    pub fn add_warning(&mut self, path: &[&str], message: String) {
        self.0.push(ConfigError {
            is_warning: true,
            ..ConfigError::new(build_key_path(path), message)
        });
    }
}

pub fn validate_config(config: &Config, scope: LoadScope) -> Vec<ConfigError> {
    let mut validator = ConfigValidator::default();
    validator.check_condition(
        config.profile == Profile::Web || config.listen.ip().is_loopback(),
        &["listen"],
        "the local profile has no sign-in, so it listens on loopback only; use --profile web to serve others",
    );
    validator.check_condition(
        config.public_url.as_ref().is_none_or(is_http_url),
        &["public_url"],
        "must begin with https:// or http://",
    );
    validator.check_condition(
        config.replica_url.as_ref().is_none_or(is_http_url),
        &["replica_url"],
        "must begin with https:// or http://",
    );
    validator.check_condition(
        config.allowed_origins.iter().all(Url::has_host),
        &["allowed_origins"],
        r#"each must be like "https://app.example.com""#,
    );
    validator.check_condition(
        config.allowed_hosts.iter().all(|host| url::Host::parse(host).is_ok()),
        &["allowed_hosts"],
        r#"each must be a host name without scheme or port, such as "mcp.example.com""#,
    );
    let is_postgres = |url: &str| {
        Url::parse(url).is_ok_and(|url| matches!(url.scheme(), "postgres" | "postgresql"))
    };
    validator.check_condition(
        config.database_url.as_ref().is_none_or(|url| is_postgres(url.expose())),
        &["database_url"],
        "must be a postgres:// URL; leave it out to use SQLite in `data_dir`",
    );
    validator.check_condition(
        is_valid_identifier(&config.tool_prefix, 0..=16),
        &["tool_prefix"],
        "may have up to 16 letters, digits, `_` and `-`",
    );
    validator.check_condition(
        (32..=128).contains(&config.max_tool_name_length),
        &["max_tool_name_length"],
        "must be from 32 to 128",
    );
    validator.check_condition(
        config.worker_threads.is_none_or(|count| count.get() <= super::MAX_WORKER_THREADS),
        &["worker_threads"],
        "must be from 1 to 1024",
    );
    if config.search.model_dir.is_some() && config.search.model != Default::default() {
        validator.add_warning(
            &["search", "model"],
            "has no effect, since `search.model_dir` is set".into(),
        );
    }
    if let Some(missing) = config
        .search
        .model_dir
        .clone()
        .and_then(|directory| ModelFiles::Directory(directory).find_missing_file())
    {
        validator.add_warning(
            &["search", "model_dir"],
            format!("has no {missing}, so search is by keywords only"),
        );
    }
    for (name, server) in config.servers.iter().filter(|(_, server)| server.enabled) {
        validate_server(&mut validator, name, &config.server_specs[name], server);
        validate_paths(&mut validator, name, &config.server_specs[name], server);
    }
    for (setting, value) in [
        ("task_timeout_ms", config.tasks.task_timeout_ms),
        ("result_ttl_ms", config.tasks.result_ttl_ms),
    ] {
        validator.check_condition(value.0 > 0, &["async", setting], "must be 1 or more");
    }
    for (setting, value) in
        [("cpu_ms", config.scripts.cpu_ms), ("timeout_ms", config.scripts.timeout_ms)]
    {
        validator.check_condition(value.0 > 0, &["scripts", setting], "must be 1 or more");
    }
    validate_advisor(&mut validator, config);
    validate_access(&mut validator, config);
    if scope == LoadScope::Full {
        validate_patterns(&mut validator, config);
        if config.servers.is_empty() {
            validator
                .add_warning(&[], "it has no [servers.<name>] table, so there are no tools".into());
        }
        if config.servers.values().any(|server| server.is_sandboxed())
            && !config.build_process_settings().is_sandbox_supported
        {
            validator.add_warning(&[], "this system lacks Landlock, seccomp notifications or `process_vm_readv`, so stdio servers serve only admins until you set `sandbox = false`".into());
        }
    }
    validator.0
}

fn validate_advisor(validator: &mut ConfigValidator, config: &Config) {
    let advisor = &config.advisor;
    let providers = &config.advisor.providers;
    let is_complete = |endpoint: &gateway_advisor::embedding::EndpointSettings| {
        endpoint.url.as_ref().is_some_and(is_http_url) && !endpoint.model.is_empty()
    };
    validator.check_condition(
        config.search.endpoint.as_ref().is_none_or(is_complete),
        &["search", "endpoint"],
        "needs `url` and `model`",
    );
    validator.check_condition(
        config.search.example_generator.as_ref().is_none_or(|generator| {
            generator.url.as_ref().is_some_and(is_http_url) && !generator.model.is_empty()
        }),
        &["search", "example_generator"],
        "needs `url` and `model`",
    );
    let weights = [advisor.vector_weight, advisor.text_weight];
    let are_valid_weights =
        weights.iter().all(|weight| weight.is_finite() && *weight >= 0.0) && weights != [0.0; 2];
    validator.check_condition(
        are_valid_weights,
        &["advisor", "vector_weight"],
        "this and `text_weight` must be 0 or more, and not both 0",
    );
    for (provider, weight) in [
        ("offline", providers.offline.weight),
        ("meilisearch", providers.meilisearch.weight),
        ("oceanbase", providers.oceanbase.weight),
        ("nacos", providers.nacos.weight),
        ("getmcp", providers.getmcp.weight),
        ("compass", providers.compass.weight),
        ("registry", providers.registry.weight),
    ] {
        validator.check_condition(
            weight.is_finite() && weight > 0.0,
            &["advisor", "providers", provider, "weight"],
            "must be more than 0",
        );
    }
    validator.check_condition(
        is_valid_identifier(&providers.meilisearch.index, 1..=200),
        &["advisor", "providers", "meilisearch", "index"],
        "may have letters, digits, `_` and `-`",
    );
    for (index, _) in providers.offline.files.iter().enumerate().filter(|(_, file)| !file.is_file())
    {
        validator.add_error(
            &["advisor", "providers", "offline", "files", &index.to_string()],
            "is not a file",
        );
    }
}

/// A `deny` pattern that matches nothing permits what it was meant to deny.
fn validate_patterns(validator: &mut ConfigValidator, config: &Config) {
    let naming = config.build_lazy_settings().naming;
    let prefixes: Vec<_> =
        config.servers.keys().map(|name| naming.format_server_prefix(name)).collect();
    let group_patterns = config.groups.iter().flat_map(|(name, group)| {
        [(vec!["groups", name, "allow"], &group.allow), (vec!["groups", name, "deny"], &group.deny)]
    });
    for (path, patterns) in
        group_patterns.chain([(vec!["search", "pinned"], &config.search.pinned)])
    {
        for (index, pattern) in patterns.iter().enumerate() {
            let index = index.to_string();
            let path = [&path[..], &[&index]].concat();
            let tool = pattern.get_tool_pattern();
            let has_prefix = prefixes.iter().any(|prefix| tool.starts_with(prefix));
            validator.check_condition(
                !has_prefix,
                &path,
                "takes the server's own name for the tool, without the gateway's prefix",
            );
            if !config.servers.keys().any(|server| pattern.matches_server(server)) {
                validator.add_warning(&path, "matches no server's name".into());
            }
        }
    }
}

fn validate_paths(
    validator: &mut ConfigValidator,
    name: &str,
    spec: &ServerSpec,
    server: &ServerConfig,
) {
    if let Some(Err(reason)) = spec.ca_file.as_deref().map(read_certificates) {
        validator.add_error(&["servers", name, "ca_file"], &reason.to_string());
    }
    let cwd = spec.cwd.iter().filter(|cwd| !starts_with_placeholder(cwd));
    for (setting, paths) in [
        ("cwd", cwd.collect::<Vec<_>>()),
        ("read_paths", spec.read_paths.iter().collect()),
        ("write_paths", spec.write_paths.iter().collect()),
    ] {
        for (index, _) in paths.iter().enumerate().filter(|(_, path)| !path.exists()) {
            validator.add_warning(
                &["servers", name, setting, &index.to_string()],
                "does not exist; create it before the server starts".into(),
            );
        }
    }
    let violations =
        server.as_stdio().and_then(|stdio| stdio.build_filesystem_rules()).and_then(Result::err);
    for violation in violations.into_iter().flatten() {
        let message = format!(
            "would let the server open {}; name a directory that does not contain it and is not inside it",
            violation.path_description
        );
        let index = violation.index.to_string();
        let path = ["servers", name, violation.setting, &index];
        validator.add_error(&path[..if violation.setting == "cwd" { 3 } else { 4 }], &message);
    }
}

fn validate_server(
    validator: &mut ConfigValidator,
    name: &str,
    spec: &ServerSpec,
    server: &ServerConfig,
) {
    let table = ["servers", name];
    let key = |key| ["servers", name, key];
    validator.check_condition(
        is_server_name(name),
        &table,
        "a server's name has 1 to 32 letters, digits, `_` and `-`",
    );
    match (&spec.command, &spec.url) {
        (None, None) => validator
            .add_error(&table, "needs `command` (a local program) or `url` (a remote server)"),
        (Some(_), Some(_)) => {
            validator.add_error(&key("url"), "a server has `command` or `url`, not both")
        }
        (Some(command), None) => {
            validator.check_condition(
                spec.headers.is_empty(),
                &key("headers"),
                "is for a server with `url`; a program takes `env`",
            );
            validator.check_condition(
                spec.transport == HttpTransport::Auto,
                &key("transport"),
                "is for a server with `url`",
            );
            match server.check_program() {
                Err(_) if command.contains(' ') && spec.args.is_empty() => {
                    validator.add_error(
                        &key("command"),
                        "is the program alone; put its arguments in `args`",
                    );
                }
                Err(reason) => validator.add_warning(&key("command"), reason),
                Ok(()) => {}
            }
        }
        (None, Some(url)) => {
            let is_valid = Url::parse(url.expose()).is_ok_and(|url| is_http_url(&url));
            validator.check_condition(
                is_valid,
                &key("url"),
                r#"must be a whole URL, such as "https://example.com/mcp""#,
            );
            validator.check_condition(
                spec.transport != HttpTransport::Sse || server.protocol != ProtocolSetting::Modern,
                &key("transport"),
                "the modern protocol has no HTTP+SSE, so leave `protocol` out",
            );
            for (setting, is_unset) in [
                ("args", spec.args.is_empty()),
                ("env", spec.env.is_empty()),
                ("cwd", spec.cwd.is_none()),
                ("network", spec.network == NetworkMode::default()),
                ("allowed_destinations", spec.allowed_destinations.is_empty()),
            ] {
                validator.check_condition(
                    is_unset,
                    &key(setting),
                    "is for a server with `command`; a remote one takes `headers`",
                );
            }
        }
    }
    validator.check_condition(
        spec.allowed_destinations.len() <= MAX_ALLOWED_DESTINATIONS,
        &key("allowed_destinations"),
        &format!("may have up to {MAX_ALLOWED_DESTINATIONS} entries; use a network or a wildcard"),
    );
    for (header, value) in &spec.headers {
        let path = ["servers", name, "headers", header];
        validator.check_condition(
            HeaderName::try_from(header).is_ok(),
            &path,
            "is not a valid header name",
        );
        validator.check_condition(
            HeaderValue::from_str(value.expose()).is_ok(),
            &path,
            "has a line break or another control character",
        );
    }
    for (tool, settings) in &server.tools {
        let path = ["servers", name, "tools", tool, "tool_call_timeout_ms"];
        validator.check_condition(
            settings.tool_call_timeout_ms.is_none_or(|limit| limit.0 > 0),
            &path,
            "must be 1 or more",
        );
        let is_valid_example = |example: &String| {
            !example.trim().is_empty() && example.chars().count() <= MAX_EXAMPLE_CHARS
        };
        validator.check_condition(
            settings.examples.len() <= MAX_EXAMPLES_PER_TOOL
                && settings.examples.iter().all(is_valid_example),
            &["servers", name, "tools", tool, "examples"],
            &format!("must be at most {MAX_EXAMPLES_PER_TOOL} requests of 1 to {MAX_EXAMPLE_CHARS} characters"),
        );
    }
    for variable in spec.env.keys() {
        let is_valid = !variable.is_empty() && !variable.contains(['=', '\0']);
        validator.check_condition(
            is_valid,
            &["servers", name, "env", variable],
            "is not a valid variable name",
        );
    }
    for (setting, value) in [
        ("connect_timeout_ms", server.connect_timeout_ms.0),
        ("discovery_timeout_ms", server.discovery_timeout_ms.0),
        ("tool_call_timeout_ms", server.tool_call_timeout_ms.0),
        ("max_tool_list_pages", server.max_tool_list_pages as u64),
        ("max_instances", server.max_instances as u64),
        ("max_message_bytes", server.max_message_bytes as u64),
    ] {
        validator.check_condition(value > 0, &key(setting), "must be 1 or more");
    }
}

fn is_http_url(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

pub fn is_server_name(name: &str) -> bool {
    is_valid_identifier(name, 1..=32)
}

fn is_valid_identifier(text: &str, lengths: std::ops::RangeInclusive<usize>) -> bool {
    lengths.contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-')
}
