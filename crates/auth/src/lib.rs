//! Authentication: users and keys, the OAuth authorization server, the OIDC client, and per-user
//! limits. It has no knowledge of tools.

mod authenticator;
mod environment_key;
mod forwarding_token;
mod http_error;
mod key_index;
mod key_queries;
mod limits;
mod oauth;
mod oidc;
mod request_policy;
mod settings;
mod signer;
mod snapshot;
mod throttle;
mod user_queries;

pub use authenticator::{
    AuthError, AuthEvent, Authenticator, AuthenticatorError, AuthenticatorOptions,
    generate_key_secret,
};
pub use forwarding_token::{FORWARDING_TOKEN_HEADER, ForwardingToken};
pub use http_error::{HttpError, build_json_response};
pub use key_index::ActiveKey;
pub use key_queries::{KeyKind, KeyQueries, KeyRecord};
pub use limits::{LimitsConfig, RequestLimiter};
pub use oauth::{
    AUTHORIZATION_CODE_TTL_MS, AuthorizationCode, OAuthClientError, OAuthClientMetadata,
    build_oauth_routes, parse_audience,
};
pub use oidc::{GroupsClaimError, OidcClient, OidcConfig, OidcError, OidcSignInState};
pub use request_policy::{BODY_TIMEOUT, PeerAddress, RequestPolicy};
pub use settings::{AuthSettings, SharedAuthSettings};
pub use signer::{SigningKeyError, TokenSigner};
pub use snapshot::{AccessSnapshot, AdminKeySource, KeyState};
pub use user_queries::{UserQueries, UserRecord};
