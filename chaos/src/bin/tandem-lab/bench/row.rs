//! A row of the table, and of `bench.json`.

use std::time::Duration;

use serde_json::{Value, json};

/// What Tandem's median should be, by itself or divided by the peer's.
#[derive(Clone, Copy)]
pub(super) enum Goal {
    None,
    AtMost(f64),
    RatioAtMost(f64),
    RatioAtLeast(f64),
}

pub(super) fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// Returns the sample below which the fraction `share` of the samples lie.
pub(super) fn quantile(samples: &mut [f64], share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    let last = samples.len().saturating_sub(1);
    samples.get(last.min((samples.len() as f64 * share) as usize)).copied().unwrap_or(f64::NAN)
}

/// Returns the minimum, the median and the maximum.
fn spread(samples: &mut [f64]) -> Option<[f64; 3]> {
    (!samples.is_empty()).then(|| [0.0, 0.5, 1.0].map(|share| quantile(samples, share)))
}

fn cell(spread: Option<[f64; 3]>) -> String {
    let Some([least, median, most]) = spread else { return String::new() };
    let digits = [100.0, 10.0].iter().filter(|bound| median < **bound).count();
    format!("{median:.digits$} ({least:.digits$}-{most:.digits$})")
}

fn print([name, unit, ours, theirs, ratio, goal]: [&str; 6]) {
    let line = format!("{name:<66} {unit:<6} {ours:<23} {theirs:<21} {ratio:>5}  {goal}");
    println!("{}", line.trim_end());
}

pub(super) fn print_heading() {
    print(["WORK", "UNIT", "TANDEM", "PEER", "RATIO", "GOAL"]);
}

/// Prints a row that has no peer, and returns it as JSON. The goal is an upper bound.
pub(super) fn row(name: &str, unit: &str, goal: Option<f64>, samples: Vec<f64>) -> Value {
    versus(name, unit, goal.map_or(Goal::None, Goal::AtMost), [samples, Vec::new()])
}

/// Prints a row with Tandem's samples and the peer's, and returns it as JSON.
pub(super) fn versus(name: &str, unit: &str, goal: Goal, mut samples: [Vec<f64>; 2]) -> Value {
    let [ours, theirs] = samples.each_mut().map(|samples| spread(samples));
    let [tandem, peer] = [ours, theirs].map(|spread| spread.map(|[_, median, _]| median));
    let ratio = tandem.zip(peer).map(|(tandem, peer)| tandem / peer);
    let goal = match goal {
        Goal::None => None,
        Goal::AtMost(most) => Some((most, "at most", tandem.is_some_and(|it| it <= most))),
        Goal::RatioAtMost(most) => {
            Some((most, "ratio at most", ratio.is_some_and(|it| it <= most)))
        }
        Goal::RatioAtLeast(least) => {
            Some((least, "ratio at least", ratio.is_some_and(|it| it >= least)))
        }
    };
    let verdict = goal.map(|(bound, sense, met)| {
        format!("{sense} {bound}: {}", if met { "met" } else { "MISSED" })
    });
    let shown_ratio = ratio.map(|ratio| format!("{ratio:.2}")).unwrap_or_default();
    print([name, unit, &cell(ours), &cell(theirs), &shown_ratio, &verdict.unwrap_or_default()]);
    let range = |spread: Option<[f64; 3]>| spread.map(|[least, _, most]| [least, most]);
    json!({
        "name": name, "unit": unit, "tandem": tandem, "peer": peer, "ratio": ratio,
        "goal": goal.map(|goal| goal.0), "goal_is": goal.map(|goal| goal.1), "met": goal.map(|goal| goal.2),
        "tandem_range": range(ours), "peer_range": range(theirs), "samples": samples[0].len(),
    })
}

/// `N` measurements from each round, for Tandem (side 0) and the peer (side 1).
pub(super) struct Rounds<const N: usize>([Vec<[f64; N]>; 2]);

impl<const N: usize> Rounds<N> {
    /// Measures both sides in each round. Each side goes first in every other round.
    pub(super) async fn interleave(
        rounds: u8,
        mut measure: impl AsyncFnMut(usize) -> anyhow::Result<[f64; N]>,
    ) -> anyhow::Result<Self> {
        let mut all = [Vec::new(), Vec::new()];
        for round in 0..usize::from(rounds) {
            for side in [round % 2, 1 - round % 2] {
                all[side].push(measure(side).await?);
            }
        }
        Ok(Self(all))
    }

    /// Prints and returns a row for each measurement, given its name, unit and goal.
    pub(super) fn rows(&self, measures: [(&str, &str, Goal); N]) -> Vec<Value> {
        let rows = measures.into_iter().enumerate().map(|(i, (name, unit, goal))| {
            versus(
                name,
                unit,
                goal,
                self.0.each_ref().map(|side| side.iter().map(|round| round[i]).collect()),
            )
        });
        rows.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_goal_is_judged_on_the_medians_and_is_missed_without_a_figure() {
        let met = |goal, ours: &[f64], theirs: &[f64]| {
            versus("", "", goal, [ours.into(), theirs.into()])["met"].clone()
        };
        assert_eq!(met(Goal::RatioAtLeast(3.0), &[99.0, 6.0, 1.0], &[2.0]), true);
        assert_eq!(met(Goal::RatioAtLeast(3.0), &[99.0, 5.0, 1.0], &[2.0]), false);
        assert_eq!(met(Goal::RatioAtMost(0.5), &[1.1], &[2.0]), false);
        assert_eq!(met(Goal::RatioAtMost(0.5), &[1.0], &[]), false);
        assert_eq!(met(Goal::AtMost(1.0), &[], &[]), false);
        assert_eq!(met(Goal::None, &[1.0], &[2.0]), Value::Null);
    }
}
