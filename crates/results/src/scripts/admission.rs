//! Limits the number of running engines, for each user and in total.

use std::{collections::HashMap, sync::Arc};

use gateway_core::UserId;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::ScriptLimits;

#[derive(Default)]
pub struct EngineAdmission {
    /// A user without a running engine has no entry.
    counts_by_user: Mutex<HashMap<UserId, usize>>,
    released: Notify,
}

pub struct EnginePermit {
    admission: Arc<EngineAdmission>,
    user: UserId,
}

impl EngineAdmission {
    pub async fn acquire_permit(
        self: &Arc<Self>,
        user: &UserId,
        limits: &ScriptLimits,
    ) -> EnginePermit {
        loop {
            let released = self.released.notified();
            if let Some(permit) = self.try_acquire_permit(user, limits) {
                return permit;
            }
            released.await;
        }
    }

    /// Half of the total is reserved for users without a running engine, so that a few users
    /// cannot make the others wait.
    fn try_acquire_permit(
        self: &Arc<Self>,
        user: &UserId,
        limits: &ScriptLimits,
    ) -> Option<EnginePermit> {
        let mut counts_by_user = self.counts_by_user.lock();
        let total_count: usize = counts_by_user.values().sum();
        let has_capacity = match counts_by_user.get(user) {
            None => total_count < limits.max_running.get(),
            Some(&user_count) => {
                user_count < limits.max_running_per_user.get()
                    && total_count < limits.max_running.get() / 2
            }
        };
        has_capacity.then(|| {
            *counts_by_user.entry(user.clone()).or_default() += 1;
            EnginePermit { admission: self.clone(), user: user.clone() }
        })
    }
}

impl Drop for EnginePermit {
    fn drop(&mut self) {
        let mut counts_by_user = self.admission.counts_by_user.lock();
        match counts_by_user.get_mut(&self.user) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(counts_by_user.remove(&self.user)),
        }
        self.admission.released.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn busy_users_leave_half_of_the_engines_to_others() {
        let admission = Arc::<EngineAdmission>::default();
        let limits = ScriptLimits::default();
        let acquire_all = |index: usize| {
            let user = UserId::from(format!("user-{index}").as_str());
            std::iter::from_fn(|| admission.try_acquire_permit(&user, &limits)).collect::<Vec<_>>()
        };
        let permits: Vec<_> = (0..21).map(acquire_all).collect();
        let counts: Vec<_> = permits.iter().map(Vec::len).collect();
        assert_eq!(counts, [&[4; 4][..], &[1; 16], &[0]].concat());

        let user = UserId::new_admin();
        let mut waiter = pin!(admission.acquire_permit(&user, &limits));
        assert!(waiter.as_mut().now_or_never().is_none());
        drop(permits);
        assert!(waiter.now_or_never().is_some());
        assert!(admission.counts_by_user.lock().is_empty());
    }
}
