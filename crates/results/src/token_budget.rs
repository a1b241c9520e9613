//! Fits text to a number of tokens. The cost depends on the budget, and not on the text's length.

use gateway_core::tokens::count_tokens;

/// Only padding has more bytes for each token. Longer text counts as over budget.
const MAX_BYTES_PER_TOKEN: usize = 32;
/// Text is counted in segments, each of which may overcount by a token.
const SEGMENT_BYTES: usize = 4096;

pub fn get_max_bytes(max_tokens: usize) -> usize {
    max_tokens.saturating_mul(MAX_BYTES_PER_TOKEN)
}

pub fn fits_budget(text: &str, max_tokens: usize) -> bool {
    if text.len() <= max_tokens || text.len() > get_max_bytes(max_tokens) {
        return text.len() <= max_tokens;
    }
    let mut rest = text;
    let mut token_count = 0;
    while !rest.is_empty() && token_count <= max_tokens {
        let segment = &rest[..rest.floor_char_boundary(SEGMENT_BYTES)];
        token_count += count_tokens(segment);
        rest = &rest[segment.len()..];
    }
    token_count <= max_tokens
}

pub fn take_prefix(text: &str, max_tokens: usize) -> &str {
    let text = &text[..text.floor_char_boundary(get_max_bytes(max_tokens))];
    let length = measure_segments(max_tokens, |taken_bytes, segment_bytes| {
        &text[taken_bytes..text.floor_char_boundary(taken_bytes + segment_bytes)]
    });
    &text[..length]
}

pub fn take_suffix(text: &str, max_tokens: usize) -> &str {
    let text =
        &text[text.ceil_char_boundary(text.len().saturating_sub(get_max_bytes(max_tokens)))..];
    let length = measure_segments(max_tokens, |taken_bytes, segment_bytes| {
        let end = text.len() - taken_bytes;
        &text[text.ceil_char_boundary(end.saturating_sub(segment_bytes))..end]
    });
    &text[text.len() - length..]
}

/// Returns the total length of the segments that fit. A token has at least one byte, so a segment
/// with no more bytes than the remaining tokens always fits.
fn measure_segments<'a>(max_tokens: usize, get_segment: impl Fn(usize, usize) -> &'a str) -> usize {
    let mut taken_bytes = 0;
    let mut remaining_tokens = max_tokens;
    loop {
        let segment = get_segment(taken_bytes, remaining_tokens.min(SEGMENT_BYTES));
        if segment.is_empty() {
            return taken_bytes;
        }
        taken_bytes += segment.len();
        remaining_tokens -= count_tokens(segment);
    }
}
