//! Properties of previews and bodies, on seeded random results.

use gateway_core::{ProtocolVersion, RawJson, RawObject, tokens::count_tokens};
use gateway_protocol::build_text_result;
use rand::prelude::*;
use serde_json::{Value, json};

use super::{
    ResultToolNames,
    body::{SplitResult, restore_result},
    preview::PreviewBuilder,
};
use crate::sample::Sample;

fn generate_text(rng: &mut StdRng, max_pieces: usize) -> String {
    let pieces = ["word ", "\n", "\"", "\\", "\0", "é", "龘", "🦀", "7,", "~/"];
    (0..rng.random_range(0..=max_pieces)).map(|_| *pieces.choose(rng).unwrap()).collect()
}

fn generate_value(rng: &mut StdRng, depth: usize) -> Value {
    let child_indices = 0..rng.random_range(0..12);
    match rng.random_range(0..if depth == 0 { 3 } else { 7 }) {
        0 => json!(rng.random::<u64>()),
        1 => json!(generate_text(rng, 200)),
        2 => Value::Null,
        3 | 4 => child_indices.map(|_| generate_value(rng, depth - 1)).collect(),
        _ => {
            child_indices.map(|_| (generate_text(rng, 4), generate_value(rng, depth - 1))).collect()
        }
    }
}

fn generate_result(rng: &mut StdRng) -> Value {
    let value = generate_value(rng, 3);
    let generate_block = |rng: &mut StdRng| match rng.random_range(0..5) {
        0 => json!({ "type": "text", "text": generate_text(rng, 3_000), "annotations": {} }),
        1 => {
            json!({ "type": "resource", "resource": { "uri": "a:b", "text": generate_text(rng, 900) } })
        }
        2 => json!({ "type": "resource_link", "uri": "a:b", "name": generate_text(rng, 300) }),
        3 => json!({ "type": "image", "data": "AAAA", "mimeType": "image/png" }),
        _ => json!({ "type": "text", "text": format!("{value:#}") }),
    };
    let content: Vec<_> = (0..rng.random_range(0..4)).map(|_| generate_block(rng)).collect();
    let mut result = json!({ "content": content, "isError": rng.random::<bool>() });
    if rng.random() {
        result["structuredContent"] = value;
    }
    result
}

/// Returns the preview of `result`, and the result that its body restores.
fn preview_and_restore(result: RawObject) -> (RawObject, RawObject) {
    let tool_names = ResultToolNames {
        call_read_only: "mcp__router__call_read_only".into(),
        read_result: "mcp__router__read_result".into(),
        run_script: Some("mcp__router__run_script".into()),
    };
    let split = SplitResult::new(&result).unwrap();
    let sample = split.sample_json();
    let mut layout = split.build_layout(sample.as_ref());
    let builder = PreviewBuilder {
        result_id: "0123456789abcdef",
        split: &split,
        sample: sample.as_ref(),
        layout: &layout,
        tool_names: &tool_names,
        max_tokens: 8_000,
    };
    let preview = builder.build_preview(&result, ProtocolVersion::MODERN);
    drop(sample);
    let body = split.into_body(result, &mut layout);
    (preview, restore_result(&body, &layout).unwrap())
}

#[test]
fn preview_is_bounded_and_body_restores_result() {
    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..100 {
        let result = generate_result(&mut rng);
        let (preview, restored) = preview_and_restore(RawObject::from_value(&result));
        assert_eq!(restored.to_json().decode::<Value>().unwrap(), result);
        let blocks = preview.get_objects("content");
        let text = blocks[0].get_str("text").unwrap();
        let other_tokens: usize =
            blocks[1..].iter().map(|block| count_tokens(block.to_json().as_text())).sum();
        assert!(count_tokens(&text) + other_tokens <= 1_500, "{preview:?}");
        assert_eq!(preview.is_true("isError"), result["isError"]);
    }
}

#[test]
fn abbreviation_is_valid_json_within_budget() {
    let mut rng = StdRng::seed_from_u64(2);
    for _ in 0..100 {
        let json = format!("{:#}", generate_value(&mut rng, 3));
        let max_tokens = rng.random_range(5..300);
        let abbreviation = Sample::new(&json).abbreviate(max_tokens);
        assert!(serde_json::from_str::<Value>(&abbreviation).is_ok(), "{abbreviation}");
        assert!(count_tokens(&abbreviation) <= max_tokens, "{abbreviation}");
    }
}

#[test]
fn unpaired_surrogate_and_large_number_are_restored_unchanged() {
    let json =
        r#"{"content":[{"type":"text","text":"a\ud83d"}],"structuredContent":{"n":1.0e999}}"#;
    let result = RawObject::parse(json, 8).unwrap();
    assert!(SplitResult::new(&result).unwrap().get_text().starts_with("a\u{fffd}"));
    assert_eq!(preview_and_restore(result).1.to_json().as_text(), json);
}

#[test]
fn script_expression_unwraps_json_in_a_string() {
    let structured = RawJson::from(json!({ "result": "[1]" }));
    let result = build_text_result("[1]").with_member("structuredContent", structured);
    let blocks = preview_and_restore(result).0.get_objects("content");
    let expected = r#"JSON.parse((await results.get("0123456789abcdef"))["result"])"#;
    assert!(blocks[0].get_str("text").unwrap().ends_with(expected));
}
