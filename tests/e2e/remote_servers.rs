//! HTTP upstreams: sessions, TLS, redirects, proxies and HTTP/2.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use axum::{Router, body::Bytes, response::Redirect, routing::any};
use http::{HeaderMap, Method, StatusCode, Uri};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use crate::support::*;

#[tokio::test]
async fn expired_session_is_reinitialized_and_call_is_retried_once() {
    let environment = TestEnvironment::new("").await;
    let reserved_port = reserve_port();
    let first = HttpFixture::start(&environment, "mock", reserved_port.address.port(), "");
    environment.write_config(&first.build_server_table("mock"));
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let port = first.port;
    assert_eq!(client.call_tool_text("mock__count", json!({})).await, "1");
    drop(first);
    assert_contains(
        get_result_text(&client.call_via_router("mock__count", json!({})).await),
        "did not run",
    );
    let _second = HttpFixture::start(&environment, "mock", port, "");
    assert_eq!(client.call_tool_text("mock__count", json!({})).await, "1");
    assert_eq!(environment.read_events("mock", "call count").len(), 2);
}

#[tokio::test]
async fn bad_request_is_not_treated_as_expired_session() {
    let environment = TestEnvironment::new("").await;
    let mock = HttpFixture::start(&environment, "mock", 0, "");
    environment.write_config(&mock.build_server_table("mock"));
    let gateway = environment.start_gateway();
    let result = gateway
        .connect_client(ProtocolMode::Legacy)
        .await
        .call_via_router("mock__echo", json!({ "text": "bad-request" }))
        .await;
    assert_contains(get_result_text(&result), "the date is invalid");
    assert_eq!(environment.read_events("mock", "headers").len(), 1);
}

#[tokio::test]
async fn call_is_not_retried_after_connection_drop() {
    let environment = TestEnvironment::new("").await;
    let mock = HttpFixture::start(&environment, "mock", 0, "");
    environment.write_config(&mock.build_server_table("mock"));
    let gateway = environment.start_gateway();
    assert_contains(
        get_result_text(
            &gateway
                .connect_client(ProtocolMode::Legacy)
                .await
                .call_via_router("mock__crash", json!({}))
                .await,
        ),
        "outcome is unknown",
    );
}

#[tokio::test]
async fn every_opened_session_is_closed() {
    let environment = TestEnvironment::new("").await;
    let mock = HttpFixture::start(&environment, "mock", 0, "");
    environment.write_config(&(mock.build_server_table("mock") + "isolation = \"shared\""));
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    client.call_tool_text("mock__echo", json!({})).await;
    wait_until("the new tool was listed", async || {
        client
            .call_tool_text(
                "mock__set_tools",
                json!({ "tools": [{ "name": "new", "inputSchema": {} }] }),
            )
            .await;
        client.with_path("/mcp/direct").is_tool_listed("mcp__mock__new").await
    })
    .await;
    gateway.stop();
    assert_eq!(
        ["request initialize", "session deleted"]
            .map(|event| environment.read_events("mock", event).len()),
        [2, 2]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn private_ca_is_trusted_with_ca_file_and_reported_without_it() {
    let environment = TestEnvironment::new("").await;
    let mock = HttpFixture::start(&environment, "mock", 0, "");
    let url = start_tls_proxy(&environment, mock.port).await + "/mcp";
    environment.write_config(&format!(
        "[servers.trusted]\nurl = {url:?}\nca_file = \"ca.pem\"\n[servers.unknown]\nurl = {url:?}"
    ));
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    assert_eq!(client.call_tool_text("trusted__echo", json!({ "text": "hi" })).await, "hi");
    assert_contains(
        get_result_text(&client.call_via_router("unknown__echo", json!({})).await),
        "UnknownIssuer",
    );
}

async fn forward_request(
    port: u16,
    method: Method,
    headers: HeaderMap,
    body: Bytes,
) -> http::Response<reqwest::Body> {
    let request = HTTP_CLIENT.request(method, format!("http://127.0.0.1:{port}/mcp"));
    request.headers(headers).body(body).send().await.unwrap().into()
}

#[tokio::test(flavor = "multi_thread")]
async fn only_same_origin_redirects_are_followed_and_url_password_is_sent_as_header() {
    let environment = TestEnvironment::new("").await;
    let mock = HttpFixture::start(&environment, "mock", 0, "");
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = mock.port;
    let address = listener.local_addr().unwrap();
    let routes = Router::new()
        .route("/near", any(Redirect::temporary("near/")))
        .route("/far", any(Redirect::temporary(&format!("http://127.0.0.1:{port}/mcp"))))
        .route(
            "/near/",
            any(move |method, headers, body| forward_request(port, method, headers, body)),
        );
    tokio::spawn(axum::serve(listener, routes).into_future());
    environment.write_config(&format!(
        "[servers.near]\nurl = 'http://ada:p%40ss@{address}/near'\n[servers.far]\nurl = 'http://{address}/far'"
    ));
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    assert_eq!(client.call_tool_text("near__echo", json!({ "text": "hi" })).await, "hi");
    assert_contains(
        get_result_text(&client.call_via_router("far__echo", json!({})).await),
        "HTTP 307",
    );
    assert_eq!(environment.read_events("mock", "headers"), ["Basic YWRhOnBAc3M=|"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn url_secrets_are_redacted_in_server_responses() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let reject = async |uri: Uri, headers: HeaderMap| {
        let credentials = headers["authorization"].to_str().unwrap();
        (StatusCode::FORBIDDEN, format!("not {uri} by {credentials}, nor p@ssword or the/key"))
    };
    tokio::spawn(axum::serve(listener, Router::new().fallback(reject)).into_future());
    let url = format!("http://ada:p%40ssword@{address}/mcp?region=europe&apiKey=the%2Fkey");
    let environment = TestEnvironment::new(&format!("[servers.rude]\nurl = '{url}'")).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    assert_contains(
        get_result_text(&client.call_via_router("rude__echo", json!({})).await),
        "not /mcp?region=europe&apiKey=[hidden] by Basic [hidden], nor [hidden] or [hidden]",
    );
}

/// Forwards tunnels to port `secure` and other requests to port `plain`, and records each request
/// head.
async fn run_mock_proxy(
    listener: TcpListener,
    plain: u16,
    secure: u16,
    heads: Arc<Mutex<Vec<String>>>,
) {
    loop {
        let mut client = BufReader::new(listener.accept().await.unwrap().0);
        let heads = heads.clone();
        tokio::spawn(async move {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await? > 0 {}
            let is_tunnel = head.starts_with("CONNECT");
            let mut server =
                TcpStream::connect(("127.0.0.1", if is_tunnel { secure } else { plain })).await?;
            heads.lock().push(head.clone());
            match is_tunnel {
                true => client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?,
                false => server.write_all(head.as_bytes()).await?,
            }
            tokio::io::copy_bidirectional(&mut client, &mut server).await
        });
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn environment_proxy_forwards_http_and_tunnels_https() {
    let mut environment = TestEnvironment::new("").await;
    let mock = HttpFixture::start(&environment, "mock", 0, "");
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let secure =
        start_tls_proxy(&environment, mock.port).await.rsplit(':').next().unwrap().parse().unwrap();
    let url = format!("http://ada:pass@{}", listener.local_addr().unwrap());
    let heads = Arc::default();
    tokio::spawn(run_mock_proxy(listener, mock.port, secure, Arc::clone(&heads)));
    for (name, value) in [("HTTP_PROXY", &*url), ("HTTPS_PROXY", &url), ("NO_PROXY", "localhost")] {
        environment.set_env(name, value);
    }
    // The port is closed, so a successful call must have used the proxy.
    let closed_port = reserve_port();
    let closed_address = closed_port.address;
    environment.write_config(&format!(
        "[servers.plain]\nurl = 'http://{closed_address}/mcp'\n[servers.secure]\nurl = 'https://{closed_address}/mcp'\nca_file = 'ca.pem'"
    ));
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    for (tool, start) in [
        ("plain__echo", format!("POST http://{closed_address}/mcp ")),
        ("secure__echo", format!("CONNECT {closed_address} ")),
    ] {
        assert_eq!(client.call_tool_text(tool, json!({ "text": "hi" })).await, "hi");
        assert!(
            heads
                .lock()
                .iter()
                .any(|head| head.starts_with(&start) && head.contains("Basic YWRhOnBhc3M="))
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn http2_refused_stream_is_retried_but_interrupted_stream_is_not() {
    let environment = TestEnvironment::new("").await;
    let mock = HttpFixture::start(&environment, "mock", 0, "");
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    environment.write_config(&format!(
        "[servers.mock]\nurl = 'https://{}'\nca_file = 'ca.pem'",
        listener.local_addr().unwrap()
    ));
    let acceptor = create_tls_acceptor(&environment, "h2");
    let port = mock.port;
    let has_failed = Arc::new(AtomicBool::new(false));
    // It resets every second call's stream, with the error code in the call's `label`.
    let service = service_fn(move |request: http::Request<Incoming>| {
        let (head, body) = request.into_parts();
        let has_failed = has_failed.clone();
        async move {
            let body = body.collect().await.unwrap().to_bytes();
            let message: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
            match message["params"]["arguments"]["label"].as_str() {
                Some(code) if !has_failed.fetch_not(Relaxed) => {
                    Err(h2::Error::from(h2::Reason::from(code.parse::<u32>().unwrap())))
                }
                _ => Ok(forward_request(port, head.method, head.headers, body).await),
            }
        }
    });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let stream = TokioIo::new(acceptor.accept(stream).await.unwrap());
            tokio::spawn(
                http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service.clone()),
            );
        }
    });
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let failing = |reason: h2::Reason| json!({ "label": u32::from(reason).to_string() });
    assert_eq!(
        client.call_tool_text("mock__count", failing(h2::Reason::REFUSED_STREAM)).await,
        "1"
    );
    assert_contains(
        get_result_text(
            &client.call_via_router("mock__count", failing(h2::Reason::INTERNAL_ERROR)).await,
        ),
        "outcome is unknown",
    );
    assert_eq!(environment.read_events("mock", "call count").len(), 1);
}
