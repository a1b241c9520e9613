//! The broker: a thread of the shim that runs the system calls which Landlock cannot decide.
//!
//! The kernel denies, and the broker grants. It copies a call's arguments, checks the copy, and
//! runs the call itself. It lets the kernel continue a call only where that is safe with any
//! arguments, so a server gains nothing by changing them after the check.

mod caller;
mod connect;
mod datagrams;
mod listeners;
mod metadata;
mod network;
mod proc_files;
mod socket_address;
mod socket_table;
mod writable_paths;

use std::{
    ffi::OsString,
    io,
    sync::{Arc, mpsc},
    thread,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};

use self::{network::NetworkBroker, writable_paths::WritablePaths};
use super::{
    denials::DenialSender,
    destination_checker::DestinationChecker,
    proxy::ProxyFilter,
    seccomp::{ALLOW_ALL, Listener, Syscall, build_filter},
};
use crate::{FilesystemRules, shim::NetworkConfig};

/// How long the broker may keep a socket that the server has closed.
const SOCKET_SWEEP_INTERVAL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

struct Broker {
    writable_paths: Arc<WritablePaths>,
    /// `None` if the network is unrestricted.
    network: Option<Arc<NetworkBroker>>,
}

/// A started broker that waits for a thread to serve.
pub struct BrokerHandle {
    listener_sender: mpsc::Sender<Listener>,
    restricts_network: bool,
    /// The server's proxy variables, which point to a [`ProxyFilter`].
    pub variables: Vec<(OsString, String)>,
}

impl BrokerHandle {
    /// Call it before Landlock restricts the thread, since the broker would inherit that.
    pub fn start_broker(
        rules: &FilesystemRules,
        config: Option<NetworkConfig>,
    ) -> io::Result<Self> {
        let writable_paths = Arc::new(WritablePaths::new(&rules.write));
        let mut variables = Vec::new();
        let mut network = None;
        if let Some(NetworkConfig { policy, denial_address }) = config {
            let checker = DestinationChecker::new(policy, DenialSender::new(denial_address)?);
            let broker = NetworkBroker::new(Arc::new(checker), writable_paths.clone());
            for filter in ProxyFilter::bind_all(&broker.checker)? {
                broker.sockets.add_proxy_listener(&filter.listener)?;
                variables.extend(filter.start_accepting()?);
            }
            network = Some(Arc::new(broker));
        }

        let restricts_network = network.is_some();
        let broker = Broker { writable_paths, network };
        let (listener_sender, listener_receiver) = mpsc::channel();
        thread::Builder::new().name("broker".into()).spawn(move || {
            // Once the listener is closed, every call that needs the broker fails.
            if let Ok(listener) = listener_receiver.recv()
                && let Err(error) = broker.serve_syscalls(&Arc::new(listener))
            {
                eprintln!("the sandbox's broker failed: {error}");
            }
        })?;
        Ok(Self { listener_sender, restricts_network, variables })
    }

    /// Makes the broker serve the calling thread and its future children.
    pub fn attach_current_thread(&self) -> io::Result<()> {
        let listener = Listener::install_filter(&build_filter(self.restricts_network))?;
        self.listener_sender.send(listener).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

/// Whether the kernel and the container permit what the broker needs.
pub fn is_broker_supported() -> bool {
    // A filter cannot be removed, so it is tried on a thread that then exits.
    let probe = thread::spawn(|| Listener::install_filter(&[ALLOW_ALL]).is_ok());
    probe.join().unwrap_or(false) && Syscall::can_read_memory()
}

impl Broker {
    /// Returns when every process that has the filter has exited.
    fn serve_syscalls(&self, listener: &Arc<Listener>) -> io::Result<()> {
        loop {
            let sockets = self.network.as_ref().map(|network| &network.sockets);
            let timeout = sockets.filter(|table| !table.is_empty()).map(|_| &SOCKET_SWEEP_INTERVAL);
            let mut descriptors = [PollFd::new(&**listener, PollFlags::IN)];
            match poll(&mut descriptors, timeout) {
                Ok(0) => sockets.into_iter().for_each(|table| table.release_closed_sockets()),
                Ok(_) if descriptors[0].revents().contains(PollFlags::HUP) => return Ok(()),
                Ok(_) => match listener.receive_syscall() {
                    Ok(syscall) => self.dispatch_syscall(syscall),
                    // A signal interrupted the caller.
                    Err(Errno::NOENT) => {}
                    Err(error) => return Err(error.into()),
                },
                Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn dispatch_syscall(&self, syscall: Syscall) {
        match &self.network {
            _ if proc_files::is_open_syscall(syscall.number) => {
                syscall.send_response(Ok(proc_files::open_file(&syscall)));
            }
            Some(network) if network::is_network_syscall(syscall.number) => {
                network.dispatch_syscall(syscall);
            }
            _ => syscall.send_response(metadata::change_metadata(&syscall, &self.writable_paths)),
        }
    }
}
