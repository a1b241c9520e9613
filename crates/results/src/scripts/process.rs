//! The gateway's end of an engine process. Dropping it kills the process.

use std::io;

use bytes::Bytes;
use futures_util::StreamExt;
use gateway_base::run_blocking;
use gateway_protocol::framing::{Frame, LineCodec};
use gateway_sandbox::worker;
use tokio::{
    io::AsyncWriteExt,
    process::{Child, ChildStdin, ChildStdout},
};
use tokio_util::codec::FramedRead;

use super::messages::{ENGINE_PROCESS_NAME, EngineConfig};

pub struct EngineProcess {
    child: Child,
    stdin: ChildStdin,
    stdout: FramedRead<ChildStdout, LineCodec>,
    /// The part of a line that the engine has yet to read.
    unwritten_input: Bytes,
}

pub enum EngineEvent {
    Frame(Frame),
    InputWritten,
    OutputClosed,
}

impl EngineProcess {
    pub async fn spawn(config: EngineConfig, max_message_bytes: usize) -> io::Result<Self> {
        run_blocking(move || {
            let mut child = worker::spawn_worker(ENGINE_PROCESS_NAME)?;
            let stdin = child.stdin.take().expect("stdin is a pipe");
            let stdout = child.stdout.take().expect("stdout is a pipe");
            let stdout = FramedRead::new(stdout, LineCodec::new(max_message_bytes));
            Ok(Self { child, stdin, stdout, unwritten_input: config.to_line() })
        })
        .await
    }

    pub fn is_ready_for_input(&self) -> bool {
        self.unwritten_input.is_empty()
    }

    /// Requires [`Self::is_ready_for_input`]. [`Self::wait_for_event`] writes the line.
    pub fn set_input(&mut self, line: Bytes) {
        debug_assert!(self.is_ready_for_input());
        self.unwritten_input = line;
    }

    /// Cancel safe.
    pub async fn wait_for_event(&mut self) -> EngineEvent {
        let has_input = !self.unwritten_input.is_empty();
        tokio::select! {
            biased;
            // After a write error the engine has exited, and its last messages remain to be read.
            _ = self.stdin.write_all_buf(&mut self.unwritten_input), if has_input => {
                self.unwritten_input = Bytes::new();
                EngineEvent::InputWritten
            }
            frame = self.stdout.next() => match frame {
                Some(Ok(frame)) => EngineEvent::Frame(frame),
                _ => EngineEvent::OutputClosed,
            },
        }
    }

    pub async fn wait_for_exit(&mut self) -> io::Result<std::process::ExitStatus> {
        self.child.wait().await
    }
}
