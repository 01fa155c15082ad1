//! Takes the place of `base2histogram`, and records nothing.
//!
//! openraft and raft-log keep latency statistics with `base2histogram`, and have no way to switch them off.
//! On first use that crate builds 26 MiB of lookup tables, which is more than all the rest of an idle node.
//! Tandem reads none of those statistics. Delete this stand-in once `base2histogram` builds only the table
//! that is asked for.
#![allow(missing_docs)]

use std::fmt;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram<T = ()>(std::marker::PhantomData<T>);

impl<T: Default> Histogram<T> {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn record(&mut self, _value: u64) {}

    pub fn record_n(&mut self, _value: u64, _count: u64) {}

    pub fn total(&self) -> u64 {
        0
    }

    pub fn percentile_stats(&self) -> PercentileStats {
        PercentileStats::default()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PercentileStats {
    pub samples: u64,
    pub p0_1: u64,
    pub p1: u64,
    pub p5: u64,
    pub p10: u64,
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub p99_9: u64,
}

impl fmt::Display for PercentileStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("not recorded")
    }
}

#[derive(Default)]
pub struct AsciiChart;

impl AsciiChart {
    pub fn new() -> Self {
        Self
    }

    pub fn add(self, _name: &str, _histogram: Histogram) -> Self {
        self
    }

    pub fn compact(self) -> &'static str {
        "not recorded"
    }
}
