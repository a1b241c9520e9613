//! A gateway that is suspended, and resumes after another process has orphaned its tasks.

use rustix::process::Signal;
use serde_json::json;

use crate::{support::*, tasks::create_fast_promotion_environment};

#[tokio::test]
async fn actual_task_state_replaces_unknown_outcome() {
    let mut environment = create_fast_promotion_environment("").await;
    // Under `web`, replicas would forward the observer's requests to the suspended process.
    environment.profile = "local";
    let owner = environment.start_gateway_with_catalogs().await;
    let observer = environment.start_gateway();
    let owner_client = owner.connect_client(ProtocolMode::Legacy).await;
    let client = observer.connect_client(ProtocolMode::Modern).await.with_tasks_extension();

    let start_sleep = async |label: &str| {
        owner_client.start_task("mock__sleep", json!({ "ms": 600_000, "label": label })).await
    };
    let running_id = start_sleep("running").await;
    let cancelled_id = start_sleep("cancelled").await;
    let gate = Gate::closed();
    let completed_id =
        owner_client.start_task("mock__echo", json!({ "gate": gate, "text": "done" })).await;
    environment.wait_for_event("mock", "call echo").await;

    let mut running_updates =
        MessageStream::open(&client, json!({ "taskIds": [running_id] })).await;
    let mut completed_updates =
        MessageStream::open(&client, json!({ "taskIds": [completed_id] })).await;
    let uri = format!("task://{completed_id}");
    let mut resource_updates =
        MessageStream::open(&client, json!({ "resourceSubscriptions": [uri] })).await;

    // The lock ensures that the owner is not suspended in the middle of a write.
    let lock = environment.lock_tasks().await;
    owner.process.send_signal(Signal::STOP);
    drop(lock);
    environment
        .execute_sql(
            "UPDATE processes SET heartbeat_at = 0 WHERE id IN (SELECT process_id FROM tasks)",
        )
        .await;
    for updates in [&mut running_updates, &mut completed_updates] {
        assert_contains(updates.next().await["params"]["error"].to_string(), "outcome is unknown");
    }
    assert_eq!(resource_updates.next().await["params"]["uri"], uri);
    client.request_result("tasks/cancel", json!({ "taskId": cancelled_id })).await;
    gate.release();
    owner.process.send_signal(Signal::CONT);

    assert_eq!(running_updates.next().await["params"]["status"], "working");
    let mut update = completed_updates.next().await;
    if update["params"]["status"] == "working" {
        update = completed_updates.next().await;
    }
    assert_eq!(get_result_text(&update["params"]["result"]), "done");
    assert_eq!(resource_updates.next().await["params"]["uri"], uri);
    assert_eq!(get_result_text(&client.get_task_result(&completed_id).await), "done");

    let expected_outcomes = [(&completed_id, "ok"), (&cancelled_id, "cancelled")];
    for (id, expected) in expected_outcomes {
        let read_entries =
            || environment.read_audit_entries(&["--event", "task.end", "--task", id]);
        wait_until("task.end was audited", async || !read_entries().is_empty()).await;
        let outcomes: Vec<_> =
            read_entries().iter().map(|entry| entry["outcome"].clone()).collect();
        assert_eq!(outcomes, [expected]);
    }
    let cancelled = client.request_result("tasks/get", json!({ "taskId": cancelled_id })).await;
    assert_eq!(cancelled["status"], "cancelled");

    client.request_result("tasks/cancel", json!({ "taskId": running_id })).await;
    assert_eq!(running_updates.next().await["params"]["status"], "cancelled");
}
