//! Replaces the literal secrets of an imported server with variables, because a team shares the
//! config.

use std::ops::Range;

use gateway_redaction::{
    find_argument_secrets, find_secrets, merge_ranges, split_assignment, strip_scheme,
};
use serde_json::Value;

use super::variables::ServerEntryConverter;

impl ServerEntryConverter {
    /// Converts the `value` of the variable, header or setting `name`.
    pub fn convert_setting(&mut self, name: &str, value: &Value) -> String {
        let text = self.convert_scalar(value);
        self.replace_secrets(name, &text, &find_secrets(name, &text))
    }

    /// Converts the word at `index` of a command line. `previous` is the word before it, or empty.
    pub fn convert_argument(&mut self, index: usize, previous: &str, value: &Value) -> String {
        let text = self.convert_scalar(value);
        let secrets = find_argument_secrets(previous, &text);
        if let Some((name, value)) = split_assignment(&text)
            && secrets.iter().all(|secret| value.substr_range(secret).is_some())
        {
            return format!("{name}={}", self.replace_secrets(name, value, &secrets));
        }
        let is_option_value = previous.starts_with('-') && !previous.contains('=');
        let name = if is_option_value { previous.to_owned() } else { format!("ARG{index}") };
        self.replace_secrets(&name, &text, &secrets)
    }

    /// `secrets` are slices of `text`.
    fn replace_secrets(&mut self, name: &str, text: &str, secrets: &[&str]) -> String {
        let references = find_references(text);
        if references.is_empty() && !secrets.is_empty() {
            // The whole value is replaced, in case the detector found only a part of its secret.
            let credential = strip_scheme(text);
            let scheme = &text[..text.len() - credential.len()];
            return format!("{scheme}{}", self.create_secret_reference(name, credential));
        }
        let mut replacements = Vec::new();
        for range in locate_literal_secrets(text, secrets, &references) {
            let reference = self.create_secret_reference(name, &text[range.clone()]);
            replacements.push((range, reference));
        }
        for range in references {
            if let Some(variable) = find_variable_with_secret_default(name, &text[range.clone()]) {
                replacements.push((range, self.register_secret_variable(variable)));
            }
        }
        replacements.sort_by_key(|(range, _)| range.start);
        let mut converted = text.to_owned();
        for (range, reference) in replacements.into_iter().rev() {
            converted.replace_range(range, &reference);
        }
        converted
    }

    /// The variable starts with the server's name, since two servers may each have an `API_KEY`.
    fn create_secret_reference(&mut self, name: &str, secret: &str) -> String {
        let normalize = |text: &str| {
            text.to_ascii_uppercase()
                .replace(|character: char| !character.is_ascii_alphanumeric(), "_")
        };
        let server = normalize(&self.server_name);
        let name = normalize(name.trim_start_matches('-'));
        let name = if name == "AUTHORIZATION" { "TOKEN" } else { &name };
        let base = if name.starts_with(&server) { name.into() } else { format!("{server}_{name}") };
        // A repeated option, such as `--header`, can hold a different secret each time.
        let mut variable = base.clone();
        let mut suffix = 1;
        while self.secrets_by_variable.get(&variable).is_some_and(|other| other != secret) {
            suffix += 1;
            variable = format!("{base}_{suffix}");
        }
        self.secrets_by_variable.insert(variable.clone(), secret.into());
        self.register_secret_variable(&variable)
    }

    fn register_secret_variable(&mut self, variable: &str) -> String {
        let reference = self.create_variable_reference(variable);
        self.add_warning(format!("A secret was left out. Give it as {reference}, and mind that every user of this server will act with it."));
        reference
    }
}

/// Returns the range of each `${…}`. `$${` is an escape, and starts no reference.
fn find_references(text: &str) -> Vec<Range<usize>> {
    let mut references: Vec<Range<usize>> = Vec::new();
    for (start, _) in text.match_indices("${") {
        let is_nested = references.last().is_some_and(|last| start < last.end);
        if !is_nested && !text[..start].ends_with('$') {
            references.extend(text[start..].find('}').map(|length| start..start + length + 1));
        }
    }
    references
}

/// Returns the disjoint ranges of the `secrets` that overlap none of `references`.
fn locate_literal_secrets(
    text: &str,
    secrets: &[&str],
    references: &[Range<usize>],
) -> Vec<Range<usize>> {
    let mut ranges = Vec::new();
    for range in secrets.iter().filter_map(|secret| text.substr_range(secret)) {
        // A `$` before the new reference would escape it, so it is replaced too.
        let start = text[..range.start].trim_end_matches('$').len();
        if references.iter().all(|other| other.end <= start || range.end <= other.start) {
            ranges.push(start..range.end);
        }
    }
    merge_ranges(&mut ranges);
    ranges
}

/// Returns `NAME` if `reference` is `${NAME:-default}` with a secret as the default.
fn find_variable_with_secret_default<'a>(setting: &str, reference: &'a str) -> Option<&'a str> {
    let (variable, default) = reference.strip_circumfix("${", '}')?.split_once(":-")?;
    let is_secret = [variable, setting].iter().any(|name| !find_secrets(name, default).is_empty());
    (is_secret && !variable.is_empty()).then_some(variable)
}
