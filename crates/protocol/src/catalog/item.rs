//! The catalog items other than tools: prompts, resources and resource templates.

use super::digest::compute_digest;
use crate::{ListKind, RawJson, RawObject};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CatalogItemKind {
    Prompt,
    Resource,
    Template,
}

impl CatalogItemKind {
    pub const ALL: [Self; 3] = [Self::Prompt, Self::Resource, Self::Template];

    pub fn from_list_method(method: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.get_list_method() == method)
    }

    pub fn get_list_method(self) -> &'static str {
        ["prompts/list", "resources/list", "resources/templates/list"][self as usize]
    }

    /// The array's key in the result of that method.
    pub fn get_result_key(self) -> &'static str {
        ["prompts", "resources", "resourceTemplates"][self as usize]
    }

    /// The member by which requests name an item.
    pub fn get_id_key(self) -> &'static str {
        ["name", "uri", "uriTemplate"][self as usize]
    }

    pub fn to_list_kind(self) -> ListKind {
        if self == Self::Prompt { ListKind::Prompts } else { ListKind::Resources }
    }
}

#[derive(Clone)]
pub struct CatalogItem {
    /// Its name, URI or URI template.
    pub id: String,
    pub definition: RawObject,
    /// Changes when the meaning of the definition does.
    pub digest: [u8; 32],
}

impl CatalogItem {
    pub(super) fn parse(kind: CatalogItemKind, definition: &RawJson) -> Option<Self> {
        let digest = compute_digest(definition);
        let definition = definition.as_object()?;
        Some(Self { id: definition.decode_member(kind.get_id_key())?, definition, digest })
    }
}
