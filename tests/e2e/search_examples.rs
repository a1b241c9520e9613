//! Example requests, and ranking across servers. These rank by keywords unless they start a mock
//! endpoint; `real::everyday` measures the real model.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use serde_json::{Value, json};

use crate::{
    catalogs::{build_tool_definition, create_catalog_fixture},
    embeddings::configure_embedding_endpoint,
    support::*,
};

/// Maps a prompt to an HTTP status and a completion.
type ChatResponder = fn(&str) -> (u16, &str);

fn search_as_json(environment: &TestEnvironment, query: &str) -> Value {
    environment.run_json_command(&["search", "--json", query])
}

fn search_tool_names(environment: &TestEnvironment, query: &str) -> Vec<String> {
    let response = search_as_json(environment, query);
    let tools = response["tools"].as_array().unwrap().iter();
    tools.map(|tool| tool["name"].as_str().unwrap().trim_prefix("mcp__").into()).collect()
}

/// The tools of the time server, with descriptions that differ from the real ones.
fn create_clock_server(environment: &TestEnvironment) -> String {
    let properties = json!({ "source_timezone": {}, "time": {}, "target_timezone": {} });
    let convert_time =
        json!({ "name": "convert_time", "inputSchema": { "properties": properties } });
    let get_current_time = build_tool_definition("get_current_time", "Reads the clock");
    create_catalog_fixture(environment, "clock", &[convert_time, get_current_time])
}

fn create_ledger_server(environment: &TestEnvironment) -> String {
    let tools = [
        build_tool_definition("post_credit", "Posts a credit note"),
        build_tool_definition("close_period", "Closes a fiscal period"),
    ];
    create_catalog_fixture(environment, "ledger", &tools)
}

/// Returns the `[search.example_generator]` setting, and the number of requests so far.
async fn start_chat_endpoint(respond: ChatResponder) -> (String, Arc<AtomicUsize>) {
    let request_count = Arc::new(AtomicUsize::new(0));
    let counter = request_count.clone();
    let url = start_mock_service(move |MockRequest { path, bearer_token, body, .. }| {
        assert_eq!((&*path, &*bearer_token), ("/v1/chat/completions", "key-1"));
        assert_eq!(body["model"], "writer");
        counter.fetch_add(1, Relaxed);
        let prompt = &body["messages"].as_array().unwrap().last().unwrap()["content"];
        let (status, content) = respond(prompt.as_str().unwrap());
        (status, json!({ "choices": [{ "message": { "content": content } }] }))
    })
    .await;
    let setting = format!(
        "search.example_generator = {{ url = \"{url}/v1\", model = \"writer\", api_key = \"key-1\" }}\n"
    );
    (setting, request_count)
}

#[tokio::test]
async fn shipped_examples_find_renamed_server_in_english_and_chinese() {
    let environment = TestEnvironment::new("").await;
    let servers = create_clock_server(&environment) + &create_ledger_server(&environment);
    environment.write_config(&servers);
    for query in ["tell me today's date", "现在几点"] {
        assert_eq!(search_tool_names(&environment, query)[0], "clock__get_current_time");
    }
    let explanation = environment.run_checked_command(&["search", "--explain", "today's date"]);
    assert_contains(explanation, "Tell me today's date");
    assert!(!search_as_json(&environment, "today's date").to_string().contains("Tell me"));

    environment
        .write_config(&format!("search.exclude_shipped_examples = [\"clock/*\"]\n{servers}"));
    assert!(search_tool_names(&environment, "tell me today's date").is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn configured_examples_are_embedded_and_validated() {
    let mut environment = TestEnvironment::new("").await;
    let embed_text = |text: &str| match text {
        _ if text.contains("money back") || text.contains("reimburse") => vec![1.0, 0.0],
        _ => vec![0.0, 1.0],
    };
    configure_embedding_endpoint(&mut environment, embed_text).await;
    let server = create_ledger_server(&environment);
    environment.write_config(&format!(
        "{server}tools.post_credit.examples = [\"Undo a charge\", \"Give Ann her money back\"]"
    ));
    assert_eq!(search_tool_names(&environment, "reimburse")[0], "ledger__post_credit");
    let explanation = environment.run_checked_command(&["search", "--explain", "reimburse"]);
    assert_contains(explanation, "Give Ann her money back");

    environment.write_config(&format!("{server}tools.post_credit.examples = [\" \"]"));
    assert_contains(
        decode_stdout(&environment.run_command(&["check"])),
        "at most 32 requests of 1 to 300 characters",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn generated_examples_are_requested_once_stored_and_hidden_from_the_model() {
    let (setting, request_count) = start_chat_endpoint(|prompt| match prompt {
        _ if prompt.contains("post_credit") => (200, "1. Refund the zebra order"),
        _ => (200, "Wrap up March"),
    })
    .await;
    let environment = TestEnvironment::new("").await;
    environment.write_config(
        &(setting + &create_clock_server(&environment) + &create_ledger_server(&environment)),
    );
    for _ in 0..2 {
        let gateway = environment.start_gateway_with_catalogs().await;
        let client = gateway.connect_client(ProtocolMode::Modern).await;
        wait_until("the generated example was indexed", async || {
            let response = client.search_tools(json!({ "query": "refund" })).await;
            assert!(!response.to_string().contains("zebra"), "{response}");
            response["tools"][0]["name"] == "mcp__ledger__post_credit"
        })
        .await;
        gateway.stop();
    }
    assert_eq!(search_tool_names(&environment, "March")[0], "ledger__close_period");
    assert_eq!(request_count.load(Relaxed), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn generator_failure_costs_only_the_examples_of_the_failed_tool() {
    let fail_first_tool: [(ChatResponder, &str); 2] = [
        (
            |prompt| (if prompt.contains("close_period") { 503 } else { 200 }, "Refund it"),
            "the example generator failed",
        ),
        (
            |prompt| (200, if prompt.contains("close_period") { "" } else { "Refund it" }),
            "generated no examples",
        ),
    ];
    for (respond, expected_warning) in fail_first_tool {
        let (setting, _) = start_chat_endpoint(respond).await;
        let environment = TestEnvironment::new("").await;
        environment.write_config(&(setting + &create_ledger_server(&environment)));
        let gateway = environment.start_gateway_with_catalogs().await;
        let client = gateway.connect_client(ProtocolMode::Modern).await;
        wait_until("the other tool had examples", async || {
            let response = client.search_tools(json!({ "query": "refund" })).await;
            response["tools"][0]["name"] == "mcp__ledger__post_credit"
                && environment.read_log().contains(expected_warning)
        })
        .await;
        let response = client.search_tools(json!({ "query": "fiscal period" })).await;
        assert_eq!(response["tools"][0]["name"], "mcp__ledger__close_period");
        assert!(response["incomplete"].is_null() && !environment.read_log().contains("key-1"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn unresponsive_generator_delays_no_search() {
    let (setting, request_count) = start_chat_endpoint(|_| (NO_RESPONSE_STATUS, "")).await;
    let environment = TestEnvironment::new("").await;
    environment.write_config(&(setting + &create_ledger_server(&environment)));
    let gateway = environment.start_gateway_with_catalogs().await;
    wait_until("the generator was asked", async || request_count.load(Relaxed) > 0).await;
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let response = client.search_tools(json!({ "query": "credit note" })).await;
    assert_eq!(response["tools"][0]["name"], "mcp__ledger__post_credit");
}

#[tokio::test]
async fn named_server_comes_first_and_compound_request_finds_each_server() {
    let environment = TestEnvironment::new("").await;
    let build_tools = |names: &str, description| {
        names.split(' ').map(|name| build_tool_definition(name, description)).collect::<Vec<_>>()
    };
    let reports = build_tools("b c e f g h", "Export the monthly sales report");
    let desk = build_tools("open close", "Handles a case");
    let tracker = build_tools("open_ticket close_ticket", "Handles a ticket");
    environment.write_config(
        &[("reports", reports), ("helpdesk", desk), ("tracker", tracker)]
            .map(|(name, tools)| create_catalog_fixture(&environment, name, &tools))
            .concat(),
    );
    assert_eq!(search_tool_names(&environment, "open a ticket")[0], "tracker__open_ticket");
    assert_eq!(search_tool_names(&environment, "open a ticket in helpdesk")[0], "helpdesk__open");
    assert_eq!(
        search_tool_names(&environment, "close the ticket and export its report")[..2],
        ["tracker__close_ticket", "reports__b"]
    );
}

#[tokio::test]
async fn unmatched_query_in_another_language_gets_hint_to_use_english() {
    let environment = TestEnvironment::new("").await;
    environment.write_config(&create_ledger_server(&environment));
    for query in ["给客户退款", "Erstelle eine Gutschrift", "закрыть период"] {
        assert_eq!(
            search_as_json(&environment, query),
            json!({ "tools": [], "match": "none", "hint": "Search again in English." })
        );
    }
}
