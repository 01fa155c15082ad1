//! The commands that start, advance and end operations on brokers.

use std::collections::{BTreeMap, BTreeSet};

use super::assessment::Assessment;
use super::discovery::Discovery;
use super::operation_spec::OperationSpec;
use super::registry::{BrokerRegistry, BrokerStage, Operation, OperationKind, RegisteredBroker};
use crate::base::{BrokerName, ClusterName, Revision, limits, list, short_list};
use crate::history::Journal;

/// A change to a RocketMQ cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScaleCommand {
    /// The cluster.
    pub cluster: ClusterName,
    /// The change.
    pub step: ScaleStep,
}

/// The change that a [`ScaleCommand`] makes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ScaleStep {
    /// Updates the registry from what the name servers list.
    RecordDiscovery(Discovery),
    /// Adds the first list to [`BrokerRegistry::known_objects`], and removes the second.
    UpdateKnown(Vec<String>, Vec<String>),
    /// Starts an operation. Repeating a drain that is under way adds waivers or a deadline to it.
    Begin(BrokerName, OperationSpec, Assessment),
    /// Cancels an operation. If the flag is set, a relocated broker is opened even though its data is incomplete.
    Cancel(BrokerName, bool),
    /// Retires a broker.
    Retire {
        /// The broker.
        broker: BrokerName,
        /// The end of the broker's commit log, or `None` if the broker does not answer.
        log_end: Option<u64>,
        /// Whether to give up whatever the broker holds if it does not answer.
        discard: bool,
    },
    /// Moves a broker to its next stage.
    Advance {
        /// The broker.
        broker: BrokerName,
        /// The revision at which the current stage began. The command does nothing if another stage has begun since.
        since: Revision,
        /// The next stage.
        to: BrokerStage,
        /// The marks to store in [`Operation::marks`].
        marks: BTreeMap<String, u64>,
        /// Descriptions of what the broker still holds and the drain gives up.
        given_up: Vec<String>,
    },
}

impl ScaleCommand {
    /// Returns the command without what the proposing node read from the brokers.
    pub(crate) fn as_requested(&self) -> Self {
        let mut command = self.clone();
        match &mut command.step {
            ScaleStep::Begin(_, _, assessment) => *assessment = Assessment::default(),
            ScaleStep::Retire { log_end, .. } => *log_end = None,
            _ => {}
        }
        command
    }
}

/// A change to one broker. It is made on a copy of the registry, so a refusal changes nothing.
pub(crate) struct BrokerEdit<'a> {
    registry: BrokerRegistry,
    name: BrokerName,
    broker: RegisteredBroker,
    journal: &'a Journal,
    /// The lines for the history. Each is shown after the broker's name.
    history: Vec<String>,
    warnings: Vec<String>,
}

impl<'a> BrokerEdit<'a> {
    pub(crate) fn new(
        registry: BrokerRegistry,
        name: BrokerName,
        broker: RegisteredBroker,
        journal: &'a Journal,
    ) -> Self {
        Self { registry, name, broker, journal, history: Vec::new(), warnings: Vec::new() }
    }

    /// Returns the changed registry, the lines for the history, and the warnings for the operator.
    pub(crate) fn finish(mut self) -> (BrokerRegistry, Vec<String>, Vec<String>) {
        self.registry.brokers.insert(self.name, self.broker);
        (self.registry, self.history, self.warnings)
    }

    fn enter(&mut self, stage: BrokerStage, line: String) {
        (self.broker.stage, self.broker.since) = (stage, self.journal.revision);
        self.broker
            .operation
            .take_if(|_| matches!(stage, BrokerStage::Serving | BrokerStage::Closed));
        self.history.push(line);
    }

    pub(crate) fn begin(
        &mut self,
        spec: OperationSpec,
        assessment: Assessment,
    ) -> Result<(), String> {
        let (kind, stage) = (spec.kind, self.broker.stage);
        let refuse = |why: String| match kind {
            OperationKind::Add => format!("added: {why}"),
            OperationKind::Drain => format!("drained: {why}"),
            OperationKind::Relocate => format!("relocated: {why}"),
        };
        match &self.broker.operation {
            Some(operation)
                if operation.kind == kind
                    && !operation.cancelled
                    && stage != BrokerStage::Retired =>
            {
                return self.amend(spec).map_err(refuse);
            }
            Some(_) => return Err(refuse(format!("it is {stage}"))),
            None if assessment.since != self.broker.since => {
                return Err(refuse("it has just changed; try again".into()));
            }
            None => assessment.obstacle.clone().map_or(Ok(()), |why| Err(refuse(why)))?,
        }
        if kind == OperationKind::Add && stage == BrokerStage::Serving {
            return Err(refuse("it takes writes already".into()));
        }
        self.check_other_writers(&spec, &assessment).map_err(refuse)?;
        let successor = if kind == OperationKind::Add {
            None
        } else {
            self.choose_successor(&spec, &assessment).map_err(refuse)?
        };
        if !assessment.ordered.is_empty() {
            let effect = if kind == OperationKind::Add {
                "it gets no ordered topic unless that is named"
            } else {
                "the proxy holds each key's sends until its queue here has been read, for these ordered topics"
            };
            self.warnings.push(format!("{effect}: {}", short_list(&assessment.ordered)));
        }
        let sends = successor
            .as_ref()
            .map(|to| format!("; plain sends that name it go to {to}"))
            .unwrap_or_default();
        self.broker.operation = Some(Operation {
            kind,
            attribution: self.journal.attribution.clone(),
            original_settings: assessment.write_settings,
            old_address: self.broker.master.clone(),
            successor,
            topics: spec.topics.clone(),

            waivers: BTreeSet::new(),
            discard_at: None,
            marks: BTreeMap::new(),
            given_up: Vec::new(),
            cancelled: false,
        });
        match kind {
            OperationKind::Add => self.enter(BrokerStage::Copying, "is being added".into()),
            OperationKind::Drain => {
                self.enter(BrokerStage::Closing, format!("is being drained{sends}"))
            }
            OperationKind::Relocate => {
                self.enter(BrokerStage::Closing, format!("is being relocated{sends}"))
            }
        }
        self.amend(spec).map_err(refuse)?;
        self.pass_on_successor();
        Ok(())
    }

    /// Refuses to close the last broker that accepts a topic's writes, unless the operation is a forced relocation.
    fn check_other_writers(
        &mut self,
        spec: &OperationSpec,
        assessment: &Assessment,
    ) -> Result<(), String> {
        let closes = spec.kind != OperationKind::Add && self.broker.stage == BrokerStage::Serving;
        let Some(topics) =
            assessment.topics_without_other_writer(&self.registry).filter(|_| closes)
        else {
            return Ok(());
        };
        let remedy = match spec.kind {
            OperationKind::Relocate if spec.force => {
                self.warnings.push(format!("nothing can be sent to {topics} while it moves"));
                return Ok(());
            }
            OperationKind::Relocate => "use --force to stop sends to those topics while it moves",
            _ => "create those topics on another broker first",
        };
        Err(format!("it is the last writable broker of {topics}; {remedy}"))
    }

    fn choose_successor(
        &self,
        spec: &OperationSpec,
        assessment: &Assessment,
    ) -> Result<Option<BrokerName>, String> {
        let mut candidates =
            assessment.successors.iter().filter(|other| self.registry.is_serving(other));
        match &spec.successor {
            Some(named) => candidates
                .find(|other| *other == named)
                .cloned()
                .map(Some)
                .ok_or_else(|| format!("{named} is not another broker that takes writes")),
            None => match candidates.next() {
                None if spec.kind == OperationKind::Drain => {
                    Err("no other broker takes writes".into())
                }
                best => Ok(best.cloned()),
            },
        }
    }

    /// If this broker is leaving for good, makes its successor the successor of every broker that pointed to it.
    fn pass_on_successor(&mut self) {
        let Some(operation) = self
            .broker
            .operation
            .as_ref()
            .filter(|operation| operation.kind == OperationKind::Drain)
        else {
            return;
        };
        let operations =
            self.registry.brokers.values_mut().filter_map(|other| other.operation.as_mut());
        for other in operations.filter(|other| other.successor.as_ref() == Some(&self.name)) {
            other.successor.clone_from(&operation.successor);
        }
    }

    fn amend(&mut self, spec: OperationSpec) -> Result<(), String> {
        let Some(operation) = &mut self.broker.operation else { return Ok(()) };
        if spec.successor.is_some() && spec.successor != operation.successor
            || !spec.topics.is_empty() && spec.topics != operation.topics
        {
            return Err("the operation is under way with a different successor or other topics; cancel it first".into());
        }
        let new: Vec<String> = spec.waivers.difference(&operation.waivers).cloned().collect();
        if operation.waivers.len() + new.len() > limits::WAIVERS {
            return Err(format!("the limit is {} waivers", limits::WAIVERS));
        }
        self.history.extend((!new.is_empty()).then(|| format!("has the waiver {}", list(&new))));
        operation.waivers.extend(new);
        if let Some(at) = spec.discard_after.map(|after| self.journal.attribution.at.plus(after)) {
            operation.discard_at = Some(at);
            self.history.push(format!("is to discard what is left at {at}"));
        }
        Ok(())
    }

    pub(crate) fn cancel(&mut self, force: bool) -> Result<(), String> {
        let stage = self.broker.stage;
        let operation = self
            .broker
            .operation
            .as_mut()
            .filter(|_| stage != BrokerStage::Retired)
            .ok_or(format!("is {stage}, so there is nothing to cancel"))?;
        let was_cancelled = std::mem::replace(&mut operation.cancelled, true);
        match stage {
            BrokerStage::Opening if was_cancelled => {}
            BrokerStage::Opening => {
                return Err("is being opened, so it is too late to cancel".into());
            }
            // The broker may have topics without their offsets, so it is not safe to open.
            BrokerStage::Copying => {
                self.enter(BrokerStage::Closed, "is not added, and stays closed".into())
            }
            BrokerStage::Moving if force => {
                self.enter(BrokerStage::Opening, "is opened by force, whole or not".into())
            }
            BrokerStage::Moving => self.history.extend(
                (!was_cancelled)
                    .then(|| "is opened once it is whole, at either address".to_owned()),
            ),
            _ => self.enter(BrokerStage::Opening, "gets its former permissions back".into()),
        }
        Ok(())
    }

    pub(crate) fn retire(&mut self, log_end: Option<u64>, discard: bool) -> Result<(), String> {
        let is_outdated = self
            .broker
            .operation
            .as_ref()
            .zip(log_end)
            .is_some_and(|(operation, end)| operation.is_outdated(end));
        match (self.broker.stage, log_end) {
            (BrokerStage::Retired, _) => return Ok(()),
            (BrokerStage::Drained, None) => self
                .history
                .push("does not answer, and is taken to be as it was when drained".into()),
            (BrokerStage::Drained, _) if !is_outdated => {}
            (BrokerStage::Drained, _) => {
                return Err(
                    "has been written to since it was drained; wait until it is drained again"
                        .into(),
                );
            }
            (_, None) if discard => {
                let serving = self
                    .registry
                    .brokers
                    .keys()
                    .find(|other| **other != self.name && self.registry.is_serving(other));
                let (attribution, old_address) =
                    (self.journal.attribution.clone(), self.broker.master.clone());
                let (original_settings, topics, waivers, marks) = Default::default();
                let given_up = vec!["whatever it holds".to_owned()];
                let before = self
                    .broker
                    .operation
                    .take()
                    .filter(|operation| operation.kind == OperationKind::Drain);
                let new = Operation {
                    kind: OperationKind::Drain,
                    attribution,
                    original_settings,
                    old_address,
                    successor: serving.cloned(),
                    topics,
                    waivers,
                    discard_at: None,
                    marks,
                    given_up: Vec::new(),
                    cancelled: false,
                };
                self.broker.operation = Some(Operation { given_up, ..before.unwrap_or(new) });
                self.pass_on_successor();
                self.history.push("does not answer, and whatever it holds is given up".into());
            }
            (stage, None) => {
                return Err(format!(
                    "is {stage} and does not answer; use --discard to give up whatever it holds"
                ));
            }
            (stage, _) => return Err(format!("is {stage}; drain it first")),
        }
        self.enter(
            BrokerStage::Retired,
            "is retired; its servers can be stopped, and its name must not be used again".into(),
        );
        Ok(())
    }

    pub(crate) fn advance(
        &mut self,
        since: Revision,
        to: BrokerStage,
        marks: BTreeMap<String, u64>,
        mut given_up: Vec<String>,
    ) {
        let is_current = self.broker.since == since;
        let Some(operation) = self.broker.operation.as_mut().filter(|_| is_current) else { return };
        let line = match to {
            BrokerStage::Drained if !given_up.is_empty() => {
                format!("is drained; given up: {}", list(given_up.iter().take(limits::PROBLEMS)))
            }
            BrokerStage::Draining if self.broker.stage == BrokerStage::Drained => {
                "has been written to, and is draining again".into()
            }
            BrokerStage::Moving => format!(
                "is fenced and its offsets are recorded; it can be moved from {}",
                operation.old_address
            ),
            BrokerStage::Opening if operation.kind == OperationKind::Relocate => {
                format!("is whole at {}", self.broker.master)
            }
            to => format!("is {to}"),
        };
        given_up.truncate(limits::WAIVERS);
        (operation.marks, operation.given_up) = (marks, given_up);
        self.enter(to, line);
    }
}
