//! An entry of `allowed_destinations`.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use url::Host;

const MAX_HOST_NAME_BYTES: usize = 253;

/// A host name, a `*.` wildcard, an address or a network, with an optional port.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(with = "String"))]
#[serde(try_from = "String", into = "String")]
pub struct DestinationPattern {
    pub host: HostPattern,
    /// `None` matches every port.
    pub port: Option<u16>,
}

/// Names are in lower case, without a trailing dot.
#[derive(Clone, Debug, PartialEq)]
pub enum HostPattern {
    Network(IpNet),
    Name(String),
    /// Matches the names below this domain, at any depth.
    Subdomains(String),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PatternError {
    #[error(
        r#"must be like "db.example.com", "*.example.com:443", "10.0.0.0/8" or "[fd00::1]:5432""#
    )]
    InvalidHost,
    #[error("its port must be from 1 to 65535")]
    InvalidPort,
}

impl DestinationPattern {
    pub fn matches_port(&self, port: u16) -> bool {
        self.port.is_none_or(|own_port| own_port == port)
    }

    pub fn matches_address(&self, address: SocketAddr) -> bool {
        let HostPattern::Network(network) = &self.host else { return false };
        self.matches_port(address.port()) && network.contains(&address.ip().to_canonical())
    }
}

impl HostPattern {
    /// `name` must be in lower case, without a trailing dot.
    pub fn matches_name(&self, name: &str) -> bool {
        match self {
            Self::Network(_) => false,
            Self::Name(own_name) => own_name == name,
            Self::Subdomains(domain) => {
                name.strip_suffix(domain).is_some_and(|prefix| prefix.ends_with('.'))
            }
        }
    }
}

impl FromStr for HostPattern {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        let literal = text.strip_circumfix('[', ']').unwrap_or(text);
        if let Ok(address) = literal.parse::<IpAddr>() {
            return Ok(Self::Network(address.to_canonical().into()));
        }
        if let Ok(network) = literal.parse::<IpNet>() {
            return Ok(Self::Network(network.trunc()));
        }
        match text.strip_prefix("*.") {
            Some(domain) => parse_host_name(domain).map(Self::Subdomains),
            None => parse_host_name(text).map(Self::Name),
        }
    }
}

fn parse_host_name(text: &str) -> Result<String, PatternError> {
    let Ok(Host::Domain(name)) = Host::parse(text.strip_suffix('.').unwrap_or(text)) else {
        return Err(PatternError::InvalidHost);
    };
    let is_label = |label: &str| {
        !label.is_empty()
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let is_valid = name.len() <= MAX_HOST_NAME_BYTES && name.split('.').all(is_label);
    is_valid.then_some(name).ok_or(PatternError::InvalidHost)
}

impl FromStr for DestinationPattern {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        let text = text.trim();
        if let Ok(host) = text.parse() {
            return Ok(Self { host, port: None });
        }
        let (host, port) = text.rsplit_once(':').ok_or(PatternError::InvalidHost)?;
        if port.contains('/') {
            return Err(PatternError::InvalidHost);
        }
        let host = host.parse()?;
        let port = port.parse().ok().filter(|port| *port > 0).ok_or(PatternError::InvalidPort)?;
        Ok(Self { host, port: Some(port) })
    }
}

impl fmt::Display for DestinationPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = match &self.host {
            HostPattern::Network(network) if network.prefix_len() == network.max_prefix_len() => {
                network.addr().to_string()
            }
            HostPattern::Network(network) => network.to_string(),
            HostPattern::Name(name) => name.clone(),
            HostPattern::Subdomains(domain) => format!("*.{domain}"),
        };
        match self.port {
            None => formatter.write_str(&host),
            Some(port) if host.contains(':') => write!(formatter, "[{host}]:{port}"),
            Some(port) => write!(formatter, "{host}:{port}"),
        }
    }
}

impl TryFrom<String> for DestinationPattern {
    type Error = PatternError;

    fn try_from(text: String) -> Result<Self, PatternError> {
        text.parse()
    }
}

impl From<DestinationPattern> for String {
    fn from(pattern: DestinationPattern) -> Self {
        pattern.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_are_normalized_and_survive_round_trip() {
        for (text, expected) in [
            (" DB.Example.com.:5432 ", "db.example.com:5432"),
            ("*.Example.com", "*.example.com"),
            ("bücher.example", "xn--bcher-kva.example"),
            ("10.1.2.3/8:443", "10.0.0.0/8:443"),
            ("fd00::1", "fd00::1"),
            ("[fd00::1]:80", "[fd00::1]:80"),
            ("fd00::/8:80", "[fd00::/8]:80"),
            ("[::ffff:10.0.0.1]:80", "10.0.0.1:80"),
        ] {
            let pattern: DestinationPattern = text.parse().unwrap();
            assert_eq!(pattern.to_string(), expected);
            assert_eq!(expected.parse(), Ok(pattern));
        }
    }

    #[test]
    fn invalid_patterns_name_their_cause() {
        let invalid_hosts = [
            "",
            "*",
            "a.*.com",
            "*a.com",
            "https://a.com",
            "a.com/b",
            "10.0.0.0/33",
            "10.1",
            "a..b",
        ];
        for text in invalid_hosts {
            assert_eq!(
                text.parse::<DestinationPattern>(),
                Err(PatternError::InvalidHost),
                "{text}"
            );
        }
        for text in ["a.com:0", "a.com:65536", "a.com:", "a.com:http"] {
            assert_eq!(
                text.parse::<DestinationPattern>(),
                Err(PatternError::InvalidPort),
                "{text}"
            );
        }
    }

    #[test]
    fn wildcard_matches_only_subdomains() {
        let pattern: HostPattern = "*.example.com".parse().unwrap();
        assert!(pattern.matches_name("a.example.com") && pattern.matches_name("a.b.example.com"));
        assert!(!pattern.matches_name("example.com") && !pattern.matches_name("badexample.com"));
    }
}
