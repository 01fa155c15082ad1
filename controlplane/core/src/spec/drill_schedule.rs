//! When drills run automatically, and when none may start. All times are UTC.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::time::{Duration, UNIX_EPOCH};

use crate::base::{Refusal, Timestamp, limits};

const MINUTES_PER_DAY: u64 = 24 * 60;
const WEEKDAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];
/// 1 January 1970 was a Thursday.
const FIRST_WEEKDAY: u64 = 3;

/// A pair's `drill` table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DrillSchedule {
    /// The time between scheduled drills, if there are any.
    pub every: Option<Duration>,
    /// The windows in which no drill starts, unless it is forced.
    pub blackout: Vec<Blackout>,
    /// The options for scheduled drills.
    pub options: DrillOptions,
}

impl DrillSchedule {
    /// Returns when the first drill is due, for a schedule that begins `at`.
    pub(crate) fn first_after(&self, at: Timestamp) -> Option<Timestamp> {
        self.every.map(|every| at.plus(every))
    }

    /// Returns a blackout window that overlaps the period that starts `at` and lasts `length`.
    pub(crate) fn blackout_within(&self, at: Timestamp, length: Duration) -> Option<&Blackout> {
        let minutes = || at.0 / 60_000..=at.plus(length).0 / 60_000;
        self.blackout.iter().find(|window| minutes().any(|minute| window.covers(minute)))
    }
}

/// A blackout window, such as `Mon-Fri 08:00-18:00` or `2026-12-20..2027-01-03`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blackout {
    text: String,
    days: Days,
    /// The window, in minutes from the start of each of `days`. It may run on into the next day.
    minutes: Range<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Days {
    /// One bit for each day of the week. The lowest bit is Monday.
    Weekly(u8),
    /// A range of dates, counted in days since 1970.
    Dates(Range<u64>),
}

impl Blackout {
    fn covers(&self, minute: u64) -> bool {
        let today = minute / MINUTES_PER_DAY;
        (today.saturating_sub(1)..=today).any(|day| {
            self.minutes.contains(&(minute - day * MINUTES_PER_DAY))
                && match &self.days {
                    Days::Weekly(days) => days >> ((day + FIRST_WEEKDAY) % 7) & 1 == 1,
                    Days::Dates(dates) => dates.contains(&day),
                }
        })
    }
}

impl fmt::Display for Blackout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl FromStr for Blackout {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ").replace(", ", ",");
        let parts = match text.split_once(' ') {
            Some((first, second)) => parse_days(first).zip(parse_hours(second)),
            None if text.contains(':') => Some(Days::Weekly(0x7f)).zip(parse_hours(&text)),
            None => parse_days(&text).zip(Some(0..MINUTES_PER_DAY)),
        };
        let (days, minutes) = parts.ok_or(
            r#"must be days, hours or both, in UTC: such as "Sat,Sun", "22:00-06:00", "Mon-Fri 08:00-18:00" or "2026-12-20..2027-01-03""#,
        )?;
        Ok(Self { text, days, minutes })
    }
}

fn parse_days(text: &str) -> Option<Days> {
    if text.starts_with(|c: char| c.is_ascii_digit()) {
        let (first, last) = text.split_once("..").unwrap_or((text, text));
        let dates = parse_date(first)?..parse_date(last)? + 1;
        return (!dates.is_empty()).then_some(Days::Dates(dates));
    }
    let weekday = |name: &str| WEEKDAYS.iter().position(|day| day.eq_ignore_ascii_case(name));
    let mut days = 0;
    for span in text.split(',') {
        let (first, last) = span.split_once('-').unwrap_or((span, span));
        let (first, last) = (weekday(first)?, weekday(last)?);
        days =
            (first..=first + (last + 7 - first) % 7).fold(days, |days, day| days | 1 << (day % 7));
    }
    Some(Days::Weekly(days))
}

fn parse_date(text: &str) -> Option<u64> {
    let midnight = humantime::parse_rfc3339(&format!("{text}T00:00:00Z")).ok()?;
    Some(midnight.duration_since(UNIX_EPOCH).ok()?.as_secs() / 60 / MINUTES_PER_DAY)
}

fn parse_hours(text: &str) -> Option<Range<u64>> {
    let minute = |text: &str| {
        let (hour, minute) = text.split_once(':')?;
        let (hour, minute): (u8, u8) = (hour.parse().ok()?, minute.parse().ok()?);
        Some(u64::from(hour) * 60 + u64::from(minute))
            .filter(|all| minute < 60 && *all <= MINUTES_PER_DAY)
    };
    let (start, end) = text.split_once('-')?;
    let (start, end) = (minute(start)?, minute(end)?);
    (start != end && start < MINUTES_PER_DAY)
        .then_some(start..if end < start { end + MINUTES_PER_DAY } else { end })
}

/// How a drill is run and judged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DrillOptions {
    /// Move only the drill's own messages, and leave the routes where they are.
    pub own_messages_only: bool,
    /// The longest time without a publisher confirm with which the drill still passes. `None` means the
    /// default.
    pub max_gap: Option<Duration>,
    /// How long each site stays on the other cluster. `None` means the default.
    pub hold: Option<Duration>,
}

impl DrillOptions {
    pub(crate) fn hold(&self) -> Duration {
        self.hold.unwrap_or(Duration::from_secs(3))
    }

    /// Returns the first field that is over its limit, with a message.
    pub(crate) fn first_problem(&self) -> Option<(&'static str, String)> {
        let fields = [("max_gap", self.max_gap), ("hold", self.hold)];
        let (field, _) = fields.into_iter().find(|(_, time)| *time > Some(limits::DRILL_TIME))?;
        Some((field, format!("must be at most {}", humantime::format_duration(limits::DRILL_TIME))))
    }

    /// Refuses options that are over their limits.
    pub fn check(&self) -> Result<(), Refusal> {
        self.first_problem()
            .map_or(Ok(()), |(field, message)| Err(Refusal::invalid(field, message)))
    }
}
