//! Why a server could not be started or read.

use std::fmt;

/// The cause of a server's failure, and the last lines that its process wrote to stderr.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServerFailure {
    pub cause: String,
    /// Absent if the server has no process, or the process wrote nothing.
    pub stderr_tail: Option<String>,
}

impl From<String> for ServerFailure {
    fn from(cause: String) -> Self {
        Self { cause, stderr_tail: None }
    }
}

impl fmt::Display for ServerFailure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.cause)?;
        match &self.stderr_tail {
            Some(stderr_tail) => write!(formatter, ". The end of its stderr:\n{stderr_tail}"),
            None => Ok(()),
        }
    }
}
