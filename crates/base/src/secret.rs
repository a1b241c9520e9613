//! Text that must never be printed.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Replaces a secret in all output.
pub const REDACTION_PLACEHOLDER: &str = "[hidden]";

/// A setting that may hold a credential. It has no `Display`, and `Debug` hides it.
#[derive(Clone, Default, Deserialize, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(REDACTION_PLACEHOLDER)
    }
}
