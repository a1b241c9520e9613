//! The text and the value of a tool result.

use gateway_core::{RawJson, RawObject};
use gateway_protocol::MAX_RESPONSE_DEPTH;

use crate::{
    content::{ContentBlock, parse_content},
    json::trim_json,
};

/// Returns the `structuredContent` of `result`, else its text parsed as JSON, else its text as a
/// JSON string. Numbers stay as they were written. The cost is linear in the size of `result`.
pub fn extract_value(result: &RawObject) -> RawJson {
    if let Some(structured_content) = get_structured_content(result) {
        return structured_content.clone();
    }
    let text = extract_text(result);
    parse_json(&text).unwrap_or_else(|| text.into())
}

pub(crate) fn get_structured_content(result: &RawObject) -> Option<&RawJson> {
    result.get("structuredContent").filter(|value| !value.is_null())
}

/// Joins the text blocks and the embedded text resources of `result` with line breaks.
pub(crate) fn extract_text(result: &RawObject) -> String {
    let blocks = parse_content(result).unwrap_or_default();
    let texts = blocks.iter().filter_map(|block| Some(block.get_text()?.text.as_str()));
    texts.collect::<Vec<_>>().join("\n")
}

pub(crate) fn has_binary_resource(result: &RawObject) -> bool {
    parse_content(result).unwrap_or_default().iter().any(ContentBlock::is_binary_resource)
}

/// Returns `None` unless `text` is one JSON value, optionally after a byte order mark.
fn parse_json(text: &str) -> Option<RawJson> {
    RawJson::parse(trim_json(text).to_owned(), MAX_RESPONSE_DEPTH).ok()
}

#[cfg(test)]
mod tests {
    use gateway_protocol::{build_text_block, build_text_result};

    use super::*;

    #[test]
    fn value_is_structured_content_then_json_then_text() {
        let structured = build_text_result("[1]").with_member("structuredContent", 2_u64);
        assert_eq!(extract_value(&structured).as_text(), "2");
        for (text, expected) in [
            (" [9007199254740993, 1.0]\n", "[9007199254740993, 1.0]"),
            ("\u{feff}{}", "{}"),
            ("[1] and more", r#""[1] and more""#),
            ("", r#""""#),
        ] {
            assert_eq!(extract_value(&build_text_result(text)).as_text(), expected);
        }
    }

    #[test]
    fn restart_notice_is_not_part_of_the_value() {
        let notice = format!("{}`a` was restarted", gateway_core::registry::RESET_NOTICE_PREFIX);
        let content = RawJson::from_items(["[1]", &notice].map(build_text_block));
        assert_eq!(
            extract_value(&RawObject::new().with_member("content", content)).as_text(),
            "[1]"
        );
    }

    #[test]
    fn text_blocks_are_joined() {
        let content = RawJson::from_items(["a", "b"].map(build_text_block));
        let result = RawObject::new().with_member("content", content);
        assert_eq!(extract_value(&result).as_text(), r#""a\nb""#);
    }
}
