//! Converts protected queues, the state of their copies, and the commands that change it.

use std::collections::BTreeMap;

use tandem_core::base::ClusterName;
use tandem_core::failover::{Directions, WeightedDirections};
use tandem_core::fleet::{
    Copies, CopyStep, Doubt, Outage, ProtectedQueue, Protection, QueueCheck, Recovery,
    RecoveryProgress, RecoveryStage, Resolution,
};
use tandem_core::objects::{Key, Kind};
use tandem_core::spec::{CopyMode, DEFAULT_COPY_BYTES, ProtectRule};
use tandem_proto::v1 as api;

use crate::primitives::{wire_string_enum, wire_struct};
use crate::store::copy_order::{self, Step};
use crate::{Wire, WireError, required, store, vhost_or_default};

wire_string_enum!(Outage, "an outage");
wire_string_enum!(Doubt, "a doubt");
wire_string_enum!(QueueCheck, "a queue's check");
wire_string_enum!(RecoveryStage, "a recovery's stage");

wire_struct!(
    ProtectedQueue as store::ProtectedQueue:
    copy, max_bytes, exchanges, max_length, max_length_bytes, has_ttl, is_quorum, is_unreplicated
);
wire_struct!(
    Recovery as store::Recovery: since, was_wiped, recovered, removed, detail, is_over, is_cancelled; order
);
wire_struct!(RecoveryProgress as copy_order::Progress: since, recovered, removed, detail, finished; queue);
wire_struct!(Resolution as copy_order::Resolution: as_of, recovered; queue);

/// Only the keys of queues are stored in this form.
impl Wire for Key {
    type Form = store::QueueName;

    fn to_wire(&self) -> store::QueueName {
        store::QueueName { vhost: self.vhost.clone(), name: self.name.clone() }
    }

    fn from_wire(store::QueueName { vhost, name }: store::QueueName) -> Result<Self, WireError> {
        Ok(Self { kind: Kind::Queue, vhost, name })
    }
}

impl Wire for ProtectRule {
    type Form = api::ProtectRule;

    fn to_wire(&self) -> api::ProtectRule {
        let Self { queues, vhost, copy, max_bytes } = self.clone();
        api::ProtectRule { queues, vhost, copy: copy.to_wire(), max_bytes: Some(max_bytes) }
    }

    fn from_wire(form: api::ProtectRule) -> Result<Self, WireError> {
        Ok(Self {
            queues: form.queues,
            vhost: vhost_or_default(form.vhost),
            copy: Wire::from_wire(form.copy)?,
            max_bytes: form.max_bytes.unwrap_or(DEFAULT_COPY_BYTES),
        })
    }
}

pub(crate) fn words_to_wire<T: Wire<Form = String>>(
    all: &BTreeMap<Key, T>,
) -> Vec<store::QueueWord> {
    all.iter()
        .map(|(queue, it)| store::QueueWord { queue: Some(queue.to_wire()), word: it.to_wire() })
        .collect()
}

pub(crate) fn words_from_wire<T: Wire<Form = String>>(
    all: Vec<store::QueueWord>,
) -> Result<BTreeMap<Key, T>, WireError> {
    all.into_iter().map(|it| Ok((required(it.queue, "a queue")?, T::from_wire(it.word)?))).collect()
}

pub(crate) fn protection_to_wire(protection: &Protection) -> store::Protection {
    let entry = |(queue, it): (&Key, &ProtectedQueue)| store::protection::Entry {
        queue: Some(queue.to_wire()),
        settings: Some(it.to_wire()),
    };
    store::Protection { queues: protection.iter().map(entry).collect() }
}

pub(crate) fn protection_from_wire(form: store::Protection) -> Result<Protection, WireError> {
    let entries = form.queues.into_iter();
    entries
        .map(|it| {
            Ok((required(it.queue, "a queue")?, required(it.settings, "a queue's protection")?))
        })
        .collect()
}

impl Wire for Copies {
    type Form = store::Copies;

    fn to_wire(&self) -> store::Copies {
        store::Copies {
            outage: self.outage.to_wire(),
            is_wiped: self.is_wiped,
            stages: words_to_wire(&self.stages),
            doubts: words_to_wire(&self.doubts),
            doubted_at: self.doubted_at,
            gap: self.gap.clone(),
            gap_ended: self.gap_ended.to_wire(),
            recovery: self.recovery.to_wire(),
        }
    }

    fn from_wire(form: store::Copies) -> Result<Self, WireError> {
        Ok(Self {
            outage: Wire::from_wire(form.outage)?,
            is_wiped: form.is_wiped,
            stages: words_from_wire(form.stages)?,
            doubts: words_from_wire(form.doubts)?,
            doubted_at: form.doubted_at,
            gap: form.gap,
            gap_ended: Wire::from_wire(form.gap_ended)?,
            recovery: Wire::from_wire(form.recovery)?,
        })
    }
}

pub(crate) fn order_to_wire(cluster: &ClusterName, step: &CopyStep) -> store::CopyOrder {
    let step = match step {
        CopyStep::Recover => Step::Recover(true),
        CopyStep::RecoverAutomatically => Step::RecoverAutomatically(true),
        CopyStep::Cancel => Step::Cancel(true),
        CopyStep::Doubt => Step::Doubt(true),
        CopyStep::Progress(progress) => Step::Progress(progress.to_wire()),
        CopyStep::Resolve(resolution) => Step::Resolve(resolution.to_wire()),
        CopyStep::Gap(Some(cause)) => Step::BeginGap(cause.clone()),
        CopyStep::Gap(None) => Step::EndGap(true),
    };
    store::CopyOrder { cluster: cluster.to_string(), step: Some(step) }
}

pub(crate) fn step_from_wire(step: Option<Step>) -> Result<CopyStep, WireError> {
    Ok(match step.ok_or(WireError::Field("a step for copies"))? {
        Step::Recover(_) => CopyStep::Recover,
        Step::RecoverAutomatically(_) => CopyStep::RecoverAutomatically,
        Step::Cancel(_) => CopyStep::Cancel,
        Step::Doubt(_) => CopyStep::Doubt,
        Step::Progress(progress) => CopyStep::Progress(Wire::from_wire(progress)?),
        Step::Resolve(resolution) => CopyStep::Resolve(Wire::from_wire(resolution)?),
        Step::BeginGap(cause) => CopyStep::Gap(Some(cause)),
        Step::EndGap(_) => CopyStep::Gap(None),
    })
}

/// Returns what edges are told about the protected queues of a route on one pair, if it has any. A topic has only the
/// exchange of its own name, so the vhost's other queues are left out.
pub(crate) fn for_directions(
    directions: &Directions<'_>,
    on: &WeightedDirections<'_>,
) -> Option<api::Protection> {
    let (route, first) =
        (directions.route.name.as_str(), Key::new(Kind::Queue, &directions.route.vhost, ""));
    let queues = on.protection.range(&first..).take_while(|(queue, _)| queue.vhost == first.vhost);
    let mut all = api::Protection { pair: on.pair.to_string(), ..Default::default() };
    let mut exchanges = BTreeMap::<&String, CopyMode>::new();
    for (queue, protected) in
        queues.filter(|(_, it)| !directions.is_topic || it.exchanges.contains(route))
    {
        all.queues.insert(queue.name.clone(), protected.copy.to_wire());
        for name in protected.exchanges.iter().filter(|it| !directions.is_topic || *it == route) {
            exchanges
                .entry(name)
                .and_modify(|mode| *mode = protected.copy.max(*mode))
                .or_insert(protected.copy);
        }
        let held = on.copies.iter().filter(|(_, it)| it.stages.contains_key(queue));
        all.held.extend(held.map(|(name, _)| api::HeldQueue {
            cluster: name.to_string(),
            queue: queue.name.clone(),
        }));
    }
    all.exchanges =
        exchanges.into_iter().map(|(name, mode)| (name.clone(), mode.to_wire())).collect();
    (!all.queues.is_empty()).then_some(all)
}

/// Returns the latest recovery of a cluster whose copies are on `to`.
pub fn backlog_recovery(copies: &Copies, to: &ClusterName) -> Option<api::BacklogRecovery> {
    copies.recovery.as_ref().map(|recovery| api::BacklogRecovery {
        since: recovery.since,
        to: to.to_string(),
        order: Some(recovery.order.to_wire()),
        state: copies.recovery_state().to_owned(),
        recovered: recovery.recovered,
        removed: recovery.removed,
        repeated: recovery.repeated(),
        detail: recovery.detail.clone(),
    })
}
