//! JSON that stays the text it arrived as.
//!
//! Decoding into typed values would drop unknown fields, reorder keys and round large numbers. So a
//! [`RawJson`] is a checked slice of the received buffer, and an [`RawObject`] opens one level of it.

mod keys;
mod object;
mod scan;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, fmt};

use bytes::Bytes;
use bytestring::ByteString;
use serde::{Deserialize, Serialize, de};
use serde_json::value::RawValue;

use self::scan::{exceeds_depth, find_string_end};
pub use self::{
    keys::{AmbiguousKey, matches_case_folded},
    object::RawObject,
    scan::StringToken,
};

#[derive(Debug, thiserror::Error)]
pub enum JsonError {
    #[error("the text is not UTF-8")]
    Encoding,
    #[error("the JSON is nested more than {0} levels deep")]
    TooDeep(usize),
    #[error("invalid JSON: {0}")]
    Syntax(serde_json::Error),
    #[error("expected a JSON object of at most 10,000 members")]
    NotAnObject,
}

impl From<serde_json::Error> for JsonError {
    fn from(error: serde_json::Error) -> Self {
        // serde's message for a wrong type quotes the value, which may be huge or secret.
        if error.is_data() { Self::NotAnObject } else { Self::Syntax(error) }
    }
}

/// One valid JSON value. Cloning shares the buffer.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RawJson(ByteString);

impl RawJson {
    pub const NULL: Self = Self(ByteString::from_static("null"));
    pub const EMPTY_OBJECT: Self = Self(ByteString::from_static("{}"));

    /// Validates untrusted bytes as one JSON value.
    pub fn parse(bytes: impl Into<Bytes>, max_depth: usize) -> Result<Self, JsonError> {
        let text = ByteString::try_from(bytes.into()).map_err(|_| JsonError::Encoding)?;
        if exceeds_depth(text.as_bytes(), max_depth) {
            return Err(JsonError::TooDeep(max_depth));
        }
        serde_json::from_str::<de::IgnoredAny>(&text)?;
        Ok(Self(text.slice_ref(text.trim_ascii())))
    }

    pub fn from_value(value: &(impl Serialize + ?Sized)) -> Self {
        Self(serde_json::to_string(value).expect("the gateway's own values are JSON").into())
    }

    pub fn from_items(items: impl IntoIterator<Item = RawJson>) -> Self {
        let items: Vec<RawJson> = items.into_iter().collect();
        let texts: Vec<&str> = items.iter().map(RawJson::as_text).collect();
        Self(format!("[{}]", texts.join(",")).into())
    }

    /// Checks an untrusted array and splits it. Nothing, if it has more than `max_items`.
    pub fn parse_array(bytes: Bytes, max_items: usize) -> Result<Option<Vec<Self>>, JsonError> {
        let text = ByteString::try_from(bytes).map_err(|_| JsonError::Encoding)?;
        // Counting allocates nothing, where a slice for each of millions of items would.
        let count = serde_json::from_str::<Vec<de::IgnoredAny>>(&text)?.len();
        Ok((count <= max_items).then(|| Self(text).as_array()).flatten())
    }

    pub fn into_bytes(self) -> Bytes {
        self.0.into_bytes()
    }

    pub fn as_text(&self) -> &str {
        &self.0
    }

    pub fn is_null(&self) -> bool {
        self.as_text() == "null"
    }

    pub fn is_object(&self) -> bool {
        self.0.starts_with('{')
    }

    /// The value as a `T`, if it is one.
    pub fn decode<'a, T: Deserialize<'a>>(&'a self) -> Option<T> {
        serde_json::from_str(&self.0).ok()
    }

    pub fn as_str(&self) -> Option<Cow<'_, str>> {
        let inside = self.as_text().strip_circumfix('"', '"')?;
        if inside.contains('\\') { self.decode().map(Cow::Owned) } else { Some(inside.into()) }
    }

    pub fn as_object(&self) -> Option<RawObject> {
        RawObject::from_valid_json(&self.0)
    }

    pub fn as_array(&self) -> Option<Vec<RawJson>> {
        let items: Vec<&RawValue> = self.decode()?;
        Some(items.into_iter().map(|item| Self(self.0.slice_ref(item.get()))).collect())
    }

    /// The same value without whitespace between its tokens.
    pub fn to_compact(&self) -> Self {
        let (text, mut at) = (self.as_text(), 0);
        let mut compact = String::with_capacity(text.len());
        while at < text.len() {
            let quote = text[at..].find('"').map_or(text.len(), |offset| at + offset);
            compact.extend(text[at..quote].split_ascii_whitespace());
            at = find_string_end(text.as_bytes(), quote);
            compact.push_str(&text[quote..at]);
        }
        Self(compact.into())
    }
}

impl fmt::Debug for RawJson {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl From<&str> for RawJson {
    fn from(text: &str) -> Self {
        let mut quoted = String::with_capacity(text.len() + 2);
        write_string(&mut quoted, text);
        Self(quoted.into())
    }
}

impl From<String> for RawJson {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<bool> for RawJson {
    fn from(flag: bool) -> Self {
        Self(ByteString::from_static(if flag { "true" } else { "false" }))
    }
}

impl From<u64> for RawJson {
    fn from(number: u64) -> Self {
        Self(number.to_string().into())
    }
}

impl From<serde_json::Value> for RawJson {
    fn from(value: serde_json::Value) -> Self {
        Self::from_value(&value)
    }
}

impl From<RawObject> for RawJson {
    fn from(object: RawObject) -> Self {
        object.to_json()
    }
}

pub(crate) fn write_string(text: &mut String, value: &str) {
    if value.bytes().any(|byte| byte < b' ' || byte == b'"' || byte == b'\\') {
        text.push_str(RawJson::from_value(value).as_text());
    } else {
        text.extend(["\"", value, "\""]);
    }
}
