//! Each cluster's backlog and publish rate over the last hour, as this node has read them.

use std::collections::VecDeque;
use std::time::Duration;

use tandem_core::base::Timestamp;

/// How far back a trend goes.
pub(crate) const TREND_SPAN: Duration = Duration::from_secs(3600);
/// Of the readings within one such time, only the last is kept.
pub(crate) const TREND_STEP: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
pub(crate) struct Reading {
    pub(crate) at: Timestamp,
    pub(crate) backlog: u64,
    /// Messages a second, if the cluster tells.
    pub(crate) rate: Option<u64>,
    /// For RocketMQ, how many messages the cluster has ever stored.
    pub(crate) stored: Option<u64>,
}

/// The readings of one cluster, oldest first. The last is kept however old it gets.
#[derive(Default)]
pub(crate) struct Trend(pub(crate) VecDeque<Reading>);

impl Trend {
    pub(crate) fn add(&mut self, mut reading: Reading) {
        if let Some(&last) = self.0.back() {
            let more =
                reading.stored.zip(last.stored).and_then(|(now, before)| now.checked_sub(before));
            let millis = reading.at.since(last.at).as_millis() as u64;
            reading.rate =
                reading.rate.or(more.and_then(|it| it.saturating_mul(1_000).checked_div(millis)));
            let step = |it: &Reading| it.at.0 / TREND_STEP.as_millis() as u64;
            self.0.truncate(self.0.len() - usize::from(step(&last) == step(&reading)));
        }
        self.0.retain(|it| reading.at.since(it.at) <= TREND_SPAN);
        self.0.push_back(reading);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_an_hour_and_turns_totals_into_rates() {
        let mut trend = Trend::default();
        for second in (0..10_000).step_by(5) {
            trend.add(Reading {
                at: Timestamp(second * 1_000),
                backlog: 0,
                rate: None,
                stored: Some(second * 7),
            });
        }
        assert!(
            (240..=241).contains(&trend.0.len()) && trend.0.iter().all(|it| it.rate == Some(7))
        );
    }
}
