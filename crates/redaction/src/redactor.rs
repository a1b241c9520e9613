//! Replaces known secrets in text and in JSON strings, in linear time and memory.

use std::{fmt, ops::Range, sync::Arc};

use gateway_base::REDACTION_PLACEHOLDER;

use crate::{
    TokenHistory,
    encoding::Encoding,
    heuristics::MIN_SECRET_BYTES,
    matcher::{Confidence, RedactionScope, SecretSet},
};

/// The layers that are decoded, outermost first. The text is searched before and after each.
const ENCODING_LAYERS: [Encoding; 5] = [
    Encoding::Backslash,
    Encoding::Backslash,
    Encoding::Html,
    Encoding::Percent,
    Encoding::Percent,
];
/// A shorter userinfo without a password is a user name, as in `ssh://git@host`.
const MIN_USERINFO_TOKEN_BYTES: usize = 16;

#[derive(Clone, Default)]
pub struct Redactor {
    secrets: Arc<SecretSet>,
    token_history: Option<TokenHistory>,
}

/// Tokens are the state of an instance, so they do not make two configs differ.
impl PartialEq for Redactor {
    fn eq(&self, other: &Self) -> bool {
        self.secrets == other.secrets
    }
}

impl fmt::Debug for Redactor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(REDACTION_PLACEHOLDER)
    }
}

impl Redactor {
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        Self::default().with_secrets(secrets)
    }

    /// Returns a copy that also redacts `secrets`.
    #[must_use]
    pub fn with_secrets<'a>(&self, secrets: impl IntoIterator<Item = &'a str>) -> Self {
        self.with_values(secrets, Confidence::Certain)
    }

    /// Returns a copy that also redacts `values`, in [`RedactionScope::All`] only.
    #[must_use]
    pub fn with_possible_secrets<'a>(&self, values: impl IntoIterator<Item = &'a str>) -> Self {
        self.with_values(values, Confidence::Possible)
    }

    /// Also redacts the tokens that `history` has, now or later.
    #[must_use]
    pub fn with_token_history(self, history: TokenHistory) -> Self {
        Self { token_history: Some(history), ..self }
    }

    fn with_values<'a>(
        &self,
        values: impl IntoIterator<Item = &'a str>,
        confidence: Confidence,
    ) -> Self {
        let mut redactor = self.clone();
        for value in values {
            Arc::make_mut(&mut redactor.secrets).insert(value, confidence);
        }
        redactor
    }

    /// Redacts `text` in [`RedactionScope::All`].
    pub fn redact_diagnostic(&self, text: &str) -> String {
        self.redact_text(text, RedactionScope::All)
    }

    pub fn redact_text(&self, text: &str, scope: RedactionScope) -> String {
        let ranges = self.create_search().find_ranges(text.as_bytes(), scope, &ENCODING_LAYERS);
        replace_ranges(text, &ranges)
    }

    /// For redacting many strings, such as those of one JSON document.
    pub fn create_search(&self) -> SecretSearch {
        let tokens = self.token_history.as_ref().map(TokenHistory::get_secret_set);
        let secret_sets = tokens.into_iter().chain([self.secrets.clone()]);
        SecretSearch { secret_sets: secret_sets.filter(|set| !set.is_empty()).collect() }
    }
}

/// The secrets as they were when one redaction started.
pub struct SecretSearch {
    secret_sets: Vec<Arc<SecretSet>>,
}

impl SecretSearch {
    /// A fast check. If it returns `false`, no string of the JSON text `json` needs redaction.
    pub fn can_match(&self, json: &str, scope: RedactionScope) -> bool {
        !self.secret_sets.is_empty() || (scope == RedactionScope::All && json.contains('@'))
    }

    /// `escaped` is the text between a JSON string's quotes. Returns `None` if it holds no secret.
    /// Every byte outside a secret stays as it is.
    pub fn redact_json_string(&self, escaped: &str, scope: RedactionScope) -> Option<String> {
        if escaped.len() < MIN_SECRET_BYTES {
            return None;
        }
        // Only the decoded string is searched, because a match in `escaped` could split an escape.
        let decoded = Encoding::Backslash.decode(escaped.as_bytes());
        let text = decoded.as_deref().unwrap_or(escaped.as_bytes());
        let mut ranges = self.find_ranges(text, scope, &ENCODING_LAYERS);
        Encoding::Backslash.map_to_source(escaped.as_bytes(), &mut ranges);
        (!ranges.is_empty()).then(|| replace_ranges(escaped, &ranges))
    }

    /// Returns sorted, disjoint ranges.
    fn find_ranges(
        &self,
        text: &[u8],
        scope: RedactionScope,
        layers: &[Encoding],
    ) -> Vec<Range<usize>> {
        let mut ranges = Vec::new();
        for (index, encoding) in layers.iter().enumerate() {
            if let Some(decoded) = encoding.decode(text) {
                ranges = self.find_ranges(&decoded, scope, &layers[index + 1..]);
                encoding.map_to_source(text, &mut ranges);
                break;
            }
        }
        for secret_set in &self.secret_sets {
            secret_set.find_ranges(text, scope, &mut ranges);
        }
        if scope == RedactionScope::All {
            ranges.extend(find_userinfo_ranges(text));
        }
        merge_ranges(&mut ranges);
        ranges
    }
}

/// Covers credentials that the config does not have, such as those of an inherited proxy variable.
fn find_userinfo_ranges(text: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let separators =
        memchr::memchr_iter(b':', text).filter(|index| text[*index..].starts_with(b"://"));
    separators.filter_map(|index| {
        let start = index + "://".len();
        let is_in_authority =
            |byte: &&u8| !byte.is_ascii_whitespace() && !b"/\"<>\\".contains(byte);
        let authority = &text[start..][..text[start..].iter().take_while(is_in_authority).count()];
        let userinfo = &authority[..memchr::memrchr(b'@', authority)?];
        let is_secret = userinfo.contains(&b':') || userinfo.len() >= MIN_USERINFO_TOKEN_BYTES;
        is_secret.then_some(start..start + userinfo.len())
    })
}

/// Sorts `ranges`, and joins those that overlap or are adjacent.
pub fn merge_ranges(ranges: &mut Vec<Range<usize>>) {
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, previous| {
        let is_joined = next.start <= previous.end;
        if is_joined {
            previous.end = previous.end.max(next.end);
        }
        is_joined
    });
}

fn replace_ranges(text: &str, ranges: &[Range<usize>]) -> String {
    let mut redacted = String::with_capacity(text.len());
    let mut offset = 0;
    for range in ranges {
        redacted.extend([&text[offset..range.start], REDACTION_PLACEHOLDER]);
        offset = range.end;
    }
    redacted + &text[offset..]
}
