//! The TLS configuration of every HTTP client.

use std::{io, path::Path, sync::Arc};

use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, pem::PemObject},
};
use rustls_platform_verifier::Verifier;

/// The message is a predicate, to follow the name of the setting or file.
#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    #[error("cannot be read: {0}")]
    Unreadable(io::Error),
    #[error("holds no certificate in PEM form")]
    NoCertificate,
}

/// An HTTP client could not be created.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("its `ca_file` {0}")]
    CaFile(CertificateError),
    #[error("TLS could not be configured: {0}")]
    Tls(rustls::Error),
    #[error("the HTTP client could not be created: {0}")]
    Builder(String),
}

pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, CertificateError> {
    let pem = std::fs::read(path).map_err(CertificateError::Unreadable)?;
    match CertificateDer::pem_slice_iter(&pem).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(CertificateError::NoCertificate),
    }
}

/// The system's certificate authorities, plus those of an optional CA file.
#[derive(Clone, Default)]
pub(crate) struct TrustedRoots {
    extra_certificates: Vec<CertificateDer<'static>>,
}

pub(crate) struct TlsConfigs {
    /// Offers HTTP/2 and HTTP/1.1 by ALPN.
    pub http2: ClientConfig,
    /// Offers no protocol, for proxy tunnels and upgrades, which require HTTP/1.1.
    pub http1_only: ClientConfig,
}

impl TrustedRoots {
    pub fn load(ca_file: Option<&Path>) -> Result<Self, ClientError> {
        let certificates = ca_file.map(read_certificates).transpose();
        Ok(Self {
            extra_certificates: certificates.map_err(ClientError::CaFile)?.unwrap_or_default(),
        })
    }

    /// Blocks while it reads the system's certificate authorities.
    pub fn into_tls_configs(self) -> Result<TlsConfigs, ClientError> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier = Verifier::new_with_extra_roots(self.extra_certificates, provider.clone())
            .map_err(ClientError::Tls)?;
        let http1_only = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(ClientError::Tls)?
            // rustls requires `dangerous` for any verifier from another crate.
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        let mut http2 = http1_only.clone();
        http2.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
        Ok(TlsConfigs { http2, http1_only })
    }
}
