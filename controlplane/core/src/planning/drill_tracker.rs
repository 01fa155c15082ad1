//! The leader's part of a drill: counts the drill's messages and decides when to make the next
//! move.

use std::time::Duration;

use tandem_ledger::Ledger;

use crate::base::{ClusterName, Tick};
use crate::failover::Drill;
use crate::history::{ConfirmTimeline, DrillRound, RoundCounts};

/// The maximum number of intervals in a timeline, which is stored in the history.
const MAX_TIMELINE_STEPS: u64 = 120;

/// How many confirms in a row from one cluster show that a publisher has moved to it.
const CONFIRMS_TO_SETTLE: u32 = 10;

/// What the leader should do next in a drill.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DrillAction {
    /// Do nothing yet.
    Wait,
    /// Make the next move, which brings the number of moves to this value.
    Move(u32),
    /// Abort the drill, for this cause.
    GiveUp(String),
    /// Stop publishing and count the messages.
    Stop,
}

/// The progress of one round's publisher.
#[derive(Debug, Default)]
struct PublisherProgress {
    ledger: Ledger,
    /// The cluster that confirmed last, when its run of confirms began, and the length of that run.
    confirm_run: Option<(ClusterName, Tick, u32)>,
    last_confirm: Option<Tick>,
    send_error: Option<String>,
    /// When the publisher was told to leave, and when it was told to return.
    moves: Vec<Tick>,
}

/// Tracks one drill's messages. Only the leader has a tracker, so a change of leader ends the
/// drill.
#[derive(Debug)]
pub struct DrillTracker {
    publishers: Vec<PublisherProgress>,
    /// The number of moves made, and when the tracker first saw the latest one.
    last_move: (u32, Tick),
    began: Tick,
}

impl DrillTracker {
    /// Creates a tracker for a drill that has made no move yet.
    pub fn new(drill: &Drill, now: Tick) -> Self {
        Self {
            publishers: drill.rounds.iter().map(|_| PublisherProgress::default()).collect(),
            last_move: (0, now),
            began: now,
        }
    }

    /// Records that `cluster` confirmed message `number` from the publisher of `round`.
    pub fn record_confirm(&mut self, round: usize, number: u64, cluster: &ClusterName, now: Tick) {
        let Some(publisher) = self.publishers.get_mut(round) else { return };
        publisher.ledger.confirm(number, cluster.as_str(), now);
        publisher.confirm_run.take_if(|(last, ..)| last != cluster);
        publisher.confirm_run.get_or_insert_with(|| (cluster.clone(), now, 0)).2 += 1;
        (publisher.last_confirm, publisher.send_error) = (Some(now), None);
    }

    /// Records that message `number` from the publisher of `round` was consumed.
    pub fn record_delivery(&mut self, round: usize, number: u64) {
        if let Some(publisher) = self.publishers.get_mut(round) {
            publisher.ledger.deliver(number);
        }
    }

    /// Records that the publisher of `round` failed to send. It will try again.
    pub fn record_send_error(&mut self, round: usize, send_error: String) {
        if let Some(publisher) = self.publishers.get_mut(round) {
            publisher.send_error = Some(send_error);
        }
    }

    /// Returns what the leader should do now. The next move is made once every publisher gets its
    /// confirms from the cluster that it should be on.
    pub fn next_action(&mut self, drill: &Drill, now: Tick) -> DrillAction {
        if drill.abort_cause.is_some() {
            return DrillAction::Stop;
        }
        if self.last_move.0 != drill.moves {
            self.last_move = (drill.moves, now);
            for (i, publisher) in self.publishers.iter_mut().enumerate() {
                if drill.is_away(i) != (publisher.moves.len() == 1) {
                    publisher.moves.push(now);
                }
            }
        }
        // After such a gap the drill has already failed, and the routes' publishers are waiting
        // too.
        let mut confirms = self.publishers.iter().filter_map(|publisher| publisher.last_confirm);
        if !drill.options.own_messages_only && confirms.any(|at| now >= at + drill.max_gap()) {
            return DrillAction::GiveUp(
                "publishing has stopped for longer than the drill's maximum gap".to_owned(),
            );
        }
        let mut action = DrillAction::Move(drill.moves + 1);
        for (i, (round, publisher)) in drill.rounds.iter().zip(&self.publishers).enumerate() {
            let (cluster, hold) = match drill.is_away(i) {
                true => (&round.to, drill.options.hold()),
                false => (&round.from, Duration::ZERO),
            };
            let confirm_run = publisher
                .confirm_run
                .as_ref()
                .filter(|(on, _, length)| on == cluster && *length >= CONFIRMS_TO_SETTLE);
            match confirm_run {
                Some((_, since, _)) if now >= *since + hold => {}
                None if now >= self.last_move.1 + drill.move_limit() => {
                    let why = publisher.send_error.as_ref().map(|why| format!(": {why}"));
                    let why = why.unwrap_or_default();
                    return DrillAction::GiveUp(format!(
                        "{cluster} does not confirm its messages{why}"
                    ));
                }
                _ => action = DrillAction::Wait,
            }
        }
        let is_last = drill.moves as usize == drill.rounds.len() * 2;
        if is_last && action != DrillAction::Wait { DrillAction::Stop } else { action }
    }

    fn timeline(
        &self,
        round: &DrillRound,
        publisher: &PublisherProgress,
        end: Tick,
    ) -> ConfirmTimeline {
        let millis = |at: Tick| at.saturating_sub(self.began).as_millis() as u64;
        let step_ms = (millis(end) / MAX_TIMELINE_STEPS + 1).next_multiple_of(100);
        let steps = vec![0; (millis(end) / step_ms + 1) as usize];
        let mut timeline = ConfirmTimeline {
            step_ms,
            home: steps.clone(),
            away: steps,
            moves_ms: publisher.moves.iter().copied().map(millis).collect(),
        };
        for (at, cluster) in publisher.ledger.confirms() {
            let counts =
                if cluster == round.to.as_str() { &mut timeline.away } else { &mut timeline.home };
            counts
                .get_mut((millis(at) / step_ms) as usize)
                .into_iter()
                .for_each(|count| *count += 1);
        }
        timeline
    }

    /// Returns the counts of each round. Publishing ended at `end`, and the clusters in
    /// `unreadable` cannot be read.
    pub fn round_counts(
        &self,
        rounds: &[DrillRound],
        end: Tick,
        unreadable: &[&str],
    ) -> Vec<RoundCounts> {
        let round_counts = rounds.iter().zip(&self.publishers).map(|(round, publisher)| {
            let counts = publisher.ledger.counts(end, unreadable);
            RoundCounts {
                confirmed: counts.confirmed,
                confirmed_away: counts.by_cluster.get(round.to.as_str()).copied().unwrap_or(0),
                lost: counts.lost,
                duplicated: counts.duplicated,
                stranded: counts.stranded,
                // Whole milliseconds, because that is how the gap is stored.
                longest_gap: Duration::from_millis(counts.longest_gap.as_millis() as u64),
                timeline: Some(self.timeline(round, publisher, end)),
            }
        });
        round_counts.collect()
    }
}
