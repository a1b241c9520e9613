//! Remembers the shape of each user's last result from each tool that has no `outputSchema`.
//!
//! A call only hands over a reference to its result. A background task reduces it to a shape, at
//! most once in each interval, unless a search needs the shape earlier.

use std::{collections::HashMap, hash::BuildHasher, sync::Arc, time::Duration};

use gateway_base::{FastHashBuilder, run_blocking};
use gateway_core::{
    Call, CallTarget, Invocation, Layer, LayerStack, RawObject, ResultShapeProvider, UserId,
    catalog::ToolTarget,
};
use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{extract_value, sample::Sample, shape::list_renderings, token_budget::fits_budget};

const MAX_TOOLS_PER_USER: usize = 512;
/// A larger result is not kept. Its preview has its shape.
const MAX_RESULT_BYTES: usize = 4 << 20;
const MAX_SHAPE_BYTES: usize = 2048;
const REDUCTION_INTERVAL: Duration = Duration::from_secs(1);

/// A hash of a server's name and a tool's definition.
type ToolKey = u64;

#[derive(Clone)]
enum LastResult {
    Pending(Arc<RawObject>),
    /// Renderings of its shape, deepest first.
    Reduced(Vec<String>),
}

#[derive(Default)]
pub struct LastResultShapes {
    users: Mutex<HashMap<UserId, LruCache<ToolKey, LastResult>, FastHashBuilder>>,
    hash_builder: FastHashBuilder,
    has_pending_results: Notify,
}

impl Layer for LastResultShapes {
    fn call(self: Arc<Self>, invocation: Invocation, inner: LayerStack) -> Call {
        let CallTarget::Upstream(target) = &invocation.target else {
            return inner.call(invocation);
        };
        if invocation.verbatim || target.tool.definition.get("outputSchema").is_some() {
            return inner.call(invocation);
        }
        let tool_key = self.compute_tool_key(target);
        let principal = invocation.caller.principal.clone();
        inner.call(invocation).map(move |result| {
            result.inspect(|result| self.record_result(&principal.user, tool_key, result))
        })
    }
}

impl ResultShapeProvider for LastResultShapes {
    fn get_result_shape(
        &self,
        user: &UserId,
        target: &ToolTarget,
        max_tokens: usize,
    ) -> Option<String> {
        let renderings = self.reduce_result(user, self.compute_tool_key(target))?;
        renderings.into_iter().find(|rendering| fits_budget(rendering, max_tokens))
    }
}

impl LastResultShapes {
    fn compute_tool_key(&self, target: &ToolTarget) -> ToolKey {
        self.hash_builder.hash_one((&target.server.name, &target.tool.digest))
    }

    fn record_result(&self, user: &UserId, tool_key: ToolKey, result: &RawObject) {
        if result.size_hint() > MAX_RESULT_BYTES || result.is_true("isError") {
            return;
        }
        let pending = LastResult::Pending(Arc::new(result.clone()));
        let mut users = self.users.lock();
        let tools = users.entry(user.clone()).or_insert_with(|| LruCache::new(MAX_TOOLS_PER_USER));
        let previous = tools.insert(tool_key, pending);
        drop(users);
        if !matches!(previous, Some(LastResult::Pending(_))) {
            self.has_pending_results.notify_one();
        }
    }

    /// Replaces a pending result with the renderings of its shape, and returns them.
    fn reduce_result(&self, user: &UserId, tool_key: ToolKey) -> Option<Vec<String>> {
        let last_result = self.users.lock().get(user)?.peek(&tool_key)?.clone();
        let result = match last_result {
            LastResult::Pending(result) => result,
            LastResult::Reduced(renderings) => return Some(renderings),
        };
        let value = extract_value(&result);
        let sample = Sample::new(value.as_text());
        let mut renderings: Vec<_> =
            list_renderings(&sample).filter(|text| text.len() <= MAX_SHAPE_BYTES).collect();
        renderings.dedup();
        let mut users = self.users.lock();
        match users.get_mut(user).and_then(|tools| tools.peek_mut(&tool_key)) {
            Some(LastResult::Pending(newer)) if !Arc::ptr_eq(newer, &result) => {
                self.has_pending_results.notify_one()
            }
            Some(last_result) => *last_result = LastResult::Reduced(renderings.clone()),
            None => {}
        }
        Some(renderings)
    }

    fn list_pending_results(&self) -> Vec<(UserId, ToolKey)> {
        let mut pending = Vec::new();
        for (user, tools) in self.users.lock().iter() {
            let results =
                tools.iter().filter(|(_, result)| matches!(result, LastResult::Pending(_)));
            pending.extend(results.map(|(tool_key, _)| (user.clone(), *tool_key)));
        }
        pending
    }

    pub async fn run_reduction_loop(self: Arc<Self>) {
        loop {
            self.has_pending_results.notified().await;
            tokio::time::sleep(REDUCTION_INTERVAL).await;
            let shapes = self.clone();
            run_blocking(move || {
                for (user, tool_key) in shapes.list_pending_results() {
                    shapes.reduce_result(&user, tool_key);
                }
            })
            .await;
        }
    }
}
