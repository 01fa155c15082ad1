//! Makes applications' secrets, and recognises them.

use std::net::IpAddr;

use subtle::ConstantTimeEq;
use tandem_core::apps::{KEY_PREFIX, KeyId, SecretHash};
use tandem_core::names::{AppName, RouteName};
use tonic::Status;

use crate::api::auth::sha256;
use crate::node::Node;
use crate::{SealKey, clock};

/// A secret goes on with its key's id, so that it can stand alone as a bearer token.
pub(crate) const SECRET_PREFIX: &str = "tdk_";

/// Whoever has shown a secret.
#[derive(Clone)]
pub(crate) struct Holder {
    pub(crate) login: String,
    pub(crate) application: AppName,
}

pub(crate) fn key_id(application: &AppName, topic: &RouteName) -> KeyId {
    let hash = sha256(format!("{application}\0{topic}").as_bytes());
    KeyId(std::array::from_fn(|i| hash[i]))
}

/// A password's hash, as RabbitMQ stores it.
pub(crate) fn salted(salt: &[u8], secret: &str) -> SecretHash {
    let mut hash = [0; 36];
    hash[..4].copy_from_slice(&salt[..4]);
    hash[4..].copy_from_slice(&sha256(&[&salt[..4], secret.as_bytes()].concat()));
    hash
}

/// It follows from `occasion` and the salt, so that a call which is retried on another node can find the
/// one that was stored. Once that has ended its salt is gone, and nothing gives it again.
pub(crate) fn derive_secret(
    seal: &SealKey,
    id: &KeyId,
    occasion: &str,
    salt: &[u8],
) -> Option<(String, SecretHash)> {
    let random =
        seal.derive(&format!("secret of {id} for {occasion} {}", hex::encode(&salt[..4])))?;
    let secret = format!("{SECRET_PREFIX}{}{}", hex::encode(id.0), hex::encode(sha256(&random)));
    let hash = salted(salt, &secret);
    Some((secret, hash))
}

impl Node {
    /// Finds whose `secret` it is, on a node that has just caught up. If a topic key is given, it
    /// must be that secret's.
    pub(crate) fn recognise(
        &self,
        source: IpAddr,
        topic_key: Option<&str>,
        secret: &str,
    ) -> Result<Holder, Status> {
        self.try_key(source, topic_key, secret)?.ok_or_else(|| self.unknown_key())
    }

    /// The same on any node. It catches up before it refuses, since the key may have been issued a
    /// moment ago. The guess is counted before that wait, or hanging up would make it free.
    pub(crate) async fn key_holder(
        &self,
        source: IpAddr,
        topic_key: Option<&str>,
        secret: &str,
    ) -> Result<Holder, Status> {
        if let Some(holder) = self.try_key(source, topic_key, secret)? {
            return Ok(holder);
        }
        let is_up_to_date = self.catch_up_shared().await;
        self.find_key(topic_key, secret).1.ok_or_else(|| refuse_key(is_up_to_date))
    }

    /// Counts a wrong secret, and fails if its sender has shown too many.
    fn try_key(
        &self,
        source: IpAddr,
        topic_key: Option<&str>,
        secret: &str,
    ) -> Result<Option<Holder>, Status> {
        let (id, holder) = self.find_key(topic_key, secret);
        let who = (source, id.map(|id| id.to_string()).unwrap_or_default());
        let (mut guesses, now) = (self.guesses.lock(), clock::tick());
        if guesses.turn(&who, now).is_none() {
            metrics::counter!("tandem_refused_total", "limit" => "guesses").increment(1);
            return Err(Status::resource_exhausted("too many wrong keys; wait a moment"));
        }
        if holder.is_none() {
            guesses.wrong(&who, sha256(secret.as_bytes()), now);
        }
        Ok(holder)
    }

    /// The key that is named, if there is one, and its holder, if the secret is right.
    fn find_key(&self, topic_key: Option<&str>, secret: &str) -> (Option<KeyId>, Option<Holder>) {
        let digits = match topic_key {
            Some(topic_key) => topic_key.strip_prefix(KEY_PREFIX),
            None => secret.strip_prefix(SECRET_PREFIX).and_then(|rest| rest.get(..24)),
        };
        let state = self.store.state();
        let key =
            digits.and_then(KeyId::from_hex).and_then(|id| state.apps.keys.get_key_value(&id));
        let holder = key.and_then(|(id, key)| {
            let mut secrets = key.secrets.iter().filter(|known| known.is_valid(clock::timestamp()));
            let known =
                secrets.find(|known| salted(&known.hash, secret).ct_eq(&known.hash).into())?;
            Some(Holder { login: known.login(id), application: key.application.clone() })
        });
        (key.map(|(id, _)| *id), holder)
    }

    /// Without a quorum, it may be this node that is out of date.
    pub(crate) fn unknown_key(&self) -> Status {
        refuse_key(self.consensus.has_quorum())
    }
}

fn refuse_key(is_up_to_date: bool) -> Status {
    metrics::counter!("tandem_refused_total", "limit" => "key").increment(1);
    match is_up_to_date {
        true => Status::unauthenticated("the key is wrong, or has been revoked"),
        false => Status::unavailable("this node has no quorum, and does not know that key"),
    }
}
