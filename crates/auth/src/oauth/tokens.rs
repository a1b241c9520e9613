//! The token and revocation endpoints.
//!
//! An authorization code is generation 0 of its grant, and each refresh token is a later one.

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use axum::{Json, body::Bytes, extract::State};
use base64::prelude::*;
use gateway_base::{compute_sha256_hex, time::get_unix_time_ms};
use gateway_core::{
    audit::{AuditEntry, AuditOutcome, AuditPartition},
    credentials::compute_pkce_challenge,
};
use gateway_store::StoreError;
use http::{HeaderMap, header, request::Parts};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::{Url, form_urlencoded};

use super::{
    error::OAuthError::{self, InvalidGrant},
    metadata::parse_audience,
};
use crate::{ActiveKey, Authenticator, KeyQueries, RequestPolicy, TokenSigner};

pub const AUTHORIZATION_CODE_TTL_MS: i64 = 5 * 60_000;
const ACCESS_TOKEN_TTL_MS: i64 = 3_600_000;
/// Counted from the latest refresh.
const GRANT_TTL_MS: i64 = 30 * 24 * 3_600_000;
/// Within this period, concurrent requests with one refresh token all receive the same new one.
const REFRESH_GRACE_PERIOD_MS: i64 = 30_000;
const CODE_SIGNING_CONTEXT: &str = "authorization code";
/// Also the signing context of refresh tokens.
const REFRESH_TOKEN_PREFIX: &str = "gwr_";

#[derive(Deserialize, Serialize)]
pub struct AuthorizationCode {
    /// The id of the grant.
    pub grant: String,
    /// The PKCE challenge.
    pub challenge: String,
    pub redirect_uri: String,
}

impl AuthorizationCode {
    pub fn to_signed_token(&self, signer: &TokenSigner) -> String {
        signer.sign_with_ttl(AUTHORIZATION_CODE_TTL_MS, CODE_SIGNING_CONTEXT, self)
    }
}

type TokenFormFields = HashMap<String, String>;

fn parse_form_fields(body: &Bytes) -> TokenFormFields {
    form_urlencoded::parse(body).into_owned().collect()
}

pub async fn handle_token_request(
    State(authenticator): State<Arc<Authenticator>>,
    State(policy): State<Arc<RequestPolicy>>,
    request: Parts,
    body: Bytes,
) -> Result<Json<Value>, OAuthError> {
    let result = exchange_grant(&authenticator, &policy, &request, &parse_form_fields(&body)).await;
    if let Err(error) = &result {
        let address = Some(policy.get_client_address(&request));
        let entry = AuditEntry { address, ..AuditEntry::new("oauth.token", AuditOutcome::Refused) };
        let entry = entry.with_detail(error.get_error_code());
        authenticator.audit.record_entry(AuditPartition::Unauthenticated, &entry);
    }
    result
}

async fn exchange_grant(
    authenticator: &Authenticator,
    policy: &RequestPolicy,
    request: &Parts,
    fields: &TokenFormFields,
) -> Result<Json<Value>, OAuthError> {
    let (grant_id, generation) = verify_grant(&authenticator.signer, fields)?;
    let key = authenticator.find_key_by_id(&grant_id).await;
    let key = key.ok_or(InvalidGrant("The grant was revoked, or its sign-in has expired."))?;
    let client_id_hash = get_client_id(&request.headers, fields).map(compute_sha256_hex);
    if client_id_hash.as_ref() != Some(&key.record.sha256) {
        return Err(InvalidGrant("The grant was issued to another `client_id`."));
    }
    if let Some(resource) = fields.get("resource") {
        let granted_audience = &key.record.audience;
        let is_granted = parse_audience(&policy.get_base_url(&request.headers), resource)
            .is_some_and(|audience| granted_audience.is_empty() || audience == *granted_audience);
        if !is_granted {
            return Err(OAuthError::InvalidTarget);
        }
    }
    rotate_grant(authenticator, &key, generation, policy.get_client_address(request)).await?;
    let refresh_token =
        authenticator.signer.sign(REFRESH_TOKEN_PREFIX, &(&grant_id, generation + 1));
    Ok(Json(json!({
        "access_token": authenticator.issue_access_token(&grant_id, ACCESS_TOKEN_TTL_MS),
        "token_type": "Bearer",
        "expires_in": ACCESS_TOKEN_TTL_MS / 1000,
        "refresh_token": format!("{REFRESH_TOKEN_PREFIX}{refresh_token}"),
    })))
}

/// Advances the grant from `generation`. Reuse of a code or refresh token revokes the grant.
async fn rotate_grant(
    authenticator: &Authenticator,
    key: &ActiveKey,
    generation: i64,
    address: IpAddr,
) -> Result<(), OAuthError> {
    let store = &authenticator.store;
    let grant_id = &key.record.id;
    let is_active = store.get_key(grant_id).await?.is_some_and(|grant| {
        grant.revoked_at.is_none() && grant.expires_at > Some(get_unix_time_ms())
    });
    if !is_active {
        return Err(InvalidGrant("The grant has expired."));
    }
    if store.rotate_grant(grant_id, generation, get_unix_time_ms() + GRANT_TTL_MS).await? {
        return Ok(());
    }
    let is_concurrent_refresh = store.get_key(grant_id).await?.is_some_and(|grant| {
        generation > 0
            && grant.generation == generation + 1
            && get_unix_time_ms() - grant.rotated_at <= REFRESH_GRACE_PERIOD_MS
    });
    if is_concurrent_refresh {
        return Ok(());
    }
    // The token may have leaked, and the legitimate client cannot be identified.
    revoke_grant(authenticator, key, address, "a code or refresh token was used twice").await?;
    Err(InvalidGrant("The code or refresh token was already used, so the grant is revoked."))
}

async fn revoke_grant(
    authenticator: &Authenticator,
    key: &ActiveKey,
    address: IpAddr,
    audit_detail: &str,
) -> Result<(), StoreError> {
    authenticator.store.revoke_key(&key.record.id).await?;
    let entry = AuditEntry::new("key.revoke", AuditOutcome::Ok)
        .with_actor(&key.principal, Some(address))
        .with_target(&key.record.id)
        .with_detail(audit_detail);
    authenticator.audit.record_entry(AuditPartition::User(&key.record.user), &entry);
    Ok(())
}

/// Returns the grant id and the generation in the request's code or refresh token.
fn verify_grant(
    signer: &TokenSigner,
    fields: &TokenFormFields,
) -> Result<(String, i64), OAuthError> {
    let get_field = |name: &str| fields.get(name).map_or("", String::as_str);
    match get_field("grant_type") {
        "authorization_code" => {
            let code: AuthorizationCode = signer
                .verify_with_expiry(CODE_SIGNING_CONTEXT, get_field("code"))
                .ok_or(InvalidGrant("`code` is invalid, or has expired."))?;
            let is_same_uri = fields.get("redirect_uri").is_none_or(|uri| {
                Url::parse(uri).is_ok_and(|url| url.as_str() == code.redirect_uri)
            });
            if !is_same_uri || compute_pkce_challenge(get_field("code_verifier")) != code.challenge
            {
                return Err(InvalidGrant("`code_verifier` or `redirect_uri` does not match."));
            }
            Ok((code.grant, 0))
        }
        "refresh_token" => verify_refresh_token(signer, get_field("refresh_token"))
            .ok_or(InvalidGrant("`refresh_token` is invalid.")),
        _ => Err(OAuthError::UnsupportedGrantType),
    }
}

fn verify_refresh_token(signer: &TokenSigner, token: &str) -> Option<(String, i64)> {
    signer.verify(REFRESH_TOKEN_PREFIX, token.strip_prefix(REFRESH_TOKEN_PREFIX)?)
}

/// Some libraries send the client id as Basic credentials, even without a client secret.
fn get_client_id(headers: &HeaderMap, fields: &TokenFormFields) -> Option<String> {
    if let Some(client_id) = fields.get("client_id") {
        return Some(client_id.clone());
    }
    let encoded = headers.get(header::AUTHORIZATION)?.as_bytes().strip_prefix(b"Basic ")?;
    let credentials = BASE64_STANDARD.decode(encoded).ok()?;
    let user_name = credentials.split(|byte| *byte == b':').next()?;
    let (client_id, _) = form_urlencoded::parse(user_name).next()?;
    Some(client_id.into())
}

/// As RFC 7009 requires, an invalid token is not an error.
pub async fn revoke_token(
    State(authenticator): State<Arc<Authenticator>>,
    State(policy): State<Arc<RequestPolicy>>,
    request: Parts,
    body: Bytes,
) -> Result<(), OAuthError> {
    let token = parse_form_fields(&body).remove("token").unwrap_or_default();
    let grant_id = verify_refresh_token(&authenticator.signer, &token)
        .map(|(grant_id, _generation)| grant_id)
        .or_else(|| authenticator.verify_access_token(&token));
    if let Some(grant_id) = grant_id
        && let Some(key) = authenticator.find_key_by_id(&grant_id).await
    {
        revoke_grant(&authenticator, &key, policy.get_client_address(&request), "").await?;
        authenticator.refresh_keys().await?;
    }
    Ok(())
}
