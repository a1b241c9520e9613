//! Reads the audit log, newest first, in bounded memory.

use std::sync::Arc;

use gateway_auth::UserRecord;
use gateway_base::run_blocking;
use gateway_core::{
    RawJson,
    audit::{AuditBatch, AuditEntry, AuditPartition, AuditQueries},
};
use gateway_store::{Store, StoreError};

/// A first page needs few batches and a search needs all, so the query size doubles up to this
/// limit.
const MAX_BATCHES_PER_QUERY: i64 = 32;

/// An empty string matches every entry.
#[derive(Default)]
pub struct AuditFilter {
    pub user: Option<UserRecord>,
    pub key: String,
    pub event: String,
    pub server: String,
    pub target: String,
    pub task: String,
    pub script: String,
    pub outcome: String,
    pub since: Option<i64>,
    pub until: Option<i64>,
}

pub struct AuditReader {
    store: Store,
    filter: Arc<AuditFilter>,
    batches_per_query: i64,
    /// The end and the id of the last batch read, unless there are no more.
    cursor: Option<(i64, String)>,
    /// Batches overlap in time, so an unread batch may hold newer entries than these.
    buffered_entries: Vec<AuditEntry<'static>>,
}

impl AuditFilter {
    fn get_time_range(&self) -> (i64, i64) {
        (self.since.unwrap_or(0), self.until.unwrap_or(i64::MAX))
    }

    fn matches_entry(&self, entry: &AuditEntry<'_>, partition: &str) -> bool {
        let pairs = [
            (&self.key, &*entry.key),
            (&self.event, &entry.event),
            (&self.server, &entry.server),
            (&self.target, &entry.target),
            (&self.task, &entry.task),
            (&self.script, &entry.script),
            (&self.outcome, entry.outcome.as_str()),
        ];
        pairs.iter().all(|(expected, actual)| expected.is_empty() || expected == actual)
            && (self.get_time_range().0..=self.get_time_range().1).contains(&entry.at)
            && self
                .user
                .as_ref()
                .is_none_or(|user| user.id.as_str() == partition || user.name == entry.user)
    }

    fn filter_entries(&self, batches: &[AuditBatch]) -> Vec<AuditEntry<'static>> {
        // A substring search is much faster than parsing each line.
        let texts = [
            &self.task,
            &self.script,
            &self.target,
            &self.server,
            &self.outcome,
            &self.key,
            &self.event,
        ];
        let needles: Vec<_> = texts
            .iter()
            .filter(|text| !text.is_empty())
            .map(|text| RawJson::from(text.as_str()))
            .collect();
        let may_match = |text: &str| needles.iter().all(|needle| text.contains(needle.as_text()));
        let mut entries = Vec::new();
        for batch in batches.iter().filter(|batch| may_match(&batch.entries)) {
            let lines = batch.entries.lines().rev().filter(|line| may_match(line));
            let parsed = lines.filter_map(|line| serde_json::from_str(line).ok());
            entries.extend(parsed.filter(|entry| self.matches_entry(entry, &batch.partition)));
        }
        entries
    }
}

impl AuditReader {
    pub fn new(store: Store, filter: AuditFilter) -> Self {
        Self {
            store,
            filter: filter.into(),
            batches_per_query: 1,
            cursor: Some((i64::MAX, String::new())),
            buffered_entries: Vec::new(),
        }
    }

    /// Returns the next entries, which may be empty, or `None` at the end of the log.
    pub async fn next(&mut self) -> Result<Option<Vec<AuditEntry<'static>>>, StoreError> {
        let (Some((end, id)), filter) = (&self.cursor, &self.filter) else { return Ok(None) };
        let partitions =
            filter.user.as_ref().map(|user| [user.id.as_str(), AuditPartition::Operator.as_str()]);
        let batches = self
            .store
            .list_audit_batches(
                filter.get_time_range(),
                partitions.unwrap_or_default(),
                (*end, id),
                self.batches_per_query,
            )
            .await?;
        self.cursor = batches.last().map(|last| (last.last_at, last.id.clone()));
        self.batches_per_query = MAX_BATCHES_PER_QUERY.min(self.batches_per_query * 2);
        let filter = filter.clone();
        self.buffered_entries.extend(run_blocking(move || filter.filter_entries(&batches)).await);
        self.buffered_entries.sort_by_key(|entry| std::cmp::Reverse(entry.at));
        let unread_until = self.cursor.as_ref().map_or(i64::MIN, |(end, _)| *end);
        let ready = self.buffered_entries.partition_point(|entry| entry.at >= unread_until);
        Ok(Some(self.buffered_entries.drain(..ready).collect()))
    }

    /// The newest `limit` entries.
    pub async fn read_entries(
        mut self,
        limit: usize,
    ) -> Result<Vec<AuditEntry<'static>>, StoreError> {
        let mut entries = Vec::new();
        while entries.len() < limit
            && let Some(page) = self.next().await?
        {
            entries.extend(page);
        }
        entries.truncate(limit);
        Ok(entries)
    }
}
