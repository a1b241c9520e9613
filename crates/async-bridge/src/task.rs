//! A task's record, status and outcome.

use gateway_core::{CallError, CallResult, RawJson, RawObject, UserId};
use gateway_protocol::{MAX_RESPONSE_DEPTH, RpcError};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskStatus {
    Working,
    Completed,
    Failed,
    Cancelled,
}

impl TaskStatus {
    /// The value in the protocol and in the store.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Working => "working",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum TaskOutcome {
    Finished(CallResult),
    Cancelled,
}

impl TaskOutcome {
    pub fn get_status(&self) -> TaskStatus {
        match self {
            Self::Finished(Ok(_)) => TaskStatus::Completed,
            Self::Finished(Err(_)) => TaskStatus::Failed,
            Self::Cancelled => TaskStatus::Cancelled,
        }
    }

    pub fn is_tool_error(&self) -> bool {
        matches!(self, Self::Finished(Ok(result)) if result.is_true("isError"))
    }

    /// An object with one member, whose key names the kind.
    pub(crate) fn encode(&self) -> RawJson {
        let (kind, value) = match self {
            Self::Finished(Ok(result)) => ("result", result.to_json()),
            Self::Finished(Err(CallError::Rpc(RpcError(error)))) => ("error", error.clone()),
            Self::Finished(Err(CallError::NotRun(reason))) => ("not_run", reason.as_str().into()),
            Self::Finished(Err(CallError::Unknown(reason))) => ("unknown", reason.as_str().into()),
            Self::Cancelled => ("cancelled", true.into()),
        };
        RawObject::new().with_member(kind, value).into()
    }

    pub(crate) fn decode(text: String) -> Option<Self> {
        let stored = RawObject::parse(text, MAX_RESPONSE_DEPTH + 8).ok()?;
        let (kind, value) = stored.iter().next()?;
        Some(match kind {
            "result" => Self::Finished(Ok(value.as_object()?)),
            "error" => Self::Finished(Err(CallError::Rpc(RpcError(value.clone())))),
            "not_run" => Self::Finished(Err(CallError::NotRun(value.decode()?))),
            "unknown" => Self::Finished(Err(CallError::Unknown(value.decode()?))),
            "cancelled" => Self::Cancelled,
            _ => return None,
        })
    }
}

/// A task without its outcome, which may be large.
#[derive(Clone, Debug, PartialEq)]
pub struct TaskRecord {
    pub id: String,
    pub user: UserId,
    pub server: String,
    pub tool: String,
    pub status: TaskStatus,
    pub is_tool_error: bool,
    pub created_at: i64,
    pub updated_at: i64,
    pub expires_at: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TaskUsage {
    pub task_count: i64,
    pub bytes: i64,
}
