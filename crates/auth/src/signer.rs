//! Stateless tokens: values that the gateway signs and later verifies, instead of storing them.

use gateway_base::{Secret, time::get_unix_time_ms};
use rmcp::model::{RequestStateCodec, SealOptions};
use serde::{Serialize, de::DeserializeOwned};

#[derive(Debug, thiserror::Error)]
#[error("the stored signing key is invalid: {0}")]
pub struct SigningKeyError(String);

/// Tokens are authenticated, not encrypted.
#[derive(Clone)]
pub struct TokenSigner(RequestStateCodec);

impl TokenSigner {
    pub fn new(key: &Secret) -> Result<Self, SigningKeyError> {
        RequestStateCodec::try_new(key.expose())
            .map(Self)
            .map_err(|error| SigningKeyError(error.to_string()))
    }

    /// The token verifies only with the same `context`.
    pub fn sign(&self, context: &str, value: &impl Serialize) -> String {
        let payload = serde_json::to_vec(value).expect("token payloads serialize to JSON");
        self.0.seal_with(&payload, &SealOptions::new().associated_data(context.as_bytes()))
    }

    pub fn verify<T: DeserializeOwned>(&self, context: &str, token: &str) -> Option<T> {
        let payload = self.0.open_with(token, context.as_bytes()).ok()?;
        serde_json::from_slice(&payload).ok()
    }

    pub fn sign_with_ttl(&self, ttl_ms: i64, context: &str, value: &impl Serialize) -> String {
        self.sign(context, &(get_unix_time_ms() + ttl_ms, value))
    }

    /// Verifies a token from [`Self::sign_with_ttl`]. Returns `None` after its expiry.
    pub fn verify_with_expiry<T: DeserializeOwned>(&self, context: &str, token: &str) -> Option<T> {
        let (expires_at, value): (i64, T) = self.verify(context, token)?;
        (expires_at > get_unix_time_ms()).then_some(value)
    }
}
