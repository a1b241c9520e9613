//! The user's files on the account page: the listing, upload, download and deletion.

use std::path::Path;

use axum::{
    body::{Body, Bytes, to_bytes},
    extract::{Query, Request},
    response::IntoResponse,
};
use futures_util::StreamExt;
use gateway_auth::HttpError;
use gateway_base::run_blocking;
use gateway_core::audit::{AuditEntry, AuditOutcome};
use gateway_results::files::{
    DirectoryEntry, FileError, MAX_UPLOAD_BYTES, PendingUpload, UserDirectory,
};
use gateway_scheduler::{offload, offload_io};
use http::{StatusCode, header};
use maud::{Markup, html};
use multer::{Constraints, Field, Multipart, SizeLimit};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;

use super::{
    error::{PageError, PageResult},
    request::{AuthenticatedUser, append_query},
    widgets::{format_compact_number, render_action_button, render_relative_time, render_table},
};

pub const FILES_PATH: &str = "/account/files";
/// A file, with the form's other fields and the multipart framing.
pub const MAX_UPLOAD_REQUEST_BYTES: usize = MAX_UPLOAD_BYTES as usize + (64 << 10);
const DOWNLOAD_BUFFER_BYTES: usize = 64 << 10;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct FileQuery {
    /// The file to download, or the directory to upload to.
    path: String,
}

impl From<FileError> for PageError {
    fn from(error: FileError) -> Self {
        let status = match error {
            FileError::NotFound => StatusCode::NOT_FOUND,
            FileError::Forbidden => StatusCode::FORBIDDEN,
            FileError::AlreadyExists => StatusCode::CONFLICT,
            FileError::UploadTooLarge | FileError::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            FileError::Io(_) => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, error)
    }
}

impl From<multer::Error> for PageError {
    fn from(error: multer::Error) -> Self {
        match error {
            multer::Error::StreamSizeExceeded { .. } => FileError::UploadTooLarge.into(),
            _ => Self::from_bad_request(format!("The upload could not be read: {error}.")),
        }
    }
}

/// Runs the blocking `operation` on the signed-in user's directory.
async fn access_directory<T: Send + 'static>(
    session: &AuthenticatedUser,
    path: &str,
    operation: impl FnOnce(&UserDirectory, &str) -> Result<T, FileError> + Send + 'static,
) -> Result<T, FileError> {
    let settings = session.state.settings.load_full();
    let user = session.principal.user.clone();
    let path = path.to_owned();
    run_blocking(move || operation(&UserDirectory::open(&settings.process, &user)?, &path)).await
}

fn record_file_event(session: &AuthenticatedUser, event: &'static str, path: &str) {
    let entry = AuditEntry::new(event, AuditOutcome::Ok);
    session.record_audit_entry(AuditEntry { target: format!("{path:.512}").into(), ..entry });
}

fn join_path(directory: &str, name: &str) -> String {
    if directory.is_empty() { name.into() } else { format!("{directory}/{name}") }
}

fn get_parent_path(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

fn build_listing_path(directory: &str) -> String {
    append_query("/account", &[("directory", directory)]) + "#files"
}

/// A failure is shown in the card, so that the rest of the account page stays usable.
pub async fn render_files(session: &AuthenticatedUser, directory: &str) -> Markup {
    let build_files_href =
        |path: &str| session.build_href(&append_query(FILES_PATH, &[("path", path)]));
    let render_row = |entry: &DirectoryEntry| {
        let path = join_path(directory, &entry.name);
        let contents = if entry.is_directory { " and everything in it" } else { "" };
        let confirmation = format!("Delete {}{contents}?", entry.name);
        html! {
            @if entry.is_directory {
                td { a href=(session.build_href(&build_listing_path(&path))) { (entry.name) "/" } } td {}
            } @else {
                td { a href=(build_files_href(&path)) { (entry.name) } }
                td { (format_compact_number(entry.bytes as f64)) }
            }
            td { (render_relative_time(entry.modified_at)) }
            td.actions { (render_action_button("Delete", "delete_file", &[("id", &path)], Some(&confirmation))) }
        }
    };
    let listing = access_directory(session, directory, UserDirectory::list_entries).await;
    offload().await;
    html! {
        p #files { "Your servers and your model can use these files." }
        @if !directory.is_empty() {
            p { code { (directory) } " " a href=(session.build_href(&build_listing_path(get_parent_path(directory)))) { "Parent directory" } }
        }
        @match listing {
            Ok(listing) => {
                (render_table(&["Name", "Bytes", "Changed", ""], listing.entries.iter().map(render_row), "There are no files here."))
                @if listing.is_truncated { p.quiet { "Only " (listing.entries.len()) " entries are shown." } }
            }
            Err(error) => p role="alert" { (error) }
        }
        form.row method="post" action=(build_files_href(directory)) enctype="multipart/form-data" {
            label { "File, up to " (MAX_UPLOAD_BYTES >> 20) " MiB" input type="file" name="file" required; }
            label { span { input type="checkbox" name="replace"; " Replace a file of the same name" } }
            button { "Upload" }
        }
    }
}

pub async fn delete_file(session: &AuthenticatedUser, path: &str) -> PageResult {
    access_directory(session, path, UserDirectory::delete_entry).await?;
    record_file_event(session, "file.delete", path);
    Ok(session.redirect_to_path(&build_listing_path(get_parent_path(path))))
}

/// A server chooses the content. So whatever it is, a browser must save it and never render it.
pub async fn download_file(
    session: AuthenticatedUser,
    Query(FileQuery { path }): Query<FileQuery>,
) -> PageResult {
    let permit = session.acquire_call_permit()?;
    let (file, byte_count) = access_directory(&session, &path, UserDirectory::open_file).await?;
    record_file_event(&session, "file.download", &path);
    let name = Path::new(&path).file_name().unwrap_or_default().to_string_lossy();
    let encoded_name = utf8_percent_encode(&name, NON_ALPHANUMERIC).to_string().replace("%2E", ".");
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{encoded_name}")),
        (header::CONTENT_SECURITY_POLICY, "sandbox; default-src 'none'".into()),
        (header::CONTENT_LENGTH, byte_count.to_string()),
    ];
    let reader = tokio::fs::File::from_std(file).take(byte_count);
    let chunks = ReaderStream::with_capacity(reader, DOWNLOAD_BUFFER_BYTES).inspect(move |_| {
        // The permit bounds the user's open files until the download ends.
        let _ = &permit;
    });
    Ok((headers, Body::from_stream(chunks)).into_response())
}

pub async fn upload_file(
    session: AuthenticatedUser,
    Query(FileQuery { path: directory }): Query<FileQuery>,
    request: Request,
) -> PageResult {
    let _permit = session.acquire_call_permit()?;
    let content_type =
        request.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let boundary = multer::parse_boundary(content_type.unwrap_or_default())?;
    let constraints = Constraints::new()
        .size_limit(SizeLimit::new().whole_stream(MAX_UPLOAD_REQUEST_BYTES as u64));
    let mut form =
        Multipart::with_constraints(request.into_body().into_data_stream(), boundary, constraints);
    let mut may_replace = false;
    let mut file = None;
    while let Some(field) = form.next_field().await? {
        match field.name() {
            Some("replace") => may_replace = true,
            Some("file") if file.is_some() => {
                return Err(PageError::from_bad_request("Upload one file at a time."));
            }
            Some("file") => file = Some(receive_file(&session, &directory, field).await?),
            _ => {}
        }
    }
    let (name, upload) =
        file.ok_or_else(|| PageError::from_bad_request("The form has no `file`."))?;
    run_blocking(move || upload.commit(may_replace)).await?;
    record_file_event(&session, "file.upload", &join_path(&directory, &name));
    Ok(session.redirect_to_path(&build_listing_path(&directory)))
}

/// Returns the file's name and its uncommitted content.
async fn receive_file(
    session: &AuthenticatedUser,
    directory: &str,
    mut field: Field<'_>,
) -> Result<(String, PendingUpload), PageError> {
    let name = field.file_name().unwrap_or_default().to_owned();
    let file_name = name.clone();
    let mut upload = access_directory(session, directory, move |files, path| {
        files.start_upload(path, &file_name)
    })
    .await?;
    offload_io(async {
        while let Some(chunk) = field.chunk().await? {
            upload.append_bytes(&chunk)?;
        }
        Ok((name, upload))
    })
    .await
}

/// For forwarding to another replica, which may have to be retried.
pub async fn read_upload_body(body: Body) -> Result<Bytes, HttpError> {
    let result = to_bytes(body, MAX_UPLOAD_REQUEST_BYTES).await;
    result.map_err(|_| {
        HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, FileError::UploadTooLarge.to_string())
    })
}
