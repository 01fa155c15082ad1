//! How a route's traffic is shared among its pairs.

use std::collections::BTreeMap;

use crate::base::PairName;

/// The pairs that a route is on, each with its weight.
pub type Weights = BTreeMap<PairName, u32>;

/// Splits `rate` among the pairs by weight. Each share is rounded up.
pub(crate) fn split_rate(rate: u64, weights: &Weights) -> impl Iterator<Item = (&PairName, u64)> {
    let total: u64 = weights.values().map(|weight| u64::from(*weight)).sum();
    let part = move |weight: u32| rate.saturating_mul(weight.into()).div_ceil(total.max(1));
    weights.iter().map(move |(pair, weight)| (pair, part(*weight)))
}
