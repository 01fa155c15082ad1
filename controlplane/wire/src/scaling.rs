//! Converts the registry of RocketMQ brokers, and the operations on them.

use tandem_core::failover::RegisteredBrokerView;
use tandem_core::scaling::{
    Assessment, BrokerRegistry, BrokerStage, DiscoveredBroker, Discovery, Operation, OperationKind,
    OperationSpec, RegisteredBroker, ScaleCommand, ScaleStep, TopicWriters, WriteSettings,
};
use tandem_proto::v1 as api;

use crate::primitives::{wire_string_enum, wire_struct};
use crate::store::scale_order::Step as Stored;
use crate::{Wire, WireError, name_or_empty, required, store};

wire_string_enum!(BrokerStage, "a broker's stage");
wire_string_enum!(OperationKind, "an operation's goal");

impl Wire for BrokerRegistry {
    type Form = store::Roll;

    fn to_wire(&self) -> store::Roll {
        let (members, known) = (self.brokers().to_wire(), self.known_objects().to_wire());
        store::Roll { members, trouble: self.problem().cloned(), known }
    }

    fn from_wire(store::Roll { members, trouble, known }: store::Roll) -> Result<Self, WireError> {
        Ok(Self::from_stored(Wire::from_wire(members)?, trouble, Wire::from_wire(known)?))
    }
}

wire_struct!(RegisteredBroker as store::Member: master, slaves, alias, ordered, ordered_queues, stage, since, operation = task);
wire_struct!(
    Operation as store::Task: kind = goal, old_address, successor, topics, waivers, discard_at, marks, given_up, cancelled;
    attribution = order, original_settings = former
);
wire_struct!(WriteSettings as store::Gates: permission, accepts_from);
wire_struct!(Discovery as store::Census: brokers = found, problem = trouble);
wire_struct!(DiscoveredBroker as store::Found: master, slaves, is_open, ordered, ordered_queues);
wire_struct!(OperationSpec as store::BrokerWish: kind = goal, successor, topics, waivers, discard_after, force);
wire_struct!(Assessment as store::Assessment: since, obstacle, ordered, other_writers = peers, successors; write_settings = gates);
wire_struct!(TopicWriters as store::Peers: brokers, topics);

/// Returns a RocketMQ broker in the form that is shown to edges and operators.
pub fn registered_broker_view(view: &RegisteredBrokerView) -> api::RocketmqBroker {
    api::RocketmqBroker {
        alias: view.alias.clone(),
        slaves: view.slaves.clone(),
        stage: view.stage.to_wire(),
        successor: name_or_empty(view.successor.as_ref()),
        ordered_topics: view.ordered.clone(),
        ordered_queues: view.ordered_queues.to_wire(),
    }
}

impl Wire for ScaleCommand {
    type Form = store::ScaleOrder;

    fn to_wire(&self) -> store::ScaleOrder {
        let step = match self.step.clone() {
            ScaleStep::RecordDiscovery(discovery) => Stored::Census(discovery.to_wire()),
            ScaleStep::UpdateKnown(added, removed) => {
                Stored::Known(store::Known { added, removed })
            }
            ScaleStep::Begin(broker, spec, assessment) => Stored::Begin(store::BeginTask {
                broker: broker.to_wire(),
                wish: Some(spec.to_wire()),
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
        let step = match form.step.ok_or(WireError::Field("a scaling command"))? {
            Stored::Census(discovery) => ScaleStep::RecordDiscovery(Wire::from_wire(discovery)?),
            Stored::Known(store::Known { added, removed }) => {
                ScaleStep::UpdateKnown(added, removed)
            }
            Stored::Begin(store::BeginTask { broker, wish, assessment }) => ScaleStep::Begin(
                broker.into(),
                required(wish, "an operation's spec")?,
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
