//! Carries out one client's requests.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tandem_edge::rocketmq::{
    Broker, Errand, Routes, Sending, for_client, is_read, is_refusal, reply_for_client,
};
use tandem_remoting::code::{self, reply};
use tandem_remoting::{Command, write_route};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::desk::{Desk, View};
use super::lines::{Asked, Lines};
use crate::roster::Entry;

/// How old a route may be when a client asks for it, and when a send is passed on by it.
const FRESH_TO_GIVE: Duration = Duration::from_millis(500);
const FRESH_TO_SEND: Duration = Duration::from_secs(10);
/// Longer than a client lets a broker hold a pull.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);
/// How long a pull of a retired broker is held.
const HOLD: Duration = Duration::from_secs(5);
/// The brokers that one send is tried on.
const TRIES: usize = 8;
/// A client sends its heartbeat once for each broker, and the first has gone to all.
const HEARTBEAT_ECHO: Duration = Duration::from_secs(1);
/// The brokers' requests whose answers are awaited from the client.
const AWAITED: usize = 256;

pub(super) struct Session<'a> {
    desk: &'a Desk,
    entry: Entry,
    address: String,
    lines: Lines,
    announced: Mutex<Option<Instant>>,
    /// By the `opaque` that the client was given: the server that asked, and its own.
    awaited: Mutex<BTreeMap<i32, (String, i32)>>,
}

impl<'a> Session<'a> {
    pub(super) fn new(
        desk: &'a Desk,
        entry: Entry,
        local: SocketAddr,
    ) -> (Self, mpsc::Receiver<Asked>) {
        let (lines, asked) = Lines::new();
        let address = desk
            .advertise
            .clone()
            .unwrap_or_else(|| format!("{}:{}", local.ip().to_canonical(), local.port()));
        (
            Self {
                desk,
                entry,
                address,
                lines,
                announced: Mutex::default(),
                awaited: Mutex::default(),
            },
            asked,
        )
    }

    /// A broker's request, as the client is to get it.
    pub(super) fn ask_client(&self, Asked { request, cluster, broker, address }: Asked) -> Command {
        let mut request = for_client(request, &broker, &self.desk.alias(&cluster, &broker));
        if request.wants_reply() {
            let mut awaited = self.awaited.lock();
            let opaque = awaited.last_key_value().map_or(0, |(last, _)| last.wrapping_add(1));
            awaited.insert(opaque, (address, std::mem::replace(&mut request.opaque, opaque)));
            if awaited.len() > AWAITED {
                awaited.pop_first();
            }
        }
        request
    }

    /// Gives the reply, if the client is to get one.
    pub(super) async fn take(&self, mut command: Command) -> Option<Command> {
        if command.is_reply() {
            let address;
            (address, command.opaque) = self.awaited.lock().remove(&command.opaque)?;
            let _ = timeout(ANSWER_LIMIT, self.lines.existing(&address)?.send(&command)).await;
            return None;
        }
        let answer = match self.desk.view().await {
            Some(view) => self.answer(&view, &command).await,
            None => command.refuse(
                reply::ERROR,
                format!(
                    "this proxy has no directions for a RocketMQ route named {}",
                    self.desk.route
                ),
            ),
        };
        command.wants_reply().then(|| reply_for_client(&command, answer))
    }

    async fn answer(&self, view: &View, request: &Command) -> Command {
        self.lines.reset(view.reset);
        match view.atlas.errand(request) {
            Errand::Answer(answer) => answer,
            Errand::Hold(answer) => {
                sleep(HOLD).await;
                answer
            }
            Errand::Route(topic) => {
                let routes = self.desk.routes(&view.atlas, &topic, FRESH_TO_GIVE).await;
                match view.atlas.route(&routes) {
                    none if none.is_empty() => request.refuse(
                        reply::NO_TOPIC,
                        "no broker of this proxy's route is known to have that topic",
                    ),
                    queues => request.reply(reply::OK).with_body(write_route(
                        &queues,
                        &self.desk.route,
                        &self.address,
                    )),
                }
            }
            Errand::Send(named, sending) => self.send(view, request, named, &sending).await,
            Errand::Pass(broker) => {
                let address = if is_read(request.code) { &broker.reader } else { &broker.master };
                self.pass(broker, address, request, ANSWER_LIMIT)
                    .await
                    .unwrap_or_else(|error| unanswered(request, broker, &error))
            }
            Errand::Announce => self.announce(view, request).await,
            Errand::Ask => {
                let mut answer = request.refuse(reply::ERROR, "no broker answers");
                let mut all: Vec<&Broker> = view.atlas.audience().collect();
                all.sort_by_key(|broker| self.desk.doubts(&broker.reader));
                for broker in all.into_iter().take(TRIES) {
                    answer = self
                        .pass(broker, &broker.reader, request, self.desk.patience)
                        .await
                        .unwrap_or(answer);
                    if answer.code == reply::OK {
                        break;
                    }
                }
                answer
            }
        }
    }

    async fn pass(
        &self,
        broker: &Broker,
        address: &str,
        request: &Command,
        limit: Duration,
    ) -> io::Result<Command> {
        let call = async {
            let line = self.lines.to(broker, address).await?;
            if request.wants_reply() {
                line.call(request.clone()).await
            } else {
                line.send(request).await.map(|()| request.reply(reply::OK))
            }
        };
        let answer = timeout(limit, call).await.unwrap_or_else(|late| Err(late.into()));
        answer.inspect_err(|error| self.desk.doubt(broker, address, &error.to_string()))
    }

    async fn announce(&self, view: &View, request: &Command) -> Command {
        let heartbeat = (request.code == code::HEARTBEAT).then(|| request.clone());
        let is_same = self
            .lines
            .heartbeat
            .lock()
            .as_ref()
            .is_some_and(|last| heartbeat.is_some() && last.body == request.body);
        if is_same && self.announced.lock().is_some_and(|at| at.elapsed() < HEARTBEAT_ECHO) {
            return request.reply(reply::OK);
        }
        *self.lines.heartbeat.lock() = heartbeat;
        let answers = join_all(
            view.atlas
                .audience()
                .map(|broker| self.pass(broker, &broker.reader, request, self.desk.patience)),
        )
        .await;
        let best = answers.into_iter().flatten().min_by_key(|answer| answer.code != reply::OK);
        *self.announced.lock() =
            best.as_ref().filter(|best| best.code == reply::OK).map(|_| Instant::now());
        // Without its fields, so that the client never shortens a heartbeat which may be needed again.
        best.map_or_else(
            || request.refuse(reply::ERROR, "no broker answers"),
            |best| request.refuse(best.code, best.remark.unwrap_or_default()),
        )
    }

    async fn send(
        &self,
        view: &View,
        request: &Command,
        named: &Broker,
        sending: &Sending,
    ) -> Command {
        let mut last = request.refuse(
            reply::UNAVAILABLE,
            format!("{} takes no writes now, and no other broker can take this one", named.name),
        );
        let mut tried: Vec<String> = Vec::new();
        while tried.len() < TRIES {
            // Each try follows the latest directions.
            let latest = self.desk.view().await;
            let view = latest.as_deref().unwrap_or(view);
            let named = view
                .atlas
                .brokers
                .values()
                .find(|now| (&now.cluster, &now.name) == (&named.cluster, &named.name))
                .unwrap_or(named);
            let is_usual =
                tried.is_empty() && named.rank == Some(0) && !self.desk.doubts(&named.master);
            let routes = if is_usual {
                Routes::new().into()
            } else {
                self.desk.routes(&view.atlas, &sending.topic, FRESH_TO_SEND).await
            };
            let is_leased = |broker: &Broker| {
                view.lease.as_ref().is_none_or(|lease| lease.permits(&broker.cluster))
            };
            let mut fit = view.atlas.destinations(named, sending, &routes);
            fit.retain(|(broker, _)| is_leased(broker) && !tried.contains(&broker.master));
            let Some((broker, queue)) =
                fit.iter().min_by_key(|(broker, _)| self.desk.doubts(&broker.master))
            else {
                break;
            };
            // With nowhere else to go, it is for the client to give up.
            let limit = if fit.len() > 1 { self.desk.patience } else { ANSWER_LIMIT };
            match self.pass(broker, &broker.master, &sending.to_queue(request, *queue), limit).await
            {
                Ok(_) if !is_leased(broker) => {
                    last = request.refuse(reply::UNAVAILABLE, "this proxy's lease has run out")
                }
                Ok(answer) if !is_refusal(&answer) => {
                    if answer.code == reply::OK {
                        self.entry.confirmed(&broker.cluster, tried.len() as u64);
                        self.desk.watch.count_published(1);
                    }
                    return answer;
                }
                Ok(answer) => {
                    if matches!(answer.code, reply::BUSY | reply::UNAVAILABLE) {
                        self.desk.doubt(broker, &broker.master, "it refuses sends");
                    }
                    last = answer;
                }
                Err(error) => last = unanswered(request, broker, &error),
            }
            tried.push(broker.master.clone());
        }
        last
    }
}

fn unanswered(request: &Command, broker: &Broker, error: &io::Error) -> Command {
    request.refuse(
        reply::UNAVAILABLE,
        format!("{} of {} does not answer: {error}", broker.name, broker.cluster),
    )
}
