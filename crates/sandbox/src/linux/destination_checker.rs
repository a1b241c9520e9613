//! Applies a [`NetworkPolicy`] to a destination, and reports what it denies.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
};

use gateway_base::is_public_address;
use rustix::io::Errno;

use super::{denials::DenialSender, host_names::HostNames};
use crate::{DestinationPattern, network::NetworkPolicy};

pub const DNS_PORT: u16 = 53;

pub struct DestinationChecker {
    pub policy: NetworkPolicy,
    pub host_names: HostNames,
    denials: DenialSender,
}

impl DestinationChecker {
    pub fn new(policy: NetworkPolicy, denials: DenialSender) -> Self {
        Self { policy, host_names: HostNames::default(), denials }
    }

    /// A public address of this host also leads to other instances' listeners.
    pub fn allows_address(&self, address: SocketAddr) -> bool {
        self.policy.destinations.iter().any(|pattern| pattern.matches_address(address))
            || (self.policy.allows_public
                && is_public_address(address.ip())
                && !is_local_address(address))
    }

    /// Whether an allowed host name resolves to `address`. It can block.
    pub fn allows_name_of(&self, address: SocketAddr) -> bool {
        self.has_matching_name(&self.policy.destinations, address)
    }

    pub fn allows_name(&self, name: &str, port: u16) -> bool {
        let mut patterns = self.policy.destinations.iter();
        patterns.any(|pattern| pattern.matches_port(port) && pattern.host.matches_name(name))
    }

    fn has_matching_name(&self, patterns: &[DestinationPattern], address: SocketAddr) -> bool {
        let patterns = patterns.iter().filter(|pattern| pattern.matches_port(address.port()));
        let hosts: Vec<_> = patterns.map(|pattern| &pattern.host).collect();
        self.host_names.has_matching_name(&hosts, address.ip().to_canonical())
    }

    /// Reads the file each time, because it changes with the network.
    pub fn is_resolver(&self, address: SocketAddr) -> bool {
        let read_config = || std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
        address.port() == DNS_PORT
            && parse_resolvers(&read_config()).contains(&address.ip().to_canonical())
    }

    /// A direct connection to an outgoing proxy would bypass its filter.
    pub fn check_not_proxy(&self, address: SocketAddr) -> io::Result<()> {
        let proxies = &self.policy.proxies;
        if proxies.iter().any(|proxy| proxy.matches_address(address))
            || self.has_matching_name(proxies, address)
        {
            let destination = format!("the outgoing proxy at {address}");
            return Err(self.deny_connection(&destination, "set the server's `network` to \"any\""));
        }
        Ok(())
    }

    pub fn deny_address(&self, address: SocketAddr) -> io::Error {
        let ip = address.ip().to_canonical();
        let address = SocketAddr::new(ip, address.port());
        match self.host_names.find_name(ip) {
            Some(name) => self.deny_name(&name, address.port(), &ip.to_string()),
            None => {
                self.deny_connection(&address.to_string(), &format_remedy(&address.to_string()))
            }
        }
    }

    pub fn deny_name(&self, name: &str, port: u16, detail: &str) -> io::Error {
        let destination = format!("{name}:{port}");
        self.deny_connection(&format!("{destination} ({detail})"), &format_remedy(&destination))
    }

    /// Tells the gateway, and returns the error for the server.
    pub fn deny_connection(&self, destination: &str, remedy: &str) -> io::Error {
        let message =
            format!("the sandbox denied a connection to {destination}; to allow it, {remedy}");
        self.denials.send_denial(&message);
        Errno::ACCESS.into()
    }
}

fn format_remedy(destination: &str) -> String {
    format!("add \"{destination}\" to the server's `allowed_destinations`")
}

/// Whether the address belongs to this host, which is when the kernel would also send from it.
pub fn is_local_address(mut address: SocketAddr) -> bool {
    let ip = address.ip().to_canonical();
    address.set_ip(ip);
    let find_source_ip = || {
        let any_ip: IpAddr =
            if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let probe = UdpSocket::bind((any_ip, 0))?;
        // This only looks up the route.
        probe.connect(address)?;
        probe.local_addr().map(|source| source.ip())
    };
    // The route to a secondary IPv4 address has the primary one as its source, and only an address
    // of this host can be bound and then connected from.
    let is_secondary_address = |source_ip: IpAddr| {
        ip.is_ipv4()
            && !source_ip.is_loopback()
            && UdpSocket::bind((ip, 0)).and_then(|probe| probe.connect(address)).is_ok()
    };
    ip.is_loopback()
        || find_source_ip()
            .is_ok_and(|source_ip| source_ip == ip || is_secondary_address(source_ip))
}

fn parse_resolvers(config: &str) -> Vec<IpAddr> {
    let parse_line = |line: &str| {
        let address = line.strip_prefix("nameserver")?.split_whitespace().next()?;
        address.split('%').next()?.parse().ok()
    };
    let resolvers: Vec<_> = config.lines().filter_map(parse_line).collect();
    // The C library has the same default.
    if resolvers.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { resolvers }
}

#[cfg(test)]
mod tests {
    #[test]
    fn resolvers_are_the_nameserver_lines() {
        let format_resolvers = |config| format!("{:?}", super::parse_resolvers(config));
        let config =
            "# nameserver 10.0.0.1\nsearch a\nnameserver\t10.0.0.2 # b\r\nnameserver fe80::1%eth0";
        assert_eq!(format_resolvers(config), "[10.0.0.2, fe80::1]");
        assert_eq!(format_resolvers(""), "[127.0.0.1]");
    }
}
