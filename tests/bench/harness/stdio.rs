//! Many clients' requests over one process's standard input and output.

use std::{
    collections::HashMap,
    process::Child,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{ChildStdin, ChildStdout},
    sync::oneshot,
};

pub struct StdioConnection {
    input: tokio::sync::Mutex<ChildStdin>,
    pending_requests: Arc<Mutex<HashMap<u64, oneshot::Sender<Bytes>>>>,
}

#[derive(serde::Deserialize)]
struct MessageEnvelope {
    id: Option<u64>,
}

impl StdioConnection {
    pub fn from_child(child: &mut Child) -> Arc<Self> {
        let input = ChildStdin::from_std(child.stdin.take().unwrap()).unwrap();
        let output = ChildStdout::from_std(child.stdout.take().unwrap()).unwrap();
        let pipe = Arc::new(Self { input: input.into(), pending_requests: Arc::default() });
        let mut lines = BufReader::new(output).lines();
        let waiting = pipe.pending_requests.clone();
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                if let MessageEnvelope { id: Some(id) } = serde_json::from_str(&line).unwrap() {
                    let _ = waiting.lock().unwrap().remove(&id).unwrap().send(line.into());
                }
            }
        });
        pipe
    }

    /// For a notification, which has no `id`, returns an empty response.
    pub async fn send_message(&self, id: Option<u64>, message: &[&[u8]]) -> Bytes {
        let (response_sender, reply) = oneshot::channel();
        self.pending_requests.lock().unwrap().extend(id.zip(Some(response_sender)));
        let line = [message, &[b"\n"]].concat().concat();
        self.input.lock().await.write_all(&line).await.unwrap();
        reply.await.unwrap_or_default()
    }
}
