//! Sends a server's UDP datagrams, and reads the DNS responses that it receives.
//!
//! A filter cannot see the address that `sendmsg` uses, so the server's UDP sockets are shut down
//! for writing. The broker sends each allowed datagram from a temporary socket on the same port,
//! and the reply arrives at the server's socket.

use std::{
    io,
    mem::offset_of,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use rustix::{
    io::Errno,
    net::{
        AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, bind, connect, getpeername,
        getsockname, recvfrom, sendto, socket_with, sockopt,
    },
};

use super::{
    network::NetworkBroker,
    socket_address::{SocketAddress, read_socket_address, replace_unspecified},
    socket_table::{HeldSocket, SocketKind},
};
use crate::platform::{
    destination_checker::DNS_PORT,
    seccomp::{Response, Syscall},
};

const MAX_DATAGRAM_BYTES: u64 = 65_535;
const MAX_DNS_RESPONSE_BYTES: usize = 4096;
/// The kernel's limit on the buffers of one message, and on the messages of one call.
const MAX_VECTOR_LENGTH: u64 = 1024;

struct Datagram {
    /// `None` for the peer of a connected socket.
    destination: Option<SocketAddr>,
    payload: Vec<u8>,
}

impl NetworkBroker {
    pub(super) fn send_datagrams(
        &self,
        syscall: &Syscall,
        socket: Arc<HeldSocket>,
    ) -> io::Result<Response> {
        let [_, buffer, length, _, address, address_length] = syscall.args;
        let datagram = match syscall.number {
            libc::SYS_sendmmsg => return self.send_message_batch(syscall, &socket),
            libc::SYS_sendmsg => read_message(syscall, buffer)?,
            libc::SYS_sendto => Datagram {
                destination: read_destination(syscall, address, address_length)?,
                payload: read_payload(syscall, &[buffer, length])?,
            },
            libc::SYS_writev => {
                Datagram { destination: None, payload: read_vector(syscall, buffer, length)? }
            }
            _ => Datagram { destination: None, payload: read_payload(syscall, &[buffer, length])? },
        };
        self.send_datagram(syscall, &socket, &datagram).map(Response::Return)
    }

    /// Like the kernel, reports an error only if no message was sent.
    fn send_message_batch(&self, syscall: &Syscall, socket: &HeldSocket) -> io::Result<Response> {
        let message_count = u64::from(syscall.args[2] as u32).min(MAX_VECTOR_LENGTH);
        for index in 0..message_count {
            let header = syscall.args[1].wrapping_add(index * size_of::<libc::mmsghdr>() as u64);
            let datagram = read_message(syscall, header);
            match datagram.and_then(|datagram| self.send_datagram(syscall, socket, &datagram)) {
                Ok(byte_count) => {
                    let length_field =
                        header.wrapping_add(offset_of!(libc::mmsghdr, msg_len) as u64);
                    syscall.write_bytes(length_field, &(byte_count as u32).to_ne_bytes())?;
                }
                Err(error) if index == 0 => return Err(error),
                Err(_) => return Ok(Response::Return(index as usize)),
            }
        }
        Ok(Response::Return(message_count as usize))
    }

    fn send_datagram(
        &self,
        syscall: &Syscall,
        socket: &HeldSocket,
        datagram: &Datagram,
    ) -> io::Result<usize> {
        syscall.check_pending()?;
        let destination = match datagram.destination {
            Some(destination) => replace_unspecified(destination),
            None => {
                getpeername(&socket.handle).ok().flatten().ok_or(Errno::DESTADDRREQ)?.try_into()?
            }
        };
        self.check_destination(SocketKind::Udp, destination)?;

        let _guard = self.datagram_lock.lock();
        let source = get_or_bind_local_address(socket)?;
        // From this port, a server could forge a DNS response to itself.
        if source.port() == DNS_PORT {
            return Err(Errno::ACCESS.into());
        }
        let sender = socket_with(socket.family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        sockopt::set_socket_broadcast(&sender, sockopt::socket_broadcast(&socket.handle)?)?;
        sockopt::set_socket_reuseaddr(&sender, true)?;
        let was_reusable = sockopt::socket_reuseaddr(&socket.handle)?;
        sockopt::set_socket_reuseaddr(&socket.handle, true)?;
        let bind_result = bind(&sender, &source);
        sockopt::set_socket_reuseaddr(&socket.handle, was_reusable)?;
        bind_result?;

        // Connected to another port, the sender cannot receive the reply.
        let mut other_peer = destination;
        other_peer.set_port(if destination.port() == 1 { 2 } else { 1 });
        connect(&sender, &other_peer)?;
        Ok(sendto(&sender, &datagram.payload, SendFlags::DONTWAIT, &destination)?)
    }

    /// Peeks at the datagram that the server is about to receive. Fails with the socket's pending
    /// error, because peeking clears it.
    pub(super) fn record_dns_response(&self, socket: &HeldSocket) -> io::Result<()> {
        let mut buffer = [0; MAX_DNS_RESPONSE_BYTES];
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        let (byte_count, _, source) = match recvfrom(&socket.handle, &mut buffer, flags) {
            Err(Errno::AGAIN) => return Ok(()),
            result => result?,
        };
        let source = source.and_then(|source| SocketAddr::try_from(source).ok());
        if source.is_some_and(|source| self.checker.is_resolver(source)) {
            self.checker.host_names.record_dns_response(&buffer[..byte_count]);
        }
        Ok(())
    }
}

fn get_or_bind_local_address(socket: &HeldSocket) -> io::Result<SocketAddr> {
    if SocketAddr::try_from(getsockname(&socket.handle)?)?.port() == 0 {
        let any_ip: IpAddr = match socket.family {
            AddressFamily::INET => Ipv4Addr::UNSPECIFIED.into(),
            _ => Ipv6Addr::UNSPECIFIED.into(),
        };
        bind(&socket.handle, &SocketAddr::new(any_ip, 0))?;
    }
    Ok(getsockname(&socket.handle)?.try_into()?)
}

/// Reads a `msghdr`, without its control messages.
fn read_message(syscall: &Syscall, header_address: u64) -> io::Result<Datagram> {
    let fields = syscall.read_words(header_address, 4)?;
    Ok(Datagram {
        destination: read_destination(syscall, fields[0], fields[1])?,
        payload: read_vector(syscall, fields[2], fields[3])?,
    })
}

fn read_destination(
    syscall: &Syscall,
    address: u64,
    length: u64,
) -> io::Result<Option<SocketAddr>> {
    if address == 0 || length as u32 == 0 {
        return Ok(None);
    }
    match read_socket_address(syscall, address, length)? {
        SocketAddress::Internet(destination) => Ok(Some(destination)),
        _ => Err(Errno::AFNOSUPPORT.into()),
    }
}

fn read_vector(syscall: &Syscall, address: u64, buffer_count: u64) -> io::Result<Vec<u8>> {
    if buffer_count > MAX_VECTOR_LENGTH {
        return Err(Errno::MSGSIZE.into());
    }
    read_payload(syscall, &syscall.read_words(address, 2 * buffer_count as usize)?)
}

/// `buffers` holds the address and the length of each buffer in turn.
fn read_payload(syscall: &Syscall, buffers: &[u64]) -> io::Result<Vec<u8>> {
    let mut payload = Vec::new();
    for &[address, length] in buffers.as_chunks().0 {
        if length > MAX_DATAGRAM_BYTES - payload.len() as u64 {
            return Err(Errno::MSGSIZE.into());
        }
        payload.extend(syscall.read_bytes(address, length as usize)?);
    }
    Ok(payload)
}
