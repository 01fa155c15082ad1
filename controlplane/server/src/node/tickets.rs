//! The stored settings of the ticket system, which is told of access requests and may decide them.

use tandem_core::apps::Webhook;
use tandem_core::base::{ClusterName, Refusal};
use tandem_core::spec::Sealed;
use tandem_core::state::State;

use super::Node;
use crate::crypto::seal::SealKey;
use crate::crypto::signature::{SECRET_FORM, Signer};
use crate::webhook::check_url;

/// The name that the ticket system's secret is sealed under, and the actor of its decisions in the history.
/// No cluster or token can have this name.
pub(crate) const NAME: &str = "ticket system";
const URL_NAME: &str = "ticket system's URL";

/// Checks the URL and the secret that an admin has given, and seals both.
pub(crate) fn webhook(seal: &SealKey, url: &str, secret: &str) -> Result<Webhook, Refusal> {
    check_url(url).map_err(|why| Refusal::invalid("url", why))?;
    let sealed_url =
        seal.seal(&URL_NAME.into(), url).map_err(|why| Refusal::invalid("url", why.to_string()))?;
    let secret = Signer::parse(secret).and_then(|_| seal.seal(&NAME.into(), secret).ok());
    let secret = secret.ok_or_else(|| Refusal::invalid("secret", SECRET_FORM))?;
    Ok(Webhook { sealed_url, url: String::new(), secret })
}

/// Returns the webhook's secrets, each with the name that it is sealed under.
pub(super) fn sealed_parts(webhook: &Webhook) -> [(ClusterName, &Sealed); 2] {
    [(URL_NAME.into(), &webhook.sealed_url), (NAME.into(), &webhook.secret)]
}

impl Node {
    /// Returns the ticket system's URL and secret, if one is set and this node can unseal them.
    pub(crate) fn ticket_system(&self) -> Option<(String, Signer)> {
        let Webhook { sealed_url, url, secret } = self.store.state().apps().webhook().cloned()?;
        let seal = self.seal_keys()?;
        let url = if url.is_empty() { seal.open(&URL_NAME.into(), &sealed_url)? } else { url };
        Some((url, Signer::parse(&seal.open(&NAME.into(), &secret)?)?))
    }

    /// If the stored webhook's URL is still in plain text, returns the webhook with the URL sealed.
    pub(crate) fn resealed_webhook(&self, state: &State) -> Option<Webhook> {
        let stored = state.apps().webhook().filter(|it| !it.url.is_empty())?;
        webhook(&self.seal_key()?, &stored.url, &self.unseal(&NAME.into(), &stored.secret)?).ok()
    }
}
