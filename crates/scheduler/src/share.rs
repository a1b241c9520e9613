//! The resources that users share, and each user's part of them.

use std::{
    sync::{Arc, LazyLock},
    thread::available_parallelism,
};

use crate::{
    Limit, Permit,
    context::with_context,
    semaphore::{SharedSemaphore, UserSemaphore},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resource {
    ComputeThreads,
    Embeddings,
    StoreReads,
    StoreWrites,
    /// Requests and responses are counted apart, because a request's bytes are released only after
    /// its response has arrived.
    RequestBytes,
    ResponseBytes,
    /// The requests of running tasks, which stay in memory and also count as `RequestBytes`.
    TaskRequestBytes,
    Connections,
}

impl Resource {
    /// In the order of their discriminants.
    const ALL: [Self; 8] = [
        Self::ComputeThreads,
        Self::Embeddings,
        Self::StoreReads,
        Self::StoreWrites,
        Self::RequestBytes,
        Self::ResponseBytes,
        Self::TaskRequestBytes,
        Self::Connections,
    ];
}

#[derive(Clone, Copy, Debug)]
pub struct SchedulerLimits {
    pub bytes_in_flight: Limit,
    pub connections_per_user: usize,
}

impl SchedulerLimits {
    fn get_limit(&self, resource: Resource) -> Limit {
        match resource {
            // The total exceeds the CPUs, so that the kernel preempts one user's long job for
            // another's short one.
            Resource::ComputeThreads => {
                let cpu_count = available_parallelism().map_or(1, usize::from);
                Limit { per_user: cpu_count.div_ceil(2), total: 4 * cpu_count }
            }
            // The model and the connection pools are the shared queues of these three.
            Resource::Embeddings | Resource::StoreWrites => Limit::per_user(1),
            Resource::StoreReads => Limit::per_user(2),
            Resource::RequestBytes | Resource::ResponseBytes => self.bytes_in_flight,
            // Tasks may run for hours, and must leave room for other requests.
            Resource::TaskRequestBytes => Limit::per_user(self.bytes_in_flight.per_user / 2),
            Resource::Connections => Limit::per_user(self.connections_per_user),
        }
    }
}

pub struct Scheduler([SharedSemaphore; Resource::ALL.len()]);

impl Scheduler {
    pub fn new(limits: SchedulerLimits) -> Self {
        Self(Resource::ALL.map(|resource| SharedSemaphore::new(limits.get_limit(resource))))
    }

    /// Call it once for each user, and clone the result.
    pub fn create_share(&self) -> Share {
        Share(Arc::new(self.0.each_ref().map(SharedSemaphore::add_user)))
    }
}

/// One user's part of every resource.
#[derive(Clone)]
pub struct Share(Arc<[UserSemaphore; Resource::ALL.len()]>);

impl Share {
    /// For background work that belongs to no user.
    pub fn get_unlimited() -> Self {
        static UNLIMITED_SHARE: LazyLock<Share> = LazyLock::new(|| {
            Scheduler(Resource::ALL.map(|_| SharedSemaphore::new(Limit::NONE))).create_share()
        });
        UNLIMITED_SHARE.clone()
    }

    /// For work that the current request spawns.
    pub fn get_current_or_unlimited() -> Self {
        Self::get_current().unwrap_or_else(Self::get_unlimited)
    }

    /// The share of the scheduled future that is being polled.
    pub fn get_current() -> Option<Self> {
        with_context(|context| context.share.clone())
    }

    pub async fn acquire(&self, resource: Resource, amount: usize) -> Permit {
        self.0[resource as usize].acquire(amount).await
    }

    pub fn try_acquire(&self, resource: Resource, amount: usize) -> Option<Permit> {
        self.0[resource as usize].try_acquire(amount)
    }

    pub fn count_connections(&self) -> usize {
        self.0[Resource::Connections as usize].get_amount_in_use()
    }

    pub(crate) fn get_capacity(&self, resource: Resource) -> usize {
        self.0[resource as usize].capacity
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// Waits for one unit of `resource` in the current share. Returns `None` if there is no such share.
pub async fn acquire_permit(resource: Resource) -> Option<Permit> {
    Some(Share::get_current()?.acquire(resource, 1).await)
}
