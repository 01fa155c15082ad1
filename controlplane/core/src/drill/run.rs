//! Starts, moves, aborts and judges drills, in the state machine.

use std::time::Duration;

use super::{Drill, DrillOrder, DrillReport, DrillStep, DrillTerms, Round, Tally};
use crate::command::Refusal;
use crate::directions::{Target, target};
use crate::event::{EventKind, Journal, Subject};
use crate::failover::{Fitness, Outlook};
use crate::fleet::Mode;
use crate::limits;
use crate::names::PairName;
use crate::state::{Pair, State};
use crate::time::Timestamp;
use crate::verdict::Health;

/// How long a scheduled drill is put off when the pair is in no state for one.
const PUT_OFF: Duration = Duration::from_secs(3600);

impl State {
    pub(crate) fn drill(
        &mut self,
        DrillOrder { pair: name, step }: DrillOrder,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let pair = self.pairs.get_mut(&name).ok_or_else(|| Refusal::missing("pair", &name))?;
        let running = pair.drill.as_ref().map(|drill| drill.id);
        match step {
            DrillStep::Start { terms, force } => self.start_drill(&name, terms, force, journal)?,
            DrillStep::StartScheduled => self.start_scheduled(&name, journal),
            DrillStep::Abort if running.is_none() => {
                return Err(Refusal::NotFound(format!("no drill of {name} is running")));
            }
            DrillStep::Abort => pair.abort_drill(format!("ordered {}", journal.order), journal),
            DrillStep::Move { id, moves } if running == Some(id) => pair.move_drill(moves, journal),
            DrillStep::GiveUp { id, cause } if running == Some(id) => {
                pair.abort_drill(cause, journal)
            }
            DrillStep::Finish { id, tallies } if running == Some(id) => {
                pair.finish_drill(tallies, journal)
            }
            DrillStep::Move { .. } | DrillStep::GiveUp { .. } | DrillStep::Finish { .. } => {}
        }
        Ok(())
    }

    fn start_drill(
        &mut self,
        name: &PairName,
        terms: DrillTerms,
        force: bool,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let pair = self.pairs.get(name).ok_or_else(|| Refusal::missing("pair", name))?;
        let refuse = |cause: String| Refusal::Unsafe(format!("{name} cannot be drilled: {cause}"));
        if self.is_rocketmq(name) {
            return Err(refuse("drills are for RabbitMQ; rehearse with `tandem switch`".into()));
        }
        if let Some(drill) = &pair.drill {
            return Err(refuse(format!("one is running, ordered {}", drill.order)));
        }
        if self.drills().count() >= limits::DRILLS {
            return Err(refuse(format!("the limit is {} drills at once", limits::DRILLS)));
        }
        if let Some(pause) = pair.gate.pause(false) {
            return Err(refuse(pause));
        }
        let rounds = self.rounds(pair).map_err(refuse)?;
        if let Some(site) =
            pair.steering.keys().find(|site| self.awaited_return(pair, site).is_some())
        {
            return Err(refuse(format!("the publishers of {site} have yet to return")));
        }
        let (id, order) = (journal.revision, journal.order.clone());
        let drill = Drill { id, order, terms, rounds, moves: 0, aborted: None };
        if let Some(window) = pair.spec.drill.blackout_within(journal.order.at, drill.longest())
            && !force
        {
            let cause = format!("it could run into the blackout window {window}");
            return Err(refuse(format!("{cause}; use --force to do it anyway")));
        }
        if let Some(obstacle) = self.obstacles(pair).first().filter(|_| !force) {
            return Err(refuse(format!("{obstacle}; use --force to do it anyway")));
        }
        let moved = if terms.own_messages_only { "its own messages only" } else { "the routes" };
        let forced = if force { ", with force" } else { "" };
        let message = format!("started drill {id} of {name}, which moves {moved}{forced}");
        journal.record_order(EventKind::Drill, Subject::pair(name, None), message);
        self.pairs.entry(name.clone()).and_modify(|pair| pair.drill = Some(drill));
        Ok(())
    }

    /// The pair whose scheduled drill should start. They go one at a time, so that pairs with the
    /// same schedule do not all move at once.
    pub fn drill_due(&self, at: Timestamp) -> Option<&PairName> {
        let is_due = |pair: &&Pair| {
            let terms = pair.spec.drill.terms;
            let longest = |rounds: Vec<Round>| Drill::longest_of(terms, rounds);
            pair.next_drill.is_some_and(|next| next <= at)
                && (pair.spec.drill)
                    .blackout_within(at, self.rounds(pair).map(longest).unwrap_or_default())
                    .is_none()
        };
        let due = self.pairs.values().filter(is_due).min_by_key(|pair| pair.next_drill)?;
        self.drills().next().is_none().then_some(&due.spec.name)
    }

    fn start_scheduled(&mut self, name: &PairName, journal: &mut Journal) {
        let at = journal.order.at;
        let Some(pair) = self.pairs.get(name).filter(|_| self.drill_due(at) == Some(name)) else {
            return;
        };
        let (terms, every) = (pair.spec.drill.terms, pair.spec.drill.every.unwrap_or_default());
        journal.order.note = "scheduled".to_owned();
        let wait = match self.start_drill(name, terms, false, journal) {
            Ok(()) => every,
            Err(refusal) => {
                let wait = every.min(PUT_OFF);
                let message = format!("put off by {}: {refusal}", humantime::format_duration(wait));
                journal.record(EventKind::Drill, Subject::pair(name, None), message);
                wait
            }
        };
        self.pairs.entry(name.clone()).and_modify(|pair| pair.next_drill = Some(at.plus(wait)));
    }

    /// The drills under way.
    pub fn drills(&self) -> impl Iterator<Item = (&PairName, &Drill)> {
        self.pairs.iter().filter_map(|(name, pair)| Some((name, pair.drill.as_ref()?)))
    }

    /// What a drill of `pair` would do now, or why there can be none.
    fn rounds(&self, pair: &Pair) -> Result<Vec<Round>, String> {
        let mut rounds = Vec::new();
        for (site, steering) in &pair.steering {
            let outlook = Outlook::of(self, pair, site);
            for side in &outlook.sides {
                if side.fitness != Fitness::Good || side.verdict.health != Health::Healthy {
                    return Err(format!("as {site} sees it, {}", side.condition()));
                }
            }
            if outlook.frozen {
                return Err("automation is frozen".to_owned());
            }
            let from = outlook.target(steering).ok_or("publishing is paused")?;
            let to = outlook.other(from).ok_or("it has no standby")?;
            let site = (pair.spec.mode == Mode::ActiveActive).then(|| site.clone());
            rounds.push(Round { site, from: from.name().clone(), to: to.name().clone() });
        }
        rounds.dedup();
        Ok(rounds)
    }

    /// A drill goes on only while it could be started just as it was.
    pub(crate) fn abort_unsafe_drills(&mut self, journal: &mut Journal) {
        let causes: Vec<(PairName, String)> = (self.pairs.values())
            .filter_map(|pair| {
                let drill = pair.drill.as_ref()?;
                let cause = match self.rounds(pair) {
                    Ok(rounds) if rounds == drill.rounds => return None,
                    Ok(_) => "the pair has been switched or changed".to_owned(),
                    Err(cause) => cause,
                };
                Some((pair.spec.name.clone(), cause))
            })
            .collect();
        for (name, cause) in causes {
            self.pairs.entry(name).and_modify(|pair| pair.abort_drill(cause, journal));
        }
    }

    /// Where the drill's own publisher for `round` is sent. Unless the routes are left alone, that
    /// is what every edge of its site is told.
    pub fn drill_target(&self, pair: &PairName, round: usize) -> Option<Target> {
        let pair = self.pairs.get(pair)?;
        let drill = pair.drill.as_ref()?;
        let Round { site, from, to } = drill.rounds.get(round)?;
        let site = site.as_ref().or(pair.steering.keys().next())?;
        if !drill.terms.own_messages_only {
            return pair.steering.get(site)?.heading.publish.clone();
        }
        let cluster = if drill.is_away(round) { to } else { from };
        Outlook::of(self, pair, site).candidate(cluster).map(target)
    }
}

impl Pair {
    fn move_drill(&mut self, moves: u32, journal: &mut Journal) {
        let is_next = |drill: &&mut Drill| drill.aborted.is_none() && moves == drill.moves + 1;
        let Some(drill) = self.drill.as_mut().filter(is_next) else { return };
        let Some(Round { site, from, to }) = drill.rounds.get(drill.moves as usize / 2) else {
            return;
        };
        drill.moves = moves;
        let whose = site.as_ref().map_or("every site", |site| site.as_str());
        let way =
            if moves % 2 == 1 { format!("away, to {to}") } else { format!("back, to {from}") };
        let message = format!("drill {} moves {whose} {way}", drill.id);
        journal.record(EventKind::Drill, Subject::pair(&self.spec.name, site.as_ref()), message);
    }

    pub(crate) fn abort_drill(&mut self, cause: String, journal: &mut Journal) {
        let Some(drill) = self.drill.as_mut().filter(|drill| drill.aborted.is_none()) else {
            return;
        };
        let message = format!("drill {} is aborted: {cause}", drill.id);
        journal.record(EventKind::Drill, Subject::pair(&self.spec.name, None), message);
        drill.aborted = Some(cause);
    }

    pub(crate) fn finish_drill(&mut self, tallies: Vec<Tally>, journal: &mut Journal) {
        let Some(drill) = self.drill.take() else { return };
        // A slow drill must not make the next one follow at once.
        let earliest = self.spec.drill.every.map(|every| journal.order.at.plus(every.min(PUT_OFF)));
        self.next_drill = self.next_drill.max(earliest);
        let report = drill.judge(tallies);
        let Tally { confirmed, lost, duplicated, stranded, longest_gap, .. } = report.total();
        let verdict = match report.failures.as_slice() {
            [] => "passed".to_owned(),
            failures => format!("FAILED ({})", failures.join("; ")),
        };
        let message = format!(
            "drill {} of {} {verdict}: {confirmed} confirmed, {lost} lost, {duplicated} duplicated, {stranded} stranded, longest gap {} ms",
            report.id,
            self.spec.name,
            longest_gap.as_millis()
        );
        journal.record(EventKind::Drill, Subject::pair(&self.spec.name, None), message);
        if let Some(event) = journal.events.last_mut() {
            event.drill = Some(Box::new(report));
        }
    }
}

impl Drill {
    /// How long it can keep traffic away or moving.
    fn longest(&self) -> Duration {
        (self.terms.hold() + self.move_limit() * 2) * self.rounds.len() as u32
    }

    fn longest_of(terms: DrillTerms, rounds: Vec<Round>) -> Duration {
        Self { id: 0, order: Default::default(), terms, rounds, moves: 0, aborted: None }.longest()
    }

    fn judge(self, mut tallies: Vec<Tally>) -> DrillReport {
        let max_gap = self.max_gap();
        tallies.resize(self.rounds.len(), Tally::default());
        let mut report = DrillReport {
            id: self.id,
            order: self.order,
            own_messages_only: self.terms.own_messages_only,
            max_gap,
            rounds: self.rounds.into_iter().zip(tallies).collect(),
            failures: Vec::new(),
        };
        let total = report.total();
        let unseen = report.rounds.iter().find(|(_, tally)| tally.confirmed_away == 0);
        let unseen = unseen.map(|(round, _)| format!("no traffic was seen on {}", round.to));
        let failures = [
            self.aborted.map(|cause| format!("aborted: {cause}")).or(unseen),
            (total.lost > 0).then(|| "confirmed messages were lost".to_owned()),
            (total.stranded > 0).then(|| "confirmed messages are stranded".to_owned()),
            (total.confirmed > 0 && total.longest_gap >= max_gap)
                .then(|| format!("the gap was not under {} ms", max_gap.as_millis())),
        ];
        report.failures.extend(failures.into_iter().flatten());
        report
    }
}
