//! The stage of the pipeline that replaces a large result with a preview.

use std::sync::Arc;

use gateway_base::generate_random_hex;
use gateway_core::{
    Call, CallTarget, Caller, Invocation, Layer, LayerStack, RawObject, catalog::ToolTarget,
};
use gateway_scheduler::{offload_if_large, reserve_response_bytes, run_offloaded};

use super::{
    ResultToolNames, StoredResults,
    body::{CHUNK_BYTES, SplitResult},
    loading::RESULT_ID_BYTES,
    preview::PreviewBuilder,
    queries::ResultRecord,
    tasks::GET_TASK_RESULT_TOOL_NAME,
};
use crate::token_budget::fits_budget;

/// The tool whose permission a reader of the result needs.
enum ResultSource {
    Upstream(ToolTarget),
    Builtin(String),
}

struct PreparedResult {
    preview: RawObject,
    record: ResultRecord,
    /// Compressed.
    chunks: Vec<Vec<u8>>,
}

impl Layer for StoredResults {
    fn call(self: Arc<Self>, invocation: Invocation, inner: LayerStack) -> Call {
        let max_tokens = self.settings.load().max_tokens;
        let source = match &invocation.target {
            CallTarget::Builtin(target) if target.name == GET_TASK_RESULT_TOOL_NAME => {
                return self.call_task_tool(invocation, inner);
            }
            _ if !invocation.allows_preview || max_tokens == 0 => return inner.call(invocation),
            CallTarget::Upstream(target) => ResultSource::Upstream(target.clone()),
            // A built-in tool without a timeout also bounds the size of its result.
            CallTarget::Builtin(target) if target.timeout.is_none() => {
                return inner.call(invocation);
            }
            CallTarget::Builtin(target) => ResultSource::Builtin(target.name.clone()),
        };
        let caller = invocation.caller.clone();
        inner.call(invocation).then(move |result| async move {
            let result = result?;
            // A token has at least one byte.
            if result.size_hint() <= max_tokens {
                return Ok(result);
            }
            // Boxed, so that a small result's future does not carry its size.
            Ok(Box::pin(self.truncate_result(&caller, source, result, max_tokens)).await)
        })
    }
}

impl StoredResults {
    /// Returns `result` itself if its text fits `max_tokens`, or if it cannot be stored.
    async fn truncate_result(
        &self,
        caller: &Caller,
        source: ResultSource,
        result: RawObject,
        max_tokens: usize,
    ) -> RawObject {
        let prepare = {
            let result = result.clone();
            let caller = caller.clone();
            let tool_names = self.tool_names.load_full();
            move || prepare_result(result, source, &caller, &tool_names, max_tokens)
        };
        let Some(prepared) = run_offloaded(prepare).await else { return result };
        let PreparedResult { preview, record, chunks } = prepared;
        match self.save_result(caller.get_user_id(), &record, &chunks).await {
            Ok(()) => {
                reserve_response_bytes(preview.size_hint()).await;
                offload_if_large(preview.size_hint()).await;
                preview
            }
            Err(error) => {
                let user = &caller.principal.name;
                tracing::warn!(user, %error, "could not store a large result, so it is returned whole");
                offload_if_large(result.size_hint()).await;
                result
            }
        }
    }
}

/// Returns `None` if the text of `result` fits `max_tokens`.
fn prepare_result(
    result: RawObject,
    source: ResultSource,
    caller: &Caller,
    tool_names: &ResultToolNames,
    max_tokens: usize,
) -> Option<PreparedResult> {
    let split = SplitResult::new(&result)?;
    if fits_budget(split.get_document(), max_tokens) {
        return None;
    }
    let id = generate_random_hex::<RESULT_ID_BYTES>();
    let sample = split.sample_json();
    let mut layout = split.build_layout(sample.as_ref());
    let builder = PreviewBuilder {
        result_id: &id,
        split: &split,
        sample: sample.as_ref(),
        layout: &layout,
        tool_names,
        max_tokens,
    };
    let preview = builder.build_preview(&result, caller.protocol_version);
    drop(sample);
    let body = split.into_body(result, &mut layout);
    let (server, tool) = match source {
        ResultSource::Upstream(target) => (target.server.name.clone(), target.tool.name.clone()),
        ResultSource::Builtin(name) => (String::new(), name),
    };
    let layout = serde_json::to_string(&layout).expect("a layout is JSON");
    let record = ResultRecord { id, server, tool, bytes: body.len() as i64, layout };
    let chunks = body.as_bytes().chunks(CHUNK_BYTES).map(lz4_flex::block::compress).collect();
    Some(PreparedResult { preview, record, chunks })
}
