//! Finds the local sockets that would receive traffic for an address, in `/proc/net`.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    net::{IpAddr, SocketAddr},
};

use super::socket_table::SocketKind;

const TCP_LISTEN_STATE: &str = "0A";

#[derive(Debug, PartialEq)]
struct SocketRow {
    address: SocketAddr,
    is_listening: bool,
    inode: u64,
}

/// Returns their inodes. `destination` must be an address of this host.
pub fn find_receivers(kind: SocketKind, destination: SocketAddr) -> io::Result<Vec<u64>> {
    let is_tcp = kind == SocketKind::Tcp;
    let mut rows = Vec::new();
    for table in if is_tcp { ["tcp", "tcp6"] } else { ["udp", "udp6"] } {
        let file = match File::open(format!("/proc/net/{table}")) {
            // The kernel has no IPv6.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            file => file?,
        };
        for line in BufReader::new(file).lines().skip(1) {
            let row = parse_row(&line?).ok_or(io::ErrorKind::InvalidData)?;
            // Listeners precede connections, of which there can be many.
            if is_tcp && !row.is_listening {
                break;
            }
            rows.push(row);
        }
    }
    Ok(select_receivers(&rows, destination))
}

/// Like the kernel, prefers the exact address to a wildcard, and an IPv4 wildcard to an IPv6 one.
fn select_receivers(rows: &[SocketRow], destination: SocketAddr) -> Vec<u64> {
    let ip = destination.ip().to_canonical();
    let get_rank = |row: &SocketRow| match row.address.ip() {
        _ if row.address.port() != destination.port() => None,
        bound_ip if bound_ip.to_canonical() == ip => Some(0),
        bound_ip if !bound_ip.to_canonical().is_unspecified() => None,
        IpAddr::V4(_) => ip.is_ipv4().then_some(1),
        IpAddr::V6(_) => Some(2),
    };
    let Some(best_rank) = rows.iter().filter_map(get_rank).min() else { return Vec::new() };
    rows.iter().filter(|row| get_rank(row) == Some(best_rank)).map(|row| row.inode).collect()
}

fn parse_row(line: &str) -> Option<SocketRow> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let (ip, port) = fields.get(1)?.split_once(':')?;
    // The address is printed as 32-bit words in the host's byte order.
    let mut bytes = hex::decode(ip).ok()?;
    for word in bytes.as_chunks_mut::<4>().0 {
        *word = u32::from_be_bytes(*word).to_ne_bytes();
    }
    let ip = match <[u8; 4]>::try_from(bytes) {
        Ok(octets) => IpAddr::from(octets),
        Err(bytes) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some(SocketRow {
        address: SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?),
        is_listening: *fields.get(3)? == TCP_LISTEN_STATE,
        inode: fields.get(9)?.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn most_specific_listener_receives() {
        let rows: Vec<_> = (1..)
            .zip(["127.0.0.2:80", "0.0.0.0:80", "[::]:80", "[::]:81", "127.0.0.2:82"])
            .map(|(inode, address)| SocketRow {
                address: address.parse().unwrap(),
                is_listening: true,
                inode,
            })
            .collect();
        for (destination, expected) in [
            ("127.0.0.2:80", vec![1]),
            ("[::ffff:127.0.0.2]:80", vec![1]),
            ("127.0.0.1:80", vec![2]),
            ("[::1]:80", vec![3]),
            ("127.0.0.1:81", vec![4]),
            ("127.0.0.1:82", vec![]),
        ] {
            assert_eq!(
                select_receivers(&rows, destination.parse().unwrap()),
                expected,
                "{destination}"
            );
        }
    }
}
