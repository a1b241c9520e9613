//! Opens the connections of a pool: direct or through a proxy, with or without TLS.

use std::{
    error::Error,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::BoxFuture;
use gateway_base::run_blocking;
use http::{HeaderValue, Uri, uri::Scheme};
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_rustls::HttpsConnector;
use hyper_util::client::{
    legacy::connect::{Connected, Connection, HttpConnector, proxy::Tunnel},
    proxy::matcher::Matcher,
};
use tokio::sync::OnceCell;
use tower_service::Service;

use crate::tls::{TlsConfigs, TrustedRoots};

/// An unreachable peer is detected after four intervals.
const TCP_KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);

type IoPoll<T> = Poll<io::Result<T>>;
type BoxError = Box<dyn Error + Send + Sync>;

/// The pool clones it for each request.
#[derive(Clone)]
pub struct EndpointConnector(Arc<ConnectorSettings>);

struct ConnectorSettings {
    tcp: HttpConnector,
    proxies: Matcher,
    trusted_roots: TrustedRoots,
    /// Created on first use, since the system's certificate authorities take 2 MiB.
    tls_configs: OnceCell<TlsConfigs>,
}

impl EndpointConnector {
    pub fn new(trusted_roots: TrustedRoots) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(TCP_KEEPALIVE_INTERVAL));
        tcp.set_keepalive_interval(Some(TCP_KEEPALIVE_INTERVAL));
        tcp.set_keepalive_retries(Some(3));
        #[cfg(target_os = "linux")]
        tcp.set_tcp_user_timeout(Some(TCP_KEEPALIVE_INTERVAL * 4));
        // reqwest creates its matcher with the same call, so both select the same proxy.
        let proxies = Matcher::from_system();
        Self(Arc::new(ConnectorSettings {
            tcp,
            proxies,
            trusted_roots,
            tls_configs: OnceCell::new(),
        }))
    }

    /// Returns `None` for HTTPS, where the header would pass through the tunnel to the server.
    pub fn get_proxy_authorization(&self, uri: &Uri) -> Option<HeaderValue> {
        self.0.proxies.intercept(uri).filter(|_| is_plain_http(uri))?.basic_auth().cloned()
    }

    async fn connect(self, uri: Uri) -> Result<Socket, BoxError> {
        let ConnectorSettings { tcp, proxies, trusted_roots, tls_configs } = &*self.0;
        let proxy = proxies.intercept(&uri);
        let first_hop = proxy.as_ref().map_or(&uri, |proxy| proxy.uri());
        if is_plain_http(&uri) && is_plain_http(first_hop) {
            return Ok(Socket::new(tcp.clone().call(first_hop.clone()).await?, proxy.is_some()));
        }
        let trusted_roots = trusted_roots.clone();
        let tls_configs = tls_configs
            .get_or_try_init(|| run_blocking(|| trusted_roots.into_tls_configs()))
            .await?;
        let Some(proxy) = proxy else {
            let mut connector = HttpsConnector::from((tcp.clone(), tls_configs.http2.clone()));
            return Ok(Socket::new(connector.call(uri).await?, false));
        };
        let mut proxy_connector =
            HttpsConnector::from((tcp.clone(), tls_configs.http1_only.clone()));
        if is_plain_http(&uri) {
            return Ok(Socket::new(proxy_connector.call(proxy.uri().clone()).await?, true));
        }
        let mut tunnel = Tunnel::new(proxy.uri().clone(), proxy_connector);
        if let Some(credentials) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        let mut connector = HttpsConnector::from((tunnel, tls_configs.http2.clone()));
        Ok(Socket::new(connector.call(uri).await?, false))
    }
}

fn is_plain_http(uri: &Uri) -> bool {
    uri.scheme() == Some(&Scheme::HTTP)
}

impl Service<Uri> for EndpointConnector {
    type Response = Socket;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Socket, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        Box::pin(self.clone().connect(uri))
    }
}

trait ConnectionStream: Read + Write + Connection + Send + Unpin {}
impl<T: Read + Write + Connection + Send + Unpin> ConnectionStream for T {}

/// A TCP stream, a TLS stream or a TLS stream in a proxy tunnel.
pub struct Socket {
    stream: Box<dyn ConnectionStream>,
    is_proxied: bool,
}

impl Socket {
    fn new(stream: impl ConnectionStream + 'static, is_proxied: bool) -> Self {
        Self { stream: Box::new(stream), is_proxied }
    }
}

impl Connection for Socket {
    fn connected(&self) -> Connected {
        self.stream.connected().proxy(self.is_proxied)
    }
}

impl Read for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> IoPoll<()> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl Write for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> IoPoll<usize> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> IoPoll<usize> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> IoPoll<()> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> IoPoll<()> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
