//! A bounded cache with expiry and least-recently-used eviction.

use gateway_base::compute_sha256;
use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::settings::Caching;

pub struct TtlCache<T> {
    settings: Caching,
    /// By the key's hash, so that a long key costs no more, and no query's text stays in memory.
    entries: Mutex<LruCache<[u8; 32], (Instant, T)>>,
}

impl<T: Clone> TtlCache<T> {
    pub fn new(settings: Caching) -> Self {
        Self { settings, entries: LruCache::new(settings.max_size.get()).into() }
    }

    pub fn get(&self, key: &str) -> Option<T> {
        let mut entries = self.entries.lock();
        entries
            .get(&compute_sha256(key))
            .filter(|(inserted_at, _)| inserted_at.elapsed() < self.settings.ttl_ms.get())
            .map(|(_, value)| value.clone())
    }

    pub fn insert(&self, key: &str, value: T) {
        if self.settings.enabled {
            self.entries.lock().insert(compute_sha256(key), (Instant::now(), value));
        }
    }
}
