use std::time::Duration;

use gateway_protocol::{MAX_RESPONSE_DEPTH, Message, call::CallError};
use tokio::sync::mpsc;

use super::*;
use crate::multiplexer::{MessageWriter, Multiplexer};

struct ChannelWriter(mpsc::UnboundedSender<Value>);

impl MessageWriter for ChannelWriter {
    fn write_message(&self, message: String, _: Duration) -> impl Future<Output = ()> + Send {
        self.0.send(serde_json::from_str(&message).unwrap()).unwrap();
        std::future::ready(())
    }
}

fn create_multiplexer() -> (Multiplexer<ChannelWriter>, mpsc::UnboundedReceiver<Value>) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (Multiplexer::new(ChannelWriter(sender), create_handler()), receiver)
}

async fn dispatch_json(multiplexer: &Multiplexer<ChannelWriter>, message: Value) {
    let message = Message::parse(message.to_string().into(), MAX_RESPONSE_DEPTH);
    assert_eq!(multiplexer.dispatch_message(message, None).await, None);
}

#[tokio::test]
async fn responses_are_matched_by_id_in_any_order() {
    let (multiplexer, _written) = create_multiplexer();
    let responses =
        [1, 2, 3].map(|id| (id, multiplexer.register_request(&build_request(id, "m")).unwrap()));
    // 9 is unknown, and the second 3 is a duplicate.
    for id in [3, 9, 1, 3, 2] {
        dispatch_json(&multiplexer, build_response(id)).await;
    }
    for (id, response) in responses {
        assert_eq!(response.wait_for_result().await, Ok(build_result(id)));
    }
}

#[tokio::test]
async fn drop_cancels_only_pending_cancellable_request() {
    let (multiplexer, mut written) = create_multiplexer();
    let completed = multiplexer.register_request(&build_request(1, "tools/call")).unwrap();
    dispatch_json(&multiplexer, build_response(1)).await;
    drop(completed);
    for (id, method) in [(2, "initialize"), (3, "server/discover"), (4, "tools/call")] {
        drop(multiplexer.register_request(&build_request(id, method)));
    }
    drop(multiplexer);
    assert_eq!(written.recv().await, Some(build_cancellation(4)));
    assert_eq!(written.recv().await, None);
}

#[tokio::test]
async fn close_fails_pending_request_as_unknown_and_new_request_as_not_run() {
    let (multiplexer, _written) = create_multiplexer();
    let pending = multiplexer.register_request(&build_request(1, "m")).unwrap();
    multiplexer.close("closed".into());
    assert_eq!(pending.wait_for_result().await, Err(CallError::Unknown("closed".into())));
    let error = multiplexer.register_request(&build_request(2, "m")).err();
    assert_eq!(error, Some(CallError::NotRun("closed".into())));
}

#[tokio::test]
async fn server_requests_receive_immediate_and_deferred_responses() {
    let (multiplexer, mut written) = create_multiplexer();
    for method in ["ping", "roots/list"] {
        dispatch_json(&multiplexer, json!({ "jsonrpc": "2.0", "id": method, "method": method }))
            .await;
        let expected = json!({ "jsonrpc": "2.0", "id": method, "result": {} });
        assert_eq!(written.recv().await, Some(expected));
    }
}

#[tokio::test]
async fn invalid_server_request_does_not_complete_pending_request_with_same_id() {
    let (multiplexer, mut written) = create_multiplexer();
    let pending = multiplexer.register_request(&build_request(1, "m")).unwrap();
    let invalid_request = json!({ "jsonrpc": "2.0", "id": 1, "method": "ping", "params": 5 });
    dispatch_json(&multiplexer, invalid_request).await;
    assert!(written.recv().await.unwrap()["error"].is_object());
    dispatch_json(&multiplexer, build_response(1)).await;
    assert_eq!(pending.wait_for_result().await, Ok(build_result(1)));
}

#[tokio::test]
async fn response_without_result_fails_request_as_unknown() {
    let (multiplexer, _written) = create_multiplexer();
    let pending = multiplexer.register_request(&build_request(1, "m")).unwrap();
    dispatch_json(&multiplexer, json!({ "jsonrpc": "2.0", "id": 1 })).await;
    assert!(matches!(pending.wait_for_result().await, Err(CallError::Unknown(_))));
}
