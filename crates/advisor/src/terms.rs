//! Tokenizes text into search terms, in the same way for tools and queries.

use rust_stemmers::{Algorithm, Stemmer};
use unicode_normalization::UnicodeNormalization;

/// Longer runs are hashes or encoded data, which nobody searches for.
const MAX_WORD_BYTES: usize = 64;

#[rustfmt::skip]
const STOP_WORDS: &[&str] = &[
    "a", "about", "also", "am", "an", "and", "any", "are", "as", "at", "be", "been", "being", "but",
    "by", "can", "could", "d", "did", "do", "does", "for", "from", "had", "has", "have", "he", "her",
    "here", "him", "his", "how", "i", "if", "in", "into", "is", "it", "its", "just", "ll", "m", "may",
    "me", "might", "my", "of", "on", "or", "our", "please", "re", "s", "she", "should", "so", "some",
    "such", "t", "than", "that", "the", "their", "them", "then", "there", "these", "they", "this",
    "those", "to", "us", "ve", "very", "was", "we", "were", "what", "when", "where", "which", "while",
    "who", "why", "will", "with", "would", "you", "your",
];

pub fn extract_terms(text: &str) -> Vec<String> {
    let text: String = text.nfkc().collect();
    let stemmer = Stemmer::create(Algorithm::English);
    let mut terms = Vec::new();
    for run in split_alphanumeric_runs(&text) {
        if run.starts_with(is_cjk) {
            // These scripts have no spaces, so each character and each pair stands for a word.
            let chars: Vec<char> = run.chars().collect();
            terms.extend(chars.windows(1).chain(chars.windows(2)).map(String::from_iter));
        } else if run.len() <= MAX_WORD_BYTES {
            let parts = split_camel_case(run);
            // "GitHub" must match both "github" and "git hub".
            let whole = (parts.len() > 1).then_some(run);
            let words = parts.into_iter().chain(whole).map(str::to_lowercase);
            let words = words.filter(|word| !is_stop_word(word));
            terms.extend(words.map(|word| stemmer.stem(&word).into_owned()));
        }
    }
    terms
}

/// `word` must be in lower case.
pub fn is_stop_word(word: &str) -> bool {
    STOP_WORDS.binary_search(&word).is_ok()
}

pub fn contains_cjk(text: &str) -> bool {
    text.contains(is_cjk)
}

/// The words of a text without stop words, in their original spelling.
pub fn remove_stop_words(text: &str) -> String {
    let words =
        text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty());
    words.filter(|word| !is_stop_word(&word.to_lowercase())).collect::<Vec<_>>().join(" ")
}

/// Splits an identifier into words.
pub fn split_identifier(identifier: &str) -> String {
    split_alphanumeric_runs(identifier).flat_map(split_camel_case).collect::<Vec<_>>().join(" ")
}

/// Runs of letters and digits, split where a CJK script begins or ends.
fn split_alphanumeric_runs(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric()).flat_map(|mut rest| {
        std::iter::from_fn(move || {
            let in_cjk = is_cjk(rest.chars().next()?);
            let run;
            (run, rest) = rest.split_at(rest.find(|c| is_cjk(c) != in_cjk).unwrap_or(rest.len()));
            Some(run)
        })
    })
}

fn split_camel_case(word: &str) -> Vec<&str> {
    let chars: Vec<(usize, char)> = word.char_indices().collect();
    let mut parts = Vec::new();
    let mut start = 0;
    for (index, &(offset, c)) in chars.iter().enumerate().skip(1) {
        let before = chars[index - 1].1;
        // The "S" of "HTTPServer", but not the "L" of "URLs".
        let ends_acronym = || matches!(&chars[index + 1..], [(_, a), (_, b), ..] if a.is_lowercase() && b.is_lowercase());
        if c.is_uppercase() && (before.is_lowercase() || ends_acronym()) {
            parts.push(&word[start..offset]);
            start = offset;
        }
    }
    parts.push(&word[start..]);
    parts
}

/// Kana, Han and Hangul.
fn is_cjk(c: char) -> bool {
    matches!(c as u32, 0x3040..=0x30FF | 0x3400..=0x9FFF | 0xAC00..=0xD7AF | 0xF900..=0xFAFF | 0x20000..=0x323AF)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identifiers_are_split_and_stemmed() {
        assert_eq!(extract_terms("list_the-directories"), ["list", "directori"]);
        assert_eq!(extract_terms("GitHub URLs"), ["git", "hub", "github", "url"]);
        assert_eq!(split_identifier("getHTTPServer_status"), "get HTTP Server status");
    }

    #[test]
    fn non_latin_scripts_are_tokenized() {
        assert_eq!(extract_terms("读文件ＰＤＦ"), ["读", "文", "件", "读文", "文件", "pdf"]);
        assert_eq!(extract_terms("Найти файл"), ["найти", "файл"]);
    }

    #[test]
    fn stop_words_are_sorted_for_binary_search() {
        assert!(STOP_WORDS.is_sorted());
    }
}
