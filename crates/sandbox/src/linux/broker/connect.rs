//! Runs `connect` on the broker's duplicate of a socket. The kernel never continues this call.

use std::{
    fs, io,
    net::SocketAddr,
    os::fd::OwnedFd,
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{OFlags, fcntl_getfl},
    io::{Errno, ioctl_fionbio, retry_on_intr},
    net::{
        Shutdown, SocketAddrUnix, connect, connect_unspec, getpeername, shutdown,
        sockopt::{socket_error, socket_peercred},
    },
};

use super::{
    caller::{get_handle_path, is_descendant},
    network::{Grant, NetworkBroker},
    socket_address::{SocketAddress, read_socket_address, replace_unspecified},
    socket_table::{HeldSocket, SocketKind},
};
use crate::platform::seccomp::{Response, Syscall};

/// Less than the second after which a SYN is retransmitted, perhaps to another listener.
const OWN_LISTENER_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 800_000_000 };
const CLOSE_CHECK_INTERVAL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// The C library and browsers try these sockets, and work without them.
const OPTIONAL_SOCKET_DIRECTORIES: [&str; 4] =
    ["/run/avahi-daemon", "/run/dbus", "/run/nscd", "/run/systemd"];

impl NetworkBroker {
    pub(super) fn connect_socket(
        &self,
        syscall: &Syscall,
        socket: Arc<HeldSocket>,
    ) -> io::Result<Response> {
        let handle = &socket.handle;
        let result =
            match (socket.kind, read_socket_address(syscall, syscall.args[1], syscall.args[2])?) {
                (_, SocketAddress::Unspecified) => {
                    return Ok(connect_unspec(handle).map(|()| Response::Return(0))?);
                }
                // This sends nothing. Resolvers do it to find the route to an address.
                (SocketKind::Udp, SocketAddress::Internet(address)) => {
                    return Ok(connect(handle, &address).map(|()| Response::Return(0))?);
                }
                (SocketKind::Tcp, SocketAddress::Internet(address)) => {
                    self.connect_tcp(handle, replace_unspecified(address))
                }
                (SocketKind::Unix, SocketAddress::UnixPath(path)) => {
                    self.connect_to_path(syscall, handle, &path)
                }
                (SocketKind::Unix, SocketAddress::UnixAbstract(name)) => {
                    self.connect_to_abstract_name(handle, &name)
                }
                _ => Err(Errno::AFNOSUPPORT.into()),
            };
        match result {
            Ok(()) => {
                self.sockets.release_socket(socket.inode);
                Ok(Response::Return(0))
            }
            Err(error) if Errno::from_io_error(&error) == Some(Errno::INPROGRESS) => {
                socket.is_connecting.store(true, Relaxed);
                syscall.send_response(Err(error));
                self.release_after_handshake(&socket);
                Ok(Response::Completed)
            }
            Err(error) => Err(error),
        }
    }

    /// After a failed handshake the socket stays held, because the server may connect it again.
    fn release_after_handshake(&self, socket: &HeldSocket) {
        while wait_until_writable(&socket.handle, &CLOSE_CHECK_INTERVAL) == Ok(false)
            && socket.is_open()
        {}
        if getpeername(&socket.handle).is_ok() {
            self.sockets.release_socket(socket.inode);
        }
        socket.is_connecting.store(false, Relaxed);
    }

    fn connect_tcp(&self, handle: &OwnedFd, address: SocketAddr) -> io::Result<()> {
        if self.check_destination(SocketKind::Tcp, address)? == Grant::Policy {
            return Ok(retry_on_intr(|| connect(handle, &address))?);
        }
        // The server can close its listener, and another process can then take the port.
        let result = connect_with_timeout(handle, address).and_then(|()| {
            let receivers = self.find_local_receivers(SocketKind::Tcp, address)?;
            // A listener can close as soon as it has accepted.
            let is_own = receivers.is_empty() || self.are_own_sockets(&receivers);
            is_own.then_some(()).ok_or(Errno::CONNREFUSED.into())
        });
        if result.is_err() {
            connect_unspec(handle)?;
        }
        result
    }

    fn connect_to_path(&self, syscall: &Syscall, handle: &OwnedFd, path: &Path) -> io::Result<()> {
        let socket_file = syscall.open_path(libc::AT_FDCWD, path, OFlags::empty())?;
        let handle_path = get_handle_path(&socket_file);
        if self.writable_paths.contains_file(&socket_file)? {
            let address = SocketAddrUnix::new(handle_path)?;
            return Ok(retry_on_intr(|| connect(handle, &address))?);
        }
        let path = fs::read_link(handle_path)?;
        if OPTIONAL_SOCKET_DIRECTORIES.iter().any(|directory| path.starts_with(directory)) {
            return Err(Errno::ACCESS.into());
        }
        Err(self.checker.deny_connection(
            &format!("the Unix socket {path:?}"),
            "add its directory to the server's `write_paths`",
        ))
    }

    fn connect_to_abstract_name(&self, handle: &OwnedFd, name: &[u8]) -> io::Result<()> {
        if self.sockets.has_listened_on_abstract_name(name) {
            let address = SocketAddrUnix::new_abstract_name(name)?;
            retry_on_intr(|| connect(handle, &address))?;
            // Another process can have taken the name since.
            let peer = socket_peercred(handle);
            if peer.is_ok_and(|peer| is_descendant(peer.pid.as_raw_pid() as u32)) {
                return Ok(());
            }
            shutdown(handle, Shutdown::Both)?;
        }
        Err(self.checker.deny_connection(
            &format!("the abstract Unix socket {:?}", String::from_utf8_lossy(name)),
            "set the server's `sandbox` to false",
        ))
    }
}

fn connect_with_timeout(handle: &OwnedFd, address: SocketAddr) -> io::Result<()> {
    let was_nonblocking = fcntl_getfl(handle)?.contains(OFlags::NONBLOCK);
    ioctl_fionbio(handle, true)?;
    let result = connect(handle, &address);
    ioctl_fionbio(handle, was_nonblocking)?;
    Ok(match result {
        Err(Errno::INPROGRESS) if wait_until_writable(handle, &OWN_LISTENER_TIMEOUT)? => {
            socket_error(handle)?
        }
        Err(Errno::INPROGRESS) => Err(Errno::TIMEDOUT),
        result => result,
    }?)
}

/// Returns `false` after `timeout`.
fn wait_until_writable(handle: &OwnedFd, timeout: &Timespec) -> Result<bool, Errno> {
    let ready_count =
        retry_on_intr(|| poll(&mut [PollFd::new(handle, PollFlags::OUT)], Some(timeout)))?;
    Ok(ready_count > 0)
}
