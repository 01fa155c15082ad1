//! Decides whether a client's connection to this proxy makes it a member of its consumer groups.
//!
//! A client sends its heartbeat to every address in its routes, a peer's included. A broker counts each connection as
//! a member, and the queues of a member that is counted twice go unread. So a consumer's heartbeat is passed on only
//! while the consumer uses this proxy: to look up routes, or to read.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;
use tandem_remoting::code::reply;
use tandem_remoting::{Command, json};

/// How long a client counts as using this proxy. It looks up its routes every 30 s, and commits offsets every 5 s.
const USE_LIFETIME: Duration = Duration::from_secs(90);
/// The group of the producer that every client has for its retries.
const INNER_PRODUCER_GROUP: &str = "CLIENT_INNER_PRODUCER";

/// What to do with a heartbeat.
#[derive(Debug, PartialEq, Eq)]
pub enum HeartbeatAction {
    /// Pass it to every readable broker.
    Broadcast,
    /// Answer it locally.
    Withhold,
    /// Answer it locally, and close the client's connections to the brokers, which ends its membership.
    Leave,
}

/// The state of one client's connection.
#[derive(Default)]
pub struct Membership {
    client_id: String,
    consumer_groups: BTreeSet<String>,
    is_producer: bool,
    last_used: Option<Duration>,
    /// The latest heartbeat, if it has not been passed on.
    withheld: Option<Command>,
}

fn group_names<'a>(heartbeat: &'a Value, list: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    heartbeat[list].as_array().into_iter().flatten().filter_map(|it| it["groupName"].as_str())
}

impl Membership {
    /// Takes the client's heartbeat.
    pub fn handle_heartbeat(&mut self, heartbeat: &Command, now: Duration) -> HeartbeatAction {
        let body = json::read(&heartbeat.body).unwrap_or_default();
        self.client_id = body["clientID"].as_str().unwrap_or_default().to_owned();
        self.consumer_groups = group_names(&body, "consumerDataSet").map(str::to_owned).collect();
        self.is_producer =
            group_names(&body, "producerDataSet").any(|it| it != INNER_PRODUCER_GROUP);
        let has_left = self.last_used.take_if(|at| now > *at + USE_LIFETIME).is_some();
        let is_withheld = self.last_used.is_none() && !self.consumer_groups.is_empty();
        self.withheld = is_withheld.then(|| heartbeat.clone());
        match (is_withheld, has_left) {
            (false, _) => HeartbeatAction::Broadcast,
            (true, false) => HeartbeatAction::Withhold,
            (true, true) => HeartbeatAction::Leave,
        }
    }

    /// Forgets a withheld heartbeat, because the client has left one of its groups.
    pub fn handle_unregister(&mut self) {
        self.withheld = None;
    }

    /// Records that the client uses this proxy. Returns the heartbeat to broadcast first, if one was withheld.
    pub fn record_use(&mut self, now: Duration) -> Option<Command> {
        self.last_used = Some(now);
        self.withheld.take()
    }

    /// Undoes [`Self::record_use`], which returned `heartbeat`, because the client has nothing to read here.
    pub fn withhold_again(&mut self, heartbeat: Command) {
        (self.last_used, self.withheld) = (None, Some(heartbeat));
    }

    /// Whether the client is a consumer that the brokers may not know.
    pub fn is_withheld(&self) -> bool {
        self.withheld.is_some()
    }

    /// Returns the client's id, if it is a producer.
    pub fn producer_id(&self) -> Option<&str> {
        self.is_producer.then_some(&self.client_id)
    }

    /// Returns a broker's `answer` to a `request` for a group's members, as the client must get it.
    ///
    /// Each member is listed once, even while it moves from one proxy to another. A client whose heartbeat is withheld
    /// is listed too. It then takes its queues, and joins the group on the proxy through which it reads them.
    pub fn members_for_client(&self, request: &Command, answer: Command) -> Command {
        let group = request.field("consumerGroup").unwrap_or_default();
        let is_unlisted = self.is_withheld() && self.consumer_groups.contains(group);
        let is_empty = answer.remark.as_ref().is_some_and(|it| it.starts_with("no consumer for"));
        if answer.code != reply::OK && !(is_unlisted && is_empty) {
            return answer;
        }
        let body = json::read(&answer.body).unwrap_or_default();
        let listed =
            body["consumerIdList"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let members: BTreeSet<&str> =
            listed.chain(is_unlisted.then_some(&*self.client_id)).collect();
        request
            .reply(reply::OK)
            .with_body(serde_json::json!({ "consumerIdList": members }).to_string())
    }
}
