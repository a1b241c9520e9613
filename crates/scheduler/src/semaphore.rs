//! A semaphore with a limit for each user and a limit for all users.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limit {
    pub per_user: usize,
    pub total: usize,
}

impl Limit {
    pub(crate) const NONE: Self = Self::per_user(usize::MAX);

    pub(crate) const fn per_user(per_user: usize) -> Self {
        Self { per_user, total: usize::MAX }
    }
}

/// The permits of all users.
pub(crate) struct SharedSemaphore {
    semaphore: Arc<Semaphore>,
    user_capacity: usize,
}

/// One user's access to a [`SharedSemaphore`].
///
/// Both semaphores are first in, first out. Only a request that is within its user's limit joins the
/// shared queue, so users take turns there, however many requests each has waiting.
pub(crate) struct UserSemaphore {
    user_semaphore: Arc<Semaphore>,
    shared_semaphore: Arc<Semaphore>,
    pub capacity: usize,
}

/// Returns its amount to both semaphores when it is dropped.
#[derive(Debug)]
pub struct Permit {
    user_permit: OwnedSemaphorePermit,
    shared_permit: OwnedSemaphorePermit,
}

impl SharedSemaphore {
    pub fn new(limit: Limit) -> Self {
        let total = limit.total.min(Semaphore::MAX_PERMITS);
        Self {
            semaphore: Arc::new(Semaphore::new(total)),
            user_capacity: limit.per_user.min(total),
        }
    }

    pub fn add_user(&self) -> UserSemaphore {
        UserSemaphore {
            user_semaphore: Arc::new(Semaphore::new(self.user_capacity)),
            shared_semaphore: self.semaphore.clone(),
            capacity: self.user_capacity,
        }
    }
}

impl UserSemaphore {
    pub async fn acquire(&self, amount: usize) -> Permit {
        let amount = self.clamp_amount(amount);
        let acquire_from = async |semaphore: &Arc<Semaphore>| {
            semaphore.clone().acquire_many_owned(amount).await.expect("it is never closed")
        };
        let user_permit = acquire_from(&self.user_semaphore).await;
        let shared_permit = acquire_from(&self.shared_semaphore).await;
        Permit { user_permit, shared_permit }
    }

    pub fn try_acquire(&self, amount: usize) -> Option<Permit> {
        let amount = self.clamp_amount(amount);
        let user_permit = self.user_semaphore.clone().try_acquire_many_owned(amount).ok()?;
        let shared_permit = self.shared_semaphore.clone().try_acquire_many_owned(amount).ok()?;
        Some(Permit { user_permit, shared_permit })
    }

    pub fn get_amount_in_use(&self) -> usize {
        self.capacity - self.user_semaphore.available_permits()
    }

    /// An `amount` above the user's limit takes the whole limit, so that it can be granted at all.
    fn clamp_amount(&self, amount: usize) -> u32 {
        u32::try_from(amount.min(self.capacity)).unwrap_or(u32::MAX)
    }
}

impl Permit {
    pub(crate) fn get_amount(&self) -> usize {
        self.user_permit.num_permits()
    }

    /// Both permits must be of the same share and resource.
    #[must_use]
    pub fn merge(mut self, other: Self) -> Self {
        self.user_permit.merge(other.user_permit);
        self.shared_permit.merge(other.shared_permit);
        self
    }

    /// Releases everything above `amount`.
    pub fn shrink_to(&mut self, amount: usize) {
        let excess = self.get_amount().saturating_sub(amount);
        drop(self.user_permit.split(excess));
        drop(self.shared_permit.split(excess));
    }
}
