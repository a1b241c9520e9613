//! The checks that an MCP or metrics request passes before its body is read: `Host`, `Origin` and
//! the bearer token.

use std::{net::IpAddr, sync::Arc};

use gateway_auth::{AuthError, Authenticator, HttpError, KeyKind, RequestPolicy};
use gateway_core::{
    audit::{AuditEntry, AuditLog, AuditOutcome, AuditPartition},
    caller::Principal,
};
use http::{HeaderMap, StatusCode, header, request::Parts};

#[derive(Clone)]
pub struct BearerAuthenticator {
    pub policy: Arc<RequestPolicy>,
    /// `None` under the `local` profile, which has no sign-in.
    pub authenticator: Option<Arc<Authenticator>>,
    pub audit: Arc<AuditLog>,
}

impl BearerAuthenticator {
    pub async fn authenticate_request(
        &self,
        request: &Parts,
        address: IpAddr,
    ) -> Result<Arc<Principal>, HttpError> {
        let headers = &request.headers;
        if let Err(error) =
            self.policy.check_host(headers).and_then(|()| self.policy.check_origin(headers))
        {
            self.record_rejection(address, "host_or_origin");
            return Err(error);
        }
        let Some(authenticator) = &self.authenticator else {
            return Ok(Principal::new_local_admin());
        };
        let Some(secret) = get_bearer_token(headers) else {
            self.record_rejection(address, "no_key");
            let message = "Sign in, or send your key in the header `Authorization: Bearer <key>`.";
            return Err(self.build_challenge(request, message));
        };
        let key =
            authenticator.authenticate_secret(secret, address).await.map_err(
                |error| match error {
                    AuthError::Invalid => self.build_challenge(request, &error.to_string()),
                    AuthError::Throttled { seconds } => {
                        HttpError::new(StatusCode::TOO_MANY_REQUESTS, error.to_string())
                            .with_header(header::RETRY_AFTER, &seconds.to_string())
                    }
                },
            )?;
        if key.record.kind != KeyKind::Api
            && !is_path_in_audience(request.uri.path(), &key.record.audience)
        {
            self.record_rejection(address, "audience");
            return Err(
                self.build_challenge(request, "This token was issued for another endpoint.")
            );
        }
        Ok(key.principal.clone())
    }

    fn record_rejection(&self, address: IpAddr, reason: &str) {
        let mut entry = AuditEntry::new("sign_in", AuditOutcome::Refused).with_detail(reason);
        entry.address = Some(address);
        self.audit.record_entry(AuditPartition::Unauthenticated, &entry);
    }

    /// A 401 response that refers the client to the resource metadata (RFC 9728).
    fn build_challenge(&self, request: &Parts, message: &str) -> HttpError {
        let base_url = self.policy.get_base_url(&request.headers);
        let path = request.uri.path();
        let metadata_url = format!("{base_url}/.well-known/oauth-protected-resource{path}")
            .replace(['"', '\\'], "");
        let challenge = format!(r#"Bearer realm="gateway", resource_metadata="{metadata_url}""#);
        HttpError::new(StatusCode::UNAUTHORIZED, message)
            .with_header(header::WWW_AUTHENTICATE, &challenge)
    }
}

fn get_bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// A token for `/mcp` is also valid for the paths under it.
fn is_path_in_audience(path: &str, audience: &str) -> bool {
    path.strip_prefix(audience).is_some_and(|suffix| suffix.is_empty() || suffix.starts_with('/'))
}
