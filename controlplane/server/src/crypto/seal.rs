//! Encrypts ("seals") brokers' passwords and other secrets before they enter the log.

use aes_siv::KeyInit;
use aes_siv::siv::Aes256Siv;
use anyhow::anyhow;
use tandem_core::base::ClusterName;
use tandem_core::spec::Sealed;

/// The first byte of a sealed password: AES-256-SIV, with the cluster's name as associated data.
const FORMAT: u8 = 1;

/// The key that seals secrets. Every node but the witness holds it.
///
/// AES-SIV needs no nonce, so one password always seals to the same bytes. The state machine, which has no
/// key on the witness, can therefore see that a fleet file changes nothing.
#[derive(Clone)]
pub struct SealKey([u8; 64]);

impl SealKey {
    /// Returns a new random key, as the text of a `seal.key` file.
    pub fn generate() -> String {
        hex::encode(rand::random::<[u8; 64]>())
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        hex::decode(text.trim()).ok()?.try_into().ok().map(Self)
    }

    pub(crate) fn seal(&self, cluster: &ClusterName, password: &str) -> anyhow::Result<Sealed> {
        let sealed =
            Aes256Siv::new(&self.0.into()).encrypt([cluster.as_str()], password.as_bytes());
        Ok(Sealed(
            [vec![FORMAT], sealed.map_err(|_| anyhow!("the password cannot be sealed"))?].concat(),
        ))
    }

    /// Derives a secret for `purpose`, which is the same on every node. The associated data contains a space,
    /// which no cluster's name does, so the result is never a sealed password.
    pub(crate) fn derive(&self, purpose: &str) -> Option<Vec<u8>> {
        Aes256Siv::new(&self.0.into()).encrypt([format!("derive {purpose}")], &[0; 16]).ok()
    }

    /// Decrypts a password. Returns `None` if it was sealed with another key, or for another cluster.
    pub(crate) fn open(&self, cluster: &ClusterName, sealed: &Sealed) -> Option<String> {
        let sealed = sealed.0.strip_prefix(&[FORMAT])?;
        String::from_utf8(Aes256Siv::new(&self.0.into()).decrypt([cluster.as_str()], sealed).ok()?)
            .ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_opens_only_with_its_key_and_cluster() {
        let [key, other] = [(); 2].map(|()| SealKey::parse(&SealKey::generate()).unwrap());
        let sealed = key.seal(&"a".into(), "hunter2").unwrap();

        assert_eq!(key.open(&"a".into(), &sealed).as_deref(), Some("hunter2"));
        assert_eq!(key.open(&"b".into(), &sealed), None);
        assert_eq!(other.open(&"a".into(), &sealed), None);
        assert_eq!(sealed, key.seal(&"a".into(), "hunter2").unwrap());
        assert_ne!(sealed, key.seal(&"a".into(), "hunter3").unwrap());
    }
}
