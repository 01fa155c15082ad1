//! The reason why publishers are where they are. It appears in the directions, in `tandem explain`
//! and in the history.

use std::fmt;
use std::time::Duration;

use super::pair_view::{Candidate, Fitness, PairView};
use super::site::SiteFailover;
use crate::base::{ClusterName, SiteName};

pub(super) enum Reason<'a> {
    /// Every cluster that could take publishers is in maintenance.
    Paused(Vec<Candidate<'a>>),
    /// Publishers are on the site's own cluster.
    Home(Candidate<'a>, &'a SiteName),
    /// Publishers are on the pair's first cluster, which is in another site.
    Remote(Candidate<'a>),
    /// Publishers are on the cluster that an operator chose.
    Switched(Candidate<'a>, &'a str),
    /// Publishers are on the other cluster for a drill.
    Drilled(Candidate<'a>),
    /// An operator holds publishers on a bad cluster.
    Forced(Candidate<'a>, &'a str),
    /// A move is due, but automation is frozen.
    Frozen(Candidate<'a>),
    /// Publishers are on a bad cluster, because there is no better one.
    NoBetterCluster(Candidate<'a>, Option<Candidate<'a>>),
    /// Publishers have left the preferred cluster, which is not healthy.
    FailedOver(Candidate<'a>),
    /// The preferred cluster is healthy again, and publishers wait to return. The other fields are
    /// the required stable period and the number of failures in a row.
    AwaitingReturn(Candidate<'a>, Option<Duration>, u32),
}

impl<'a> Reason<'a> {
    pub(super) fn of(view: &PairView<'a>, site_failover: &'a SiteFailover) -> Self {
        let (Some(&target), Some(&preferred)) =
            (view.target(site_failover), view.preferred(site_failover))
        else {
            return Self::Paused(view.candidates.clone());
        };
        let other = view.other(&target).copied();
        let is_away = target.name() != preferred.name();
        let switch = site_failover.switch.as_ref();
        if target.fitness <= Fitness::Partitioned {
            return match switch.filter(|switch| switch.is_forced && !is_away) {
                Some(switch) => Self::Forced(target, &switch.attribution.by),
                None if other.is_some_and(|other| target.should_leave_for(&other)) => {
                    Self::Frozen(target)
                }
                None => Self::NoBetterCluster(target, other),
            };
        }
        match switch {
            _ if is_away && preferred.fitness != Fitness::Good => Self::FailedOver(preferred),
            _ if is_away && view.is_frozen => Self::Frozen(preferred),
            _ if is_away => Self::AwaitingReturn(
                preferred,
                site_failover.required_stable_period(view.spec.failback),
                site_failover.failures,
            ),
            Some(switch) => Self::Switched(target, &switch.attribution.by),
            None if target.cluster.spec.site == *view.site => Self::Home(target, view.site),
            None => Self::Remote(target),
        }
    }

    /// Returns the cluster that publishers are waiting to return to.
    pub(super) fn awaited_cluster(&self) -> Option<&'a ClusterName> {
        if let Self::AwaitingReturn(candidate, ..) = self { Some(candidate.name()) } else { None }
    }

    /// Whether publishers stay although a move could be expected. The history records such a
    /// decision.
    pub(super) fn is_hold(&self) -> bool {
        matches!(
            self,
            Self::Forced(..)
                | Self::Frozen(_)
                | Self::NoBetterCluster(..)
                | Self::AwaitingReturn(..)
        )
    }
}

impl fmt::Display for Reason<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Paused(candidates) => {
                let conditions: Vec<String> = candidates.iter().map(Candidate::describe).collect();
                write!(f, "publishing is paused: {}", conditions.join(" and "))
            }
            Self::Home(candidate, site) => {
                write!(f, "{}, and is {site}'s own cluster", candidate.describe())
            }
            Self::Remote(candidate) => {
                write!(f, "{}, and is the pair's first cluster", candidate.describe())
            }
            Self::Switched(candidate, by) => {
                write!(f, "{}, and {by} switched to it", candidate.describe())
            }
            Self::Drilled(candidate) => {
                write!(f, "{}, and a drill has moved to it", candidate.describe())
            }
            Self::Forced(candidate, by) => {
                write!(f, "{}, but {by} forced a switch to it", candidate.describe())
            }
            Self::Frozen(candidate) => {
                write!(f, "{}, but automation is frozen", candidate.describe())
            }
            Self::NoBetterCluster(candidate, None) => {
                write!(f, "{}, and there is no standby", candidate.describe())
            }
            Self::NoBetterCluster(candidate, Some(other)) => {
                write!(
                    f,
                    "{}, but there is no better cluster: {}",
                    candidate.describe(),
                    other.describe()
                )
            }
            Self::FailedOver(candidate) => f.write_str(&candidate.describe()),
            Self::AwaitingReturn(candidate, None, _) => {
                write!(f, "{}, but failback_after is never", candidate.describe())
            }
            Self::AwaitingReturn(candidate, Some(period), failures) => {
                let period = humantime::format_duration(*period);
                write!(
                    f,
                    "{}, and gets its publishers when it has been stable for {period}",
                    candidate.describe()
                )?;
                if *failures > 1 {
                    write!(f, ", having failed {failures} times in a row")
                } else {
                    Ok(())
                }
            }
        }
    }
}
