//! An audit log entry, in its stored and exported form.

use std::{borrow::Cow, net::IpAddr, sync::Arc};

use gateway_base::time::get_unix_time_ms;
use serde::{Deserialize, Serialize};

use crate::AuditOutcome;

type EntryText<'a> = Cow<'a, str>;

/// The authenticated user to whom an entry is attributed.
pub trait AuditActor {
    fn get_user_name(&self) -> &str;
    fn get_key_id(&self) -> &str;
}

impl<T: AuditActor> AuditActor for Arc<T> {
    fn get_user_name(&self) -> &str {
        T::get_user_name(self)
    }

    fn get_key_id(&self) -> &str {
        T::get_key_id(self)
    }
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

/// Empty and zero fields are not serialized. docs/audit.md describes the fields.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct AuditEntry<'a> {
    pub at: i64,
    pub event: EntryText<'a>,
    pub outcome: AuditOutcome,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub user: EntryText<'a>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub key: EntryText<'a>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub client: EntryText<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub server: EntryText<'a>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub target: EntryText<'a>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub task: EntryText<'a>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub script: EntryText<'a>,
    #[serde(skip_serializing_if = "is_zero")]
    pub micros: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub bytes_in: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub bytes_out: u64,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub detail: EntryText<'a>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub arguments: EntryText<'a>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub result: EntryText<'a>,
}

impl<'a> AuditEntry<'a> {
    pub fn new(event: &'a str, outcome: AuditOutcome) -> Self {
        Self { at: get_unix_time_ms(), event: event.into(), outcome, ..Self::default() }
    }

    pub fn with_actor(self, actor: &'a impl AuditActor, address: Option<IpAddr>) -> Self {
        Self { user: actor.get_user_name().into(), key: actor.get_key_id().into(), address, ..self }
    }

    pub fn with_target(self, target: impl Into<EntryText<'a>>) -> Self {
        Self { target: target.into(), ..self }
    }

    pub fn with_detail(self, detail: impl Into<EntryText<'a>>) -> Self {
        Self { detail: detail.into(), ..self }
    }
}
