//! Authentication against an in-memory index of keys, so a valid key never waits for the store.

use std::{net::IpAddr, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use gateway_base::{Secret, compute_sha256_hex, generate_random_hex, time::get_unix_time_ms};
use gateway_core::{
    UserId,
    audit::{AuditEntry, AuditLog, AuditOutcome, AuditPartition},
};
use gateway_scheduler::spawn_background_loop;
use gateway_store::{Store, StoreError};
use tokio::{
    sync::{Mutex, mpsc},
    time::{Instant, sleep, timeout},
};

use crate::{
    AccessSnapshot, ActiveKey, AdminKeySource, AuthSettings, KeyKind, KeyQueries, KeyRecord,
    KeyState, SharedAuthSettings, SigningKeyError, TokenSigner,
    environment_key::{EnvironmentKey, MIN_ADMIN_KEY_LENGTH},
    key_index::ActiveKeyIndex,
    snapshot::INITIAL_ADMIN_KEY_ID,
    throttle::SignInThrottle,
};

/// Bounds how long a key stays valid after another process has revoked it.
const KEY_REFRESH_INTERVAL: Duration = Duration::from_millis(300);
const KEY_REFRESH_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the lookup of an unknown key waits for the store.
const CACHE_MISS_REFRESH_TIMEOUT: Duration = Duration::from_secs(1);
const USAGE_FLUSH_INTERVAL: Duration = Duration::from_secs(5);
const API_KEY_PREFIX: &str = "gw_";
const MAX_KEY_ID_LENGTH: usize = 12;
/// Also the signing context of access tokens.
const ACCESS_TOKEN_PREFIX: &str = "gwa_";

/// The secret has 192 random bits, so an unsalted hash is enough to store it. It contains `key_id`,
/// so that a leaked key can be revoked.
pub fn generate_key_secret(key_id: &str) -> String {
    format!("{API_KEY_PREFIX}{key_id}_{}", generate_random_hex::<24>())
}

#[derive(Debug, thiserror::Error)]
pub enum AuthError {
    #[error("This key or token is wrong, has expired or was revoked.")]
    Invalid,
    #[error("Too many sign-ins from this address have failed. Try again in {seconds} s.")]
    Throttled { seconds: u64 },
}

/// Why [`Authenticator::open`] failed.
#[derive(Debug, thiserror::Error)]
pub enum AuthenticatorError {
    #[error(
        "GATEWAY_ADMIN_KEY must be at least {MIN_ADMIN_KEY_LENGTH} ASCII characters without \
         spaces; generate one with `openssl rand -hex 24`"
    )]
    InvalidAdminKey,
    #[error(transparent)]
    SigningKey(#[from] SigningKeyError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// A change of access that the application must act on.
#[derive(Debug, PartialEq)]
pub enum AuthEvent {
    /// Sent after the user's keys are invalidated, and again at each rebuild of the key index while
    /// the user stays disabled.
    UserDisabled(UserId),
}

pub struct AuthenticatorOptions<'a> {
    pub store: Store,
    pub audit: Arc<AuditLog>,
    pub settings: SharedAuthSettings,
    pub signing_key: &'a Secret,
    /// The value of `GATEWAY_ADMIN_KEY`.
    pub admin_key: Option<Secret>,
    pub events: mpsc::UnboundedSender<AuthEvent>,
}

pub struct Authenticator {
    pub signer: TokenSigner,
    pub(crate) store: Store,
    pub(crate) audit: Arc<AuditLog>,
    pub(crate) settings: SharedAuthSettings,
    events: mpsc::UnboundedSender<AuthEvent>,
    environment_key: Option<EnvironmentKey>,
    key_index: ArcSwap<ActiveKeyIndex>,
    refresh_state: Mutex<KeyRefreshState>,
    throttle: SignInThrottle,
}

#[derive(Default)]
struct KeyRefreshState {
    checked_at: Option<Instant>,
    access_version: Option<i64>,
    snapshot: AccessSnapshot,
    /// The settings of the current key index. `None` if it was built from an older snapshot.
    indexed_settings: Option<Arc<AuthSettings>>,
    /// The earliest expiry of a key in the current index.
    index_expires_at: i64,
}

impl Authenticator {
    /// Loads the keys, and spawns the tasks that refresh them and record their use.
    pub async fn open(options: AuthenticatorOptions<'_>) -> Result<Arc<Self>, AuthenticatorError> {
        let environment_key = options.admin_key.map(|secret| {
            EnvironmentKey::parse(&secret, options.signing_key)
                .ok_or(AuthenticatorError::InvalidAdminKey)
        });
        let authenticator = Arc::new(Self {
            signer: TokenSigner::new(options.signing_key)?,
            store: options.store,
            audit: options.audit,
            settings: options.settings,
            events: options.events,
            environment_key: environment_key.transpose()?,
            key_index: ArcSwap::default(),
            refresh_state: Mutex::default(),
            throttle: SignInThrottle::new(),
        });
        authenticator.refresh_keys().await?;
        spawn_background_loop(authenticator.clone().run_refresh_loop());
        tokio::spawn(authenticator.clone().run_usage_flush_loop());
        Ok(authenticator)
    }

    pub fn get_admin_key_source(&self) -> AdminKeySource<'_> {
        match &self.environment_key {
            Some(key) => AdminKeySource::FromEnvironment { id: &key.record.id },
            None => AdminKeySource::Stored,
        }
    }

    /// Returns the new secret, or `None` if the admin user has a stored or an environment key.
    pub async fn create_initial_admin_key(&self) -> Result<Option<String>, StoreError> {
        let admin = UserId::new_admin();
        if self.environment_key.is_some()
            || self.store.list_keys().await?.iter().any(|key| key.user == admin)
        {
            return Ok(None);
        }
        let secret = generate_key_secret(INITIAL_ADMIN_KEY_ID);
        let name = "made at the first start";
        let mut record = KeyRecord::new(INITIAL_ADMIN_KEY_ID.into(), admin, KeyKind::Api, name);
        record.sha256 = compute_sha256_hex(&secret);
        Ok(self.store.add_key(&record).await?.then_some(secret))
    }

    pub(crate) fn issue_access_token(&self, grant_id: &str, ttl_ms: i64) -> String {
        let token = self.signer.sign_with_ttl(ttl_ms, ACCESS_TOKEN_PREFIX, &grant_id);
        format!("{ACCESS_TOKEN_PREFIX}{token}")
    }

    /// Returns the grant id of a valid, unexpired access token.
    pub(crate) fn verify_access_token(&self, token: &str) -> Option<String> {
        let token = token.strip_prefix(ACCESS_TOKEN_PREFIX)?;
        self.signer.verify_with_expiry(ACCESS_TOKEN_PREFIX, token)
    }

    /// `secret` is an API key or an access token.
    pub async fn authenticate_secret(
        &self,
        secret: &str,
        address: IpAddr,
    ) -> Result<Arc<ActiveKey>, AuthError> {
        let key = if secret.starts_with(ACCESS_TOKEN_PREFIX) {
            // Token expiry is routine, so it does not count as a failed sign-in.
            let grant_id = self.verify_access_token(secret).ok_or(AuthError::Invalid)?;
            self.find_key_by_id(&grant_id).await
        } else {
            let hash = compute_sha256_hex(secret);
            let can_refresh = || self.get_retry_delay(address).is_none();
            let key = self.find_key(|index| index.by_hash.get(&hash), can_refresh).await;
            key.filter(|key| key.record.kind == KeyKind::Api && self.accept_address(key, address))
        };
        key.ok_or_else(|| self.record_failure(address, secret))
    }

    pub async fn find_browser_session(&self, cookie: &str) -> Option<Arc<ActiveKey>> {
        // The pages read `Principal::permissions` directly, so it must match the current groups.
        if !Arc::ptr_eq(&self.key_index.load().groups, &self.settings.load().groups) {
            self.rebuild_key_index(&mut *self.refresh_state.lock().await);
        }
        let hash = compute_sha256_hex(cookie);
        let key = self.find_key(|index| index.by_hash.get(&hash), || true).await;
        key.filter(|key| key.record.kind == KeyKind::Browser)
    }

    pub async fn find_key_by_id(&self, id: &str) -> Option<Arc<ActiveKey>> {
        self.find_key(|index| index.by_id.get(id), || true).await
    }

    /// A miss refreshes the index, because another process may have just created the key.
    async fn find_key(
        &self,
        lookup: impl Fn(&ActiveKeyIndex) -> Option<&Arc<ActiveKey>>,
        can_refresh: impl FnOnce() -> bool,
    ) -> Option<Arc<ActiveKey>> {
        let mut key = lookup(&self.key_index.load()).cloned();
        if key.is_none() && can_refresh() {
            let _ = Box::pin(timeout(CACHE_MISS_REFRESH_TIMEOUT, self.refresh_keys())).await;
            key = lookup(&self.key_index.load()).cloned();
        }
        let key = key?;
        key.mark_used();
        Some(key)
    }

    /// A generated key cannot be guessed, so it is accepted even from a throttled address, which
    /// many clients may share.
    fn accept_address(&self, key: &ActiveKey, address: IpAddr) -> bool {
        match &self.environment_key {
            Some(environment_key) if environment_key.record.id == key.record.id => {
                environment_key.accept_address(address, || self.get_retry_delay(address).is_some())
            }
            _ => true,
        }
    }

    /// Returns `None` unless `address` has reached `limits.failed_sign_ins_per_minute`.
    pub fn get_retry_delay(&self, address: IpAddr) -> Option<Duration> {
        let max_failures = self.settings.load().limits.failed_sign_ins_per_minute.get();
        self.throttle.get_retry_delay(address, max_failures)
    }

    /// Counts and audits a failed sign-in, and returns the error for the client.
    pub fn record_failure(&self, address: IpAddr, secret: &str) -> AuthError {
        let error = match self.get_retry_delay(address) {
            Some(delay) => AuthError::Throttled { seconds: delay.as_secs() + 1 },
            None => AuthError::Invalid,
        };
        self.throttle.record_failure(address);
        // The key id shows that a revoked key is still in use. Any other input may be a secret.
        let key_id = secret
            .strip_prefix(API_KEY_PREFIX)
            .and_then(|suffix| suffix.split_once('_'))
            .map(|(id, _)| id)
            .filter(|id| id.len() <= MAX_KEY_ID_LENGTH);
        let entry = AuditEntry {
            key: key_id.unwrap_or_default().into(),
            address: Some(address),
            ..AuditEntry::new("sign_in", AuditOutcome::Refused)
        };
        let reason = if matches!(error, AuthError::Invalid) { "invalid" } else { "limit" };
        self.audit.record_entry(AuditPartition::Unauthenticated, &entry.with_detail(reason));
        error
    }

    async fn run_refresh_loop(self: Arc<Self>) {
        loop {
            sleep(KEY_REFRESH_INTERVAL).await;
            // While the store is unavailable, the keys of the last snapshot still expire on time.
            if !matches!(timeout(KEY_REFRESH_TIMEOUT, self.refresh_keys()).await, Ok(Ok(()))) {
                self.rebuild_key_index(&mut *self.refresh_state.lock().await);
            }
        }
    }

    async fn run_usage_flush_loop(self: Arc<Self>) {
        loop {
            sleep(USAGE_FLUSH_INTERVAL).await;
            let key_ids = self.key_index.load().take_used_key_ids();
            if !key_ids.is_empty() {
                let _ = self.store.record_key_usage(&key_ids).await;
            }
        }
    }

    /// Concurrent callers are coalesced into one query, which bounds the load from invalid keys.
    pub async fn refresh_keys(&self) -> Result<(), StoreError> {
        let requested_at = Some(Instant::now());
        let mut state = self.refresh_state.lock().await;
        if state.checked_at > requested_at {
            return Ok(());
        }
        let checked_at = Some(Instant::now());
        let access_version = Some(self.store.get_access_version().await?);
        if access_version != state.access_version {
            state.snapshot = AccessSnapshot::load(&self.store.with_priority()).await?;
            state.access_version = access_version;
            state.indexed_settings = None;
        }
        state.checked_at = checked_at;
        self.rebuild_key_index(&mut state);
        Ok(())
    }

    /// Does nothing unless the snapshot or the settings have changed, or a key has expired.
    fn rebuild_key_index(&self, state: &mut KeyRefreshState) {
        let settings = self.settings.load_full();
        let is_current =
            state.indexed_settings.as_ref().is_some_and(|indexed| Arc::ptr_eq(indexed, &settings));
        if is_current && get_unix_time_ms() < state.index_expires_at {
            return;
        }
        let snapshot = &state.snapshot;
        let previous_index = self.key_index.load_full();
        let mut index = ActiveKeyIndex { groups: settings.groups.clone(), ..Default::default() };
        let mut expires_at = i64::MAX;
        let environment_record = self.environment_key.as_ref().map(|key| &key.record);
        for record in snapshot.keys.iter().chain(environment_record) {
            let key_state = snapshot.get_key_state(record, &settings, self.get_admin_key_source());
            let KeyState::Active { until } = key_state else { continue };
            expires_at = expires_at.min(until.unwrap_or(i64::MAX));
            let user = &snapshot.users[&record.user];
            let mut principal = AccessSnapshot::build_principal(user, &record.id, &settings.groups);
            principal.credential_cutoff = snapshot.get_credential_cutoff(record);
            index.insert(record, principal, &previous_index);
        }
        let index = Arc::new(index);
        self.key_index.store(index.clone());
        previous_index.cancel_stale_keys(&index);
        for user in snapshot.users.values().filter(|user| user.disabled_at.is_some()) {
            // Sending fails only during shutdown, when the receiver has been dropped.
            let _ = self.events.send(AuthEvent::UserDisabled(user.id.clone()));
        }
        state.indexed_settings = Some(settings);
        state.index_expires_at = expires_at;
    }
}
