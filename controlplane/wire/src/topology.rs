//! Converts a pair's declared topology, its sync record, and the results of passes over it.

use std::collections::BTreeSet;

use serde_json::{Map, Value};
use tandem_core::fleet::{
    ExchangeLinks, Finding, Link, Pass, PassPart, Readiness, SyncEntry, SyncRecord, SyncStage,
    VhostExchangeLinks,
};
use tandem_core::objects::Key;
use tandem_core::spec::{BindingSpec, ExchangeSpec, PolicySpec, QueueSpec, Topology};
use tandem_proto::v1 as api;

use crate::protection::{protection_from_wire, protection_to_wire, words_from_wire, words_to_wire};
use crate::store::mark::Stage as StoredStage;
use crate::store::pass::{Done, Part, Planned};
use crate::{Wire, WireError, name_or_empty, optional_name, store, vhost_or_default};

/// A JSON object is stored as text, so that integers do not become floats. An empty object is stored as
/// an empty string.
impl Wire for Map<String, Value> {
    type Form = String;

    fn to_wire(&self) -> String {
        if self.is_empty() { String::new() } else { Value::from(self.clone()).to_string() }
    }

    fn from_wire(text: String) -> Result<Self, WireError> {
        let text = if text.is_empty() { "{}" } else { &text };
        serde_json::from_str(text).map_err(|_| WireError::Field("a JSON object"))
    }
}

impl Wire for Topology {
    type Form = api::Topology;

    fn to_wire(&self) -> api::Topology {
        let Self { exchanges, queues, bindings, policies } = self.clone();
        let exchanges =
            exchanges.into_iter().map(|ExchangeSpec { vhost, name, kind, arguments }| {
                api::Exchange { vhost, name, r#type: kind, arguments_json: arguments.to_wire() }
            });
        let queues = queues.into_iter().map(|QueueSpec { vhost, name, kind, arguments }| {
            api::Queue { vhost, name, r#type: kind.to_wire(), arguments_json: arguments.to_wire() }
        });
        let bindings = bindings.into_iter().map(|spec| {
            let BindingSpec { vhost, exchange, queue, routing_key, arguments } = spec;
            api::Binding {
                vhost,
                exchange,
                queue,
                routing_key,
                arguments_json: arguments.to_wire(),
            }
        });
        let policies = policies.into_iter().map(|spec| {
            let PolicySpec { vhost, name, pattern, apply_to, priority, definition } = spec;
            api::Policy {
                vhost,
                name,
                pattern,
                apply_to,
                priority,
                definition_json: definition.to_wire(),
            }
        });
        api::Topology {
            exchanges: exchanges.collect(),
            queues: queues.collect(),
            bindings: bindings.collect(),
            policies: policies.collect(),
        }
    }

    fn from_wire(form: api::Topology) -> Result<Self, WireError> {
        let mut topology = Self::default();
        for api::Exchange { vhost, name, r#type: kind, arguments_json } in form.exchanges {
            let (vhost, arguments) = (vhost_or_default(vhost), Wire::from_wire(arguments_json)?);
            topology.exchanges.push(ExchangeSpec { vhost, name, kind, arguments });
        }
        for api::Queue { vhost, name, r#type, arguments_json } in form.queues {
            let (vhost, arguments) = (vhost_or_default(vhost), Wire::from_wire(arguments_json)?);
            topology.queues.push(QueueSpec {
                vhost,
                name,
                kind: Wire::from_wire(r#type)?,
                arguments,
            });
        }
        for api::Binding { vhost, exchange, queue, routing_key, arguments_json } in form.bindings {
            let (vhost, arguments) = (vhost_or_default(vhost), Wire::from_wire(arguments_json)?);
            topology.bindings.push(BindingSpec { vhost, exchange, queue, routing_key, arguments });
        }
        for api::Policy { vhost, name, pattern, apply_to, priority, definition_json } in
            form.policies
        {
            let (vhost, definition) = (vhost_or_default(vhost), Wire::from_wire(definition_json)?);
            topology.policies.push(PolicySpec {
                vhost,
                name,
                pattern,
                apply_to,
                priority,
                definition,
            });
        }
        Ok(topology)
    }
}

impl Wire for (Key, Option<SyncEntry>) {
    type Form = store::Mark;

    fn to_wire(&self) -> store::Mark {
        let (Key { kind, vhost, name }, entry) = self.clone();
        store::Mark {
            kind: kind.to_string(),
            vhost,
            name,
            origin: name_or_empty(entry.as_ref().and_then(|entry| entry.origin.as_ref())),
            digests: entry
                .iter()
                .map(|it| it.digests)
                .filter(|it| *it != [0; 2])
                .flatten()
                .collect(),
            stage: entry.map(|entry| match entry.stage {
                SyncStage::Copying(to) => StoredStage::Copying(to.to_string()),
                SyncStage::Lost(on) => StoredStage::Lost(on.to_string()),
                SyncStage::Shared => StoredStage::Shared(true),
                SyncStage::Deleted(on) => StoredStage::Deleted(on.to_string()),
                SyncStage::Held(on) => StoredStage::Held(on.to_string()),
                SyncStage::Disputed => StoredStage::Disputed(true),
                SyncStage::Ordered { to, discards: false } => StoredStage::Ordered(to.to_string()),
                SyncStage::Ordered { to, .. } => StoredStage::OrderedToDiscard(to.to_string()),
            }),
        }
    }

    fn from_wire(
        store::Mark { kind, vhost, name, origin, stage, digests }: store::Mark,
    ) -> Result<Self, WireError> {
        let kind = tandem_core::base::parse_word(&kind)
            .map_err(|_| WireError::Field("an object's kind"))?;
        let stage = stage.map(|stage| match stage {
            StoredStage::Copying(to) => SyncStage::Copying(to.into()),
            StoredStage::Lost(on) => SyncStage::Lost(on.into()),
            StoredStage::Shared(_) => SyncStage::Shared,
            StoredStage::Deleted(on) => SyncStage::Deleted(on.into()),
            StoredStage::Held(on) => SyncStage::Held(on.into()),
            StoredStage::Disputed(_) => SyncStage::Disputed,
            StoredStage::Ordered(to) => SyncStage::Ordered { to: to.into(), discards: false },
            StoredStage::OrderedToDiscard(to) => {
                SyncStage::Ordered { to: to.into(), discards: true }
            }
        });
        let digests = digests.try_into().unwrap_or_default();
        Ok((
            Key { kind, vhost, name },
            stage.map(|stage| SyncEntry { origin: optional_name(origin), stage, digests }),
        ))
    }
}

impl Wire for std::sync::Arc<SyncRecord> {
    type Form = store::Record;

    fn to_wire(&self) -> store::Record {
        let entries = self.iter().map(|(key, entry)| (key.clone(), Some(entry.clone())).to_wire());
        store::Record { marks: entries.collect() }
    }

    fn from_wire(form: store::Record) -> Result<Self, WireError> {
        let entries: Vec<(Key, Option<SyncEntry>)> = Wire::from_wire(form.marks)?;
        Ok(Self::new(entries.into_iter().filter_map(|(key, entry)| Some((key, entry?))).collect()))
    }
}

impl Wire for Finding {
    type Form = store::Finding;

    fn to_wire(&self) -> store::Finding {
        let (kind, cluster) = (self.kind.to_string(), self.cluster.to_string());
        store::Finding { kind, cluster, detail: self.detail.clone() }
    }

    fn from_wire(
        store::Finding { kind, cluster, detail }: store::Finding,
    ) -> Result<Self, WireError> {
        let kind = tandem_core::base::parse_word(&kind)
            .map_err(|_| WireError::Field("a finding's kind"))?;
        Ok(Self { kind, cluster: cluster.into(), detail })
    }
}

impl Wire for Link {
    type Form = api::Link;

    fn to_wire(&self) -> api::Link {
        let (from, to, state) = (self.from.to_string(), self.to.to_string(), self.state.to_wire());
        api::Link {
            from,
            to,
            state,
            detail: self.detail.clone(),
            dropped: self.dropped,
            dropped_unknown: self.dropped_unknown,
        }
    }

    fn from_wire(
        api::Link { from, to, state, detail, dropped, dropped_unknown }: api::Link,
    ) -> Result<Self, WireError> {
        Ok(Self {
            from: from.into(),
            to: to.into(),
            state: Wire::from_wire(state)?,
            detail,
            dropped,
            dropped_unknown,
        })
    }
}

impl Wire for Readiness {
    type Form = store::Readiness;

    fn to_wire(&self) -> store::Readiness {
        let unchecked = self.unchecked.iter().map(|(name, since)| (name.to_string(), *since));
        store::Readiness {
            unchecked: unchecked.collect(),
            unfilled: self.unfilled.to_wire(),
            findings: self.findings.to_wire(),
            links: self.links.to_wire(),
        }
    }

    fn from_wire(form: store::Readiness) -> Result<Self, WireError> {
        Ok(Self {
            unchecked: form
                .unchecked
                .into_iter()
                .map(|(name, since)| (name.into(), since))
                .collect(),
            unfilled: Wire::from_wire(form.unfilled)?,
            findings: Wire::from_wire(form.findings)?,
            links: Wire::from_wire(form.links)?,
        })
    }
}

pub(crate) fn links_to_wire(links: &ExchangeLinks) -> store::ExchangeLinks {
    let by_vhost = links.iter().map(|(vhost, VhostExchangeLinks { linked, changing })| {
        let (linked, changing) = (linked.to_wire(), changing.to_wire());
        (vhost.clone(), store::exchange_links::Carried { linked, changing })
    });
    store::ExchangeLinks { by_vhost: by_vhost.collect() }
}

pub(crate) fn links_from_wire(form: store::ExchangeLinks) -> ExchangeLinks {
    let by_vhost = form.by_vhost.into_iter().map(|(vhost, links)| {
        let [linked, changing] = [links.linked, links.changing].map(BTreeSet::from_iter);
        (vhost, VhostExchangeLinks { linked, changing })
    });
    by_vhost.collect()
}

impl Wire for Pass {
    type Form = store::Pass;

    fn to_wire(&self) -> store::Pass {
        let part = match &self.part {
            PassPart::Planned { record_changes: marks, wiped, unfilled } => {
                Part::Planned(Planned {
                    unfilled: unfilled.to_wire(),
                    marks: marks.to_wire(),
                    wiped: wiped.iter().map(ToString::to_string).collect(),
                })
            }
            PassPart::ExchangeLinks(exchanges) => Part::ExchangeLinks(links_to_wire(exchanges)),
            PassPart::QueueChecks(cluster, checks) => Part::QueueChecks(store::QueueChecks {
                cluster: cluster.to_wire(),
                checks: words_to_wire(checks),
            }),
            PassPart::Protection(protection) => Part::Protection(protection_to_wire(protection)),
            PassPart::Done { complete, findings, links, changes } => Part::Done(Done {
                complete: *complete,
                findings: findings.to_wire(),
                links: links.to_wire(),
                changes: changes
                    .iter()
                    .map(|(name, change)| (name.to_string(), change.clone()))
                    .collect(),
            }),
        };
        store::Pass { pair: self.pair.to_string(), as_of: self.as_of, part: Some(part) }
    }

    fn from_wire(form: store::Pass) -> Result<Self, WireError> {
        let part = match form.part.ok_or(WireError::Field("a pass's part"))? {
            Part::Planned(Planned { marks, wiped, unfilled }) => PassPart::Planned {
                unfilled: Wire::from_wire(unfilled)?,
                record_changes: Wire::from_wire(marks)?,
                wiped: wiped.into_iter().map(Into::into).collect(),
            },
            Part::ExchangeLinks(form) => PassPart::ExchangeLinks(links_from_wire(form)),
            Part::QueueChecks(form) => {
                PassPart::QueueChecks(form.cluster.into(), words_from_wire(form.checks)?)
            }
            Part::Protection(form) => PassPart::Protection(protection_from_wire(form)?),
            Part::Done(Done { complete, findings, links, changes }) => PassPart::Done {
                complete,
                findings: Wire::from_wire(findings)?,
                links: Wire::from_wire(links)?,
                changes: changes.into_iter().map(|(name, change)| (name.into(), change)).collect(),
            },
        };
        Ok(Self { pair: form.pair.into(), as_of: form.as_of, part })
    }
}
