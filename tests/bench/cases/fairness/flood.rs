//! Sends one load from many connections. It has its own thread, so that it does not delay the
//! probes inside the benchmark.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use bytes::{Buf, Bytes};
use http::{HeaderMap, Request};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::handshake;
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, sync::oneshot};

use super::loads::{COUNTER_PLACEHOLDER, Load};
use crate::harness::{Client, ClientEndpoint};

const MIN_RESPONSE_COUNT: usize = 4;
const START_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Flood {
    started_at: Instant,
    stop_sender: oneshot::Sender<()>,
    thread: JoinHandle<()>,
    sender: Arc<RequestSender>,
}

struct RequestSender {
    load: Load,
    port: u16,
    headers: HeaderMap,
    /// The body before and after the counter, if it has one.
    body_prefix: Bytes,
    body_suffix: Option<Bytes>,
    request_count: AtomicUsize,
    response_count: AtomicUsize,
    max_response_bytes: AtomicUsize,
}

/// Shows that a load was served, and not only rejected.
pub struct FloodStats {
    /// Those with status 200 or 202.
    pub response_count: usize,
    pub max_response_bytes: usize,
}

impl Flood {
    pub async fn start(load: Load, endpoint: ClientEndpoint) -> Self {
        let mut client = Client::connect(&endpoint).await;
        let body = load.build_body(&mut client).await;
        let (prefix, suffix) = match body.split_once(COUNTER_PLACEHOLDER) {
            Some((prefix, suffix)) => (prefix, Some(suffix)),
            None => (body.as_str(), None),
        };
        let sender = Arc::new(RequestSender {
            headers: load.build_headers(client.get_headers()),
            load,
            port: endpoint.port,
            body_prefix: prefix.to_owned().into(),
            body_suffix: suffix.map(|suffix| suffix.to_owned().into()),
            request_count: AtomicUsize::new(0),
            response_count: AtomicUsize::new(0),
            max_response_bytes: AtomicUsize::new(0),
        });
        let (stop_sender, stop_receiver) = oneshot::channel();
        let thread_sender = sender.clone();
        let thread = thread::spawn(move || run_connections(thread_sender, stop_receiver));
        Self { started_at: Instant::now(), stop_sender, thread, sender }
    }

    /// The mock needs seconds for its first large responses.
    pub fn is_starting(&self) -> bool {
        self.sender.response_count.load(Relaxed) < MIN_RESPONSE_COUNT
            && self.started_at.elapsed() < START_TIMEOUT
    }

    pub fn stop(self) -> FloodStats {
        self.stop_sender.send(()).unwrap();
        self.thread.join().unwrap();
        FloodStats {
            response_count: self.sender.response_count.load(Relaxed),
            max_response_bytes: self.sender.max_response_bytes.load(Relaxed),
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn run_connections(sender: Arc<RequestSender>, stop_receiver: oneshot::Receiver<()>) {
    for _ in 0..sender.load.connection_count {
        tokio::spawn(sender.clone().send_until_closed());
        tokio::task::yield_now().await;
    }
    stop_receiver.await.unwrap();
}

impl RequestSender {
    async fn send_until_closed(self: Arc<Self>) -> anyhow::Result<!> {
        let stream = TcpStream::connect(("127.0.0.1", self.port)).await?;
        let (mut sender, connection) = handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        loop {
            let counter = self.request_count.fetch_add(1, Relaxed).to_string();
            let counter = self.body_suffix.as_ref().map_or_default(|_| Bytes::from(counter));
            let suffix = self.body_suffix.clone().unwrap_or_default();
            let body = Full::new(self.body_prefix.clone().chain(counter).chain(suffix));
            let mut request = Request::post(self.load.path).body(body)?;
            request.headers_mut().clone_from(&self.headers);
            sender.ready().await?;
            let mut response = sender.send_request(request).await?;
            self.response_count.fetch_add(response.status().is_success().into(), Relaxed);
            if !self.load.reads_responses {
                std::future::pending::<()>().await;
            }
            let mut response_bytes = 0;
            while let Some(frame) = response.frame().await.transpose()? {
                response_bytes += frame.data_ref().map_or(0, Bytes::len);
                self.max_response_bytes.fetch_max(response_bytes, Relaxed);
            }
        }
    }
}
