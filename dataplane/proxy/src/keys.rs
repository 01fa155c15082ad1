//! Authenticates clients that give an application's key as their user name and password.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use amq_protocol::protocol::connection::StartOk;
use parking_lot::Mutex;
use tandem_client::{Client, Error, KeyWatch};
use tandem_edge::{LoginThrottle, Refusal};
use tandem_names::KEY_PREFIX;
use tandem_relay::credentials;

const FREE_GUESSES: u32 = 10;
const MAX_GUESS_DELAY: Duration = Duration::from_secs(2);
/// The longest topic key or secret key that is checked. Real ones are much shorter.
const MAX_KEY_BYTES: usize = 255;

/// Returns the topic key and the secret key, or `None` if the login is not an application's key.
pub(crate) fn parse_key(login: &StartOk) -> Option<(String, String)> {
    credentials(login).filter(|(user, _)| user.starts_with(KEY_PREFIX))
}

/// Verifies keys with the control plane, and slows down clients that guess secrets.
pub(crate) struct KeyVerifier {
    client: Client,
    guesses: Mutex<LoginThrottle>,
    origin: Instant,
}

impl KeyVerifier {
    pub(crate) fn new(client: Client) -> Self {
        Self {
            client,
            guesses: Mutex::new(LoginThrottle::new(FREE_GUESSES, MAX_GUESS_DELAY)),
            origin: Instant::now(),
        }
    }

    pub(crate) async fn check(
        &self,
        source: IpAddr,
        topic_key: &str,
        secret: &str,
    ) -> Result<KeyWatch, Refusal> {
        let refused = |why: &str| Refusal::new(403, format!("ACCESS_REFUSED - {why}"));
        if topic_key.len().max(secret.len()) > MAX_KEY_BYTES {
            return Err(refused("the user name or password is too long for a key"));
        }
        let who = (source, topic_key.to_owned());
        let delay = self.guesses.lock().delay_for(&who, self.origin.elapsed());
        let wait = delay.ok_or_else(|| refused("too many wrong keys; wait a moment"))?;
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
        self.client.check_key(topic_key, secret).await.map_err(|error| {
            let hash = ring::digest::digest(&ring::digest::SHA256, secret.as_bytes());
            self.guesses.lock().record_failure(
                &who,
                std::array::from_fn(|i| hash.as_ref()[i]),
                self.origin.elapsed(),
            );
            match error {
                Error::Refused(why) => refused(&why),
                error => Refusal::new(
                    320,
                    format!("CONNECTION_FORCED - this key cannot be checked now: {error}"),
                ),
            }
        })
    }
}
