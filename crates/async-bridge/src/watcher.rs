//! Watches a task for a subscriber until its outcome is final.

use gateway_core::{CallResult, Caller, EventSender};
use gateway_store::HEARTBEAT_INTERVAL;

use crate::{
    AsyncBridge, native,
    task_access::{TaskSnapshot, TaskWaiter},
};

pub struct TaskWatcher<'a> {
    bridge: &'a AsyncBridge,
    caller: &'a Caller,
    task_id: &'a str,
    event_sender: &'a EventSender,
    state: WatchState,
}

enum WatchState {
    Running,
    Orphaned,
    Finished,
}

impl AsyncBridge {
    /// The task's progress and input requests go to `event_sender` while the watcher is polled.
    pub fn watch_task<'a>(
        &'a self,
        caller: &'a Caller,
        task_id: &'a str,
        event_sender: &'a EventSender,
    ) -> TaskWatcher<'a> {
        TaskWatcher { bridge: self, caller, task_id, event_sender, state: WatchState::Running }
    }
}

impl TaskWatcher<'_> {
    /// Returns the task in the modern form when it ends, and again when an orphaned task resumes or
    /// gets its final outcome. Returns `None` when no further update can follow.
    pub async fn wait_for_update(&mut self) -> Option<CallResult> {
        let snapshot = match self.state {
            WatchState::Running => {
                let waiter = TaskWaiter::new(self.caller, self.event_sender, None);
                self.bridge.wait_for_outcome(self.caller, self.task_id, waiter).await
            }
            WatchState::Orphaned => Ok(self.wait_until_resumed().await?),
            WatchState::Finished => return None,
        };
        self.state = match &snapshot {
            Ok(snapshot) if snapshot.is_orphaned() => WatchState::Orphaned,
            Ok(TaskSnapshot { outcome: None, .. }) => WatchState::Running,
            _ => WatchState::Finished,
        };
        let snapshot = async { self.bridge.resolve_preview(self.caller, snapshot?, true).await };
        Some(snapshot.await.map(native::render_modern_task))
    }

    /// Returns `None` if the task expires or is purged first.
    async fn wait_until_resumed(&self) -> Option<TaskSnapshot> {
        loop {
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
            if let Ok(snapshot) =
                self.bridge.get_task(self.caller.get_user_id(), self.task_id).await
                && !snapshot.as_ref().is_some_and(TaskSnapshot::is_orphaned)
            {
                return snapshot;
            }
        }
    }
}
