use rand::prelude::*;
use serde_json::Value;

use super::{object::MAX_MEMBERS, *};

fn parse_object(text: &str) -> RawObject {
    RawObject::parse(text.to_owned(), 16).unwrap()
}

#[test]
fn round_trip_preserves_digits_order_and_unknown_fields() {
    let text = r#"{"z":12345678901234567890123,"a":{"y":1.10,"x":1e400},"q\"":"\u00e9"}"#;
    assert_eq!(parse_object(text).to_json().as_text(), text);
}

#[test]
fn set_removes_duplicate_keys() {
    let object = parse_object(r#"{"name":"a","x":1,"na\u006de":"b"}"#);
    assert_eq!(object.get_str("name").unwrap(), "b");
    assert_eq!(object.with_member("name", "c").to_json().as_text(), r#"{"name":"c","x":1}"#);
}

#[test]
fn errors_omit_input() {
    let error = RawObject::parse(r#""hunter2""#, 16).unwrap_err();
    std::assert_matches!(error, JsonError::NotAnObject);
}

#[test]
fn object_over_member_limit_is_rejected() {
    let wide = |members| format!("{{{}\"a\":0}}", "\"\":0,".repeat(members - 1));
    assert!(
        RawObject::parse(wide(MAX_MEMBERS), 1).is_ok()
            && RawObject::parse(wide(MAX_MEMBERS + 1), 1).is_err()
    );
}

#[test]
fn parsed_members_match_serde_json() {
    let mut rng = StdRng::seed_from_u64(2);
    for _ in 0..500 {
        let key = generate_random_value(&mut rng, 0).to_string();
        let value = serde_json::json!({ key: generate_random_value(&mut rng, 3), "z": generate_random_value(&mut rng, 3) });
        for text in [format!("{value}"), format!(" {value:#}\r\n")] {
            let object = parse_object(&text);
            assert!(object.iter().all(|(_, value)| value.as_text() == value.as_text().trim()));
            assert_eq!(object.to_json().decode::<Value>().unwrap(), value);
        }
    }
}

fn generate_random_value(rng: &mut StdRng, depth: usize) -> Value {
    let text = |rng: &mut StdRng| -> String {
        let alphabet = ['"', '\\', '{', '[', ']', ' ', '\n', 'a', '文'];
        (0..rng.random_range(0..6)).map(|_| *alphabet.choose(rng).unwrap()).collect()
    };
    let width = rng.random_range(0..4);
    match rng.random_range(0..if depth == 0 { 2 } else { 4 }) {
        0 => text(rng).into(),
        1 => rng.random::<i64>().into(),
        2 => (0..width).map(|_| generate_random_value(rng, depth - 1)).collect(),
        _ => Value::Object(
            (0..width).map(|_| (text(rng), generate_random_value(rng, depth - 1))).collect(),
        ),
    }
}

fn compute_depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(compute_depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(compute_depth).max().unwrap_or(0),
        _ => 0,
    }
}

#[test]
fn depth_and_compaction_match_serde_json() {
    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..2000 {
        let value = serde_json::json!({ "v": generate_random_value(&mut rng, 5) });
        let (pretty, depth) = (format!("{value:#}"), compute_depth(&value));
        let object = RawObject::parse(pretty.clone(), depth).unwrap();
        assert_eq!(object.to_json().to_compact().as_text(), value.to_string());
        std::assert_matches!(
            RawObject::parse(pretty.clone(), depth - 1),
            Err(JsonError::TooDeep(_))
        );
        let cut = pretty.as_bytes()[..rng.random_range(0..pretty.len())].to_vec();
        assert!(RawObject::parse(cut, 16).is_err());
    }
}
