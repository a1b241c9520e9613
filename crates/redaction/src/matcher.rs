//! A set of known secrets, and the search for all of them in one pass over a text.

use std::{collections::BTreeMap, ops::Range, sync::OnceLock};

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use base64::prelude::*;

use crate::{
    detector::find_secrets,
    encoding::Encoding,
    heuristics::{MIN_SECRET_BYTES, is_generated_token, strip_scheme},
};

/// Up to this length, a value of only letters or only digits can be a word or a number of any text.
const MAX_WORD_BYTES: usize = 10;

/// Which values are redacted. Each scope includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RedactionScope {
    /// Only secrets that look random or have an issuer's prefix. For identifiers, which must not
    /// change when the database password is `elasticsearch`.
    GeneratedTokens,
    /// Every detected secret except a short word or number. For text that must stay usable.
    Distinctive,
    /// Every value that can be a secret, and the credentials in any URL. For diagnostic text.
    All,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Confidence {
    /// The value can be an ordinary setting, such as a host name, as well as a key.
    Possible,
    Certain,
}

#[derive(Clone, Default)]
pub(crate) struct SecretSet {
    secrets: BTreeMap<String, Confidence>,
    /// Built by the first search.
    matcher: OnceLock<SecretMatcher>,
}

impl PartialEq for SecretSet {
    fn eq(&self, other: &Self) -> bool {
        self.secrets == other.secrets
    }
}

impl SecretSet {
    pub fn is_empty(&self) -> bool {
        self.secrets.is_empty()
    }

    /// Adds `value`, and the secrets inside it, such as the password of a connection string.
    pub fn insert(&mut self, value: &str, confidence: Confidence) {
        self.matcher.take();
        self.insert_variants(strip_scheme(value.trim()), confidence);
        for secret in find_secrets("", value) {
            self.insert_variants(secret, Confidence::Certain);
        }
    }

    fn insert_variants(&mut self, secret: &str, confidence: Confidence) {
        for variant in list_variants(secret) {
            // Standard error is redacted line by line.
            let parts = variant.lines().map(str::trim).chain([variant.as_str()]);
            for part in parts.filter(|part| part.len() >= MIN_SECRET_BYTES) {
                let stored = self.secrets.entry(part.into()).or_insert(confidence);
                *stored = confidence.max(*stored);
            }
        }
    }

    /// Appends the ranges of `text` that hold a secret.
    pub fn find_ranges(&self, text: &[u8], scope: RedactionScope, ranges: &mut Vec<Range<usize>>) {
        if self.is_empty() {
            return;
        }
        let matcher = self.matcher.get_or_init(|| SecretMatcher::build(&self.secrets));
        // Replacing only one of two overlapping secrets would leave a part of the other.
        for occurrence in matcher.automaton.find_overlapping_iter(text) {
            let pattern = matcher.patterns[occurrence.pattern().as_usize()];
            let is_covered = ranges.last().is_some_and(|last| {
                last.start <= occurrence.start() && occurrence.end() <= last.end
            });
            if is_covered || scope < pattern.narrowest_scope {
                continue;
            }
            let range = if pattern.is_base64 {
                extend_base64_range(text, occurrence.range())
            } else {
                occurrence.range()
            };
            match ranges.last_mut() {
                Some(last) if last.start <= range.end && range.start <= last.end => {
                    *last = last.start.min(range.start)..last.end.max(range.end);
                }
                _ => ranges.push(range),
            }
        }
    }
}

/// A config can hold a secret in an encoded form, which its server decodes and then repeats.
fn list_variants(secret: &str) -> Vec<String> {
    let decode =
        |encoding: Encoding, text: &str| String::from_utf8(encoding.decode(text.as_bytes())?).ok();
    // In a URL's query, `+` and a space are the same.
    let with_spaces = secret.replace('+', " ");
    let mut variants = vec![secret.to_owned(), secret.replace(' ', "+")];
    variants.extend(decode(Encoding::Backslash, secret));
    variants.extend(decode(Encoding::Percent, secret));
    variants.push(decode(Encoding::Percent, &with_spaces).unwrap_or(with_spaces));
    variants.push(secret.replace("''", "'").replace("\"\"", "\""));
    variants.extend(decode_basic_password(secret));
    variants
}

fn decode_basic_password(secret: &str) -> Option<String> {
    let decoded = String::from_utf8(BASE64_STANDARD.decode(secret).ok()?).ok()?;
    let (user, password) = decoded.split_once(':')?;
    // Some services take their key as the user name.
    Some(if password.is_empty() { user } else { password }.to_owned())
}

#[derive(Clone)]
struct SecretMatcher {
    automaton: AhoCorasick,
    /// Indexed by the automaton's pattern id.
    patterns: Vec<PatternAttributes>,
}

#[derive(Clone, Copy)]
struct PatternAttributes {
    narrowest_scope: RedactionScope,
    is_base64: bool,
}

impl SecretMatcher {
    fn build(secrets: &BTreeMap<String, Confidence>) -> Self {
        let mut patterns = BTreeMap::new();
        for (secret, confidence) in secrets {
            let narrowest_scope = get_narrowest_scope(secret, *confidence);
            if *confidence == Confidence::Certain {
                for fragment in list_base64_fragments(secret) {
                    let attributes = PatternAttributes { narrowest_scope, is_base64: true };
                    patterns.entry(fragment).or_insert(attributes);
                }
            }
            // A secret can equal another secret's base64 fragment, and then keeps the narrower
            // scope.
            let narrowest_scope =
                patterns.get(secret).map_or(narrowest_scope, |fragment: &PatternAttributes| {
                    fragment.narrowest_scope.min(narrowest_scope)
                });
            patterns
                .insert(secret.clone(), PatternAttributes { narrowest_scope, is_base64: false });
        }
        // A DFA would take megabytes for one JWT, and each instance has its own automaton.
        let automaton = AhoCorasick::builder()
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(patterns.keys())
            .expect("the secrets of one server have fewer than 2^31 states");
        Self { automaton, patterns: patterns.into_values().collect() }
    }
}

fn get_narrowest_scope(secret: &str, confidence: Confidence) -> RedactionScope {
    if confidence == Confidence::Possible || !is_distinctive(secret) {
        RedactionScope::All
    } else if is_generated_token(secret) {
        RedactionScope::GeneratedTokens
    } else {
        RedactionScope::Distinctive
    }
}

/// The secret parts of a URL are in the set separately, so the URL itself is not distinctive.
fn is_distinctive(secret: &str) -> bool {
    let is_word = secret.len() <= MAX_WORD_BYTES
        && (secret.bytes().all(|byte| byte.is_ascii_alphabetic())
            || secret.bytes().all(|byte| byte.is_ascii_digit()));
    !is_word && !secret.starts_with("http://") && !secret.starts_with("https://")
}

/// Returns the base64 digits that `secret` alone determines, for each of its three alignments in a
/// longer text such as `user:secret`.
fn list_base64_fragments(secret: &str) -> Vec<String> {
    let mut fragments = Vec::new();
    for padding_length in 0..3 {
        let padded = " ".repeat(padding_length) + secret;
        let digit_range = (padding_length * 8).div_ceil(6)..padded.len() * 8 / 6;
        for engine in [&BASE64_STANDARD_NO_PAD, &BASE64_URL_SAFE_NO_PAD] {
            fragments.push(engine.encode(&padded)[digit_range.clone()].to_owned());
        }
    }
    fragments
}

/// The digits next to a fragment encode some bits of the secret too.
fn extend_base64_range(text: &[u8], range: Range<usize>) -> Range<usize> {
    let is_digit = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+/-_".contains(byte);
    let start = range.start - text[..range.start].iter().rev().take_while(is_digit).count();
    let end = range.end + text[range.end..].iter().take_while(is_digit).count();
    start..end + text[end..].iter().take(2).take_while(|byte| **byte == b'=').count()
}
