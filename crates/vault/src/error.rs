//! The errors of opening and rotating the secret key.

use std::{io, path::PathBuf};

use gateway_store::StoreError;

use crate::{MIN_KEY_LENGTH, SECRET_KEY_ENV_VAR};

/// `origin` is the environment variable or the path of the file that holds the key.
#[derive(Debug, thiserror::Error)]
pub enum VaultError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(
        "{origin} must hold at least {MIN_KEY_LENGTH} characters; `openssl rand -hex 32` makes a \
         good key"
    )]
    KeyTooShort { origin: String },
    #[error(
        "the store is encrypted under a secret key, but {SECRET_KEY_ENV_VAR} is not set and \
         {origin} cannot be used: {cause}"
    )]
    KeyUnavailable { origin: String, cause: io::Error },
    #[error(
        "{origin} does not hold the secret key that this store is encrypted under; set \
         {SECRET_KEY_ENV_VAR} to that key"
    )]
    WrongKey { origin: String },
    #[error("cannot replace the key file {}: {cause}", path.display())]
    KeyFileNotReplaced { path: PathBuf, cause: io::Error },
    #[error("the credential of user {user} for server `{server}` cannot be decrypted")]
    CorruptCredential { user: String, server: String },
}
