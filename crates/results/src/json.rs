//! Reads JSON text of any size one level at a time, without building a tree or rounding numbers.

use std::{borrow::Cow, fmt};

use gateway_core::RawJson;
use serde::{Deserialize, Deserializer, de};
use serde_json::value::RawValue;

/// A decoded JSON string. JavaScript servers emit unpaired surrogates, which become U+FFFD.
pub struct DecodedString {
    pub text: String,
    pub is_lossless: bool,
}

impl DecodedString {
    /// A value that is not a string is returned as its JSON text.
    pub fn from_json(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_else(|_| Self { text: json.into(), is_lossless: true })
    }
}

impl<'de> Deserialize<'de> for DecodedString {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(StringVisitor)
    }
}

struct StringVisitor;

impl de::Visitor<'_> for StringVisitor {
    type Value = DecodedString;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<DecodedString, E> {
        let text = str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::from);
        Ok(DecodedString { is_lossless: matches!(text, Cow::Borrowed(_)), text: text.into_owned() })
    }
}

/// Calls `visit` with the key and the text of each member of an object, or with `None` and the text
/// of each element of an array. Returns `false` unless `json` is a valid object or array.
pub fn visit_children<'a>(json: &'a str, visit: impl FnMut(Option<String>, &'a str)) -> bool {
    let mut deserializer = serde_json::Deserializer::from_str(json);
    json.starts_with(['[', '{'])
        && deserializer.deserialize_any(ChildVisitor(visit)).is_ok()
        && deserializer.end().is_ok()
}

struct ChildVisitor<F>(F);

impl<'de, F: FnMut(Option<String>, &'de str)> de::Visitor<'de> for ChildVisitor<F> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object or an array")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(mut self, mut elements: A) -> Result<(), A::Error> {
        while let Some(element) = elements.next_element::<&RawValue>()? {
            self.0(None, element.get());
        }
        Ok(())
    }

    fn visit_map<A: de::MapAccess<'de>>(mut self, mut members: A) -> Result<(), A::Error> {
        while let Some((key, value)) = members.next_entry::<DecodedString, &RawValue>()? {
            self.0(Some(key.text), value.get());
        }
        Ok(())
    }
}

/// Removes a byte order mark and the surrounding whitespace.
pub fn trim_json(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim_ascii()
}

/// Removes the whitespace between the tokens of `json`. Other text is returned unchanged.
pub fn compact_json(json: &str) -> String {
    RawJson::parse(json.to_owned(), usize::MAX)
        .map_or_else(|_| json.into(), |json| json.to_compact().as_text().into())
}

/// Returns the byte offset of `slice`, which must be a part of `text`.
pub fn get_slice_offset(text: &str, slice: &str) -> usize {
    slice.as_ptr().addr() - text.as_ptr().addr()
}
