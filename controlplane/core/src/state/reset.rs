//! Resets, which make edges rebuild their connections.

use super::State;
use crate::base::{Refusal, Revision, RouteName, limits, list};
use crate::history::{EventKind, Journal, Subject};

/// Selects the connections that a reset rebuilds. A connection must match every field that is set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ResetScope {
    /// Only connections on this route.
    pub route: Option<RouteName>,
    /// Only connections of this application.
    pub application: Option<String>,
    /// Only connections of this edge.
    pub edge: Option<String>,
}

impl State {
    pub(crate) fn reset(
        &mut self,
        scope: ResetScope,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let ResetScope { route, application, edge } = &scope;
        if let Some(route) = route {
            self.fleet.route(route.as_str())?;
        }
        let parts = [
            ("route", route.as_ref().map(ToString::to_string)),
            ("application", application.clone()),
            ("edge", edge.clone()),
        ];
        let parts: Vec<String> = parts
            .into_iter()
            .filter_map(|(what, name)| Some(format!("{what} {}", name?)))
            .collect();
        if parts.is_empty() {
            return Err(Refusal::invalid("", "name a route, an application or an edge"));
        }
        let subject = Subject { route: route.clone(), ..Subject::default() };
        journal.record_with_note(
            EventKind::Reset,
            subject,
            format!("ordered a reset of {}", list(parts)),
        );
        self.resets.insert(journal.revision, scope);
        if self.resets.len() > limits::RESETS {
            self.resets.pop_first();
        }
        Ok(())
    }

    /// Returns the resets after revision `since` that apply to an edge. Each comes with its route, or `None` if it
    /// is for all routes.
    pub fn resets_for<'a>(
        &'a self,
        edge: &'a str,
        application: &'a str,
        since: Revision,
    ) -> impl Iterator<Item = (Revision, Option<&'a RouteName>)> {
        let concerning = self.resets.range(since.saturating_add(1)..).filter(move |(_, scope)| {
            scope.edge.as_ref().is_none_or(|name| name == edge)
                && scope.application.as_ref().is_none_or(|name| name == application)
        });
        concerning.map(|(revision, scope)| (*revision, scope.route.as_ref()))
    }
}
