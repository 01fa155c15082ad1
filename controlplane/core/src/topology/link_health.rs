//! Judges each direction of a pair's federation. A link can say "running" for half a minute while
//! it carries nothing, so a real message must cross too.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::links::{BACKLOG_BYTES, LINK, OVERFLOW_LENGTH, OVERFLOW_QUEUE, canary_name};
use super::plan::{Plan, Side};
use super::{Brief, Key, Kind, LinkQueue, LinkStatus, OWN_VHOST, Survey};
use crate::fleet::{Federation, Sync};
use crate::names::ClusterName;
use crate::readiness::{FindingKind, Link, LinkState};
use crate::state::Cluster;
use crate::time::Tick;
use crate::verdict::Health;

/// How long no test message may cross.
const CROSSING_LIMIT: Duration = Duration::from_secs(6);
/// How long the API may show trouble. A new queue's link fails until its copy has been made.
const TROUBLE_LIMIT: Duration = Duration::from_secs(4);
/// How long a link may be starting before it is restarted. A login to a silent broker ends sooner.
const START_LIMIT: Duration = Duration::from_secs(15);
/// By this time after a crash, the quorum queues have new leaders.
const ELECTION_LIMIT: Duration = Duration::from_secs(2);
/// The messages in a link's queue at which a pair without a `link_backlog` stops being ready.
const LARGE_BACKLOG: u64 = 50_000;

/// Test messages that go one way, in Tandem's own vhost.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Canary {
    /// Where they are published.
    pub from: ClusterName,
    /// Where they are consumed.
    pub to: ClusterName,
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
            let (from, to, exchange) =
                (from.spec.name.clone(), to.spec.name.clone(), exchange.to_owned());
            canaries.push(Canary { from, to, exchange, queue });
        }
        canaries
    }

    /// What the API shows to be wrong with the links that feed `to`.
    fn link_trouble(&self, from: Option<&Survey>, to: &Survey, own: bool) -> Option<String> {
        // A link to something that the other side lacks fails, and that is reported as the lack.
        let matters = |key: &Key| {
            to.objects.contains_key(key) && from.is_none_or(|from| from.objects.contains_key(key))
        };
        let vhosts = || self.vhosts.iter().map(String::as_str).chain([OWN_VHOST]);
        let links = || {
            let all = to.links.iter();
            all.filter(|link| {
                self.vhosts.contains(&link.object.vhost) || link.object.vhost == OWN_VHOST
            })
        };
        let mut failing =
            links().filter(|link| (link.upstream == LINK || !own) && matters(&link.object));
        if let Some(error) = failing.find_map(|link| link.error.as_ref()) {
            return Some(format!("the broker reports {error}"));
        }
        if let Some(link) = to.starting_links().find(|link| own && matters(&link.object)) {
            return Some(format!("the link of {} has not started", link.object));
        }
        if !own {
            return links().next().is_none().then(|| "there is none".to_owned());
        }
        let unlinked =
            vhosts().flat_map(|vhost| to.lacking_links(vhost)).find(|key| matters(key))?;
        Some(format!("{unlinked} has no link"))
    }

    /// Reports the queues on `side` that are filling while their link does not take from them.
    pub(super) fn check_backlog(&self, side: &Side<'_>, plan: &mut Plan) {
        let most = self.pair.link_backlog.map_or(LARGE_BACKLOG, |length| length / 2);
        for (key, queue) in
            side.survey.link_queues.iter().filter(|(key, _)| key.name != OVERFLOW_QUEUE)
        {
            if queue.messages > Some(most) || queue.bytes > Some(BACKLOG_BYTES / 2) {
                plan.note(FindingKind::Backlog, side.name(), format!("queue {:?}", key.name));
            }
        }
    }
}

impl Survey {
    /// Tandem's links that have not started. A broker keeps listing one that now runs on another.
    fn starting_links(&self) -> impl Iterator<Item = &LinkStatus> {
        let own = || self.links.iter().filter(|link| link.upstream == LINK);
        let running = BTreeSet::from_iter(own().filter(|it| it.is_running).map(|it| &it.object));
        own().filter(move |link| link.error.is_none() && !running.contains(&link.object))
    }

    /// Tandem's running exchange links for which messages wait on `upstream`. Test messages always do.
    fn links_behind(&self, upstream: &Self) -> Vec<&LinkStatus> {
        let waiting = upstream.link_buffers().filter(|it| it.has_backlog).map(|it| it.source);
        let waiting = BTreeSet::from_iter(waiting);
        let is_behind = |it: &Key| it.vhost == OWN_VHOST || waiting.contains(it);
        let own = self.links.iter().filter(|link| link.upstream == LINK && link.is_running);
        own.filter(|link| link.object.kind == Kind::Exchange && is_behind(&link.object)).collect()
    }

    /// The queues and exchanges of `vhost` that a policy links to Tandem's upstream, and that have no link.
    pub(super) fn lacking_links(&self, vhost: &str) -> impl Iterator<Item = &Key> + use<'_> {
        let links = self.links.iter().map(|link| &link.object);
        let linked: BTreeSet<&Key> = links.filter(|key| key.vhost == vhost).collect();
        let all = self.all_in(Kind::Exchange, vhost).chain(self.all_in(Kind::Queue, vhost));
        let lacking = all.filter(move |(key, settings)| {
            let policy = self.policy_of(key).map(|(_, policy)| &policy["definition"]);
            policy.is_some_and(|definition| definition["federation-upstream"] == LINK)
                && settings["internal"] != true
                && !key.name.is_empty()
                && !linked.contains(key)
        });
        lacking.map(|(key, _)| key)
    }

    /// How many messages its links' queues have dropped, and whether that is only the least number.
    /// The overflow queue shows exactly whether anything was dropped, but holds only the last few. The
    /// rest is worked out from statistics, which are taken at different moments.
    fn dropped(&self) -> (u64, bool) {
        let queues = |are_overflow: bool| {
            let all = self.link_queues.iter();
            all.filter(move |(key, _)| (key.name == OVERFLOW_QUEUE) == are_overflow)
                .map(|(_, it)| it)
        };
        let kept = queues(true).filter_map(|queue| queue.messages).sum();
        let is_exact =
            |queue: &LinkQueue| queue.messages.is_some_and(|kept| kept < OVERFLOW_LENGTH);
        let unaccounted: Option<u64> = queues(false).map(|queue| queue.unaccounted).sum();
        match unaccounted {
            _ if kept == 0 => (0, !queues(true).all(is_exact)),
            Some(unaccounted) => (unaccounted.max(kept), false),
            None => (kept, !queues(true).all(is_exact)),
        }
    }
}

/// Remembers since when each direction has shown trouble.
#[derive(Debug, Default)]
pub struct LinkWatch {
    troubled: BTreeMap<ClusterName, Tick>,
    /// Since when each link has been starting, by its cluster, its broker and its id.
    starting: BTreeMap<(ClusterName, String, String), Tick>,
    /// Since when each cluster of RabbitMQ 3 has had a broker out. `None` once its links have been restarted.
    degraded: BTreeMap<ClusterName, Option<Tick>>,
}

impl LinkWatch {
    /// Tandem's links that are to be restarted now, each with the place of its cluster in `surveys`.
    pub fn stuck<'a>(
        &mut self,
        brief: &Brief,
        surveys: &'a [Result<Survey, String>],
        now: Tick,
    ) -> Vec<(usize, &'a LinkStatus)> {
        let (before, mut stuck) = (std::mem::take(&mut self.starting), Vec::new());
        // A link cannot start while either cluster is out of reach.
        let is_own = brief.pair.sync == Sync::Full && brief.is_upgraded();
        let sides = Some(brief.sides(surveys)).filter(|it| is_own && it.len() == surveys.len());
        for (i, survey) in surveys.iter().flatten().enumerate().filter(|_| sides.is_some()) {
            for link in survey.starting_links() {
                let key = (brief.clusters[i].spec.name.clone(), link.node.clone(), link.id.clone());
                let since = before.get(&key).copied().unwrap_or(now);
                let is_stuck = now >= since + START_LIMIT;
                stuck.extend(is_stuck.then_some((i, link)));
                self.starting.insert(key, if is_stuck { now } else { since });
            }
            if self.has_just_elected(&brief.clusters[i], survey, now) {
                let upstreams = surveys.iter().enumerate().filter(|(other, _)| *other != i);
                let upstreams = upstreams.flat_map(|(_, it)| it);
                stuck.extend(upstreams.flat_map(|it| survey.links_behind(it)).map(|it| (i, it)));
            }
        }
        stuck
    }

    /// True once in each outage of a broker of RabbitMQ 3, when its quorum queues have new leaders. A channel that
    /// first published to one during the election is nacked until that broker is back, and each link has one channel.
    fn has_just_elected(&mut self, cluster: &Cluster, survey: &Survey, now: Tick) -> bool {
        if cluster.headline().health != Health::Degraded || !survey.is_version_3_cluster() {
            self.degraded.remove(&cluster.spec.name);
            return false;
        }
        let since = self.degraded.entry(cluster.spec.name.clone()).or_insert(Some(now));
        since.take_if(|since| now >= *since + ELECTION_LIMIT).is_some()
    }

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
            && brief.is_upgraded()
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
                (_, Some(_), _) => (LinkState::Broken, "no test message crosses it".into()),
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
            let counted = last.map_or((0, false), |last| (last.dropped, last.dropped_unknown));
            let (dropped, dropped_unknown) = match survey(from).map(Survey::dropped) {
                Some((0, unknown)) => (0, unknown),
                Some((now, unknown)) => (now.max(counted.0), unknown),
                None => counted,
            };
            let (from, to, dropped_unknown) =
                (from.clone(), to.clone(), dropped_unknown && brief.is_upgraded());
            links.push(Link { from, to, state, detail, dropped, dropped_unknown });
        }
        links
    }

    /// Whether some trouble has yet to prove lasting, or to pass.
    pub fn is_in_doubt(&self, now: Tick) -> bool {
        self.troubled.values().any(|since| now < *since + TROUBLE_LIMIT * 2)
    }
}
