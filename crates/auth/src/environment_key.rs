//! The admin key that the operator sets in `GATEWAY_ADMIN_KEY`.

use std::net::IpAddr;

use dashmap::DashSet;
use gateway_base::{Secret, compute_sha256_hex};
use gateway_core::UserId;

use crate::{KeyKind, KeyRecord, snapshot::ENVIRONMENT_KEY_ID_PREFIX};

pub const MIN_ADMIN_KEY_LENGTH: usize = 12;

pub struct EnvironmentKey {
    pub record: KeyRecord,
    /// The client addresses that have authenticated with this key.
    known_addresses: DashSet<IpAddr>,
}

impl EnvironmentKey {
    /// Returns `None` if `secret` is too short, or has a character that is not printable ASCII.
    pub fn parse(secret: &Secret, signing_key: &Secret) -> Option<Self> {
        let secret = secret.expose().trim();
        if secret.len() < MIN_ADMIN_KEY_LENGTH
            || !secret.bytes().all(|byte| byte.is_ascii_graphic())
        {
            return None;
        }
        // The id is derived from the secret, so a new secret invalidates all child keys.
        let digest = compute_sha256_hex(format!("{} {secret}", signing_key.expose()));
        let id = format!("{ENVIRONMENT_KEY_ID_PREFIX}{digest:.8}");
        let mut record = KeyRecord::new(id, UserId::new_admin(), KeyKind::Api, "GATEWAY_ADMIN_KEY");
        record.sha256 = compute_sha256_hex(secret);
        Some(Self { record, known_addresses: DashSet::new() })
    }

    /// Unlike a generated key, this one may be guessable. So it is accepted from a throttled
    /// address only if that address has used it before.
    pub fn accept_address(&self, address: IpAddr, is_throttled: impl FnOnce() -> bool) -> bool {
        if self.known_addresses.contains(&address) {
            return true;
        }
        if is_throttled() {
            return false;
        }
        self.known_addresses.insert(address);
        true
    }
}
