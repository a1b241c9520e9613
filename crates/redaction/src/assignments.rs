//! Finds the name-value pairs inside a text without knowing its format: a URL query, a header,
//! JSON, a connection string or a shell command.

use crate::heuristics::strip_scheme;

/// Bounds the search for the end of one value, so that the time is linear in the text's length.
const MAX_VALUE_BYTES: usize = 16 << 10;
const QUOTES: [char; 2] = ['"', '\''];

pub(crate) struct Assignment<'a> {
    pub name: &'a str,
    pub value: &'a str,
}

/// Where the end of an unquoted value is ambiguous, there is an assignment for each reading.
pub(crate) fn find_assignments(text: &str, is_shell_command: bool) -> Vec<Assignment<'_>> {
    let mut assignments = Vec::new();
    for (index, separator) in text.match_indices(['=', ':', ' ']) {
        let before = match separator {
            " " => &text[..index],
            _ => text[..index].trim_end_matches([' ', '"', '\'', '\\']),
        };
        let prefix = before.trim_end_matches(is_name_character);
        let name = &before[prefix.len()..];
        if name.is_empty() {
            continue;
        }
        let rest = limit_length(&text[index + 1..]).trim_start_matches(' ');
        let candidate = AssignmentCandidate { prefix, name, separator, rest, is_shell_command };
        assignments
            .extend(candidate.read_values().into_iter().map(|value| Assignment { name, value }));
    }
    assignments
}

/// The text around one separator.
struct AssignmentCandidate<'a> {
    /// The text before `name`.
    prefix: &'a str,
    name: &'a str,
    separator: &'a str,
    /// The text after `separator`.
    rest: &'a str,
    is_shell_command: bool,
}

impl<'a> AssignmentCandidate<'a> {
    fn read_values(&self) -> Vec<&'a str> {
        if self.separator == " " && (!self.name.starts_with('-') || self.rest.starts_with('-')) {
            return Vec::new();
        }
        if let Some(value) = read_quoted_value(self.rest.strip_prefix('[').unwrap_or(self.rest)) {
            return vec![value];
        }
        // The colon of a URL, an image tag, an ARN, a host's port or a nested JSON object.
        let is_other_colon = self.prefix.ends_with(['/', '@', ':'])
            || self.name.contains('.')
            || self.rest.starts_with("//")
            || self.rest.starts_with(['{', '[']);
        if self.separator == ":" && is_other_colon {
            return Vec::new();
        }
        let shortest = read_until_delimiter(strip_scheme(self.rest), " \n\"';&,}");
        vec![self.read_unquoted_value(), shortest]
    }

    fn read_unquoted_value(&self) -> &'a str {
        if self.prefix.ends_with(['?', '&']) {
            read_until_delimiter(self.rest, " \n\"'&#")
        } else if self.prefix.ends_with(QUOTES) {
            read_until_delimiter(self.rest, "\n\"'\\").trim_end_matches([',', '}', ' '])
        } else if self.is_shell_command || self.separator == " " {
            read_until_delimiter(self.rest, " \n\"';&|")
        } else if self.separator == ":" {
            read_until_delimiter(self.rest, "\r\n")
        } else if self.prefix.is_empty() || self.prefix.trim_end().ends_with(';') {
            read_connection_string_value(self.rest)
        } else {
            read_until_delimiter(self.rest, " \n")
        }
    }
}

pub(crate) fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_-.".contains(character)
}

pub(crate) fn limit_length(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_VALUE_BYTES)]
}

pub(crate) fn read_until_delimiter<'a>(text: &'a str, delimiters: &str) -> &'a str {
    text.split(|character| delimiters.contains(character)).next().unwrap_or(text)
}

/// Returns the content of the quotes at the start of `text`, with its escapes as written.
pub(crate) fn read_quoted_value(text: &str) -> Option<&str> {
    // JSON inside a JSON string has escaped quotes.
    if let Some(content) = text.strip_prefix("\\\"") {
        return content.split_once("\\\"").map(|(value, _)| value);
    }
    // ODBC quotes with braces.
    if let Some(content) = text.strip_prefix('{') {
        let (value, _) = content.split_once('}')?;
        return (!value.contains(QUOTES)).then_some(value);
    }
    let quote = text.chars().next().filter(|first| QUOTES.contains(first))?;
    let content = &text[1..];
    let mut characters = content.char_indices().peekable();
    while let Some((index, character)) = characters.next() {
        // A connection string escapes a quote by doubling it.
        if character == quote && characters.next_if(|(_, next)| *next == quote).is_none() {
            return Some(&content[..index]);
        }
        if character == '\\' {
            characters.next();
        }
    }
    None
}

/// The value can contain spaces and semicolons, so it ends where the next `name=` or option starts.
fn read_connection_string_value(text: &str) -> &str {
    for (index, delimiter) in text.match_indices([';', ' ']) {
        let rest = &text[index + 1..];
        // A name after a semicolon can contain spaces, as `User Id` does.
        let after_name = rest.trim_start_matches(|character| {
            is_name_character(character) || (delimiter == ";" && character == ' ')
        });
        if rest.is_empty() || rest.starts_with("--") || after_name.starts_with('=') {
            return &text[..index];
        }
    }
    text
}
