//! Reads a `sockaddr` from a caller's memory.

use std::{
    ffi::OsStr,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use rustix::io::Errno;

use crate::platform::seccomp::Syscall;

#[derive(Debug, PartialEq)]
pub enum SocketAddress {
    /// `AF_UNSPEC`, which disconnects a socket.
    Unspecified,
    Internet(SocketAddr),
    UnixPath(PathBuf),
    UnixAbstract(Vec<u8>),
}

pub fn read_socket_address(
    syscall: &Syscall,
    address: u64,
    length: u64,
) -> io::Result<SocketAddress> {
    let length = length as libc::socklen_t as usize;
    if length > size_of::<libc::sockaddr_storage>() {
        return Err(Errno::INVAL.into());
    }
    Ok(parse_socket_address(&syscall.read_bytes(address, length)?)?)
}

fn parse_socket_address(bytes: &[u8]) -> Result<SocketAddress, Errno> {
    let read_port = || read_array(bytes, 2).map(u16::from_be_bytes);
    Ok(match u16::from_ne_bytes(read_array(bytes, 0)?).into() {
        libc::AF_UNSPEC => SocketAddress::Unspecified,
        libc::AF_INET => {
            let ip = Ipv4Addr::from(read_array::<4>(bytes, 4)?);
            SocketAddress::Internet(SocketAddr::new(ip.into(), read_port()?))
        }
        libc::AF_INET6 => {
            let ip = Ipv6Addr::from(read_array::<16>(bytes, 8)?);
            let scope_id = read_array(bytes, 24).map_or(0, u32::from_ne_bytes);
            SocketAddress::Internet(SocketAddrV6::new(ip, read_port()?, 0, scope_id).into())
        }
        libc::AF_UNIX => match &bytes[2..] {
            [] => return Err(Errno::INVAL),
            [0, name @ ..] => SocketAddress::UnixAbstract(name.into()),
            path => {
                let path = path.split(|byte| *byte == 0).next().unwrap_or(path);
                SocketAddress::UnixPath(OsStr::from_bytes(path).into())
            }
        },
        _ => return Err(Errno::AFNOSUPPORT),
    })
}

fn read_array<const LENGTH: usize>(bytes: &[u8], offset: usize) -> Result<[u8; LENGTH], Errno> {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or(Errno::INVAL)
}

/// The kernel treats the unspecified address as this host. Replacing it makes the checked address
/// the one that is used.
pub fn replace_unspecified(mut address: SocketAddr) -> SocketAddr {
    match address.ip() {
        ip if !ip.to_canonical().is_unspecified() => {}
        IpAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        IpAddr::V6(_) => address.set_ip(Ipv4Addr::LOCALHOST.to_ipv6_mapped().into()),
    }
    address
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncated_address_is_an_error() {
        for (family, minimum_length) in
            [(libc::AF_INET, 8), (libc::AF_INET6, 24), (libc::AF_UNIX, 3)]
        {
            let bytes = [&(family as u16).to_ne_bytes()[..], &[1; 30]].concat();
            for length in 0..bytes.len() {
                let is_valid = parse_socket_address(&bytes[..length]).is_ok();
                assert_eq!(is_valid, length >= minimum_length, "{family} {length}");
            }
        }
    }

    #[test]
    fn unspecified_address_becomes_loopback() {
        for (address, expected) in [
            ("0.0.0.0:1", "127.0.0.1:1"),
            ("[::]:1", "[::1]:1"),
            ("[::ffff:0.0.0.0]:1", "[::ffff:127.0.0.1]:1"),
            ("10.0.0.1:1", "10.0.0.1:1"),
        ] {
            assert_eq!(replace_unspecified(address.parse().unwrap()).to_string(), expected);
        }
    }
}
