//! Polls a future or a stream on the relay thread, or on the thread that it asks for.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker, ready},
};

use futures_util::{FutureExt, Stream, future::BoxFuture, stream};
use gateway_base::{run_blocking, unwrap_join_result};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Resource, Share,
    context::{Placement, TaskContext, enter_context},
};

impl Share {
    /// Runs `future` with this share as the current one.
    pub fn schedule<F>(self, future: F) -> impl Future<Output = F::Output> + Send + use<F>
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        let mut state = State::new(self, Box::pin(future), F::poll);
        std::future::poll_fn(move |cx| state.poll(cx))
    }

    pub fn schedule_stream<S>(self, items: S) -> impl Stream<Item = S::Item> + Send + Unpin + use<S>
    where
        S: Stream<Item: Send + 'static> + Send + 'static,
    {
        let mut state = State::new(self, Box::pin(items), S::poll_next);
        stream::poll_fn(move |cx| state.poll(cx))
    }
}

/// `Future::poll` or `Stream::poll_next`.
type PollFunction<T, O> = fn(Pin<&mut T>, &mut Context<'_>) -> Poll<O>;

type OffloadedJob<T, O> = BoxFuture<'static, (Job<T, O>, Poll<O>)>;

/// All that moves between threads.
struct Job<T, O> {
    target: Pin<Box<T>>,
    poll_target: PollFunction<T, O>,
    /// `None` only during a poll.
    context: Option<TaskContext>,
}

/// Exactly one field is set between polls.
struct State<T, O> {
    local_job: Option<Job<T, O>>,
    offloaded_job: Option<OffloadedJob<T, O>>,
}

impl<T: Send + 'static, O: Send + 'static> State<T, O> {
    fn new(share: Share, target: Pin<Box<T>>, poll_target: PollFunction<T, O>) -> Self {
        let context = Some(TaskContext {
            share,
            placement: Placement::Relay,
            requested_placement: Placement::Relay,
            reservation: None,
        });
        Self { local_job: Some(Job { target, poll_target, context }), offloaded_job: None }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<O> {
        loop {
            let result = match &mut self.offloaded_job {
                Some(offloaded_job) => {
                    let (job, result) = ready!(offloaded_job.poll_unpin(cx));
                    self.offloaded_job = None;
                    self.local_job = Some(job);
                    // A pending job has been woken since.
                    if result.is_pending() && self.get_requested_placement() == Placement::Relay {
                        continue;
                    }
                    result
                }
                None => self.get_local_job().poll_at(Placement::Relay, cx),
            };
            let placement = self.get_requested_placement();
            if result.is_ready() || placement == Placement::Relay {
                return result;
            }
            self.offloaded_job = self.local_job.take().map(|job| job.spawn_offload(placement));
        }
    }

    fn get_local_job(&mut self) -> &mut Job<T, O> {
        self.local_job.as_mut().expect("the job is not offloaded")
    }

    fn get_requested_placement(&mut self) -> Placement {
        self.get_local_job().get_context().requested_placement
    }
}

impl<T: Send + 'static, O: Send + 'static> Job<T, O> {
    fn get_context(&mut self) -> &mut TaskContext {
        self.context.as_mut().expect("no poll is in progress")
    }

    fn poll_at(&mut self, placement: Placement, cx: &mut Context<'_>) -> Poll<O> {
        let context = self.get_context();
        context.placement = placement;
        context.requested_placement = Placement::Relay;
        enter_context(&mut self.context, || (self.poll_target)(self.target.as_mut(), cx))
    }

    /// The job waits for its permit in a task of its own. Its owner may be a scheduled future that
    /// is not polled because it waits for the same permit.
    fn spawn_offload(self, placement: Placement) -> OffloadedJob<T, O> {
        let task = AbortOnDropHandle::new(tokio::spawn(self.offload(placement)));
        task.then(unwrap_join_result).boxed()
    }

    /// Polls once on a blocking thread. If the target is pending, this returns when it is woken, so
    /// a job that waits holds neither a thread nor a permit.
    async fn offload(mut self, placement: Placement) -> (Self, Poll<O>) {
        let permit = match placement {
            Placement::Compute => {
                Some(self.get_context().share.acquire(Resource::ComputeThreads, 1).await)
            }
            _ => None,
        };
        let signal = Arc::new(WakeSignal(Notify::new()));
        let waker = Waker::from(signal.clone());
        let (job, result) = run_blocking(move || {
            let result = self.poll_at(placement, &mut Context::from_waker(&waker));
            drop(permit);
            (self, result)
        })
        .await;
        if result.is_pending() {
            signal.0.notified().await;
        }
        (job, result)
    }
}

/// Remembers a wake-up that arrives while the poll is still running.
struct WakeSignal(Notify);

impl Wake for WakeSignal {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}
