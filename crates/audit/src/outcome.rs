//! The values of an entry's `outcome`, and of a refused request's `detail`.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum AuditOutcome {
    Ok,
    /// The result has `isError`.
    ToolError,
    /// A JSON-RPC error.
    Error,
    NotRun,
    /// The call may or may not have run.
    #[default]
    Unknown,
    Cancelled,
    Refused,
    /// The call became a task, and a `task.end` entry has its final outcome.
    Task,
    /// Changed tools await approval.
    Held,
    /// Entries are missing from the log.
    Lost,
}

impl AuditOutcome {
    /// The stored value.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::ToolError => "tool_error",
            Self::Error => "error",
            Self::NotRun => "not_run",
            Self::Unknown => "unknown",
            Self::Cancelled => "cancelled",
            Self::Refused => "refused",
            Self::Task => "task",
            Self::Held => "held",
            Self::Lost => "lost",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RejectionReason {
    Forbidden,
    /// The target does not exist.
    Unknown,
    ForbiddenOrUnknown,
    /// The user's rate or concurrency limit is reached.
    Limit,
    /// The arguments are invalid.
    Invalid,
    /// A tool under `confirm` was called through a generic call tool.
    Confirm,
    /// A tool that is not read-only was called through `call_read_only`.
    NotReadOnly,
}

impl RejectionReason {
    /// The stored value.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Forbidden => "forbidden",
            Self::Unknown => "unknown",
            Self::ForbiddenOrUnknown => "forbidden_or_unknown",
            Self::Limit => "limit",
            Self::Invalid => "invalid",
            Self::Confirm => "confirm",
            Self::NotReadOnly => "not_read_only",
        }
    }
}
