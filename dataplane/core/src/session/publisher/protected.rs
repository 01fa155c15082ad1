//! The publisher's part in protected queues: a message gets an id when it is sent, and a copy when it is confirmed.

use std::collections::BTreeMap;

use super::{ChannelUse, Publisher};
use crate::session::UpstreamId;
use crate::session::context::Context;
use crate::session::copier::{CopyOutcome, mode_of};
use crate::{CopyMode, Frame};

impl Publisher {
    /// Gives `frame` a new id if it may reach a protected queue. Returns false if the message must be refused instead.
    pub(super) fn put_id_on(
        &mut self,
        cx: &mut Context,
        upstream: UpstreamId,
        id: u64,
        frame: &mut Frame,
    ) -> bool {
        let message = self.outbox.messages.get_mut(&id).expect("it is being sent");
        message.protected_as = None;
        let Some(mode) = mode_of(&cx.routes, &cx.upstreams[upstream].cluster, frame) else {
            return true;
        };
        message.protected_as = self.copier.put_id_on(cx, upstream, frame);
        message.protected_as.is_some() || mode != CopyMode::Strict
    }

    /// Takes the next step for a message that `cluster` has confirmed.
    pub(super) fn copy_or_answer(
        &mut self,
        cx: &mut Context,
        id: u64,
        (pair, cluster): (&str, &str),
    ) {
        let message = &self.outbox.messages[&id];
        let copy = |own| self.copier.add_copy(cx, cluster, (id, own), &message.frame);
        if !message.protected_as.is_some_and(copy) {
            self.answer(cx, id, (pair, cluster), true);
        }
    }

    /// Lets the copier work, and answers for the messages that have waited for it.
    pub(super) fn advance_copier(&mut self, cx: &mut Context) {
        let first_unconfirmed = || {
            let mut firsts = BTreeMap::new();
            for own in self.channels.values() {
                if let ChannelUse::Messages { channel, .. } = own.used_for
                    && let Some(&id) = own.unconfirmed.values().next()
                {
                    firsts.entry(channel).and_modify(|it| *it = id.min(*it)).or_insert(id);
                }
            }
            firsts
        };
        for CopyOutcome { message, cluster, is_ack } in self.copier.advance(cx, first_unconfirmed) {
            // The message may have been dropped with its client channel.
            if self.outbox.messages.contains_key(&message) {
                let pair =
                    cx.routes.cluster(&cluster).map(|it| it.pair.clone()).unwrap_or_default();
                self.last_progress = cx.now;
                self.answer(cx, message, (&pair, &cluster), is_ack);
            }
        }
    }
}
