//! Calls to a broker or a name server, each with a time limit.

use std::io::ErrorKind;
use std::time::Duration;

use serde_json::Value;
use tandem_remoting::code::reply;
use tandem_remoting::{Command, RemotingConnection, json};
use tokio::time::timeout;

const CONNECT_LIMIT: Duration = Duration::from_millis(1_500);
/// This allows for creating a topic, when the broker also registers it with each name server.
pub(crate) const ANSWER_LIMIT: Duration = Duration::from_secs(5);

/// Why a call to a broker or a name server failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RemotingError {
    /// Nothing listens at the address.
    #[error("it refuses connections")]
    Stopped,
    /// The host does not answer.
    #[error("it is out of reach")]
    Unreachable,
    /// The server accepts the connection, but does not answer on it.
    #[error("it does not answer")]
    Silent,
    /// The server closed the connection.
    #[error("it closed the connection")]
    HungUp,
    /// A broker with this other name answers at the address.
    #[error("the broker at its address is {0}")]
    WrongBroker(String),
    /// The server refused the request, or its answer cannot be parsed.
    #[error("{0}")]
    Refused(String),
}

/// Makes a server's text safe to store and to show.
pub(crate) fn printable(text: &str) -> String {
    text.chars().filter(|c| !c.is_control()).take(200).collect()
}

/// A connection that signs its requests, limits their time, and turns failure codes into errors.
pub(crate) struct Client {
    connection: RemotingConnection,
    /// The access key and the secret key.
    keys: Option<(String, String)>,
}

impl Client {
    pub(crate) async fn open(
        address: &str,
        keys: Option<(String, String)>,
    ) -> Result<Self, RemotingError> {
        match timeout(CONNECT_LIMIT, RemotingConnection::open(address, drop)).await {
            Ok(Ok(connection)) => Ok(Self { connection, keys }),
            Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => {
                Err(RemotingError::Stopped)
            }
            _ => Err(RemotingError::Unreachable),
        }
    }

    /// Sends `request`, and returns the reply if its code is success or one of `also`.
    pub(crate) async fn call(
        &self,
        request: Command,
        also: &[i32],
    ) -> Result<Command, RemotingError> {
        let request = match &self.keys {
            Some((access_key, secret_key)) => request.signed(access_key, secret_key),
            None => request,
        };
        let answer = timeout(ANSWER_LIMIT, self.connection.call(request)).await;
        let answer =
            answer.map_err(|_| RemotingError::Silent)?.map_err(|_| RemotingError::HungUp)?;
        match answer.code {
            code if code == reply::OK || also.contains(&code) => Ok(answer),
            // Leave out the server's remark, which may repeat the request with its signature.
            reply::FORBIDDEN => Err(RemotingError::Refused(
                "it does not allow that; check the access key and the secret key".into(),
            )),
            code => Err(RemotingError::Refused(format!(
                "it answers {code}: {}",
                printable(&answer.remark.unwrap_or_default())
            ))),
        }
    }

    /// Like [`Self::call`], but returns the parsed body. A reply with one of the codes in `also` gives null.
    pub(crate) async fn read(
        &self,
        request: Command,
        also: &[i32],
    ) -> Result<Value, RemotingError> {
        match self.call(request, also).await? {
            answer if answer.code == reply::OK => {
                json::read(&answer.body).map_err(|error| RemotingError::Refused(error.to_string()))
            }
            _ => Ok(Value::Null),
        }
    }
}

/// Returns the entries of a required table. A missing table is an error, since taking it as empty could make
/// a broker look drained.
pub(crate) fn table<'a>(
    body: &'a Value,
    name: &str,
) -> Result<impl Iterator<Item = (&'a String, &'a Value)> + use<'a>, RemotingError> {
    body[name].as_object().map(IntoIterator::into_iter).ok_or_else(|| missing_field(name))
}

pub(crate) fn missing_field(name: &str) -> RemotingError {
    RemotingError::Refused(format!("its answer has no {name}; Tandem needs RocketMQ 5.3 or later"))
}
