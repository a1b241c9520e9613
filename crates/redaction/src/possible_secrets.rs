//! Finds the values that can be secrets as well as ordinary settings.
//!
//! They are redacted only in diagnostic text, where a false positive breaks nothing.

use std::net::Ipv4Addr;

use crate::{
    assignments::{find_assignments, limit_length, read_until_delimiter},
    detector::is_shell_option,
    heuristics::{SettingName, strip_scheme},
};

/// Their value can be `user:password`.
const USER_OPTIONS: [&str; 4] = ["-u", "-U", "--user", "--proxy-user"];

/// Returns the possible secrets in `argument`. `previous` is the argument before it, or empty.
pub fn find_possible_argument_secrets<'a>(previous: &str, argument: &'a str) -> Vec<&'a str> {
    let is_option = previous.starts_with('-') && !previous.contains('=');
    // Options have neither digits nor upper-case letters, but a password can start with a hyphen.
    let is_value = !argument.starts_with('-')
        || (!argument.contains('=') && argument.contains(is_digit_or_uppercase));
    let option = if is_option && is_value { previous } else { "" };
    let mut secrets = find_possible_secrets(option, argument);
    // MySQL's clients take `-pPASSWORD`.
    secrets.extend(argument.strip_prefix("-p").filter(|rest| rest.contains(is_digit_or_uppercase)));
    secrets
}

/// Returns the possible secrets in the `value` of the variable, header or option `name`.
pub fn find_possible_secrets<'a>(name: &str, value: &'a str) -> Vec<&'a str> {
    let mut secrets = Vec::from_iter(classify_value(name, value));
    for assignment in find_assignments(value, is_shell_option(name)) {
        secrets.extend(classify_value(assignment.name, assignment.value));
    }
    secrets.extend(find_port_like_passwords(value));
    secrets
}

fn classify_value<'a>(name: &str, value: &'a str) -> Option<&'a str> {
    let value = strip_scheme(value.trim());
    if USER_OPTIONS.contains(&name) {
        let (_, password) = value.split_once(':')?;
        return (!password.starts_with("//")).then_some(password);
    }
    let is_possible_secret = match name {
        "-p" | "-P" => !is_port_mapping(value) && !is_package_or_path(value),
        // These options take no value.
        _ if name.starts_with('-') && SettingName::parse(name).is_flag() => false,
        _ => SettingName::parse(name).has_possible_secret_value(value),
    };
    is_possible_secret.then_some(value)
}

fn is_digit_or_uppercase(character: char) -> bool {
    character.is_ascii_digit() || character.is_ascii_uppercase()
}

/// Matches `8080:80` and `127.0.0.1:8080:80`.
fn is_port_mapping(value: &str) -> bool {
    value.split(':').all(|part| part.parse::<u16>().is_ok() || part.parse::<Ipv4Addr>().is_ok())
}

fn is_package_or_path(value: &str) -> bool {
    value.contains(['-', '@', '/'])
        && value
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9') || b"-_.@/".contains(&byte))
}

/// In `postgres://user:4821/text@host`, the start of the password also parses as a port.
fn find_port_like_passwords(value: &str) -> impl Iterator<Item = &str> {
    value.match_indices("://").filter_map(|(index, separator)| {
        if value[..index].ends_with("http") || value[..index].ends_with("https") {
            return None;
        }
        let address =
            read_until_delimiter(limit_length(&value[index + separator.len()..]), " \n\"");
        let (userinfo, _) = address.rsplit_once('@')?;
        let (user, password) = userinfo.split_once(':')?;
        (!user.contains(['/', '@'])).then_some(password)
    })
}
