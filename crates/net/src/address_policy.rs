//! Classification of hosts and IP addresses.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;
use url::{Host, Url};

/// A network, an address or a host's name.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(with = "String"))]
#[serde(try_from = "String")]
pub enum NetworkPattern {
    Addresses(IpNet),
    Name(String),
}

impl TryFrom<String> for NetworkPattern {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            Ok(addresses) => Ok(Self::Addresses(addresses)),
            Err(_) => Host::parse(&text)
                .map(|name| Self::Name(name.to_string()))
                .map_err(|_| r#"must be like "10.0.0.0/8", "10.1.2.3" or "id.example.com""#),
        }
    }
}

impl NetworkPattern {
    pub fn contains(&self, address: IpAddr) -> bool {
        matches!(self, Self::Addresses(network) if network.contains(&address.to_canonical()))
    }
}

/// Whether credentials may be sent to `url`: it uses HTTPS, or HTTP on loopback.
pub fn is_secure_url(url: &Url) -> bool {
    url.scheme() == "https" || (url.scheme() == "http" && url.host_str().is_some_and(is_loopback))
}

pub fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
