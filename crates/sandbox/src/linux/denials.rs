//! Carries the description of each denied connection from a shim to the gateway.
//!
//! A datagram is queued before the server sees its error. So when a failed result arrives, the
//! gateway can read the denial that caused it.

use std::{
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use gateway_base::generate_random_hex;
use rustix::net::{RecvFlags, recv};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;

const MAX_MESSAGE_BYTES: usize = 1024;

#[derive(Clone, Deserialize, Serialize)]
pub struct DenialAddress {
    abstract_name: String,
    /// Begins each datagram, since any process can find the name and send to it.
    token: String,
}

pub struct DenialReceiver {
    socket: tokio::net::UnixDatagram,
    pub(crate) address: DenialAddress,
}

impl DenialReceiver {
    pub(crate) fn bind() -> io::Result<Self> {
        let address = DenialAddress {
            abstract_name: format!("mcp-denials-{}", generate_random_hex::<16>()),
            token: generate_random_hex::<16>(),
        };
        let socket =
            UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&address.abstract_name)?)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket: tokio::net::UnixDatagram::from_std(socket)?, address })
    }

    /// Returns the denials among the next `limit` datagrams, or `None` if there is no datagram.
    pub fn receive_denials(&self, limit: usize) -> Option<Vec<String>> {
        let mut buffer = [0; MAX_MESSAGE_BYTES];
        let receive_datagram = || {
            // Tokio's `try_recv` would miss a datagram that its reactor has not yet seen.
            let (byte_count, _) = recv(&self.socket, &mut buffer, RecvFlags::DONTWAIT).ok()?;
            Some(String::from_utf8_lossy(&buffer[..byte_count]).into_owned())
        };
        let datagrams: Vec<_> = std::iter::from_fn(receive_datagram).take(limit).collect();
        let denials = datagrams.iter().filter_map(|text| text.strip_prefix(&self.address.token));
        (!datagrams.is_empty()).then(|| denials.map(String::from).collect())
    }

    /// Returns when a datagram has arrived since the previous call.
    pub async fn wait_for_datagram(&self) -> io::Result<()> {
        self.socket.readable().await?;
        // This error clears the readiness.
        let _ =
            self.socket.try_io::<()>(Interest::READABLE, || Err(io::ErrorKind::WouldBlock.into()));
        Ok(())
    }
}

pub struct DenialSender {
    socket: UnixDatagram,
    destination: SocketAddr,
    token: String,
}

impl DenialSender {
    pub fn new(address: DenialAddress) -> io::Result<Self> {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        let destination = SocketAddr::from_abstract_name(address.abstract_name)?;
        Ok(Self { socket, destination, token: address.token })
    }

    /// Drops the message if the gateway's queue is full.
    pub fn send_denial(&self, message: &str) {
        let _ = self
            .socket
            .send_to_addr(format!("{}{message}", self.token).as_bytes(), &self.destination);
    }
}
