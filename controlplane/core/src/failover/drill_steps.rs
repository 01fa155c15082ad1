//! Applies the steps of a drill in the state machine: start, move, abort and finish.

use std::time::Duration;

use super::directions::best_target;
use super::drill::{Drill, DrillCommand, DrillStep};
use super::pair_directions::ClusterTarget;
use super::pair_view::Fitness;
use super::{Failover, PairFailover};
use crate::base::{PairName, Refusal, Timestamp, limits};
use crate::fleet::{Fleet, Pair};
use crate::health::Health;
use crate::history::{DrillReport, DrillRound, EventKind, Journal, RoundCounts, Subject};
use crate::spec::{DrillOptions, Mode, PairSpec};

/// How long a scheduled drill is postponed when the pair is not fit for one.
const POSTPONEMENT: Duration = Duration::from_secs(3600);

impl Failover {
    pub(crate) fn apply_drill_command(
        &mut self,
        fleet: &Fleet,
        DrillCommand { pair: name, step }: DrillCommand,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let (spec, pair) = (&fleet.pair(&name)?.spec, self.pair_mut(&name));
        let running_id = pair.drill.as_ref().map(|drill| drill.id);
        match step {
            DrillStep::Start { options, force } => {
                self.start_drill(fleet, &name, options, force, journal)?
            }
            DrillStep::StartScheduled => self.start_scheduled_drill(fleet, &name, journal),
            DrillStep::Abort if running_id.is_none() => {
                return Err(Refusal::NotFound(format!("no drill of {name} is running")));
            }
            DrillStep::Abort => {
                pair.abort_drill(spec, format!("ordered {}", journal.attribution), journal)
            }
            DrillStep::Move { id, moves } if running_id == Some(id) => {
                pair.move_drill(spec, moves, journal)
            }
            DrillStep::GiveUp { id, cause } if running_id == Some(id) => {
                pair.abort_drill(spec, cause, journal)
            }
            DrillStep::Finish { id, counts } if running_id == Some(id) => {
                pair.finish_drill(spec, counts, journal)
            }
            DrillStep::Move { .. } | DrillStep::GiveUp { .. } | DrillStep::Finish { .. } => {}
        }
        Ok(())
    }

    fn start_drill(
        &mut self,
        fleet: &Fleet,
        name: &PairName,
        options: DrillOptions,
        force: bool,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let pair = fleet.pair(name)?;
        let pair_failover = self.for_pair(pair);
        let refuse = |cause: String| Refusal::Unsafe(format!("{name} cannot be drilled: {cause}"));
        if fleet.is_rocketmq(name) && !fleet.is_upgraded() {
            return Err(refuse("a node's release is too old to drill a RocketMQ pair".into()));
        }
        if let Some(drill) = &pair_failover.drill {
            return Err(refuse(format!("one is running, ordered {}", drill.attribution)));
        }
        if self.drills().count() >= limits::DRILLS {
            return Err(refuse(format!("the limit is {} drills at once", limits::DRILLS)));
        }
        if let Some(pause) = pair_failover.active.pause_reason(false) {
            return Err(refuse(pause));
        }
        let rounds = self.plan_rounds(fleet, pair).map_err(refuse)?;
        if let Some(site) =
            pair_failover.sites.keys().find(|site| self.awaited_return(pair, site).is_some())
        {
            return Err(refuse(format!("the publishers of {site} have yet to return")));
        }
        let (id, attribution) = (journal.revision, journal.attribution.clone());
        let drill = Drill { id, attribution, options, rounds, moves: 0, abort_cause: None };
        if let Some(window) =
            pair.spec.drill.blackout_within(journal.attribution.at, drill.max_duration())
            && !force
        {
            let cause = format!("it could run into the blackout window {window}");
            return Err(refuse(format!("{cause}; use --force to do it anyway")));
        }
        if let Some(obstacle) = self.obstacles(fleet, pair).first().filter(|_| !force) {
            return Err(refuse(format!("{obstacle}; use --force to do it anyway")));
        }
        let moved = if options.own_messages_only { "its own messages only" } else { "the routes" };
        let forced = if force { ", with force" } else { "" };
        let message = format!("started drill {id} of {name}, which moves {moved}{forced}");
        journal.record_with_note(EventKind::Drill, Subject::pair(name, None), message);
        self.pair_mut(name).drill = Some(drill);
        Ok(())
    }

    /// Returns the pair whose scheduled drill should start now. Scheduled drills run one at a time,
    /// so that pairs with the same schedule do not all move at once.
    pub fn pair_due_for_drill<'a>(&self, fleet: &'a Fleet, at: Timestamp) -> Option<&'a PairName> {
        let is_due = |pair: &&Pair| {
            let options = pair.spec.drill.options;
            let max_duration = |rounds: Vec<DrillRound>| Drill::max_duration_of(options, rounds);
            self.for_pair(pair).next_drill.is_some_and(|next| next <= at)
                && (pair.spec.drill)
                    .blackout_within(
                        at,
                        self.plan_rounds(fleet, pair).map(max_duration).unwrap_or_default(),
                    )
                    .is_none()
        };
        let due = fleet
            .pairs()
            .values()
            .filter(is_due)
            .min_by_key(|pair| self.for_pair(pair).next_drill)?;
        self.drills().next().is_none().then_some(&due.spec.name)
    }

    fn start_scheduled_drill(&mut self, fleet: &Fleet, name: &PairName, journal: &mut Journal) {
        let at = journal.attribution.at;
        let Some(pair) =
            fleet.pairs().get(name).filter(|_| self.pair_due_for_drill(fleet, at) == Some(name))
        else {
            return;
        };
        let (options, every) = (pair.spec.drill.options, pair.spec.drill.every.unwrap_or_default());
        journal.attribution.note = "scheduled".to_owned();
        let wait = match self.start_drill(fleet, name, options, false, journal) {
            Ok(()) => every,
            Err(refusal) => {
                let wait = every.min(POSTPONEMENT);
                let message = format!("put off by {}: {refusal}", humantime::format_duration(wait));
                journal.record(EventKind::Drill, Subject::pair(name, None), message);
                wait
            }
        };
        self.pair_mut(name).next_drill = Some(at.plus(wait));
    }

    /// Aborts the pair's drill, if one is running, and ends it without counts.
    pub(crate) fn end_drill(&mut self, spec: &PairSpec, cause: &str, journal: &mut Journal) {
        let pair = self.pair_mut(&spec.name);
        pair.abort_drill(spec, cause.to_owned(), journal);
        pair.finish_drill(spec, Vec::new(), journal);
    }

    /// Returns the drills that are running.
    pub fn drills(&self) -> impl Iterator<Item = (&PairName, &Drill)> {
        self.pairs.iter().filter_map(|(name, pair)| Some((name, pair.drill.as_ref()?)))
    }

    /// Returns the rounds that a drill of `pair` would have now, or the reason why it cannot be
    /// drilled.
    fn plan_rounds(&self, fleet: &Fleet, pair: &Pair) -> Result<Vec<DrillRound>, String> {
        let mut rounds = Vec::new();
        for (site, site_failover) in &self.for_pair(pair).sites {
            let view = self.view(fleet, pair, site);
            for candidate in &view.candidates {
                if candidate.fitness != Fitness::Good || candidate.verdict.health != Health::Healthy
                {
                    return Err(format!("as {site} sees it, {}", candidate.describe()));
                }
            }
            if view.is_frozen {
                return Err("automation is frozen".to_owned());
            }
            let from = view.target(site_failover).ok_or("publishing is paused")?;
            let to = view.other(from).ok_or("it has no standby")?;
            let site = (pair.spec.mode == Mode::ActiveActive).then(|| site.clone());
            rounds.push(DrillRound { site, from: from.name().clone(), to: to.name().clone() });
        }
        rounds.dedup();
        Ok(rounds)
    }

    /// Aborts each drill that could not be started now with the same rounds.
    pub(crate) fn abort_unsafe_drills(&mut self, fleet: &Fleet, journal: &mut Journal) {
        let causes: Vec<(&PairSpec, String)> = (fleet.pairs().values())
            .filter_map(|pair| {
                let drill = self.for_pair(pair).drill.as_ref()?;
                let cause = match self.plan_rounds(fleet, pair) {
                    Ok(rounds) if rounds == drill.rounds => return None,
                    Ok(_) => "the pair has been switched or changed".to_owned(),
                    Err(cause) => cause,
                };
                Some((&pair.spec, cause))
            })
            .collect();
        for (spec, cause) in causes {
            self.pair_mut(&spec.name).abort_drill(spec, cause, journal);
        }
    }

    /// Returns where the drill's own publisher for `round` publishes. If the drill moves the routes
    /// too, this is what every edge in the round's site is told.
    pub fn drill_target(
        &self,
        fleet: &Fleet,
        pair: &PairName,
        round: usize,
    ) -> Option<ClusterTarget> {
        let (pair_failover, pair) = self.pairs.get(pair).zip(fleet.pairs().get(pair))?;
        let drill = pair_failover.drill.as_ref()?;
        let DrillRound { site, from, to } = drill.rounds.get(round)?;
        let site = site.as_ref().or(pair_failover.sites.keys().next())?;
        if !drill.options.own_messages_only {
            return pair_failover.sites.get(site)?.directions.publish.clone();
        }
        let cluster = if drill.is_away(round) { to } else { from };
        self.view(fleet, pair, site).candidate(cluster).map(best_target)
    }
}

impl PairFailover {
    fn move_drill(&mut self, spec: &PairSpec, moves: u32, journal: &mut Journal) {
        let is_next = |drill: &&mut Drill| drill.abort_cause.is_none() && moves == drill.moves + 1;
        let Some(drill) = self.drill.as_mut().filter(is_next) else { return };
        let Some(DrillRound { site, from, to }) = drill.rounds.get(drill.moves as usize / 2) else {
            return;
        };
        drill.moves = moves;
        let sites = site.as_ref().map_or("every site", |site| site.as_str());
        let movement =
            if moves % 2 == 1 { format!("away, to {to}") } else { format!("back, to {from}") };
        let message = format!("drill {} moves {sites} {movement}", drill.id);
        journal.record(EventKind::Drill, Subject::pair(&spec.name, site.as_ref()), message);
    }

    pub(super) fn abort_drill(&mut self, spec: &PairSpec, cause: String, journal: &mut Journal) {
        let Some(drill) = self.drill.as_mut().filter(|drill| drill.abort_cause.is_none()) else {
            return;
        };
        let message = format!("drill {} is aborted: {cause}", drill.id);
        journal.record(EventKind::Drill, Subject::pair(&spec.name, None), message);
        drill.abort_cause = Some(cause);
    }

    fn finish_drill(&mut self, spec: &PairSpec, counts: Vec<RoundCounts>, journal: &mut Journal) {
        let Some(drill) = self.drill.take() else { return };
        // A slow drill must not make the next one follow at once.
        let earliest =
            spec.drill.every.map(|every| journal.attribution.at.plus(every.min(POSTPONEMENT)));
        self.next_drill = self.next_drill.max(earliest);
        let report = drill.into_report(counts);
        let RoundCounts { confirmed, lost, duplicated, stranded, longest_gap, .. } = report.total();
        let result = match report.failures.as_slice() {
            [] => "passed".to_owned(),
            failures => format!("FAILED ({})", failures.join("; ")),
        };
        let message = format!(
            "drill {} of {} {result}: {confirmed} confirmed, {lost} lost, {duplicated} duplicated, {stranded} stranded, longest gap {} ms",
            report.id,
            spec.name,
            longest_gap.as_millis()
        );
        journal.record(EventKind::Drill, Subject::pair(&spec.name, None), message);
        if let Some(event) = journal.events.last_mut() {
            event.drill = Some(Box::new(report));
        }
    }
}

impl Drill {
    /// Returns the longest time for which the drill can keep traffic away or moving.
    fn max_duration(&self) -> Duration {
        (self.options.hold() + self.move_limit() * 2) * self.rounds.len() as u32
    }

    fn max_duration_of(options: DrillOptions, rounds: Vec<DrillRound>) -> Duration {
        Self {
            id: 0,
            attribution: Default::default(),
            options,
            rounds,
            moves: 0,
            abort_cause: None,
        }
        .max_duration()
    }

    /// Decides whether the drill passed, and returns its report.
    fn into_report(self, mut counts: Vec<RoundCounts>) -> DrillReport {
        let max_gap = self.max_gap();
        counts.resize(self.rounds.len(), RoundCounts::default());
        let mut report = DrillReport {
            id: self.id,
            attribution: self.attribution,
            own_messages_only: self.options.own_messages_only,
            max_gap,
            rounds: self.rounds.into_iter().zip(counts).collect(),
            failures: Vec::new(),
        };
        let total = report.total();
        let no_traffic =
            report.rounds.iter().find(|(_, round_counts)| round_counts.confirmed_away == 0);
        let no_traffic =
            no_traffic.map(|(round, _)| format!("no traffic was seen on {}", round.to));
        let failures = [
            self.abort_cause.map(|cause| format!("aborted: {cause}")).or(no_traffic),
            (total.lost > 0).then(|| "confirmed messages were lost".to_owned()),
            (total.stranded > 0).then(|| "confirmed messages are stranded".to_owned()),
            (total.confirmed > 0 && total.longest_gap >= max_gap)
                .then(|| format!("the gap was not under {} ms", max_gap.as_millis())),
        ];
        report.failures.extend(failures.into_iter().flatten());
        report
    }
}
