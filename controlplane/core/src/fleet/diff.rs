//! Describes a change to the fleet, field by field.

use std::fmt;
use std::time::Duration;

use super::{ClusterSpec, PairSpec, RouteSpec, Spread};
use crate::drill::DrillSchedule;
use crate::limits;
use crate::names::SiteName;
use crate::scaling::DEFAULT_ROUTE_REFRESH;
use crate::topology::{Key, Topology};
use crate::words::{list, words};

words! {
    /// What happens to an object.
    Action {
        /// It is new.
        Add = "add",
        /// Some fields differ.
        Change = "change",
        /// It goes.
        Remove = "remove",
    }
}

words! {
    /// The tables of a fleet file.
    ObjectKind {
        /// A site.
        Site = "site",
        /// A cluster.
        Cluster = "cluster",
        /// A pair.
        Pair = "pair",
        /// A route.
        Route = "route",
    }
}

/// What happens to one object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// Whether it is added, changed or removed.
    pub action: Action,
    /// What it is.
    pub kind: ObjectKind,
    /// Its name.
    pub name: String,
    /// The fields that differ.
    pub fields: Vec<FieldChange>,
}

/// One field's values, as text. Empty means unset.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldChange {
    /// The field's name in the file.
    pub field: String,
    /// What it was.
    pub from: String,
    /// What it becomes.
    pub to: String,
}

impl FieldChange {
    /// For a value that is secret or too long to show.
    pub(super) fn unshown(field: &str, was_set: bool, is_set: bool) -> Self {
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

/// Something that a fleet file can hold.
pub(super) trait Object: PartialEq {
    const KIND: ObjectKind;

    fn name(&self) -> &str;

    /// The fields that can be shown, always the same ones in the same order.
    fn fields(&self) -> Vec<(&'static str, String)>;

    /// The change from `old` to this, which has no fields if they are equal.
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

fn flag(is_set: bool) -> String {
    if is_set { "true" } else { "" }.to_owned()
}

impl Topology {
    /// One change for each object that is declared anew, differently or no longer.
    pub(super) fn changes_from(&self, old: Option<&Self>) -> Vec<FieldChange> {
        let (new, old) = (self.objects(), old.map(Self::objects).unwrap_or_default());
        let keys: std::collections::BTreeSet<_> = new.keys().chain(old.keys()).collect();
        let changed = keys.into_iter().filter(|key| new.get(key) != old.get(key));
        let change = |key: &Key| {
            FieldChange::unshown(&key.to_string(), old.contains_key(key), new.contains_key(key))
        };
        changed.take(limits::EVENTS_PER_APPLY).map(change).collect()
    }
}

impl Object for SiteName {
    const KIND: ObjectKind = ObjectKind::Site;

    fn name(&self) -> &str {
        self.as_str()
    }

    fn fields(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }
}

impl Object for ClusterSpec {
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
            ("auto_balance", flag(self.auto_balance)),
            ("link_options", self.link_options.clone()),
            ("brokers", if self.brokers.is_empty() { String::new() } else { list(brokers) }),
            ("name_servers", self.name_servers.join(", ")),
            ("broker_cluster", self.broker_cluster.clone()),
            (
                "route_refresh",
                refresh
                    .map(|time| humantime::format_duration(time).to_string())
                    .unwrap_or_default(),
            ),
        ]
    }
}

impl Object for PairSpec {
    const KIND: ObjectKind = ObjectKind::Pair;

    fn name(&self) -> &str {
        self.name.as_str()
    }

    fn fields(&self) -> Vec<(&'static str, String)> {
        let time = |time: Option<Duration>| {
            time.map(|time| humantime::format_duration(time).to_string()).unwrap_or_default()
        };
        let DrillSchedule { every, blackout, terms } = &self.drill;
        let blackout: Vec<String> = blackout.iter().map(ToString::to_string).collect();
        vec![
            ("clusters", list(&self.clusters)),
            ("mode", self.mode.to_string()),
            ("federation", self.federation.to_string()),
            ("failback_after", self.failback.to_string()),
            ("sync", self.sync.to_string()),
            ("link_backlog", self.link_backlog.map(|most| most.to_string()).unwrap_or_default()),
            ("drill.every", time(*every)),
            ("drill.blackout", blackout.join("; ")),
            ("drill.own_messages_only", flag(terms.own_messages_only)),
            ("drill.max_gap", time(terms.max_gap)),
            ("drill.hold", time(terms.hold)),
        ]
    }
}

impl Object for RouteSpec {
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
