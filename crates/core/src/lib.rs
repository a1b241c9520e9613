//! The types that every layer of the pipeline shares, and the registry of upstream servers with
//! their connections, catalogs and credentials. It has no HTTP server, search or activation.

pub mod audit;
pub mod caller;
pub mod catalog;
pub mod credentials;
pub mod fingerprint;
mod invoker;
pub mod layer;
pub mod permissions;
pub mod ranking;
pub mod redaction;
pub mod registry;
mod resource_provider;
mod result_shapes;
pub mod server;
mod stderr;
mod task_results;
pub mod tokens;
pub mod upstream;
pub mod weak_session_map;

pub use caller::{Caller, UserId};
pub use futures_util::future::BoxFuture;
pub use gateway_protocol::ProtocolVersion;
pub use gateway_protocol::call::{
    Call, CallError, CallEvent, CallResult, CallUpdate, EventReceiver, EventSender, InputRequest,
};
pub use gateway_protocol::json::{RawJson, RawObject};
pub use invoker::{CallOrigin, ToolInvoker};
pub use layer::{
    BuiltinTarget, BuiltinTool, BuiltinToolProvider, CallTarget, ForwardedRequest, Invocation,
    Layer, LayerStack, PendingInvocation, PromotionPolicy, ROUTER_TOOL_PREFIX, Resolution,
    ToolListing, ToolRequest,
};
pub use resource_provider::{ResourcePage, ResourceProvider, ResourceSubscription};
pub use result_shapes::ResultShapeProvider;
pub use task_results::StoredTaskResults;
