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

fn salted(salt: &[u8], secret: &str) -> SecretHash {
    let mut hash = [0; 36];
    hash[..4].copy_from_slice(&salt[..4]);
    hash[4..].copy_from_slice(&sha256(&[&salt[..4], secret.as_bytes()].concat()));
    hash
}

/// It follows from `occasion`, so that a call which is retried on another node gets the same one.
pub(crate) fn new_secret(
    seal: &SealKey,
    id: &KeyId,
    occasion: &str,
) -> Option<(String, SecretHash)> {
    let random = seal.derive(&format!("secret of {id} for {occasion}"))?;
    let secret = format!("{SECRET_PREFIX}{}{}", hex::encode(id.0), hex::encode(sha256(&random)));
    let hash = salted(&seal.derive(&format!("salt of {id} for {occasion}"))?, &secret);
    Some((secret, hash))
}

impl Node {
    /// Finds whose `secret` it is. If a topic key is given, it must be that secret's.
    pub(crate) fn recognise(
        &self,
        source: IpAddr,
        topic_key: Option<&str>,
        secret: &str,
    ) -> Result<Holder, Status> {
        let digits = match topic_key {
            Some(topic_key) => topic_key.strip_prefix(KEY_PREFIX),
            None => secret.strip_prefix(SECRET_PREFIX).and_then(|rest| rest.get(..24)),
        };
        let state = self.store.state();
        let key =
            digits.and_then(KeyId::from_hex).and_then(|id| state.apps.keys.get_key_value(&id));
        let who = (source, key.map(|(id, _)| id.to_string()).unwrap_or_default());
        let (mut guesses, now) = (self.guesses.lock(), clock::tick());
        if guesses.turn(&who, now).is_none() {
            metrics::counter!("tandem_refused_total", "limit" => "guesses").increment(1);
            return Err(Status::resource_exhausted("too many wrong keys; wait a moment"));
        }
        let holder = key.and_then(|(id, key)| {
            let mut secrets = key.secrets.iter().filter(|known| known.is_valid(clock::timestamp()));
            let known =
                secrets.find(|known| salted(&known.hash, secret).ct_eq(&known.hash).into())?;
            Some(Holder { login: known.login(id), application: key.application.clone() })
        });
        holder.ok_or_else(|| {
            guesses.wrong(&who, sha256(secret.as_bytes()), now);
            self.unknown_key()
        })
    }

    /// Without a quorum, it may be this node that is out of date.
    pub(crate) fn unknown_key(&self) -> Status {
        metrics::counter!("tandem_refused_total", "limit" => "key").increment(1);
        match self.consensus.has_quorum() {
            true => Status::unauthenticated("the key is wrong, or has been revoked"),
            false => Status::unavailable("this node has no quorum, and does not know that key"),
        }
    }
}
