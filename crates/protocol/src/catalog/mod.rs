//! The tools, prompts and resources that a server lists.

mod digest;
mod item;
mod tool;

use std::{collections::HashSet, sync::Arc};

pub use item::{CatalogItem, CatalogItemKind};
pub use tool::{Tool, ToolError, ToolParameter, ToolSource};

use crate::{MAX_RESPONSE_DEPTH, ProtocolVersion, RawJson, RawObject};

#[derive(Debug, thiserror::Error)]
pub enum CatalogError {
    #[error("{0}")]
    InvalidJson(String),
    #[error("it has no `tools` array")]
    MissingTools,
    #[error("it lists the tool `{name}` twice")]
    DuplicateTool { name: String },
}

#[derive(Clone)]
pub struct Catalog {
    /// Sorted by name, so that lists do not change with the server's order.
    pub tools: Vec<Arc<Tool>>,
    /// The reason for each omitted item, such as a tool that a model's API would reject.
    pub withheld_reasons: Vec<String>,
    /// By [`CatalogItemKind`], in the server's order.
    items: [Vec<CatalogItem>; 3],
    /// The members of the `tools/list` result other than `tools`.
    pub extra_list_fields: RawObject,
    /// The server's response to `initialize` or `server/discover`.
    pub initialize_result: RawObject,
    pub protocol_version: ProtocolVersion,
    pub has_resources: bool,
    /// The stored form: the members of `initialize_result`, `protocolVersion`, and the lists.
    document: RawJson,
}

impl Catalog {
    /// `initialize_result` also holds the lists other than tools.
    pub fn new(
        initialize_result: RawObject,
        protocol_version: ProtocolVersion,
        tools: Vec<RawJson>,
        extra_list_fields: RawObject,
    ) -> Result<Self, CatalogError> {
        let document = initialize_result
            .with_member("protocolVersion", protocol_version.as_str())
            .with_member("tools", RawJson::from_items(tools))
            .with_member("besideTools", extra_list_fields);
        Self::parse(document.to_json().to_compact().as_text().to_owned())
    }

    /// Reads the stored form. Any saved `tools/list` result fits it too.
    pub fn parse(text: String) -> Result<Self, CatalogError> {
        let mut initialize_result = RawObject::parse(text, MAX_RESPONSE_DEPTH)
            .map_err(|error| CatalogError::InvalidJson(error.to_string()))?;
        let document = initialize_result.to_json();
        let extra_list_fields = initialize_result
            .remove("besideTools")
            .and_then(|fields| fields.as_object())
            .unwrap_or_default();
        let definitions =
            initialize_result.remove("tools").and_then(|tools| tools.to_compact().as_array());
        let mut tools = Vec::new();
        let mut withheld_reasons = Vec::new();
        let mut names = HashSet::new();
        for (list_index, definition) in
            definitions.ok_or(CatalogError::MissingTools)?.iter().enumerate()
        {
            match Tool::parse(definition, list_index) {
                Ok(tool) if names.insert(tool.name.clone()) => tools.push(Arc::new(tool)),
                Ok(tool) => return Err(CatalogError::DuplicateTool { name: tool.name }),
                Err(error) => withheld_reasons.push(error.to_string()),
            }
        }
        tools.sort_by(|a, b| a.name.cmp(&b.name));
        let protocol_version = initialize_result
            .get_str("protocolVersion")
            .and_then(|text| ProtocolVersion::parse(&text));
        let protocol_version = protocol_version.unwrap_or(ProtocolVersion::LATEST_LEGACY);
        withheld_reasons.extend(
            initialize_result
                .remove("unread")
                .and_then(|reasons| reasons.decode::<Vec<String>>())
                .unwrap_or_default(),
        );
        let items = CatalogItemKind::ALL.map(|kind| {
            let definitions = initialize_result
                .remove(kind.get_result_key())
                .and_then(|items| items.as_array())
                .unwrap_or_default();
            definitions.iter().filter_map(|item| CatalogItem::parse(kind, item)).collect()
        });
        let has_resources = initialize_result
            .get_object("capabilities")
            .is_some_and(|capabilities| capabilities.get("resources").is_some());
        Ok(Self {
            tools,
            withheld_reasons,
            items,
            extra_list_fields,
            initialize_result,
            protocol_version,
            has_resources,
            document,
        })
    }

    /// Whether it offers anything that `other` does not, or the other way round.
    pub fn differs_from(&self, other: &Self) -> bool {
        let list_digests = |catalog: &Self| -> Vec<_> {
            let items = catalog.items.iter().flatten().map(|item| item.digest);
            catalog.tools.iter().map(|tool| tool.digest).chain(items).collect()
        };
        // A server that supports both protocol modes has a different result in each.
        let is_same_mode = self.protocol_version.is_modern() == other.protocol_version.is_modern();
        list_digests(self) != list_digests(other)
            || self.withheld_reasons != other.withheld_reasons
            || (is_same_mode && self.initialize_result != other.initialize_result)
    }

    /// A copy that offers `tools`. Its stored form is unchanged.
    pub fn with_tools(&self, tools: Vec<Arc<Tool>>) -> Self {
        Self { tools, ..self.clone() }
    }

    pub fn get_items(&self, kind: CatalogItemKind) -> &[CatalogItem] {
        &self.items[kind as usize]
    }

    pub fn get_capability(&self, name: &str) -> Option<RawObject> {
        self.initialize_result.get_object("capabilities")?.get_object(name)
    }

    pub fn get_instructions(&self) -> Option<String> {
        self.initialize_result
            .decode_member("instructions")
            .filter(|text: &String| !text.trim().is_empty())
    }

    pub fn get_document(&self) -> &str {
        self.document.as_text()
    }

    pub fn find_tool(&self, name: &str) -> Option<&Arc<Tool>> {
        self.tools
            .binary_search_by(|tool| tool.name.as_str().cmp(name))
            .ok()
            .map(|index| &self.tools[index])
    }
}
