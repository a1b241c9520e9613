//! Detects the secrets in settings, and redacts them in text, also where they are encoded.
//!
//! It knows no config format and no protocol: the caller selects a [`RedactionScope`] for each
//! text.

mod assignments;
mod detector;
mod encoding;
mod heuristics;
mod matcher;
mod possible_secrets;
mod redactor;
#[cfg(test)]
mod tests;
mod token_history;

pub use detector::{find_argument_secrets, find_secrets, split_assignment};
pub use heuristics::strip_scheme;
pub use matcher::RedactionScope;
pub use possible_secrets::{find_possible_argument_secrets, find_possible_secrets};
pub use redactor::{Redactor, SecretSearch, merge_ranges};
pub use token_history::TokenHistory;
