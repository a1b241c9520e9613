//! Resources that the gateway itself serves.

use std::sync::Arc;

use crate::{BoxFuture, CallError, CallResult, Caller, EventSender, RawJson};

/// Sends update notifications while it is polled, and completes when no more can follow.
pub type ResourceSubscription = BoxFuture<'static, ()>;

#[derive(Default)]
pub struct ResourcePage {
    pub resources: Vec<RawJson>,
    pub next_cursor: Option<String>,
}

/// Serves the URIs with one prefix, on every endpoint except `/servers/<name>/mcp`.
/// Each method must check that the resource belongs to `caller`.
pub trait ResourceProvider: Send + Sync + 'static {
    /// For example `task://`.
    fn get_uri_prefix(&self) -> &'static str;

    /// Returns the provider's entry for `resources/templates/list`.
    fn build_template(&self) -> RawJson;

    fn list_resources<'a>(
        &'a self,
        caller: &'a Caller,
        cursor: Option<&'a str>,
    ) -> BoxFuture<'a, Result<ResourcePage, CallError>>;

    /// Returns the result of `resources/read`.
    fn read_resource<'a>(&'a self, caller: &'a Caller, uri: &'a str) -> BoxFuture<'a, CallResult>;

    /// Completes once the subscription is established. Its notifications go to `events`.
    fn watch_resource(
        self: Arc<Self>,
        caller: Caller,
        uri: String,
        events: EventSender,
    ) -> BoxFuture<'static, Result<ResourceSubscription, CallError>>;
}
