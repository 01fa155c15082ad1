//! Translates a client's methods for a cluster on which classic queues are quorum queues.

use amq_protocol::protocol::{AMQPClass, queue};
use amq_protocol::types::AMQPValue;
use tandem_names::quorum::{RENAMED, TYPE, obstacle};

use crate::{Refusal, RouteTable};

fn text(value: &AMQPValue) -> Option<&str> {
    str::from_utf8(value.as_long_string()?.as_bytes()).ok()
}

fn word(word: &str) -> AMQPValue {
    AMQPValue::LongString(word.into())
}

/// Whether `method` declares a durable queue that the client takes to be a classic one.
pub(super) fn declares_classic_queue(method: &AMQPClass) -> bool {
    let AMQPClass::Queue(queue::AMQPMethod::Declare(it)) = method else { return false };
    let is_classic =
        it.arguments.inner().get(TYPE).is_none_or(|kind| text(kind) == Some("classic"));
    is_classic && it.durable && !(it.passive || it.exclusive || it.auto_delete)
}

/// Whether the cluster refuses a declaration because it has the queue with another type.
pub(super) fn is_about_type(refusal: &Refusal) -> bool {
    let is_about = |name: &str| refusal.text.contains(&format!("inequivalent arg '{name}'"));
    refusal.code == 406 && RENAMED.iter().any(|(name, _)| is_about(name))
}

/// Returns `method` as `cluster` must get it. With `stays_classic`, the cluster has the queue as a classic one already.
pub(super) fn for_cluster(
    routes: &RouteTable,
    cluster: &str,
    method: &AMQPClass,
    stays_classic: bool,
) -> AMQPClass {
    let mut translated = method.clone();
    if !routes.cluster(cluster).is_some_and(|it| it.makes_quorum_queues) {
        return translated;
    }
    match &mut translated {
        AMQPClass::Queue(queue::AMQPMethod::Declare(declare)) if declares_classic_queue(method) => {
            let mut all = declare.arguments.inner().clone();
            all.insert(TYPE.into(), word("classic"));
            if !stays_classic
                && all.iter().all(|(name, it)| obstacle(name.as_str(), text(it)).is_none())
            {
                for (own, renamed) in RENAMED {
                    if let Some(value) = all.remove(own) {
                        all.insert(renamed.into(), value);
                    }
                }
                all.insert(TYPE.into(), word("quorum"));
            }
            declare.arguments = all.into();
        }
        // A quorum queue answers these by closing the connection. The session has checked them itself.
        AMQPClass::Queue(queue::AMQPMethod::Delete(delete)) => {
            (delete.if_empty, delete.if_unused) = (false, false);
        }
        _ => {}
    }
    translated
}
