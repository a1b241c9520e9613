//! Applies `gateway_redaction` to a server: which secrets it has, and how its messages are
//! redacted.

pub(crate) mod messages;
mod server_secrets;

pub(crate) use server_secrets::build_credential_redactor;
pub use server_secrets::build_server_redactor;
