//! Relates addresses to host names, since a process connects to an address and a rule can name a host.
//!
//! A name can resolve differently each time. So the DNS responses that the server itself received
//! count as well as the broker's own lookups.

use std::{
    collections::VecDeque,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use simple_dns::{Packet, RCODE, rdata::RData};

use crate::HostPattern;

const MAX_RECORDS: usize = 1024;
/// For one connection.
const MAX_REPEATED_LOOKUPS: usize = 4;
/// Clients cache an address for longer than its TTL. After this, the name is looked up again.
const RECORD_LIFETIME: Duration = Duration::from_mins(10);
/// Limits the lookups that a series of denied connections causes.
const MIN_LOOKUP_INTERVAL: Duration = Duration::from_secs(1);

struct NameRecord {
    name: String,
    addresses: Vec<IpAddr>,
    recorded_at: Instant,
    is_own_lookup: bool,
}

/// Oldest first.
#[derive(Default)]
pub struct HostNames(Mutex<VecDeque<NameRecord>>);

impl HostNames {
    /// The addresses count for the name that was asked for, also at the end of a CNAME chain.
    pub fn record_dns_response(&self, response: &[u8]) {
        let Ok(packet) = Packet::parse(response) else { return };
        // An error response can echo records that the server put into its query.
        if packet.rcode() != RCODE::NoError {
            return;
        }
        let [question] = packet.questions.as_slice() else { return };
        let addresses = packet.answers.iter().filter_map(|answer| match &answer.rdata {
            RData::A(record) => Some(IpAddr::from(Ipv4Addr::from_bits(record.address))),
            RData::AAAA(record) => Some(Ipv6Addr::from_bits(record.address).to_canonical()),
            _ => None,
        });
        // A label with a dot in it would look like a name in another domain.
        let has_dot = question.qname.iter().any(|label| label.to_string().contains('.'));
        if !has_dot && let Ok(HostPattern::Name(name)) = question.qname.to_string().parse() {
            self.add_record(name, addresses.collect(), false);
        }
    }

    fn add_record(&self, name: String, addresses: Vec<IpAddr>, is_own_lookup: bool) {
        let mut records = self.0.lock();
        if records.len() == MAX_RECORDS {
            records.pop_front();
        }
        records.push_back(NameRecord {
            name,
            addresses,
            recorded_at: Instant::now(),
            is_own_lookup,
        });
    }

    /// Blocks while the system's resolver runs.
    pub fn resolve_name(&self, name: &str) -> Vec<IpAddr> {
        let is_reusable = |record: &&NameRecord| {
            record.is_own_lookup
                && record.name == name
                && record.recorded_at.elapsed() < MIN_LOOKUP_INTERVAL
        };
        if let Some(record) = self.0.lock().iter().rfind(is_reusable) {
            return record.addresses.clone();
        }
        let found = (name, 0).to_socket_addrs().into_iter().flatten();
        let addresses: Vec<_> = found.map(|address| address.ip().to_canonical()).collect();
        self.add_record(name.into(), addresses.clone(), true);
        addresses
    }

    /// The name that most recently resolved to `address`.
    pub fn find_name(&self, address: IpAddr) -> Option<String> {
        let records = self.0.lock();
        let record = records.iter().rfind(|record| record.addresses.contains(&address))?;
        Some(record.name.clone())
    }

    /// Whether a name that matches one of `patterns` resolves to `address`. It can block.
    pub fn has_matching_name(&self, patterns: &[&HostPattern], address: IpAddr) -> bool {
        let is_match = |name: &str| patterns.iter().any(|pattern| pattern.matches_name(name));
        let mut candidates = Vec::new();
        for record in self.0.lock().iter().rev().filter(|record| is_match(&record.name)) {
            let has_address = record.addresses.contains(&address);
            if has_address && record.recorded_at.elapsed() < RECORD_LIFETIME {
                return true;
            }
            // A response that was too long for UDP has no addresses, and is repeated over TCP.
            if (has_address || record.addresses.is_empty()) && !candidates.contains(&record.name) {
                candidates.push(record.name.clone());
            }
        }
        candidates.truncate(MAX_REPEATED_LOOKUPS);
        for pattern in patterns {
            match pattern {
                HostPattern::Name(name) => candidates.push(name.clone()),
                HostPattern::Subdomains(_) => {
                    let names = list_static_names(address).into_iter();
                    candidates.extend(names.filter(|name| pattern.matches_name(name)));
                }
                HostPattern::Network(_) => {}
            }
        }
        candidates.iter().any(|name| self.resolve_name(name).contains(&address))
    }
}

/// The names that `/etc/hosts` gives `address`, for which no DNS query is sent.
fn list_static_names(address: IpAddr) -> Vec<String> {
    let text = std::fs::read_to_string("/etc/hosts").unwrap_or_default().to_lowercase();
    let mut names = Vec::new();
    for line in text.lines() {
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        if words.next().is_some_and(|word| word.parse() == Ok(address)) {
            names.extend(words.map(String::from));
        }
    }
    names
}
