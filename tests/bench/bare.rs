//! A relay that only rewrites the request id: a lower bound for the cost of small calls.

use std::{
    collections::HashMap,
    process::Stdio,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use axum::{
    Router,
    body::Bytes,
    extract::{DefaultBodyLimit, State},
    response::{IntoResponse, Response},
    routing::post,
    serve::ListenerExt,
};
use http::{HeaderMap, HeaderName, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    sync::{mpsc, oneshot},
};

const SESSION_HEADER: HeaderName = HeaderName::from_static("mcp-session-id");

#[derive(Deserialize, Serialize)]
struct JsonRpcMessage<'a> {
    jsonrpc: &'a str,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    id: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    method: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    params: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<&'a RawValue>,
}

type PendingRequests = Arc<Mutex<HashMap<u64, oneshot::Sender<Bytes>>>>;

enum UpstreamTransport {
    Http(Box<Client<HttpConnector, Full<Bytes>>>, Uri),
    Stdio(mpsc::UnboundedSender<Vec<u8>>, PendingRequests),
}

#[derive(clap::Parser)]
pub struct RelayOptions {
    port: u16,
    /// The upstream's URL; without it, the relay starts the mock over stdio
    url: Option<Uri>,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run_relay(RelayOptions { port, url }: RelayOptions) {
    let upstream = url.map_or_else(start_child, |url| {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        UpstreamTransport::Http(Client::builder(TokioExecutor::new()).build(connector).into(), url)
    });
    let app = Router::new().route("/", post(relay_request)).layer(DefaultBodyLimit::disable());
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await.unwrap();
    let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap());
    axum::serve(listener, app.with_state(Arc::new(upstream))).await.unwrap();
}

fn start_child() -> UpstreamTransport {
    let mut command = tokio::process::Command::new(std::env::current_exe().unwrap());
    let child =
        command.arg("fixture").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.unwrap();
    let output = child.stdout.unwrap();
    let (queue, mut queued) = mpsc::unbounded_channel::<Vec<u8>>();
    let pending_requests = PendingRequests::default();
    tokio::spawn(async move {
        let mut lines = Vec::new();
        while queued.recv_many(&mut lines, 64).await > 0 {
            input.write_all(&std::mem::take(&mut lines).concat()).await.unwrap();
        }
    });
    let reader_requests = pending_requests.clone();
    tokio::spawn(async move {
        let mut lines = BufReader::with_capacity(64 << 10, output).lines();
        while let Some(line) = lines.next_line().await.unwrap() {
            let id =
                serde_json::from_str::<JsonRpcMessage>(&line).unwrap().id.unwrap().get().parse();
            let _ = reader_requests.lock().unwrap().remove(&id.unwrap()).unwrap().send(line.into());
        }
    });
    UpstreamTransport::Stdio(queue, pending_requests)
}

async fn relay_request(
    State(upstream): State<Arc<UpstreamTransport>>,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    let message: JsonRpcMessage = serde_json::from_slice(&body).unwrap();
    let Some(client_id) = message.id else { return StatusCode::ACCEPTED.into_response() };
    let id = NEXT_ID.fetch_add(1, Relaxed);
    let upstream_id = to_raw_value(&id).unwrap();
    let mut text =
        serde_json::to_vec(&JsonRpcMessage { id: Some(&upstream_id), ..message }).unwrap();
    let (reply, session) = match &*upstream {
        UpstreamTransport::Http(client, url) => {
            let mut request = Request::post(url).body(text.into()).unwrap();
            request
                .headers_mut()
                .extend(headers.get(SESSION_HEADER).map(|value| (SESSION_HEADER, value.clone())));
            let (mut head, body) = client.request(request).await.unwrap().into_parts();
            (body.collect().await.unwrap().to_bytes(), head.headers.remove(SESSION_HEADER))
        }
        UpstreamTransport::Stdio(queue, pending_requests) => {
            let (response_sender, reply) = oneshot::channel();
            pending_requests.lock().unwrap().insert(id, response_sender);
            text.push(b'\n');
            queue.send(text).unwrap();
            (reply.await.unwrap(), None)
        }
    };
    let reply = JsonRpcMessage { id: Some(client_id), ..serde_json::from_slice(&reply).unwrap() };
    let session = session.map(|id| [(SESSION_HEADER, id)]);
    let text = serde_json::to_vec(&reply).unwrap();
    (session, [("content-type", "application/json")], text).into_response()
}
