//! Filters a SOCKS5 session (RFC 1928), with optional password authentication (RFC 1929).

use std::{
    io::{self, Read, Write},
    net::IpAddr,
};

use url::Host;

use super::{Route, Stream, UpstreamProxy, relay_streams};

pub const VERSION: u8 = 5;
const NO_AUTHENTICATION: u8 = 0;
const PASSWORD_AUTHENTICATION: u8 = 2;
const CONNECT_COMMAND: u8 = 1;
const IPV4_ADDRESS: u8 = 1;
const DOMAIN_NAME: u8 = 3;
const IPV6_ADDRESS: u8 = 4;
const SUCCESS: u8 = 0;
const NOT_ALLOWED_REPLY: [u8; 10] = [VERSION, 2, 0, IPV4_ADDRESS, 0, 0, 0, 0, 0, 0];

pub fn serve_client(proxy: &UpstreamProxy, mut client: Stream) -> io::Result<()> {
    let mut upstream = proxy.connect()?;
    authenticate_client(&mut client, &mut upstream)?;

    let [_, command, _, address_type] = read_array(&mut client)?;
    let host = match address_type {
        IPV4_ADDRESS => Host::Ipv4(read_array::<4>(&mut client)?.into()),
        IPV6_ADDRESS => Host::Ipv6(read_array::<16>(&mut client)?.into()),
        _ => Host::parse(&String::from_utf8_lossy(&read_field(&mut client)?))
            .map_err(io::Error::other)?,
    };
    let port = u16::from_be_bytes(read_array(&mut client)?);
    let address = match (proxy.check_destination(&host, port), host) {
        (Ok(_), _) if command != CONNECT_COMMAND => None,
        (Ok(Route::Pinned(address)), _) => Some(encode_ip(address.ip())),
        (Ok(Route::AsRequested), Host::Ipv4(ip)) => Some(encode_ip(ip.into())),
        (Ok(Route::AsRequested), Host::Ipv6(ip)) => Some(encode_ip(ip.into())),
        (Ok(Route::AsRequested), Host::Domain(name)) => {
            Some([vec![DOMAIN_NAME], encode_field(name.as_bytes())?].concat())
        }
        (Err(_), _) => None,
    };
    let Some(address) = address else { return client.get_mut().write_all(&NOT_ALLOWED_REPLY) };
    let request = [&[VERSION, CONNECT_COMMAND, 0], &address[..], &port.to_be_bytes()].concat();
    let is_connected = exchange_message(&request, &mut client, &mut upstream)? == SUCCESS;
    relay_streams(client, upstream, if is_connected { u64::MAX } else { 0 })
}

fn authenticate_client(client: &mut Stream, upstream: &mut Stream) -> io::Result<()> {
    read_array::<1>(client)?;
    let mut methods = read_field(client)?;
    // Other methods can encrypt the request.
    methods.retain(|method| [NO_AUTHENTICATION, PASSWORD_AUTHENTICATION].contains(method));
    let greeting = [vec![VERSION], encode_field(&methods)?].concat();
    let is_accepted = match exchange_message(&greeting, client, upstream)? {
        NO_AUTHENTICATION => true,
        PASSWORD_AUTHENTICATION => {
            let mut credentials = read_array::<1>(client)?.to_vec();
            credentials.extend(encode_field(&read_field(client)?)?);
            credentials.extend(encode_field(&read_field(client)?)?);
            exchange_message(&credentials, client, upstream)? == SUCCESS
        }
        _ => false,
    };
    is_accepted.then_some(()).ok_or(io::ErrorKind::PermissionDenied.into())
}

/// Sends `message`, forwards the first two bytes of the reply, and returns the second: its status.
fn exchange_message(message: &[u8], client: &mut Stream, upstream: &mut Stream) -> io::Result<u8> {
    upstream.get_mut().write_all(message)?;
    let reply = read_array::<2>(upstream)?;
    client.get_mut().write_all(&reply)?;
    Ok(reply[1])
}

fn read_array<const LENGTH: usize>(stream: &mut Stream) -> io::Result<[u8; LENGTH]> {
    let mut bytes = [0; LENGTH];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// A field begins with its length.
fn read_field(stream: &mut Stream) -> io::Result<Vec<u8>> {
    let [length] = read_array(stream)?;
    let mut bytes = vec![0; length.into()];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn encode_field(bytes: &[u8]) -> io::Result<Vec<u8>> {
    Ok([&[u8::try_from(bytes.len()).map_err(io::Error::other)?], bytes].concat())
}

fn encode_ip(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => [&[IPV4_ADDRESS], &ip.octets()[..]].concat(),
        IpAddr::V6(ip) => [&[IPV6_ADDRESS], &ip.octets()[..]].concat(),
    }
}
