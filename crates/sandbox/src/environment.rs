//! The environment variables that a spawned process inherits.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
};

use wildmatch::WildMatch;

pub(crate) type Variables = BTreeMap<OsString, OsString>;

/// Each names a file or a directory of certificate authorities.
pub(crate) const CERTIFICATE_VARIABLES: [&str; 8] = [
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "NPM_CONFIG_CAFILE",
];
const PROXY_VARIABLES: [&str; 3] = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"];
#[rustfmt::skip]
const MIRROR_VARIABLES: [&str; 8] = [
    "NPM_CONFIG_REGISTRY", "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "UV_INDEX", "UV_DEFAULT_INDEX",
    "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_PYTHON_INSTALL_MIRROR",
];
/// Globs of the other inherited variables. The rest of the environment can hold secrets.
#[rustfmt::skip]
const INHERITED_VARIABLES: &[&str] = &[
    "PATH", "HOME", "SHELL", "USER", "LOGNAME", "TMPDIR", "TZ", "LANG", "LANGUAGE", "LC_*",
    "NO_PROXY", "UV_NATIVE_TLS", "UV_SYSTEM_CERTS",
    // Windows cannot run most programs without these
    "APPDATA", "LOCALAPPDATA", "USERPROFILE", "USERNAME", "HOMEDRIVE", "HOMEPATH", "SYSTEMROOT",
    "SYSTEMDRIVE", "PROGRAMFILES", "COMSPEC", "PATHEXT", "TEMP", "TMP", "PROCESSOR_ARCHITECTURE",
];

pub(crate) fn get_inherited_variables() -> Variables {
    let globs = [INHERITED_VARIABLES, &CERTIFICATE_VARIABLES, &PROXY_VARIABLES, &MIRROR_VARIABLES];
    let patterns: Vec<_> =
        globs.concat().into_iter().map(WildMatch::new_case_insensitive).collect();
    std::env::vars_os()
        .filter(|(name, _)| patterns.iter().any(|pattern| pattern.matches(&name.to_string_lossy())))
        .collect()
}

fn is_listed(names: &[&str], name: &OsStr) -> bool {
    names.iter().any(|listed| name.eq_ignore_ascii_case(listed))
}

pub(crate) fn is_proxy_variable(name: &OsStr) -> bool {
    is_listed(&PROXY_VARIABLES, name)
}

pub(crate) fn is_mirror_variable(name: &OsStr) -> bool {
    is_listed(&MIRROR_VARIABLES, name)
}

/// The proxy and package-mirror URLs that a process inherits, which can contain credentials.
pub fn list_inherited_urls() -> Vec<String> {
    let mut urls = Vec::new();
    for (name, value) in std::env::vars_os() {
        if is_proxy_variable(&name) || is_mirror_variable(&name) {
            let value = value.to_string_lossy();
            // A proxy's URL can omit its scheme.
            let scheme = if value.contains("://") { "" } else { "http://" };
            urls.push(format!("{scheme}{value}"));
        }
    }
    urls
}

pub(crate) fn remove_mirror_credentials(variables: &mut Variables) {
    for (name, value) in variables {
        if is_mirror_variable(name) {
            let urls = value.to_string_lossy();
            *value = urls
                .split_inclusive(char::is_whitespace)
                .map(remove_userinfo)
                .collect::<String>()
                .into();
        }
    }
}

/// `url` can have a prefix, as in uv's `name=https://host`.
fn remove_userinfo(url: &str) -> String {
    let Some((scheme, address)) = url.split_once("://") else { return url.into() };
    let authority = address.split('/').next().unwrap_or(address);
    let host_index = authority.rfind('@').map_or(0, |index| index + 1);
    format!("{scheme}://{}", &address[host_index..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn userinfo_is_removed_from_mirror_urls_only() {
        for (name, value, expected) in [
            ("npm_config_registry", "https://a:p@ss@host/@scope", "https://host/@scope"),
            ("UV_INDEX", "a=https://token@one/ https://a:b@two", "a=https://one/ https://two"),
            ("PIP_INDEX_URL", "/srv/index", "/srv/index"),
            ("HTTPS_PROXY", "http://a:b@proxy", "http://a:b@proxy"),
        ] {
            let mut variables = BTreeMap::from([(name.into(), value.into())]);
            remove_mirror_credentials(&mut variables);
            assert_eq!(variables[OsStr::new(name)], *expected);
        }
    }
}
