//! The built-in tool that reads a part of a stored result.

mod arguments;
mod grep;
mod page;
mod pointer;

use std::sync::Arc;

use gateway_core::{
    BuiltinTool, BuiltinToolProvider, Call, RawJson, RawObject, ToolListing, ToolRequest,
};
use gateway_protocol::{build_error_result, build_text_block};
use gateway_scheduler::{reserve_response_bytes, run_offloaded};
use serde_json::json;

use self::{
    arguments::ReadArguments,
    grep::{search_elements, search_text},
    page::{ElementWindow, Page, PageRequest, TextWindow},
    pointer::{Selection, select_value},
};
use super::{
    StoredResults,
    body::{ArrayIndex, CHUNK_BYTES},
    loading::{OpenResult, ReadError},
};
use crate::token_budget::get_max_bytes;

pub const READ_RESULT_TOOL_NAME: &str = "mcp__router__read_result";
/// The part of a page's budget that is left for its status.
const STATUS_TOKENS: usize = 150;
/// A page has room for some data under any `results.max_tokens`.
const MIN_DATA_TOKENS: usize = 32;

impl BuiltinToolProvider for StoredResults {
    fn list_tools(&self) -> Vec<BuiltinTool> {
        let properties = json!({
            "resultId": { "type": "string" },
            "offset": { "type": "integer" },
            "limit": { "type": "integer" },
            "grep": { "type": "string" },
            "path": { "type": "string" },
            "full": { "type": "boolean" },
        });
        vec![BuiltinTool {
            name: READ_RESULT_TOOL_NAME,
            description: "Page through, search or select from a stored result.".into(),
            input_schema:
                json!({ "type": "object", "properties": properties, "required": ["resultId"] })
                    .into(),
            read_only: true,
            listing: ToolListing::Never,
        }]
    }

    fn call_builtin_tool(self: Arc<Self>, request: ToolRequest) -> Call {
        Call::new(async move {
            let result = self.read_result(&request).await;
            Ok(result.unwrap_or_else(|error| build_error_result(&error.to_string())))
        })
        .into_wait_only()
    }
}

impl StoredResults {
    async fn read_result(&self, request: &ToolRequest) -> Result<RawObject, ReadError> {
        let arguments =
            ReadArguments::parse(request.get_arguments()).map_err(ReadError::InvalidArguments)?;
        let stored = self.open_result(&request.caller, &arguments.result_id).await?;
        if arguments.is_full {
            return stored.load_whole_result().await;
        }
        let page_tokens = self.settings.load().get_page_tokens();
        let page_request = PageRequest {
            offset: arguments.offset,
            limit: arguments.limit,
            max_tokens: page_tokens.saturating_sub(STATUS_TOKENS).max(MIN_DATA_TOKENS),
        };
        let Page { data, mut status, next_offset } =
            read_page(&stored, &arguments, page_request).await?;
        // The loaded text was larger than the page.
        reserve_response_bytes(data.len()).await;
        if let Some(offset) = next_offset {
            let next_arguments = arguments.to_next_arguments(offset);
            status.extend([" ", &self.tool_names.load().format_read_instruction(next_arguments)]);
        }
        let texts = [data, status].into_iter().filter(|text| !text.is_empty());
        let blocks = RawJson::from_items(texts.map(|text| build_text_block(&text)));
        Ok(RawObject::new().with_member("content", blocks))
    }
}

async fn read_page(
    stored: &OpenResult,
    arguments: &ReadArguments,
    request: PageRequest,
) -> Result<Page, ReadError> {
    let layout = &stored.layout;
    // Models send an empty string for a parameter that they do not use.
    let path =
        arguments.path.clone().filter(|path| !path.is_empty() || layout.json_range.is_some());
    let main_array =
        layout.main_array.as_ref().filter(|array| Some(&array.pointer) == path.as_ref());
    let page = match (path, arguments.grep.clone()) {
        (None, None) => {
            let window = load_text_window(stored, request).await?;
            run_offloaded(move || window.build_page(request)).await
        }
        (None, Some(pattern)) => {
            let document = stored.load_document().await?;
            run_offloaded(move || search_text(&document, &pattern, request)).await
        }
        (Some(_), None) if let Some(array) = main_array => {
            let window = load_element_window(stored, array, request).await?;
            run_offloaded(move || window.build_page(request)).await
        }
        (Some(path), pattern) => {
            let range = layout.json_range.clone().ok_or_else(|| {
                let message =
                    "`path` needs a JSON result, and this one is text. Use `offset` or `grep`.";
                ReadError::InvalidArguments(message.into())
            })?;
            let json = stored.load_text(range).await?;
            run_offloaded(move || read_selection(&json, &path, pattern.as_deref(), request)).await
        }
    };
    page.map_err(ReadError::InvalidArguments)
}

fn read_selection(
    json: &str,
    path: &str,
    pattern: Option<&str>,
    request: PageRequest,
) -> Result<Page, String> {
    match (select_value(json, path)?, pattern) {
        (Selection::Array(array), Some(pattern)) => search_elements(array, pattern, request),
        (Selection::Text(text), Some(pattern)) => search_text(&text, pattern, request),
        (Selection::Array(array), None) => ElementWindow::from_array(array).build_page(request),
        (Selection::Text(text), None) => TextWindow::from_text(text).build_page(request),
    }
}

/// Loads the chunk that has `request.offset`, and as many more bytes as a page can hold.
async fn load_text_window(
    stored: &OpenResult,
    request: PageRequest,
) -> Result<TextWindow, ReadError> {
    let layout = &stored.layout;
    let chunk_index =
        layout.chunk_char_offsets.partition_point(|chars| *chars <= request.offset) - 1;
    let start = chunk_index * CHUNK_BYTES;
    let end = (start + CHUNK_BYTES).saturating_add(get_max_bytes(request.max_tokens));
    Ok(TextWindow {
        text: stored.load_text(start..end.min(layout.document_bytes)).await?,
        first_offset: layout.chunk_char_offsets[chunk_index],
        char_count: layout.document_chars,
    })
}

/// Loads the interval that has `request.offset`, and as many more as a page can hold.
async fn load_element_window(
    stored: &OpenResult,
    array: &ArrayIndex,
    request: PageRequest,
) -> Result<ElementWindow, ReadError> {
    let next_interval = array.checkpoints.partition_point(|(index, _)| *index <= request.offset);
    let (first_index, start) = array.checkpoints[next_interval - 1];
    let mut interval_ends = array.checkpoints[next_interval..].iter().map(|(_, offset)| *offset);
    let min_end =
        interval_ends.next().unwrap_or(array.end).saturating_add(get_max_bytes(request.max_tokens));
    let end = interval_ends.find(|end| *end >= min_end).unwrap_or(array.end);
    let elements = stored.load_text(start..end).await?;
    Ok(ElementWindow {
        json: format!("[{}]", elements.trim_ascii_end().trim_end_matches(',')),
        first_index,
        element_count: array.element_count,
    })
}
