//! The extractors that describe a page request and its signed-in user.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::FromRequestParts,
    response::{IntoResponse, Redirect, Response},
};
use cookie::{Cookie, SameSite, time::Duration};
use gateway_core::{
    Caller,
    audit::{AuditEntry, AuditOutcome, AuditPartition},
    caller::Principal,
};
use gateway_protocol::ProtocolVersion;
use http::{HeaderMap, Method, StatusCode, header, request::Parts};
use maud::Markup;

use super::{error::PageError, layout, state::PageState};
use crate::service::{Actor, AdminService};

pub const SESSION_COOKIE_NAME: &str = "gateway_session";

/// Accepts every request.
pub struct PageRequest {
    pub state: Arc<PageState>,
    pub headers: HeaderMap,
    pub address: IpAddr,
    /// The path under which a proxy serves the gateway.
    pub path_prefix: String,
}

/// Redirects a request without a session to the sign-in page.
pub struct AuthenticatedUser {
    pub request: PageRequest,
    pub principal: Arc<Principal>,
    /// The key that began the session, or empty. Keys and grants of this session expire with it.
    pub parent_key_id: String,
}

/// Also rejects a user who is not an admin.
pub struct AuthenticatedAdmin(pub AuthenticatedUser);

impl FromRequestParts<Arc<PageState>> for PageRequest {
    type Rejection = !;

    async fn from_request_parts(parts: &mut Parts, state: &Arc<PageState>) -> Result<Self, !> {
        Ok(Self {
            state: state.clone(),
            headers: parts.headers.clone(),
            address: state.request_policy.get_client_address(parts),
            path_prefix: state.request_policy.get_path_prefix(),
        })
    }
}

impl FromRequestParts<Arc<PageState>> for AuthenticatedUser {
    type Rejection = Response;

    async fn from_request_parts(
        parts: &mut Parts,
        state: &Arc<PageState>,
    ) -> Result<Self, Response> {
        let Ok(request) = PageRequest::from_request_parts(parts, state).await;
        let Some(authenticator) = &state.authenticator else {
            let principal = Principal::new_local_admin();
            return Ok(Self { request, principal, parent_key_id: String::new() });
        };
        if let Some(cookie) = request.get_cookie(SESSION_COOKIE_NAME)
            && let Some(key) = authenticator.find_browser_session(&cookie).await
        {
            let parent_key_id = key.record.parent.clone();
            return Ok(Self { request, principal: key.principal.clone(), parent_key_id });
        }
        let next = parts.uri.path_and_query().filter(|_| parts.method == Method::GET);
        let next = next.map_or("", |path| path.as_str());
        Err(request.redirect_to_path(&append_query("/sign-in", &[("next", next)])))
    }
}

impl FromRequestParts<Arc<PageState>> for AuthenticatedAdmin {
    type Rejection = Response;

    async fn from_request_parts(
        parts: &mut Parts,
        state: &Arc<PageState>,
    ) -> Result<Self, Response> {
        let session = AuthenticatedUser::from_request_parts(parts, state).await?;
        if session.principal.permissions.is_admin() {
            return Ok(Self(session));
        }
        let entry = AuditEntry::new("admin_page", AuditOutcome::Refused);
        session.record_audit_entry(entry.with_detail("forbidden"));
        Err(PageError::new(StatusCode::FORBIDDEN, "This page is for admins.").into_response())
    }
}

impl PageRequest {
    pub fn get_base_url(&self) -> String {
        self.state.request_policy.get_base_url(&self.headers)
    }

    /// `path` is one of the gateway's routes.
    pub fn build_href(&self, path: &str) -> String {
        format!("{}{path}", self.path_prefix)
    }

    pub fn redirect_to_path(&self, path: &str) -> Response {
        Redirect::to(&self.build_href(path)).into_response()
    }

    /// Renders a page without the navigation.
    pub fn render_dialog(&self, title: &str, content: Markup) -> Response {
        layout::build_html_response(layout::render_dialog(&self.path_prefix, title, content))
    }

    pub fn get_cookie(&self, name: &str) -> Option<String> {
        let name = self.get_cookie_name(name);
        let header_values = self.headers.get_all(header::COOKIE).iter();
        header_values
            .filter_map(|value| value.to_str().ok())
            .flat_map(Cookie::split_parse)
            .flatten()
            .find(|cookie| cookie.name() == name)
            .map(|cookie| cookie.value().into())
    }

    /// A `ttl_ms` of 0 removes the cookie.
    pub fn set_cookie(
        &self,
        mut response: Response,
        name: &str,
        value: &str,
        ttl_ms: i64,
    ) -> Response {
        let cookie = Cookie::build((self.get_cookie_name(name), value))
            .path("/")
            .http_only(true)
            .same_site(SameSite::Lax)
            .secure(self.is_secure())
            .max_age(Duration::milliseconds(ttl_ms));
        if let Ok(value) = cookie.to_string().parse() {
            response.headers_mut().append(header::SET_COOKIE, value);
        }
        response
    }

    /// The `__Host-` prefix stops a sibling domain from setting the cookie.
    fn get_cookie_name(&self, name: &str) -> String {
        if self.is_secure() { format!("__Host-{name}") } else { name.into() }
    }

    /// A gateway with an HTTPS URL may also be reached by plain HTTP, as through a forwarded port.
    fn is_secure(&self) -> bool {
        let host =
            self.headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
        self.get_base_url().strip_suffix(&self.path_prefix) == Some(&format!("https://{host}"))
            || self.headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https")
    }
}

impl std::ops::Deref for AuthenticatedUser {
    type Target = PageRequest;

    fn deref(&self) -> &PageRequest {
        &self.request
    }
}

impl AuthenticatedUser {
    pub fn to_caller(&self) -> Caller {
        let caller = Caller::new(self.principal.clone(), ProtocolVersion::LATEST_LEGACY);
        Caller { client: Some("browser".into()), address: Some(self.address), ..caller }
    }

    /// Records `entry` in the user's audit partition.
    pub fn record_audit_entry(&self, entry: AuditEntry<'_>) {
        let entry = entry.with_actor(&self.principal, Some(self.address));
        self.state.audit.record_entry(AuditPartition::User(&self.principal.user), &entry);
    }

    pub fn build_admin_service(&self) -> AdminService {
        AdminService {
            store: self.state.store.clone(),
            audit: self.state.audit.clone(),
            settings: self.state.settings.load_full(),
            actor: Actor::User { principal: self.principal.clone(), address: self.address },
        }
    }

    /// Counts a handler that writes to the store or sends a request against the user's limits.
    pub fn acquire_call_permit(&self) -> Result<impl Drop + use<>, PageError> {
        self.state.limiter.acquire_call_permit(&self.principal.user).map_err(|error| {
            PageError::new(StatusCode::TOO_MANY_REQUESTS, format!("You are {}", error.get_cause()))
        })
    }

    pub fn render_console_page(&self, section: &str, title: &str, content: Markup) -> Response {
        let can_sign_out = self.state.authenticator.is_some();
        layout::render_console_page(
            &self.path_prefix,
            &self.principal,
            can_sign_out,
            section,
            title,
            content,
        )
    }
}

/// Omits each pair with an empty value.
pub fn append_query(path: &str, pairs: &[(&str, &str)]) -> String {
    let query = url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs(pairs.iter().filter(|(_, value)| !value.is_empty()))
        .finish();
    if query.is_empty() { path.into() } else { format!("{path}?{query}") }
}
