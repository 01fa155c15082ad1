//! Compares draining a broker with relocating it.

use std::time::Duration;

use super::{Assessment, Goal, Holdings, Pace, Remain};
use crate::state::Cluster;
use crate::words::some;

/// What it takes to stop a broker, start it and have it found.
const RESTART: Duration = Duration::from_secs(120);
/// A drain leaves one broker fewer and needs no outage, which is worth this much waiting.
const PATIENCE: Duration = Duration::from_secs(24 * 3600);

/// One way to free a host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Way {
    /// About how long it takes, if it ends.
    pub time: Option<Duration>,
    /// Why it would be refused.
    pub obstacle: Option<String>,
    /// What it costs.
    pub drawbacks: Vec<String>,
}

/// Both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Comparison {
    /// Draining it.
    pub drain: Way,
    /// Relocating it.
    pub relocate: Way,
    /// The better, unless both would be refused.
    pub advice: Option<Goal>,
    /// Why.
    pub reason: String,
}

impl Comparison {
    /// For a broker of `cluster`, whose disk can be copied at `copy_rate` bytes a second.
    pub fn new(
        cluster: &Cluster,
        found: &Assessment,
        (holdings, remains, pace): (&Holdings, &[Remain], &Pace),
        copy_rate: u64,
    ) -> Self {
        let (refresh, alone) = (cluster.spec.route_refresh, found.last_writer_of(&cluster.roll));
        let copying = Duration::from_secs(
            holdings.log.end.saturating_sub(holdings.log.start).div_ceil(copy_rate.max(1)),
        );
        let show = |time: Duration| humantime::format_duration(time).to_string();
        let mut drain = Way {
            time: pace.estimate(holdings, remains).map(|time| time.saturating_add(refresh)),
            obstacle: found.obstacle.clone().or(alone
                .as_ref()
                .map(|topics| format!("it is the last writable broker of {topics}"))),
            drawbacks: remains
                .iter()
                .filter(|remain| !remain.ends)
                .map(|remain| format!("it needs a waiver for {remain}"))
                .collect(),
        };
        let outage = copying.saturating_add(RESTART);
        let mut relocate = Way {
            time: Some(outage.saturating_add(refresh)),
            obstacle: found.obstacle.clone(),
            drawbacks: vec![format!("its messages cannot be read for about {}", show(outage))],
        };
        relocate
            .drawbacks
            .extend(alone.map(|topics| format!("nothing can be sent to {topics} meanwhile")));
        if holdings.timed > 0 {
            drain.drawbacks.push(format!(
                "its timers hold {} messages and pops, for up to {}",
                holdings.timed,
                show(holdings.inventory.settings.longest_timer)
            ));
        }
        if !found.ordered.is_empty() {
            drain.drawbacks.push(format!(
                "the producers of {} must pause for all that time to keep their order",
                some(&found.ordered)
            ));
            relocate.drawbacks.push(format!(
                "the producers of {} must pause while it moves to keep their order",
                some(&found.ordered)
            ));
        }
        let (advice, reason) = match (&drain.obstacle, drain.time) {
            (Some(why), _) if relocate.obstacle.is_some() => (None, why.clone()),
            (Some(why), _) => (Some(Goal::Relocate), format!("a drain would be refused: {why}")),
            _ if !found.ordered.is_empty() => (
                Some(Goal::Relocate),
                "the keys of its ordered topics come back to their queues".into(),
            ),
            (_, None) => {
                (Some(Goal::Relocate), "a drain would not end unless messages were given up".into())
            }
            (_, Some(time)) if time > PATIENCE && Some(time) > relocate.time => {
                (Some(Goal::Relocate), format!("a drain would take about {}", show(time)))
            }
            (_, Some(time)) => (
                Some(Goal::Drain),
                format!("it takes about {}, and every message stays readable", show(time)),
            ),
        };
        Self { drain, relocate, advice, reason }
    }
}
