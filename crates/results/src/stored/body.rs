//! The stored form of a result: one string, of which a reader loads only the ranges that it needs.
//!
//! ```text
//! text blocks | resource links | structuredContent | envelope
//! ```
//!
//! The *document* is the prefix that character offsets refer to. It includes `structuredContent`
//! unless that repeats the text. The *envelope* is the rest of the result, with a byte range in
//! place of each text.

use std::ops::Range;

use gateway_core::{RawJson, RawObject};
use gateway_protocol::MAX_RESPONSE_DEPTH;
use serde::{Deserialize, Serialize};

use super::repetition::{Repetition, find_repetition};
use crate::{
    content::{ContentBlock, parse_content},
    json::{get_slice_offset, trim_json},
    sample::Sample,
    value::get_structured_content,
};

pub const CHUNK_BYTES: usize = 64 << 10;
/// Resource links up to this total size stay in a preview. More of them count as text.
const MAX_PREVIEW_LINK_BYTES: usize = 600;
/// A preview repeats the pointer.
const MAX_MAIN_POINTER_BYTES: usize = 100;

/// The positions of a body's parts, in bytes.
#[derive(Deserialize, Serialize)]
pub struct Layout {
    pub document_bytes: usize,
    pub document_chars: usize,
    /// For each chunk of the document, the number of characters that start before it.
    pub chunk_char_offsets: Vec<usize>,
    pub structured_range: Option<Range<usize>>,
    /// The value that `path` selects from.
    pub json_range: Option<Range<usize>>,
    pub main_array: Option<ArrayIndex>,
    pub envelope_range: Range<usize>,
}

/// A sparse index of the array that holds most of a result.
#[derive(Deserialize, Serialize)]
pub struct ArrayIndex {
    pub pointer: String,
    pub element_count: usize,
    /// Pairs of an element's index and its byte offset. The first is of element 0.
    pub checkpoints: Vec<(usize, usize)>,
    /// The byte offset of the closing bracket.
    pub end: usize,
}

/// A result whose text has been moved to the start of a body.
pub struct SplitResult {
    body: String,
    /// The end of the text blocks and the links.
    text_bytes: usize,
    structured_range: Option<Range<usize>>,
    pub repetition: Repetition,
    /// `None` if the envelope keeps the original `content`.
    envelope_content: Option<RawJson>,
    /// The content blocks that are not text, such as images.
    pub other_blocks: Vec<RawJson>,
}

impl SplitResult {
    /// Returns `None` if the content of `result` is invalid.
    pub fn new(result: &RawObject) -> Option<Self> {
        let blocks = parse_content(result)?;
        let mut body = String::with_capacity(result.size_hint());
        let mut text_ranges = Vec::new();
        let mut envelope_blocks = Vec::new();
        for block in &blocks {
            let range = block.get_text().map(|text| append_line(&mut body, &text.text));
            envelope_blocks.push(block.to_json(range.as_ref().map(RawJson::from_value)));
            text_ranges.extend(range);
        }

        let structured = get_structured_content(result).map(RawJson::as_text);
        let texts: Vec<_> = text_ranges.into_iter().map(|range| &body[range]).collect();
        let repetition = structured.map_or(Repetition::None, |json| find_repetition(json, &texts));
        let get_blocks = |predicate: &dyn Fn(&ContentBlock<'_>) -> bool| -> Vec<_> {
            let pairs = blocks.iter().zip(&envelope_blocks);
            let pairs = pairs.filter(|(block, _)| block.get_text().is_none() && predicate(block));
            pairs.map(|(_, json)| json.clone()).collect()
        };
        let links = get_blocks(&|block| block.is_link());
        let moves_links =
            links.iter().map(|link| link.as_text().len()).sum::<usize>() > MAX_PREVIEW_LINK_BYTES;
        let other_blocks = get_blocks(&|block| !(moves_links && block.is_link()));
        for link in links.iter().filter(|_| moves_links) {
            append_line(&mut body, link.as_text());
        }
        let text_bytes = body.len();
        let structured_range = structured.map(|json| append_line(&mut body, json));
        let is_lossless =
            blocks.iter().filter_map(ContentBlock::get_text).all(|text| text.is_lossless);
        let envelope_content =
            (is_lossless && !blocks.is_empty()).then(|| RawJson::from_items(envelope_blocks));
        Some(Self {
            body,
            text_bytes,
            structured_range,
            repetition,
            envelope_content,
            other_blocks,
        })
    }

    pub fn get_text(&self) -> &str {
        &self.body[..self.text_bytes]
    }

    pub fn get_document(&self) -> &str {
        if self.repetition == Repetition::None { &self.body } else { self.get_text() }
    }

    /// Whether the document has `structuredContent` after its text.
    pub fn has_distinct_structured_content(&self) -> bool {
        self.get_document().len() > self.text_bytes
    }

    /// Samples `structuredContent`, or else the text if it is a JSON object or array. The text is
    /// preferred where `structuredContent` only holds it as a string.
    pub fn sample_json(&self) -> Option<Sample<'_>> {
        let sample_text = || {
            Some(Sample::new(trim_json(self.get_text()))).filter(|text| text.child_count.is_some())
        };
        let sample_structured = || Some(Sample::new(&self.body[self.structured_range.clone()?]));
        match self.repetition {
            Repetition::AsString { .. } => sample_text(),
            _ => sample_structured().or_else(sample_text),
        }
    }

    /// `sample` is from [`Self::sample_json`].
    pub fn build_layout(&self, sample: Option<&Sample<'_>>) -> Layout {
        let document = self.get_document();
        let mut document_chars = 0;
        let mut chunk_char_offsets = Vec::new();
        for chunk_start in (0..document.len()).step_by(CHUNK_BYTES) {
            chunk_char_offsets.push(document_chars);
            let start = document.ceil_char_boundary(chunk_start);
            let end = document.ceil_char_boundary(chunk_start + CHUNK_BYTES);
            document_chars += document[start..end].chars().count();
        }
        let json_range = sample.map(|sample| self.get_range(sample.json));
        Layout {
            document_bytes: document.len(),
            document_chars,
            chunk_char_offsets,
            structured_range: self.structured_range.clone(),
            json_range: json_range.or_else(|| self.structured_range.clone()),
            main_array: sample.and_then(|sample| self.index_main_array(sample)),
            envelope_range: 0..0,
        }
    }

    fn get_range(&self, slice: &str) -> Range<usize> {
        let start = get_slice_offset(&self.body, slice);
        start..start + slice.len()
    }

    fn index_main_array(&self, root: &Sample<'_>) -> Option<ArrayIndex> {
        let (pointer, array) = find_main_value(root);
        let range = self.get_range(array.json);
        let checkpoints = array.checkpoints.iter();
        Some(ArrayIndex {
            pointer,
            element_count: array.child_count.filter(|count| array.is_array() && *count > 0)?,
            checkpoints: checkpoints
                .map(|(index, offset)| (*index, range.start + offset))
                .collect(),
            end: range.end - 1,
        })
    }

    /// Appends the envelope of `result`, and records its range in `layout`.
    pub fn into_body(mut self, mut result: RawObject, layout: &mut Layout) -> String {
        if let Some(content) = self.envelope_content {
            result.set("content", content);
        }
        if self.structured_range.is_some() {
            result.set("structuredContent", RawJson::NULL);
        }
        layout.envelope_range = append_line(&mut self.body, result.to_json().as_text());
        self.body
    }
}

/// The inverse of [`SplitResult::into_body`]. Returns `None` if `body` is corrupt.
pub fn restore_result(body: &str, layout: &Layout) -> Option<RawObject> {
    let parse_range = |range: &Range<usize>| {
        RawJson::parse(body.get(range.clone())?.to_owned(), MAX_RESPONSE_DEPTH).ok()
    };
    let restore_block = |block| Some(restore_text(block, body));
    let envelope = parse_range(&layout.envelope_range)?.as_object()?;
    let mut result = envelope.filter_map_objects("content", restore_block);
    if let Some(range) = &layout.structured_range {
        result.set("structuredContent", parse_range(range)?);
    }
    Some(result)
}

/// Descends into each child that holds more than half of its parent, and returns the last one with
/// its JSON Pointer. It stops at an array of several elements.
pub fn find_main_value<'a, 'json>(root: &'a Sample<'json>) -> (String, &'a Sample<'json>) {
    let mut pointer = String::new();
    let mut value = root;
    while value.is_object() || value.child_count == Some(1) {
        let is_main = |child: &&Sample<'_>| child.json.len() > value.json.len() / 2;
        let Some(child) = value.children.iter().find(is_main) else { break };
        let token = child.key.as_deref().unwrap_or("0").replace('~', "~0").replace('/', "~1");
        let is_repeated_key = value.children.iter().filter(|it| it.key == child.key).count() > 1;
        if is_repeated_key || pointer.len() + token.len() >= MAX_MAIN_POINTER_BYTES {
            break;
        }
        pointer.extend(["/", &token]);
        value = child;
    }
    (pointer, value)
}

/// Returns the range of `line` in `body`.
fn append_line(body: &mut String, line: &str) -> Range<usize> {
    if !body.is_empty() {
        body.push('\n');
    }
    body.push_str(line);
    body.len() - line.len()..body.len()
}

/// The inverse of the replacement in [`ContentBlock::to_json`].
fn restore_text(block: RawObject, body: &str) -> RawObject {
    match block.decode_member::<Range<usize>>("text").and_then(|range| body.get(range)) {
        Some(text) => block.with_member("text", text),
        None => block.map_object("resource", |resource| restore_text(resource, body)),
    }
}
