//! Lets a producer outlive its proxy.
//!
//! A client has one address for each broker, and asks for new ones only every 30 s. But it retries a failed send on a
//! broker of another name. So a route offers some of its writable queues under a second name, at a peer's address.

use tandem_names::{DEAD_LETTER_PREFIX, RETRY_PREFIX};
use tandem_remoting::{Queues, WRITE};

use super::broker_table::Route;

/// What follows a broker's alias in the name under which a peer serves it. `#` sorts before every character of a
/// broker's name, so the queues keep their places in a producer's list.
const PEER_SUFFIX: &str = "#2";
/// The topic whose route a producer uses for one that does not exist yet. It takes the number of read queues.
const DEFAULT_TOPIC: &str = "TBW102";

/// Whether `name` is one that [`share_with_peer`] has added.
pub fn is_peer_name(name: &str) -> bool {
    name.ends_with(PEER_SUFFIX)
}

pub(super) fn alias_of(name: &str) -> &str {
    name.strip_suffix(PEER_SUFFIX).unwrap_or(name)
}

/// Gives every second writable broker of `topic`'s route to a peer. Consumers' queues stay as they are.
///
/// A producer's list of queues keeps its order and its length. A single broker's queues are listed twice. Either way, a
/// key that is hashed modulo the length stays on its queue.
pub fn share_with_peer(topic: &str, route: &mut Route) {
    if [RETRY_PREFIX, DEAD_LETTER_PREFIX, DEFAULT_TOPIC].iter().any(|it| topic.starts_with(it)) {
        return;
    }
    let mut writable: Vec<_> =
        route.iter_mut().filter(|(_, queues)| queues.is_writable()).collect();
    let is_single = writable.len() == 1;
    let shared =
        writable.iter_mut().skip(usize::from(!is_single)).step_by(2).map(|(alias, queues)| {
            if !is_single {
                queues.perm &= !WRITE;
            }
            (format!("{alias}{PEER_SUFFIX}"), Queues::write_only(queues.write_queue_nums))
        });
    let shared: Vec<_> = shared.collect();
    route.extend(shared);
}
