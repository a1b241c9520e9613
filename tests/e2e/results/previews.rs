//! Which results become previews, and what a preview holds.

use gateway_core::tokens::count_tokens;

use super::*;

#[tokio::test]
async fn text_preview_has_line_count_head_tail_and_working_call() {
    let environment = create_environment("").await;
    let gateway = environment.start_gateway();
    let text = generate_lines(3_000);
    for protocol_mode in ProtocolMode::ALL {
        let client = gateway.connect_client(protocol_mode).await;
        let preview = echo_text(&client, &text).await;
        for expected in ["PARTIAL RESULT", "3000 lines", "line 0 of", "line 2999 of"] {
            assert_contains(get_result_text(&preview), expected);
        }
        assert!(count_tokens(&preview["content"].to_string()) < 1_000);

        let page = follow_instruction(&client, &preview).await.unwrap();
        let (head, _) = text.split_once(get_result_text(&page)).unwrap();
        assert_contains(get_result_text(&preview), &format!("{head}[…"));

        let uri = format!("result://{}", get_result_id(&preview));
        assert_eq!(preview["content"][1]["uri"], uri);
        let resource = client.request_result("resources/read", json!({ "uri": uri })).await;
        assert_eq!(resource["contents"][0]["text"], text);
    }
    let old_client = Client::new(&gateway.url, &gateway.key, ProtocolMode::Legacy)
        .initialize("2025-03-26")
        .await;
    assert_eq!(echo_text(&old_client, &text).await["content"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn json_preview_has_shape_counts_and_first_records_and_keeps_images() {
    let environment = create_environment(SMALL_THRESHOLD).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let value = json!({ "rows": generate_rows(500), "cursor": "next" });
    let image = json!({ "type": "image", "data": "AAAA".repeat(5_000), "mimeType": "image/png" });
    let text_block = json!({ "type": "text", "text": format!("{value:#}") });
    let result =
        json!({ "content": [text_block, image], "structuredContent": value, "isError": true });
    let preview = call_synchronously(&client, "raw", json!({ "result": result })).await;
    let text = get_result_text(&preview);
    assert_contains(text, "{rows: {id: number, name: string}[], cursor: string}");
    assert_contains(text, "/rows has 500 elements");
    assert_contains(text, r#""… 495 more"],"cursor":"next""#);
    assert_eq!(text.matches(r#""customer 0""#).count(), 1);
    assert_eq!(preview["content"][1], image);
    assert_eq!(preview["isError"], true);
    assert_eq!(preview["structuredContent"], Value::Null);
    assert_eq!(
        read_result(&client, &get_result_id(&preview), json!({ "full": true })).await,
        result
    );
}

#[tokio::test]
async fn only_distinct_text_counts_toward_threshold() {
    let environment = create_environment(SMALL_THRESHOLD).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let text = generate_lines(100);
    assert!((501..1_000).contains(&count_tokens(&text)));
    let image = json!({ "type": "image", "data": "QUJD".repeat(20_000), "mimeType": "image/png" });
    let content = json!([{ "type": "text", "text": text }, image]);
    let repeated = json!({ "content": content, "structuredContent": { "content": text } });
    assert_eq!(call_synchronously(&client, "raw", json!({ "result": repeated })).await, repeated);

    let distinct =
        json!({ "content": content, "structuredContent": { "other": text.to_uppercase() } });
    let preview = call_synchronously(&client, "raw", json!({ "result": distinct })).await;
    assert_contains(get_result_text(&preview), "line 0 of");
    assert_contains(get_result_text(&preview), r#"{"other":"LINE 0 OF"#);
}

#[tokio::test]
async fn full_and_other_exposures_return_whole_result() {
    let environment = create_environment(SMALL_THRESHOLD).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let text = generate_lines(500);
    let arguments = json!({ "text": text });
    for tool in ["mcp__router__call_tool", "mcp__router__call_read_only"] {
        let wrapper = json!({ "name": "mcp__mock__echo", "arguments": arguments, "sync": true, "full": true });
        assert_eq!(get_result_text(&client.call_tool(tool, wrapper).await), text);
    }
    for (path, name) in [("/mcp/direct", "mcp__mock__echo"), ("/servers/mock/mcp", "echo")] {
        let result = client.with_path(path).call_tool(name, arguments.clone()).await;
        assert_eq!(get_result_text(&result), text);
    }
    let output =
        environment.run_checked_command(&["call", "mcp__mock__echo", &arguments.to_string()]);
    assert_contains(output, "line 250 of");

    let activate_client = client.with_path("/mcp/activate");
    get_result_id(&echo_text(&activate_client, &text).await);
    assert!(!activate_client.is_tool_listed("mcp__router__read_result").await);

    environment
        .reload_config(&format!("results.max_tokens = 0\n{}", build_fixture_table("mock", "")))
        .await;
    wait_until_all_replicas("previews were off", async || {
        get_result_text(&echo_text(&client, &text).await) == text
    })
    .await;
}

#[tokio::test]
async fn instruction_follows_tool_prefix() {
    let environment = create_environment(&format!("{SMALL_THRESHOLD}tool_prefix = 'gw_'")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let wrapper = json!({ "name": "gw_mock__echo", "arguments": { "text": generate_lines(500) }, "sync": true });
    let preview = client.call_tool("gw_router__call_tool", wrapper).await;
    assert_contains(get_result_text(&preview), "gw_router__read_result");
    assert_contains(
        get_result_text(&follow_instruction(&client, &preview).await.unwrap()),
        "line 100 of",
    );
}

#[tokio::test]
async fn result_is_whole_if_it_cannot_be_stored() {
    let environment = create_environment(SMALL_THRESHOLD).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    environment.execute_sql("DROP TABLE result_chunks").await;
    let text = generate_lines(500);
    assert_eq!(get_result_text(&echo_text(&client, &text).await), text);
    assert_contains(environment.read_log(), "could not store a large result");
}
