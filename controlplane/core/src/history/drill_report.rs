//! The result of a drill, as the history keeps it.

use std::time::Duration;

use crate::base::{Attribution, ClusterName, Revision, SiteName};

/// One round of a drill: a move to the other cluster, and the move back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DrillRound {
    /// The site whose publishers move. `None` means every site, as in a single-active pair.
    pub site: Option<SiteName>,
    /// The cluster that the publishers start on.
    pub from: ClusterName,
    /// The cluster that the publishers move to.
    pub to: ClusterName,
}

/// What became of the messages that one round's publisher sent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RoundCounts {
    /// Messages that either cluster confirmed.
    pub confirmed: u64,
    /// Messages confirmed by the cluster that the round moved to.
    pub confirmed_away: u64,
    /// Messages that were confirmed but not delivered, although their cluster could be read.
    pub lost: u64,
    /// Deliveries beyond the first of each message.
    pub duplicated: u64,
    /// Messages that were confirmed and remain on a cluster that could not be read.
    pub stranded: u64,
    /// The longest time without a confirm.
    pub longest_gap: Duration,
    /// The round's confirms over time. A total of several rounds has none.
    pub timeline: Option<ConfirmTimeline>,
}

/// One publisher's confirms over time, from the start of a drill.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConfirmTimeline {
    /// The length of the interval that each count covers.
    pub step_ms: u64,
    /// The confirms in each interval from the cluster that the publisher started on.
    pub home: Vec<u32>,
    /// The confirms in each interval from the other cluster.
    pub away: Vec<u32>,
    /// When the publisher was told to leave, and when it was told to return.
    pub moves_ms: Vec<u64>,
}

/// How a drill ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DrillReport {
    /// The revision of the log entry that started the drill.
    pub id: Revision,
    /// Who started the drill, when and why.
    pub attribution: Attribution,
    /// Whether the drill moved only its own messages, and left the routes where they were.
    pub own_messages_only: bool,
    /// The limit on the time without a confirm. A gap this long fails the drill.
    pub max_gap: Duration,
    /// Each round, with its counts.
    pub rounds: Vec<(DrillRound, RoundCounts)>,
    /// The reasons why the drill failed. It passed if there are none.
    pub failures: Vec<String>,
}

impl DrillReport {
    /// Returns the total counts of all rounds.
    pub fn total(&self) -> RoundCounts {
        self.rounds.iter().fold(RoundCounts::default(), |total, (_, counts)| RoundCounts {
            confirmed: total.confirmed + counts.confirmed,
            confirmed_away: total.confirmed_away + counts.confirmed_away,
            lost: total.lost + counts.lost,
            duplicated: total.duplicated + counts.duplicated,
            stranded: total.stranded + counts.stranded,
            longest_gap: total.longest_gap.max(counts.longest_gap),
            timeline: None,
        })
    }
}
