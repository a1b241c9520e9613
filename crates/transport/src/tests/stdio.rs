use futures_util::{FutureExt, future::BoxFuture};
use gateway_protocol::call::{CallError, CallResult};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream, Lines, duplex};

use super::*;
use crate::StdioSession;

fn create_session() -> Arc<StdioSession> {
    Arc::new(StdioSession::new("mock".into(), MAX_MESSAGE_BYTES, create_handler()))
}

/// Polls the request once, which enqueues it.
fn start_request(session: &StdioSession, id: u64) -> BoxFuture<'_, CallResult> {
    let mut response = session.send_request(build_request(id, "tools/call"));
    assert_eq!((&mut response).now_or_never(), None);
    response
}

/// Returns the server's end of its stdin.
fn start_write_loop(session: &Arc<StdioSession>) -> Lines<BufReader<DuplexStream>> {
    let (client_end, server_end) = duplex(4096);
    tokio::spawn(session.clone().run_write_loop(client_end));
    BufReader::new(server_end).lines()
}

async fn read_message(stdin: &mut Lines<BufReader<DuplexStream>>) -> Value {
    serde_json::from_str(&stdin.next_line().await.unwrap().unwrap()).unwrap()
}

#[tokio::test]
async fn invalid_and_oversized_lines_do_not_affect_other_requests() {
    let session = create_session();
    let oversized_request = start_request(&session, 1);
    let other_request = start_request(&session, 2);
    let (client_end, mut stdout) = duplex(64);
    tokio::spawn(session.clone().run_read_loop(client_end));

    let text = "x".repeat(MAX_MESSAGE_BYTES);
    let oversized = json!({ "jsonrpc": "2.0", "result": { "text": text }, "id": 1 });
    let output = format!("starting up\n{oversized}\n{}\n", build_response(2));
    stdout.write_all(output.as_bytes()).await.unwrap();

    assert!(matches!(oversized_request.await, Err(CallError::Unknown(_))));
    assert_eq!(other_request.await, Ok(build_result(2)));
}

#[tokio::test]
async fn dropped_request_is_withdrawn_if_queued_and_cancelled_if_written() {
    let session = create_session();
    drop(start_request(&session, 1));
    let written_request = start_request(&session, 2);
    let mut stdin = start_write_loop(&session);
    assert_eq!(read_message(&mut stdin).await["id"], 2);

    let _queued_request = start_request(&session, 3);
    drop(written_request);
    assert_eq!(read_message(&mut stdin).await, build_cancellation(2));
    assert_eq!(read_message(&mut stdin).await["id"], 3);
}

#[tokio::test]
async fn close_fails_written_request_as_unknown_and_unwritten_requests_as_not_run() {
    let session = create_session();
    let (client_end, server_end) = duplex(4096);
    let write_loop = tokio::spawn(session.clone().run_write_loop(client_end));
    let written_request = start_request(&session, 1);
    read_message(&mut BufReader::new(server_end).lines()).await;

    // The server's end is dropped now, so the next write fails.
    let failed_request = start_request(&session, 2);
    write_loop.await.unwrap();
    let queued_request = start_request(&session, 3);
    session.close("exited".into());

    assert_eq!(written_request.await, Err(CallError::Unknown("exited".into())));
    assert_eq!(failed_request.await, Err(CallError::NotRun("exited".into())));
    assert_eq!(queued_request.await, Err(CallError::NotRun("exited".into())));
}
