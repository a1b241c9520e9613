//! Detects changes to the content of one caller's lists. A refetch without a change is ignored.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use gateway_core::{
    Caller,
    catalog::{CatalogItemKind, CatalogSnapshot, CatalogView},
};
use gateway_protocol::ListKind;
use gateway_scheduler::offload;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use crate::{Exposure, ToolLister, activation::ActivationSession};

/// Catalogs that arrive within this interval cause one notification.
const DEBOUNCE_INTERVAL: Duration = Duration::from_millis(100);

pub struct ListWatcher {
    lister: ToolLister,
    caller: Caller,
    exposure: Exposure,
    snapshots: watch::Receiver<Arc<CatalogSnapshot>>,
    session: Option<(watch::Receiver<()>, Arc<ActivationSession>)>,
    debounce_deadline: Option<Instant>,
    /// Indexed by [`ListKind`].
    digests: [u64; 3],
}

impl ListWatcher {
    pub fn new(lister: &ToolLister, caller: Caller, exposure: Exposure) -> Self {
        let session = lister
            .sessions
            .get_or_create_session(&caller)
            .filter(|_| exposure == Exposure::Activate)
            .map(|session| (session.tools_changed.subscribe(), session));
        let mut watcher = Self {
            lister: lister.clone(),
            caller,
            exposure,
            snapshots: lister.context.registry.watch_snapshots(),
            session,
            debounce_deadline: None,
            digests: [0; 3],
        };
        watcher.take_changed_lists();
        watcher
    }

    /// Returns the lists whose content has changed. Cancel safe.
    pub async fn wait_for_changes(&mut self) -> Vec<ListKind> {
        loop {
            let deadline = self.debounce_deadline;
            tokio::select! {
                _ = self.snapshots.changed(), if deadline.is_none() => {
                    self.debounce_deadline = Some(Instant::now() + DEBOUNCE_INTERVAL);
                    continue;
                }
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
                Some(_) = async { Some(self.session.as_mut()?.0.changed().await) } => {}
            }
            // If this is cancelled during the offload, the next call must still compare the lists.
            self.debounce_deadline = Some(Instant::now());
            offload().await;
            let changed_lists = self.take_changed_lists();
            if !changed_lists.is_empty() {
                return changed_lists;
            }
        }
    }

    /// Returns the lists that have changed so far. They are not reported again.
    pub fn take_changed_lists(&mut self) -> Vec<ListKind> {
        self.snapshots.mark_unchanged();
        self.debounce_deadline = None;
        let mut view = self.lister.context.registry.get_view(&self.caller);
        if let Some(server_name) = self.exposure.get_single_server() {
            view = view.with_server_filter(server_name);
        }
        let digests = ListKind::ALL.map(|list| self.compute_digest(&view, list));
        let previous_digests = std::mem::replace(&mut self.digests, digests);
        let is_changed =
            |list: &ListKind| previous_digests[*list as usize] != digests[*list as usize];
        ListKind::ALL.into_iter().filter(is_changed).collect()
    }

    fn compute_digest(&self, view: &CatalogView, list: ListKind) -> u64 {
        let Self { lister, caller, exposure, .. } = self;
        let mut hasher = DefaultHasher::new();
        if list == ListKind::Tools {
            for definition in lister.build_builtin_definitions(view, caller, exposure) {
                definition.to_json().hash(&mut hasher);
            }
            let names = lister.context.get_name_table(view);
            for target in lister.collect_listed_targets(view, caller, exposure) {
                (names.get_tool_name(&target), target.tool.digest).hash(&mut hasher);
            }
        }
        for kind in CatalogItemKind::ALL.into_iter().filter(|kind| kind.to_list_kind() == list) {
            for entry in view.list_servers() {
                for item in view.list_items(entry, kind) {
                    (&entry.server.name, item.digest).hash(&mut hasher);
                }
            }
        }
        hasher.finish()
    }
}
