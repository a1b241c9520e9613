//! The advisor's tables: embeddings, generated examples and search feedback.

mod generated_examples;
mod search_feedback;
mod vectors;

pub use generated_examples::{ExamplesByHash, GeneratedExampleQueries};
pub use search_feedback::{SearchFeedback, SearchFeedbackQueries};
pub use vectors::VectorQueries;
