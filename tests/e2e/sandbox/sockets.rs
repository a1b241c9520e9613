//! Sockets behave as usual where the policy allows them, and no kind of socket avoids it.

use std::{
    io::Read,
    net::UdpSocket,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
};

use serde_json::json;

use super::python_server::*;
use crate::support::*;

/// The server `a` may reach `allowed_port` on loopback.
async fn start_server(allowed_port: u16) -> (TestEnvironment, Gateway, Client) {
    let settings =
        format!("allowed_destinations = ['127.0.0.1:{allowed_port}']\nwrite_paths = ['logs']");
    let environment = TestEnvironment::new(&(build_python_table("a", &[]) + &settings)).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    client.run_python("a", &format!("allowed = ('127.0.0.1', {allowed_port})\n0")).await;
    (environment, gateway, client)
}

#[tokio::test]
async fn options_address_and_epoll_registration_survive_connect() {
    let listener = TestListener::bind();
    let (_environment, _gateway, client) = start_server(listener.port).await;
    let code = "
s = socket.socket()
s.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
s.bind(('127.0.0.2', 0))
s.setblocking(False)
poller = select.epoll()
poller.register(s, select.EPOLLOUT)
assert get_errno(s.connect, allowed) == 'EINPROGRESS'
assert poller.poll() == [(s.fileno(), select.EPOLLOUT)]
assert get_errno(s.connect, allowed) in ('ok', 'EISCONN')
assert s.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY) and not s.get_inheritable()
s.sendall(b'text')
s.close()";
    client.run_python("a", code).await;
    let (mut stream, peer) = listener.socket.accept().unwrap();
    assert_eq!(peer.ip().to_string(), "127.0.0.2");
    // The end of the stream shows that the broker keeps no duplicate.
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    assert_eq!(text, "text");
}

#[tokio::test]
async fn closed_socket_frees_its_port_and_failed_one_connects_again() {
    let reserved = reserve_port();
    let (_environment, _gateway, client) = start_server(reserved.address.port()).await;
    let code = "
with socket.socket() as s:
    s.bind(('127.0.0.77', 0))
    address = s.getsockname()
socket.socket().bind(address)
s = socket.socket()
s.settimeout(60)
assert get_errno(s.connect, allowed) == 'ECONNREFUSED'
listener = socket.create_server(allowed)
'ok' in [get_errno(s.connect, allowed) for _ in range(2)]";
    assert_eq!(client.run_python("a", code).await, "True");
}

#[tokio::test]
async fn blocked_connect_delays_no_other_call() {
    let reserved = reserve_port();
    let (_environment, _gateway, client) = start_server(reserved.address.port()).await;
    // With a full backlog, the kernel drops each SYN until a connection is accepted.
    let code = "
import threading, time
listener = socket.create_server(allowed, backlog=0)
first = socket.create_connection(allowed)
second = socket.socket()
thread = threading.Thread(target=second.connect, args=(allowed,))
thread.start()
while second.getsockname()[1] == 0: time.sleep(0.01)
other = socket.create_server(('127.0.0.1', 0))
socket.create_connection(other.getsockname())
assert open('/proc/self/stat').read() and thread.is_alive()
listener.accept()
thread.join()
second.getpeername() == allowed";
    assert_eq!(client.run_python("a", code).await, "True");
}

#[tokio::test]
async fn every_way_to_send_udp_passes_the_policy() {
    let allowed = UdpSocket::bind("127.0.0.1:0").unwrap();
    let denied = UdpSocket::bind("127.0.0.1:0").unwrap();
    let (_environment, _gateway, client) = start_server(allowed.local_addr().unwrap().port()).await;
    let definitions = "
import struct
def create_udp(peer=None):
    s = socket.socket(type=socket.SOCK_DGRAM)
    if peer: s.connect(peer)
    sockets.append(s)
    return s
def send_batch(s):
    text = ctypes.create_string_buffer(b'text')
    vector = ctypes.create_string_buffer(struct.pack('PN', ctypes.addressof(text), 4))
    header = ctypes.create_string_buffer(struct.pack('8N', 0, 0, ctypes.addressof(vector), 1, 0, 0, 0, 0))
    if ctypes.CDLL(None, use_errno=True).sendmmsg(s.fileno(), header, 1, 0) != 1:
        raise OSError(ctypes.get_errno(), '')
    assert header.raw[56] == 4
sockets = []
senders = [
    lambda peer: create_udp().sendto(b'text', peer),
    lambda peer: create_udp(allowed).sendmsg([b'te', b'xt'], [], 0, peer),
    lambda peer: create_udp(peer).send(b'text'),
    lambda peer: os.write(create_udp(peer).fileno(), b'text'),
    lambda peer: os.writev(create_udp(peer).fileno(), [b'te', b'xt']),
    lambda peer: send_batch(create_udp(peer)),
]
{get_errno(send, allowed) for send in senders}";
    assert_eq!(client.run_python("a", definitions).await, "{'ok'}");
    for _ in 0..6 {
        let mut buffer = [0; 16];
        let (byte_count, peer) = allowed.recv_from(&mut buffer).unwrap();
        assert_eq!(&buffer[..byte_count], b"text");
        allowed.send_to(b"reply", peer).unwrap();
    }
    let replies = "{s.recvfrom(16) for s in sockets} == {(b'reply', allowed)}";
    assert_eq!(client.run_python("a", replies).await, "True");

    let port = denied.local_addr().unwrap().port();
    let code =
        format!("denied = ('127.0.0.1', {port})\n{{get_errno(send, denied) for send in senders}}");
    assert_eq!(client.run_python("a", &code).await, "{'EACCES'}");
    // The broker does not see this descriptor, so the kernel refuses.
    assert_eq!(
        client.run_python("a", "get_errno(create_udp().dup().sendto, b'text', denied)").await,
        "EPIPE"
    );
    denied.set_nonblocking(true).unwrap();
    assert!(denied.recv(&mut [0; 16]).is_err());

    let own_sockets = "
server = create_udp()
server.bind(('127.0.0.1', 0))
peer = create_udp(server.getsockname())
peer.send(b'echo')
server.sendto(*server.recvfrom(16))
peer.recv(16)";
    assert_eq!(client.run_python("a", own_sockets).await, "b'echo'");
}

#[tokio::test]
async fn other_protocols_and_interfaces_are_unavailable() {
    let allowed = TestListener::bind();
    let denied = TestListener::bind();
    let (_environment, _gateway, client) = start_server(allowed.port).await;
    let fast_open = format!(
        "socket.socket().sendto, b'a', socket.MSG_FASTOPEN, ('127.0.0.1', {})",
        denied.port
    );
    for (call, expected) in [
        (fast_open.as_str(), "ENOTSUP"),
        ("socket.socket().setsockopt, socket.IPPROTO_TCP, 30, 1", "ENOPROTOOPT"),
        ("socket.socket().setsockopt, socket.IPPROTO_IP, socket.IP_OPTIONS, b''", "ENOPROTOOPT"),
        (
            "socket.socket, socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_MPTCP",
            "EPROTONOSUPPORT",
        ),
        (
            "socket.socket, socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_SCTP",
            "EPROTONOSUPPORT",
        ),
        (
            "socket.socket, socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP",
            "EPROTONOSUPPORT",
        ),
        ("socket.socket, socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP", "EPROTONOSUPPORT"),
        ("socket.socket, socket.AF_PACKET, socket.SOCK_RAW", "EAFNOSUPPORT"),
        ("socket.socket, socket.AF_VSOCK", "EAFNOSUPPORT"),
        ("socket.socket, socket.AF_UNIX, socket.SOCK_DGRAM", "EPROTONOSUPPORT"),
        ("socket.socketpair, socket.AF_UNIX, socket.SOCK_DGRAM", "EACCES"),
        ("socket.socketpair", "ok"),
        ("socket.if_nameindex", "ok"),
    ] {
        assert_eq!(client.run_python("a", &format!("get_errno({call})")).await, expected, "{call}");
    }
    // `io_uring_setup`, `openat2`, `setxattrat`, and `getpid` of the x32 ABI.
    let code = "
libc = ctypes.CDLL(None, use_errno=True)
{os.strerror(libc.syscall(number, 0, 0, 0, 0) and ctypes.get_errno()) for number in (425, 437, 463, 0x40000027)}";
    assert_eq!(client.run_python("a", code).await, "{'Function not implemented'}");
    assert_eq!(denied.count_connections(), 0);
}

#[tokio::test]
async fn swapping_address_during_connect_reaches_no_denied_listener() {
    let allowed = reserve_port();
    let denied = TestListener::bind();
    let (_environment, _gateway, client) = start_server(allowed.address.port()).await;
    let code = format!(
        "
import mmap, struct
libc = ctypes.CDLL(None, use_errno=True)
addresses = [struct.pack('=H', socket.AF_INET) + struct.pack('!H4B8x', port, 127, 0, 0, 1) for port in (allowed[1], {})]
shared = mmap.mmap(-1, 16)
shared[:] = addresses[0]
child = os.fork()
while child == 0:
    for address in addresses: shared[:] = address
errors = []
while len(errors) < 200 or len(set(errors)) < 2:
    with socket.socket() as s:
        libc.connect(s.fileno(), (ctypes.c_char * 16).from_buffer(shared), 16)
        errors.append(ctypes.get_errno())
os.kill(child, 9)",
        denied.port
    );
    client.run_python("a", &code).await;
    assert_eq!(denied.count_connections(), 0);
}

#[tokio::test]
async fn unix_socket_is_reachable_only_if_own_or_in_writable_directory() {
    let reserved = reserve_port();
    let (environment, _gateway, client) = start_server(reserved.address.port()).await;
    let name = gateway_base::generate_random_hex::<8>();
    let _listeners = [
        UnixListener::bind(environment.resolve_path("denied.sock")).unwrap(),
        UnixListener::bind(environment.resolve_path("logs/allowed.sock")).unwrap(),
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap(),
    ];
    let root = environment.resolve_path("").display().to_string();
    let code = format!(
        "
listeners = [socket.create_server(address, family=socket.AF_UNIX) for address in ('own.sock', '\\0own{name}')]
os.symlink('{root}denied.sock', 'link')
addresses = ['own.sock', '\\0own{name}', '{root}logs/allowed.sock', '{root}denied.sock', 'link', '\\x00{name}']
' '.join(get_errno(socket.socket(socket.AF_UNIX).connect, address) for address in addresses)"
    );
    assert_eq!(client.run_python("a", &code).await, "ok ok ok EACCES EACCES EACCES");
    let code = "socket.socket(socket.AF_UNIX).connect('link')";
    assert_contains(
        client.get_failure_text("a__run", json!({ "code": code })).await,
        "`write_paths`",
    );
}
