//! Serves consumers that let the brokers assign their queues, and that may pop in place of pulling.

use std::borrow::Cow;

use serde_json::{Value, json};
use tandem_remoting::code::{self, reply};
use tandem_remoting::{Command, edit_properties};

use super::broker_table::{Broker, BrokerTable};

const ASSIGNMENTS: &str = "messageQueueAssignments";
/// The field of an acknowledgement that identifies the pop. It is a list of words.
const RECEIPT: &str = "extraInfo";
/// The index of the broker's name among those words.
const RECEIPT_BROKER: usize = 5;
/// The start of the property in which a broker gives a retried message its receipt.
const RECEIPT_PROPERTY: &str = "POP_CK\u{1}";

fn receipt_for(receipt: &str, broker: &str) -> String {
    let words = receipt.split(' ').enumerate();
    Vec::from_iter(words.map(|(i, word)| if i == RECEIPT_BROKER { broker } else { word })).join(" ")
}

/// Returns the name of the broker in the receipt that `request` acknowledges.
pub(super) fn broker_in_receipt(request: &Command) -> Option<&str> {
    request.field(RECEIPT)?.split(' ').nth(RECEIPT_BROKER)
}

/// Whether an `answer` of [`BrokerTable::merge_assignments`] gives the consumer any queue.
pub fn has_assignments(answer: &Command) -> bool {
    tandem_remoting::json::read(&answer.body).is_ok_and(|body| body[ASSIGNMENTS][0].is_object())
}

/// Returns `request` as `broker` must get it.
///
/// A client acknowledges a pop under the broker's alias. The broker accepts that, but matches it to no pop,
/// and so would deliver the message again and again.
pub fn request_for_broker<'a>(request: &'a Command, broker: &Broker) -> Cow<'a, Command> {
    let is_acknowledgement = matches!(request.code, code::ACK | code::CHANGE_INVISIBLE_TIME);
    let Some(receipt) = request.field(RECEIPT).filter(|_| is_acknowledgement) else {
        return Cow::Borrowed(request);
    };
    Cow::Owned(request.clone().with(RECEIPT, receipt_for(receipt, &broker.name)))
}

/// Returns `broker`'s `answer` to `request` as the client must get it.
///
/// A broker writes its own name into the receipt of a message that is popped again. The client acknowledges
/// to the broker of that name, which may be in the other cluster. So the receipt gets the alias.
pub fn restore_alias(request: &Command, broker: &Broker, alias: &str, answer: Command) -> Command {
    if alias == broker.name || request.code != code::POP {
        return answer;
    }
    let edited = edit_properties(&answer.body, |properties| {
        let all = properties.split('\u{2}').map(|one| match one.strip_prefix(RECEIPT_PROPERTY) {
            Some(receipt) => format!("{RECEIPT_PROPERTY}{}", receipt_for(receipt, alias)),
            None => one.to_owned(),
        });
        Vec::from_iter(all).join("\u{2}")
    });
    match edited {
        Some(body) => answer.with_body(body),
        None => request.refuse(reply::ERROR, "the proxy cannot read the messages that were popped"),
    }
}

impl BrokerTable {
    /// Merges the clusters' `answers` to a consumer's `request` for its queues into the reply for it. Each
    /// cluster shares out its own queues, and the reply names them by alias.
    ///
    /// Fails if a client that signs its requests would have to pop under an alias, because
    /// [`request_for_broker`] would break the signature of each acknowledgement.
    pub fn merge_assignments(
        &self,
        request: &Command,
        answers: &[(&str, Command)],
    ) -> Result<Command, String> {
        let mut merged: Option<Vec<Value>> = None;
        for (cluster, answer) in answers.iter().filter(|(_, answer)| answer.code == reply::OK) {
            let body = tandem_remoting::json::read(&answer.body).unwrap_or_default();
            // A broker that does not know the topic or the consumer yet gives no list.
            let Some(assignments) = body[ASSIGNMENTS].as_array() else { continue };
            let merged = merged.get_or_insert_default();
            for assignment in assignments {
                let (queue, mode) = (&assignment["messageQueue"], &assignment["mode"]);
                let name = queue["brokerName"].as_str().unwrap_or_default();
                let found = self.find(cluster, name).filter(|(_, broker)| broker.is_readable);
                let Some((alias, _)) = found else { continue };
                if mode == "POP" && alias != name && request.is_signed() {
                    return Err(format!(
                        "a client with an ACL key cannot pop from {alias}, because both clusters have a \
                         broker named {name}: rename one, or set the group's request mode to PULL"
                    ));
                }
                let queue = json!({ "topic": queue["topic"], "brokerName": alias, "queueId": queue["queueId"] });
                merged.push(json!({ "messageQueue": queue, "mode": mode }));
            }
        }
        Ok(match (merged, answers.first()) {
            (Some(all), _) => {
                request.reply(reply::OK).with_body(json!({ ASSIGNMENTS: all }).to_string())
            }
            // The consumer keeps its queues, and asks again.
            (None, Some((_, answer))) => answer.clone(),
            (None, None) => request.refuse(reply::ERROR, "no broker answers"),
        })
    }
}
