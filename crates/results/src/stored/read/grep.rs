//! Searches a text or the elements of an array, and returns bounded excerpts.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use gateway_core::tokens::count_tokens;
use regex::{Regex, RegexBuilder};

use super::page::{Page, PageRequest, check_offset, find_char_offset};
use crate::{
    json::{compact_json, visit_children},
    token_budget::take_prefix,
};

const DEFAULT_EXCERPT_COUNT: usize = 20;
const CONTEXT_BEFORE_BYTES: usize = 100;
const CONTEXT_AFTER_BYTES: usize = 200;
/// An excerpt has no more than this of the match itself.
const MAX_SHOWN_MATCH_BYTES: usize = 200;
const MAX_REGEX_BYTES: usize = 1 << 20;
const SEARCH_TIMEOUT: Duration = Duration::from_secs(2);
/// The timeout is checked after each window. A match may extend into the following one.
const WINDOW_BYTES: usize = 8 << 10;

struct Matcher {
    regex: Regex,
    deadline: Instant,
}

/// The search reached its deadline at this byte offset.
struct SearchTimeout(usize);

/// Matches `character` itself, and the JSON escape that Python or Go writes for it.
fn build_character_pattern(character: char) -> String {
    let plain = regex::escape(character.encode_utf8(&mut [0; 4]));
    if character.is_ascii() && !"<>&".contains(character) {
        return plain;
    }
    let escape = |variant: char| -> String {
        variant.encode_utf16(&mut [0; 2]).iter().map(|unit| format!(r"\\u{unit:04x}")).collect()
    };
    let lowercase: String = character.to_lowercase().map(escape).collect();
    let uppercase: String = character.to_uppercase().map(escape).collect();
    format!("(?:{plain}|{lowercase}|{uppercase})")
}

impl Matcher {
    /// Models often pass plain text such as `price (USD)`, so the literal text matches too.
    fn new(pattern: &str) -> Result<Self, String> {
        let compile = |pattern: &str| {
            let mut builder = RegexBuilder::new(pattern);
            builder.case_insensitive(true).multi_line(true).crlf(true);
            builder.size_limit(MAX_REGEX_BYTES).build()
        };
        let literal: String = pattern.chars().map(build_character_pattern).collect();
        let regex = match compile(pattern) {
            Ok(regex) if literal == pattern => Ok(regex),
            Ok(_) => compile(&format!("{literal}|(?:{pattern})")),
            Err(regex::Error::Syntax(_)) => compile(&literal),
            Err(error) => Err(error),
        };
        let regex = regex.map_err(|error| format!("`grep` is not a usable pattern: {error}"))?;
        Ok(Self { regex, deadline: Instant::now() + SEARCH_TIMEOUT })
    }

    fn find_match(
        &self,
        text: &str,
        mut start: usize,
    ) -> Result<Option<Range<usize>>, SearchTimeout> {
        while start < text.len() {
            if Instant::now() > self.deadline {
                return Err(SearchTimeout(start));
            }
            let window_end = text.ceil_char_boundary(start + WINDOW_BYTES);
            let haystack = &text[..text.ceil_char_boundary(window_end + WINDOW_BYTES)];
            match self.regex.find_at(haystack, start) {
                Some(found) if found.start() < window_end => return Ok(Some(found.range())),
                _ => start = window_end,
            }
        }
        Ok(None)
    }
}

/// Collects the excerpts that fit a page, and counts all matches.
struct ExcerptCollector {
    request: PageRequest,
    lines: Vec<String>,
    token_count: usize,
    match_count: usize,
    /// Of the first match that is not shown, or of the position at which the search timed out.
    next_offset: Option<usize>,
    is_timed_out: bool,
}

impl ExcerptCollector {
    fn new(request: PageRequest) -> Self {
        Self {
            request,
            lines: Vec::new(),
            token_count: 0,
            match_count: 0,
            next_offset: None,
            is_timed_out: false,
        }
    }

    fn add_excerpt(&mut self, offset: usize, excerpt: &str) {
        let line = format!("[offset {offset}] {excerpt}");
        let max_count = self.request.limit.unwrap_or(DEFAULT_EXCERPT_COUNT);
        self.token_count += count_tokens(&line) + 1;
        if self.lines.len() < max_count && self.token_count <= self.request.max_tokens {
            self.lines.push(line);
        } else if self.lines.is_empty() {
            self.lines.push(take_prefix(&line, self.request.max_tokens).into());
        } else {
            self.next_offset = Some(offset);
        }
    }

    fn record_timeout(&mut self, offset: usize) {
        self.is_timed_out = true;
        self.next_offset.get_or_insert(offset);
    }

    fn into_page(self) -> Page {
        let mut status =
            format!("Matches from offset {}: {}", self.request.offset, self.match_count);
        if self.is_timed_out {
            status += " or more, since the search stopped at its time limit";
        }
        status += &format!(". Excerpts shown: {}.", self.lines.len());
        Page { data: self.lines.join("\n"), status, next_offset: self.next_offset }
    }
}

/// Each excerpt has the character offset of its first match.
pub fn search_text(text: &str, pattern: &str, request: PageRequest) -> Result<Page, String> {
    check_offset(request.offset, text.chars().count(), "characters")?;
    let matcher = Matcher::new(pattern)?;
    let mut collector = ExcerptCollector::new(request);
    let mut position = find_char_offset(text, request.offset);
    let mut counted_bytes = position;
    let mut char_offset = request.offset;
    let mut to_char_offset = |byte_offset: usize| {
        char_offset += text[counted_bytes..byte_offset].chars().count();
        counted_bytes = byte_offset;
        char_offset
    };
    let mut excerpt_end = 0;
    loop {
        let found = match matcher.find_match(text, position) {
            Ok(Some(found)) => found,
            Ok(None) => break,
            Err(SearchTimeout(byte_offset)) => {
                collector.record_timeout(to_char_offset(byte_offset));
                break;
            }
        };
        collector.match_count += 1;
        position = text.ceil_char_boundary(found.end.max(found.start + 1));
        if collector.next_offset.is_none() && position > excerpt_end {
            let excerpt = find_excerpt(text, &found);
            excerpt_end = excerpt.end;
            collector.add_excerpt(to_char_offset(found.start), &render_excerpt(text, excerpt));
        }
    }
    Ok(collector.into_page())
}

/// Searches each element as compact JSON. Each excerpt has the index of its element.
pub fn search_elements(array: &str, pattern: &str, request: PageRequest) -> Result<Page, String> {
    let matcher = Matcher::new(pattern)?;
    let mut collector = ExcerptCollector::new(request);
    let mut element_count = 0;
    visit_children(array, |_, element| {
        let index = element_count;
        element_count += 1;
        if index < request.offset || collector.is_timed_out {
            return;
        }
        let element = compact_json(element);
        match matcher.find_match(&element, 0) {
            Ok(Some(found)) => {
                collector.match_count += 1;
                if collector.next_offset.is_none() {
                    let is_short = element.len() <= 2 * CONTEXT_AFTER_BYTES;
                    let excerpt =
                        if is_short { 0..element.len() } else { find_excerpt(&element, &found) };
                    collector.add_excerpt(index, &render_excerpt(&element, excerpt));
                }
            }
            Ok(None) => {}
            Err(_) => collector.record_timeout(index),
        }
    });
    check_offset(request.offset, element_count, "elements")?;
    Ok(collector.into_page())
}

/// Returns the match with its context, which ends at line breaks where it has any.
fn find_excerpt(text: &str, found: &Range<usize>) -> Range<usize> {
    let match_end = text.floor_char_boundary(found.end.min(found.start + MAX_SHOWN_MATCH_BYTES));
    let mut start = text.ceil_char_boundary(found.start.saturating_sub(CONTEXT_BEFORE_BYTES));
    let mut end = text.floor_char_boundary(match_end + CONTEXT_AFTER_BYTES);
    if start > 0
        && let Some(index) = text[start..found.start].find('\n')
    {
        start += index + 1;
    }
    if end < text.len()
        && let Some(index) = text[match_end..end].rfind('\n')
    {
        end = match_end + index;
    }
    start..end
}

/// `…` marks a line that is cut.
fn render_excerpt(text: &str, range: Range<usize>) -> String {
    let starts_line = range.start == 0 || text[..range.start].ends_with('\n');
    let ends_line = range.end == text.len() || text[range.end..].starts_with('\n');
    let prefix = if starts_line { "" } else { "…" };
    let suffix = if ends_line { "" } else { "…" };
    format!("{prefix}{}{suffix}", &text[range])
}
