//! The leader's side of a drill: counts its messages, and says when to make the next move.

use std::time::Duration;

use tandem_ledger::Ledger;

use super::{Drill, Plot, Round, Tally};
use crate::names::ClusterName;
use crate::time::Tick;

/// The most counts in a plot, which is stored.
const PLOT_STEPS: u64 = 120;

/// Confirms in a row that show a publisher to be on a cluster.
const SETTLED: u32 = 10;

/// What the leader should do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cue {
    /// Nothing yet.
    Wait,
    /// Make the move that brings the count to this.
    Move(u32),
    /// Abort the drill, for this cause.
    GiveUp(String),
    /// Stop publishing, and count.
    Stop,
}

/// One round's publisher.
#[derive(Debug, Default)]
struct Stream {
    ledger: Ledger,
    /// The cluster that confirmed last, since when it has, and how often.
    run: Option<(ClusterName, Tick, u32)>,
    last_confirm: Option<Tick>,
    trouble: Option<String>,
    /// When it was told to leave, and to return.
    moves: Vec<Tick>,
}

/// Follows one drill's messages. It lives on the leader alone, so a drill ends with its leader.
#[derive(Debug)]
pub struct Conductor {
    streams: Vec<Stream>,
    /// The moves made, and when the last was seen.
    moved: (u32, Tick),
    began: Tick,
}

impl Conductor {
    /// For a drill that has made no move yet.
    pub fn new(drill: &Drill, now: Tick) -> Self {
        Self {
            streams: drill.rounds.iter().map(|_| Stream::default()).collect(),
            moved: (0, now),
            began: now,
        }
    }

    /// `cluster` confirmed that message of that round's publisher.
    pub fn confirmed(&mut self, round: usize, number: u64, cluster: &ClusterName, now: Tick) {
        let Some(stream) = self.streams.get_mut(round) else { return };
        stream.ledger.confirm(number, cluster.as_str(), now);
        stream.run.take_if(|(last, ..)| last != cluster);
        stream.run.get_or_insert_with(|| (cluster.clone(), now, 0)).2 += 1;
        (stream.last_confirm, stream.trouble) = (Some(now), None);
    }

    /// That message was consumed.
    pub fn delivered(&mut self, round: usize, number: u64) {
        if let Some(stream) = self.streams.get_mut(round) {
            stream.ledger.deliver(number);
        }
    }

    /// That round's publisher failed to send, and will try again.
    pub fn troubled(&mut self, round: usize, trouble: String) {
        if let Some(stream) = self.streams.get_mut(round) {
            stream.trouble = Some(trouble);
        }
    }

    /// The next move is made when every publisher is seen where it should be.
    pub fn cue(&mut self, drill: &Drill, now: Tick) -> Cue {
        if drill.aborted.is_some() {
            return Cue::Stop;
        }
        if self.moved.0 != drill.moves {
            self.moved = (drill.moves, now);
            for (i, stream) in self.streams.iter_mut().enumerate() {
                if drill.is_away(i) != (stream.moves.len() == 1) {
                    stream.moves.push(now);
                }
            }
        }
        // It has failed by then, and the routes' publishers are waiting too.
        let mut confirms = self.streams.iter().filter_map(|stream| stream.last_confirm);
        if !drill.terms.own_messages_only && confirms.any(|at| now >= at + drill.max_gap()) {
            return Cue::GiveUp("publishing has stopped for longer than is allowed".to_owned());
        }
        let mut cue = Cue::Move(drill.moves + 1);
        for (i, (round, stream)) in drill.rounds.iter().zip(&self.streams).enumerate() {
            let (cluster, hold) = match drill.is_away(i) {
                true => (&round.to, drill.terms.hold()),
                false => (&round.from, Duration::ZERO),
            };
            let run = stream.run.as_ref().filter(|(on, _, run)| on == cluster && *run >= SETTLED);
            match run {
                Some((_, since, _)) if now >= *since + hold => {}
                None if now >= self.moved.1 + drill.move_limit() => {
                    let why = stream.trouble.as_ref().map(|why| format!(": {why}"));
                    let why = why.unwrap_or_default();
                    return Cue::GiveUp(format!("{cluster} does not confirm its messages{why}"));
                }
                _ => cue = Cue::Wait,
            }
        }
        let is_last = drill.moves as usize == drill.rounds.len() * 2;
        if is_last && cue != Cue::Wait { Cue::Stop } else { cue }
    }

    fn plot(&self, round: &Round, stream: &Stream, end: Tick) -> Plot {
        let millis = |at: Tick| at.saturating_sub(self.began).as_millis() as u64;
        let step_ms = (millis(end) / PLOT_STEPS + 1).next_multiple_of(100);
        let steps = vec![0; (millis(end) / step_ms + 1) as usize];
        let mut plot = Plot {
            step_ms,
            home: steps.clone(),
            away: steps,
            moves_ms: stream.moves.iter().copied().map(millis).collect(),
        };
        for (at, cluster) in stream.ledger.confirms() {
            let counts = if cluster == round.to.as_str() { &mut plot.away } else { &mut plot.home };
            counts
                .get_mut((millis(at) / step_ms) as usize)
                .into_iter()
                .for_each(|count| *count += 1);
        }
        plot
    }

    /// The counts, when publishing ended at `end` and those clusters cannot be read.
    pub fn tallies(&self, rounds: &[Round], end: Tick, unreadable: &[&str]) -> Vec<Tally> {
        let tallies = rounds.iter().zip(&self.streams).map(|(round, stream)| {
            let counts = stream.ledger.counts(end, unreadable);
            Tally {
                confirmed: counts.confirmed,
                confirmed_away: counts.by_cluster.get(round.to.as_str()).copied().unwrap_or(0),
                lost: counts.lost,
                duplicated: counts.duplicated,
                stranded: counts.stranded,
                // As it is stored.
                longest_gap: Duration::from_millis(counts.longest_gap.as_millis() as u64),
                plot: Some(self.plot(round, stream, end)),
            }
        });
        tallies.collect()
    }
}
