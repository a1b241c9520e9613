//! Connects search with the shapes of past results, whose crates do not depend on each other.

use crate::{UserId, catalog::ToolTarget};

pub trait ResultShapeProvider: Send + Sync + 'static {
    /// Returns the type of the last result that `user` got from `target`, without its values, in at
    /// most `max_tokens`. It may have to parse that result, so it must not run on a relay thread.
    fn get_result_shape(
        &self,
        user: &UserId,
        target: &ToolTarget,
        max_tokens: usize,
    ) -> Option<String>;
}
