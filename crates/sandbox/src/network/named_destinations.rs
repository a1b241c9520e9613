//! Finds the destinations that a program's `args` and `env` name: a URL, a `host:port`, or a pair
//! of `*HOST` and `*PORT` settings. Each has one port.

use super::{DestinationPattern, HostPattern};
use crate::ProgramSpec;

/// A setting whose name contains one of these lists hosts that the program must not connect to.
#[rustfmt::skip]
const EXCLUDED_NAME_PARTS: &[&str] = &[
    "proxy", "proxies", "block", "blacklist", "deny", "denied", "disallow", "exclude", "forbid",
    "bypass", "ignore", "reject", "listen", "bind",
];
#[rustfmt::skip]
const DEFAULT_PORTS: &[(&str, u16)] = &[
    ("http", 80), ("ws", 80), ("https", 443), ("wss", 443), ("postgres", 5432),
    ("postgresql", 5432), ("mysql", 3306), ("mariadb", 3306), ("mssql", 1433), ("sqlserver", 1433),
    ("oracle", 1521), ("mongodb", 27017), ("redis", 6379), ("rediss", 6379), ("valkey", 6379),
    ("neo4j", 7687), ("bolt", 7687), ("clickhouse", 9000), ("amqp", 5672), ("amqps", 5671),
    ("mqtt", 1883), ("mqtts", 8883), ("nats", 4222), ("ldap", 389), ("ldaps", 636), ("smtp", 25),
    ("smtps", 465), ("imap", 143), ("imaps", 993), ("ssh", 22), ("sftp", 22), ("git", 9418),
    ("socks", 1080), ("socks5", 1080), ("socks5h", 1080),
];

/// A value, with the lower-case name of the variable or option that it belongs to.
struct Setting<'a> {
    name: String,
    value: &'a str,
}

pub(super) fn find_in_program(program: &ProgramSpec) -> Vec<DestinationPattern> {
    let mut setting_groups = vec![parse_words(program.args.iter().map(|arg| arg.expose()))];
    let mut variables = Vec::new();
    for (name, value) in program.env.iter().filter(|(name, _)| !is_excluded(name)) {
        variables.push(Setting { name: name.to_lowercase(), value: value.expose() });
        // A value can be a connection string or a list of options.
        setting_groups.push(parse_words([value.expose()].into_iter()));
    }

    let mut destinations = find_host_port_pairs(&variables);
    for mut settings in setting_groups {
        settings.retain(|setting| !is_excluded(&setting.name));
        for setting in &settings {
            destinations.extend(find_urls(setting.value));
            destinations.extend(find_host_ports(setting.value));
        }
        destinations.extend(find_host_port_pairs(&settings));
    }
    destinations
}

fn is_excluded(name: &str) -> bool {
    let name = name.to_lowercase().replace("blockchain", "");
    EXCLUDED_NAME_PARTS.iter().any(|part| name.contains(part))
}

/// Splits `texts` into `name=value` words, and words that belong to the latest option.
fn parse_words<'a>(texts: impl Iterator<Item = &'a str>) -> Vec<Setting<'a>> {
    let is_name = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    let mut settings = Vec::new();
    let mut option = "";
    for word in texts.flat_map(str::split_whitespace) {
        // A URL's password can contain a semicolon.
        let is_url = word.contains("://");
        // The extent of an excluded member of JSON is not tracked, so all that follows is excluded.
        let has_excluded_key = |token: &str| token.split("://").next().is_some_and(is_excluded);
        if word.contains('"') && word.split('"').any(has_excluded_key) {
            option = word;
        }
        let mut name = option;
        for part in word.split(|character| character == ';' && !is_url) {
            let part = part.trim_matches(['"', '\'']);
            let mut value = part;
            match part.split_once('=') {
                Some((key, key_value)) if is_name(key) => {
                    // In `--blocked a=b`, the option still applies.
                    if key.starts_with('-') || !is_excluded(name) {
                        name = key;
                    }
                    value = key_value;
                }
                _ if part.starts_with('-') => {
                    option = part;
                    continue;
                }
                _ => {}
            }
            if part.starts_with('-') {
                // A list may continue after a space.
                option = if word.ends_with([',', ';']) { name } else { "" };
            }
            settings.push(Setting { name: name.to_lowercase(), value });
        }
    }
    settings
}

pub(super) fn find_urls(text: &str) -> Vec<DestinationPattern> {
    let mut destinations = Vec::new();
    for (index, separator) in text.match_indices("://") {
        let is_scheme_part =
            |character: char| character.is_ascii_alphanumeric() || character == '+';
        let scheme = text[..index].rsplit(|character| !is_scheme_part(character)).next();
        let default_port = scheme.and_then(get_default_port);

        let rest = &text[index + separator.len()..];
        let authority = rest.split(['/', '?', '"', ' ']).next().unwrap_or(rest);
        let hosts = authority.rsplit('@').next().unwrap_or(authority);
        let hosts = hosts.split([';', '#', '\'', ')', '&']).next().unwrap_or(hosts);
        destinations
            .extend(hosts.split(',').filter_map(|host| parse_destination(host, default_port)));
    }
    destinations
}

/// Also knows compound schemes, such as `git+https` and `postgresql+asyncpg`.
fn get_default_port(scheme: &str) -> Option<u16> {
    scheme.rsplit('+').find_map(|part| {
        let entry = DEFAULT_PORTS.iter().find(|(name, _)| name.eq_ignore_ascii_case(part));
        entry.map(|(_, port)| *port)
    })
}

fn find_host_ports(text: &str) -> Vec<DestinationPattern> {
    if text.contains("://") {
        return Vec::new();
    }
    // What precedes an `@` is a user name and a password.
    let hosts = text.rsplit('@').next().unwrap_or(text);
    let words = hosts.split([',', '(', ')', '"', '\'']);
    let authorities = words.map(|word| word.split('/').next().unwrap_or(word));
    authorities.filter_map(|authority| parse_destination(authority, None)).collect()
}

fn find_host_port_pairs(settings: &[Setting]) -> Vec<DestinationPattern> {
    let find_pair = |host: &Setting| {
        let prefix = host.name.strip_suffix("host").or(host.name.strip_suffix("hostname"))?;
        let port = settings.iter().find(|port| port.name.strip_suffix("port") == Some(prefix))?;
        parse_destination(host.value, Some(port.value.trim().parse().ok()?))
    };
    settings.iter().filter_map(find_pair).collect()
}

/// Accepts only a single host with a port. The unspecified address is one to listen on.
fn parse_destination(text: &str, default_port: Option<u16>) -> Option<DestinationPattern> {
    let DestinationPattern { host, port } = text.parse().ok()?;
    let is_single_host = match &host {
        HostPattern::Network(network) => !text.contains('/') && !network.addr().is_unspecified(),
        HostPattern::Name(_) => true,
        HostPattern::Subdomains(_) => false,
    };
    let port = port.or(default_port).filter(|port| *port > 0)?;
    is_single_host.then_some(DestinationPattern { host, port: Some(port) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find_destinations(args: &[&str], env: &[(&str, &str)]) -> String {
        let program = ProgramSpec {
            args: args.iter().map(|arg| arg.to_string().into()).collect(),
            env: env
                .iter()
                .map(|(name, value)| (name.to_string(), value.to_string().into()))
                .collect(),
            ..Default::default()
        };
        let mut destinations: Vec<_> =
            find_in_program(&program).into_iter().map(String::from).collect();
        destinations.dedup();
        destinations.join(" ")
    }

    #[test]
    fn value_names_destination_in_args_and_in_env() {
        for (value, expected) in [
            ("postgresql://app:p;a,s@s@db/shop?sslmode=require", "db:5432"),
            (
                "postgresql+asyncpg://${user:NAME}:${user:PASSWORD}@10.0.0.5:6432/shop",
                "10.0.0.5:6432",
            ),
            ("jdbc:sqlserver://db;databaseName=shop", "db:1433"),
            ("mongodb://a:27018,b/shop", "a:27018 b:27017"),
            ("git+https://git.internal/tool@v1", "git.internal:443"),
            ("--url=http://[fd00::1]:3000", "[fd00::1]:3000"),
            ("kafka-1:9092,kafka-2:9092", "kafka-1:9092 kafka-2:9092"),
            ("app:1234@tcp(db:3306)/shop", "db:3306"),
            ("host=db port=5433 user=app", "db:5433"),
            ("Host=db;Port=5433;Username=app", "db:5433"),
            ("exec server --db-host db --db-port 5433 'redis://cache'", "cache:6379 db:5433"),
            (r#"{"url":"https://wiki.internal"}"#, "wiki.internal:443"),
        ] {
            assert_eq!(find_destinations(&[value], &[]), expected, "{value}");
            assert_eq!(find_destinations(&[], &[("SETTING", value)]), expected, "{value}");
        }
    }

    #[test]
    fn host_and_port_variables_pair_by_prefix() {
        let env = [("PGHOST", "db"), ("PGPORT", "5433"), ("A_HOST", "a"), ("B_PORT", "1")];
        assert_eq!(find_destinations(&[], &env), "db:5433");
        assert_eq!(find_destinations(&["--host", "::1", "--port=81"], &[]), "[::1]:81");
    }

    #[test]
    fn other_values_name_nothing() {
        for value in [
            "db.internal",
            "10.0.0.0/8",
            "*.internal:80",
            "12:30",
            "0.0.0.0:8080",
            "unknown://db",
            "file:///etc/passwd",
            "@scope/package@1.2.3",
            "${user:URL}",
            "https://${user:HOST}/api",
            "https://${user:TENANT}.internal",
            "https://db:${user:PORT}",
            "--proxy-server http://proxy:3128",
            "--blocked-origins=http://a;http://b",
            "--blockedOrigins a:80;b:80 http://c",
            "HTTPS_PROXY=http://proxy:3128",
            "--listen 127.0.0.1:8080",
            "--blocked-origins=http://a, http://b",
            r#"{"args":["--proxy-server=http://proxy:3128"]}"#,
            r#"{"blocked": ["http://a", "http://b"]}"#,
        ] {
            assert_eq!(find_destinations(&[value], &[("SETTING", value)]), "", "{value}");
        }
        let env = [
            ("https_proxy", "http://proxy:3128"),
            ("NO_PROXY", "db:5432"),
            ("DENY_LIST", "http://a"),
            ("PROXY_HOST", "proxy"),
            ("PROXY_PORT", "3128"),
        ];
        assert_eq!(find_destinations(&[], &env), "");
    }
}
