//! The token that identifies one rendering of a page's forms. It is a nonce, and authorizes
//! nothing.

use gateway_base::{generate_random_hex, time::get_unix_time_ms};

pub const TOKEN_FIELD_NAME: &str = "form_token";
const NONCE_BYTES: usize = 16;
/// Between the replica that rendered a page and the one that receives its form.
const MAX_CLOCK_SKEW_MS: i64 = 5 * 60_000;

#[derive(Debug, PartialEq)]
pub struct FormToken {
    pub issued_at: i64,
    nonce: String,
}

impl FormToken {
    pub fn generate() -> Self {
        Self { issued_at: get_unix_time_ms(), nonce: generate_random_hex::<NONCE_BYTES>() }
    }

    /// Returns `None` if the URL-encoded `body` has no token, or a malformed one.
    pub fn parse_from_form(body: &[u8]) -> Option<Self> {
        let (_, value) =
            url::form_urlencoded::parse(body).find(|(name, _)| name == TOKEN_FIELD_NAME)?;
        let (issued_at, nonce) = value.split_once('-')?;
        let issued_at = issued_at.parse().ok()?;
        let is_valid =
            nonce.len() == 2 * NONCE_BYTES && issued_at <= get_unix_time_ms() + MAX_CLOCK_SKEW_MS;
        is_valid.then(|| Self { issued_at, nonce: nonce.into() })
    }

    /// Adds a hidden field to each POST form.
    pub fn insert_into_forms(&self, page: &str) -> String {
        let Self { issued_at, nonce } = self;
        let field = format!(
            r#"<input type="hidden" name="{TOKEN_FIELD_NAME}" value="{issued_at}-{nonce}">"#
        );
        rewrite_post_form_tags(page, |tag| format!("{tag}{field}"))
    }
}

/// maud escapes `<`, `>` and `"` in all values, so only real start tags match.
pub fn rewrite_post_form_tags(page: &str, rewrite: impl Fn(&str) -> String) -> String {
    let mut output = String::with_capacity(page.len());
    for segment in page.split_inclusive('>') {
        if segment.contains("<form ") && segment.contains(r#" method="post""#) {
            output.push_str(&rewrite(segment));
        } else {
            output.push_str(segment);
        }
    }
    output
}

#[cfg(test)]
mod tests {
    use maud::html;

    use super::*;

    #[test]
    fn token_is_inserted_only_into_post_forms() {
        let page = html! {
            form role="search" {}
            p { r#"<form method="post">"# }
            form.row data-confirm="a > b" method="post" { button {} }
        };
        let token = FormToken { issued_at: 7, nonce: "n".into() };
        let expected = page
            .0
            .replace("<button>", r#"<input type="hidden" name="form_token" value="7-n"><button>"#);
        assert_eq!(token.insert_into_forms(&page.0), expected);
    }

    #[test]
    fn malformed_and_future_tokens_are_rejected() {
        let nonce = "0".repeat(2 * NONCE_BYTES);
        let parse =
            |value: &str| FormToken::parse_from_form(format!("form_token={value}").as_bytes());
        let expected = FormToken { issued_at: 7, nonce: nonce.clone() };
        assert_eq!(parse(&format!("7-{nonce}")), Some(expected));
        for value in ["", "7", "7-short", &format!("x-{nonce}"), &format!("{}-{nonce}", i64::MAX)] {
            assert_eq!(parse(value), None, "{value}");
        }
    }
}
