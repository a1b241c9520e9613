//! An immutable index of the active keys.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use gateway_base::FastHashBuilder;
use gateway_core::{caller::Principal, permissions::GroupDefinitions};

use crate::{KeyKind, KeyRecord};

pub struct ActiveKey {
    pub principal: Arc<Principal>,
    pub record: KeyRecord,
    /// Whether the key was used since its `last_used_at` was last written.
    is_used: AtomicBool,
}

impl ActiveKey {
    pub(crate) fn mark_used(&self) {
        self.is_used.store(true, Relaxed);
    }
}

#[derive(Default)]
pub struct ActiveKeyIndex {
    /// The definitions from which the permissions of the keys were computed.
    pub groups: GroupDefinitions,
    pub by_id: HashMap<String, Arc<ActiveKey>, FastHashBuilder>,
    pub by_hash: HashMap<String, Arc<ActiveKey>, FastHashBuilder>,
}

impl ActiveKeyIndex {
    /// The key inherits its cancellation tokens from its entry in `previous`, so that they still
    /// cancel the requests that were started with that entry.
    pub fn insert(&mut self, record: &KeyRecord, mut principal: Principal, previous: &Self) {
        let mut is_used = false;
        if let Some(previous_key) = previous.by_id.get(&record.id) {
            let previous_principal = &previous_key.principal;
            principal.revoked = previous_principal.revoked.clone();
            principal.outdated = if principal.has_same_access(previous_principal) {
                previous_principal.outdated.clone()
            } else {
                previous_principal.revoked.child_token()
            };
            is_used = previous_key.is_used.load(Relaxed);
        }
        let key = Arc::new(ActiveKey {
            principal: Arc::new(principal),
            record: record.clone(),
            is_used: is_used.into(),
        });
        // The `sha256` of a grant is the hash of a client id, which is no secret.
        if record.kind != KeyKind::Grant {
            self.by_hash.insert(record.sha256.clone(), key.clone());
        }
        self.by_id.insert(record.id.clone(), key);
    }

    /// Cancels the tokens of the keys that `current` lacks, or has with other permissions.
    pub fn cancel_stale_keys(&self, current: &Self) {
        for (id, key) in &self.by_id {
            match current.by_id.get(id) {
                None => key.principal.revoked.cancel(),
                Some(current_key) if !current_key.principal.has_same_access(&key.principal) => {
                    key.principal.outdated.cancel();
                }
                Some(_) => {}
            }
        }
    }

    /// Returns the ids of the keys that were used since the previous call.
    pub fn take_used_key_ids(&self) -> Vec<String> {
        let used_keys = self.by_id.values().filter(|key| key.is_used.swap(false, Relaxed));
        used_keys.map(|key| key.record.id.clone()).collect()
    }
}
