//! RocketMQ's brokers, and the operations on them.

use tandem_core::directions::MemberView;
use tandem_core::scaling::{
    Assessment, Census, Found, Gates, Goal, Member, Peers, Roll, ScaleOrder, ScaleStep, Stage,
    Task, Wish,
};
use tandem_proto::v1 as api;

use crate::plain::{wire_struct, wire_word};
use crate::store::scale_order::Step as Stored;
use crate::{Wire, WireError, name_or_empty, required, store};

wire_word!(Stage, "a broker's stage");
wire_word!(Goal, "an operation's goal");
wire_struct!(Roll as store::Roll: members, trouble, known);
wire_struct!(Member as store::Member: master, slaves, alias, ordered, stage, since, task);
wire_struct!(
    Task as store::Task: goal, old_address, successor, topics, waivers, discard_at, marks, given_up, cancelled;
    order, former
);
wire_struct!(Gates as store::Gates: permission, accepts_from);
wire_struct!(Census as store::Census: found, trouble);
wire_struct!(Found as store::Found: master, slaves, is_open, ordered);
wire_struct!(Wish as store::BrokerWish: goal, successor, topics, waivers, discard_after, force);
wire_struct!(Assessment as store::Assessment: since, obstacle, ordered, peers, successors; gates);
wire_struct!(Peers as store::Peers: brokers, topics);

/// A broker, as edges and people are told of it.
pub fn member_view(view: &MemberView) -> api::RocketmqBroker {
    api::RocketmqBroker {
        alias: view.alias.clone(),
        slaves: view.slaves.clone(),
        stage: view.stage.to_wire(),
        successor: name_or_empty(view.successor.as_ref()),
        ordered_topics: view.ordered.clone(),
    }
}

impl Wire for ScaleOrder {
    type Form = store::ScaleOrder;

    fn to_wire(&self) -> store::ScaleOrder {
        let step = match self.step.clone() {
            ScaleStep::Census(census) => Stored::Census(census.to_wire()),
            ScaleStep::Known(added, removed) => Stored::Known(store::Known { added, removed }),
            ScaleStep::Begin(broker, wish, assessment) => Stored::Begin(store::BeginTask {
                broker: broker.to_wire(),
                wish: Some(wish.to_wire()),
                assessment: Some(assessment.to_wire()),
            }),
            ScaleStep::Cancel(broker, force) => {
                Stored::Cancel(store::CancelTask { broker: broker.to_wire(), force })
            }
            ScaleStep::Retire { broker, log_end, discard } => {
                Stored::Retire(store::Retire { broker: broker.to_wire(), log_end, discard })
            }
            ScaleStep::Advance { broker, since, to, marks, given_up } => {
                Stored::Advance(store::AdvanceTask {
                    broker: broker.to_wire(),
                    since,
                    to: to.to_wire(),
                    marks,
                    given_up,
                })
            }
        };
        store::ScaleOrder { cluster: self.cluster.to_string(), step: Some(step) }
    }

    fn from_wire(form: store::ScaleOrder) -> Result<Self, WireError> {
        let step = match form.step.ok_or(WireError::Field("an order"))? {
            Stored::Census(census) => ScaleStep::Census(Wire::from_wire(census)?),
            Stored::Known(store::Known { added, removed }) => ScaleStep::Known(added, removed),
            Stored::Begin(store::BeginTask { broker, wish, assessment }) => ScaleStep::Begin(
                broker.into(),
                required(wish, "wish")?,
                required(assessment, "assessment")?,
            ),
            Stored::Cancel(store::CancelTask { broker, force }) => {
                ScaleStep::Cancel(broker.into(), force)
            }
            Stored::Retire(store::Retire { broker, log_end, discard }) => {
                ScaleStep::Retire { broker: broker.into(), log_end, discard }
            }
            Stored::Advance(store::AdvanceTask { broker, since, to, marks, given_up }) => {
                ScaleStep::Advance {
                    broker: broker.into(),
                    since,
                    to: Wire::from_wire(to)?,
                    marks,
                    given_up,
                }
            }
        };
        Ok(Self { cluster: form.cluster.into(), step })
    }
}
