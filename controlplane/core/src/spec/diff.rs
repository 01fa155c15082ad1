//! Describes a change to the fleet, field by field.

use std::fmt;
use std::time::Duration;

use super::declared::Topology;
use super::drill_schedule::DrillSchedule;
use super::types::{ClusterSpec, DEFAULT_ROUTE_REFRESH, PairSpec, RouteSpec, Spread, TlsMode};
use crate::base::{SiteName, limits, list};
use crate::objects::Key;

/// What happens to an object.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    /// The object is added.
    Add,
    /// Some of the object's fields change.
    Change,
    /// The object is removed.
    Remove,
}

/// The kinds of object in a fleet file, one for each table.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ObjectKind {
    /// A site.
    Site,
    /// A cluster.
    Cluster,
    /// A pair.
    Pair,
    /// A route.
    Route,
}

/// The change to one object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// Whether the object is added, changed or removed.
    pub action: Action,
    /// The kind of object.
    pub kind: ObjectKind,
    /// The object's name.
    pub name: String,
    /// The fields that differ.
    pub fields: Vec<FieldChange>,
}

/// One field's old and new values, as text. An empty value means that the field is not set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldChange {
    /// The field's name in the file.
    pub field: String,
    /// The old value.
    pub from: String,
    /// The new value.
    pub to: String,
}

impl FieldChange {
    /// Describes a change without showing the values, because they are secret or too long.
    pub(crate) fn redacted(field: &str, was_set: bool, is_set: bool) -> Self {
        let word = |set: bool, word: &str| if set { word.to_owned() } else { String::new() };
        Self { field: field.to_owned(), from: word(was_set, "(old)"), to: word(is_set, "(new)") }
    }
}

impl fmt::Display for FieldChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.from.as_str(), self.to.as_str()) {
            ("", to) => write!(f, "{} = {to}", self.field),
            (from, "") => write!(f, "{}: {from} -> (none)", self.field),
            (from, to) => write!(f, "{}: {from} -> {to}", self.field),
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, name, .. } = self;
        match self.action {
            Action::Add => write!(f, "added {kind} {name}"),
            Action::Remove => write!(f, "removed {kind} {name}"),
            Action::Change => {
                let fields: Vec<String> = self.fields.iter().map(FieldChange::to_string).collect();
                write!(f, "changed {kind} {name} ({})", fields.join("; "))
            }
        }
    }
}

/// A site, cluster, pair or route, as a fleet file describes it.
pub(crate) trait FleetObject: PartialEq {
    const KIND: ObjectKind;

    fn name(&self) -> &str;

    /// Returns the fields that can be shown. They must always be the same fields in the same order.
    fn fields(&self) -> Vec<(&'static str, String)>;

    /// Returns the change from `old` to this object. It lists no fields if the two are equal.
    fn change_from(&self, old: Option<&Self>) -> Change {
        let before = old.map(Self::fields).unwrap_or_default();
        let mut before = before.into_iter().map(|(_, value)| value);
        let fields = self.fields().into_iter().filter_map(|(field, to)| {
            let from = before.next().unwrap_or_default();
            (from != to).then(|| FieldChange { field: field.to_owned(), from, to })
        });
        let action = if old.is_some() { Action::Change } else { Action::Add };
        Change { action, kind: Self::KIND, name: self.name().to_owned(), fields: fields.collect() }
    }

    fn removal(&self) -> Change {
        Change {
            action: Action::Remove,
            kind: Self::KIND,
            name: self.name().to_owned(),
            fields: Vec::new(),
        }
    }
}

fn flag_text(is_set: bool) -> String {
    if is_set { "true" } else { "" }.to_owned()
}

impl Topology {
    /// Returns one change for each declared object that is added, changed or removed.
    pub(crate) fn changes_from(&self, old: Option<&Self>) -> Vec<FieldChange> {
        let (new, old) = (self.objects(), old.map(Self::objects).unwrap_or_default());
        let keys: std::collections::BTreeSet<_> = new.keys().chain(old.keys()).collect();
        let changed = keys.into_iter().filter(|key| new.get(key) != old.get(key));
        let change = |key: &Key| {
            FieldChange::redacted(&key.to_string(), old.contains_key(key), new.contains_key(key))
        };
        changed.take(limits::EVENTS_PER_APPLY).map(change).collect()
    }
}

impl FleetObject for SiteName {
    const KIND: ObjectKind = ObjectKind::Site;

    fn name(&self) -> &str {
        self.as_str()
    }

    fn fields(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }
}

impl FleetObject for ClusterSpec {
    const KIND: ObjectKind = ObjectKind::Cluster;

    fn name(&self) -> &str {
        self.name.as_str()
    }

    fn fields(&self) -> Vec<(&'static str, String)> {
        let number = |value: Option<u64>| value.map(|n| n.to_string()).unwrap_or_default();
        let refresh = Some(self.route_refresh).filter(|time| *time != DEFAULT_ROUTE_REFRESH);
        let brokers =
            self.brokers.iter().map(|b| format!("{} ({} {})", b.name, b.amqp, b.management));
        vec![
            ("kind", self.kind.to_string()),
            ("site", self.site.to_string()),
            ("split_brain", self.split_brain.to_string()),
            ("username", self.username.clone()),
            ("probe_vhost", self.probe_vhost.clone()),
            ("capacity.messages_per_second", number(self.capacity.messages_per_second)),
            ("capacity.queues", number(self.capacity.queues)),
            ("capacity.connections", number(self.capacity.connections)),
            ("auto_balance", flag_text(self.auto_balance)),
            ("link_options", self.link_options.clone()),
            ("brokers", if self.brokers.is_empty() { String::new() } else { list(brokers) }),
            ("name_servers", self.name_servers.join(", ")),
            ("broker_cluster", self.broker_cluster.clone()),
            ("queue_type", if self.makes_quorum_queues { "quorum" } else { "" }.to_owned()),
            ("tls", if self.tls == TlsMode::Off { String::new() } else { self.tls.to_string() }),
            (
                "route_refresh",
                refresh
                    .map(|time| humantime::format_duration(time).to_string())
                    .unwrap_or_default(),
            ),
        ]
    }
}

impl FleetObject for PairSpec {
    const KIND: ObjectKind = ObjectKind::Pair;

    fn name(&self) -> &str {
        self.name.as_str()
    }

    fn fields(&self) -> Vec<(&'static str, String)> {
        let time = |time: Option<Duration>| {
            time.map(|time| humantime::format_duration(time).to_string()).unwrap_or_default()
        };
        let recover_after = Some(self.recover_after).filter(|it| *it != Default::default());
        let DrillSchedule { every, blackout, options } = &self.drill;
        let blackout: Vec<String> = blackout.iter().map(ToString::to_string).collect();
        vec![
            ("clusters", list(&self.clusters)),
            ("mode", self.mode.to_string()),
            ("federation", self.federation.to_string()),
            ("failback_after", self.failback.to_string()),
            ("sync", self.sync.to_string()),
            ("link_backlog", self.link_backlog.map(|most| most.to_string()).unwrap_or_default()),
            ("ordered_topics", self.ordered_topics.join(", ")),
            ("protect", Vec::from_iter(self.protect.iter().map(ToString::to_string)).join("; ")),
            ("recover_after", recover_after.map(|it| it.to_string()).unwrap_or_default()),
            ("drill.every", time(*every)),
            ("drill.blackout", blackout.join("; ")),
            ("drill.own_messages_only", flag_text(options.own_messages_only)),
            ("drill.max_gap", time(options.max_gap)),
            ("drill.hold", time(options.hold)),
        ]
    }
}

impl FleetObject for RouteSpec {
    const KIND: ObjectKind = ObjectKind::Route;

    fn name(&self) -> &str {
        self.name.as_str()
    }

    fn fields(&self) -> Vec<(&'static str, String)> {
        let pairs = self.pairs.iter().map(|(pair, weight)| format!("{pair}={weight}"));
        let spread = Some(self.spread).filter(|spread| *spread != Spread::default());
        let spread = spread.map(|spread| spread.to_string()).unwrap_or_default();
        vec![
            ("vhost", self.vhost.clone()),
            ("pairs", list(pairs)),
            ("spread", spread),
            ("topic", self.only_topic.clone().unwrap_or_default()),
        ]
    }
}

pub(crate) fn change_if_different<T: FleetObject>(new: &T, old: Option<&T>) -> Option<Change> {
    (old != Some(new)).then(|| new.change_from(old))
}
