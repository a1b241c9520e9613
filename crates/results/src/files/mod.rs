//! A user's files: the directory that servers know as `${user_dir}`, and the tool that reads it.

mod directory;
mod tool;
mod upload;

pub use self::{
    directory::{DirectoryEntry, DirectoryListing, FileError, UserDirectory},
    tool::{FileTool, READ_FILE_TOOL_NAME},
    upload::{MAX_UPLOAD_BYTES, PendingUpload},
};
