//! Encrypts ("seals") brokers' passwords and other secrets before they enter the log.

use aes_siv::KeyInit;
use aes_siv::siv::Aes256Siv;
use anyhow::anyhow;
use tandem_core::base::ClusterName;
use tandem_core::spec::Sealed;

use super::hash::sha256;

/// The first byte of a sealed password: AES-256-SIV, with the cluster's name as associated data.
const FORMAT: u8 = 1;

/// The most keys in a file.
const KEYS: usize = 16;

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

    fn parse(text: &str) -> Option<Self> {
        hex::decode(text).ok()?.try_into().ok().map(Self)
    }

    /// Returns the key's id, which is not secret and never zero.
    pub fn id(&self) -> u64 {
        let hash = sha256(&self.derive("id").unwrap_or_default());
        u64::from_be_bytes(std::array::from_fn(|i| hash[i])).max(1)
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

/// The keys in a `seal.key` file, one on each line and the oldest first. It has several during a rotation.
pub struct SealKeys(Vec<SealKey>);

impl SealKeys {
    /// Reads the text of the file.
    pub fn parse(text: &str) -> Result<Self, String> {
        let keys: Option<Vec<SealKey>> = text.split_whitespace().map(SealKey::parse).collect();
        let keys = keys.filter(|keys| (1..=KEYS).contains(&keys.len())).map(Self);
        keys.ok_or_else(|| {
            format!("the file must hold 128 hex digits on each of 1 to {KEYS} lines")
        })
    }

    /// Returns the keys, the oldest first.
    pub fn all(&self) -> &[SealKey] {
        &self.0
    }

    /// Returns the key with that id. Zero stands for the first.
    pub(crate) fn find(&self, id: u64) -> Option<&SealKey> {
        self.0.iter().find(|key| id == 0 || key.id() == id)
    }

    /// Decrypts a secret with whichever key has sealed it.
    pub(crate) fn open(&self, name: &ClusterName, sealed: &Sealed) -> Option<String> {
        self.0.iter().find_map(|key| key.open(name, sealed))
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
