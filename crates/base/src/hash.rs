//! Hashes and random identifiers.

use sha2::{Digest, Sha256};

/// For maps on the call path, where the standard hasher would take 5% of a call's time.
pub type FastHashBuilder = foldhash::fast::RandomState;

/// `N` cryptographically random bytes, in hexadecimal.
pub fn generate_random_hex<const N: usize>() -> String {
    hex::encode(rand::random::<[u8; N]>())
}

pub fn compute_sha256(bytes: impl AsRef<[u8]>) -> [u8; 32] {
    Sha256::digest(bytes).into()
}

pub fn compute_sha256_hex(bytes: impl AsRef<[u8]>) -> String {
    // `hex::encode` appends one character at a time, which is too slow for each request's key.
    let mut digits = vec![0; 64];
    hex::encode_to_slice(compute_sha256(bytes), &mut digits)
        .expect("there are two digits for each byte");
    String::from_utf8(digits).expect("digits are ASCII")
}
