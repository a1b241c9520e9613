//! Calling a tool from inside the gateway, through the same pipeline as an MCP request.

use crate::{Call, Caller, RawObject};

/// The source of a tool call that is not an MCP request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallOrigin {
    /// A person named the tool on the command line or in the playground. That satisfies `confirm`,
    /// and permits app-only tools.
    Person,
    /// A built-in tool calls on behalf of a model, so `confirm` and app-only tools are rejected.
    /// With `is_read_only`, so is every tool that is not marked read-only.
    BuiltinTool { is_read_only: bool },
}

/// Implemented by the pipeline.
pub trait ToolInvoker: Send + Sync + 'static {
    /// Calls the tool with the public `name` as `caller`, with limits, access rules and audit.
    /// The call is synchronous: it is never promoted to a task.
    fn invoke_tool(
        &self,
        caller: Caller,
        name: &str,
        arguments: RawObject,
        origin: CallOrigin,
    ) -> Call;
}
