//! A snapshot of all users and keys, and the rule that decides whether a key is valid.

use std::collections::HashMap;

use gateway_base::time::get_unix_time_ms;
use gateway_core::{
    UserId,
    caller::Principal,
    permissions::{GroupDefinitions, Membership, Permissions},
};
use gateway_store::{Store, StoreError};

use crate::{AuthSettings, KeyKind, KeyQueries, KeyRecord, OidcConfig, UserQueries, UserRecord};

/// The id of the key that is created at the first start.
pub const INITIAL_ADMIN_KEY_ID: &str = "admin";
/// The id prefix of `GATEWAY_ADMIN_KEY`, which is not stored.
pub const ENVIRONMENT_KEY_ID_PREFIX: &str = "env-";

#[derive(Default)]
pub struct AccessSnapshot {
    pub users: HashMap<UserId, UserRecord>,
    /// Oldest first.
    pub keys: Vec<KeyRecord>,
    /// Indexes into `keys`, by key id.
    key_indexes: HashMap<String, usize>,
}

#[derive(Clone, Copy)]
pub enum AdminKeySource<'a> {
    /// For CLI commands, which cannot read the environment of the running gateway.
    Unknown,
    Stored,
    FromEnvironment {
        id: &'a str,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum KeyState {
    Active {
        until: Option<i64>,
    },
    Revoked,
    Expired,
    /// The key becomes active again at the next OIDC sign-in of its user.
    SignInExpired,
    Disabled,
}

impl KeyState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Active { .. } => "active",
            Self::Revoked => "revoked",
            Self::Expired => "expired",
            Self::SignInExpired => "lapsed",
            Self::Disabled => "disabled",
        }
    }
}

impl AccessSnapshot {
    pub async fn load(store: &Store) -> Result<Self, StoreError> {
        // Keys are read first, so that the user of each key is in the second result.
        let keys = store.list_keys().await?;
        let users = store.list_users().await?;
        Ok(Self {
            users: users.into_iter().map(|user| (user.id.clone(), user)).collect(),
            key_indexes: keys.iter().zip(0..).map(|(key, index)| (key.id.clone(), index)).collect(),
            keys,
        })
    }

    /// Yields `key`, then its ancestors.
    fn iter_key_chain<'a>(&'a self, key: &'a KeyRecord) -> impl Iterator<Item = &'a KeyRecord> {
        std::iter::successors(Some(key), |key| {
            self.key_indexes.get(&key.parent).map(|index| &self.keys[*index])
        })
    }

    /// Browser sessions, grants and child keys inherit the cutoff of their parent key.
    pub fn get_credential_cutoff(&self, key: &KeyRecord) -> i64 {
        self.iter_key_chain(key).map(|key| key.credential_cutoff).max().unwrap_or_default()
    }

    pub fn get_key_state(
        &self,
        key: &KeyRecord,
        settings: &AuthSettings,
        admin_key_source: AdminKeySource<'_>,
    ) -> KeyState {
        let user = &self.users[&key.user];
        let chain: Vec<_> = self.iter_key_chain(key).collect();
        let root = chain.last().unwrap_or(&key);
        let has_valid_root = match admin_key_source {
            AdminKeySource::Unknown => {
                root.parent.is_empty() || root.parent.starts_with(ENVIRONMENT_KEY_ID_PREFIX)
            }
            AdminKeySource::Stored => root.parent.is_empty(),
            AdminKeySource::FromEnvironment { id } => {
                root.id != INITIAL_ADMIN_KEY_ID && (root.parent.is_empty() || root.parent == id)
            }
        };
        // The expiry of a grant is checked and extended by each token refresh, and its access
        // tokens have their own TTL.
        let expires_at = chain
            .iter()
            .filter(|key| key.kind != KeyKind::Grant)
            .filter_map(|key| key.expires_at)
            .min();
        let max_sign_in_age = settings
            .oidc
            .as_ref()
            .map_or(OidcConfig::DEFAULT_MAX_SIGN_IN_AGE, |oidc| oidc.lapse_after_ms);
        let sign_in_expires_at = user
            .oidc_subject
            .is_some()
            .then(|| user.oidc_signed_in_at.unwrap_or(0) + max_sign_in_age.as_i64());
        let is_past = |time: Option<i64>| time.is_some_and(|time| time <= get_unix_time_ms());

        if !has_valid_root || chain.iter().any(|key| key.revoked_at.is_some()) {
            KeyState::Revoked
        } else if user.disabled_at.is_some() {
            KeyState::Disabled
        } else if is_past(expires_at) {
            KeyState::Expired
        } else if is_past(sign_in_expires_at) {
            KeyState::SignInExpired
        } else {
            KeyState::Active { until: expires_at.into_iter().chain(sign_in_expires_at).min() }
        }
    }

    pub fn build_principal(
        user: &UserRecord,
        key_id: &str,
        groups: &GroupDefinitions,
    ) -> Principal {
        if user.id == UserId::new_admin() {
            return Principal::new(user.id.clone(), &user.name, key_id, Permissions::new_admin());
        }
        let membership =
            Membership { groups: user.groups.clone(), is_oidc_user: user.oidc_subject.is_some() };
        Principal::new(user.id.clone(), &user.name, key_id, Permissions::default())
            .with_membership(membership, groups)
    }
}
