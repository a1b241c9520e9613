//! Connects tasks with stored results, whose crates do not depend on each other.

use crate::{BoxFuture, CallResult, Caller, RawObject, UserId};

/// Each method does nothing unless a task's `result` is the preview of a stored result.
pub trait StoredTaskResults: Send + Sync + 'static {
    /// Makes the stored result expire with its task, at `expires_at`.
    fn retain_task_result<'a>(
        &'a self,
        user: &'a UserId,
        result: &'a RawObject,
        expires_at: i64,
    ) -> BoxFuture<'a, ()>;

    /// Checks that `caller` may still read the stored result. Returns the whole result unless
    /// `allows_preview`.
    fn resolve_task_result<'a>(
        &'a self,
        caller: &'a Caller,
        result: RawObject,
        allows_preview: bool,
    ) -> BoxFuture<'a, CallResult>;
}
