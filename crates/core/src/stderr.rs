//! The last lines of a server's stderr. The pipe is always drained, because a full one blocks.

use std::{collections::VecDeque, sync::Arc};

use futures_util::StreamExt;
use gateway_base::time::get_unix_time_ms;
use gateway_protocol::framing::{Frame, LineCodec};
use parking_lot::Mutex;
use tokio::process::ChildStderr;
use tokio_util::codec::FramedRead;

use crate::server::ServerConfig;

const MAX_TAIL_LINES: usize = 20;
const MAX_LINE_CHARS: usize = 400;
const MAX_LINE_BYTES: usize = 64 << 10;

/// Each line with its Unix time in milliseconds.
#[derive(Default)]
pub struct StderrTail(Mutex<VecDeque<(i64, String)>>);

impl StderrTail {
    pub(crate) async fn drain_pipe(self: Arc<Self>, pipe: ChildStderr, server: Arc<ServerConfig>) {
        self.0.lock().clear();
        let mut frames = FramedRead::new(pipe, LineCodec::new(MAX_LINE_BYTES));
        while let Some(Ok(frame)) = frames.next().await {
            let line = match frame {
                Frame::Line(bytes) => sanitize_for_log(&server, &bytes),
                Frame::TooLong { .. } => "[a line of over 64 KiB]".into(),
            };
            tracing::debug!(server = server.name, line, "stderr");
            self.push_line(line);
        }
    }

    pub(crate) fn push_line(&self, line: String) {
        let mut lines = self.0.lock();
        if lines.len() == MAX_TAIL_LINES {
            lines.pop_front();
        }
        lines.push_back((get_unix_time_ms(), line));
    }

    /// Adds the kept lines to an account of what went wrong.
    pub fn format_error(&self, cause: &str) -> String {
        let lines: Vec<_> = self.get_lines().into_iter().map(|(_, line)| line).collect();
        if lines.is_empty() {
            cause.into()
        } else {
            format!("{cause}. The end of its stderr:\n{}", lines.join("\n"))
        }
    }

    pub fn get_lines(&self) -> Vec<(i64, String)> {
        self.0.lock().iter().cloned().collect()
    }
}

/// Redacts and truncates text from a server, and replaces its control characters.
pub(crate) fn sanitize_for_log(server: &ServerConfig, bytes: &[u8]) -> String {
    let text = server.redactor.redact_diagnostic(&String::from_utf8_lossy(bytes));
    text.trim_end()
        .chars()
        .take(MAX_LINE_CHARS)
        .map(|character| if character.is_control() { ' ' } else { character })
        .collect()
}
