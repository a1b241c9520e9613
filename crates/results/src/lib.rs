//! Keeps large tool results out of a model's context. It is independent of transports.

mod content;
pub mod files;
mod json;
mod last_shapes;
mod sample;
pub mod scripts;
mod shape;
pub mod stored;
mod token_budget;
mod value;

pub use crate::{last_shapes::LastResultShapes, value::extract_value};
