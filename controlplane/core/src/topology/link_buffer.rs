//! The exchange and the queue in which messages wait for an exchange link.

use super::survey::Survey;
use crate::objects::{Key, Kind, LINK, OWN_PREFIX, PLUGIN_PREFIX};

/// The exchange and the queue that the federation plugin creates for one exchange link. They are on the
/// upstream cluster, which the messages leave.
pub(super) struct LinkBuffer<'a> {
    /// The exchange that is linked.
    pub(super) source: Key,
    /// The cluster name of the downstream cluster, whose link reads the queue.
    pub(super) reader: &'a str,
    /// The plugin's exchange in front of the queue.
    pub(super) exchange: &'a Key,
    /// The queue in which messages wait for the link.
    pub(super) queue: Key,
    /// Whether the queue holds messages of the user's, or cannot be counted.
    pub(super) has_backlog: bool,
}

impl Survey {
    /// Returns the buffers of Tandem's links. The plugin names them `federation: SOURCE -> READER`.
    pub(super) fn link_buffers(&self) -> impl Iterator<Item = LinkBuffer<'_>> {
        self.link_exchanges.iter().filter_map(|exchange| {
            let name = [" A", " B"].iter().find_map(|end| exchange.name.strip_suffix(end));
            let name = name.unwrap_or(&exchange.name);
            let (source, reader) =
                name.strip_prefix(PLUGIN_PREFIX)?.strip_prefix(' ')?.rsplit_once(" -> ")?;
            let queue = Key::new(Kind::Queue, &exchange.vhost, name);
            let has_backlog = !source.starts_with(OWN_PREFIX)
                && self.link_queues.get(&queue).is_some_and(|queue| queue.messages != Some(0));
            let source = Key::new(Kind::Exchange, &exchange.vhost, source);
            Some(LinkBuffer { source, reader, exchange, queue, has_backlog })
        })
    }

    /// Whether one of Tandem's links is bringing messages to `object`.
    pub(super) fn is_fed(&self, object: &Key) -> bool {
        let mut links = self.links.iter();
        links.any(|link| link.object == *object && link.upstream == LINK && link.error.is_none())
    }
}
