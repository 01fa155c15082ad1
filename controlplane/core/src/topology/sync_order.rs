//! Lists how a pair's clusters differ, and turns an operator's choice between them into entries of the sync record. The
//! leader's next pass carries those out.

use std::collections::BTreeSet;

use super::comparison::Comparison;
use super::input::PassInput;
use super::plan::Plan;
use super::step::Step;
use super::survey::Survey;
use crate::base::{ClusterName, Refusal, short_list};
use crate::fleet::{Pass, PassPart, SyncEntry, SyncStage};
use crate::objects::{Key, Kind, text};
use crate::spec::Sync;

/// One object that differs between the clusters.
pub struct Difference {
    /// The write that would end the difference.
    pub step: Step,
    /// The object, with what each cluster has of it.
    pub description: String,
    /// Whether the write has been ordered already, and waits for a pass.
    pub is_ordered: bool,
    digests: [u64; 2],
}

impl Difference {
    /// Whether the write would delete a queue, and so its messages.
    pub fn deletes_queue(&self) -> bool {
        self.step.key.kind == Kind::Queue && self.step.guard.is_some()
    }
}

/// What `tandem sync` would do.
pub struct SyncOrder {
    /// The differences. An object comes after those that it depends on.
    pub differences: Vec<Difference>,
    /// The given names that no object of either cluster has.
    pub unknown_names: Vec<String>,
}

/// Whether `name`, or `KIND:NAME`, is that of `key` or of one of the objects that it `needs`.
fn is_named(name: &str, key: &Key, needs: &[Key]) -> bool {
    needs.iter().chain([key]).any(|key| {
        let own = if key.kind == Kind::Vhost { &key.vhost } else { &key.name };
        name == own || name.split_once(':') == Some((key.kind.into(), own))
    })
}

impl PassInput {
    /// Returns what it takes to make the pair's other cluster match `from`, in the objects with these `names` or else in
    /// all. What the fleet file declares is left out.
    pub fn sync_order(
        &self,
        surveys: &[Result<Survey, String>],
        from: &ClusterName,
        names: &[String],
    ) -> Result<SyncOrder, Refusal> {
        let unread = self
            .clusters
            .iter()
            .zip(surveys)
            .find_map(|(it, survey)| Some((it, survey.as_ref().err()?)));
        if let Some((cluster, cause)) = unread {
            return Err(Refusal::Unsafe(format!("{} cannot be read: {cause}", cluster.spec.name)));
        }
        let sides = self.sides(surveys);
        let both = sides
            .as_slice()
            .try_into()
            .map_err(|_| Refusal::invalid("pair", "has only one cluster"))?;
        if let Some(side) = sides.iter().find(|side| side.survey.may_be_incomplete) {
            return Err(Refusal::Unsafe(format!("a vhost of {} is still starting", side.name())));
        }
        let comparison = Comparison::new(self, both);
        let declared = self.declared(&sides, comparison.supported, &mut Plan::default());
        let to = usize::from(sides[0].name() == from);
        let (mut differences, mut going) = (Vec::new(), BTreeSet::new());
        let mut unknown: BTreeSet<&String> = names.iter().collect();
        for key in comparison.keys() {
            let copies = comparison.copies(key);
            let Some(settings) = copies.found.into_iter().flatten().next() else { continue };
            let needs = key.needs(settings);
            let is_binding_of =
                |name: &str| key.kind == Kind::Binding && text(settings, "source") == name;
            let matching: Vec<&String> =
                names.iter().filter(|it| is_named(it, key, &needs) || is_binding_of(it)).collect();
            matching.iter().for_each(|name| _ = unknown.remove(name));
            let is_deletion = copies.found[1 - to].is_none();
            if !names.is_empty() && matching.is_empty()
                || comparison.are_same(&copies)
                || key.kind == Kind::Vhost && is_deletion
                || key.kind != Kind::Vhost && declared.contains_key(key)
                || key.kind == Kind::Shovel && (0..2).any(|i| comparison.is_hidden(&copies, i))
                || key.kind == Kind::Binding && needs.iter().any(|need| going.contains(need))
            {
                continue;
            }
            going.extend(is_deletion.then_some(key));
            let is_ordered = copies.before.is_some_and(|before| {
                before.digests == copies.digests
                    && matches!(&before.stage, SyncStage::Ordered { to: on, .. } if on == sides[to].name())
            });
            let (step, description) = (comparison.step(&copies, to), comparison.describe(&copies));
            differences.push(Difference { step, description, is_ordered, digests: copies.digests });
        }
        Ok(SyncOrder { differences, unknown_names: unknown.into_iter().cloned().collect() })
    }

    /// Refuses `tandem sync --from from` on this pair, if it can never work.
    pub fn check_sync_source(&self, from: &ClusterName) -> Result<(), Refusal> {
        if self.is_rocketmq() {
            Err(Refusal::invalid("pair", "runs RocketMQ, whose differences are mended by hand"))
        } else if self.pair.sync == Sync::Off {
            Err(Refusal::invalid("pair", r#"has sync = "off"; set it to "report-only" first"#))
        } else if !self.pair.clusters.contains(from) {
            Err(Refusal::invalid(
                "from",
                format!("must be one of {}", short_list(&self.pair.clusters)),
            ))
        } else {
            Ok(())
        }
    }

    /// Returns the command that orders the `differences` to be mended. Each comes with whether its queue's messages may
    /// be discarded.
    pub fn order<'a>(&self, differences: impl IntoIterator<Item = (&'a Difference, bool)>) -> Pass {
        let entries =
            differences.into_iter().map(|(Difference { step, digests, .. }, discards)| {
                let origin = self.record.get(&step.key).and_then(|entry| entry.origin.clone());
                let stage = SyncStage::Ordered { to: step.cluster.clone(), discards };
                (step.key.clone(), Some(SyncEntry { origin, stage, digests: *digests }))
            });
        Pass {
            pair: self.pair.name.clone(),
            as_of: self.as_of,
            part: PassPart::recording(entries.collect()),
        }
    }
}
