//! The built-in tool that returns a file, or a listing, from the caller's directory.

use std::{fs::File, io::Read, path::Path, sync::Arc};

use base64::prelude::{BASE64_STANDARD, Engine};
use gateway_base::time::Millis;
use gateway_core::{
    BuiltinTool, BuiltinToolProvider, Call, RawJson, RawObject, ToolListing, ToolRequest,
};
use gateway_protocol::{build_error_result, build_text_result};
use gateway_sandbox::ProcessSettings;
use gateway_scheduler::{offload, reserve_response_bytes, run_offloaded};
use serde_json::json;

use super::{FileError, UserDirectory};

pub const READ_FILE_TOOL_NAME: &str = "mcp__router__read_file";
const MAX_FILE_BYTES: u64 = 16 << 20;
const READ_TIMEOUT: Millis = Millis(60_000);

pub struct FileTool {
    pub process_settings: ProcessSettings,
}

impl BuiltinToolProvider for FileTool {
    fn list_tools(&self) -> Vec<BuiltinTool> {
        vec![BuiltinTool {
            name: READ_FILE_TOOL_NAME,
            description: "Read a file that the user uploaded or a server saved for them. Without path, list these files.".into(),
            input_schema: json!({ "type": "object", "properties": { "path": { "type": "string" } } }).into(),
            read_only: true,
            listing: ToolListing::WithUserDirectory,
        }]
    }

    fn call_builtin_tool(self: Arc<Self>, request: ToolRequest) -> Call {
        Call::new(async move {
            let result = self.read_path(&request).await;
            Ok(result.unwrap_or_else(|error| build_error_result(&error.to_string())))
        })
    }

    /// With a timeout, a long text is also previewed like a server's result.
    fn get_timeout(&self, _tool_name: &str) -> Option<Millis> {
        Some(READ_TIMEOUT)
    }
}

impl FileTool {
    async fn read_path(&self, request: &ToolRequest) -> Result<RawObject, FileError> {
        let arguments = request.get_arguments();
        let has_unknown_key = arguments.iter().any(|(key, _)| key != "path");
        let path = arguments.get("path").unwrap_or(&RawJson::NULL).decode::<Option<String>>();
        let path = path.filter(|_| !has_unknown_key).ok_or_else(|| {
            FileError::InvalidInput("The only parameter is `path`, which is a string.".into())
        })?;
        let path = path.unwrap_or_default();
        offload().await;
        let directory = UserDirectory::open(&self.process_settings, request.caller.get_user_id())?;
        let file = directory.open_file(&path);
        if let Err(FileError::IsDirectory) = file {
            return list_directory(&directory, &path);
        }
        let (file, byte_count) = file?;
        // Base64 is a third larger.
        reserve_response_bytes(byte_count.min(MAX_FILE_BYTES) as usize * 4 / 3).await;
        run_offloaded(move || {
            let absolute_path = directory.get_path().join(directory.to_relative_path(&path)?);
            let block = build_content_block(&absolute_path, read_bytes(file)?);
            Ok(RawObject::new().with_member("content", RawJson::from_items([block.into()])))
        })
        .await
    }
}

/// The absolute path of the user's directory lets a model name its files to a server.
fn list_directory(directory: &UserDirectory, path: &str) -> Result<RawObject, FileError> {
    let listing = directory.list_entries(path)?;
    let entries = listing.entries.iter().map(|entry| match entry.is_directory {
        true => json!({ "name": format!("{}/", entry.name) }).into(),
        false => json!({ "name": entry.name, "bytes": entry.bytes }).into(),
    });
    let listing = RawObject::new()
        .with_member("userDirectory", &*directory.get_path().to_string_lossy())
        .with_member("entries", RawJson::from_items(entries))
        .with_optional_member("truncated", listing.is_truncated.then_some(true));
    Ok(build_text_result(listing.to_json().as_text()))
}

/// The limit applies while reading, because a server may still be writing the file.
fn read_bytes(file: File) -> Result<Vec<u8>, FileError> {
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(FileError::TooLarge(format!(
            "The file has more than {} MiB. The user can download it from their account page.",
            MAX_FILE_BYTES >> 20
        )));
    }
    Ok(bytes)
}

fn build_content_block(path: &Path, bytes: Vec<u8>) -> RawObject {
    if let Some(mime_type) = detect_image_type(&bytes) {
        return RawObject::new()
            .with_member("type", "image")
            .with_member("data", BASE64_STANDARD.encode(&bytes))
            .with_member("mimeType", mime_type);
    }
    if let Some(text) = decode_text(&bytes) {
        return RawObject::new().with_member("type", "text").with_member("text", text);
    }
    let uri = url::Url::from_file_path(path).map_or_else(|()| "file:///".into(), String::from);
    let resource = RawObject::new()
        .with_member("uri", uri)
        .with_member(
            "mimeType",
            if bytes.starts_with(b"%PDF-") {
                "application/pdf"
            } else {
                "application/octet-stream"
            },
        )
        .with_member("blob", BASE64_STANDARD.encode(&bytes));
    RawObject::new().with_member("type", "resource").with_member("resource", resource)
}

/// Recognizes the formats that models accept, by their signatures.
fn detect_image_type(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}

/// Decodes UTF-8, or UTF-16 with a byte order mark. The mark is removed.
fn decode_text(bytes: &[u8]) -> Option<String> {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => String::from_utf16le(rest).ok(),
        [0xfe, 0xff, rest @ ..] => String::from_utf16be(rest).ok(),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok().map(String::from),
    };
    text.filter(|text| !text.contains('\0'))
}
