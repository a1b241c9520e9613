//! The errors of management operations.

use std::io;

use gateway_store::StoreError;

#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    #[error("there is no user {0:.128}; `gateway user list` shows them")]
    UnknownUser(String),
    #[error("a user's name has up to 128 letters, digits and ._-@+")]
    InvalidUserName,
    #[error("{0} is disabled; see `gateway user enable`")]
    UserDisabled(String),
    #[error("that cannot be done to the user admin; revoke their keys in its place")]
    AdminUserProtected,
    #[error("they are disabled, but their servers have not stopped yet; try again")]
    InstanceStopTimeout,
    #[error("could not remove all their directories: {0}")]
    RemoveDirectories(io::Error),

    #[error("the config has no [groups.{0}]; define it first")]
    UnknownGroup(String),
    #[error("the user admin may use everything, and takes no groups")]
    GroupsForAdminUser,
    #[error(
        "{0} exists with other groups, which hold for all their keys; change them with `gateway user set-groups`"
    )]
    GroupMismatch(String),
    #[error("{0} signs in by OIDC, so their groups follow from `oidc_groups` and `oidc_emails`")]
    GroupsManagedByOidc(String),
    #[error("the config has no [oidc] table")]
    OidcNotConfigured,
    #[error("that subject has signed in already, and is the user {0}")]
    SubjectInUse(String),

    #[error("there is no such key; `gateway key list` shows their ids")]
    UnknownKey,
    #[error("the key's id was taken; try again")]
    KeyIdCollision,
    #[error("You can have {0} keys that are not revoked.")]
    KeyLimitReached(usize),
    #[error(
        "only the user admin can make a key for the user admin; the operator can run `gateway key create admin`"
    )]
    AdminKeyForbidden,
    #[error("only a signed-in user can create or confirm their own key")]
    NotSignedIn,
    #[error("you have no such key to confirm; sign in by OIDC, or with an older key than that one")]
    KeyNotConfirmable,

    #[error("No server has this name.")]
    UnknownServer,
    #[error("This task is no longer running.")]
    TaskNotRunning,

    #[error("it was done, but could not be written to the audit trail: {0}")]
    AuditWrite(StoreError),
    #[error(transparent)]
    Store(#[from] StoreError),
}
