//! Keeps a temporary queue's binding on the far cluster from that cluster's exchange link.
//!
//! A link repeats each binding on the other cluster. If both links took the last binding off an
//! auto-delete exchange, each broker would wait for its own link to stop, and each link for the other
//! broker. Neither could declare an exchange for five minutes.

use amq_protocol::protocol::AMQPClass;
use amq_protocol::protocol::queue::AMQPMethod::{Bind, Unbind};
use amq_protocol::types::{AMQPValue, FieldTable};

use super::lanes::{Asker, Job};
use super::{LegId, Session};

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
        match &mut method {
            AMQPClass::Queue(Bind(bind))
                if self.is_far_leg(leg)
                    && self.memory.are_temporary(bind.exchange.as_str(), bind.queue.as_str()) =>
            {
                keep_local(&mut bind.arguments);
                self.has_local_bindings = true;
            }
            // Which cluster is far may have changed since. To undo what is not there does nothing.
            AMQPClass::Queue(Unbind(unbind)) if self.has_local_bindings => {
                let mut local = unbind.clone();
                keep_local(&mut local.arguments);
                self.ask(leg, Job::Declare, Asker::Nobody, AMQPClass::Queue(Unbind(local)));
            }
            _ => {}
        }
        self.ask(leg, Job::Declare, asker, method);
    }
}
