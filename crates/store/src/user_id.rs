//! The key by which every feature's rows refer to a user.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A user's immutable id. Tasks and instance directories refer to it, never to the name.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct UserId(Arc<str>);

impl UserId {
    /// The user of the admin key, and the only user when authentication is off.
    pub const ADMIN: &str = "admin";

    pub fn new_admin() -> Self {
        Self::from(Self::ADMIN)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for UserId {
    fn from(id: &str) -> Self {
        Self(id.into())
    }
}
