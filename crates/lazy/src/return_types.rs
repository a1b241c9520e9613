//! The `returns` of a tool in a search response: the type of the value that a script gets from it.

use std::sync::Arc;

use gateway_core::{ResultShapeProvider, UserId, catalog::ToolTarget, tokens::count_tokens};

use crate::signature::list_type_renderings;

pub struct ReturnTypes {
    pub user: UserId,
    pub result_shapes: Option<Arc<dyn ResultShapeProvider>>,
}

impl ReturnTypes {
    /// Uses `outputSchema`, or else the user's last result. Nested objects are collapsed to fit
    /// `max_tokens`.
    pub fn render_return_type(&self, target: &ToolTarget, max_tokens: usize) -> Option<String> {
        let return_type = match target.tool.definition.get("outputSchema") {
            Some(schema) => list_type_renderings(schema)
                .find(|text| text.len() <= 16 * max_tokens && count_tokens(text) <= max_tokens),
            None => self.result_shapes.as_ref()?.get_result_shape(&self.user, target, max_tokens),
        };
        return_type.filter(|text| !["any", "object"].contains(&text.as_str()))
    }
}
