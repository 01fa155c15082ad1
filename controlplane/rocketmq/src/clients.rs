//! Asks a broker about its clients: which producers are connected, and which consumers are orderly.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use tandem_core::scaling::{RunningGroup, RunningGroups};
use tandem_remoting::code::{self, reply};
use tandem_remoting::{Command, json};
use tokio::time::{Instant, timeout};

use crate::client::{printable, table};
use crate::{Broker, RemotingError};

/// The group of the producer that every client has for its retries.
const INNER_PRODUCER_GROUP: &str = "CLIENT_INNER_PRODUCER";
/// How often a group's clients are listed.
const LIST_INTERVAL: Duration = Duration::from_secs(5);
/// How long a group is left alone after its client has not answered. Each such question blocks a thread of the broker.
const RETRY_INTERVAL: Duration = Duration::from_secs(20);
const GROUPS_AT_ONCE: usize = 4;

impl Broker {
    /// Returns the client ids of the producers that have sent this broker a heartbeat.
    pub async fn producers(&self) -> Result<Vec<String>, RemotingError> {
        let body = self.client.read(Command::request(code::PRODUCERS), &[]).await?;
        let groups = table(&body, "data")?.filter(|(group, _)| *group != INNER_PRODUCER_GROUP);
        let clients = groups.flat_map(|(_, clients)| clients.as_array().into_iter().flatten());
        let mut ids: Vec<String> =
            clients.filter_map(|client| Some(printable(client["clientId"].as_str()?))).collect();
        ids.sort();
        ids.dedup();
        Ok(ids)
    }
}

#[derive(Clone)]
struct SurveyedGroup {
    due: Instant,
    /// The id of the client that answered, and its answer.
    answer: Option<(String, RunningGroup)>,
}

/// Finds out which consumer groups are orderly.
///
/// A broker does not list its queue locks, but it passes a question on to a consumer. One consumer is asked for each
/// group, and another only when that one has gone.
#[derive(Default)]
pub struct GroupSurvey {
    groups: Mutex<BTreeMap<String, SurveyedGroup>>,
}

impl GroupSurvey {
    /// Surveys those of `groups` that are due, each on the given broker, for at most `limit`. Returns all that is
    /// known of the running groups.
    pub async fn update(
        &self,
        groups: &BTreeMap<&String, &Broker>,
        limit: Duration,
    ) -> RunningGroups {
        let now = Instant::now();
        let mut due: Vec<(Option<Instant>, &String)> = {
            let mut known = self.groups.lock();
            known.retain(|name, _| groups.contains_key(name));
            groups.keys().map(|name| (known.get(*name).map(|it| it.due), *name)).collect()
        };
        due.retain(|(due, _)| due.is_none_or(|due| due <= now));
        due.sort();
        let due: Vec<_> =
            due.into_iter().map(|(_, name)| self.survey(name, groups[name])).collect();
        let all = futures::stream::iter(due).buffer_unordered(GROUPS_AT_ONCE).count();
        let _ = timeout(limit, all).await;
        let known = self.groups.lock();
        known.iter().filter_map(|(name, it)| Some((name.clone(), it.answer.clone()?.1))).collect()
    }

    async fn survey(&self, group: &str, broker: &Broker) -> Option<()> {
        let record = |wait: Duration, answer| {
            let surveyed = SurveyedGroup { due: Instant::now() + wait, answer };
            self.groups.lock().insert(group.to_owned(), surveyed).and_then(|before| before.answer)
        };
        let request = |code: i32| Command::request(code).with("consumerGroup", group);
        let listed =
            broker.client.read(request(code::CONSUMER_CONNECTIONS), &[reply::NO_CONSUMER]).await;
        let (before, listed) = (record(LIST_INTERVAL, None), listed.ok()?);
        let clients = listed["connectionSet"].as_array()?.iter();
        let clients: Vec<&str> = clients.filter_map(|client| client["clientId"].as_str()).collect();
        let (client, is_orderly) =
            match before.filter(|(asked, _)| clients.contains(&asked.as_str())) {
                Some((asked, answer)) => (asked, answer.is_orderly),
                None => {
                    let client = *clients.first()?;
                    record(RETRY_INTERVAL, None);
                    let ask = request(code::CONSUMER_INFO)
                        .with("clientId", client)
                        .with("jstackEnable", false);
                    let info = broker.client.read(ask, &[]).await.ok()?;
                    (client.to_owned(), info["properties"]["PROP_CONSUMEORDERLY"] == "true")
                }
            };
        let topics =
            json::members(&listed["subscriptionTable"]).map(|(topic, _)| topic.clone()).collect();
        record(LIST_INTERVAL, Some((client, RunningGroup { topics, is_orderly })));
        Some(())
    }
}
