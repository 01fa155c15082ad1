//! Judges whether each direction of a pair's federation works, and finds links to restart.
//!
//! A link can report "running" for half a minute while it carries nothing. So its status is not enough:
//! a test message, called a canary, must arrive too.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::input::{PassInput, SurveyedCluster};
use super::plan::Plan;
use super::survey::{LinkQueue, LinkStatus, Survey};
use crate::base::{ClusterName, Tick};
use crate::fleet::{Cluster, FindingKind, Link, LinkState};
use crate::health::Health;
use crate::objects::{BACKLOG_BYTES, Key, Kind, LINK, OVERFLOW_LENGTH, OVERFLOW_QUEUE, OWN_VHOST};
use crate::spec::{ClusterSpec, Federation, Sync};

/// A direction is broken if no test message arrives for this long.
const CANARY_TIMEOUT: Duration = Duration::from_secs(6);
/// How long the management API may show a fault before the direction counts as broken. A new queue's
/// link fails until the queue has been copied.
const FAULT_GRACE: Duration = Duration::from_secs(4);
/// How long a link may be starting before it is restarted. A login to a silent broker times out sooner.
const START_TIMEOUT: Duration = Duration::from_secs(15);
/// How long after a broker's crash its quorum queues have new leaders.
const ELECTION_TIME: Duration = Duration::from_secs(2);
/// A pair without a `link_backlog` stops being ready when a link's queue holds more messages than this.
const LARGE_BACKLOG: u64 = 50_000;

/// A stream of test messages from one cluster to the other, in Tandem's own vhost.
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

/// Whether a canary's messages are arriving.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CanaryStatus {
    /// It is too early to tell.
    Pending,
    /// A message has arrived recently.
    Arriving,
    /// No message has arrived for too long.
    Overdue,
}

impl CanaryStatus {
    /// Returns the status of a canary that began at `started`, and whose latest message came at
    /// `arrived`.
    pub fn of(started: Tick, arrived: Option<Tick>, now: Tick) -> Self {
        match arrived {
            _ if now >= arrived.unwrap_or(started) + CANARY_TIMEOUT => Self::Overdue,
            Some(_) => Self::Arriving,
            None => Self::Pending,
        }
    }
}

impl PassInput {
    /// Returns both directions as `[from, to]`, or none if the pair is not linked.
    fn directions(&self) -> Vec<[&Cluster; 2]> {
        match self.clusters.as_slice() {
            [one, other] if self.pair.has_monitored_links() && !self.vhosts.is_empty() => {
                vec![[one, other], [other, one]]
            }
            _ => Vec::new(),
        }
    }

    /// Returns the canaries that should be running. A direction without one is judged by the links'
    /// status alone.
    pub fn canaries(&self) -> Vec<Canary> {
        let mut canaries = Vec::new();
        for [from, to] in self.directions().into_iter().filter(|_| self.pair.sync == Sync::Full) {
            let publishes =
                matches!(from.overall_verdict().health, Health::Healthy | Health::Degraded);
            if !publishes || self.reason_to_skip(from).or(self.reason_to_skip(to)).is_some() {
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

    /// Returns the first fault that the management API shows in the links that feed `to`. `own` says
    /// whether Tandem manages the pair's links.
    fn link_fault(&self, from: Option<&Survey>, to: &Survey, own: bool) -> Option<String> {
        // A link to an object that the other cluster lacks always fails. The missing object has its own
        // finding.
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
            vhosts().flat_map(|vhost| to.missing_links(vhost)).find(|key| matters(key))?;
        Some(format!("{unlinked} has no link"))
    }

    /// Reports the link queues on `side` that hold too many messages.
    pub(super) fn check_backlog(&self, side: &SurveyedCluster<'_>, plan: &mut Plan) {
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
    /// Returns Tandem's links that have not started. An entry is ignored if the same object has a
    /// running link, because a broker keeps listing a link that has moved to another broker.
    fn starting_links(&self) -> impl Iterator<Item = &LinkStatus> {
        let own = || self.links.iter().filter(|link| link.upstream == LINK);
        let running = BTreeSet::from_iter(own().filter(|it| it.is_running).map(|it| &it.object));
        own().filter(move |link| link.error.is_none() && !running.contains(&link.object))
    }

    /// Returns Tandem's running exchange links for which messages wait on `upstream`. The canary's link
    /// always counts.
    fn links_behind(&self, upstream: &Self) -> Vec<&LinkStatus> {
        let waiting = upstream.link_buffers().filter(|it| it.has_backlog).map(|it| it.source);
        let waiting = BTreeSet::from_iter(waiting);
        let is_behind = |it: &Key| it.vhost == OWN_VHOST || waiting.contains(it);
        let own = self.links.iter().filter(|link| link.upstream == LINK && link.is_running);
        own.filter(|link| link.object.kind == Kind::Exchange && is_behind(&link.object)).collect()
    }

    /// Returns how many messages the link queues have dropped, and whether that is only a lower bound.
    ///
    /// The overflow queue shows for certain whether anything was dropped, but keeps only the last
    /// messages. The rest is estimated from statistics, which the broker takes at different moments.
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

/// Follows one pair's links from pass to pass, to tell a lasting fault from a short one.
///
/// The leader keeps one in memory. After the steps of each pass it calls [`Self::links_to_restart`] and
/// then [`Self::judge`].
#[derive(Debug, Default)]
pub struct LinkMonitor {
    /// Since when each direction has shown a fault, by the cluster that its messages leave.
    faulty_since: BTreeMap<ClusterName, Tick>,
    /// Since when each link has been starting, by its cluster, its broker and its id.
    starting: BTreeMap<(ClusterName, String, String), Tick>,
    /// Since when each cluster of RabbitMQ 3 has had a broker out. `None` once its links have been restarted.
    degraded: BTreeMap<ClusterName, Option<Tick>>,
}

impl LinkMonitor {
    /// Returns Tandem's links that should be restarted now, each with the index of its cluster in
    /// `surveys`.
    pub fn links_to_restart<'a>(
        &mut self,
        input: &PassInput,
        surveys: &'a [Result<Survey, String>],
        now: Tick,
    ) -> Vec<(usize, &'a LinkStatus)> {
        let (before, mut stuck) = (std::mem::take(&mut self.starting), Vec::new());
        // A link cannot start while either cluster is out of reach.
        let is_own = input.pair.sync == Sync::Full && input.is_upgraded();
        let sides = Some(input.sides(surveys)).filter(|it| is_own && it.len() == surveys.len());
        for (i, survey) in surveys.iter().flatten().enumerate().filter(|_| sides.is_some()) {
            for link in survey.starting_links() {
                let key = (input.clusters[i].spec.name.clone(), link.node.clone(), link.id.clone());
                let since = before.get(&key).copied().unwrap_or(now);
                let is_stuck = now >= since + START_TIMEOUT;
                stuck.extend(is_stuck.then_some((i, link)));
                self.starting.insert(key, if is_stuck { now } else { since });
            }
            if self.has_just_elected(&input.clusters[i], survey, now) {
                let upstreams = surveys.iter().enumerate().filter(|(other, _)| *other != i);
                let upstreams = upstreams.flat_map(|(_, it)| it);
                stuck.extend(upstreams.flat_map(|it| survey.links_behind(it)).map(|it| (i, it)));
            }
        }
        stuck
    }

    /// Returns true once in each outage of a RabbitMQ 3 broker, when its quorum queues have new
    /// leaders.
    ///
    /// If a channel first publishes to such a queue during the election, it gets nacks until that
    /// broker is back. Each link has one channel, so the link must be restarted.
    fn has_just_elected(&mut self, cluster: &Cluster, survey: &Survey, now: Tick) -> bool {
        if cluster.overall_verdict().health != Health::Degraded || !survey.is_version_3_cluster() {
            self.degraded.remove(&cluster.spec.name);
            return false;
        }
        let since = self.degraded.entry(cluster.spec.name.clone()).or_insert(Some(now));
        since.take_if(|since| now >= *since + ELECTION_TIME).is_some()
    }

    /// Returns the state of each direction. `surveys` has one entry for each of the pair's clusters.
    pub fn judge(
        &mut self,
        input: &PassInput,
        surveys: &[Result<Survey, String>],
        canary_statuses: &BTreeMap<Canary, CanaryStatus>,
        now: Tick,
    ) -> Vec<Link> {
        let survey = |name: &ClusterName| {
            let mut all = input.clusters.iter().zip(surveys);
            all.find(|(cluster, _)| cluster.spec.name == *name)?.1.as_ref().ok()
        };
        let own = input.pair.sync == Sync::Full
            && input.is_upgraded()
            && surveys.iter().flatten().all(|survey| input.foreign_links(survey).is_empty());
        let before = std::mem::take(&mut self.faulty_since);
        let mut links = Vec::new();
        for [from, to] in input.directions().into_iter().map(|ends| ends.map(|end| &end.spec.name))
        {
            let last = input.readiness.links.iter().find(|link| link.from == *from);
            let fault = survey(to).and_then(|to| input.link_fault(survey(from), to, own));
            let since = before.get(from).copied().unwrap_or(now);
            self.faulty_since.extend(fault.is_some().then(|| (from.clone(), since)));
            let canaries = || canary_statuses.iter().filter(|(canary, _)| canary.from == *from);
            let overdue = canaries().find(|(_, status)| **status == CanaryStatus::Overdue);
            let untested = canaries().next().is_none() && own;
            let unsure =
                fault.is_some() || canaries().any(|(_, status)| *status == CanaryStatus::Pending);
            let (state, detail) = match (fault, overdue, last) {
                // Keep the first cause, since a failing link's status changes with each attempt.
                (Some(_), _, Some(last)) if last.state == LinkState::Broken => {
                    (last.state, last.detail.clone())
                }
                (Some(fault), ..) if now >= since + FAULT_GRACE => (LinkState::Broken, fault),
                (_, Some(_), _) => (LinkState::Broken, "no test message crosses it".into()),
                _ if untested || survey(to).is_none() => {
                    (LinkState::Unknown, "it cannot be tested now".into())
                }
                // A new leader or a new queue causes a short doubt, which should not change the state.
                (.., Some(last)) if unsure && input.readiness.unchecked.is_empty() => {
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
                (from.clone(), to.clone(), dropped_unknown && input.is_upgraded());
            links.push(Link { from, to, state, detail, dropped, dropped_unknown });
        }
        links
    }

    /// Whether a fault is so recent that it may yet clear or prove lasting. The next pass should come
    /// soon.
    pub fn is_in_doubt(&self, now: Tick) -> bool {
        self.faulty_since.values().any(|since| now < *since + FAULT_GRACE * 2)
    }
}

/// The queue or exchange that carries the test messages which leave `cluster`.
pub(super) fn canary_name(cluster: &ClusterSpec) -> String {
    format!("{LINK}.from.{}", cluster.site)
}
