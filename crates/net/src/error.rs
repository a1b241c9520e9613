//! Formatting of HTTP client errors.

use std::error::Error;

/// Formats `error` with its sources and without its URL, which may contain a secret.
pub fn describe_error(error: reqwest::Error) -> String {
    format_error_chain(&error.without_url())
}

pub(crate) fn format_error_chain(error: &dyn Error) -> String {
    let chain = std::iter::successors(Some(error), |error| (*error).source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
