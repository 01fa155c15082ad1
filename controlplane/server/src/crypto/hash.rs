//! Hashes of tokens and passwords.

use tandem_core::apps::SecretHash;
use tandem_core::tokens::TokenHash;

pub(crate) fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref());
    hash
}

/// Returns the hash under which a token's secret is stored. Tokens are looked up by this hash, so the time
/// that a look-up takes reveals nothing about any secret.
pub fn token_hash(secret: &str) -> TokenHash {
    sha256(secret.as_bytes())
}

/// Returns a password's hash as RabbitMQ stores it: four bytes of salt, then the SHA-256 of salt and
/// password.
pub(crate) fn rabbitmq_password_hash(salt: &[u8], secret: &str) -> SecretHash {
    let mut hash = [0; 36];
    hash[..4].copy_from_slice(&salt[..4]);
    hash[4..].copy_from_slice(&sha256(&[&salt[..4], secret.as_bytes()].concat()));
    hash
}
