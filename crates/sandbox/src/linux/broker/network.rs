//! Creates a server's sockets, and dispatches the calls that use them.

use std::{
    ffi::c_long,
    io,
    net::SocketAddr,
    os::fd::{AsFd, RawFd},
    sync::Arc,
    thread,
};

use libc::{AF_INET, AF_INET6, AF_UNIX, SOCK_CLOEXEC, SOCK_DGRAM, SOCK_NONBLOCK, SOCK_STREAM};
use parking_lot::Mutex;
use rustix::{
    fs::fstat,
    io::Errno,
    net::{AddressFamily, Shutdown, SocketFlags, SocketType, shutdown, socket_with},
};

use super::{
    listeners::find_receivers,
    socket_table::{HeldSocket, SocketKind, SocketTable, read_socket_inode},
    writable_paths::WritablePaths,
};
use crate::platform::{
    destination_checker::{DestinationChecker, is_local_address},
    seccomp::{
        DATAGRAM_DESCRIPTOR_BITS, DATAGRAM_DESCRIPTOR_PERIOD, RECEIVE_SYSCALLS, Response,
        SEND_SYSCALLS, Syscall,
    },
};

pub struct NetworkBroker {
    pub checker: Arc<DestinationChecker>,
    pub sockets: SocketTable,
    pub(super) writable_paths: Arc<WritablePaths>,
    /// Held while a second socket shares the port of one of the server's.
    pub(super) datagram_lock: Mutex<()>,
}

/// Why a destination is allowed.
#[derive(PartialEq)]
pub enum Grant {
    Policy,
    /// Lasts only while the server has that socket.
    OwnSocket,
}

pub fn is_network_syscall(number: c_long) -> bool {
    [libc::SYS_socket, libc::SYS_connect, libc::SYS_listen].contains(&number)
        || SEND_SYSCALLS.contains(&number)
        || RECEIVE_SYSCALLS.contains(&number)
}

impl NetworkBroker {
    pub fn new(checker: Arc<DestinationChecker>, writable_paths: Arc<WritablePaths>) -> Self {
        Self {
            checker,
            sockets: SocketTable::default(),
            writable_paths,
            datagram_lock: Mutex::new(()),
        }
    }

    pub fn dispatch_syscall(self: &Arc<Self>, syscall: Syscall) {
        if syscall.number == libc::SYS_socket {
            return syscall.send_response(self.create_socket(&syscall));
        }
        let inode = read_socket_inode(&syscall);
        let socket = inode.as_ref().ok().and_then(|inode| self.sockets.find_socket(*inode));
        let is_udp = socket.as_ref().is_some_and(|socket| socket.kind == SocketKind::Udp);
        let result = match (syscall.number, socket) {
            (libc::SYS_connect, Some(socket)) => {
                return self.run_on_thread(syscall, socket, Self::connect_socket);
            }
            // Each socket is held until it has connected.
            (libc::SYS_connect, None) => inode.and(Err(Errno::ISCONN.into())),
            (libc::SYS_listen, _) if !is_udp => inode.map(|inode| {
                self.sockets.add_listener(inode);
                Response::Continue
            }),
            (number, Some(socket)) if is_udp && SEND_SYSCALLS.contains(&number) => {
                return self.run_on_thread(syscall, socket, Self::send_datagrams);
            }
            (number, Some(socket)) if is_udp && RECEIVE_SYSCALLS.contains(&number) => {
                self.record_dns_response(&socket).map(|()| Response::Continue)
            }
            _ => Ok(Response::Continue),
        };
        syscall.send_response(result);
    }

    /// For a call that can wait for a name lookup or a peer.
    fn run_on_thread(
        self: &Arc<Self>,
        syscall: Syscall,
        socket: Arc<HeldSocket>,
        handler: fn(&Self, &Syscall, Arc<HeldSocket>) -> io::Result<Response>,
    ) {
        let broker = self.clone();
        let syscall = Arc::new(syscall);
        let thread_syscall = syscall.clone();
        let run = move || thread_syscall.send_response(handler(&broker, &thread_syscall, socket));
        if thread::Builder::new().spawn(run).is_err() {
            syscall.send_response(Err(Errno::NOBUFS.into()));
        }
    }

    fn create_socket(&self, syscall: &Syscall) -> io::Result<Response> {
        let [family, type_and_flags, protocol] =
            [0, 1, 2].map(|index| syscall.get_int_argument(index));
        let socket_type = type_and_flags & !(SOCK_CLOEXEC | SOCK_NONBLOCK);
        let kind = match (family, socket_type, protocol) {
            (AF_INET | AF_INET6, SOCK_STREAM, 0 | libc::IPPROTO_TCP) => SocketKind::Tcp,
            (AF_INET | AF_INET6, SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => SocketKind::Udp,
            (AF_UNIX, SOCK_STREAM | libc::SOCK_SEQPACKET, _) => SocketKind::Unix,
            // These errors make a program fall back, for example from MPTCP to TCP.
            (AF_INET | AF_INET6 | AF_UNIX, ..) => return Err(Errno::PROTONOSUPPORT.into()),
            _ => return Err(Errno::AFNOSUPPORT.into()),
        };
        // The new socket may be about to bind the port of a closed one.
        self.sockets.release_closed_sockets();
        self.sockets.check_capacity()?;

        let family = AddressFamily::from_raw(family as _);
        let mut flags = SocketFlags::CLOEXEC;
        flags.set(SocketFlags::NONBLOCK, type_and_flags & SOCK_NONBLOCK != 0);
        let handle = socket_with(family, SocketType::from_raw(socket_type as _), flags, None)?;
        let mut descriptor = None;
        if kind == SocketKind::Udp {
            // The kernel then refuses every send, so only the broker can send for this socket.
            // It reports `ENOTCONN`, but applies the shutdown.
            let _ = shutdown(&handle, Shutdown::Write);
            descriptor = Some(find_datagram_descriptor(syscall));
        }

        let inode = fstat(&handle)?.st_ino;
        let process_id = syscall.read_process_id()?;
        let is_close_on_exec = type_and_flags & SOCK_CLOEXEC != 0;
        let descriptor = syscall.return_file(handle.as_fd(), descriptor, is_close_on_exec)?;
        let is_connecting = false.into();
        let socket =
            HeldSocket { handle, family, kind, inode, process_id, descriptor, is_connecting };
        self.sockets.hold_socket(socket);
        Ok(Response::Completed)
    }

    /// Reports a denial.
    pub(super) fn check_destination(
        &self,
        kind: SocketKind,
        address: SocketAddr,
    ) -> io::Result<Grant> {
        self.checker.check_not_proxy(address)?;
        if self.checker.is_resolver(address) || self.checker.allows_address(address) {
            return Ok(Grant::Policy);
        }
        let receivers = match is_local_address(address) {
            true => Some(self.find_local_receivers(kind, address)?),
            false => None,
        };
        match receivers {
            Some(receivers) if self.are_own_sockets(&receivers) => Ok(Grant::OwnSocket),
            _ if self.checker.allows_name_of(address) => Ok(Grant::Policy),
            // A server that waits for its own child to listen has not violated the policy.
            Some(receivers) if receivers.is_empty() => Err(Errno::CONNREFUSED.into()),
            _ => Err(self.checker.deny_address(address)),
        }
    }

    pub(super) fn find_local_receivers(
        &self,
        kind: SocketKind,
        address: SocketAddr,
    ) -> io::Result<Vec<u64>> {
        let _guard = (kind == SocketKind::Udp).then(|| self.datagram_lock.lock());
        find_receivers(kind, address)
    }

    pub(super) fn are_own_sockets(&self, inodes: &[u64]) -> bool {
        !inodes.is_empty() && inodes.iter().all(|inode| self.sockets.is_own_socket(*inode))
    }
}

/// Returns a free descriptor of the caller that has [`DATAGRAM_DESCRIPTOR_BITS`].
fn find_datagram_descriptor(syscall: &Syscall) -> RawFd {
    let is_free = |descriptor: &RawFd| !syscall.get_descriptor_link(*descriptor).is_symlink();
    let mut end = DATAGRAM_DESCRIPTOR_PERIOD;
    loop {
        let start = end - DATAGRAM_DESCRIPTOR_PERIOD + DATAGRAM_DESCRIPTOR_BITS;
        // The kernel allocates the lowest free descriptor. If the one below this range is in use,
        // another thread could be given the same descriptor at any moment.
        if is_free(&(start - 1))
            && let Some(descriptor) = (start..end).rev().find(is_free)
        {
            return descriptor;
        }
        end += DATAGRAM_DESCRIPTOR_PERIOD;
    }
}
