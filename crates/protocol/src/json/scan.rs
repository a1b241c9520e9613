//! Finding the structure in JSON text without decoding it.

use super::RawJson;

/// The position of the `,` or `}` that follows the value at the start.
pub(super) fn find_member_end(text: &[u8]) -> usize {
    let (mut at, mut depth) = (0, 0usize);
    while at < text.len() {
        match text[at] {
            b',' | b'}' if depth == 0 => break,
            b'"' => at = find_string_end(text, at) - 1,
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    at
}

/// serde_json skips raw values without counting their depth, but their receiver will recurse.
pub(super) fn exceeds_depth(text: &[u8], max_depth: usize) -> bool {
    let (mut at, mut depth) = (0, 0usize);
    while at < text.len() && depth <= max_depth {
        match text[at] {
            b'"' => at = find_string_end(text, at) - 1,
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        at += 1;
    }
    depth > max_depth
}

/// The position after the string that opens at `quote`.
pub(super) fn find_string_end(text: &[u8], quote: usize) -> usize {
    let body = text.get(quote + 1..).unwrap_or_default();
    let is_escaped =
        |at: usize| body[..at].iter().rev().take_while(|b| **b == b'\\').count() % 2 == 1;
    memchr::memchr_iter(b'"', body)
        .find(|at| !is_escaped(*at))
        .map_or(text.len(), |at| quote + at + 2)
}

/// One string in JSON text. Its escapes are as written.
pub struct StringToken<'a> {
    /// The text between the quotes.
    pub content: &'a str,
    pub is_key: bool,
    /// The keys of the members that contain the string, outermost first. Arrays add no key.
    pub key_path: &'a [&'a str],
}

impl RawJson {
    /// Replaces the content of each string for which `replace` returns text, which must have valid
    /// JSON escapes. Every other byte stays as it is. Returns `None` if no string was replaced.
    pub fn replace_strings(
        &self,
        mut replace: impl FnMut(StringToken<'_>) -> Option<String>,
    ) -> Option<Self> {
        let text = self.as_text();
        let mut output = String::new();
        let mut copied_length = 0;
        let mut offset = 0;
        let mut key_path = Vec::new();
        while let Some(distance) = memchr::memchr(b'"', &text.as_bytes()[offset..]) {
            let quote_index = offset + distance;
            for byte in text[offset..quote_index].bytes() {
                match byte {
                    b'{' => key_path.push(""),
                    b'}' => drop(key_path.pop()),
                    _ => {}
                }
            }
            offset = find_string_end(text.as_bytes(), quote_index);
            let content = &text[quote_index + 1..offset - 1];
            let is_key = text[offset..].trim_ascii_start().starts_with(':');
            if is_key && let Some(key) = key_path.last_mut() {
                *key = content;
            }
            if let Some(replacement) = replace(StringToken { content, is_key, key_path: &key_path })
            {
                output.reserve(text.len() - copied_length);
                output.extend([&text[copied_length..=quote_index], &replacement]);
                copied_length = offset - 1;
            }
        }
        (copied_length > 0).then(|| Self((output + &text[copied_length..]).into()))
    }
}
