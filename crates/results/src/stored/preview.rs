//! The preview that replaces a large result.

use gateway_core::{ProtocolVersion, RawJson, RawObject};
use gateway_protocol::{build_text_block, with_meta};

use super::{
    ResultToolNames,
    body::{Layout, SplitResult, find_main_value},
    repetition::Repetition,
    resource_provider::RESULT_URI_PREFIX,
};
use crate::{
    sample::Sample,
    shape::render_shape,
    token_budget::{fits_budget, take_prefix, take_suffix},
};

/// The key in a preview's `_meta` by which programs recognize it.
const RESULT_ID_META_KEY: &str = "gateway/resultId";
/// The budget for the result's own data. With the instructions and the links, a preview stays
/// below 1,500 tokens.
const MAX_DATA_TOKENS: usize = 500;
/// The `limit` of the suggested call, for elements and for characters.
const SUGGESTED_ELEMENT_COUNT: u64 = 50;
const SUGGESTED_CHAR_COUNT: u64 = 8_000;

pub struct PreviewBuilder<'a> {
    pub result_id: &'a str,
    pub split: &'a SplitResult,
    pub sample: Option<&'a Sample<'a>>,
    pub layout: &'a Layout,
    pub tool_names: &'a ResultToolNames,
    pub max_tokens: usize,
}

/// A part of a preview's text, and the arguments that read what it omits.
struct Excerpt {
    text: String,
    read_arguments: RawObject,
}

impl PreviewBuilder<'_> {
    /// Members such as `isError` are kept. `structuredContent` is not, because some clients show
    /// only that, and it would pass for the whole value.
    pub fn build_preview(&self, result: &RawObject, version: ProtocolVersion) -> RawObject {
        let link = RawObject::new()
            .with_member("type", "resource_link")
            .with_member("uri", format!("{RESULT_URI_PREFIX}{}", self.result_id))
            .with_member("name", "result");
        let blocks = [build_text_block(&self.render_text())]
            .into_iter()
            .chain(self.split.other_blocks.iter().cloned())
            .chain((version >= ProtocolVersion::V2025_06_18).then(|| link.into()));
        let mut preview = result.clone().with_member("content", RawJson::from_items(blocks));
        preview.remove("structuredContent");
        with_meta(preview, RESULT_ID_META_KEY, self.result_id).to_detached()
    }

    fn render_text(&self) -> String {
        let Excerpt { text, read_arguments } = self.build_excerpt();
        let mut preview = format!(
            "PARTIAL RESULT: this is only a preview of {} stored characters.\n{text}\n{}\n\
             Or search it with the argument grep (a regular expression).",
            self.layout.document_chars,
            self.tool_names.format_read_instruction(read_arguments),
        );
        if self.sample.is_some() {
            preview += " path is a JSON Pointer.";
        }
        if let Some(run_script) = &self.tool_names.run_script {
            preview +=
                &format!(" In {run_script}, all of it is {}", self.format_script_expression());
        }
        preview
    }

    fn build_excerpt(&self) -> Excerpt {
        let max_tokens = MAX_DATA_TOKENS.min(self.max_tokens / 2);
        let text = self.split.get_text();
        let Some(sample) = self.sample else { return self.build_text_excerpt(max_tokens) };
        if text.is_empty() || !self.split.has_distinct_structured_content() {
            return self.build_json_excerpt(sample, max_tokens);
        }
        let is_text_larger = text.len() > sample.json.len();
        let text_excerpt = self.build_text_excerpt(max_tokens * 2 / 3);
        let json_excerpt = self.build_json_excerpt(sample, max_tokens * 2 / 3);
        Excerpt {
            text: format!("{}\nstructuredContent:\n{}", text_excerpt.text, json_excerpt.text),
            read_arguments: match is_text_larger {
                true => text_excerpt.read_arguments,
                false => json_excerpt.read_arguments,
            },
        }
    }

    fn build_json_excerpt(&self, sample: &Sample<'_>, max_tokens: usize) -> Excerpt {
        let (pointer, main_value) = find_main_value(sample);
        let element_count = main_value.child_count.filter(|_| main_value.is_array());
        let count_line = element_count.map_or_default(|count| match pointer.as_str() {
            "" => format!("The array has {count} elements.\n"),
            _ => format!("{pointer} has {count} elements.\n"),
        });
        let shape = render_shape(sample, max_tokens / 3);
        let records = sample.abbreviate(max_tokens);
        let limit = element_count.map_or(SUGGESTED_CHAR_COUNT, |_| SUGGESTED_ELEMENT_COUNT);
        Excerpt {
            text: format!("JSON shape: {shape}\n{count_line}Start (… marks omissions): {records}"),
            read_arguments: self.build_read_arguments(Some(pointer), 0, limit),
        }
    }

    fn build_text_excerpt(&self, max_tokens: usize) -> Excerpt {
        let text = self.split.get_text();
        if fits_budget(text, max_tokens) {
            let read_arguments = self.build_read_arguments(None, 0, SUGGESTED_CHAR_COUNT);
            return Excerpt { text: text.into(), read_arguments };
        }
        let head = trim_to_line_end(take_prefix(text, max_tokens * 3 / 4));
        let tail = trim_to_line_start(take_suffix(&text[head.len()..], max_tokens / 4));
        let omitted_chars = text[head.len()..text.len() - tail.len()].chars().count();
        let line_count = memchr::memchr_iter(b'\n', text.as_bytes()).count()
            + usize::from(!text.ends_with('\n'));
        let line_unit = if line_count == 1 { "line" } else { "lines" };
        let head_chars = head.chars().count() as u64;
        Excerpt {
            text: format!(
                "Head and tail of {line_count} {line_unit}:\n{}\n\
                 [… {omitted_chars} characters omitted …]\n{}",
                head.trim_end_matches('\n'),
                tail.trim_end_matches('\n'),
            ),
            read_arguments: self.build_read_arguments(None, head_chars, SUGGESTED_CHAR_COUNT),
        }
    }

    fn build_read_arguments(&self, path: Option<String>, offset: u64, limit: u64) -> RawObject {
        RawObject::new()
            .with_member("resultId", self.result_id)
            .with_optional_member("path", path)
            .with_member("offset", offset)
            .with_member("limit", limit)
    }

    /// The expression gives what the preview shows, also where the value wraps it in a string.
    fn format_script_expression(&self) -> String {
        let value = format!("await results.get(\"{}\")", self.result_id);
        let Repetition::AsString { key } = &self.split.repetition else { return value };
        let text = format!("({value})[{}]", RawJson::from(format!("{key:.64}")).as_text());
        if self.sample.is_some() { format!("JSON.parse({text})") } else { text }
    }
}

/// Returns the id of the stored result if `result` is a preview.
pub fn get_preview_result_id(result: &RawObject) -> Option<String> {
    result.get_object("_meta")?.decode_member(RESULT_ID_META_KEY)
}

/// Removes a partial last line, unless it is most of `head`.
fn trim_to_line_end(head: &str) -> &str {
    head.rfind('\n').filter(|index| *index >= head.len() / 2).map_or(head, |index| &head[..=index])
}

fn trim_to_line_start(tail: &str) -> &str {
    tail.find('\n').filter(|index| *index < tail.len() / 2).map_or(tail, |index| &tail[index + 1..])
}
