//! Hashing, encryption of stored secrets, webhook signatures and TLS settings.

pub(crate) mod hash;
pub(crate) mod seal;
pub(crate) mod signature;
pub(crate) mod tls;
