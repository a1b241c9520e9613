//! The first children of each container in a JSON value, from which previews and shapes are built.

use gateway_core::RawJson;
use serde::de::IgnoredAny;

use crate::{
    json::{get_slice_offset, visit_children},
    token_budget::fits_budget,
};

/// Each level scans its text again, so this also bounds the number of passes.
const MAX_DEPTH: usize = 8;
const MAX_ELEMENTS: usize = 10;
const MAX_MEMBERS: usize = 60;
/// After this many nodes, only containers of `CHECKPOINT_INTERVAL_BYTES` or more are expanded.
const MAX_NODES: usize = 5_000;
const CHECKPOINT_INTERVAL_BYTES: usize = 64 << 10;

pub struct Sample<'a> {
    /// `None` for the root and for an element of an array.
    pub key: Option<String>,
    /// The whole value.
    pub json: &'a str,
    pub children: Vec<Sample<'a>>,
    /// `None` for a scalar, and for a container that was not expanded.
    pub child_count: Option<usize>,
    /// The index and the byte offset in `json` of the first child in each interval.
    pub checkpoints: Vec<(usize, usize)>,
}

struct AbbreviationLimits {
    elements: usize,
    members: usize,
    string_bytes: usize,
    depth: usize,
}

/// Tried in this order, until the text fits.
const ABBREVIATION_LEVELS: [AbbreviationLimits; 7] = [
    AbbreviationLimits { elements: 5, members: 60, string_bytes: 300, depth: 8 },
    AbbreviationLimits { elements: 3, members: 60, string_bytes: 160, depth: 8 },
    AbbreviationLimits { elements: 2, members: 40, string_bytes: 80, depth: 6 },
    AbbreviationLimits { elements: 1, members: 30, string_bytes: 60, depth: 5 },
    AbbreviationLimits { elements: 1, members: 20, string_bytes: 40, depth: 3 },
    AbbreviationLimits { elements: 1, members: 10, string_bytes: 30, depth: 2 },
    AbbreviationLimits { elements: 1, members: 5, string_bytes: 20, depth: 1 },
];

impl<'a> Sample<'a> {
    /// `json` has no surrounding whitespace. If it is invalid, the sample has no `child_count`.
    pub fn new(json: &'a str) -> Self {
        let mut root = Self::new_leaf(None, json);
        root.expand(0, &mut 0);
        root
    }

    fn new_leaf(key: Option<String>, json: &'a str) -> Self {
        Self { key, json, children: Vec::new(), child_count: None, checkpoints: Vec::new() }
    }

    pub fn is_array(&self) -> bool {
        self.json.starts_with('[')
    }

    pub fn is_object(&self) -> bool {
        self.json.starts_with('{')
    }

    fn expand(&mut self, depth: usize, node_count: &mut usize) {
        let is_small = self.json.len() < CHECKPOINT_INTERVAL_BYTES;
        if depth == MAX_DEPTH || (*node_count > MAX_NODES && is_small) {
            return;
        }
        let max_children = if self.is_array() { MAX_ELEMENTS } else { MAX_MEMBERS };
        let json = self.json;
        let mut child_count = 0;
        let is_container = visit_children(json, |key, child| {
            let offset = get_slice_offset(json, child);
            let last_checkpoint = self.checkpoints.last();
            if last_checkpoint.is_none_or(|(_, last)| offset - last >= CHECKPOINT_INTERVAL_BYTES) {
                self.checkpoints.push((child_count, offset));
            }
            if child_count < max_children {
                self.children.push(Self::new_leaf(key, child));
            }
            child_count += 1;
        });
        if !is_container {
            return self.children.clear();
        }
        self.child_count = Some(child_count);
        *node_count += self.children.len();
        for child in &mut self.children {
            child.expand(depth + 1, node_count);
        }
    }

    /// Returns valid JSON with as much of the value as fits. `…` marks each omission.
    pub fn abbreviate(&self, max_tokens: usize) -> String {
        let mut texts = ABBREVIATION_LEVELS.iter().map(|limits| self.render(limits, 0));
        texts.find(|text| fits_budget(text, max_tokens)).unwrap_or_else(|| r#""…""#.into())
    }

    fn render(&self, limits: &AbbreviationLimits, depth: usize) -> String {
        let Some(child_count) = self.child_count else {
            return match self.json.as_bytes().first() {
                Some(b'[') => r#"["…"]"#.into(),
                Some(b'{') => r#"{"…":"…"}"#.into(),
                _ => abbreviate_scalar(self.json, limits.string_bytes),
            };
        };
        let max_children = if self.is_array() { limits.elements } else { limits.members };
        let max_children = if depth < limits.depth { max_children } else { 0 };
        let render_child = |child: &Self| {
            let key = child.key.as_deref().map(RawJson::from);
            let label = key.map_or_default(|key| format!("{}:", key.as_text()));
            label + &child.render(limits, depth + 1)
        };
        let mut parts: Vec<_> = self.children.iter().take(max_children).map(render_child).collect();
        let omitted_count = child_count - parts.len();
        if self.is_array() {
            parts.extend((omitted_count > 0).then(|| format!(r#""… {omitted_count} more""#)));
            format!("[{}]", parts.join(","))
        } else {
            parts.extend((omitted_count > 0).then(|| format!(r#""…":"{omitted_count} more""#)));
            format!("{{{}}}", parts.join(","))
        }
    }
}

/// A number is never cut, because its prefix would be another number.
fn abbreviate_scalar(json: &str, max_bytes: usize) -> String {
    if json.len() <= max_bytes {
        return json.into();
    }
    // The first candidates may end inside an escape sequence.
    let mut candidates =
        (1..max_bytes).rev().filter_map(|end| Some(format!("{}…\"", json.get(..end)?)));
    candidates
        .find(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
        .unwrap_or_else(|| r#""…""#.into())
}
