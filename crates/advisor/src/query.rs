//! Analyzes a query before it is ranked: its literal values, its clauses and its language.

use crate::terms::{contains_cjk, extract_terms, is_stop_word};

/// A longer query is prose or pasted data, whose conjunctions do not separate requests.
const MAX_COMPOUND_QUERY_BYTES: usize = 1024;
const MAX_CLAUSES: usize = 3;
const CLAUSE_SEPARATORS: [&str; 6] = [" and ", " then ", ";", "；", "然后", "并且"];

#[rustfmt::skip]
const FILE_EXTENSIONS: &[&str] = &[
    "csv", "doc", "docx", "html", "jpeg", "jpg", "json", "log", "md", "pdf", "png", "py", "rs",
    "toml", "ts", "txt", "xlsx", "yaml", "yml",
];

/// Frequent function words of German, French, Spanish, Portuguese, Italian, Dutch, Turkish and
/// Indonesian that are not English words.
#[rustfmt::skip]
const FOREIGN_STOP_WORDS: &[&str] = &[
    "aan", "auf", "avec", "bir", "bitte", "ce", "cette", "che", "como", "cual", "dans", "dari", "das",
    "de", "dei", "del", "della", "dem", "den", "der", "des", "di", "die", "diese", "du", "een", "ein",
    "eine", "einen", "el", "em", "en", "es", "est", "esta", "este", "et", "het", "ich", "il", "ini",
    "ist", "je", "la", "las", "le", "les", "lo", "los", "mein", "meine", "mes", "meu", "mi", "mir",
    "mis", "mit", "moi", "mon", "para", "por", "que", "quel", "quelle", "sur", "um", "uma", "un",
    "una", "und", "une", "untuk", "voor", "wie", "yang", "zu",
];

/// The kind of a literal value. A tool's description names the kind, and never the value.
fn classify_literal(word: &str) -> Option<&'static str> {
    let word = word.trim_matches(|c: char| !c.is_alphanumeric());
    let is_issue_key = word.split_once('-').is_some_and(|(project, number)| {
        project.len() >= 2
            && project.bytes().all(|byte| byte.is_ascii_uppercase())
            && number.bytes().all(|byte| byte.is_ascii_digit())
            && !["GPT", "ISO", "SHA", "UTC", "UTF", "GMT", "COVID"].contains(&project)
    });
    if word.starts_with("https://") || word.starts_with("http://") {
        Some("url")
    } else if is_issue_key {
        Some("issue")
    } else {
        let (_, extension) = word.rsplit_once('.')?;
        FILE_EXTENSIONS.contains(&extension).then_some("file")
    }
}

/// Replaces each URL, issue key and file name with the word for its kind.
pub fn replace_literals(query: &str) -> String {
    let words = query.split_whitespace().map(|word| classify_literal(word).unwrap_or(word));
    words.collect::<Vec<_>>().join(" ")
}

/// The distinct terms of `query` and of the kinds of its literal values, sorted.
pub fn extract_query_terms(query: &str) -> Vec<String> {
    let mut terms = extract_terms(query);
    let kinds = query.split(|c: char| !c.is_ascii_graphic()).filter_map(classify_literal);
    terms.extend(kinds.flat_map(extract_terms));
    terms.sort_unstable();
    terms.dedup();
    terms
}

/// The terms of each clause of a compound query. A simple query has no clauses.
pub fn split_clauses(query: &str) -> Vec<Vec<String>> {
    if query.len() > MAX_COMPOUND_QUERY_BYTES {
        return Vec::new();
    }
    let mut clauses = vec![query];
    for separator in CLAUSE_SEPARATORS {
        clauses = clauses.into_iter().flat_map(|clause| clause.split(separator)).collect();
    }
    if clauses.len() == 1 {
        return Vec::new();
    }
    // A single word is part of a phrase such as "drag and drop".
    clauses.retain(|clause| clause.trim().contains(' ') || contains_cjk(clause));
    let mut clauses: Vec<_> = clauses.into_iter().map(extract_query_terms).collect();
    clauses.retain(|terms| !terms.is_empty());
    if (2..=MAX_CLAUSES).contains(&clauses.len()) { clauses } else { Vec::new() }
}

/// Whether more words of `query` indicate another language than indicate English.
pub fn is_non_english(query: &str) -> bool {
    let mut balance = 0;
    for word in query.split(|c: char| !c.is_alphabetic()).map(str::to_lowercase) {
        if !word.is_ascii() || FOREIGN_STOP_WORDS.binary_search(&word.as_str()).is_ok() {
            balance += 1;
        } else if word.len() > 1 && is_stop_word(&word) {
            balance -= 1;
        }
    }
    balance > 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn literals_are_replaced_with_their_kind() {
        assert_eq!(
            replace_literals("Attach `a/b.pdf` to SHOP-41, see https://example.com/x.html"),
            "Attach file to issue see url"
        );
        let unchanged = "UTF-8 in Next.js on example.com - x-1";
        assert_eq!(replace_literals(unchanged), unchanged);
        assert!(extract_query_terms("关闭SHOP-41").contains(&"issu".into()));
    }

    #[test]
    fn only_compound_queries_have_clauses() {
        assert_eq!(
            split_clauses("read the log, and then file a bug"),
            [["log", "read"], ["bug", "file"]]
        );
        assert_eq!(split_clauses("读日志然后建工单").len(), 2);
        assert!(split_clauses("drag and drop a card").is_empty());
        assert!(split_clauses("read the log").is_empty());
    }

    #[test]
    fn other_languages_are_detected() {
        for query in ["Erstelle eine Datei", "quelle heure est-il", "Найти файл", "打开 GitHub"]
        {
            assert!(is_non_english(query), "{query}");
        }
        for query in ["bake sourdough bread", "what is the time in São Paulo", "kubectl rollout"] {
            assert!(!is_non_english(query), "{query}");
        }
        assert!(FOREIGN_STOP_WORDS.is_sorted());
    }
}
