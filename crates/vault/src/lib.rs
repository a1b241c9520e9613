//! The secret key, and the tables of credentials that are encrypted under it.

mod error;
mod queries;

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use base64::prelude::*;
use gateway_base::{Secret, compute_sha256, create_private_file, generate_random_hex};
use gateway_store::{Store, StoreError, UserId};
use serde::{Serialize, de::DeserializeOwned};

pub use crate::{
    error::VaultError,
    queries::{CredentialQueries, CredentialRecord},
};

pub const SECRET_KEY_ENV_VAR: &str = "GATEWAY_SECRET_KEY";
pub const NEW_SECRET_KEY_ENV_VAR: &str = "GATEWAY_NEW_SECRET_KEY";
const MIN_KEY_LENGTH: usize = 32;
/// The setting that holds the encrypted signing key. Decrypting it verifies the secret key.
const SIGNING_KEY_SETTING: &str = "signing_key";

#[derive(Clone)]
pub struct KeySource {
    /// The value of [`SECRET_KEY_ENV_VAR`].
    pub env_value: Option<Secret>,
    pub file: PathBuf,
}

impl KeySource {
    /// Does not check it against the store.
    pub fn read_key(&self) -> Option<Secret> {
        self.env_value.clone().or_else(|| fs::read_to_string(&self.file).ok().map(Secret::from))
    }

    /// Creates the key file if nothing is encrypted yet. Unlike [`Vault::open`], it does not bind
    /// the store to the key.
    pub async fn read_or_create_key(&self, store: &Store) -> Result<Option<Secret>, StoreError> {
        if self.env_value.is_some() {
            return Ok(self.env_value.clone());
        }
        let encrypted = store.get_setting(SIGNING_KEY_SETTING).await?;
        Ok(load_key_file(&self.file, encrypted.as_deref()).ok().map(Secret::from))
    }

    /// A key that encrypts nothing. In a read-only data directory it lasts only as long as the
    /// process.
    pub fn read_or_create_fallback_key(&self) -> Secret {
        let path = self.file.with_file_name("fingerprint.key");
        create_key_file(&path).unwrap_or_else(|_| generate_random_hex::<32>()).into()
    }
}

pub struct Vault {
    cipher: Cipher,
    /// Signs session ids and tokens. It stays the same when the secret key is rotated.
    pub signing_key: Secret,
}

pub struct KeyRotation {
    pub credential_count: usize,
    /// The copy of the replaced key file. `None` if the key file was not replaced.
    pub old_key_path: Option<PathBuf>,
}

struct Cipher(RandomizedNonceKey);

impl Cipher {
    fn new(key: &str, origin: &str) -> Result<Self, VaultError> {
        if key.trim().len() < MIN_KEY_LENGTH {
            return Err(VaultError::KeyTooShort { origin: origin.into() });
        }
        let key = RandomizedNonceKey::new(&AES_256_GCM, &compute_sha256(key.trim()));
        Ok(Self(key.expect("a hash has the length of a key")))
    }

    fn encrypt(&self, purpose: &str, value: &impl Serialize) -> String {
        let mut bytes = serde_json::to_vec(value).expect("the value is serializable as JSON");
        let nonce = self
            .0
            .seal_in_place_append_tag(Aad::from(purpose), &mut bytes)
            .expect("the system has randomness");
        BASE64_URL_SAFE_NO_PAD.encode([&nonce.as_ref()[..], &bytes].concat())
    }

    fn decrypt<T: DeserializeOwned>(&self, purpose: &str, text: &str) -> Option<T> {
        let mut bytes = BASE64_URL_SAFE_NO_PAD.decode(text).ok()?;
        let (nonce, ciphertext) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
        serde_json::from_slice(
            self.0.open_in_place(Nonce::from(&*nonce), Aad::from(purpose), ciphertext).ok()?,
        )
        .ok()
    }
}

impl Vault {
    pub async fn open(store: &Store, source: &KeySource) -> Result<Self, VaultError> {
        let stored = store.get_setting(SIGNING_KEY_SETTING).await?;
        let origin = match &source.env_value {
            Some(_) => SECRET_KEY_ENV_VAR.into(),
            None => source.file.display().to_string(),
        };
        let key = match &source.env_value {
            Some(key) => key.expose().into(),
            None => load_key_file(&source.file, stored.as_deref())
                .map_err(|cause| VaultError::KeyUnavailable { origin: origin.clone(), cause })?,
        };
        let cipher = Cipher::new(&key, &origin)?;
        let candidate = cipher.encrypt(SIGNING_KEY_SETTING, &generate_random_hex::<32>());
        let stored = store.get_or_insert_setting(SIGNING_KEY_SETTING, &candidate).await?;
        let signing_key =
            cipher.decrypt(SIGNING_KEY_SETTING, &stored).ok_or(VaultError::WrongKey { origin })?;
        Ok(Self { cipher, signing_key })
    }

    /// `purpose` is the associated data, so a ciphertext cannot be reused for another user or
    /// purpose.
    pub fn encrypt(&self, purpose: &str, value: &impl Serialize) -> String {
        self.cipher.encrypt(purpose, value)
    }

    pub fn decrypt<T: DeserializeOwned>(&self, purpose: &str, text: &str) -> Option<T> {
        self.cipher.decrypt(purpose, text)
    }

    /// Re-encrypts the store under `new_key`. If that is `None`, generates a key that replaces
    /// `file`.
    pub async fn rotate_key(
        &self,
        store: &Store,
        file: &Path,
        new_key: Option<Secret>,
    ) -> Result<KeyRotation, VaultError> {
        let map_file_error = |cause| VaultError::KeyFileNotReplaced { path: file.into(), cause };
        let key = match &new_key {
            Some(key) => key.expose().into(),
            None => create_key_file(&get_new_key_path(file)).map_err(map_file_error)?,
        };
        let new_cipher = Cipher::new(&key, NEW_SECRET_KEY_ENV_VAR)?;
        let mut records = store.list_credentials().await?;
        for record in &mut records {
            let purpose = format_credential_purpose(&record.user, &record.server);
            let value: serde_json::Value =
                self.decrypt(&purpose, &record.encrypted).ok_or_else(|| {
                    VaultError::CorruptCredential {
                        user: record.user.as_str().into(),
                        server: record.server.clone(),
                    }
                })?;
            record.encrypted = new_cipher.encrypt(&purpose, &value);
        }
        // Before the commit, since a later start completes an interrupted rotation.
        let old_key_path = match new_key {
            Some(_) => None,
            None => Some(archive_key_file(file).map_err(map_file_error)?),
        };
        let signing_key = new_cipher.encrypt(SIGNING_KEY_SETTING, &self.signing_key);
        store.save_reencrypted_credentials((SIGNING_KEY_SETTING, &signing_key), &records).await?;
        if new_key.is_none() {
            fs::rename(get_new_key_path(file), file).map_err(map_file_error)?;
        }
        Ok(KeyRotation { credential_count: records.len(), old_key_path })
    }
}

/// Copies the key file to the first unused `<path>.old.<number>`, because earlier backups need it.
fn archive_key_file(path: &Path) -> io::Result<PathBuf> {
    let archive_path = (1..)
        .map(|number: u64| path.with_added_extension(format!("old.{number}")))
        .find(|candidate| !candidate.exists())
        .expect("a directory has finitely many files");
    let key = fs::read(path)?;
    create_private_file(&archive_path)?;
    let mut archive = fs::File::options().append(true).open(&archive_path)?;
    io::Write::write_all(&mut archive, &key)?;
    archive.sync_all()?;
    Ok(archive_path)
}

/// The `purpose` under which the credential of `user` for `server` is encrypted.
pub fn format_credential_purpose(user: &UserId, server: &str) -> String {
    format!("credential of {} for {server}", user.as_str())
}

fn get_new_key_path(file: &Path) -> PathBuf {
    file.with_added_extension("new")
}

/// Creates `file` only if the store has no `encrypted` signing key yet.
fn load_key_file(file: &Path, encrypted: Option<&str>) -> io::Result<String> {
    let Some(encrypted) = encrypted else { return create_key_file(file) };
    let decrypt_signing_key =
        |key: String| Cipher::new(&key, "").ok()?.decrypt::<Secret>(SIGNING_KEY_SETTING, encrypted);
    // Completes a rotation that was interrupted after its commit.
    if fs::read_to_string(get_new_key_path(file)).ok().and_then(decrypt_signing_key).is_some() {
        fs::rename(get_new_key_path(file), file)?;
    }
    fs::read_to_string(file)
}

/// Returns the key at `path`, and generates it if needed. The file lock makes concurrent processes
/// agree on one key.
fn create_key_file(path: &Path) -> io::Result<String> {
    create_private_file(path)?;
    let mut file = fs::File::options().read(true).append(true).open(path)?;
    file.lock()?;
    let mut key = io::read_to_string(&file)?;
    if key.is_empty() {
        key = generate_random_hex::<32>() + "\n";
        io::Write::write_all(&mut file, key.as_bytes())?;
        file.sync_all()?;
    }
    Ok(key)
}
