//! Judges each direction of a pair's federation. A link can say "running" for half a minute while
//! it carries nothing, so a real message must cross too.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::equal::are_alike;
use super::links::{BACKLOG_BYTES, LINK, OVERFLOW_QUEUE, canary_name};
use super::plan::{Plan, Side};
use super::{Brief, Key, Kind, Survey};
use crate::fleet::{Federation, Sync};
use crate::limits;
use crate::names::ClusterName;
use crate::readiness::{FindingKind, Link, LinkState};
use crate::state::Cluster;
use crate::time::Tick;
use crate::verdict::Health;

/// How long no test message may cross.
const CROSSING_LIMIT: Duration = Duration::from_secs(6);
/// How long the API may show trouble. A new queue's link fails until its copy has been made.
const TROUBLE_LIMIT: Duration = Duration::from_secs(4);

/// Test messages that go one way in one vhost.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Canary {
    /// Where they are published.
    pub from: ClusterName,
    /// Where they are consumed.
    pub to: ClusterName,
    /// The vhost.
    pub vhost: String,
    /// The exchange that they are published to.
    pub exchange: String,
    /// The queue that they are consumed from, and their routing key.
    pub queue: String,
}

/// What has become of a canary's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crossing {
    /// It is too early to tell.
    Awaited,
    /// They arrive.
    Seen,
    /// They do not.
    Overdue,
}

impl Crossing {
    /// For a canary that was `started` then, and whose last message `arrived` then.
    pub fn of(started: Tick, arrived: Option<Tick>, now: Tick) -> Self {
        match arrived {
            _ if now >= arrived.unwrap_or(started) + CROSSING_LIMIT => Self::Overdue,
            Some(_) => Self::Seen,
            None => Self::Awaited,
        }
    }
}

impl Brief {
    fn directions(&self) -> Vec<[&Cluster; 2]> {
        match self.clusters.as_slice() {
            [one, other] if self.pair.is_linked() && !self.vhosts.is_empty() => {
                vec![[one, other], [other, one]]
            }
            _ => Vec::new(),
        }
    }

    /// The canaries that should be running. Without one, a link is judged by its status alone.
    pub fn canaries(&self) -> Vec<Canary> {
        let mut canaries = Vec::new();
        for [from, to] in self.directions().into_iter().filter(|_| self.pair.sync == Sync::Full) {
            let publishes = matches!(from.headline().health, Health::Healthy | Health::Degraded);
            if !publishes || self.out_of_reach(from).or(self.out_of_reach(to)).is_some() {
                continue;
            }
            let queue = canary_name(&from.spec);
            let exchange = if self.pair.federation == Federation::Exchange { &queue } else { "" };
            canaries.extend(self.vhosts.iter().take(limits::CANARY_VHOSTS).map(|vhost| Canary {
                from: from.spec.name.clone(),
                to: to.spec.name.clone(),
                vhost: vhost.clone(),
                exchange: exchange.to_owned(),
                queue: queue.clone(),
            }));
        }
        canaries
    }

    /// What the API shows to be wrong with the links that feed `to`.
    fn link_trouble(&self, from: Option<&Survey>, to: &Survey, own: bool) -> Option<String> {
        let by_exchange = self.pair.federation == Federation::Exchange;
        let kind = if by_exchange { Kind::Exchange } else { Kind::Queue };
        // A link to something that the other side lacks fails, and that is reported as the lack.
        let matters =
            |key: &Key| match (from.map(|from| from.objects.get(key)), to.objects.get(key)) {
                (Some(Some(one)), Some(other)) => are_alike(key, one, other),
                (None, found) => found.is_some(),
                _ => false,
            };
        let links = || to.links.iter().filter(|link| self.vhosts.contains(&link.object.vhost));
        let mut failing =
            links().filter(|link| (link.upstream == LINK || !own) && matters(&link.object));
        if let Some(error) = failing.find_map(|link| link.error.as_ref()) {
            return Some(format!("the broker reports {error}"));
        }
        if !own {
            return links().next().is_none().then(|| "there is none".to_owned());
        }
        let linked: BTreeSet<&Key> = links().map(|link| &link.object).collect();
        let inner: BTreeMap<&String, BTreeSet<&str>> = self
            .vhosts
            .iter()
            .filter(|_| by_exchange)
            .map(|vhost| (vhost, to.inner_exchanges(vhost)))
            .collect();
        let (unlinked, _) = to.all(kind).find(|(key, settings)| {
            let exempt = settings["internal"] == true
                || settings["arguments"]["x-queue-type"] == "stream"
                || inner.get(&key.vhost).is_some_and(|inner| inner.contains(key.name.as_str()));
            !exempt && !key.is_reserved() && !linked.contains(key) && matters(key)
        })?;
        Some(format!("{unlinked} has no link"))
    }

    /// Reports the queues on `side` that are filling while their link does not take from them.
    pub(super) fn check_backlog(&self, side: &Side<'_>, plan: &mut Plan) {
        let queues = side.survey.link_queues.iter().filter(|queue| queue.name != OVERFLOW_QUEUE);
        for queue in queues {
            if queue.messages * 2 > self.pair.link_backlog || queue.bytes * 2 > BACKLOG_BYTES {
                plan.note(FindingKind::Backlog, side.name(), format!("queue {:?}", queue.name));
            }
        }
    }
}

/// The overflow queue shows exactly whether anything was dropped, but holds only the last few. The
/// rest is worked out from statistics, which are taken at different moments.
fn dropped(from: &Survey) -> u64 {
    let (overflow, queues): (Vec<_>, Vec<_>) =
        from.link_queues.iter().partition(|queue| queue.name == OVERFLOW_QUEUE);
    match overflow.iter().map(|queue| queue.messages).sum() {
        0 => 0,
        kept => queues.iter().map(|queue| queue.unaccounted).sum::<u64>().max(kept),
    }
}

/// Remembers since when each direction has shown trouble.
#[derive(Debug, Default)]
pub struct LinkWatch {
    troubled: BTreeMap<ClusterName, Tick>,
}

impl LinkWatch {
    /// The state of each direction. `surveys` has one for each of the pair's clusters.
    pub fn judge(
        &mut self,
        brief: &Brief,
        surveys: &[Result<Survey, String>],
        crossings: &BTreeMap<Canary, Crossing>,
        now: Tick,
    ) -> Vec<Link> {
        let survey = |name: &ClusterName| {
            let mut all = brief.clusters.iter().zip(surveys);
            all.find(|(cluster, _)| cluster.spec.name == *name)?.1.as_ref().ok()
        };
        let own = brief.pair.sync == Sync::Full
            && surveys.iter().flatten().all(|survey| brief.foreign_links(survey).is_empty());
        let before = std::mem::take(&mut self.troubled);
        let mut links = Vec::new();
        for [from, to] in brief.directions().into_iter().map(|way| way.map(|end| &end.spec.name)) {
            let last = brief.readiness.links.iter().find(|link| link.from == *from);
            let trouble = survey(to).and_then(|to| brief.link_trouble(survey(from), to, own));
            let since = before.get(from).copied().unwrap_or(now);
            self.troubled.extend(trouble.is_some().then(|| (from.clone(), since)));
            let canaries = || crossings.iter().filter(|(canary, _)| canary.from == *from);
            let overdue = canaries().find(|(_, crossing)| **crossing == Crossing::Overdue);
            let untested = canaries().next().is_none() && own;
            let unsure =
                trouble.is_some() || canaries().any(|(_, crossing)| *crossing == Crossing::Awaited);
            let (state, detail) = match (trouble, overdue, last) {
                // Its first cause stands, since a failing link's status changes with each attempt.
                (Some(_), _, Some(last)) if last.state == LinkState::Broken => {
                    (last.state, last.detail.clone())
                }
                (Some(trouble), ..) if now >= since + TROUBLE_LIMIT => (LinkState::Broken, trouble),
                (_, Some((canary, _)), _) => {
                    (LinkState::Broken, format!("no test message crosses it in {:?}", canary.vhost))
                }
                _ if untested || survey(to).is_none() => {
                    (LinkState::Unknown, "it cannot be tested now".into())
                }
                // A new leader, or a new queue, is no news.
                (.., Some(last)) if unsure && brief.readiness.unchecked.is_empty() => {
                    (last.state, last.detail.clone())
                }
                _ if unsure => (LinkState::Unknown, "it is being tested".into()),
                _ => (LinkState::Up, String::new()),
            };
            let counted = last.map_or(0, |last| last.dropped);
            let dropped = survey(from)
                .map(dropped)
                .map_or(counted, |now| if now == 0 { 0 } else { now.max(counted) });
            links.push(Link { from: from.clone(), to: to.clone(), state, detail, dropped });
        }
        links
    }

    /// Whether some trouble has yet to prove lasting, or to pass.
    pub fn is_in_doubt(&self, now: Tick) -> bool {
        self.troubled.values().any(|since| now < *since + TROUBLE_LIMIT * 2)
    }
}
