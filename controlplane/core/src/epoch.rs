//! The start of a new epoch, after a forced recovery or with a backup.

use crate::command::Restore;
use crate::event::{EventKind, Journal, Subject};
use crate::readiness::Readiness;
use crate::state::{LostNode, SiteRole, State};
use crate::time::Epoch;

impl State {
    /// The lost nodes, without the one that `name` stands for: that of the same name, or else one in
    /// the site of a new node. `None` if there is none.
    pub fn lost_nodes_without(&self, name: &str, site: Option<&str>) -> Option<Vec<LostNode>> {
        let mut nodes = self.lost_nodes.clone();
        let named = nodes.iter().position(|node| node.name == name);
        nodes.remove(named.or_else(|| nodes.iter().position(|node| Some(&*node.site) == site))?);
        Some(nodes)
    }

    pub(crate) fn begin_epoch(&mut self, epoch: Epoch, journal: &mut Journal) {
        // Each leader proposes this until it sees it applied.
        if epoch.number > self.epoch.number {
            journal.record_order(
                EventKind::ControlPlane,
                Subject::default(),
                format!("began epoch {}", epoch.number),
            );
            self.epoch = epoch;
            for pair in self.pairs.values_mut() {
                pair.abort_drill("a new epoch has begun".to_owned(), journal);
            }
            self.shut_gates(journal.revision);
        }
    }

    pub(crate) fn restore(
        &mut self,
        Restore { epoch, state: mut backup, history }: Restore,
        journal: &mut Journal,
    ) {
        history.into_iter().for_each(|event| journal.push(event));
        let message = format!(
            "restored the backup of epoch {}, revision {}",
            backup.epoch.number, backup.revision
        );
        // Again, for what has been revoked since the node that proposed this looked.
        if self.is_upgraded() {
            self.keep_revoked(&mut backup);
        }
        // Whoever restores must not lock themselves out.
        let caller =
            self.tokens.values().filter(|token| token.spec.name.as_str() == journal.order.by);
        for token in caller {
            backup.tokens.retain(|_, old| old.spec.name != token.spec.name);
            backup.tokens.insert(token.spec.hash, token.clone());
        }
        // The nodes are those of today.
        backup.sites.extend(
            self.sites
                .iter()
                .filter(|(_, role)| **role != SiteRole::Declared)
                .map(|(site, role)| (site.clone(), *role)),
        );
        for pair in backup.pairs.values_mut() {
            pair.readiness = Readiness::anew(&pair.spec, journal.revision);
            (pair.drill, pair.next_drill) = (None, pair.spec.drill.first_after(journal.order.at));
        }
        for pair in self.pairs.values_mut() {
            pair.abort_drill("a backup was restored".to_owned(), journal);
            pair.finish_drill(Vec::new(), journal);
        }
        backup.migrate(self.machine_version);
        backup.revoked.merge(&self.revoked);
        // The backup's revisions are those of another log.
        backup.resets.clear();
        backup.cleanups.values_mut().for_each(|cleanup| cleanup.since = journal.revision);
        backup.renumber_apps(journal.revision);
        backup.routes.values_mut().for_each(|route| route.revision = journal.revision);
        for steering in backup.pairs.values_mut().flat_map(|pair| pair.steering.values_mut()) {
            steering.revision = journal.revision;
        }
        let (receipts, current) =
            (std::mem::take(&mut self.receipts), std::mem::take(&mut self.epoch));
        let lost_nodes = std::mem::take(&mut self.lost_nodes);
        *self = Self { epoch: current, receipts, lost_nodes, revision: self.revision, ..backup };
        self.begin_epoch(epoch, journal);
        self.shut_gates(journal.revision);
        journal.record_order(EventKind::ControlPlane, Subject::default(), message);
    }
}
