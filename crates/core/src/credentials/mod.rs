//! Each user's credential for each server: the secrets that they entered, and their OAuth tokens.
//!
//! All credentials are cached in memory, so that a call never waits for the store.

mod discovery;
mod error;
mod issuer;
mod provider;

use std::{
    collections::{BTreeMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::SeqCst},
    },
};

use arc_swap::ArcSwap;
use dashmap::DashMap;
pub use discovery::PendingSignIn;
pub use error::CredentialError;
use gateway_base::{Secret, compute_sha256_hex, time::get_unix_time_ms};
use gateway_net::RestrictedHttpClient;
pub use gateway_net::{OAuthTokens, TokenClient, TokenError, compute_pkce_challenge};
use gateway_store::{Store, StoreError};
use gateway_vault::format_credential_purpose;
pub use gateway_vault::{
    CredentialQueries, CredentialRecord, KeyRotation, KeySource, NEW_SECRET_KEY_ENV_VAR,
    SECRET_KEY_ENV_VAR, Vault, VaultError,
};
pub use provider::CredentialProvider;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, OnceCell};

use self::{discovery::get_server_url, issuer::AuthorizationServer};
use crate::{UserId, caller::Principal, server::ServerConfig};

/// How long a user has to finish a sign-in at an authorization server.
pub const SIGN_IN_TIMEOUT_MS: i64 = 15 * 60_000;

#[derive(Default)]
pub struct CredentialSettings {
    /// The public URL of the gateway's pages.
    pub base_url: String,
    pub http_client: RestrictedHttpClient,
}

pub struct CredentialManager {
    pub settings: ArcSwap<CredentialSettings>,
    store: Store,
    key_source: KeySource,
    vault: OnceCell<Vault>,
    /// By user and server.
    user_credentials: DashMap<(UserId, String), Arc<CredentialCacheEntry>>,
    /// Tokens of the client credentials grant, by server, client id and URL. They are never stored.
    client_credentials: DashMap<String, Arc<CredentialCacheEntry>>,
    /// The bindings that were last read from the store, by their setting's name.
    issuer_bindings: DashMap<String, AuthorizationServer>,
    /// Serializes reloads, so that an older read cannot overwrite a newer one.
    reload_lock: Mutex<()>,
}

/// Whether a principal can use a server that needs a per-user credential.
#[derive(Clone, Copy, PartialEq)]
pub enum CredentialState {
    Usable,
    Missing,
    /// The credential predates the principal's key, which another person created.
    Locked,
}

#[derive(Default)]
struct CredentialCacheEntry {
    current: ArcSwap<Credential>,
    /// The `given_at` of `current`, once the instances and the catalog of its predecessor are
    /// discarded.
    applied_given_at: AtomicI64,
    /// Held during a renewal. It holds the last failure.
    refresh_lock: Mutex<Option<RenewalFailure>>,
}

struct RenewalFailure {
    failed_at: i64,
    error: Arc<CredentialError>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
struct Credential {
    #[serde(skip)]
    version: i64,
    /// When the user provided it. A refresh does not change it.
    given_at: i64,
    /// A hash of the only server URL to which the credential may be sent.
    audience: String,
    secrets: BTreeMap<String, Secret>,
    client: Option<TokenClient>,
    tokens: Option<OAuthTokens>,
}

/// Only the sign-in for which secrets were entered can decrypt them.
fn format_pending_purpose(sign_in: &PendingSignIn) -> String {
    format!("pending secrets of {}", sign_in.state)
}

/// Excludes the query string, which may hold a secret that the operator rotates.
fn compute_audience_hash(server: &ServerConfig) -> String {
    compute_sha256_hex(get_server_url(server).split('?').next().unwrap_or_default())
}

impl CredentialManager {
    pub fn new(store: Store, key_source: KeySource) -> Arc<Self> {
        Arc::new(Self {
            settings: ArcSwap::default(),
            store,
            key_source,
            vault: OnceCell::new(),
            user_credentials: DashMap::new(),
            client_credentials: DashMap::new(),
            issuer_bindings: DashMap::new(),
            reload_lock: Mutex::default(),
        })
    }

    /// Opened when first needed, so that a command which needs no secret runs without the key.
    pub async fn get_vault(&self) -> Result<&Vault, VaultError> {
        self.vault.get_or_try_init(|| Vault::open(&self.store, &self.key_source)).await
    }

    /// Reads the store again, and calls `on_change` with each user and server whose credential was
    /// replaced or removed.
    pub(crate) async fn reload_credentials(
        &self,
        on_change: impl Fn(&UserId, &str),
    ) -> Result<(), CredentialError> {
        let _guard = self.reload_lock.lock().await;
        let mut stored_keys = HashSet::new();
        for record in self.store.list_credentials().await? {
            let key = (record.user, record.server);
            let entry = self.user_credentials.entry(key.clone()).or_default().clone();
            if record.version > entry.current.load().version {
                entry.update_if_newer(
                    self.decrypt_credential(&key.0, &key.1, &record.encrypted, record.version)
                        .await?,
                );
            }
            let given_at = entry.current.load().given_at;
            if given_at != entry.applied_given_at.load(SeqCst) {
                on_change(&key.0, &key.1);
                entry.applied_given_at.store(given_at, SeqCst);
            }
            stored_keys.insert(key);
        }
        let keys = self.user_credentials.iter().map(|entry| entry.key().clone());
        let removed: Vec<_> = keys.filter(|key| !stored_keys.contains(key)).collect();
        for key in removed {
            self.user_credentials.remove(&key);
            on_change(&key.0, &key.1);
        }
        Ok(())
    }

    /// A credential that cannot be decrypted is treated as missing.
    async fn decrypt_credential(
        &self,
        user: &UserId,
        server: &str,
        text: &str,
        version: i64,
    ) -> Result<Credential, CredentialError> {
        let credential =
            self.get_vault().await?.decrypt(&format_credential_purpose(user, server), text);
        Ok(Credential { version, ..credential.unwrap_or_default() })
    }

    fn get_credential(&self, user: &UserId, server: &ServerConfig) -> Option<Arc<Credential>> {
        let current =
            self.user_credentials.get(&(user.clone(), server.name.clone()))?.current.load_full();
        (current.audience == compute_audience_hash(server)).then_some(current)
    }

    pub fn get_state(&self, principal: &Principal, server: &ServerConfig) -> CredentialState {
        if !self.is_connected(&principal.user, server) {
            CredentialState::Missing
        } else if self.is_credential_denied(principal, server) {
            CredentialState::Locked
        } else {
            CredentialState::Usable
        }
    }

    /// Whether `principal` is denied the user's credential, and the instances and catalog that used
    /// it.
    pub fn is_credential_denied(&self, principal: &Principal, server: &ServerConfig) -> bool {
        if principal.credential_cutoff == 0 || !server.requires_user_credential() {
            return false;
        }
        let entry = self.user_credentials.get(&(principal.user.clone(), server.name.clone()));
        entry.is_none_or(|entry| entry.applied_given_at.load(SeqCst) <= principal.credential_cutoff)
    }

    /// Whether `user` has provided every secret and token that `server` needs.
    fn is_connected(&self, user: &UserId, server: &ServerConfig) -> bool {
        !server.requires_user_credential()
            || self.get_credential(user, server).is_some_and(|credential| {
                server.user_secrets.iter().all(|name| credential.secrets.contains_key(name))
                    && (credential.tokens.is_some() || !server.uses_user_oauth())
            })
    }

    /// The URL includes the user id, so that the page can reject any other user.
    pub fn build_connect_url(&self, user: &UserId, server: &str) -> String {
        format!("{}/connect/{server}?user={}", self.settings.load().base_url, user.as_str())
    }

    pub async fn store_secrets(
        &self,
        user: &UserId,
        server: &ServerConfig,
        secrets: BTreeMap<String, Secret>,
    ) -> Result<(), CredentialError> {
        self.store_credential(user, server, Credential { secrets, ..Credential::default() }).await
    }

    /// Keeps `secrets` for [`Self::finish_sign_in`], so that the current credential works until
    /// then.
    pub async fn stage_secrets(
        &self,
        user: &UserId,
        server: &ServerConfig,
        sign_in: &PendingSignIn,
        secrets: &BTreeMap<String, Secret>,
    ) -> Result<(), CredentialError> {
        let encrypted = self.get_vault().await?.encrypt(&format_pending_purpose(sign_in), secrets);
        let expires_at = get_unix_time_ms() + SIGN_IN_TIMEOUT_MS;
        Ok(self.store.save_pending_secrets(user, &server.name, &encrypted, expires_at).await?)
    }

    async fn load_staged_secrets(
        &self,
        user: &UserId,
        server: &ServerConfig,
        sign_in: &PendingSignIn,
    ) -> Result<BTreeMap<String, Secret>, CredentialError> {
        if server.user_secrets.is_empty() {
            return Ok(BTreeMap::new());
        }
        let vault = self.get_vault().await?;
        let encrypted = self.store.get_pending_secrets(user, &server.name).await?;
        let secrets =
            encrypted.and_then(|text| vault.decrypt(&format_pending_purpose(sign_in), &text));
        secrets.ok_or(CredentialError::PendingSecretsReplaced)
    }

    /// Replaces the user's credential with the staged secrets and the new tokens, or changes
    /// nothing.
    pub async fn finish_sign_in(
        &self,
        user: &UserId,
        server: &ServerConfig,
        sign_in: PendingSignIn,
        code: &str,
    ) -> Result<(), CredentialError> {
        if sign_in.audience != compute_audience_hash(server) {
            return Err(CredentialError::ServerUrlChanged);
        }
        let secrets = self.load_staged_secrets(user, server, &sign_in).await?;
        let PendingSignIn { client, verifier, redirect_uri, .. } = sign_in;
        let authenticated_client = self.authenticate_client(server, &client).await?;
        let http_client = self.create_http_client(server);
        let tokens = authenticated_client
            .exchange_code(&http_client, code, verifier.expose(), &redirect_uri)
            .await;
        let tokens = Some(tokens?);
        self.bind_token_endpoint(server, &client).await?;
        self.store_credential(
            user,
            server,
            Credential { secrets, client: Some(client), tokens, ..Credential::default() },
        )
        .await
    }

    pub async fn erase_credential(
        &self,
        user: &UserId,
        server: &ServerConfig,
    ) -> Result<(), StoreError> {
        // The credential may be the only record of the client's authorization server.
        self.load_binding(server, None).await?;
        self.store.replace_credential(user, &server.name, None).await
    }

    async fn store_credential(
        &self,
        user: &UserId,
        server: &ServerConfig,
        credential: Credential,
    ) -> Result<(), CredentialError> {
        let credential = Credential {
            given_at: get_unix_time_ms(),
            audience: compute_audience_hash(server),
            ..credential
        };
        let encrypted = self
            .get_vault()
            .await?
            .encrypt(&format_credential_purpose(user, &server.name), &credential);
        // Far above any version that refreshes of an earlier credential can have reached.
        let version = credential.given_at * 1000;
        Ok(self.store.replace_credential(user, &server.name, Some((&encrypted, version))).await?)
    }
}

impl CredentialCacheEntry {
    /// Replaces `current` if `new` has a higher version.
    fn update_if_newer(&self, new: Credential) {
        let new = Arc::new(new);
        self.current.rcu(
            |current| if new.version > current.version { new.clone() } else { current.clone() },
        );
    }
}
