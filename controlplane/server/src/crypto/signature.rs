//! Signs and verifies webhook requests, as the Standard Webhooks specification defines it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::hmac;

/// The headers that carry a request's id, timestamp and signature, in that order.
pub(crate) const HEADERS: [&str; 3] = ["webhook-id", "webhook-timestamp", "webhook-signature"];

/// The error message for a secret that [`Signer::parse`] rejects.
pub(crate) const SECRET_FORM: &str = "must be whsec_ and then from 24 to 64 random bytes in Base64";

/// A webhook's shared secret.
pub(crate) struct Signer(hmac::Key);

fn signed(id: &str, timestamp: &str, body: &[u8]) -> Vec<u8> {
    [format!("{id}.{timestamp}.").as_bytes(), body].concat()
}

impl Signer {
    pub(crate) fn parse(secret: &str) -> Option<Self> {
        let key = BASE64_STANDARD.decode(secret.strip_prefix("whsec_")?).ok()?;
        (24..=64).contains(&key.len()).then(|| Self(hmac::Key::new(hmac::HMAC_SHA256, &key)))
    }

    pub(crate) fn sign(&self, id: &str, timestamp: &str, body: &[u8]) -> String {
        format!("v1,{}", BASE64_STANDARD.encode(hmac::sign(&self.0, &signed(id, timestamp, body))))
    }

    /// Whether any of the space-separated `signatures` is valid. A sender that is rotating its secret sends
    /// several.
    pub(crate) fn verify(&self, id: &str, timestamp: &str, body: &[u8], signatures: &str) -> bool {
        let content = signed(id, timestamp, body);
        let tags = signatures.split(' ').take(8).filter_map(|one| one.strip_prefix("v1,"));
        tags.filter_map(|tag| BASE64_STANDARD.decode(tag).ok())
            .any(|tag| hmac::verify(&self.0, &content, &tag).is_ok())
    }
}
