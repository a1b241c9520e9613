//! Supplies one instance with its secrets and access token, and renews the token.

use std::{sync::Arc, time::Duration};

use gateway_base::{Secret, time::get_unix_time_ms};
use gateway_net as outbound;
use gateway_redaction::TokenHistory;

use super::{
    Credential, CredentialCacheEntry, CredentialError, CredentialManager, CredentialQueries,
    CredentialRecord, OAuthTokens, RenewalFailure, TokenError, format_credential_purpose,
};
use crate::{
    UserId,
    server::{ServerConfig, USER_SECRET_PREFIX},
};

/// How long the refresh lock excludes other processes.
const REFRESH_LOCK_TIMEOUT_MS: i64 = 2 * outbound::REQUEST_TIMEOUT.as_millis() as i64;
const REFRESH_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// For this long, calls reuse the error of a failed renewal instead of retrying.
const REFRESH_FAILURE_TTL_MS: i64 = 2000;
/// Replaces each user secret in a run that only downloads the server.
const SECRET_PLACEHOLDER: &str = "not-connected";

#[derive(Clone)]
pub struct CredentialProvider {
    credentials: Arc<CredentialManager>,
    server: Arc<ServerConfig>,
    /// `None` if the gateway acts on its own behalf.
    user: Option<UserId>,
    token_history: TokenHistory,
}

impl CredentialManager {
    /// Returns `None` if `server` needs neither a per-user credential nor OAuth.
    pub fn create_provider(
        self: &Arc<Self>,
        server: &Arc<ServerConfig>,
        user: Option<&UserId>,
    ) -> Option<CredentialProvider> {
        let create_provider = || CredentialProvider {
            credentials: self.clone(),
            server: server.clone(),
            user: user.cloned(),
            token_history: TokenHistory::default(),
        };
        (server.requires_user_credential() || server.get_oauth().is_some()).then(create_provider)
    }
}

impl CredentialProvider {
    /// Returns the server's config with each `${user:NAME}` replaced by the user's secret.
    pub fn substitute_secrets(&self) -> ServerConfig {
        let mut server = ServerConfig::clone(&self.server);
        let credential =
            self.user.as_ref().and_then(|user| self.credentials.get_credential(user, &server));
        let secrets = credential.map_or_default(|credential| credential.secrets.clone());
        for value in server.get_named_values_mut().values_mut() {
            let mut parts = value.expose().split(USER_SECRET_PREFIX);
            let prefix = parts.next().unwrap_or_default().to_owned();
            let substituted = parts.fold(prefix, |text, part| {
                match part
                    .split_once('}')
                    .filter(|(name, _)| self.server.user_secrets.contains(*name))
                {
                    Some((name, rest)) => {
                        text + secrets.get(name).map_or(SECRET_PLACEHOLDER, Secret::expose) + rest
                    }
                    None => text + USER_SECRET_PREFIX + part,
                }
            });
            *value = substituted.into();
        }
        server.redactor = server
            .redactor
            .with_secrets(secrets.values().map(Secret::expose))
            .with_token_history(self.token_history.clone());
        server
    }

    /// Instructions for when the server rejects the user's credential.
    pub fn format_reconnect_hint(&self) -> Option<String> {
        let user = self.user.as_ref().filter(|_| self.server.requires_user_credential())?;
        let url = self.credentials.build_connect_url(user, &self.server.name);
        Some(format!(
            "the user must connect it again. Ask them to open {url}, and then call again."
        ))
    }

    /// Returns the access token, or `None` if the server uses no OAuth. `rejected` is a token that
    /// the server has just rejected.
    pub async fn get_access_token(
        &self,
        rejected: Option<&Secret>,
    ) -> Result<Option<Secret>, CredentialError> {
        let Some(entry) = self.get_cache_entry().transpose()? else { return Ok(None) };
        let current = entry.current.load_full();
        self.record_secrets(&current, current.tokens.as_ref());
        let is_usable = |tokens: &&OAuthTokens| {
            Some(&tokens.access) != rejected
                && tokens.renew_at.is_none_or(|renew_at| renew_at > get_unix_time_ms())
        };
        if let Some(tokens) = current.tokens.as_ref().filter(is_usable) {
            return Ok(Some(tokens.access.clone()));
        }
        // Spawned, because a refresh token is single-use: the response must be stored even if the
        // caller is cancelled.
        let provider = self.clone();
        let version = current.version;
        let renewed =
            tokio::spawn(async move { provider.renew_tokens(&entry, version).await }).await;
        match renewed.map_err(CredentialError::from).flatten() {
            Ok(Some(tokens)) => {
                self.record_secrets(&current, Some(&tokens));
                Ok(Some(tokens.access))
            }
            Ok(None) => Err(self.build_expired_error()),
            // Renewal starts before expiry, so the current token may still be valid.
            Err(_) if rejected.is_none() && current.tokens.is_some() => {
                Ok(current.tokens.clone().map(|tokens| tokens.access))
            }
            Err(error) => Err(error),
        }
    }

    /// A server can echo a token after its rotation, so the instance's redactor retains earlier
    /// ones.
    fn record_secrets(&self, credential: &Credential, tokens: Option<&OAuthTokens>) {
        let Some(tokens) = tokens else { return };
        let client_secret = credential.client.as_ref().and_then(|client| client.secret.as_ref());
        let secrets = [Some(&tokens.access), tokens.refresh.as_ref(), client_secret];
        self.token_history.record_generation(secrets.into_iter().flatten().map(Secret::expose));
    }

    fn build_expired_error(&self) -> CredentialError {
        CredentialError::SignInExpired {
            reconnect_hint: self.format_reconnect_hint().unwrap_or_default(),
        }
    }

    fn get_cache_entry(&self) -> Option<Result<Arc<CredentialCacheEntry>, CredentialError>> {
        let manager = &self.credentials;
        let server = &self.server;
        if !server.uses_user_oauth() {
            let client = server.get_oauth()?.client_id.as_deref().unwrap_or_default();
            let key = format!("{} {client} {}", server.name, super::get_server_url(server));
            return Some(Ok(manager.client_credentials.entry(key).or_default().clone()));
        }
        let entry = self
            .user
            .clone()
            .and_then(|user| manager.user_credentials.get(&(user, server.name.clone())));
        Some(entry.map(|entry| entry.clone()).ok_or_else(|| self.build_expired_error()))
    }

    /// Renews the tokens unless `version` is already replaced. Returns `None` if the user must sign
    /// in again.
    async fn renew_tokens(
        &self,
        entry: &CredentialCacheEntry,
        version: i64,
    ) -> Result<Option<OAuthTokens>, CredentialError> {
        let mut last_failure = entry.refresh_lock.lock().await;
        let current = entry.current.load_full();
        if current.version == version {
            if let Some(failure) = &*last_failure
                && get_unix_time_ms() - failure.failed_at < REFRESH_FAILURE_TTL_MS
            {
                return Err(CredentialError::Renewal(failure.error.clone()));
            }
            let renewed = match self.user.as_ref().filter(|_| self.server.uses_user_oauth()) {
                Some(user) => self.refresh_credential(user, &current).await,
                None => self.request_client_credentials_token(&current).await,
            };
            match renewed.map_err(Arc::new) {
                Ok(credential) => entry.update_if_newer(credential),
                Err(error) => {
                    *last_failure = Some(RenewalFailure {
                        failed_at: get_unix_time_ms(),
                        error: error.clone(),
                    });
                    return Err(CredentialError::Renewal(error));
                }
            }
        }
        Ok(entry.current.load().tokens.clone())
    }

    async fn request_client_credentials_token(
        &self,
        current: &Credential,
    ) -> Result<Credential, CredentialError> {
        let manager = &self.credentials;
        let server = &self.server;
        let client = manager
            .authenticate_client(server, &manager.create_gateway_token_client(server).await?)
            .await?;
        let scope = server
            .get_oauth()
            .and_then(|oauth| oauth.scopes.as_ref())
            .map(|scopes| scopes.join(" "));
        let fields = [("grant_type", "client_credentials")]
            .into_iter()
            .chain(scope.as_deref().map(|scope| ("scope", scope)));
        let tokens = client
            .request_tokens(&manager.create_http_client(server), &fields.collect::<Vec<_>>())
            .await?;
        manager.bind_token_endpoint(server, &client).await?;
        Ok(Credential { version: current.version + 1, tokens: Some(tokens), ..current.clone() })
    }

    /// The process with the refresh lock uses the refresh token, and the others read its result
    /// from the store.
    async fn refresh_credential(
        &self,
        user: &UserId,
        current: &Credential,
    ) -> Result<Credential, CredentialError> {
        let manager = &self.credentials;
        let server = &self.server.name;
        let map_store_error = |_| CredentialError::RefreshUnavailable;
        if current.tokens.is_none() {
            return Ok(current.clone());
        }
        while !manager
            .store
            .acquire_refresh_lock(user, server, current.version, REFRESH_LOCK_TIMEOUT_MS)
            .await
            .map_err(map_store_error)?
        {
            match manager.store.get_credential(user, server).await.map_err(map_store_error)? {
                Some((text, version)) if version > current.version => {
                    return manager.decrypt_credential(user, server, &text, version).await;
                }
                Some(_) => tokio::time::sleep(REFRESH_POLL_INTERVAL).await,
                None => return Err(self.build_expired_error()),
            }
        }
        let refreshed = self.exchange_refresh_token(current).await;
        let new = match &refreshed {
            Ok(tokens) => Credential {
                version: current.version + 1,
                tokens: tokens.clone(),
                ..current.clone()
            },
            Err(_) => current.clone(),
        };
        let encrypted =
            manager.get_vault().await?.encrypt(&format_credential_purpose(user, server), &new);
        let record = CredentialRecord {
            user: user.clone(),
            server: server.clone(),
            encrypted,
            version: new.version,
        };
        if let Err(error) = manager.store.update_credential(&record).await {
            // The old refresh token is now invalid, so the new tokens are used anyway.
            tracing::warn!(server, %error, "could not store a refreshed token");
        }
        refreshed.map(|_| new)
    }

    async fn exchange_refresh_token(
        &self,
        current: &Credential,
    ) -> Result<Option<OAuthTokens>, CredentialError> {
        let refresh = current.tokens.as_ref().and_then(|tokens| tokens.refresh.as_ref());
        let Some((client, refresh)) = current.client.as_ref().zip(refresh) else { return Ok(None) };
        let client = self.credentials.authenticate_client(&self.server, client).await?;
        let http_client = self.credentials.create_http_client(&self.server);
        match client
            .request_tokens(
                &http_client,
                &[("grant_type", "refresh_token"), ("refresh_token", refresh.expose())],
            )
            .await
        {
            Ok(new) => {
                Ok(Some(OAuthTokens { refresh: new.refresh.or(Some(refresh.clone())), ..new }))
            }
            Err(TokenError::InvalidGrant) => Ok(None),
            // The server has dropped the dynamically registered client. A new sign-in registers
            // another.
            Err(TokenError::InvalidClient)
                if self.server.get_oauth().is_some_and(|oauth| oauth.client_id.is_none()) =>
            {
                Ok(None)
            }
            Err(error) => Err(error.into()),
        }
    }
}
