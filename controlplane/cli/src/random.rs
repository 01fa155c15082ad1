//! Generates ids and token secrets.

pub(crate) fn random_id() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}

/// Returns the secret of a new token. The prefix lets secret scanners recognise one that has leaked.
pub(crate) fn new_secret() -> String {
    format!("tdm_{}", hex::encode(rand::random::<[u8; 32]>()))
}
