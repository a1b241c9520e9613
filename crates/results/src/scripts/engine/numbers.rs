//! Finds integers that a JavaScript number could round.

use std::ops::Range;

const MAX_SAFE_INTEGER: u64 = (1 << 53) - 1;
const MAX_SAFE_INTEGER_DIGITS: usize = 16;

/// Whether `json` has enough consecutive digits for an unsafe integer, outside its strings.
pub fn has_long_number(json: &str) -> bool {
    let mut bytes = json.bytes();
    let mut digit_count = 0;
    while let Some(byte) = bytes.next() {
        digit_count = if byte.is_ascii_digit() { digit_count + 1 } else { 0 };
        if digit_count == MAX_SAFE_INTEGER_DIGITS {
            return true;
        }
        if byte == b'"' {
            while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(b'\\') {
                bytes.next();
            }
        }
    }
    false
}

/// Returns the range of the first decimal literal in `code` that is an unsafe integer.
///
/// Only a parser can tell a literal from digits in a string, a comment or a regular expression. So
/// `is_valid_code` is given the code with `@` after the digits, which is invalid only for a literal.
pub fn find_unsafe_literal(
    code: &str,
    is_valid_code: impl Fn(&str) -> bool,
) -> Option<Range<usize>> {
    let is_word_character = |c: char| c.is_alphanumeric() || matches!(c, '_' | '$' | '.');
    let mut candidates = Vec::new();
    let mut offset = 0;
    for piece in code.split_inclusive(|c| !is_word_character(c)) {
        let word = piece.trim_end_matches(|c| !is_word_character(c));
        if is_unsafe_integer(word) {
            candidates.push(offset..offset + word.len());
        }
        offset += piece.len();
    }
    let has_literal = |count: usize| {
        let mut marked_code = code.to_owned();
        for range in candidates[..count].iter().rev() {
            marked_code.insert(range.end, '@');
        }
        !is_valid_code(&marked_code)
    };
    let counts: Vec<usize> = (1..=candidates.len()).collect();
    candidates.get(counts.partition_point(|&count| !has_literal(count))).cloned()
}

fn is_unsafe_integer(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_digit())
        && word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'_')
        && !word.replace('_', "").parse().is_ok_and(|value: u64| value <= MAX_SAFE_INTEGER)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_numbers_are_found_only_outside_strings() {
        for (json, expected) in [
            ("[999999999999999, 1]", false),
            ("[-9007199254740993]", true),
            (r#"["9007199254740993"]"#, false),
            (r#"["\"9007199254740993"]"#, false),
            (r#"["\\", 9007199254740993]"#, true),
        ] {
            assert_eq!(has_long_number(json), expected, "{json}");
        }
    }
}
