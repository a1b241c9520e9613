//! Legacy session ids. An id is a signed token that contains the negotiated session parameters and
//! is bound to its user. So it needs no storage, survives a restart, and is valid on every replica.

use std::sync::Arc;

use dashmap::DashMap;
use gateway_auth::TokenSigner;
use gateway_base::FastHashBuilder;
use gateway_core::{Caller, caller::Principal};
use gateway_protocol::{Capabilities, ProtocolVersion, RawObject};
use http::HeaderValue;
use moka::{policy::EvictionPolicy, sync::Cache};

/// An evicted session becomes valid again, for its own user only.
const MAX_ENDED_SESSIONS: u64 = 100_000;
/// A cache miss costs one signature verification.
const MAX_CACHED_SESSIONS: usize = 4096;
const MAX_CAPABILITIES_DEPTH: usize = 3;

pub struct SessionManager {
    signer: TokenSigner,
    /// Active sessions by id. Every legacy request reads it, so it does not track recency, and is
    /// cleared when it is full.
    caller_cache: DashMap<Box<[u8]>, Caller, FastHashBuilder>,
    /// Read only on a miss in `caller_cache`.
    ended_sessions: Cache<Arc<str>, ()>,
}

impl SessionManager {
    pub fn new(signer: TokenSigner) -> Self {
        let ended_sessions = Cache::builder()
            .max_capacity(MAX_ENDED_SESSIONS)
            .eviction_policy(EvictionPolicy::lru())
            .build();
        Self { signer, caller_cache: DashMap::default(), ended_sessions }
    }

    pub fn end_session(&self, caller: &Caller) {
        if let Some(session) = &caller.session {
            self.ended_sessions.insert(session.clone(), ());
            self.caller_cache.retain(|_, cached| cached.session != caller.session);
        }
    }

    pub fn encode_session_id(&self, caller: &Caller) -> HeaderValue {
        let Caller { principal, session, protocol_version, capabilities, client, .. } = caller;
        let payload = (session, protocol_version.as_str(), capabilities.0.as_text(), client);
        let id = self.signer.sign(&get_signing_context(principal), &payload);
        id.try_into().expect("signed tokens are URL-safe")
    }

    /// Returns `None` if `id` was not issued to the user of `principal`, or its session has ended.
    pub fn resume_session(&self, principal: Arc<Principal>, id: &HeaderValue) -> Option<Caller> {
        if let Some(cached) = self.caller_cache.get(id.as_bytes())
            && *cached.get_user_id() == principal.user
        {
            return Some(Caller { principal, ..cached.clone() });
        }
        let caller = self.decode_session_id(principal, id)?;
        if self.caller_cache.len() >= MAX_CACHED_SESSIONS {
            self.caller_cache.clear();
        }
        // The entry is locked before the check, so a concurrent `end_session` cannot miss it.
        let entry = self.caller_cache.entry(id.as_bytes().into());
        if self.ended_sessions.contains_key(caller.session.as_ref()?) {
            return None;
        }
        entry.insert(caller.clone());
        Some(caller)
    }

    fn decode_session_id(&self, principal: Arc<Principal>, id: &HeaderValue) -> Option<Caller> {
        let (session, version, capabilities, client): (_, String, String, _) =
            self.signer.verify(&get_signing_context(&principal), id.to_str().ok()?)?;
        let capabilities = RawObject::parse(capabilities, MAX_CAPABILITIES_DEPTH).ok()?;
        Some(Caller {
            session,
            client,
            capabilities: Capabilities(capabilities.into()),
            ..Caller::new(principal, ProtocolVersion::parse(&version)?)
        })
    }
}

fn get_signing_context(principal: &Principal) -> String {
    ["session of ", principal.user.as_str()].concat()
}

#[cfg(test)]
mod tests {
    use gateway_base::Secret;

    use super::*;

    #[test]
    fn ended_session_is_rejected_whether_cached_or_not() {
        let signer = TokenSigner::new(&Secret::from("k".repeat(64))).unwrap();
        let sessions = SessionManager::new(signer);
        let principal = Principal::new_local_admin();
        let [cached, uncached, active] = ["cached", "uncached", "active"].map(|name| Caller {
            session: Some(name.into()),
            ..Caller::new(principal.clone(), ProtocolVersion::LATEST_LEGACY)
        });
        let can_resume = |caller: &Caller| {
            let id = sessions.encode_session_id(caller);
            sessions.resume_session(principal.clone(), &id).is_some()
        };
        assert!(can_resume(&cached));
        assert!(can_resume(&active));
        sessions.end_session(&cached);
        sessions.end_session(&uncached);
        assert!(!can_resume(&cached));
        assert!(!can_resume(&uncached));
        assert!(can_resume(&active));
    }
}
