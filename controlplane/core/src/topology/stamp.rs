//! Tells whether a cluster has gone back in time, as when it is restored from a backup.
//!
//! Whenever the sync record changes, both clusters get a higher **stamp**, in a global parameter. A backup of a broker's
//! disk or of its definitions holds the stamp of its day. The record keeps the last stamp in place of digests.

use serde_json::json;

use super::input::{PassInput, SurveyedCluster};
use super::plan::Plan;
use super::step::{Guard, Purpose, Step};
use crate::fleet::{SyncEntry, SyncStage};
use crate::objects::{Key, Kind, STAMP};

pub(super) fn stamp_key() -> Key {
    Key::new(Kind::Parameter, "", STAMP)
}

impl SurveyedCluster<'_> {
    fn stamp(&self) -> u64 {
        self.survey.objects.get(&stamp_key()).and_then(|it| it["value"].as_u64()).unwrap_or(0)
    }
}

impl PassInput {
    /// Returns the stamp that both clusters are known to have had, or 0.
    pub(super) fn last_stamp(&self) -> u64 {
        self.record.get(&stamp_key()).map_or(0, |entry| entry.digests[0])
    }

    /// Whether `side` shows an older state than it once had.
    pub(super) fn has_gone_back(&self, side: &SurveyedCluster<'_>) -> bool {
        side.stamp() < self.last_stamp()
    }

    /// Plans a new stamp, if the record has changed since the last.
    pub(super) fn plan_stamps(&self, sides: [&SurveyedCluster<'_>; 2], plan: &mut Plan) {
        let (key, last) = (stamp_key(), self.last_stamp());
        let before = self.record.get(&key);
        if !self.merges() {
            return plan.record_changes.extend(before.map(|_| (key, None)));
        }
        let entry = |stage, stamp| SyncEntry { origin: None, stage, digests: [stamp; 2] };
        let is_current = before == Some(&entry(SyncStage::Shared, last))
            && plan.record_changes.is_empty()
            && !sides.iter().any(|side| self.has_gone_back(side));
        let due = entry(SyncStage::Copying(sides[0].name().clone()), last);
        if is_current {
            plan.stamp_due = Some((key, Some(due)));
            return;
        }
        plan.record_changes.extend((before != Some(&due)).then(|| (key.clone(), Some(due))));
        let next = sides.iter().map(|side| side.stamp()).fold(last, u64::max).saturating_add(1);
        plan.stamps.extend(sides.map(|side| {
            Step {
                entries_after: vec![(key.clone(), Some(entry(SyncStage::Shared, next)))],
                guard: side
                    .survey
                    .objects
                    .get(&key)
                    .map(|it| Box::new(Guard { expected: it.clone(), ..Guard::default() })),
                ..Step::put(side, &key, json!({ "name": STAMP, "value": next }), Purpose::Topology)
            }
        }));
    }
}
