//! Applies the network policy to the requests that a server sends to an outgoing proxy.
//!
//! The server's proxy variables point to a listener of the shim, which forwards each allowed
//! request. The server's own proxy credentials pass through, so the listener grants nothing.

mod http;
mod socks;

use std::{
    ffi::OsString,
    io::{self, BufRead, BufReader, Read},
    net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
    time::Duration,
};

use url::Host;

use super::destination_checker::DestinationChecker;
use crate::{DestinationPattern, environment::is_proxy_variable, network::parse_proxy_url};

/// Each has two threads.
const MAX_CONNECTIONS: usize = 512;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

type Stream = BufReader<TcpStream>;

/// The listener for one proxy.
pub struct ProxyFilter {
    pub listener: TcpListener,
    proxy: UpstreamProxy,
    /// The variables that name the proxy, each with its URL.
    variables: Vec<(OsString, String)>,
}

struct UpstreamProxy {
    address: DestinationPattern,
    checker: Arc<DestinationChecker>,
}

/// How an allowed destination is passed to the proxy.
enum Route {
    AsRequested,
    /// The proxy gets the checked address, since it could resolve the name to another one.
    Pinned(SocketAddr),
}

impl ProxyFilter {
    /// Binds a listener for each of the policy's proxies in this process's environment.
    pub fn bind_all(checker: &Arc<DestinationChecker>) -> io::Result<Vec<Self>> {
        let mut filters: Vec<Self> = Vec::new();
        for (name, url) in std::env::vars_os().filter(|(name, _)| is_proxy_variable(name)) {
            let url = url.to_string_lossy().into_owned();
            let address =
                parse_proxy_url(&url).filter(|address| checker.policy.proxies.contains(address));
            // Requests inside TLS cannot be checked, so such a proxy stays unreachable.
            let is_encrypted = url.to_lowercase().starts_with("https://");
            let Some(address) = address.filter(|_| !is_encrypted) else { continue };
            match filters.iter_mut().find(|filter| filter.proxy.address == address) {
                Some(filter) => filter.variables.push((name, url)),
                None => filters.push(Self {
                    listener: TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?,
                    proxy: UpstreamProxy { address, checker: checker.clone() },
                    variables: vec![(name, url)],
                }),
            }
        }
        Ok(filters)
    }

    /// Returns the variables with this filter's address in them.
    pub fn start_accepting(self) -> io::Result<Vec<(OsString, String)>> {
        let Self { listener, proxy, mut variables } = self;
        for (_, url) in &mut variables {
            let host_index =
                url.rfind('@').map(|index| index + 1).or(url.find("://").map(|index| index + 3));
            url.replace_range(host_index.unwrap_or(0).., &listener.local_addr()?.to_string());
        }
        thread::Builder::new().spawn(move || Arc::new(proxy).accept_connections(&listener))?;
        Ok(variables)
    }
}

impl UpstreamProxy {
    fn accept_connections(self: Arc<Self>, listener: &TcpListener) {
        for client in listener.incoming() {
            match client {
                Ok(client) if Arc::strong_count(&self) <= MAX_CONNECTIONS => {
                    let proxy = self.clone();
                    let _ = thread::Builder::new().spawn(move || proxy.serve_client(client));
                }
                _ => thread::sleep(ACCEPT_RETRY_DELAY),
            }
        }
    }

    fn serve_client(&self, client: TcpStream) -> io::Result<()> {
        client.set_nodelay(true)?;
        let mut client = BufReader::new(client);
        match client.fill_buf()?.first() {
            Some(&socks::VERSION) => socks::serve_client(self, client),
            _ => http::serve_client(self, client),
        }
    }

    fn connect(&self) -> io::Result<Stream> {
        let stream = TcpStream::connect(self.address.to_string())?;
        stream.set_nodelay(true)?;
        Ok(BufReader::new(stream))
    }

    /// Reports a denial.
    fn check_destination(&self, host: &Host, port: u16) -> io::Result<Route> {
        let checker = &self.checker;
        let check_address = |ip: IpAddr| {
            let address = SocketAddr::new(ip, port);
            checker.check_not_proxy(address)?;
            let is_allowed = checker.allows_address(address) || checker.allows_name_of(address);
            is_allowed.then_some(address).ok_or_else(|| checker.deny_address(address))
        };
        let name = match host {
            Host::Ipv4(ip) => return check_address((*ip).into()).map(|_| Route::AsRequested),
            Host::Ipv6(ip) => return check_address((*ip).into()).map(|_| Route::AsRequested),
            Host::Domain(name) => name.trim_end_matches('.'),
        };
        if checker.allows_name(name, port) {
            return Ok(Route::AsRequested);
        }
        // The proxy may have no IPv6.
        let ip = checker.host_names.resolve_name(name).into_iter().min_by_key(IpAddr::is_ipv6);
        match ip.map(check_address).transpose()? {
            // A proxy can restrict names, and can be the only host that resolves them.
            _ if checker.policy.is_download => Ok(Route::AsRequested),
            Some(address) => Ok(Route::Pinned(address)),
            None => Err(checker.deny_name(name, port, "a name that only the proxy could resolve")),
        }
    }
}

/// Copies both directions. After `client_byte_limit`, a further byte from the client would be an
/// unchecked request, so it closes the connection.
fn relay_streams(
    mut client: Stream,
    mut upstream: Stream,
    client_byte_limit: u64,
) -> io::Result<()> {
    let mut client_writer = client.get_ref().try_clone()?;
    let mut upstream_writer = upstream.get_ref().try_clone()?;
    thread::Builder::new().spawn(move || {
        let _ = io::copy(&mut upstream, &mut client_writer);
        client_writer.shutdown(Shutdown::Both)
    })?;
    let copy_result = io::copy(&mut client.by_ref().take(client_byte_limit), &mut upstream_writer);
    let has_finished = copy_result.is_ok() && client.fill_buf().is_ok_and(<[u8]>::is_empty);
    upstream_writer.shutdown(if has_finished { Shutdown::Write } else { Shutdown::Both })
}
