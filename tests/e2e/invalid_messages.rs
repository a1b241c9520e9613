//! Oversized and invalid messages: only a response ends a request, in both directions.

use std::{convert::Infallible, sync::Arc};

use axum::{
    Router,
    extract::State,
    response::{IntoResponse, Response, Sse, sse::Event},
    routing::{get, post},
};
use futures_util::{StreamExt, stream};
use http::StatusCode;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
    sync::{mpsc, watch},
};

use crate::{
    input_requests::{
        build_accept_response, build_elicitation_request, build_input_call_params,
        build_input_capabilities,
    },
    support::*,
};

const MAX_MESSAGE_BYTES: usize = 100_000;

/// A legacy server whose tool `emit` sends `arguments.message`, with `$ID` replaced by the id of
/// the call. If the gateway responds to that message, the call ends with the text of the response.
#[derive(Default)]
struct ScriptedServer {
    /// The most recently opened stream.
    output: watch::Sender<Option<mpsc::UnboundedSender<String>>>,
}

impl ScriptedServer {
    fn open_output(&self) -> mpsc::UnboundedReceiver<String> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.output.send_replace(Some(sender));
        receiver
    }

    fn open_event_stream(&self, first_event: Event) -> Response {
        let mut receiver = self.open_output();
        let messages = stream::poll_fn(move |context| receiver.poll_recv(context));
        let events = messages.map(|message| Event::default().data(message));
        Sse::new(stream::iter([first_event]).chain(events).map(Ok::<_, Infallible>)).into_response()
    }

    fn handle_message(&self, text: &str) {
        if let Some(reply) = create_reply(text) {
            self.output.borrow().as_ref().unwrap().send(reply).unwrap();
        }
    }
}

fn create_reply(text: &str) -> Option<String> {
    let message: Value = serde_json::from_str(text).unwrap();
    let id = &message["id"];
    let respond = |result| json!({ "jsonrpc": "2.0", "id": id, "result": result }).to_string();
    let reply = match message["method"].as_str() {
        Some("initialize") => {
            respond(json!({ "protocolVersion": "2025-11-25", "capabilities": { "tools": {} } }))
        }
        Some("tools/list") => {
            respond(json!({ "tools": [{ "name": "emit", "inputSchema": { "type": "object" } }] }))
        }
        Some("tools/call") => {
            let template = message["params"]["arguments"]["message"].as_str().unwrap();
            let padding = "x".repeat(3 * MAX_MESSAGE_BYTES);
            template.replace("$ID", &id.to_string()).replace("$PADDING", &padding)
        }
        Some(_) => return None,
        None => respond(json!({ "content": [{ "type": "text", "text": text }] })),
    };
    Some(reply)
}

/// Returns the `[servers.<transport>]` table of a scripted server at `/http` or `/sse`.
async fn start_http_server(transport: &str) -> String {
    type ServerStateExtractor = State<Arc<ScriptedServer>>;
    let handle_streamable_post = async |State(server): ServerStateExtractor, body: String| {
        let message: Value = serde_json::from_str(&body).unwrap();
        let response = match message["method"].as_str() {
            Some("tools/call") => server.open_event_stream(Event::default().comment("open")),
            // A catalog refresh must not replace the stream of a running call.
            Some(_) => return create_reply(&body).unwrap_or_default().into_response(),
            None => StatusCode::ACCEPTED.into_response(),
        };
        server.handle_message(&body);
        response
    };
    let handle_sse_get = async |State(server): ServerStateExtractor| {
        server.open_event_stream(Event::default().event("endpoint").data("/sse"))
    };
    let handle_sse_post =
        async |State(server): ServerStateExtractor, body: String| server.handle_message(&body);
    let router = Router::new()
        .route("/http", post(handle_streamable_post))
        .route("/sse", get(handle_sse_get).post(handle_sse_post))
        .with_state(Arc::default());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, router).into_future());
    format!(
        "[servers.{transport}]\nurl = 'http://{address}/{transport}'\ntransport = '{transport}'\n"
    )
}

/// Returns the table of a child process that copies its stdio from and to a scripted server.
async fn start_stdio_server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        loop {
            let (reader, mut writer) = listener.accept().await.unwrap().0.into_split();
            let mut lines = BufReader::new(reader).lines();
            while let Ok(Some(line)) = lines.next_line().await {
                if let Some(message) = create_reply(&line) {
                    writer.write_all((message + "\n").as_bytes()).await.unwrap();
                }
            }
        }
    });
    let script = format!("exec 3<>/dev/tcp/127.0.0.1/{port}; cat <&3 & cat >&3; kill $!");
    format!("[servers.stdio]\ncommand = 'bash'\nargs = ['-c', '{script}']\n")
}

#[tokio::test(flavor = "multi_thread")]
async fn only_response_completes_call_on_each_transport() {
    let mut config = format!("max_message_bytes = {MAX_MESSAGE_BYTES}\n");
    for table in [
        start_stdio_server().await,
        start_http_server("http").await,
        start_http_server("sse").await,
    ] {
        config += &(table + "protocol = 'legacy'\n");
    }
    let mut environment = TestEnvironment::new(&config).await;
    environment.profile = "local";
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let requests = [
        (r#"{"jsonrpc":"2.0","id":$ID,"method":"a","params":{"a":"$PADDING"}}"#, -32600),
        (r#"{"params":{"a":"$PADDING"},"jsonrpc":"2.0","id":$ID,"method":"a"}"#, -32600),
        (r#"{"jsonrpc":"2.0","id":$ID,"a":"$PADDING","method":"a","b":"$PADDING"}"#, -32600),
        (r#"{"jsonrpc":"2.0","id":$ID,"method":"a","params":[]}"#, -32600),
        (r#"{"jsonrpc":"2.0","id":$ID,"params":{}}"#, -32600),
        (r#"[{"jsonrpc":"2.0","id":$ID,"method":7}]"#, -32600),
        (r#"{"method":"a","params":{"a":NaN},"jsonrpc":"2.0","id":$ID}"#, -32700),
    ];
    let responses = [
        (r#"{"result":{"a":"$PADDING"},"jsonrpc":"2.0","id":$ID}"#, "`max_message_bytes`"),
        (r#"{"jsonrpc":"2.0","id":$ID,"result":{"a":NaN}}"#, "invalid JSON"),
        (r#"{"jsonrpc":"2.0","id":$ID}"#, "needs `method`, `result` or `error`"),
    ];
    for server in ["stdio", "http", "sse"] {
        let tool = format!("{server}__emit");
        for (message, expected_code) in requests {
            let response = client.call_tool_text(&tool, json!({ "message": message })).await;
            let response: Value = serde_json::from_str(&response).unwrap();
            assert_eq!(response["error"]["code"], expected_code, "{server}: {message}");
        }
        for (message, expected_cause) in responses {
            let arguments = json!({ "name": format!("mcp__{tool}"), "arguments": { "message": message }, "sync": true });
            let result = client.call_tool("mcp__router__call_tool", arguments).await;
            assert_contains(get_result_text(&result), "outcome is unknown");
            assert_contains(get_result_text(&result), expected_cause);
        }
    }
}

#[tokio::test]
async fn invalid_request_and_invalid_response_from_http_client_are_distinguished() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "--fault library")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway
        .connect_client(ProtocolMode::Legacy)
        .await
        .with_capabilities(build_input_capabilities())
        .await;
    for is_response in [false, true] {
        let call = client.build_request(
            1,
            "tools/call",
            build_input_call_params("mock", build_elicitation_request("Who?")),
        );
        let mut stream = MessageStream::from_response(call.send().await.unwrap());
        let id = stream.next().await["id"].take();
        let payload_key = if is_response { "result" } else { "method" };
        let (status, body) = client
            .post_body(json!({ "jsonrpc": "2.0", "id": id, payload_key: 7 }).to_string())
            .await;
        let rejection: Value = serde_json::from_str(&body).unwrap();
        assert_eq!(status, 400);
        assert_eq!(rejection["id"], if is_response { Value::Null } else { id.clone() });

        client
            .post_body(
                json!({ "jsonrpc": "2.0", "id": id, "result": build_accept_response("Ada") })
                    .to_string(),
            )
            .await;
        let result = stream.collect_remaining().await.pop().unwrap()["result"].take();
        assert_contains(
            get_result_text(&result),
            if is_response { "could not be read" } else { "Ada" },
        );
    }
}

#[tokio::test]
async fn oversized_request_and_oversized_response_from_stdio_client_are_distinguished() {
    let limit = format!("max_message_bytes = {MAX_MESSAGE_BYTES}");
    let environment =
        TestEnvironment::new(&(limit + &build_fixture_table("mock", "--fault library"))).await;
    let mut client = StdioClient::spawn(environment.build_command(&["stdio"]));
    let handshake =
        json!({ "protocolVersion": "2025-11-25", "capabilities": build_input_capabilities() });
    client.send_request("initialize", handshake).await;
    let mut params = build_input_call_params("mock", build_elicitation_request("Who?"));
    params["arguments"]["sync"] = true.into();
    client
        .send_line(json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params }))
        .await;
    let id = read_message_with_id(&mut client).await["id"].take();
    let payload = json!({ "text": "x".repeat(MAX_MESSAGE_BYTES) });

    client
        .send_line(json!({ "jsonrpc": "2.0", "id": id, "method": "ping", "params": payload }))
        .await;
    let rejection = read_message_with_id(&mut client).await;
    assert_eq!(rejection["id"], id);
    assert_eq!(rejection["error"]["code"], -32600);

    client.send_line(json!({ "jsonrpc": "2.0", "id": id, "result": payload })).await;
    let response = read_message_with_id(&mut client).await;
    assert_eq!(response["id"], 1);
    assert_contains(get_result_text(&response["result"]), "`max_message_bytes`");
}

async fn read_message_with_id(client: &mut StdioClient) -> Value {
    loop {
        let message = client.read_message().await;
        if !message["id"].is_null() {
            return message;
        }
    }
}
