//! Serves the document of a stored result as `result://<resultId>`.

use std::sync::Arc;

use gateway_core::{
    BoxFuture, CallError, CallResult, Caller, EventSender, RawJson, RawObject, ResourcePage,
    ResourceProvider, ResourceSubscription,
};
use gateway_scheduler::run_offloaded;
use serde_json::json;

use super::StoredResults;

pub const RESULT_URI_PREFIX: &str = "result://";

impl ResourceProvider for StoredResults {
    fn get_uri_prefix(&self) -> &'static str {
        RESULT_URI_PREFIX
    }

    fn build_template(&self) -> RawJson {
        let description = "The whole text of a result that was previewed";
        json!({ "uriTemplate": "result://{resultId}", "name": "result", "description": description })
            .into()
    }

    /// A result is reached through its preview's link, and is not listed.
    fn list_resources<'a>(
        &'a self,
        _caller: &'a Caller,
        _cursor: Option<&'a str>,
    ) -> BoxFuture<'a, Result<ResourcePage, CallError>> {
        Box::pin(async { Ok(ResourcePage::default()) })
    }

    fn read_resource<'a>(&'a self, caller: &'a Caller, uri: &'a str) -> BoxFuture<'a, CallResult> {
        Box::pin(async move {
            let stored =
                self.open_result(caller, uri.trim_start_matches(RESULT_URI_PREFIX)).await?;
            let is_json = stored.layout.json_range == Some(0..stored.layout.document_bytes);
            let contents = RawObject::new()
                .with_member("uri", uri)
                .with_member("mimeType", if is_json { "application/json" } else { "text/plain" });
            let document = stored.load_document().await?;
            let serialize =
                move || RawJson::from_items([contents.with_member("text", document).into()]);
            Ok(RawObject::new().with_member("contents", run_offloaded(serialize).await))
        })
    }

    /// A result never changes, so its subscription is complete at once.
    fn watch_resource(
        self: Arc<Self>,
        caller: Caller,
        uri: String,
        _events: EventSender,
    ) -> BoxFuture<'static, Result<ResourceSubscription, CallError>> {
        Box::pin(async move {
            self.open_result(&caller, uri.trim_start_matches(RESULT_URI_PREFIX)).await?;
            let subscription: ResourceSubscription = Box::pin(async {});
            Ok(subscription)
        })
    }
}
