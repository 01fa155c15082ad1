//! Keeps a temporary queue's binding on the far cluster from that cluster's exchange link.
//!
//! A link repeats each binding on the other cluster. If both links took the last binding off an
//! auto-delete exchange, each broker would wait for its own link to stop, and each link for the other
//! broker. Neither could declare an exchange for five minutes.

use amq_protocol::protocol::queue::AMQPMethod::{Bind, Unbind};
use amq_protocol::protocol::{AMQPClass, queue};
use amq_protocol::types::{AMQPValue, FieldTable};

use super::lanes::{Asker, Job};
use super::ops::Op;
use super::{LegId, Role, Session};

/// Makes it look like a binding that a link has made, and that has no hop left.
fn keep_local(arguments: &mut FieldTable) {
    let mut hop = FieldTable::default();
    hop.insert("hops".into(), AMQPValue::ShortInt(1));
    let path = AMQPValue::FieldArray(vec![AMQPValue::FieldTable(hop)].into());
    arguments.insert("x-bound-from".into(), path);
}

impl Session {
    /// Asks `leg` to make or undo a declaration.
    pub(super) fn ask_to_declare(&mut self, leg: LegId, asker: Asker, mut method: AMQPClass) {
        let Some(cluster) = self.legs.get(&leg).map(|leg| leg.cluster.clone()) else { return };
        match &mut method {
            AMQPClass::Queue(Bind(bind))
                if self.memory.are_temporary(bind.exchange.as_str(), bind.queue.as_str()) =>
            {
                let is_far = self.is_far_leg(leg);
                if *self.local_bindings.entry(cluster).or_insert(is_far) {
                    keep_local(&mut bind.arguments);
                }
            }
            // To undo what is not there does nothing.
            AMQPClass::Queue(Unbind(unbind)) if self.local_bindings.contains_key(&cluster) => {
                let mut local = unbind.clone();
                keep_local(&mut local.arguments);
                self.ask(leg, Job::Declare, Asker::Nobody, AMQPClass::Queue(Unbind(local)));
            }
            _ => {}
        }
        self.ask(leg, Job::Declare, asker, method);
    }

    /// A cluster that has come to be read needs its link to repeat the bindings, and the other not.
    pub(super) fn rebind(&mut self) {
        // One that is under way is not remembered yet.
        let is_binding = || self.channels.values().flat_map(|it| &it.op).any(Op::is_binding);
        if self.local_bindings.is_empty() || is_binding() {
            return;
        }
        for (cluster, is_local) in self.local_bindings.clone() {
            let Some((leg, _)) = self.leg(&cluster, Role::Consuming) else { continue };
            if self.is_far_leg(leg) == is_local || self.is_behind(leg) {
                continue;
            }
            self.local_bindings.insert(cluster.clone(), !is_local);
            for bind in self.memory.temporary_bindings(&cluster) {
                self.ask_to_declare(leg, Asker::Nobody, AMQPClass::Queue(Bind(bind.clone())));
                // The other site's clients may need the plain binding of a queue that they share.
                if !is_local && self.memory.is_exclusive(bind.queue.as_str()) {
                    let queue::Bind { queue, exchange, routing_key, arguments, .. } = bind;
                    let plain = queue::Unbind { queue, exchange, routing_key, arguments };
                    self.ask(leg, Job::Declare, Asker::Nobody, AMQPClass::Queue(Unbind(plain)));
                }
            }
        }
    }
}
