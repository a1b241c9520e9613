//! A TLS proxy for a plain server, with a private certificate authority.

use std::sync::Arc;

use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, rustls};

use super::TestEnvironment;

/// Creates an acceptor for 127.0.0.1, and writes the CA certificate to `ca.pem`.
pub fn create_tls_acceptor(environment: &TestEnvironment, protocol: &str) -> TlsAcceptor {
    let mut issuer = rcgen::CertificateParams::new([]).unwrap();
    issuer.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    issuer.distinguished_name.push(rcgen::DnType::CommonName, "Test authority");
    let issuer =
        rcgen::CertifiedIssuer::self_signed(issuer, rcgen::KeyPair::generate().unwrap()).unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let certificate = rcgen::CertificateParams::new(["127.0.0.1".into()])
        .unwrap()
        .signed_by(&key, &issuer)
        .unwrap();
    let mut tls = rustls::ServerConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    )
    .with_safe_default_protocol_versions()
    .unwrap()
    .with_no_client_auth()
    .with_single_cert(vec![certificate.into()], key.into())
    .unwrap();
    tls.alpn_protocols = vec![protocol.into()];
    std::fs::write(environment.resolve_path("ca.pem"), issuer.pem()).unwrap();
    TlsAcceptor::from(Arc::new(tls))
}

/// Starts a TLS proxy for `port`, and returns its URL.
pub async fn start_tls_proxy(environment: &TestEnvironment, port: u16) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let acceptor = create_tls_acceptor(environment, "http/1.1");
    let url = format!("https://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let accepted = acceptor.accept(stream);
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(
                    &mut accepted.await?,
                    &mut TcpStream::connect(("127.0.0.1", port)).await?,
                )
                .await
            });
        }
    });
    url
}
