//! Builds the redactor of a server from its settings.

use gateway_base::Secret;
use gateway_net::take_credentials;
use gateway_redaction::{
    Redactor, find_argument_secrets, find_possible_argument_secrets, find_possible_secrets,
    find_secrets,
};
use gateway_sandbox::{INSTANCE_DIR_PLACEHOLDER, USER_DIR_PLACEHOLDER, list_inherited_urls};

use crate::server::{ServerConfig, USER_SECRET_PREFIX};

/// Redacts the credentials and the possible secrets in `server`, and those that its process
/// inherits.
pub fn build_server_redactor(server: &ServerConfig) -> Redactor {
    let possible_secrets =
        search_settings(server, find_possible_secrets, find_possible_argument_secrets);
    let inherited_urls =
        if server.as_stdio().is_some() { list_inherited_urls() } else { Vec::new() };
    build_credential_redactor(server)
        .with_secrets(inherited_urls.iter().flat_map(|url| find_secrets("", url)))
        .with_possible_secrets(possible_secrets)
}

/// Redacts only the values in `server` that are recognizable as credentials.
pub(crate) fn build_credential_redactor(server: &ServerConfig) -> Redactor {
    let mut secrets = search_settings(server, find_secrets, find_argument_secrets);
    let client_secret = server.get_oauth().and_then(|oauth| oauth.client_secret.as_ref());
    secrets.extend(client_secret.map(Secret::expose));
    let url = server.get_url().and_then(|url| url.expose().parse().ok());
    let basic_header = url.and_then(|mut url| take_credentials(&mut url));
    secrets.extend(basic_header.as_ref().and_then(|header| header.to_str().ok()));
    Redactor::new(secrets)
}

/// Takes a name, or the previous argument, and a value. Returns slices of the value.
type Detector = for<'a> fn(&str, &'a str) -> Vec<&'a str>;

fn search_settings(
    server: &ServerConfig,
    find_in_value: Detector,
    find_in_argument: Detector,
) -> Vec<&str> {
    let mut secrets = Vec::new();
    for (name, value) in server.get_named_values().iter() {
        secrets.extend(find_in_value(name, value.expose()));
    }
    let mut previous = "";
    for argument in server.get_args().iter().map(Secret::expose) {
        secrets.extend(find_in_argument(previous, argument));
        previous = argument;
    }
    secrets.extend(find_in_value("", server.get_url().map_or("", Secret::expose)));
    // These placeholders are replaced at each start.
    secrets.retain(|secret| {
        [USER_SECRET_PREFIX, INSTANCE_DIR_PLACEHOLDER, USER_DIR_PLACEHOLDER]
            .iter()
            .all(|placeholder| !secret.contains(placeholder))
    });
    secrets
}
