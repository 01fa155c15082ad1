//! Checks a request for access against what a cluster already has.

use std::collections::BTreeSet;

use crate::apps::{AccessSpec, Adoption};
use crate::base::{ClusterName, Refusal, short_list};
use crate::fleet::Binding;
use crate::objects::Key;
use crate::topology::Survey;

impl AccessSpec {
    /// Checks a request against a cluster. `new` lists the objects that the request adds to the
    /// topic's `members`.
    ///
    /// An object to be created must not exist yet, because it would be another team's. An object to
    /// be adopted must exist. Returns what is adopted, if the request adopts.
    pub fn check_against_cluster(
        &self,
        cluster: &ClusterName,
        survey: &Survey,
        new: &[Key],
        members: &BTreeSet<Key>,
    ) -> Result<Option<Adoption>, Refusal> {
        let collisions = survey.name_collisions(new, members);
        if !collisions.is_empty() {
            let why = "which a permission for the requested name would also cover";
            return Err(Refusal::Unsafe(format!(
                "{cluster} has {}, {why}",
                short_list(&collisions)
            )));
        }
        let exists = |key: &&Key| survey.has(key);
        if !self.adopt {
            let taken: Vec<&Key> = new.iter().filter(exists).collect();
            let remedy = "choose other names, or request it with --adopt";
            return match taken.is_empty() {
                true => Ok(None),
                false => {
                    Err(Refusal::Exists(format!("{cluster} has {}; {remedy}", short_list(&taken))))
                }
            };
        }
        let missing: Vec<&Key> = new
            .iter()
            .filter(|key| {
                survey.objects.get(key).is_none_or(|settings| settings["durable"] != true)
            })
            .collect();
        if !missing.is_empty() {
            return Err(Refusal::NotFound(format!(
                "{cluster} has no durable {}",
                short_list(&missing)
            )));
        }
        let exchange = members.first().and_then(|key| survey.objects.get(key));
        let bindings = survey.bindings_within(members).into_iter();
        Ok(Some(Adoption {
            exchange_type: exchange
                .and_then(|settings| settings["type"].as_str())
                .unwrap_or_default()
                .into(),
            bindings: bindings.map(|(queue, routing_key)| Binding { queue, routing_key }).collect(),
            outside_dependencies: survey.ties_to_outside(members),
        }))
    }
}
