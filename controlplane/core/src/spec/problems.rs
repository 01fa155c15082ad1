//! Collects the mistakes that the checks find in a fleet file.

use std::collections::BTreeSet;

use crate::base::{Problem, Refusal, check_name, limits};

/// Collects problems, and keeps the first [`limits::PROBLEMS`] of them.
#[derive(Default)]
pub(crate) struct Problems(pub(crate) Vec<Problem>);

impl Problems {
    /// Adds a problem about `field` of the table at the path `at`, such as `cluster[0]`.
    pub(crate) fn add(&mut self, at: &str, field: &str, message: impl Into<String>) {
        if self.0.len() < limits::PROBLEMS {
            let dot = if at.is_empty() || field.is_empty() { "" } else { "." };
            self.0.push(Problem::new(format!("{at}{dot}{field}"), message));
        }
    }

    /// Adds the error in `result` as a problem. Returns the value if there is no error.
    pub(crate) fn add_if_err<T>(
        &mut self,
        at: &str,
        field: &str,
        result: Result<T, String>,
    ) -> Option<T> {
        result.map_err(|message| self.add(at, field, message)).ok()
    }

    pub(crate) fn check_count(&mut self, at: &str, field: &str, count: usize, limit: usize) {
        if count > limit {
            self.add(at, field, format!("has {count} entries; the limit is {limit}"));
        }
    }

    /// Returns the problems wrapped in `refusal`, or `Ok` if there are none.
    pub(crate) fn into_result(self, refusal: fn(Vec<Problem>) -> Refusal) -> Result<(), Refusal> {
        if self.0.is_empty() { Ok(()) } else { Err(refusal(self.0)) }
    }

    pub(super) fn check_unique<'a>(&mut self, table: &str, names: impl Iterator<Item = &'a str>) {
        let mut seen = BTreeSet::new();
        for (i, name) in names.enumerate() {
            if !seen.insert(name) && check_name(name).is_ok() {
                self.add(&format!("{table}[{i}]"), "name", format!("{name} is listed twice"));
            }
        }
    }
}
