//! Requests for the operator's outgoing proxy pass the policy first.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::mpsc::{Receiver, Sender, channel},
    thread,
};

use serde_json::json;

use super::python_server::*;
use crate::support::*;

/// Records requests and answers them itself, so it connects to nothing.
struct MockProxy {
    port: u16,
    requests: Receiver<String>,
}

impl MockProxy {
    fn start(serve: fn(TcpStream, &Sender<String>) -> io::Result<()>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let (sender, requests) = channel();
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| drop(serve(stream, &sender)))
        });
        Self { port, requests }
    }

    fn take_requests(&self) -> Vec<String> {
        self.requests.try_iter().collect()
    }
}

/// Keeps each connection open, and requires credentials outside a tunnel.
fn serve_http(stream: TcpStream, requests: &Sender<String>) -> io::Result<()> {
    let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let mut is_tunnel = false;
    while let Some(request_line) = lines.next() {
        let headers: Vec<_> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
        let has_credentials = headers.iter().any(|line| line.ends_with("Basic YWRhOnB3"));
        let status = if has_credentials != is_tunnel { 200 } else { 407 };
        is_tunnel |= has_credentials && request_line.starts_with("CONNECT");
        requests.send(request_line).map_err(io::Error::other)?;
        write!(&stream, "HTTP/1.1 {status} Mock\r\nContent-Length: 0\r\n\r\n")?;
    }
    Ok(())
}

fn serve_socks(mut stream: TcpStream, requests: &Sender<String>) -> io::Result<()> {
    let replies: [&[u8]; 3] = [&[5, 2], &[1, 0], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]];
    for (request_length, reply) in [3, 8, 10].into_iter().zip(replies) {
        let mut request = vec![0; request_length];
        stream.read_exact(&mut request)?;
        if request_length == 10 {
            requests.send(format!("{:?}", &request[4..8])).map_err(io::Error::other)?;
        }
        stream.write_all(reply)?;
    }
    Ok(())
}

/// The server `a` may reach the proxy's host, except on `127.0.0.2`, and one domain.
async fn start_server(proxy_url: &str) -> (TestEnvironment, Gateway, Client) {
    let settings = "allowed_destinations = ['127.0.0.1', '*.allowed.invalid']";
    let mut environment = TestEnvironment::new(&(build_python_table("a", &[]) + settings)).await;
    environment.set_env("http_proxy", proxy_url);
    environment.set_env("no_proxy", "");
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let definitions = "
from urllib.request import urlopen
proxy = ('127.0.0.1', int(os.environ['http_proxy'].rsplit(':')[-1]))
0";
    client.run_python("a", definitions).await;
    (environment, gateway, client)
}

#[tokio::test]
async fn http_proxy_receives_only_allowed_requests() {
    let proxy = MockProxy::start(serve_http);
    let target = TestListener::bind();
    let port = target.port;
    let (_environment, _gateway, client) =
        start_server(&format!("http://ada:pw@127.0.0.1:{}", proxy.port)).await;
    for (host, expected) in [
        ("127.0.0.1", vec![format!("GET http://127.0.0.1:{port}/a?b HTTP/1.1")]),
        (
            "www.allowed.invalid",
            vec![format!("GET http://www.allowed.invalid:{port}/a?b HTTP/1.1")],
        ),
        // The proxy gets the address that was checked, and not a name to resolve again.
        (
            "localhost",
            vec![format!("CONNECT 127.0.0.1:{port} HTTP/1.1"), "GET /a?b HTTP/1.1".into()],
        ),
    ] {
        assert_eq!(
            client.run_python("a", &format!("urlopen('http://{host}:{port}/a?b').status")).await,
            "200"
        );
        assert_eq!(proxy.take_requests(), expected);
    }

    let code = format!("urlopen('http://127.0.0.2:{port}')");
    let failure = client.get_failure_text("a__run", json!({ "code": code })).await;
    assert!(failure.contains("403") && failure.contains(&format!("127.0.0.2:{port}")), "{failure}");
    assert_eq!(client.try_connect("a", "127.0.0.1", proxy.port).await, "EACCES");
    assert_eq!(proxy.take_requests(), [""; 0]);
}

#[tokio::test]
async fn second_request_on_proxy_connection_is_not_forwarded() {
    let proxy = MockProxy::start(serve_http);
    let target = TestListener::bind();
    let port = target.port;
    let (_environment, _gateway, client) = start_server(&format!("127.0.0.1:{}", proxy.port)).await;
    for first_request in [
        format!("GET http://127.0.0.1:{port}/ HTTP/1.1"),
        format!("CONNECT 127.0.0.1:{port} HTTP/1.1"),
    ] {
        let code = format!(
            "
s = socket.create_connection(proxy)
s.sendall(b'{first_request}\\r\\n\\r\\n')
response = s.makefile()
status = response.readline()
s.sendall(b'CONNECT 127.0.0.2:{port} HTTP/1.1\\r\\n\\r\\n')
get_errno(response.read)
s.close()
status.strip()"
        );
        assert_eq!(client.run_python("a", &code).await, "HTTP/1.1 407 Mock");
        assert_eq!(proxy.take_requests(), [first_request]);
    }
}

#[tokio::test]
async fn socks_proxy_receives_only_allowed_requests() {
    let proxy = MockProxy::start(serve_socks);
    let target = TestListener::bind();
    let (_environment, _gateway, client) =
        start_server(&format!("socks5h://127.0.0.1:{}", proxy.port)).await;
    for (address, expected_status, expected_requests) in
        [(r"\3\11localhost", "0", vec!["[127, 0, 0, 1]"]), (r"\1\177\0\0\2", "2", vec![])]
    {
        let code = format!(
            r"
with socket.create_connection(proxy) as s:
    for message in b'\5\1\2', b'\1\3ada\2pw', b'\5\1\0{address}' + ({}).to_bytes(2, 'big'):
        s.sendall(message)
        status = s.recv(2, socket.MSG_WAITALL)[1]
status",
            target.port
        );
        assert_eq!(client.run_python("a", &code).await, expected_status);
        assert_eq!(proxy.take_requests(), expected_requests);
    }
}
