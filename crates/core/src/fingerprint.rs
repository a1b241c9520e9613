//! Fingerprints, which identify the stored catalogs that are valid for a server's config.
//!
//! Any value in `args`, `env`, `url` or `headers` may be a secret, and an unkeyed hash of a weak
//! secret can be brute-forced. So these values enter a fingerprint only through an HMAC whose key
//! is not in the store.

use std::fmt;

use aws_lc_rs::hmac;
use gateway_base::{Secret, compute_sha256_hex};
use gateway_redaction::RedactionScope;
use gateway_store::{Store, StoreError};
use serde_json::{Value, json};

use crate::{
    credentials::KeySource,
    server::{HttpTransport, ServerConfig},
};

/// Replaces a format-1 fingerprint of a published or per-user catalog whose config could not be
/// identified.
pub(crate) const UNIDENTIFIED: &str = "unidentified";

pub struct FingerprintKey {
    hmac_key: hmac::Key,
    is_fallback: bool,
}

impl FingerprintKey {
    /// The secret key, if this process has it. Creates nothing.
    pub fn load(source: &KeySource) -> Option<Self> {
        source.read_key().as_ref().map(Self::new)
    }

    /// The secret key, or a fallback key of this data directory if the store's secret key is not
    /// available.
    pub async fn load_or_create(source: &KeySource, store: &Store) -> Result<Self, StoreError> {
        Ok(match source.read_or_create_key(store).await? {
            Some(key) => Self::new(&key),
            None => Self { is_fallback: true, ..Self::new(&source.read_or_create_fallback_key()) },
        })
    }

    fn new(key: &Secret) -> Self {
        let hmac_key = hmac::Key::new(hmac::HMAC_SHA256, key.expose().trim().as_bytes());
        Self { hmac_key, is_fallback: false }
    }

    /// A gateway cannot verify a fingerprint under a fallback key, so such a key must not rewrite
    /// stored ones.
    pub(crate) fn is_fallback(&self) -> bool {
        self.is_fallback
    }

    /// Covers the same settings as a format-1 fingerprint. Returns 32 hexadecimal digits.
    pub fn hash_server(&self, server: &ServerConfig) -> String {
        self.hash_json(&list_format_1_settings(server))
    }

    /// For a hash of config values that is computed elsewhere.
    pub(crate) fn derive_salt(&self, purpose: &str) -> String {
        self.hash_json(&json!(["salt", purpose]))
    }

    fn hash_json(&self, value: &Value) -> String {
        let tag = hmac::sign(&self.hmac_key, json!(["fingerprint", value]).to_string().as_bytes());
        hex::encode(&tag.as_ref()[..16])
    }
}

/// Its `Display` form is stored with each catalog.
pub struct Fingerprint {
    /// An unkeyed hash of the settings that cannot hold a secret.
    structure_hash: String,
    /// `None` in a command that has no access to the secret key.
    keyed_hashes: Option<KeyedHashes>,
    /// Only compared with rows of format 1, and never stored.
    format_1_hash: String,
    requires_user_credential: bool,
    has_credentials: bool,
}

struct KeyedHashes {
    key_id: String,
    /// Covers every value.
    values: String,
    /// Covers the values without their credentials, so that it stays the same when one is rotated.
    target: String,
}

impl Fingerprint {
    pub fn new(server: &ServerConfig, key: Option<&FingerprintKey>) -> Self {
        let values: Vec<_> = list_values(server).map(Secret::expose).collect();
        let target = redact_credentials(server, &values);
        let keyed_hashes = key.map(|key| KeyedHashes {
            key_id: key.hash_json(&Value::Null),
            values: key.hash_json(&json!(["values", values])),
            target: key.hash_json(&json!(["target", target])),
        });
        Self {
            structure_hash: format!(
                "{:.32}",
                compute_sha256_hex(list_structure(server).to_string())
            ),
            keyed_hashes,
            format_1_hash: compute_format_1_hash(server),
            requires_user_credential: server.requires_user_credential(),
            has_credentials: target != values,
        }
    }

    /// Whether a catalog that has the fingerprint `stored` is valid for this config.
    ///
    /// A shared catalog can be fetched again at any time, so it needs identical values. A published
    /// or per-user catalog cannot, so it stays valid unless the config is known to select another
    /// server.
    pub fn matches(&self, stored: &str) -> bool {
        match stored.split(':').collect::<Vec<_>>()[..] {
            [UNIDENTIFIED] => self.requires_user_credential,
            [format_1_hash] => format_1_hash == self.format_1_hash,
            [structure_hash, key_id, values, target] if structure_hash == self.structure_hash => {
                match &self.keyed_hashes {
                    None => true,
                    Some(hashes) if hashes.key_id != key_id => self.requires_user_credential,
                    Some(hashes) => {
                        hashes.values == values
                            || (self.requires_user_credential && hashes.target == target)
                    }
                }
            }
            _ => false,
        }
    }

    /// Whether a rotation can be the reason that a format-1 fingerprint does not match.
    pub(crate) fn has_credentials(&self) -> bool {
        self.has_credentials
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.structure_hash)?;
        match &self.keyed_hashes {
            Some(KeyedHashes { key_id, values, target }) => {
                write!(formatter, ":{key_id}:{values}:{target}")
            }
            None => Ok(()),
        }
    }
}

/// Whether both configs select the same server, with the same credentials.
pub(crate) fn is_same_server(first: &ServerConfig, second: &ServerConfig) -> bool {
    list_structure(first) == list_structure(second) && list_values(first).eq(list_values(second))
}

/// Lets two processes that share `token` make the comparison of [`is_same_server`]. It must not be
/// stored.
pub(crate) fn hash_with_token(server: &ServerConfig, token: &str) -> String {
    let values: Vec<_> = list_values(server).collect();
    compute_sha256_hex(json!([token, list_structure(server), values]).to_string())
}

fn list_structure(server: &ServerConfig) -> Value {
    let program = server.get_program();
    json!([
        program.map(|program| &program.command),
        server.get_args().len(),
        server.get_named_values().keys().collect::<Vec<_>>(),
        program.and_then(|program| Some(program.cwd.as_ref()?.to_string_lossy())),
        server.user_secrets,
        server.get_oauth().map(|oauth| (
            oauth.grant as u8,
            &oauth.client_id,
            &oauth.scopes,
            &oauth.issuer
        )),
        [server.protocol as u8, get_transport_code(server)],
        // Servers list some tools only to clients that can answer them.
        [server.relay_questions, server.relay_roots],
    ])
}

fn list_values(server: &ServerConfig) -> impl Iterator<Item = &Secret> {
    let client_secret = server.get_oauth().and_then(|oauth| oauth.client_secret.as_ref());
    let named_values = server.get_named_values().values();
    server.get_args().iter().chain(named_values).chain(server.get_url()).chain(client_secret)
}

fn get_transport_code(server: &ServerConfig) -> u8 {
    server.as_http().map_or(HttpTransport::Auto, |http| http.transport) as u8
}

/// Redacts only what is recognizable as a credential, because any other `${…}` value may select the
/// server.
fn redact_credentials(server: &ServerConfig, values: &[&str]) -> Vec<String> {
    let detected = crate::redaction::build_credential_redactor(server);
    // `server.redactor` also knows which arguments came from a variable whose name denotes a
    // secret.
    let redact = |value| {
        server.redactor.redact_text(&detected.redact_diagnostic(value), RedactionScope::Distinctive)
    };
    values.iter().copied().map(redact).collect()
}

/// The unkeyed fingerprint of format 1. It identifies rows of that format, and must not be stored.
pub fn compute_format_1_hash(server: &ServerConfig) -> String {
    compute_sha256_hex(list_format_1_settings(server).to_string())
}

fn list_format_1_settings(server: &ServerConfig) -> Value {
    let program = server.get_program();
    json!([
        program.map(|program| &program.command),
        server.get_args(),
        program.iter().flat_map(|program| &program.env).collect::<Vec<_>>(),
        program.and_then(|program| Some(program.cwd.as_ref()?.to_string_lossy())),
        server.get_url(),
        server.as_http().iter().flat_map(|http| &http.headers).collect::<Vec<_>>(),
        server.get_oauth().map(|oauth| (oauth.grant as u8, &oauth.client_id, &oauth.scopes)),
        [server.protocol as u8, get_transport_code(server)],
        [server.relay_questions, server.relay_roots],
    ])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::ServerSpec;

    fn create_server(package: &str, token: &str, requires_user_credential: bool) -> ServerConfig {
        let spec = ServerSpec {
            args: vec![package.to_owned().into()],
            env: [("TOKEN".into(), token.to_owned().into())].into(),
            ..ServerSpec::default()
        };
        ServerConfig {
            user_secrets: requires_user_credential.then(|| "NAME".to_owned()).into_iter().collect(),
            ..ServerConfig::from_spec("mock", spec)
        }
    }

    fn create_fingerprint(server: &ServerConfig, key: &str) -> Fingerprint {
        Fingerprint::new(server, Some(&FingerprintKey::new(&key.to_owned().into())))
    }

    #[test]
    fn no_value_affects_a_fingerprint_without_the_key() {
        let first = Fingerprint::new(&create_server("first", "token-1", false), None);
        let second = Fingerprint::new(&create_server("second", "2", false), None);
        assert_eq!(first.to_string(), second.to_string());
    }

    #[test]
    fn only_a_personal_servers_catalog_survives_a_rotation() {
        for requires_user_credential in [false, true] {
            let server = create_server("first", "token-1", requires_user_credential);
            let stored = create_fingerprint(&server, "key").to_string();
            assert!(create_fingerprint(&server, "key").matches(&stored));
            assert!(Fingerprint::new(&server, None).matches(&stored));
            assert_eq!(
                create_fingerprint(&server, "rotated key").matches(&stored),
                requires_user_credential
            );

            let rotated = create_server("first", "token-2", requires_user_credential);
            assert_eq!(
                create_fingerprint(&rotated, "key").matches(&stored),
                requires_user_credential
            );
            let retargeted = create_server("second", "token-1", requires_user_credential);
            assert!(!create_fingerprint(&retargeted, "key").matches(&stored));
        }
    }

    #[test]
    fn a_change_of_the_secret_detector_keeps_a_catalog() {
        let server = create_server("a1b2-c3d4-e5f6", "token-1", true);
        let stored = create_fingerprint(&server, "key").to_string();
        let detected = ServerConfig {
            redactor: gateway_redaction::Redactor::new(["a1b2-c3d4-e5f6"]),
            ..server
        };
        let fingerprint = create_fingerprint(&detected, "key");
        assert_ne!(fingerprint.to_string(), stored);
        assert!(fingerprint.matches(&stored));
    }

    #[test]
    fn a_catalog_read_with_the_operators_credential_never_counts_as_published() {
        let stored =
            create_fingerprint(&create_server("first", "token-1", false), "key").to_string();
        assert!(
            !create_fingerprint(&create_server("first", "token-2", true), "key").matches(&stored)
        );
    }

    #[test]
    fn issuer_change_invalidates_catalog() {
        let create_with_issuer = |issuer: &str| {
            let settings = json!({ "url": "https://a.example", "oauth": { "issuer": issuer } });
            let spec = serde_json::from_value(settings).unwrap();
            create_fingerprint(&ServerConfig::from_spec("mock", spec), "key")
        };
        let stored = create_with_issuer("https://first.example").to_string();
        assert!(create_with_issuer("https://first.example").matches(&stored));
        assert!(!create_with_issuer("https://second.example").matches(&stored));
    }
}
