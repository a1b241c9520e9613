//! Management operations, with the web pages as an adapter. It knows nothing of MCP transports.

mod audit_reader;
mod backup;
mod clients;
mod error;
mod instance_directories;
mod node_status;
mod pages;
mod server_commands;
mod service;
mod settings;
mod time_input;
mod tool_diff;
mod unmatched_patterns;
mod usage;

pub use audit_reader::{AuditFilter, AuditReader};
pub use backup::{BackupError, BackupSummary, RestoreScope, restore_archive, write_archive};
pub use clients::{
    ClientKind, ImportError, ImportedServer, find_claude_settings_files, import_servers,
    render_config_snippet,
};
pub use error::AdminError;
pub use node_status::{NodeStatus, NodeStatusPublisher, list_node_statuses};
pub use pages::{
    FormSubmission, FormSubmissionQueries, PageState, ReplicaForwarder, build_page_routes,
};
pub use server_commands::{ServerCommand, StorePoller};
pub use service::{Actor, AdminService, CreateKeyRequest, CreatedKey};
pub use settings::{AdminSettings, SharedAdminSettings};
pub use time_input::{TimeInputError, parse_duration_ms, parse_timestamp_ms};
pub use tool_diff::{DefinitionDiff, diff_tool_definitions, escape_nonprintable};
pub use unmatched_patterns::find_unmatched_patterns;
pub use usage::{UsageStats, save_usage_stats};
