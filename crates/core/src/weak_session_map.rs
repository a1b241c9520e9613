//! Per-session state that is freed with its last reference. Legacy clients rarely close their
//! sessions, so cleanup cannot wait for that.

use std::sync::{Arc, Weak};

use dashmap::DashMap;
use gateway_base::FastHashBuilder;

use crate::Caller;

type WeakEntryMap<T> = DashMap<Arc<str>, Weak<T>, FastHashBuilder>;

/// Keyed by session id.
pub struct WeakSessionMap<T>(Arc<WeakEntryMap<T>>);

/// A field of the value. Dropping it removes the value's entry from the map.
pub struct EntryGuard<T> {
    session: Arc<str>,
    entries: Arc<WeakEntryMap<T>>,
}

impl<T> Default for WeakSessionMap<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> WeakSessionMap<T> {
    pub fn get(&self, caller: &Caller) -> Option<Arc<T>> {
        self.0.get(caller.session.as_ref()?)?.upgrade()
    }

    /// Returns `None` for a caller without a session.
    pub fn get_or_insert_with(
        &self,
        caller: &Caller,
        create_value: impl FnOnce(EntryGuard<T>) -> T,
    ) -> Option<Arc<T>> {
        // A hit needs only the shard's read lock.
        if let Some(value) = self.get(caller) {
            return Some(value);
        }
        let session = caller.session.clone()?;
        let mut entry = self.0.entry(session.clone()).or_default();
        entry.upgrade().or_else(|| {
            let value = Arc::new(create_value(EntryGuard { session, entries: self.0.clone() }));
            *entry = Arc::downgrade(&value);
            Some(value)
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<T> Drop for EntryGuard<T> {
    fn drop(&mut self) {
        // A newer value may have replaced the entry.
        self.entries.remove_if(&self.session, |_, entry| entry.strong_count() == 0);
    }
}
