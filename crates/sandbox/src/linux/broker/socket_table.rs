//! The sockets that the broker created for the server.
//!
//! A container's seccomp profile lets no process take another's descriptor. So the broker creates
//! each socket, and keeps a duplicate until it has connected or listens. Both refer to one open
//! file, so the server's options, bound address and epoll registrations all apply.

use std::{
    collections::{HashMap, VecDeque},
    io,
    net::TcpListener,
    os::fd::{OwnedFd, RawFd},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use rustix::{
    fs::fstat,
    io::Errno,
    net::{AddressFamily, SocketAddrUnix, getsockname},
};

use crate::{files::list_directory, platform::seccomp::Syscall};

/// Also bounds the threads that wait for a connection.
const MAX_HELD_SOCKETS: usize = 4096;
/// The broker cannot see a listener close, so it forgets the oldest beyond this count.
const MAX_LISTENERS: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum SocketKind {
    Tcp,
    Udp,
    Unix,
}

pub struct HeldSocket {
    pub handle: OwnedFd,
    pub family: AddressFamily,
    pub kind: SocketKind,
    pub inode: u64,
    /// The process that created it, and its descriptor there.
    pub process_id: u32,
    pub descriptor: RawFd,
    /// A thread waits for its handshake, and then releases it.
    pub is_connecting: AtomicBool,
}

struct OwnListener {
    inode: u64,
    abstract_name: Option<Vec<u8>>,
}

#[derive(Default)]
pub struct SocketTable {
    held_by_inode: Mutex<HashMap<u64, Arc<HeldSocket>>>,
    listeners: Mutex<VecDeque<OwnListener>>,
    proxy_listener_inodes: Mutex<Vec<u64>>,
}

/// The inode of the socket in the caller's first argument.
pub fn read_socket_inode(syscall: &Syscall) -> io::Result<u64> {
    Ok(get_socket_inode(&syscall.get_descriptor_link(syscall.get_int_argument(0)))?)
}

/// The link's text is used, because `stat` would also accept a socket file of another file system,
/// whose inode number may equal a socket's.
fn get_socket_inode(link: &Path) -> Result<u64, Errno> {
    let target = std::fs::read_link(link).map_err(|_| Errno::BADF)?;
    let inode = target.to_str().and_then(|text| text.strip_circumfix("socket:[", "]"));
    inode.and_then(|inode| inode.parse().ok()).ok_or(Errno::NOTSOCK)
}

impl HeldSocket {
    /// Whether the process that created it still has it.
    pub fn is_open(&self) -> bool {
        let directory = format!("/proc/{}/fd", self.process_id);
        let is_this_socket = |link: &Path| get_socket_inode(link) == Ok(self.inode);
        is_this_socket(format!("{directory}/{}", self.descriptor).as_ref())
            || list_directory(directory.as_ref()).any(|link| is_this_socket(&link))
    }
}

impl SocketTable {
    pub fn is_empty(&self) -> bool {
        self.held_by_inode.lock().is_empty()
    }

    pub fn check_capacity(&self) -> io::Result<()> {
        let has_capacity = self.held_by_inode.lock().len() < MAX_HELD_SOCKETS;
        has_capacity.then_some(()).ok_or(Errno::MFILE.into())
    }

    pub fn hold_socket(&self, socket: HeldSocket) {
        self.held_by_inode.lock().insert(socket.inode, Arc::new(socket));
    }

    pub fn find_socket(&self, inode: u64) -> Option<Arc<HeldSocket>> {
        self.held_by_inode.lock().get(&inode).cloned()
    }

    pub fn release_socket(&self, inode: u64) -> Option<Arc<HeldSocket>> {
        self.held_by_inode.lock().remove(&inode)
    }

    /// Until it is released, a socket that the server has closed keeps its port.
    pub fn release_closed_sockets(&self) {
        let mut sockets = self.held_by_inode.lock();
        sockets.retain(|_, socket| socket.is_connecting.load(Relaxed) || socket.is_open());
    }

    pub fn add_listener(&self, inode: u64) {
        let address = self.release_socket(inode).and_then(|held| getsockname(&held.handle).ok());
        let address = address.and_then(|address| SocketAddrUnix::try_from(address).ok());
        let abstract_name = address.and_then(|address| address.abstract_name().map(Vec::from));
        let mut listeners = self.listeners.lock();
        if listeners.len() == MAX_LISTENERS {
            listeners.pop_front();
        }
        listeners.push_back(OwnListener { inode, abstract_name });
    }

    pub fn add_proxy_listener(&self, listener: &TcpListener) -> io::Result<()> {
        self.proxy_listener_inodes.lock().push(fstat(listener)?.st_ino);
        Ok(())
    }

    pub fn is_own_socket(&self, inode: u64) -> bool {
        let is_listener = self.listeners.lock().iter().any(|listener| listener.inode == inode);
        is_listener
            || self.proxy_listener_inodes.lock().contains(&inode)
            || self.find_socket(inode).is_some()
    }

    pub fn has_listened_on_abstract_name(&self, name: &[u8]) -> bool {
        self.listeners.lock().iter().any(|listener| listener.abstract_name.as_deref() == Some(name))
    }
}
