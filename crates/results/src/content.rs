//! Parses the content blocks of a result, and decodes their text in the same pass.

use std::fmt;

use gateway_core::{RawJson, RawObject, registry::RESET_NOTICE_PREFIX};
use serde::{Deserialize, Deserializer, de};
use serde_json::value::RawValue;

use crate::json::DecodedString;

/// A content block, or the resource that one embeds.
#[derive(Default)]
pub struct ContentBlock<'a> {
    text: Option<DecodedString>,
    resource: Option<Box<ContentBlock<'a>>>,
    other_members: Vec<(String, &'a RawValue)>,
}

/// Returns `None` unless the `content` of `result` is a valid list of blocks, or absent.
pub fn parse_content(result: &RawObject) -> Option<Vec<ContentBlock<'_>>> {
    result
        .get("content")
        .filter(|content| !content.is_null())
        .map_or(Some(Vec::new()), RawJson::decode)
}

impl ContentBlock<'_> {
    /// Returns the text of a text block or of an embedded text resource. The gateway's notice of a
    /// restart is not part of the tool's output.
    pub fn get_text(&self) -> Option<&DecodedString> {
        let text = self.text.as_ref().filter(|text| !text.text.starts_with(RESET_NOTICE_PREFIX));
        text.or_else(|| self.resource.as_ref()?.get_text())
    }

    pub fn is_binary_resource(&self) -> bool {
        let has_blob =
            |resource: &ContentBlock| resource.other_members.iter().any(|(key, _)| key == "blob");
        self.resource.as_deref().is_some_and(has_blob)
    }

    pub fn is_link(&self) -> bool {
        self.other_members
            .iter()
            .any(|(key, value)| key == "type" && value.get() == r#""resource_link""#)
    }

    /// `replacement` takes the position of what [`Self::get_text`] returns.
    pub fn to_json(&self, mut replacement: Option<RawJson>) -> RawJson {
        let members = self
            .other_members
            .iter()
            .map(|(key, value)| (key.as_str(), RawJson::from_value(value)));
        let text = self
            .text
            .as_ref()
            .map(|text| replacement.take().unwrap_or_else(|| text.text.as_str().into()));
        let resource = self.resource.as_ref().map(|resource| resource.to_json(replacement));
        let object: RawObject = members.collect();
        object.with_optional_member("text", text).with_optional_member("resource", resource).into()
    }
}

impl<'de> Deserialize<'de> for ContentBlock<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(BlockVisitor)
    }
}

struct BlockVisitor;

impl<'de> de::Visitor<'de> for BlockVisitor {
    type Value = ContentBlock<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a content block")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut block = ContentBlock::default();
        while let Some(key) = members.next_key::<String>()? {
            let is_null = match key.as_str() {
                "text" => {
                    block.text = members.next_value()?;
                    block.text.is_none()
                }
                "resource" => {
                    block.resource = members.next_value()?;
                    block.resource.is_none()
                }
                _ => {
                    block.other_members.push((key, members.next_value()?));
                    continue;
                }
            };
            block.other_members.extend(is_null.then_some((key, RawValue::NULL)));
        }
        Ok(block)
    }
}
