//! The three-way merge of one object: decides from its two copies and its entry in the sync record what is to happen.
//!
//! A copy whose digest differs from the record's has been changed. If only one has, it wins. An absent object counts as
//! deleted only if nothing else explains its absence. Otherwise it was lost, and is restored.

use serde_json::Value;

use super::comparison::{Comparison, Copies};
use super::routing::binding_ends;
use super::survey::Survey;
use super::translation::is_classic;
use crate::fleet::{SyncEntry, SyncStage};
use crate::health::BrokerState;
use crate::objects::{Key, Kind};
use crate::spec::{BrokerSpec, Sync};

/// What is to happen to one object. A number is a cluster's index in the pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    /// The clusters agree.
    Agree,
    /// Copy the object to this cluster.
    Copy(usize),
    /// The same, because this cluster has lost the object or its latest edits.
    Restore(usize),
    /// The user has deleted the object from this cluster.
    DeletedFrom(usize),
    /// Make this cluster match the other, as an operator has ordered.
    Obey(usize),
    /// Leave both alone, until they agree or only one differs from the record.
    Conflict,
    /// Leave both alone, until they agree.
    Dispute,
    /// This pass cannot tell.
    Wait,
}

impl Comparison<'_> {
    /// Returns the index of the cluster that the object is waiting to be copied to, if it is.
    fn awaited_on(&self, copies: &Copies<'_>) -> Option<usize> {
        match &copies.before?.stage {
            SyncStage::Copying(to) | SyncStage::Lost(to) => {
                Some(usize::from(to == self.sides[1].name()))
            }
            _ => None,
        }
    }

    /// Whether nobody but Tandem has changed the cluster `i`'s copy since the clusters last agreed.
    pub(super) fn is_unchanged(&self, copies: &Copies<'_>, i: usize) -> bool {
        let (Some(before), digest @ 1..) = (copies.before, copies.digests[i]) else { return false };
        match self.awaited_on(copies) {
            Some(to) => to == i && before.digests.contains(&digest),
            None => before.digests[i] == digest,
        }
    }

    fn has_lost_marker(&self, key: &Key, i: usize) -> bool {
        let mut vhosts =
            self.input.vhosts.iter().filter(|it| key.vhost.is_empty() || **it == key.vhost);
        self.input.pair.sync == Sync::Full && !vhosts.all(|vhost| self.sides[i].has_marker(vhost))
    }

    fn has_been_away(&self, i: usize) -> bool {
        self.input.readiness.unchecked.contains_key(self.sides[i].name())
    }

    /// Whether the cluster `i`'s copy may be from a file of definitions, which a broker can load each time that it
    /// starts, and which has no stamp. The broker does so before it listens, and so while it still seems to be out.
    fn may_be_from_file(&self, key: &Key, i: usize) -> bool {
        let may_be_starting = is_login(key) && self.sides[i].cluster.has_broker_out();
        (self.has_been_away(i) || may_be_starting) && !self.has_been_away(1 - i)
    }

    /// Whether the cluster `i` was wiped, or has come back with an older state. What it has is then no edit.
    fn is_behind(&self, key: &Key, i: usize) -> bool {
        self.has_lost_marker(key, i)
            || self.input.has_gone_back(self.sides[i]) && self.has_been_away(i)
    }

    /// Decides on an object that at least one cluster has. `lacks_need` says whether an object that this one depends on
    /// is absent too, without having been deleted.
    pub(super) fn decide(&self, copies: &Copies<'_>, lacks_need: bool) -> Decision {
        if self.are_same(copies) {
            return Decision::Agree;
        }
        match (copies.before.map(|it| (&it.stage, it.digests)), copies.found) {
            // An order is for the copies that the operator saw.
            (Some((SyncStage::Ordered { to, .. }, digests)), _) if digests == copies.digests => {
                Decision::Obey(usize::from(to == self.sides[1].name()))
            }
            (Some((SyncStage::Ordered { .. } | SyncStage::Disputed, digests)), found) => {
                let is_wiped = |i: &usize| {
                    digests[*i] != 0 && found[*i].is_none() && self.is_behind(copies.key, *i)
                };
                (0..2).find(is_wiped).map_or(Decision::Dispute, Decision::Restore)
            }
            (_, [Some(one), Some(other)]) => self.decide_on_edit(copies, [one, other]),
            (_, [Some(settings), None]) => self.decide_on_absence(copies, settings, 1, lacks_need),
            (_, [None, Some(settings)]) => self.decide_on_absence(copies, settings, 0, lacks_need),
            (_, [None, None]) => Decision::Wait,
        }
    }

    fn decide_on_edit(&self, copies: &Copies<'_>, [one, other]: [&Value; 2]) -> Decision {
        let (key, merges) = (copies.key, self.input.merges());
        let recorded = copies.before.map_or([0; 2], |entry| entry.digests);
        let is_known = !recorded.contains(&0);
        // Limits may be sized for each cluster, and two hashes may be of one password.
        let is_limit = matches!(key.kind, Kind::VhostLimit | Kind::UserLimit);
        let may_differ = is_limit || key.kind == Kind::User && one["tags"] == other["tags"];
        let unchanged = [0, 1].map(|i| self.is_unchanged(copies, i));
        let behind = [0, 1].map(|i| self.is_behind(key, i));
        let to = match unchanged {
            [true, true] if may_differ => return Decision::Agree,
            _ if is_limit && recorded[0] != recorded[1] && self.awaited_on(copies).is_none() => {
                return Decision::Agree;
            }
            _ if merges && is_known && behind[0] != behind[1] => {
                return Decision::Restore(usize::from(behind[1]));
            }
            [true, false] => 0,
            [false, true] => 1,
            // Without a merge, a password is changed on both clusters by hand.
            [false, false] if may_differ && (is_limit || !is_known || !merges) => {
                return Decision::Agree;
            }
            _ => return Decision::Conflict,
        };
        let is_from_file = self.may_be_from_file(key, 1 - to) && self.awaited_on(copies).is_none();
        if !merges {
            if is_limit { Decision::Agree } else { Decision::Conflict }
        } else if behind[1 - to] || self.input.has_gone_back(self.sides[1 - to]) || is_from_file {
            // Old definitions were imported, and they may have been edited first.
            Decision::Dispute
        } else if self.has_been_away(to) || copies.before.is_some_and(is_lost) {
            Decision::Restore(to)
        } else {
            Decision::Copy(to)
        }
    }

    /// Decides on an object that is not in the record. It is new, or was deleted after a backup or a file was made.
    fn decide_on_new(&self, key: &Key, lacking: usize) -> Decision {
        let was_merged = self.input.last_stamp() > 0 && self.input.merges();
        // Publishers must not return to a cluster that may lack a binding.
        let is_copied_anyway = matches!(key.kind, Kind::Vhost | Kind::Exchange | Kind::Queue)
            || key.kind == Kind::Binding && self.has_been_away(lacking);
        if !is_copied_anyway && self.input.has_gone_back(self.sides[1 - lacking])
            || was_merged && is_login(key) && self.may_be_from_file(key, 1 - lacking)
        {
            Decision::Dispute
        } else if was_merged && self.has_been_away(lacking) {
            Decision::Restore(lacking)
        } else {
            Decision::Copy(lacking)
        }
    }

    fn decide_on_absence(
        &self,
        copies: &Copies<'_>,
        settings: &Value,
        lacking: usize,
        lacks_need: bool,
    ) -> Decision {
        let (key, holder, name) = (copies.key, self.sides[1 - lacking], self.sides[lacking].name());
        // An idle copy expires by itself, which is not a deletion by the user.
        let is_copy = copies.before.is_none_or(|it| it.origin.as_ref() == Some(holder.name()));
        let has_expired = is_copy && self.expires(copies, lacking);
        let is_deletion =
            !has_expired && !lacks_need && self.can_be_deletion(key, settings, lacking);
        let Some(before) = copies.before else { return self.decide_on_new(key, lacking) };
        let is_remade = matches!(key.kind, Kind::Exchange | Kind::Queue);
        match &before.stage {
            SyncStage::Copying(on) | SyncStage::Lost(on) if on == name => {
                match before.digests[lacking] != 0 && is_deletion && !is_remade {
                    true => Decision::Dispute,
                    false if is_lost(before) => Decision::Restore(lacking),
                    false => Decision::Copy(lacking),
                }
            }
            SyncStage::Deleted(on) | SyncStage::Held(on) if on == name => {
                Decision::DeletedFrom(lacking)
            }
            SyncStage::Deleted(_) | SyncStage::Held(_) => Decision::Copy(lacking),
            _ if self.sides[lacking].survey.may_be_incomplete && is_deletion => Decision::Wait,
            _ if self.is_unlisted(key, settings, lacking) => Decision::Wait,
            _ if is_deletion => Decision::DeletedFrom(lacking),
            _ => Decision::Restore(lacking),
        }
    }

    /// Whether the object that the cluster `lacking` lacks goes away by itself when it is not used.
    pub(super) fn expires(&self, copies: &Copies<'_>, lacking: usize) -> bool {
        copies.found[1 - lacking].is_some_and(|settings| settings["auto_delete"] == true)
            || self.sides[1 - lacking].survey.expiring_queues.contains(copies.key)
    }

    /// Whether only a deletion by the user can explain that the cluster `i` lacks the object.
    fn can_be_deletion(&self, key: &Key, settings: &Value, i: usize) -> bool {
        let (cluster, verdict) = (self.sides[i].cluster, self.sides[i].cluster.overall_verdict());
        let is_up = |broker: &BrokerSpec| {
            matches!(verdict.broker(&broker.name), BrokerState::Confirming | BrokerState::Blocked)
        };
        // A classic queue without mirrors vanishes with the broker that it lives on. The cluster that lacks the queue
        // does not say which policy it had, so take the name from the other.
        let (own, other) = (self.sides[i].survey, self.sides[1 - i].survey);
        let policy = other.policy_of(key).and_then(|(policy, _)| own.objects.get(policy));
        let is_mirrored = own.version < (4, 0)
            && policy.is_some_and(|it| it["definition"]["ha-mode"].is_string());
        let lost_broker =
            is_classic(settings) && !is_mirrored && !cluster.spec.brokers.iter().all(is_up);
        // An outage can take queues, exchanges and bindings. Other objects go only with the stamp.
        let is_routing = matches!(key.kind, Kind::Exchange | Kind::Queue | Kind::Binding);
        let lost_in_outage = self.has_been_away(i) && (is_routing || self.input.last_stamp() == 0);
        key.kind != Kind::Vhost
            && !lost_broker
            && !lost_in_outage
            && !self.has_lost_marker(key, i)
            && !self.input.has_gone_back(self.sides[i])
    }

    /// Whether this is a binding that RabbitMQ 3 leaves out of its list while the queue's broker is out.
    fn is_unlisted(&self, key: &Key, settings: &Value, i: usize) -> bool {
        let Survey { down_queues, unreplicated_queues, .. } = self.sides[i].survey;
        let queues =
            if self.sides[i].cluster.has_broker_out() { unreplicated_queues } else { down_queues };
        key.kind == Kind::Binding && queues.contains(&binding_ends(key, settings)[1])
    }
}

fn is_login(key: &Key) -> bool {
    matches!(key.kind, Kind::User | Kind::Permission | Kind::TopicPermission)
}

fn is_lost(entry: &SyncEntry) -> bool {
    matches!(entry.stage, SyncStage::Lost(_))
}
