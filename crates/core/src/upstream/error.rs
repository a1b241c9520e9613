//! The errors of opening a connection.

use gateway_base::time::Millis;
use gateway_transport::STOPPED_CAUSE;

use crate::{server::ServerFailure, stderr::StderrTail};

/// The error of [`super::Connection::open`]. `Display` includes the stderr tail.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{}", self.to_failure())]
pub enum OpenError {
    /// The handshake did not complete within `timeout`.
    TimedOut { timeout: Millis, stderr_tail: Option<String> },
    /// The caller cancelled the start.
    Stopped,
    /// The transport could not be opened, the process exited, or the handshake was rejected.
    Failed(ServerFailure),
}

impl OpenError {
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::TimedOut { .. })
    }

    pub fn to_failure(&self) -> ServerFailure {
        match self {
            Self::TimedOut { timeout, stderr_tail } => ServerFailure {
                cause: format!("it did not answer within {timeout}"),
                stderr_tail: stderr_tail.clone(),
            },
            Self::Stopped => STOPPED_CAUSE.to_owned().into(),
            Self::Failed(failure) => failure.clone(),
        }
    }
}

pub(super) fn read_stderr_tail(stderr: &StderrTail) -> Option<String> {
    let lines: Vec<_> = stderr.get_lines().into_iter().map(|(_, line)| line).collect();
    (!lines.is_empty()).then(|| lines.join("\n"))
}
