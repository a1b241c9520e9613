//! Detection of object keys that JSON parsers resolve differently.
//!
//! Parsers disagree on which of two duplicate keys counts, and some match keys case-insensitively.
//! A server could then read another value than the one that the gateway authorized.

use super::RawObject;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum AmbiguousKey {
    #[error("the key `{0}` occurs more than once")]
    Duplicate(String),
    #[error("the key {actual:?} is a variant of `{expected}`, which must be spelled exactly")]
    CaseVariant { actual: String, expected: String },
}

impl RawObject {
    /// Fails if one of `keys` is duplicated or occurs in another letter case. Other keys are not checked.
    pub fn check_keys(&self, keys: &[impl AsRef<str>]) -> Result<(), AmbiguousKey> {
        let keys = || keys.iter().map(AsRef::as_ref);
        for (index, (actual, _)) in self.iter().enumerate() {
            if keys().any(|key| key == actual) {
                if self.iter().take(index).any(|(earlier, _)| earlier == actual) {
                    return Err(AmbiguousKey::Duplicate(actual.into()));
                }
            } else if let Some(expected) = keys().find(|key| matches_case_folded(actual, key)) {
                let actual = format!("{actual:.128}");
                return Err(AmbiguousKey::CaseVariant { actual, expected: expected.into() });
            }
        }
        Ok(())
    }
}

/// Whether a case-insensitive parser could treat both strings as equal.
pub fn matches_case_folded(left: &str, right: &str) -> bool {
    fold_case(left).eq(fold_case(right))
}

/// Stops at NUL, as parsers that use C strings do.
fn fold_case(text: &str) -> impl Iterator<Item = char> {
    text.chars().take_while(|character| *character != '\0').map(|character| {
        if character.is_ascii() {
            return character.to_ascii_lowercase();
        }
        // The round trip maps U+017F to `s` and U+212A to `k` (Go), and U+0130 and U+0131 to `i` (Java).
        let uppercase = character.to_uppercase().next().unwrap_or(character);
        uppercase.to_lowercase().next().unwrap_or(uppercase)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_text(text: &str) -> Result<(), AmbiguousKey> {
        RawObject::parse(text.to_owned(), 8).unwrap().check_keys(&["name", "taskId"])
    }

    #[test]
    fn duplicates_are_detected_after_unescaping() {
        for text in [r#"{"name":1,"name":1}"#, r#"{"na\u006de":1,"x":2,"name":3}"#] {
            assert_eq!(check_text(text), Err(AmbiguousKey::Duplicate("name".into())), "{text}");
        }
    }

    #[test]
    fn case_variants_are_detected_with_or_without_the_exact_key() {
        let variants = [
            "Name",
            r"\u004eAME",
            r"name\u0000x",
            "taskid",
            "ta\u{17f}kId",
            r"tas\u212aId",
            "task\u{130}d",
            "task\u{131}d",
        ];
        for key in variants {
            for text in [format!(r#"{{"{key}":1}}"#), format!(r#"{{"name":1,"{key}":2}}"#)] {
                std::assert_matches!(
                    check_text(&text),
                    Err(AmbiguousKey::CaseVariant { .. }),
                    "{text}"
                );
            }
        }
    }

    #[test]
    fn other_keys_and_nested_objects_are_not_checked() {
        let text = r#"{"name":{"name":1,"Name":2},"names":1,"nam":1,"x":1,"x":2,"X":3,"":4}"#;
        assert_eq!(check_text(text), Ok(()));
    }
}
