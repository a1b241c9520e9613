//! One level of a JSON object, which can be read and changed while all below it stays text.

use std::{borrow::Cow, fmt};

use bytes::Bytes;
use bytestring::ByteString;
use serde::{Deserialize, Serialize};

use super::{
    JsonError, RawJson,
    scan::{find_member_end, find_string_end},
    write_string,
};

/// Opening costs far more for each member than its text takes, so the width is bounded too.
pub(super) const MAX_MEMBERS: usize = 10_000;

/// The members of a JSON object in their order, with the values left unopened.
///
/// Of a repeated key the last counts, as in JavaScript and Python. [`RawObject::set`] and
/// [`RawObject::remove`] leave no twin behind, so a receiver cannot read another value than we did.
#[derive(Clone, Default, PartialEq)]
pub struct RawObject(Vec<(ByteString, RawJson)>);

impl RawObject {
    pub fn new() -> Self {
        Self::default()
    }

    /// Checks untrusted bytes and opens their top level.
    pub fn parse(bytes: impl Into<Bytes>, max_depth: usize) -> Result<Self, JsonError> {
        RawJson::parse(bytes, max_depth)?.as_object().ok_or(JsonError::NotAnObject)
    }

    /// An object that the gateway composes itself.
    pub fn from_value(value: &impl Serialize) -> Self {
        RawJson::from_value(value).as_object().expect("the value serialises as an object")
    }

    /// The text is valid, so this only finds where its members end. A payload is checked once, and not at each level.
    pub(super) fn from_valid_json(text: &ByteString) -> Option<Self> {
        let (mut rest, mut members) =
            (text.trim_ascii_start().strip_prefix('{')?.trim_ascii_start(), Vec::with_capacity(4));
        while rest.starts_with('"') {
            let (quoted, after) = rest.split_at(find_string_end(rest.as_bytes(), 0));
            let key = match quoted.contains('\\') {
                true => serde_json::from_str::<String>(quoted).ok()?.into(),
                false => text.slice_ref(&quoted[1..quoted.len() - 1]),
            };
            let after = after.trim_ascii_start().strip_prefix(':')?;
            let (value, after) = after.split_at(find_member_end(after.as_bytes()));
            members.push((key, RawJson(text.slice_ref(value.trim_ascii()))));
            if members.len() > MAX_MEMBERS {
                return None;
            }
            rest = after.get(1..)?.trim_ascii_start();
        }
        Some(Self(members))
    }

    pub fn get(&self, key: &str) -> Option<&RawJson> {
        self.0.iter().rev().find(|(name, _)| name == key).map(|(_, value)| value)
    }

    pub fn get_str(&self, key: &str) -> Option<Cow<'_, str>> {
        self.get(key)?.as_str()
    }

    pub fn get_object(&self, key: &str) -> Option<RawObject> {
        self.get(key)?.as_object()
    }

    pub fn decode_member<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Option<T> {
        self.get(key)?.decode()
    }

    /// An optional count among a tool's arguments. Models also write it as `"5"` or `5.0`.
    pub fn get_number(&self, key: &str) -> Result<Option<u64>, String> {
        let read = |value: &RawJson| {
            value.as_text().trim_matches('"').parse::<f64>().map(|number| number as u64)
        };
        let given = self.get(key).filter(|value| !value.is_null());
        given.map(read).transpose().map_err(|_| format!("`{key}` must be a number."))
    }

    /// Removes an optional boolean from a tool's arguments. Models also write it as a string.
    pub fn take_flag(&mut self, key: &str) -> Result<bool, String> {
        match self.remove(key).as_ref().map(|flag| flag.as_text().trim_matches('"')) {
            None | Some("false" | "null") => Ok(false),
            Some("true") => Ok(true),
            Some(_) => Err(format!("`{key}` must be true or false.")),
        }
    }

    pub fn is_true(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| value.as_text() == "true")
    }

    /// Replaces a member where it stands, or adds it at the end.
    pub fn set(&mut self, key: &'static str, value: impl Into<RawJson>) {
        let member = (ByteString::from_static(key), value.into());
        let Some(place) = self.0.iter().position(|(name, _)| name == key) else {
            return self.0.push(member);
        };
        self.0[place] = member;
        self.0.extract_if(place + 1.., |(name, _)| name == key).for_each(drop);
    }

    #[must_use]
    pub fn with_member(mut self, key: &'static str, value: impl Into<RawJson>) -> Self {
        self.set(key, value);
        self
    }

    #[must_use]
    pub fn with_optional_member(
        self,
        key: &'static str,
        value: Option<impl Into<RawJson>>,
    ) -> Self {
        match value {
            Some(value) => self.with_member(key, value),
            None => self,
        }
    }

    pub fn remove(&mut self, key: &str) -> Option<RawJson> {
        self.0.extract_if(.., |(name, _)| name == key).last().map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &RawJson)> {
        self.0.iter().map(|(name, value)| (&**name, value))
    }

    /// A copy that does not keep the buffer alive in which the object arrived.
    #[must_use]
    pub fn to_detached(&self) -> Self {
        self.to_json().as_object().unwrap_or_default()
    }

    /// Changes a member that is an object, if there is one.
    #[must_use]
    pub fn map_object(self, key: &'static str, change: impl FnOnce(Self) -> Self) -> Self {
        let changed = self.get_object(key).map(change);
        self.with_optional_member(key, changed)
    }

    /// Changes each object of a member that is an array. Those that give nothing are left out.
    #[must_use]
    pub fn filter_map_objects(
        self,
        key: &'static str,
        change: impl Fn(Self) -> Option<Self>,
    ) -> Self {
        let each =
            |item: RawJson| item.as_object().map_or(Some(item), |it| change(it).map(RawJson::from));
        let items = self.get(key).and_then(RawJson::as_array);
        self.with_optional_member(
            key,
            items.map(|items| RawJson::from_items(items.into_iter().filter_map(each))),
        )
    }

    /// The objects of a member that is an array.
    pub fn get_objects(&self, key: &str) -> Vec<Self> {
        let items = self.get(key).and_then(RawJson::as_array).unwrap_or_default();
        items.iter().filter_map(RawJson::as_object).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn to_json(&self) -> RawJson {
        let mut text = String::with_capacity(self.size_hint());
        self.write_json(&mut text);
        RawJson(text.into())
    }

    /// The length of the text, exact unless a key needs escapes.
    pub fn size_hint(&self) -> usize {
        self.0.iter().map(|(name, value)| name.len() + value.0.len() + 4).sum::<usize>() + 2
    }

    pub(crate) fn write_json(&self, text: &mut String) {
        text.push('{');
        for (index, (name, value)) in self.iter().enumerate() {
            if index > 0 {
                text.push(',');
            }
            write_string(text, name);
            text.push(':');
            text.push_str(value.as_text());
        }
        text.push('}');
    }
}

impl<K: Into<ByteString>> FromIterator<(K, RawJson)> for RawObject {
    fn from_iter<I: IntoIterator<Item = (K, RawJson)>>(members: I) -> Self {
        Self(members.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }
}

impl fmt::Debug for RawObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_json().fmt(f)
    }
}
