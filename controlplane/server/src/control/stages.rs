//! What the leader does for a RocketMQ broker in each stage of an operation.

use std::collections::BTreeMap;
use std::time::Duration;

use tandem_core::names::BrokerName;
use tandem_core::scaling::{
    Goal, Holdings, Inventories, Member, Pace, Remain, ScaleStep, Stage, Task,
};
use tandem_core::state::Cluster;
use tandem_core::time::{Revision, Tick};
use tandem_proto::v1 as api;
use tandem_rocketmq::{Broker, Trouble};
use tandem_wire::Wire;

use super::scaler::Lists;
use crate::clock;
use crate::node::Node;
use crate::rocketmq::others;

const REMAINS_SHOWN: usize = 1_000;

/// What is known of one operation.
#[derive(Default)]
pub(super) struct Memory {
    since: Revision,
    /// When the routes became as this stage wants them.
    routed: Option<Tick>,
    pace: Pace,
    progress: api::BrokerProgress,
}

/// What is waited for.
struct Wait(String);

impl From<Trouble> for Wait {
    fn from(trouble: Trouble) -> Self {
        Self(format!("the broker: {trouble}"))
    }
}

fn wait_for(what: Option<impl Into<String>>) -> Result<(), Wait> {
    what.map_or(Ok(()), |what| Err(Wait(what.into())))
}

pub(super) struct Errand<'a> {
    pub(super) node: &'a Node,
    pub(super) cluster: &'a Cluster,
    pub(super) name: &'a BrokerName,
    pub(super) member: &'a Member,
    pub(super) task: &'a Task,
    pub(super) lists: &'a Lists,
    pub(super) inventories: &'a Inventories,
}

impl Errand<'_> {
    /// Gives the entry that ends the stage, if it is over.
    pub(super) async fn work(
        &self,
        memory: &mut Memory,
    ) -> (Option<ScaleStep>, api::BrokerProgress) {
        if std::mem::replace(&mut memory.since, self.member.since) != self.member.since {
            memory.routed = None;
            memory.pace.begin_anew();
        }
        let step = self.stage(memory).await.unwrap_or_else(|Wait(what)| {
            memory.progress.waiting_for = what;
            None
        });
        (step, std::mem::take(&mut memory.progress))
    }

    fn advance(
        &self,
        to: Stage,
        marks: BTreeMap<String, u64>,
        given_up: Vec<String>,
    ) -> Option<ScaleStep> {
        Some(ScaleStep::Advance {
            broker: self.name.clone(),
            since: self.member.since,
            to,
            marks,
            given_up,
        })
    }

    fn on_to(&self, to: Stage) -> Option<ScaleStep> {
        self.advance(to, BTreeMap::new(), Vec::new())
    }

    async fn stage(&self, memory: &mut Memory) -> Result<Option<ScaleStep>, Wait> {
        let mut broker = self.node.open(self.cluster, self.name).await?;
        // In every round, since a broker that cannot write its file forgets them when it restarts.
        let gates = self.member.gates().unwrap_or(self.task.former);
        broker.set_gates(gates).await?;
        match self.member.stage {
            Stage::Closed | Stage::Serving | Stage::Retired => Ok(None),
            Stage::Opening => {
                Ok(self.on_to(if gates.is_open() { Stage::Serving } else { Stage::Closed }))
            }
            Stage::Copying => self.copy(&broker, memory).await,
            Stage::Closing => {
                let holdings = self.read(&broker, memory).await?.0;
                self.close(&holdings, memory).await?;
                broker.set_gates(gates.fenced()).await?;
                if self.task.goal == Goal::Drain {
                    return Ok(self.on_to(Stage::Draining));
                }
                Ok(self.advance(Stage::Moving, broker.holdings().await?.marks(), Vec::new()))
            }
            Stage::Draining => self.drain(&broker, memory).await,
            Stage::Drained => Ok(self
                .task
                .is_outdated(broker.log_end().await?)
                .then(|| self.on_to(Stage::Draining))
                .flatten()),
            Stage::Moving => self.verify(&broker).await,
        }
    }

    /// The other brokers say which groups there are, and so what must not be skipped or left.
    fn await_others(&self) -> Result<(), Wait> {
        let silent: Vec<&BrokerName> = self
            .cluster
            .brokers()
            .filter(|other| {
                self.cluster.roll.is_serving(other) && !self.inventories.contains_key(*other)
            })
            .collect();
        wait_for(
            (!silent.is_empty()).then(|| format!("an answer from {}", tandem_core::some(&silent))),
        )
    }

    fn await_clients(&self, memory: &mut Memory) -> Result<(), Wait> {
        let due = *memory.routed.get_or_insert(clock::tick()) + self.cluster.spec.route_refresh;
        let left =
            Duration::from_secs(due.saturating_sub(clock::tick()).as_secs_f64().ceil() as u64);
        memory.progress.estimate_ms =
            memory.progress.estimate_ms.map(|rest| rest.max(left.to_wire()));
        wait_for((!left.is_zero()).then_some("clients to learn the new routes"))
    }

    async fn copy(&self, broker: &Broker, memory: &mut Memory) -> Result<Option<ScaleStep>, Wait> {
        self.await_others()?;
        let steps = broker
            .inventory()
            .await?
            .needs_to_join(&others(self.inventories, self.name), &self.task.topics);
        self.node.provide(self.cluster, self.name, &steps).await?;
        // A consumer by broadcast keeps its own offsets, and starts at the end of a new queue.
        memory.progress.estimate_ms = Some(0);
        self.await_clients(memory)?;
        wait_for((!steps.is_empty()).then_some("what was created to be read back"))?;
        Ok(self.on_to(Stage::Opening))
    }

    async fn close(&self, holdings: &Holdings, memory: &mut Memory) -> Result<(), Wait> {
        self.equip_successor(holdings).await?;
        let answering =
            self.cluster.spec.name_servers.iter().zip(self.lists).filter(|(_, list)| list.is_ok());
        wait_for(answering.clone().next().is_none().then_some("a name server to answer"))?;
        // One topic tells, since a broker registers all of them at once.
        for ((address, _), topic) in answering.zip(
            holdings.inventory.writable_topics().take(1).collect::<Vec<_>>().into_iter().cycle(),
        ) {
            if tandem_rocketmq::offers_writes(address, topic, self.name).await != Ok(false) {
                memory.routed = None;
                return Err(Wait(format!("name server {address} to stop offering it")));
            }
        }
        self.await_clients(memory)
    }

    async fn equip_successor(&self, holdings: &Holdings) -> Result<(), Wait> {
        let Some((name, successor)) =
            self.task.successor.as_ref().and_then(|name| self.inventories.get_key_value(name))
        else {
            return Ok(());
        };
        let provided = self
            .node
            .provide(self.cluster, name, &successor.needs_to_succeed(&holdings.inventory))
            .await;
        provided.map_err(|trouble| Wait(format!("its successor {name}: {trouble}")))
    }

    /// Gives a reading, all that is left, and whether the broker is empty but for what is waived.
    async fn read(
        &self,
        broker: &Broker,
        memory: &mut Memory,
    ) -> Result<(Holdings, Vec<Remain>, bool), Wait> {
        let holdings = broker.holdings().await?;
        let remains = if self.task.goal == Goal::Drain {
            holdings.remains(&others(self.inventories, self.name))
        } else {
            Vec::new()
        };
        let mut awaited: Vec<Remain> =
            remains.iter().filter(|remain| !self.task.waives(remain)).cloned().collect();
        let is_empty = memory.pace.read(&holdings, &mut awaited, clock::tick());
        memory.progress.estimate_ms = memory.pace.estimate(&holdings, &awaited).to_wire();
        let shown = awaited.into_iter().take(REMAINS_SHOWN).map(
            |Remain { what, count, waiver, ends, .. }| api::Remain {
                what,
                count,
                waiver: waiver.unwrap_or_default(),
                needs_waiver: !ends,
            },
        );
        memory.progress.remains = shown.collect();
        Ok((holdings, remains, is_empty))
    }

    async fn drain(&self, broker: &Broker, memory: &mut Memory) -> Result<Option<ScaleStep>, Wait> {
        let (holdings, remains, is_empty) = self.read(broker, memory).await?;
        if self.task.discard_at.is_none_or(|at| clock::timestamp() < at) {
            self.equip_successor(&holdings).await?;
            self.await_others()?;
            wait_for((!is_empty).then_some("the broker to be empty"))?;
        }
        Ok(self.advance(
            Stage::Drained,
            holdings.log_mark(),
            remains.iter().map(Remain::to_string).collect(),
        ))
    }

    async fn verify(&self, broker: &Broker) -> Result<Option<ScaleStep>, Wait> {
        let (old, new) = (&self.task.old_address, &self.member.master);
        wait_for(
            (old == new && !self.task.cancelled)
                .then(|| format!("the broker to be moved from {old}")),
        )?;
        wait_for(
            broker
                .holdings_at(self.task.marked_at())
                .await?
                .shortfall(&self.task.marks)
                .map(|short| format!("the broker at {new} to be whole: {short}")),
        )?;
        if old != new {
            // One that takes connections and says nothing is frozen, and may wake.
            let is_gone = matches!(
                self.node.open_at(self.cluster, self.name, old).await,
                Err(Trouble::Stopped | Trouble::Unreachable | Trouble::Stranger(_))
            );
            wait_for((!is_gone).then(|| format!("the old copy at {old} to be stopped")))?;
        }
        let lists_it = |list: &BTreeMap<BrokerName, tandem_core::scaling::Found>| {
            list.get(self.name).is_some_and(|found| found.master.as_ref() == Some(new))
        };
        wait_for(
            (!self.lists.iter().flatten().all(lists_it))
                .then(|| format!("every name server to list {new}")),
        )?;
        Ok(self.on_to(Stage::Opening))
    }
}
