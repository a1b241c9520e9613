use std::{
    pin::pin,
    sync::mpsc,
    thread::{self, available_parallelism},
};

use futures_util::{FutureExt, StreamExt, stream};
use tokio::sync::oneshot;

use super::*;

const MIB: usize = 1 << 20;

fn create_scheduler() -> Scheduler {
    let bytes_in_flight = Limit { per_user: 2 * MIB, total: 3 * MIB };
    Scheduler::new(SchedulerLimits { bytes_in_flight, connections_per_user: 1000 })
}

#[tokio::test]
async fn only_large_payloads_leave_the_relay_thread_and_only_until_suspension() {
    let relay_thread = thread::current().id();
    let is_on_relay_thread = move || thread::current().id() == relay_thread;
    let request = async move {
        offload_if_large(LARGE_PAYLOAD_BYTES - 1).await;
        assert!(is_on_relay_thread());
        offload_if_large(LARGE_PAYLOAD_BYTES).await;
        assert!(!is_on_relay_thread());
        tokio::task::yield_now().await;
        assert!(is_on_relay_thread());
        offload_io(async {
            tokio::task::yield_now().await;
            assert!(!is_on_relay_thread());
            offload().await;
            assert!(!is_on_relay_thread());
        })
        .await;
    };
    create_scheduler().create_share().schedule(request).await;
}

#[tokio::test]
async fn medium_payloads_are_offloaded_for_a_user_with_many_connections() {
    let relay_thread = thread::current().id();
    let share = create_scheduler().create_share();
    for (connection_count, expected_offload) in [(10, false), (1000, true)] {
        let _connections = share.try_acquire(Resource::Connections, connection_count).unwrap();
        let request = offload_if_large(LARGE_PAYLOAD_BYTES / 2).map(|()| thread::current().id());
        assert_eq!(share.clone().schedule(request).await != relay_thread, expected_offload);
    }
}

#[tokio::test]
async fn children_of_unordered_stream_are_offloaded() {
    let relay_thread = thread::current().id();
    let jobs = stream::iter(0..20).map(|_| run_offloaded(|| thread::current().id()));
    let threads = create_scheduler().create_share().schedule_stream(jobs.buffer_unordered(5));
    let threads: Vec<_> = threads.collect().await;
    assert_eq!(threads.len(), 20);
    assert!(!threads.contains(&relay_thread));
}

#[tokio::test]
async fn nested_jobs_do_not_deadlock_with_their_offloaded_parent() {
    let share = create_scheduler().create_share();
    let child_count = 8 * available_parallelism().unwrap().get();
    let children = (0..child_count).map(|_| share.clone().schedule(offload()));
    let children = stream::iter(children.collect::<Vec<_>>()).buffer_unordered(child_count);
    assert_eq!(share.schedule(children.then(|()| offload()).count()).await, child_count);
}

#[tokio::test]
async fn blocked_jobs_of_one_user_do_not_delay_another_user() {
    let scheduler = create_scheduler();
    let busy_share = scheduler.create_share();
    let mut release_senders = Vec::new();
    let mut jobs = Vec::new();
    for _ in 0..8 * available_parallelism().unwrap().get() {
        let (sender, receiver) = mpsc::channel::<()>();
        release_senders.push(sender);
        let job = run_offloaded(move || receiver.recv());
        jobs.push(tokio::spawn(busy_share.clone().schedule(job)));
    }
    tokio::task::yield_now().await;
    assert_eq!(scheduler.create_share().schedule(run_offloaded(|| 7)).await, 7);
    assert!(jobs.iter().all(|job| !job.is_finished()));
}

#[tokio::test]
async fn users_take_turns_at_the_total_limit() {
    let scheduler = create_scheduler();
    let busy_share = scheduler.create_share();
    let other_share = scheduler.create_share();
    let first_permit = busy_share.acquire(Resource::RequestBytes, 2 * MIB).await;
    let mut second_request = pin!(busy_share.acquire(Resource::RequestBytes, 2 * MIB));
    let mut other_request = pin!(other_share.acquire(Resource::RequestBytes, 2 * MIB));
    assert!((&mut second_request).now_or_never().is_none());
    assert!((&mut other_request).now_or_never().is_none());

    drop(first_permit);
    assert!((&mut second_request).now_or_never().is_none());
    drop(other_request.now_or_never().unwrap());
    assert!(second_request.now_or_never().is_some());
}

#[tokio::test]
async fn reservation_shrinks_is_replaced_and_ends_with_its_request() {
    let share = create_scheduler().create_share();
    let is_available =
        |share: &Share, bytes| share.try_acquire(Resource::ResponseBytes, bytes).is_some();
    let request = async move {
        let share = Share::get_current().unwrap();
        for _ in 0..2 {
            reserve_response_bytes(100 * MIB).await;
            assert!(!is_available(&share, 1));
            reserve_response_bytes(MIB).await;
            assert!(is_available(&share, MIB) && !is_available(&share, MIB + 1));
        }
    };
    share.clone().schedule(request).await;
    assert!(is_available(&share, 2 * MIB));
}

#[tokio::test]
async fn repeated_reservation_above_the_limit_keeps_its_turn() {
    let share = create_scheduler().create_share();
    let request = async {
        reserve_response_bytes(100 * MIB).await;
        let share = Share::get_current().unwrap();
        let mut other_request = pin!(share.acquire(Resource::ResponseBytes, MIB));
        assert!((&mut other_request).now_or_never().is_none());
        assert!(reserve_response_bytes(100 * MIB).now_or_never().is_some());
    };
    share.schedule(request).await;
}

#[tokio::test]
async fn dropping_an_offloaded_request_drops_its_future() {
    let (started_sender, started_receiver) = oneshot::channel();
    let (guard, dropped_receiver) = oneshot::channel::<()>();
    let request = tokio::spawn(create_scheduler().create_share().schedule(async move {
        let _guard = guard;
        offload().await;
        started_sender.send(()).unwrap();
        std::future::pending::<()>().await;
    }));
    started_receiver.await.unwrap();
    request.abort();
    assert!(dropped_receiver.await.is_err());
}
