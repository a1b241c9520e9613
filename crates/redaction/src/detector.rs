//! Finds the secrets in a server's `args`, `env`, `headers` and `url`, for redaction and for
//! `import`.
//!
//! Each result is a slice of the input, as it is written there. Results can overlap.

use crate::{
    assignments::{
        find_assignments, is_name_character, limit_length, read_quoted_value, read_until_delimiter,
    },
    heuristics::{
        MIN_SECRET_BYTES, SettingName, has_token_prefix, is_random_token, is_uuid, strip_scheme,
    },
};

const SHELL_OPTIONS: [&str; 6] = ["-c", "-lc", "-ic", "-ec", "/c", "-command"];
const VARIABLE_OPTIONS: [&str; 2] = ["-e", "--env"];
/// Their paths contain commit hashes, which look like tokens.
const SOURCE_HOSTS: [&str; 3] = ["github.com", "githubusercontent.com", "gitlab.com"];
/// A shorter cookie, or path segment after `/token/`, is more likely a setting or a route.
const MIN_UNNAMED_SECRET_BYTES: usize = 12;

/// Returns the secrets in a command-line argument. `previous` is the argument before it, or empty.
pub fn find_argument_secrets<'a>(previous: &str, argument: &'a str) -> Vec<&'a str> {
    if argument.starts_with("--") {
        return match split_assignment(argument) {
            Some((option, value)) => find_option_secrets(option, value),
            None => find_secrets("", argument),
        };
    }
    let is_option = previous.starts_with('-') && !previous.contains('=');
    let option = if is_option || is_shell_option(previous) { previous } else { "" };
    find_option_secrets(option, argument)
}

fn find_option_secrets<'a>(option: &str, value: &'a str) -> Vec<&'a str> {
    match split_assignment(value) {
        Some((name, value)) if VARIABLE_OPTIONS.contains(&option) => find_secrets(name, value),
        _ => find_secrets(option, value),
    }
}

/// Splits `NAME=value` or `--option=value`.
pub fn split_assignment(argument: &str) -> Option<(&str, &str)> {
    let (name, value) = argument.split_once('=')?;
    // Trailing `=` signs are the padding of a base64 value.
    let is_padding = value.chars().all(|character| character == '=');
    (!is_padding && !name.is_empty() && name.chars().all(is_name_character))
        .then_some((name, value))
}

pub(crate) fn is_shell_option(option: &str) -> bool {
    SHELL_OPTIONS.iter().any(|shell_option| shell_option.eq_ignore_ascii_case(option))
}

/// Returns the secrets in the `value` of the variable, header or option `name`, which may be empty.
pub fn find_secrets<'a>(name: &str, value: &'a str) -> Vec<&'a str> {
    let mut secrets = classify_value(name, value);
    let is_shell_command = is_shell_option(name);
    for assignment in find_assignments(value, is_shell_command) {
        if !is_variable_reference(strip_scheme(assignment.value)) {
            secrets.extend(classify_value(assignment.name, assignment.value));
        }
    }
    if is_shell_command {
        let words: Vec<_> = value.split_whitespace().collect();
        let positional = words.windows(2).filter(|pair| !pair[0].starts_with('-'));
        secrets.extend(positional.flat_map(|pair| classify_value("", pair[1])));
    }
    for (index, separator) in value.match_indices("://") {
        let address =
            read_until_delimiter(limit_length(&value[index + separator.len()..]), " \n\"");
        secrets.extend(find_userinfo_secrets(address));
        if value[..index].ends_with("http") || value[..index].ends_with("https") {
            secrets.extend(find_path_secrets(address));
        }
    }
    secrets.extend(find_driver_password(value));
    let words = value.split(|character| !is_name_character(character));
    secrets.extend(words.filter(|word| has_token_prefix(word)));
    secrets.retain(|secret| !secret.is_empty());
    secrets
}

/// Returns `value` if it is a secret as a whole, with the parts that a server can repeat
/// separately.
fn classify_value<'a>(name: &str, value: &'a str) -> Vec<&'a str> {
    let name = SettingName::parse(name);
    let value = value.trim();
    let value = read_quoted_value(value)
        .filter(|content| content.len() + 2 == value.len())
        .unwrap_or(value);
    let credential = strip_scheme(value);
    let is_bearer_token = value.starts_with("Bearer ")
        && credential.len() >= MIN_SECRET_BYTES
        && !credential.contains(' ');
    if !is_bearer_token && !name.has_secret_value(credential) {
        return Vec::new();
    }
    let mut secrets = vec![credential];
    if name.has_word("COOKIE COOKIES") {
        let cookies = credential.split(';').filter_map(|cookie| cookie.split_once('='));
        let values = cookies.map(|(_, value)| value.trim());
        secrets.extend(values.filter(|value| value.len() >= MIN_UNNAMED_SECRET_BYTES));
    } else if name.has_word("AUTH AUTHORIZATION CREDENTIALS") && !credential.contains("://") {
        // `user:password`, `user/password`, or a token after an unknown scheme.
        let parts = credential.split_once([':', '/', ' ']);
        let pair = parts.filter(|(first, _)| first.chars().all(is_name_character));
        secrets.extend(pair.map(|(_, second)| second));
    }
    secrets
}

fn is_variable_reference(value: &str) -> bool {
    value.strip_prefix('$').is_some_and(|name| {
        name.starts_with(['{', '('])
            || name.chars().all(|character| matches!(character, 'A'..='Z' | '0'..='9' | '_'))
    })
}

/// `address` is a URL after its `://`.
fn find_userinfo_secrets(address: &str) -> Vec<&str> {
    let authority = read_until_delimiter(address, "/?#");
    let after_colon = authority.split_once(':').map(|(_, rest)| read_until_delimiter(rest, ";,'"));
    let has_port = after_colon.is_some_and(|port| port.parse::<u16>().is_ok());
    let userinfo = match authority.rsplit_once('@') {
        _ if has_port || authority.starts_with('[') => None,
        // Database drivers accept a password with an unescaped `/`, `?` or `#`.
        None if after_colon.is_some() => address.rsplit_once('@'),
        parts => parts,
    };
    let Some((userinfo, _)) = userinfo else { return Vec::new() };
    let mut secrets = match userinfo.split_once(':') {
        Some((token, "")) => vec![token],
        Some((user, password)) => [classify_value("", user), vec![password]].concat(),
        None => classify_value("", userinfo),
    };
    secrets.retain(|secret| !is_variable_reference(secret));
    secrets
}

fn find_path_secrets(address: &str) -> Vec<&str> {
    let segments: Vec<_> = read_until_delimiter(address, "?#'").split('/').collect();
    if SOURCE_HOSTS.iter().any(|host| segments[0].ends_with(host)) {
        return Vec::new();
    }
    let mut secrets = Vec::new();
    for (index, segment) in segments.iter().enumerate().skip(1) {
        let follows_secret_name = index > 1
            && SettingName::parse(segments[index - 1]).is_secret_name()
            && segment.len() >= MIN_UNNAMED_SECRET_BYTES
            && !segment.chars().all(|character| matches!(character, 'a'..='z' | '-' | '_' | '.'));
        let has_token = segment.split([':', '.', '%']).any(is_random_token);
        if follows_secret_name || has_token || is_uuid(segment) {
            secrets.push(*segment);
        }
    }
    secrets
}

/// Finds the password in Go's `user:password@tcp(host)` and Oracle's `thin:user/password@host`.
fn find_driver_password(value: &str) -> Option<&str> {
    let (_, password) = match value.split_once("@tcp(") {
        Some((userinfo, _)) => userinfo.rsplit([' ', '\n']).next()?.split_once(':')?,
        None => value.split_once("jdbc:oracle:thin:")?.1.rsplit_once('@')?.0.split_once('/')?,
    };
    Some(password)
}
