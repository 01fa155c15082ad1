//! Compares draining a broker with relocating it.

use std::time::Duration;

use crate::base::short_list;
use crate::fleet::Cluster;
use crate::scaling::{Assessment, BrokerContents, DrainRate, OperationKind, Remainder};

/// The time that it takes to stop a broker, start it again and have it discovered.
const RESTART_TIME: Duration = Duration::from_secs(120);
/// The longest drain that is always preferred to a relocation. A drain is worth waiting for,
/// because it leaves one broker fewer and needs no outage.
const MAX_PREFERRED_DRAIN_TIME: Duration = Duration::from_secs(24 * 3600);

/// One way to free a broker's host: a drain or a relocation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ScaleInOption {
    /// About how long the operation takes, or `None` if it would not end.
    pub time: Option<Duration>,
    /// Why the operation would be refused, if it would be.
    pub obstacle: Option<String>,
    /// The operation's drawbacks, written for people.
    pub drawbacks: Vec<String>,
}

/// A comparison of draining a broker with relocating it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScaleInComparison {
    /// What draining the broker would involve.
    pub drain: ScaleInOption,
    /// What relocating the broker would involve.
    pub relocate: ScaleInOption,
    /// The better operation, or `None` if both would be refused.
    pub advice: Option<OperationKind>,
    /// The reason for the advice.
    pub reason: String,
}

impl ScaleInComparison {
    /// Compares the two operations for a broker of `cluster` whose disk can be copied at
    /// `copy_rate` bytes a second. The assessments are for a drain and for a relocation.
    pub fn new(
        cluster: &Cluster,
        [assessment, for_relocation]: [&Assessment; 2],
        (contents, remainders, drain_rate): (&BrokerContents, &[Remainder], &DrainRate),
        copy_rate: u64,
    ) -> Self {
        let (refresh, sole_writer_topics) =
            (cluster.spec.route_refresh, assessment.topics_without_other_writer(&cluster.registry));
        let copy_time = Duration::from_secs(
            contents.log.end.saturating_sub(contents.log.start).div_ceil(copy_rate.max(1)),
        );
        let format_time = |time: Duration| humantime::format_duration(time).to_string();
        let mut drain = ScaleInOption {
            time: drain_rate
                .estimate(contents, remainders)
                .map(|time| time.saturating_add(refresh)),
            obstacle: assessment.obstacle.clone().or(sole_writer_topics
                .as_ref()
                .map(|topics| format!("it is the last writable broker of {topics}"))),
            drawbacks: remainders
                .iter()
                .filter(|remainder| !remainder.can_clear)
                .map(|remainder| format!("it needs a waiver for {remainder}"))
                .collect(),
        };
        let outage = copy_time.saturating_add(RESTART_TIME);
        let mut relocate = ScaleInOption {
            time: Some(outage.saturating_add(refresh)),
            obstacle: for_relocation.obstacle.clone(),
            drawbacks: vec![format!(
                "its messages cannot be read for about {}",
                format_time(outage)
            )],
        };
        relocate.drawbacks.extend(
            sole_writer_topics.map(|topics| format!("nothing can be sent to {topics} meanwhile")),
        );
        if contents.timed > 0 {
            drain.drawbacks.push(format!(
                "its timers hold {} messages and pops, for up to {}",
                contents.timed,
                format_time(contents.inventory.settings.max_timer_delay)
            ));
        }
        if !assessment.ordered.is_empty() {
            let hold = format!(
                "sends to {} wait until their queues on it have been read",
                short_list(&assessment.ordered)
            );
            drain.drawbacks.push(hold.clone());
            relocate.drawbacks.push(hold);
        }
        let (advice, reason) = match (&drain.obstacle, drain.time) {
            (Some(why), _) if relocate.obstacle.is_some() => (None, why.clone()),
            (Some(why), _) => {
                (Some(OperationKind::Relocate), format!("a drain would be refused: {why}"))
            }
            (_, None) => (
                Some(OperationKind::Relocate),
                "a drain would not end unless messages were given up".into(),
            ),
            (_, Some(time)) if time > MAX_PREFERRED_DRAIN_TIME && Some(time) > relocate.time => (
                Some(OperationKind::Relocate),
                format!("a drain would take about {}", format_time(time)),
            ),
            (_, Some(time)) => (
                Some(OperationKind::Drain),
                format!("it takes about {}, and every message stays readable", format_time(time)),
            ),
        };
        Self { drain, relocate, advice, reason }
    }
}
