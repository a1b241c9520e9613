//! Counts the tokens of tool definitions.

pub(crate) use gateway_core::tokens::count_tokens;
use gateway_core::{RawJson, RawObject};

/// Counts `tools` as a model's API takes them: a compact array of name, description and parameters.
pub fn count_tool_tokens(tools: &[RawObject]) -> usize {
    let functions = tools.iter().map(|tool| {
        let get_member = |key| tool.get(key).cloned();
        let function = RawObject::new().with_optional_member("name", get_member("name"));
        function
            .with_optional_member("description", get_member("description"))
            .with_optional_member("parameters", get_member("inputSchema"))
            .into()
    });
    count_tokens(RawJson::from_items(functions).as_text())
}

/// Counts `tools` as `tools/list` returns them, with all their members.
pub fn count_tool_list_tokens(tools: &[RawObject]) -> usize {
    count_tokens(RawJson::from_items(tools.iter().map(RawObject::to_json)).as_text())
}
