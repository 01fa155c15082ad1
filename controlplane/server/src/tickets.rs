//! The signatures between Tandem and a ticket system, both ways, as Standard Webhooks defines them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::hmac;
use tandem_core::apps::Webhook;
use tandem_core::command::Refusal;
use tandem_core::limits;
use tandem_core::names::check_text;
use tandem_core::state::State;

use crate::SealKey;
use crate::node::Node;

/// What its secret is sealed for, and who the history says decided. No cluster or token has the name.
pub(crate) const NAME: &str = "ticket system";
const URL_NAME: &str = "ticket system's URL";
pub(crate) const HEADERS: [&str; 3] = ["webhook-id", "webhook-timestamp", "webhook-signature"];

pub(crate) const SECRET_FORM: &str = "must be whsec_ and then from 24 to 64 random bytes in Base64";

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

    /// A sender that is changing its secret gives several signatures.
    pub(crate) fn verify(&self, id: &str, timestamp: &str, body: &[u8], signatures: &str) -> bool {
        let content = signed(id, timestamp, body);
        let tags = signatures.split(' ').take(8).filter_map(|one| one.strip_prefix("v1,"));
        tags.filter_map(|tag| BASE64_STANDARD.decode(tag).ok())
            .any(|tag| hmac::verify(&self.0, &content, &tag).is_ok())
    }
}

pub(crate) fn check_url(url: &str) -> Result<(), String> {
    check_text(url, limits::TEXT_BYTES)?;
    let is_http =
        reqwest::Url::parse(url).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
    is_http.then_some(()).ok_or_else(|| "must be an http:// or https:// URL".to_owned())
}

/// Checks what an admin gives, and seals it.
pub(crate) fn webhook(seal: &SealKey, url: &str, secret: &str) -> Result<Webhook, Refusal> {
    check_url(url).map_err(|why| Refusal::invalid("url", why))?;
    let sealed_url =
        seal.seal(&URL_NAME.into(), url).map_err(|why| Refusal::invalid("url", why.to_string()))?;
    let secret = Signer::parse(secret).and_then(|_| seal.seal(&NAME.into(), secret).ok());
    let secret = secret.ok_or_else(|| Refusal::invalid("secret", SECRET_FORM))?;
    Ok(Webhook { sealed_url, url: String::new(), secret })
}

impl Node {
    /// Its URL, and its secret.
    pub(crate) fn ticket_system(&self) -> Option<(String, Signer)> {
        let Webhook { sealed_url, url, secret } = self.store.state().apps.webhook.clone()?;
        let seal = self.config.seal_key.as_ref()?;
        let url = if url.is_empty() { seal.open(&URL_NAME.into(), &sealed_url)? } else { url };
        Some((url, Signer::parse(&seal.open(&NAME.into(), &secret)?)?))
    }

    /// The stored webhook with its URL sealed, if that is not so yet.
    pub(crate) fn resealed_webhook(&self, state: &State) -> Option<Webhook> {
        let stored = state.apps.webhook.as_ref().filter(|it| !it.url.is_empty())?;
        let seal = self.config.seal_key.as_ref()?;
        webhook(seal, &stored.url, &seal.open(&NAME.into(), &stored.secret)?).ok()
    }
}
