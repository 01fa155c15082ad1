//! Calls to a broker or a name server, each with a time limit.

use std::io::ErrorKind;
use std::time::Duration;

use serde_json::Value;
use tandem_remoting::code::reply;
use tandem_remoting::{Command, Line, json};
use tokio::time::timeout;

const CONNECT_LIMIT: Duration = Duration::from_millis(1_500);
/// A broker that creates a topic also registers it with each name server.
pub(crate) const ANSWER_LIMIT: Duration = Duration::from_secs(5);

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Trouble {
    /// Nothing listens there.
    #[error("it refuses connections")]
    Stopped,
    /// Its host does not answer.
    #[error("it is out of reach")]
    Unreachable,
    /// It takes a connection, and gives no answer on it.
    #[error("it does not answer")]
    Silent,
    /// It closed the connection.
    #[error("it closed the connection")]
    HungUp,
    /// Another broker has its address.
    #[error("the broker at its address is {0}")]
    Stranger(String),
    /// It said no, or something that cannot be read.
    #[error("{0}")]
    Refused(String),
}

/// What a server said, made safe to store and to show.
pub(crate) fn printable(text: &str) -> String {
    text.chars().filter(|c| !c.is_control()).take(200).collect()
}

pub(crate) struct Server {
    line: Line,
    /// The access key and the secret key.
    keys: Option<(String, String)>,
}

impl Server {
    pub(crate) async fn open(
        address: &str,
        keys: Option<(String, String)>,
    ) -> Result<Self, Trouble> {
        match timeout(CONNECT_LIMIT, Line::open(address, drop)).await {
            Ok(Ok(line)) => Ok(Self { line, keys }),
            Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => Err(Trouble::Stopped),
            _ => Err(Trouble::Unreachable),
        }
    }

    /// Gives the reply if it is a success, or has one of the codes that are `also` expected.
    pub(crate) async fn call(&self, request: Command, also: &[i32]) -> Result<Command, Trouble> {
        let request = match &self.keys {
            Some((access_key, secret_key)) => request.signed(access_key, secret_key),
            None => request,
        };
        let answer = timeout(ANSWER_LIMIT, self.line.call(request)).await;
        let answer = answer.map_err(|_| Trouble::Silent)?.map_err(|_| Trouble::HungUp)?;
        match answer.code {
            code if code == reply::OK || also.contains(&code) => Ok(answer),
            // Its remark may repeat the request, signature and all.
            reply::FORBIDDEN => Err(Trouble::Refused(
                "it does not allow that; check the access key and the secret key".into(),
            )),
            code => Err(Trouble::Refused(format!(
                "it answers {code}: {}",
                printable(&answer.remark.unwrap_or_default())
            ))),
        }
    }

    /// The same, for a body. One with a code that is `also` expected is null.
    pub(crate) async fn read(&self, request: Command, also: &[i32]) -> Result<Value, Trouble> {
        match self.call(request, also).await? {
            answer if answer.code == reply::OK => {
                json::read(&answer.body).map_err(|error| Trouble::Refused(error.to_string()))
            }
            _ => Ok(Value::Null),
        }
    }
}

/// A table that an answer must have. To take a missing one as empty could call a broker drained.
pub(crate) fn table<'a>(
    body: &'a Value,
    name: &str,
) -> Result<impl Iterator<Item = (&'a String, &'a Value)> + use<'a>, Trouble> {
    body[name].as_object().map(IntoIterator::into_iter).ok_or_else(|| lacks(name))
}

pub(crate) fn lacks(name: &str) -> Trouble {
    Trouble::Refused(format!("its answer has no {name}; Tandem needs RocketMQ 5.3 or later"))
}
