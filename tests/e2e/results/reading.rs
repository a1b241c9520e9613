//! Paging, searching and selecting with `mcp__router__read_result`.

use gateway_core::tokens::count_tokens;
use rand::prelude::*;

use super::*;

fn get_status(page: &Value) -> &str {
    page["content"].as_array().unwrap().last().unwrap()["text"].as_str().unwrap()
}

/// Follows each page's instruction, and returns the data of all pages.
async fn collect_pages(client: &Client, first_page: Value) -> Vec<String> {
    let mut pages = Vec::new();
    let mut next_page = Some(first_page);
    while let Some(page) = next_page {
        assert!(count_tokens(get_result_text(&page)) + count_tokens(get_status(&page)) <= 1_000);
        pages.push(get_result_text(&page).into());
        next_page = follow_instruction(client, &page).await;
    }
    pages
}

#[tokio::test]
async fn pages_add_up_to_text_and_array() {
    let environment = create_environment(SMALL_THRESHOLD).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let text = generate_lines(600);
    let id = get_result_id(&echo_text(&client, &text).await);
    let pages = collect_pages(&client, read_result(&client, &id, json!({})).await).await;
    assert_eq!(pages.concat(), text);

    let rows = generate_rows(400);
    let id = get_result_id(&echo_text(&client, &format!("{rows:#}")).await);
    let pages =
        collect_pages(&client, read_result(&client, &id, json!({ "path": "" })).await).await;
    let elements = pages.iter().flat_map(|page| serde_json::from_str::<Vec<Value>>(page).unwrap());
    assert_eq!(elements.collect::<Value>(), rows);
}

#[tokio::test]
async fn offsets_are_exact_across_chunks() {
    let environment = create_environment(SMALL_THRESHOLD).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let mut rng = StdRng::seed_from_u64(1);
    let chars: Vec<char> =
        (0..150_000).map(|_| *['a', '\0', 'é', '龘', '🦀'].choose(&mut rng).unwrap()).collect();
    let text: String = chars.iter().collect();
    let text_id = get_result_id(&echo_text(&client, &text).await);
    let boundaries =
        (1..5).map(|chunk| text[..text.floor_char_boundary(chunk << 16)].chars().count());
    for offset in boundaries.flat_map(|offset| offset - 1..offset + 2).chain([0, 149_990]) {
        let page = read_result(&client, &text_id, json!({ "offset": offset, "limit": 20 })).await;
        assert_eq!(get_result_text(&page), chars[offset..].iter().take(20).collect::<String>());
    }

    let rows = generate_rows(10_000);
    let json_id =
        get_result_id(&echo_text(&client, &format!("{:#}", json!({ "a/b": rows }))).await);
    for offset in (0..20).map(|_| rng.random_range(0..10_000)).chain([0, 9_990]) {
        let arguments = json!({ "path": "/a~1b", "offset": offset, "limit": 60 });
        let page = read_result(&client, &json_id, arguments).await;
        let expected: Value = rows.as_array().unwrap()[offset..].iter().take(60).cloned().collect();
        assert_eq!(get_result_text(&page), expected.to_string());
    }

    // A page loads only the chunks around its offset.
    environment.execute_sql("DELETE FROM result_chunks WHERE chunk_index > 3").await;
    for (id, arguments) in [(&text_id, json!({})), (&json_id, json!({ "path": "/a~1b" }))] {
        assert_contains(get_status(&read_result(&client, id, arguments).await), "Partial: ");
        assert_eq!(read_result(&client, id, json!({ "full": true })).await["isError"], true);
    }
}

#[tokio::test]
async fn path_selects_values_without_rounding() {
    let environment = create_environment(SMALL_THRESHOLD).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let text = format!(
        r#"{{"id": 90071992547409931234, "tags": [1.0, 2, 3], "files": [{}, "short"]}}"#,
        json!({ "body": generate_lines(500) })
    );
    let id = get_result_id(&echo_text(&client, &text).await);
    for (arguments, expected) in [
        (json!({ "path": "/id" }), "90071992547409931234"),
        (json!({ "path": "/tags", "limit": 2 }), "[1.0,2]"),
        (json!({ "path": "/files", "offset": "1" }), r#"["short"]"#),
        (json!({ "path": "/files/0/body", "offset": 5, "limit": 4 }), "0 of"),
        (json!({ "path": "/files", "grep": "short" }), r#"[offset 1] "short""#),
    ] {
        assert_eq!(get_result_text(&read_result(&client, &id, arguments).await), expected);
    }
    let page = read_result(&client, &id, json!({ "path": "/files" })).await;
    assert_contains(get_status(&page), "is abbreviated");

    for (arguments, expected) in [
        (json!({ "path": "/tag" }), "there is no `tag` in {id: number, tags: number[]"),
        (json!({ "path": "/tags/3" }), "an array of 3 elements"),
        (json!({ "path": "$.tags" }), "must be a JSON Pointer"),
        (json!({ "path": "/tags", "offset": 4 }), "past the end"),
        (json!({ "offset": u64::MAX }), "past the end"),
        (json!({ "offset": -1 }), "`offset` must be at least 0"),
        (json!({ "limit": 0 }), "`limit` must be at least 1"),
        (json!({ "grep": "a".repeat(2_000) }), "at most 1024 bytes"),
        (json!({ "grep": "(\\w{100}){100}" }), "not a usable pattern"),
        (json!({ "grep": "a", "full": true }), "cannot be combined"),
        (json!({ "query": "a" }), "`query` is not a parameter"),
    ] {
        let result = read_result(&client, &id, arguments).await;
        assert_eq!(result["isError"], true);
        assert_contains(get_result_text(&result), expected);
    }
}

#[tokio::test]
async fn grep_gives_bounded_excerpts_with_offsets_in_one_long_line() {
    let environment = create_environment(SMALL_THRESHOLD).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let filler = "é filler ".repeat(3_000);
    let text: String = (0..3).map(|index| format!("{filler}Price (USD): {index}. ")).collect();
    let id = get_result_id(&echo_text(&client, &text).await);
    for pattern in ["price (usd)", r"PRICE \(\w+\): \d", "Price ("] {
        let first_page = read_result(&client, &id, json!({ "grep": pattern, "limit": 2 })).await;
        assert_contains(get_status(&first_page), "Matches from offset 0: 3.");
        let excerpts = collect_pages(&client, first_page).await.join("\n");
        assert_eq!(excerpts.lines().count(), 3);
        for (index, excerpt) in excerpts.lines().enumerate() {
            assert!(excerpt.len() < 400);
            let offset = excerpt.strip_prefix("[offset ").unwrap().split(']').next().unwrap();
            let page = read_result(&client, &id, json!({ "offset": offset, "limit": 14 })).await;
            assert_eq!(get_result_text(&page), format!("Price (USD): {index}"));
        }
    }
    let page = read_result(&client, &id, json!({ "grep": "absent" })).await;
    assert_contains(get_status(&page), "Matches from offset 0: 0.");
}

#[tokio::test]
async fn grep_finds_text_that_json_escapes() {
    let environment = create_environment(SMALL_THRESHOLD).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let filler = r#""filler text","#.repeat(2_000);
    let text = format!(r#"[{filler}"M\u00fcller","\u5f20\u4e09","R\u0026D"]"#);
    let id = get_result_id(&echo_text(&client, &text).await);
    for pattern in ["MÜLLER", "张三", "r&d"] {
        for arguments in [json!({ "grep": pattern }), json!({ "grep": pattern, "path": "" })] {
            let page = read_result(&client, &id, arguments).await;
            assert_contains(get_status(&page), "Matches from offset 0: 1.");
        }
    }
}
