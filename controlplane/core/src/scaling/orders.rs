//! The commands that start, advance and end operations on brokers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::{Assessment, Census, Goal, Member, Roll, Stage, Task};
use crate::command::Refusal;
use crate::event::{EventKind, Journal};
use crate::fleet::{ClusterKind, Problem};
use crate::limits;
use crate::names::{BrokerName, ClusterName};
use crate::state::State;
use crate::time::Revision;
use crate::words::{list, some};

/// What an operator asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wish {
    /// The operation.
    pub goal: Goal,
    /// See [`Task::successor`].
    pub successor: Option<BrokerName>,
    /// See [`Task::topics`].
    pub topics: Vec<String>,
    /// See [`Task::waivers`].
    pub waivers: BTreeSet<String>,
    /// See [`Task::discard_at`].
    pub discard_after: Option<Duration>,
    /// Relocate the last writable broker of a topic too.
    pub force: bool,
}

/// A change to a RocketMQ cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScaleOrder {
    /// The cluster.
    pub cluster: ClusterName,
    /// The change.
    pub step: ScaleStep,
}

/// See [`ScaleOrder`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ScaleStep {
    /// Takes in what the name servers list.
    Census(Census),
    /// Adds those to [`Roll::known`], and takes these out.
    Known(Vec<String>, Vec<String>),
    /// Starts an operation. To give a drain again adds waivers, or a deadline.
    Begin(BrokerName, Wish, Assessment),
    /// Undoes one. With force, a moved broker is opened though it is not whole.
    Cancel(BrokerName, bool),
    /// Retires a broker.
    Retire {
        /// The broker.
        broker: BrokerName,
        /// The end of its log, if it answers.
        log_end: Option<u64>,
        /// If it does not, give up whatever it holds.
        discard: bool,
    },
    /// Ends a stage.
    Advance {
        /// The broker.
        broker: BrokerName,
        /// The revision at which it began. If another has begun, nothing happens.
        since: Revision,
        /// The next.
        to: Stage,
        /// See [`Task::marks`].
        marks: BTreeMap<String, u64>,
        /// See [`Task::given_up`].
        given_up: Vec<String>,
    },
}

impl ScaleOrder {
    /// Without what the proposing node has read from the brokers.
    pub(crate) fn as_asked(&self) -> Self {
        let mut order = self.clone();
        match &mut order.step {
            ScaleStep::Begin(_, _, assessment) => *assessment = Assessment::default(),
            ScaleStep::Retire { log_end, .. } => *log_end = None,
            _ => {}
        }
        order
    }
}

/// One broker's change, on a copy of the roll.
struct Edit<'a> {
    roll: Roll,
    name: BrokerName,
    member: Member,
    journal: &'a Journal,
    /// For the history, each after the broker's name.
    news: Vec<String>,
    warnings: Vec<String>,
}

impl State {
    /// Finds a broker of a RocketMQ cluster.
    pub fn member(&self, cluster: &str, broker: &str) -> Result<(&BrokerName, &Member), Refusal> {
        let found = self.cluster(cluster)?;
        if found.spec.kind != ClusterKind::Rocketmq {
            return Err(Refusal::Unsafe(format!("{cluster} is not a RocketMQ cluster")));
        }
        let members = &found.roll.members;
        members.get_key_value(broker).ok_or_else(|| {
            Refusal::NotFound(format!(
                "the name servers of {cluster} have listed no broker {broker:?}, but {}",
                list(members.keys())
            ))
        })
    }

    pub(crate) fn scale(
        &mut self,
        ScaleOrder { cluster, step }: ScaleOrder,
        journal: &mut Journal,
    ) -> Result<Vec<Problem>, Refusal> {
        match step {
            ScaleStep::Census(census) => {
                self.take_census(&cluster, &census, journal);
                self.name_brokers();
                Ok(Vec::new())
            }
            ScaleStep::Known(added, removed) => {
                if let Some(cluster) = self.clusters.get_mut(&cluster) {
                    let known = &mut Arc::make_mut(&mut cluster.roll).known;
                    removed.iter().for_each(|name| _ = known.remove(name));
                    known.extend(added);
                }
                Ok(Vec::new())
            }
            ScaleStep::Begin(broker, wish, found) => {
                self.edit_member(&cluster, broker, journal, |edit| {
                    edit.begin(wish, found).map_err(|why| format!("cannot be {why}"))
                })
            }
            ScaleStep::Cancel(broker, force) => {
                self.edit_member(&cluster, broker, journal, |edit| edit.cancel(force))
            }
            ScaleStep::Retire { broker, log_end, discard } => {
                self.edit_member(&cluster, broker, journal, |edit| edit.retire(log_end, discard))
            }
            ScaleStep::Advance { broker, since, to, marks, given_up } => {
                self.edit_member(&cluster, broker, journal, |edit| {
                    if edit.member.since == since {
                        edit.advance(to, marks, given_up);
                    }
                    Ok(())
                })
            }
        }
    }

    fn edit_member(
        &mut self,
        cluster: &ClusterName,
        name: BrokerName,
        journal: &mut Journal,
        change: impl FnOnce(&mut Edit<'_>) -> Result<(), String>,
    ) -> Result<Vec<Problem>, Refusal> {
        let member = self.member(cluster.as_str(), name.as_str())?.1.clone();
        let roll = Roll::clone(&self.cluster(cluster.as_str())?.roll);
        let mut edit = Edit { roll, name, member, journal, news: Vec::new(), warnings: Vec::new() };
        change(&mut edit)
            .map_err(|why| Refusal::Unsafe(format!("{} of {cluster} {why}", edit.name)))?;
        let Edit { mut roll, name, member, news, warnings, .. } = edit;
        for what in news {
            journal.record_order(
                EventKind::Broker,
                self.about(cluster, None),
                format!("{name} of {cluster} {what}"),
            );
        }
        roll.members.insert(name, member);
        self.clusters.entry(cluster.clone()).and_modify(|cluster| cluster.roll = Arc::new(roll));
        Ok(warnings.into_iter().map(|message| Problem::new("", message)).collect())
    }
}

impl Edit<'_> {
    fn enter(&mut self, stage: Stage, news: String) {
        (self.member.stage, self.member.since) = (stage, self.journal.revision);
        self.member.task.take_if(|_| matches!(stage, Stage::Serving | Stage::Closed));
        self.news.push(news);
    }

    fn begin(&mut self, wish: Wish, found: Assessment) -> Result<(), String> {
        let (goal, stage) = (wish.goal, self.member.stage);
        let refuse = |why: String| match goal {
            Goal::Add => format!("added: {why}"),
            Goal::Drain => format!("drained: {why}"),
            Goal::Relocate => format!("relocated: {why}"),
        };
        match &self.member.task {
            Some(task) if task.goal == goal && !task.cancelled && stage != Stage::Retired => {
                return self.amend(wish).map_err(refuse);
            }
            Some(_) => return Err(refuse(format!("it is {stage}"))),
            None if found.since != self.member.since => {
                return Err(refuse("it has just changed; try again".into()));
            }
            None => found.obstacle.clone().map_or(Ok(()), |why| Err(refuse(why)))?,
        }
        if goal == Goal::Add && stage == Stage::Serving {
            return Err(refuse("it takes writes already".into()));
        }
        if let Some(topics) = found
            .last_writer_of(&self.roll)
            .filter(|_| goal != Goal::Add && stage == Stage::Serving)
        {
            match goal {
                Goal::Relocate if wish.force => {
                    self.warnings.push(format!("nothing can be sent to {topics} while it moves"))
                }
                Goal::Relocate => {
                    return Err(refuse(format!(
                        "it is the last writable broker of {topics}; use --force to stop those while it moves"
                    )));
                }
                _ => {
                    return Err(refuse(format!(
                        "it is the last writable broker of {topics}; create those on another first"
                    )));
                }
            }
        }
        let successor =
            if goal == Goal::Add { None } else { self.choose(&wish, &found).map_err(refuse)? };
        if !found.ordered.is_empty() {
            let effect = if goal == Goal::Add {
                "it gets no ordered topic unless that is named"
            } else {
                "keys move to other queues while their older messages wait here, unless the producers of its ordered topics are paused"
            };
            self.warnings.push(format!("{effect}: {}", some(&found.ordered)));
        }
        let sends = successor
            .as_ref()
            .map(|to| format!("; plain sends that name it go to {to}"))
            .unwrap_or_default();
        self.member.task = Some(Task {
            goal,
            order: self.journal.order.clone(),
            former: found.gates,
            old_address: self.member.master.clone(),
            successor,
            topics: wish.topics.clone(),

            waivers: BTreeSet::new(),
            discard_at: None,
            marks: BTreeMap::new(),
            given_up: Vec::new(),
            cancelled: false,
        });
        match goal {
            Goal::Add => self.enter(Stage::Copying, "is being added".into()),
            Goal::Drain => self.enter(Stage::Closing, format!("is being drained{sends}")),
            Goal::Relocate => self.enter(Stage::Closing, format!("is being relocated{sends}")),
        }
        self.amend(wish).map_err(refuse)?;
        self.hand_on();
        Ok(())
    }

    fn choose(&self, wish: &Wish, found: &Assessment) -> Result<Option<BrokerName>, String> {
        let mut fit = found.successors.iter().filter(|other| self.roll.is_serving(other));
        match &wish.successor {
            Some(named) => fit
                .find(|other| *other == named)
                .cloned()
                .map(Some)
                .ok_or_else(|| format!("{named} is not another broker that takes writes")),
            None => match fit.next() {
                None if wish.goal == Goal::Drain => Err("no other broker takes writes".into()),
                best => Ok(best.cloned()),
            },
        }
    }

    /// A successor that leaves for good passes its predecessors on.
    fn hand_on(&mut self) {
        let Some(task) = self.member.task.as_ref().filter(|task| task.goal == Goal::Drain) else {
            return;
        };
        let tasks = self.roll.members.values_mut().filter_map(|other| other.task.as_mut());
        for other in tasks.filter(|other| other.successor.as_ref() == Some(&self.name)) {
            other.successor.clone_from(&task.successor);
        }
    }

    fn amend(&mut self, wish: Wish) -> Result<(), String> {
        let Some(task) = &mut self.member.task else { return Ok(()) };
        if wish.successor.is_some() && wish.successor != task.successor
            || !wish.topics.is_empty() && wish.topics != task.topics
        {
            return Err("it is under way on other terms; cancel that first".into());
        }
        let new: Vec<String> = wish.waivers.difference(&task.waivers).cloned().collect();
        if task.waivers.len() + new.len() > limits::WAIVERS {
            return Err(format!("the limit is {} waivers", limits::WAIVERS));
        }
        self.news
            .extend((!new.is_empty()).then(|| format!("need not be emptied of {}", list(&new))));
        task.waivers.extend(new);
        if let Some(at) = wish.discard_after.map(|after| self.journal.order.at.plus(after)) {
            task.discard_at = Some(at);
            self.news.push(format!("is to discard what is left at {at}"));
        }
        Ok(())
    }

    fn cancel(&mut self, force: bool) -> Result<(), String> {
        let stage = self.member.stage;
        let task = self
            .member
            .task
            .as_mut()
            .filter(|_| stage != Stage::Retired)
            .ok_or(format!("is {stage}, so there is nothing to cancel"))?;
        let was_cancelled = std::mem::replace(&mut task.cancelled, true);
        match stage {
            Stage::Opening if was_cancelled => {}
            Stage::Opening => return Err("is being opened, so it is too late to cancel".into()),
            // It may have topics without their offsets.
            Stage::Copying => self.enter(Stage::Closed, "is not added, and stays closed".into()),
            Stage::Moving if force => {
                self.enter(Stage::Opening, "is opened by force, whole or not".into())
            }
            Stage::Moving => self.news.extend(
                (!was_cancelled)
                    .then(|| "is opened once it is whole, at either address".to_owned()),
            ),
            _ => self.enter(Stage::Opening, "gets its former permissions back".into()),
        }
        Ok(())
    }

    fn retire(&mut self, log_end: Option<u64>, discard: bool) -> Result<(), String> {
        let is_outdated =
            self.member.task.as_ref().zip(log_end).is_some_and(|(task, end)| task.is_outdated(end));
        match (self.member.stage, log_end) {
            (Stage::Retired, _) => return Ok(()),
            (Stage::Drained, None) => {
                self.news.push("does not answer, and is taken to be as it was when drained".into())
            }
            (Stage::Drained, _) if !is_outdated => {}
            (Stage::Drained, _) => {
                return Err(
                    "has been written to since it was drained; wait until it is drained again"
                        .into(),
                );
            }
            (_, None) if discard => {
                let serving = self
                    .roll
                    .members
                    .keys()
                    .find(|other| **other != self.name && self.roll.is_serving(other));
                let (order, old_address) = (self.journal.order.clone(), self.member.master.clone());
                let (former, topics, waivers, marks) = Default::default();
                let given_up = vec!["whatever it holds".to_owned()];
                let before = self.member.task.take().filter(|task| task.goal == Goal::Drain);
                let new = Task {
                    goal: Goal::Drain,
                    order,
                    former,
                    old_address,
                    successor: serving.cloned(),
                    topics,
                    waivers,
                    discard_at: None,
                    marks,
                    given_up: Vec::new(),
                    cancelled: false,
                };
                self.member.task = Some(Task { given_up, ..before.unwrap_or(new) });
                self.hand_on();
                self.news.push("does not answer, and whatever it holds is given up".into());
            }
            (stage, None) => {
                return Err(format!(
                    "is {stage} and does not answer; use --discard to give up whatever it holds"
                ));
            }
            (stage, _) => return Err(format!("is {stage}; drain it first")),
        }
        self.enter(
            Stage::Retired,
            "is retired; its servers can be stopped, and its name must not be used again".into(),
        );
        Ok(())
    }

    fn advance(&mut self, to: Stage, marks: BTreeMap<String, u64>, mut given_up: Vec<String>) {
        let Some(task) = &mut self.member.task else { return };
        let news = match to {
            Stage::Drained if !given_up.is_empty() => {
                format!("is drained; given up: {}", list(given_up.iter().take(limits::PROBLEMS)))
            }
            Stage::Draining if self.member.stage == Stage::Drained => {
                "has been written to, and is draining again".into()
            }
            Stage::Moving => format!(
                "is fenced and its offsets are recorded; it can be moved from {}",
                task.old_address
            ),
            Stage::Opening if task.goal == Goal::Relocate => {
                format!("is whole at {}", self.member.master)
            }
            to => format!("is {to}"),
        };
        given_up.truncate(limits::WAIVERS);
        (task.marks, task.given_up) = (marks, given_up);
        self.enter(to, news);
    }
}
