//! Decodes one layer of escapes, and maps offsets in the decoded text back to the source.
//!
//! Encoders differ in which characters they escape, so the text is decoded before it is searched.

use std::ops::Range;

/// The length of `&#x10FFFF;`.
const MAX_ENTITY_BYTES: usize = 10;

#[derive(Clone, Copy)]
pub(crate) enum Encoding {
    /// The escapes of a JSON string, and `\'`.
    Backslash,
    Html,
    Percent,
}

struct EscapeSequence {
    source_length: usize,
    decoded: [u8; 4],
    decoded_length: usize,
}

impl EscapeSequence {
    fn from_char(source_length: usize, character: char) -> Self {
        let mut decoded = [0; 4];
        let decoded_length = character.encode_utf8(&mut decoded).len();
        Self { source_length, decoded, decoded_length }
    }
}

impl Encoding {
    /// Returns `None` if `source` has no escape.
    pub fn decode(self, source: &[u8]) -> Option<Vec<u8>> {
        let mut escapes = self.find_escapes(source).peekable();
        escapes.peek()?;
        let mut decoded = Vec::with_capacity(source.len());
        let mut offset = 0;
        for (start, escape) in escapes {
            decoded.extend_from_slice(&source[offset..start]);
            decoded.extend_from_slice(&escape.decoded[..escape.decoded_length]);
            offset = start + escape.source_length;
        }
        decoded.extend_from_slice(&source[offset..]);
        Some(decoded)
    }

    /// Converts sorted, disjoint `ranges` of the decoded text to ranges of `source`.
    pub fn map_to_source(self, source: &[u8], ranges: &mut [Range<usize>]) {
        let mut escapes = self.find_escapes(source).peekable();
        let mut shift = 0;
        for offset in ranges.iter_mut().flat_map(|range| [&mut range.start, &mut range.end]) {
            while let Some((_, escape)) = escapes.next_if(|(start, _)| *start < *offset + shift) {
                shift += escape.source_length - escape.decoded_length;
            }
            *offset += shift;
        }
    }

    /// Yields each escape with its offset in `source`.
    fn find_escapes(self, source: &[u8]) -> impl Iterator<Item = (usize, EscapeSequence)> {
        let (marker, parse_escape): (u8, EscapeParser) = match self {
            Self::Backslash => (b'\\', parse_backslash_escape),
            Self::Html => (b'&', parse_html_entity),
            Self::Percent => (b'%', parse_percent_escape),
        };
        let mut previous_end = 0;
        memchr::memchr_iter(marker, source).filter_map(move |start| {
            if start < previous_end {
                return None;
            }
            let escape = parse_escape(&source[start..])?;
            previous_end = start + escape.source_length;
            Some((start, escape))
        })
    }
}

type EscapeParser = fn(&[u8]) -> Option<EscapeSequence>;

fn parse_hex(digits: &[u8]) -> Option<u32> {
    digits.iter().try_fold(0, |number, digit| Some(number * 16 + char::from(*digit).to_digit(16)?))
}

fn parse_percent_escape(source: &[u8]) -> Option<EscapeSequence> {
    let byte = parse_hex(source.get(1..3)?)? as u8;
    Some(EscapeSequence { source_length: 3, decoded: [byte, 0, 0, 0], decoded_length: 1 })
}

fn parse_backslash_escape(source: &[u8]) -> Option<EscapeSequence> {
    let character = match source.get(1)? {
        b'u' => return parse_unicode_escape(source),
        b'b' => '\u{8}',
        b'f' => '\u{c}',
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        literal @ (b'"' | b'\'' | b'/' | b'\\') => char::from(*literal),
        _ => return None,
    };
    Some(EscapeSequence::from_char(2, character))
}

fn parse_unicode_escape(source: &[u8]) -> Option<EscapeSequence> {
    let parse_code_unit = |offset: usize| {
        let digits = source.get(offset..offset + 6)?.strip_prefix(br"\u")?;
        Some(parse_hex(digits)? as u16)
    };
    let code_units = [parse_code_unit(0)?, parse_code_unit(6).unwrap_or(0)];
    let character = char::decode_utf16(code_units).next()?.unwrap_or(char::REPLACEMENT_CHARACTER);
    Some(EscapeSequence::from_char(6 * character.len_utf16(), character))
}

fn parse_html_entity(source: &[u8]) -> Option<EscapeSequence> {
    let end = source.iter().take(MAX_ENTITY_BYTES).position(|byte| *byte == b';')?;
    let character = match &source[1..end] {
        b"amp" => '&',
        b"lt" => '<',
        b"gt" => '>',
        b"quot" => '"',
        b"apos" => '\'',
        [b'#', b'x', digits @ ..] => char::from_u32(parse_hex(digits)?)?,
        [b'#', digits @ ..] => char::from_u32(str::from_utf8(digits).ok()?.parse().ok()?)?,
        _ => return None,
    };
    Some(EscapeSequence::from_char(end + 1, character))
}
