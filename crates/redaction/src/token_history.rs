//! The OAuth credentials that one instance has used, which change while the instance runs.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::matcher::{Confidence, SecretSet};

const MAX_GENERATIONS: usize = 16;

/// Clones share one history.
#[derive(Clone, Default)]
pub struct TokenHistory(Arc<Mutex<TokenHistoryState>>);

#[derive(Default)]
struct TokenHistoryState {
    /// Oldest first.
    generations: Vec<Vec<String>>,
    /// Built from `generations` on demand.
    secret_set: Option<Arc<SecretSet>>,
}

impl TokenHistory {
    /// Adds the secrets of one token response, unless they are known.
    pub fn record_generation<'a>(&self, secrets: impl Iterator<Item = &'a str> + Clone) {
        let mut state = self.0.lock();
        if state.generations.iter().rev().any(|known| secrets.clone().eq(known)) {
            return;
        }
        if state.generations.len() == MAX_GENERATIONS {
            // The first generation stays, because a server can keep the token that opened its
            // session.
            state.generations.remove(1);
        }
        state.generations.push(secrets.map(String::from).collect());
        state.secret_set = None;
    }

    pub(crate) fn get_secret_set(&self) -> Arc<SecretSet> {
        let TokenHistoryState { generations, secret_set } = &mut *self.0.lock();
        let build_set = || {
            let mut secret_set = SecretSet::default();
            for secret in generations.iter().flatten() {
                secret_set.insert(secret, Confidence::Certain);
            }
            Arc::new(secret_set)
        };
        secret_set.get_or_insert_with(build_set).clone()
    }
}
