//! The state of a scheduled future, which is thread-local while that future is polled.

use std::cell::RefCell;

use crate::{Permit, Share};

/// The kind of thread on which a poll runs. Each variant also satisfies a request for an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Eq, Ord)]
pub(crate) enum Placement {
    Relay,
    /// On a blocking thread, without a permit.
    Io,
    /// On a blocking thread, with a permit of `Resource::ComputeThreads`.
    Compute,
}

pub(crate) struct TaskContext {
    pub share: Share,
    pub placement: Placement,
    /// Where the next poll must run.
    pub requested_placement: Placement,
    /// Of `Resource::ResponseBytes`.
    pub reservation: Option<Permit>,
}

thread_local! {
    static CURRENT_CONTEXT: RefCell<Option<TaskContext>> = const { RefCell::new(None) };
}

/// Returns `None` outside a scheduled future.
pub(crate) fn with_context<T>(operation: impl FnOnce(&mut TaskContext) -> T) -> Option<T> {
    CURRENT_CONTEXT.with_borrow_mut(|context| context.as_mut().map(operation))
}

/// Makes `context` current while `operation` runs. Scopes may nest.
pub(crate) fn enter_context<T>(
    context: &mut Option<TaskContext>,
    operation: impl FnOnce() -> T,
) -> T {
    /// Restores the outer context, also after a panic.
    struct RestoreOnDrop<'a>(&'a mut Option<TaskContext>);

    impl Drop for RestoreOnDrop<'_> {
        fn drop(&mut self) {
            swap_context(self.0);
        }
    }

    swap_context(context);
    let _guard = RestoreOnDrop(context);
    operation()
}

fn swap_context(context: &mut Option<TaskContext>) {
    CURRENT_CONTEXT.with_borrow_mut(|current| std::mem::swap(current, context));
}
