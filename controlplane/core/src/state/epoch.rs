//! Starts a new epoch, after a forced recovery or the restore of a backup.

use std::collections::BTreeSet;

use super::State;
use super::command::{LostNode, Restore};
use crate::base::Epoch;
use crate::history::markers::RESTORED;
use crate::history::{EventKind, Journal, Subject};
use crate::tokens::Revoked;

/// The names of a backup's tokens and keys that are not valid now, sorted by what a restore does to them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RestoredCredentials {
    /// The credentials that become valid again, because nothing shows that they were revoked.
    pub brought_back: Vec<String>,
    /// The credentials that stay revoked although they are in the backup.
    pub still_revoked: Vec<String>,
}

impl State {
    /// Returns the list of lost nodes without the one that the new node `name` replaces. That is the lost node with
    /// the same name, or else one in the new node's `site`. Returns `None` if the new node replaces none.
    pub fn lost_nodes_without(&self, name: &str, site: Option<&str>) -> Option<Vec<LostNode>> {
        let mut nodes = self.lost_nodes.clone();
        let named = nodes.iter().position(|node| node.name == name);
        nodes.remove(named.or_else(|| nodes.iter().position(|node| Some(&*node.site) == site))?);
        Some(nodes)
    }

    pub(super) fn begin_epoch(&mut self, epoch: Epoch, journal: &mut Journal) {
        // Each leader proposes this until it sees it applied.
        if epoch.number > self.epoch.number {
            journal.record_with_note(
                EventKind::ControlPlane,
                Subject::default(),
                format!("began epoch {}", epoch.number),
            );
            self.epoch = epoch;
            self.failover.begin_epoch(&self.fleet, journal);
        }
    }

    pub(super) fn restore(
        &mut self,
        Restore { epoch, state: mut backup, history }: Restore,
        journal: &mut Journal,
    ) {
        history.into_iter().for_each(|event| journal.push(event));
        let message =
            format!("{RESTORED} of epoch {}, revision {}", backup.epoch.number, backup.revision);
        // The proposing node has already removed revoked credentials, but more may have been revoked since.
        if self.fleet.is_upgraded() {
            (backup, _) = self.without_revoked(backup);
        }
        for pair in self.fleet.pairs().values() {
            self.failover.end_drill(&pair.spec, "a backup was restored", journal);
        }
        let Self { mut fleet, mut failover, mut apps, mut tokens, sealing, .. } = backup;
        fleet.rebase(&self.fleet, journal.revision);
        failover.prepare_restore(&fleet, journal);
        apps.rebase(&fleet, journal.revision);
        tokens.rebase(&self.tokens, &journal.attribution.by);
        (self.fleet, self.failover, self.apps, self.tokens) = (fleet, failover, apps, tokens);
        self.sealing = sealing;
        self.resets.clear();
        self.begin_epoch(epoch, journal);
        self.failover.pause_single_active_pairs(&self.fleet, journal.revision);
        journal.record_with_note(EventKind::ControlPlane, Subject::default(), message);
    }

    /// Returns `backup` without the tokens and secrets that were revoked or expired after it was taken. Also returns
    /// what a restore would do to each credential that is not valid now.
    pub fn without_revoked(&self, mut backup: Self) -> (Self, RestoredCredentials) {
        let revoked: BTreeSet<u64> = self.tokens.revoked().0.iter().copied().collect();
        // An equal epoch does not prove that the log is the same. Wiped nodes start again with the same epoch, but
        // their first tokens have a newer creation time.
        let is_same_log = self.epoch == backup.epoch
            && backup.tokens.iter().any(|old| {
                self.tokens.get(&old.spec.hash).is_some_and(|now| now.created == old.created)
            });
        // A later state of the same log once had every credential in the backup, so any that it lacks has ended.
        let is_later = is_same_log && self.revision >= backup.revision;
        let (mut credentials, mut ended) = (RestoredCredentials::default(), Revoked::default());
        let mut is_kept = |fingerprint: u64, name: String| {
            let has_ended = is_later || revoked.contains(&fingerprint);
            match has_ended {
                true => credentials.still_revoked.push(name),
                false => credentials.brought_back.push(name),
            }
            ended.0.extend(has_ended.then_some(fingerprint));
            !has_ended
        };
        backup.tokens.retain_unrevoked(&self.tokens, &mut is_kept);
        backup.apps.retain_unrevoked(&self.apps, &mut is_kept);
        if self.fleet.is_upgraded() {
            backup.fleet.migrate(self.fleet.machine_version());
            backup.tokens.merge_revoked(&ended);
        }
        (backup, credentials)
    }
}
