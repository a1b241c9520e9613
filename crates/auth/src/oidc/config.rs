//! The OIDC settings, and the rules that map claims to a user and to groups.

use std::collections::BTreeMap;

use gateway_base::{
    Secret, compute_sha256_hex,
    time::{Millis, get_unix_time_ms},
};
use gateway_core::permissions::Group;
use gateway_store::{Store, StoreError};
use serde::Deserialize;
use serde_json::Value;

use super::groups_claim::{GroupsClaimError, parse_groups};
use crate::{UserQueries, UserRecord};

const GOOGLE_ISSUER: &str = "https://accounts.google.com";
const MAX_SUBJECT_BYTES: usize = 255;

/// The `[oidc]` table.
#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct OidcConfig {
    /// The provider's `https://` URL, which is required. Use your own tenant's.
    pub issuer: String,
    /// The gateway's id at the provider, which is required.
    pub client_id: String,
    /// The secret that goes with `client_id`.
    pub client_secret: Option<Secret>,
    /// Must include `openid`. Some providers also need `groups`.
    pub scopes: Vec<String>,
    /// The claim that lists a person's groups. It is read from the ID token, or else from the user
    /// info.
    pub groups_claim: String,
    /// Members of these groups of the provider are admitted.
    pub allowed_groups: Vec<String>,
    /// Owners of a verified address in these domains are admitted.
    pub allowed_domains: Vec<String>,
    /// How long a person's keys and grants work after their latest sign-in.
    pub lapse_after_ms: Millis,
}

impl Default for OidcConfig {
    fn default() -> Self {
        Self {
            issuer: String::new(),
            client_id: String::new(),
            client_secret: None,
            scopes: ["openid", "email", "profile"].map(String::from).into(),
            groups_claim: "groups".into(),
            allowed_groups: Vec::new(),
            allowed_domains: Vec::new(),
            lapse_after_ms: Self::DEFAULT_MAX_SIGN_IN_AGE,
        }
    }
}

impl OidcConfig {
    pub(crate) const DEFAULT_MAX_SIGN_IN_AGE: Millis = Millis(7 * 24 * 3_600_000);

    /// Prefixes `subject` with the issuer, because it is unique only within one issuer.
    pub fn qualify_subject(&self, subject: &str) -> String {
        format!("{} {subject}", self.issuer.trim_end_matches('/'))
    }

    /// Creates the user of `claims` if needed, and updates their groups. Returns `None` if the user
    /// is disabled, or matches neither `allowed_groups` nor `allowed_domains`.
    pub async fn authorize_user(
        &self,
        store: &Store,
        definitions: &BTreeMap<String, Group>,
        claims: &Value,
        provider_groups: &[&str],
    ) -> Result<Option<UserRecord>, StoreError> {
        let subject = claims["sub"].as_str().unwrap_or_default();
        if !(1..=MAX_SUBJECT_BYTES).contains(&subject.len()) {
            return Ok(None);
        }
        let subject = self.qualify_subject(subject);
        let email = self.get_verified_email(claims);
        let is_in_any = |groups: &[String]| {
            groups.iter().any(|group| provider_groups.contains(&group.as_str()))
        };
        let is_allowed = is_in_any(&self.allowed_groups)
            || email.is_some_and(|email| self.is_in_allowed_domain(email));
        let is_member = |name: &String, group: &Group| {
            is_in_any(group.oidc_groups.as_deref().unwrap_or(std::slice::from_ref(name)))
                || email.is_some_and(|email| {
                    group.oidc_emails.iter().any(|glob| glob.matches_ignore_case(email))
                })
        };
        let groups: Vec<_> = definitions
            .iter()
            .filter(|(name, group)| is_allowed && is_member(name, group))
            .map(|(name, _)| name.clone())
            .collect();

        for name in build_user_name_candidates(&subject, email, claims) {
            if is_allowed && store.find_user_by_subject(&subject).await?.is_none() {
                store.add_user(&name, &[], Some(&subject)).await?;
            }
        }
        let Some(user) = store.find_user_by_subject(&subject).await? else { return Ok(None) };
        // A sign-in time of 0 immediately invalidates the keys of a user who is no longer allowed.
        let signed_in_at = if is_allowed { get_unix_time_ms() } else { 0 };
        store.record_oidc_sign_in(&user.id, &groups, signed_in_at).await?;
        Ok((is_allowed && user.disabled_at.is_none()).then_some(user))
    }

    /// The user's groups at the provider. The claim is not parsed if no rule depends on it.
    pub fn get_provider_groups<'a>(
        &self,
        definitions: &BTreeMap<String, Group>,
        claims: &'a Value,
    ) -> Result<Vec<&'a str>, GroupsClaimError> {
        let is_mapped =
            |group: &Group| group.oidc_groups.as_ref().is_none_or(|names| !names.is_empty());
        if self.allowed_groups.is_empty() && !definitions.values().any(is_mapped) {
            return Ok(Vec::new());
        }
        parse_groups(claims, &self.groups_claim)
    }

    fn is_in_allowed_domain(&self, email: &str) -> bool {
        let domain = email.rsplit_once('@').map_or("", |(_, domain)| domain);
        !domain.is_empty()
            && self.allowed_domains.iter().any(|allowed| allowed.eq_ignore_ascii_case(domain))
    }

    fn get_verified_email<'a>(&self, claims: &'a Value) -> Option<&'a str> {
        let email = claims["email"].as_str().filter(|email| email.matches('@').count() == 1)?;
        // Entra ID uses `xms_edov` instead of `email_verified`.
        let is_verified = ["email_verified", "xms_edov"]
            .iter()
            .any(|name| claims[name] == true || claims[name] == "true");
        // Google allows consumer accounts with an address in any domain. They have no `hd` claim.
        let is_managed = self.issuer.trim_end_matches('/') != GOOGLE_ISSUER
            || claims["hd"].is_string()
            || email.ends_with("@gmail.com");
        (is_verified && is_managed).then_some(email)
    }
}

/// The names to try for a new user, in order of preference.
fn build_user_name_candidates(subject: &str, email: Option<&str>, claims: &Value) -> Vec<String> {
    let is_name_character = |c: char| c.is_ascii_alphanumeric() || "._-@".contains(c);
    let email_name = email.filter(|email| {
        email.len() <= 128 && email.chars().all(|c| is_name_character(c) || c == '+')
    });
    // The user controls `preferred_username`, so a suffix prevents impersonation.
    let preferred_name = claims["preferred_username"].as_str().or(email).unwrap_or("user");
    let stem: String = preferred_name.chars().filter(|c| is_name_character(*c)).take(64).collect();
    let suffixed_name = format!("{stem}+{:.8}", compute_sha256_hex(subject));
    email_name.map(String::from).into_iter().chain([suffixed_name]).collect()
}
