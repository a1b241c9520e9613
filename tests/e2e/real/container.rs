//! Tests that `.ci/container` runs, in a network namespace where every address leads to loopback
//! and the resolver is `127.0.0.53`.

use std::{
    collections::HashMap,
    net::{Ipv4Addr, UdpSocket},
    path::PathBuf,
    process::{Command, Stdio},
    sync::{
        Arc, Once,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use axum::{
    extract::Query,
    response::{Html, Redirect},
    routing::get,
};
use serde_json::json;

use super::get_required_env;
use crate::{sandbox::python_server::*, support::*};

const PUBLIC_IP: &str = "203.0.114.2";
const OWN_PUBLIC_IP: &str = "203.0.114.1";

/// Also fails outside the container, before a test can use another network.
fn get_server_path(path: &str) -> PathBuf {
    PathBuf::from(get_required_env("TEST_SERVERS")).join(path)
}

/// `public.test` is public, `private.test` is loopback, and each query for another name in `test`
/// gets a new loopback address.
fn start_resolver() {
    static START: Once = Once::new();
    get_required_env("TEST_SERVERS");
    START.call_once(|| {
        let socket = UdpSocket::bind("127.0.0.53:53").unwrap();
        thread::spawn(move || {
            for query_index in 0..u32::from(u16::MAX) {
                let mut buffer = [0; 512];
                let (byte_count, peer) = socket.recv_from(&mut buffer).unwrap();
                socket
                    .send_to(&build_dns_response(&buffer[..byte_count], query_index), peer)
                    .unwrap();
            }
        });
    });
}

fn build_dns_response(query: &[u8], query_index: u32) -> Vec<u8> {
    let name = query[12..].split(|byte| *byte == 0).next().unwrap();
    let question = &query[12..][..name.len() + 5];
    let has_answer = question.ends_with(&[0, 1, 0, 1]) && name.ends_with(b"\x04test");
    let address = match name {
        b"\x06public\x04test" => PUBLIC_IP.parse().unwrap(),
        b"\x07private\x04test" => Ipv4Addr::LOCALHOST,
        _ => Ipv4Addr::from_bits(0x7f01_0001 + query_index),
    };
    let header = [query[0], query[1], 0x81, 0x80, 0, 1, 0, has_answer.into(), 0, 0, 0, 0];
    let answer = [&[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4][..], &address.octets()].concat();
    [&header[..], question, if has_answer { &answer } else { &[] }].concat()
}

/// A web site on every address of the namespace.
struct TestSite {
    port: u16,
    private_request_count: Arc<AtomicUsize>,
}

impl TestSite {
    async fn start() -> Self {
        start_resolver();
        let listener = tokio::net::TcpListener::bind("0.0.0.0:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let private_request_count = Arc::new(AtomicUsize::new(0));
        let counter = private_request_count.clone();
        let router = axum::Router::new()
            .route("/", get(async || Html("<title>the public page</title>")))
            .route("/private", get(async move || counter.fetch_add(1, Relaxed).to_string()))
            .route(
                "/redirect",
                get(async |Query(query): Query<HashMap<String, String>>| {
                    Redirect::to(&query["to"])
                }),
            );
        tokio::spawn(async { axum::serve(listener, router).await });
        Self { port, private_request_count }
    }

    fn get_public_url(&self) -> String {
        format!("http://public.test:{}/", self.port)
    }

    fn list_private_urls(&self) -> Vec<String> {
        let hosts = ["127.0.0.1", "private.test", "[::ffff:127.0.0.1]", OWN_PUBLIC_IP];
        let mut urls = Vec::from(hosts.map(|host| format!("http://{host}:{}/private", self.port)));
        urls.push(format!("{}redirect?to={}", self.get_public_url(), urls[0]));
        urls
    }
}

#[test]
#[ignore = "needs .ci/container"]
fn container_has_no_capabilities_or_namespaces() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    assert_contains(&status, "CapPrm:\t0000000000000000");
    assert_contains(&status, "Seccomp:\t2");
    assert!(!rustix::process::geteuid().is_root());
    assert!(!Command::new("unshare").args(["--user", "true"]).output().unwrap().status.success());
}

#[tokio::test]
#[ignore = "needs .ci/container"]
async fn public_addresses_and_names_follow_the_settings() {
    let site = TestSite::start().await;
    let config = build_python_table("default", &[])
        + &build_python_table("closed", &[])
        + "network = 'none'\nallowed_destinations = ['*.allowed.test', 'exact.test']";
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    for (server, host, expected) in [
        ("default", "public.test", "ok"),
        ("default", "private.test", "EACCES"),
        ("default", OWN_PUBLIC_IP, "EACCES"),
        ("closed", "public.test", "EACCES"),
        ("closed", "a.b.allowed.test", "ok"),
        ("closed", "static.allowed.test", "ok"),
        ("closed", "exact.test", "ok"),
        ("closed", "allowed.test", "EACCES"),
        ("closed", "a.exact.test", "EACCES"),
    ] {
        assert_eq!(client.try_connect(server, host, site.port).await, expected, "{server} {host}");
    }

    let code = format!("socket.create_connection(('private.test', {}))", site.port);
    let failure = client.get_failure_text("default__run", json!({ "code": code })).await;
    assert_contains(failure, &format!("private.test:{} (127.0.0.1)", site.port));
    // This uses c-ares, which checks the source of each response.
    let script = "dns.resolve4('public.test', (error, found) => console.log(error ?? found[0]))";
    let code = format!("subprocess.getoutput({:?})", format!("node -e {script:?}"));
    assert_eq!(client.run_python("closed", &code).await, PUBLIC_IP);
    let code = "
other_resolver = ('127.0.0.54', 53)
get_errno(socket.socket(type=socket.SOCK_DGRAM).sendto, b'', other_resolver)";
    let _other_resolver = UdpSocket::bind("127.0.0.54:53").unwrap();
    assert_eq!(client.run_python("default", code).await, "EACCES");
}

#[tokio::test]
#[ignore = "needs .ci/container"]
async fn fetch_server_reaches_only_public_addresses() {
    let site = TestSite::start().await;
    let command = get_server_path("fetch/bin/mcp-server-fetch");
    // The option turns off the server's own check, so that only the sandbox decides.
    let config = format!("[servers.fetch]\ncommand = {command:?}\nargs = ['--allow-private-ips']");
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let arguments = json!({ "url": site.get_public_url(), "raw": true });
    assert_contains(client.call_tool_text("fetch__fetch", arguments).await, "the public page");
    for url in site.list_private_urls() {
        let failure =
            client.get_failure_text("fetch__fetch", json!({ "url": url, "raw": true })).await;
        assert_contains(failure, "`allowed_destinations`");
    }
    assert_eq!(site.private_request_count.load(Relaxed), 0);
}

#[tokio::test]
#[ignore = "needs .ci/container"]
async fn postgres_server_reaches_the_database_that_it_names() {
    let command = get_server_path("node_modules/.bin/dbhub");
    let directory = tempfile::tempdir().unwrap();
    let versions = std::fs::read_dir("/usr/lib/postgresql").unwrap();
    let programs = versions.map(|version| version.unwrap().path().join("bin")).max().unwrap();
    let mut initdb = Command::new(programs.join("initdb"));
    initdb.args(["--username=postgres", "--auth=trust", "--no-sync"]).arg(directory.path());
    assert!(initdb.output().unwrap().status.success());
    let reserved = reserve_port();
    let port = reserved.address.port().to_string();
    let mut postgres = Command::new(programs.join("postgres"));
    postgres.args(["-h", "127.0.0.1", "-p", &port, "-k", "", "-D"]).arg(directory.path());
    let _postgres = ChildGuard(postgres.stderr(Stdio::null()).spawn().unwrap());
    let url = format!("postgres://postgres@localhost:{port}/postgres");
    wait_until("PostgreSQL accepts connections", async || {
        <sqlx::PgConnection as sqlx::Connection>::connect(&url).await.is_ok()
    })
    .await;

    let config =
        format!("[servers.db]\ncommand = {command:?}\nargs = ['--dsn', '{url}']\nnetwork = 'none'");
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let rows =
        client.call_tool_text("db__execute_sql", json!({ "sql": "SELECT 111 * 111 AS n" })).await;
    assert_contains(rows, "12321");
}

#[tokio::test]
#[ignore = "needs .ci/container"]
async fn browser_recipe_reaches_only_public_addresses() {
    let site = TestSite::start().await;
    let recipe = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../deploy/browser");
    let config = std::fs::read_to_string(recipe.join("config/gateway.toml")).unwrap();
    let mut environment = TestEnvironment::new(&config).await;
    let directories =
        [recipe, get_server_path("node_modules/.bin"), get_server_path("node_modules")];
    let search_path = std::env::join_paths(directories).unwrap();
    environment.set_env("PATH", &format!("{}:{}", search_path.display(), get_required_env("PATH")));
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    for url in site.list_private_urls() {
        let failure =
            client.get_failure_text("browser__browser_navigate", json!({ "url": url })).await;
        assert_contains(failure, "`allowed_destinations`");
        client.call_tool_text("browser__browser_tabs", json!({ "action": "new" })).await;
    }
    let page = client
        .call_tool_text("browser__browser_navigate", json!({ "url": site.get_public_url() }))
        .await;
    assert_contains(page, "the public page");

    let url = &site.list_private_urls()[0];
    let function =
        format!("() => fetch('{url}', {{ mode: 'no-cors' }}).catch(error => error.name)");
    let arguments = json!({ "function": function });
    assert_contains(
        client.call_tool_text("browser__browser_evaluate", arguments).await,
        "TypeError",
    );
    assert_eq!(site.private_request_count.load(Relaxed), 0);
}
