//! Limits on the length of a client's parameters, other than payloads such as `arguments`.

use super::{RpcError, meta};
use crate::RawObject;

/// For a name or an id. All limits apply to the JSON text, with its quotes and escapes.
pub const MAX_NAME_BYTES: usize = 1 << 10;
/// For a URI, a cursor or a client's description of itself.
const MAX_TEXT_BYTES: usize = 64 << 10;

type MemberLimits<'a> = &'a [(&'a str, usize)];

const PARAM_LIMITS: MemberLimits = &[
    ("name", MAX_NAME_BYTES),
    ("taskId", MAX_NAME_BYTES),
    ("level", MAX_NAME_BYTES),
    ("protocolVersion", MAX_NAME_BYTES),
    ("uri", MAX_TEXT_BYTES),
    ("ref", MAX_TEXT_BYTES),
    ("cursor", MAX_TEXT_BYTES),
    ("requestState", MAX_TEXT_BYTES),
    ("task", MAX_TEXT_BYTES),
    ("capabilities", MAX_TEXT_BYTES),
];

const META_LIMITS: MemberLimits = &[
    (meta::PROTOCOL_VERSION, MAX_NAME_BYTES),
    (meta::LOG_LEVEL, MAX_NAME_BYTES),
    (meta::CLIENT_CAPABILITIES, MAX_TEXT_BYTES),
    ("progressToken", MAX_NAME_BYTES),
    ("traceparent", MAX_NAME_BYTES),
    ("tracestate", MAX_TEXT_BYTES),
];

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("`{key}` is longer than {max_bytes} bytes.")]
pub struct MemberTooLong {
    key: String,
    max_bytes: usize,
}

impl RawObject {
    /// Fails if the JSON text of a member is longer than the limit for its key.
    pub fn check_lengths(&self, limits: MemberLimits) -> Result<(), MemberTooLong> {
        for (key, value) in self.iter() {
            let length = value.as_text().len();
            if let Some((_, max_bytes)) =
                limits.iter().find(|(name, max_bytes)| length > *max_bytes && *name == key)
            {
                return Err(MemberTooLong { key: key.into(), max_bytes: *max_bytes });
            }
        }
        Ok(())
    }
}

impl From<MemberTooLong> for RpcError {
    fn from(error: MemberTooLong) -> Self {
        Self::invalid_params(error.to_string())
    }
}

pub(super) fn check_param_lengths(method: &str, params: &RawObject) -> Result<(), MemberTooLong> {
    if method.len() > MAX_NAME_BYTES {
        return Err(MemberTooLong { key: "method".into(), max_bytes: MAX_NAME_BYTES });
    }
    params.check_lengths(PARAM_LIMITS)?;
    // Most requests have a short `_meta`, which need not be opened again.
    let long_meta = params.get("_meta").filter(|meta| meta.as_text().len() > MAX_NAME_BYTES);
    long_meta.and_then(|meta| meta.as_object()).unwrap_or_default().check_lengths(META_LIMITS)
}
