//! The signed header on a request that one replica forwards to another.

use std::net::IpAddr;

use http::{HeaderMap, HeaderName};

use crate::TokenSigner;

/// The header name is also the signing context.
pub const FORWARDING_TOKEN_HEADER: HeaderName = HeaderName::from_static("gateway-passed-on");
const FORWARDING_TOKEN_TTL_MS: i64 = 300_000;

pub struct ForwardingToken {
    /// The replica that the request is addressed to.
    pub process_id: String,
    pub client_address: IpAddr,
}

impl ForwardingToken {
    /// Returns `None` if the header is absent, invalid or expired.
    pub fn from_headers(signer: &TokenSigner, headers: &HeaderMap) -> Option<Self> {
        let token = headers.get(FORWARDING_TOKEN_HEADER)?.to_str().ok()?;
        let (process_id, client_address) =
            signer.verify_with_expiry(FORWARDING_TOKEN_HEADER.as_str(), token)?;
        Some(Self { process_id, client_address })
    }

    pub fn to_header_value(&self, signer: &TokenSigner) -> String {
        let payload = (&self.process_id, self.client_address);
        signer.sign_with_ttl(FORWARDING_TOKEN_TTL_MS, FORWARDING_TOKEN_HEADER.as_str(), &payload)
    }
}
