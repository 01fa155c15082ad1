//! Why publishers are where they are. Directions, `explain` and the history all say this.

use std::fmt;
use std::time::Duration;

use super::{Fitness, Outlook, Side, Steering};
use crate::names::{ClusterName, SiteName};

pub(super) enum Reason<'a> {
    /// Every cluster that could take publishers is in maintenance.
    Paused(Vec<Side<'a>>),
    /// On the site's own cluster.
    Home(Side<'a>, &'a SiteName),
    /// On the only cluster that the site can prefer, which is elsewhere.
    Remote(Side<'a>),
    /// On the cluster that an operator chose.
    Switched(Side<'a>, &'a str),
    /// On the other cluster, for a drill.
    Drilled(Side<'a>),
    /// Held on a bad cluster by an operator.
    Forced(Side<'a>, &'a str),
    /// A move is due, but automation is frozen.
    Frozen(Side<'a>),
    /// On a bad cluster, with no better one.
    NoBetter(Side<'a>, Option<Side<'a>>),
    /// Away from the preferred cluster, which is not well.
    Left(Side<'a>),
    /// Away from the preferred cluster, which is well again.
    Waiting(Side<'a>, Option<Duration>, u32),
}

impl<'a> Reason<'a> {
    pub(super) fn of(outlook: &Outlook<'a>, steering: &'a Steering) -> Self {
        let (Some(&target), Some(&preferred)) =
            (outlook.target(steering), outlook.preferred(steering))
        else {
            return Self::Paused(outlook.sides.clone());
        };
        let other = outlook.other(&target).copied();
        let away = target.name() != preferred.name();
        let switch = steering.switch.as_ref();
        if target.fitness <= Fitness::Split {
            return match switch.filter(|switch| switch.forced && !away) {
                Some(switch) => Self::Forced(target, &switch.order.by),
                None if other.is_some_and(|other| target.should_leave_for(&other)) => {
                    Self::Frozen(target)
                }
                None => Self::NoBetter(target, other),
            };
        }
        match switch {
            _ if away && preferred.fitness != Fitness::Good => Self::Left(preferred),
            _ if away && outlook.frozen => Self::Frozen(preferred),
            _ if away => Self::Waiting(
                preferred,
                steering.stable_period(outlook.spec.failback),
                steering.failures,
            ),
            Some(switch) => Self::Switched(target, &switch.order.by),
            None if target.cluster.spec.site == *outlook.site => Self::Home(target, outlook.site),
            None => Self::Remote(target),
        }
    }

    /// The cluster that publishers wait to return to.
    pub(super) fn awaited(&self) -> Option<&'a ClusterName> {
        if let Self::Waiting(side, ..) = self { Some(side.name()) } else { None }
    }

    /// Whether someone could expect a move, so that staying belongs in the history.
    pub(super) fn is_hold(&self) -> bool {
        matches!(self, Self::Forced(..) | Self::Frozen(_) | Self::NoBetter(..) | Self::Waiting(..))
    }
}

impl fmt::Display for Reason<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Paused(sides) => {
                let conditions: Vec<String> = sides.iter().map(Side::condition).collect();
                write!(f, "publishing is paused: {}", conditions.join(" and "))
            }
            Self::Home(side, site) => {
                write!(f, "{}, and is {site}'s own cluster", side.condition())
            }
            Self::Remote(side) => {
                write!(f, "{}, and is the pair's first cluster", side.condition())
            }
            Self::Switched(side, by) => write!(f, "{}, and {by} switched to it", side.condition()),
            Self::Drilled(side) => write!(f, "{}, and a drill has moved to it", side.condition()),
            Self::Forced(side, by) => {
                write!(f, "{}, but {by} forced a switch to it", side.condition())
            }
            Self::Frozen(side) => write!(f, "{}, but automation is frozen", side.condition()),
            Self::NoBetter(side, None) => {
                write!(f, "{}, and there is no standby", side.condition())
            }
            Self::NoBetter(side, Some(other)) => {
                write!(
                    f,
                    "{}, but there is no better cluster: {}",
                    side.condition(),
                    other.condition()
                )
            }
            Self::Left(side) => f.write_str(&side.condition()),
            Self::Waiting(side, None, _) => {
                write!(f, "{}, but failback_after is never", side.condition())
            }
            Self::Waiting(side, Some(period), failures) => {
                let period = humantime::format_duration(*period);
                write!(
                    f,
                    "{}, and gets its publishers when it has been stable for {period}",
                    side.condition()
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
