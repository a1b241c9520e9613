//! The page on which a user authorizes an OAuth client. It is shown for every authorization.

use axum::{
    Form,
    extract::Query,
    response::{IntoResponse, Redirect},
};
use gateway_auth::{
    AUTHORIZATION_CODE_TTL_MS, AuthorizationCode, KeyKind, KeyQueries, KeyRecord,
    OAuthClientMetadata, parse_audience,
};
use gateway_base::{compute_sha256_hex, generate_random_hex, time::get_unix_time_ms};
use gateway_core::audit::{AuditEntry, AuditOutcome};
use gateway_net::is_loopback;
use maud::{Markup, html};
use serde::{Deserialize, Serialize};
use url::Url;

use super::{
    error::{PageError, PageResult},
    request::AuthenticatedUser,
};

const CONSENT_TTL_MS: i64 = 15 * 60_000;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AuthorizationQuery {
    response_type: String,
    client_id: String,
    redirect_uri: Option<String>,
    state: Option<String>,
    code_challenge: String,
    code_challenge_method: String,
    resource: Option<String>,
}

/// An authorization request that was validated and shown to the user.
#[derive(Deserialize, Serialize)]
struct PendingConsent {
    client_sha256: String,
    name: String,
    redirect: Url,
    state: Option<String>,
    challenge: String,
    audience: String,
}

#[derive(Deserialize)]
pub struct ConsentForm {
    #[serde(rename = "asked")]
    signed_consent: String,
    decision: String,
}

/// Binds a consent to its session, so that no other session can submit it.
fn get_signing_context(session: &AuthenticatedUser) -> String {
    format!("consent in {}", session.principal.key_id)
}

/// An invalid request gets an error page and no redirect, because anyone can register a redirect
/// URI.
pub async fn show_consent_form(
    session: AuthenticatedUser,
    Query(query): Query<AuthorizationQuery>,
) -> PageResult {
    let _permit = session.acquire_call_permit()?;
    if query.response_type != "code"
        || query.code_challenge_method != "S256"
        || query.code_challenge.len() != 43
    {
        return Err(PageError::from_bad_request(
            "The client must ask for a code, with a PKCE challenge of the method S256.",
        ));
    }
    let audience = query
        .resource
        .as_ref()
        .map_or(Some(String::new()), |resource| parse_audience(&session.get_base_url(), resource));
    let audience = audience.ok_or_else(|| {
        PageError::from_bad_request(format!(
            "The client asks for a `resource` that is not at {}.",
            session.get_base_url()
        ))
    })?;
    let client =
        OAuthClientMetadata::from_client_id(session.state.get_authenticator(), &query.client_id)
            .await
            .map_err(PageError::from_bad_request)?;
    let redirect = client.resolve_redirect_uri(query.redirect_uri.as_deref());
    let redirect = redirect.ok_or_else(|| {
        PageError::from_bad_request("The client has not registered this `redirect_uri`.")
    })?;

    let name = format!(
        "{:.64}",
        client
            .name
            .as_deref()
            .filter(|name| !name.trim().is_empty())
            .unwrap_or("An unnamed client")
    );
    let publisher =
        Url::parse(&query.client_id).ok().and_then(|url| url.host_str().map(String::from));
    let consent = PendingConsent {
        client_sha256: compute_sha256_hex(&query.client_id),
        name,
        redirect,
        state: query.state,
        challenge: query.code_challenge,
        audience,
    };
    Ok(session
        .render_dialog("Allow this client?", render_consent_form(&session, &consent, publisher)))
}

fn render_consent_form(
    session: &AuthenticatedUser,
    consent: &PendingConsent,
    publisher: Option<String>,
) -> Markup {
    let host = consent.redirect.host_str().unwrap_or_default();
    let is_web = consent.redirect.scheme().starts_with("http");
    html! {
        p {
            "A client that calls itself " strong { bdi { (consent.name) } }
            @if let Some(publisher) = publisher { ", described at " strong { (publisher) } "," }
            " asks to use " code { (session.get_base_url()) (consent.audience) } " as " strong { (session.principal.name) }
            ", with your tools and your connected accounts."
        }
        p.notice {
            "Access goes to " strong { @if !is_web { (consent.redirect.scheme()) "://" } (host) }
            @if !is_web || is_loopback(host) { ", which is a program on this computer" }
            ". Allow it only if you have just added the gateway there yourself."
        }
        form.row method="post" action=(session.build_href("/oauth/authorize")) {
            input type="hidden" name="asked" value=(session.state.get_authenticator().signer.sign_with_ttl(CONSENT_TTL_MS, &get_signing_context(session), consent));
            button.primary name="decision" value="allow" { "Allow" }
            button name="decision" value="deny" { "Deny" }
        }
    }
}

pub async fn submit_consent_form(
    session: AuthenticatedUser,
    Form(ConsentForm { signed_consent, decision }): Form<ConsentForm>,
) -> PageResult {
    let _permit = session.acquire_call_permit()?;
    let consent: Option<PendingConsent> = session
        .state
        .get_authenticator()
        .signer
        .verify_with_expiry(&get_signing_context(&session), &signed_consent);
    let PendingConsent { client_sha256, name, mut redirect, state, challenge, audience } = consent
        .ok_or_else(|| {
            PageError::from_bad_request("This request has expired. Begin it again in your client.")
        })?;

    let user = &session.principal.user;
    let grant_id = generate_random_hex::<6>();
    let result_parameter = if decision == "allow" {
        let parent = session.parent_key_id.clone();
        let expires_at = Some(get_unix_time_ms() + AUTHORIZATION_CODE_TTL_MS);
        let grant = KeyRecord::new(grant_id.clone(), user.clone(), KeyKind::Grant, &name);
        session
            .state
            .store
            .add_key(&KeyRecord { sha256: client_sha256, parent, audience, expires_at, ..grant })
            .await?;
        session.state.get_authenticator().refresh_keys().await?;
        (
            "code",
            AuthorizationCode {
                grant: grant_id.clone(),
                challenge,
                redirect_uri: redirect.to_string(),
            }
            .to_signed_token(&session.state.get_authenticator().signer),
        )
    } else {
        ("error", "access_denied".into())
    };
    let entry = AuditEntry {
        client: name.into(),
        ..AuditEntry::new(
            "oauth.consent",
            if decision == "allow" { AuditOutcome::Ok } else { AuditOutcome::Refused },
        )
    };
    let recipient = format!("{:.200}", &redirect[..url::Position::AfterPort]);
    session.record_audit_entry(entry.with_target(grant_id).with_detail(recipient));
    redirect
        .query_pairs_mut()
        .extend_pairs([result_parameter, ("iss", session.get_base_url())])
        .extend_pairs(state.map(|state| ("state", state)));
    Ok(Redirect::to(redirect.as_str()).into_response())
}
