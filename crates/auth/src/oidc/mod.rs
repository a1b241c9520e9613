//! Sign-in through an OpenID Connect provider, with the gateway as the relying party.

mod client;
mod config;
mod groups_claim;

pub use client::{OidcClient, OidcError, OidcSignInState};
pub use config::OidcConfig;
pub use groups_claim::GroupsClaimError;
