//! Detects `structuredContent` that repeats the text of its result.

use serde_json::Value;

use crate::json::{DecodedString, compact_json, trim_json, visit_children};

/// Larger values are compared only as text, because a parsed tree is many times their size.
const MAX_PARSED_BYTES: usize = 1 << 20;

#[derive(Debug, PartialEq)]
pub enum Repetition {
    None,
    /// The text is JSON of the same value, or the blocks are the elements of its array.
    AsValue,
    /// `structuredContent` has the text as its only member.
    AsString {
        key: String,
    },
}

/// SDKs wrap a value that is not an object in one member, such as `result` or `content`.
pub fn find_repetition(structured: &str, texts: &[&str]) -> Repetition {
    if matches_texts(structured, texts) {
        return Repetition::AsValue;
    }
    let mut member_count = 0;
    let mut only_member = None;
    visit_children(structured, |key, value| {
        member_count += 1;
        only_member = key.filter(|_| member_count == 1).map(|key| (key, value));
    });
    match only_member.filter(|(_, value)| matches_texts(value, texts)) {
        Some((key, value)) if value.starts_with('"') => Repetition::AsString { key },
        Some(_) => Repetition::AsValue,
        None => Repetition::None,
    }
}

fn matches_texts(json: &str, texts: &[&str]) -> bool {
    if matches!(texts, [text] if matches_text(json, text)) {
        return true;
    }
    let mut remaining_texts = texts.iter();
    let mut is_match = json.starts_with('[');
    is_match
        && visit_children(json, |_, element| {
            is_match =
                is_match && remaining_texts.next().is_some_and(|text| matches_text(element, text));
        })
        && is_match
        && remaining_texts.next().is_none()
}

fn matches_text(json: &str, text: &str) -> bool {
    let text_as_json = trim_json(text);
    if json == text_as_json {
        return true;
    }
    if json.starts_with('"') {
        return DecodedString::from_json(json).text == text;
    }
    let parse_value = |json: &str| {
        (json.len() <= MAX_PARSED_BYTES).then(|| serde_json::from_str::<Value>(json).ok())?
    };
    json.as_bytes().first() == text_as_json.as_bytes().first()
        && (compact_json(json) == compact_json(text_as_json)
            || parse_value(json).is_some_and(|value| Some(value) == parse_value(text_as_json)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repetition_is_found_in_each_sdk_form() {
        let cases: [(&str, &[&str], Repetition); 7] = [
            (
                r#"{"a":[1,"é"],"b":2}"#,
                &["{\n \"b\": 2, \"a\": [1, \"\\u00e9\"]}"],
                Repetition::AsValue,
            ),
            (r#"{"result":[1,2]}"#, &["[1, 2]"], Repetition::AsValue),
            (r#"{"result":[{"a":1},"b"]}"#, &[r#"{"a": 1}"#, "b"], Repetition::AsValue),
            (r#"{"content":"a\nb"}"#, &["a\nb"], Repetition::AsString { key: "content".into() }),
            (r#"{"content":"a","cursor":1}"#, &["a"], Repetition::None),
            (r#"{"result":[1,2]}"#, &["1"], Repetition::None),
            (r#"{"rows":[1]}"#, &[], Repetition::None),
        ];
        for (structured, texts, expected) in cases {
            assert_eq!(find_repetition(structured, texts), expected, "{structured}");
        }
    }
}
