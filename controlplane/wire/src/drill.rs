//! Converts drills, with their schedules, commands and reports.

use tandem_core::failover::{Drill, DrillCommand, DrillStep};
use tandem_core::history::{ConfirmTimeline, DrillReport, DrillRound, RoundCounts};
use tandem_core::spec::{DrillOptions, DrillSchedule};
use tandem_proto::v1 as api;

use crate::store::drill_order::{Nothing, Start, Step, Tallies};
use crate::{Wire, WireError, name_or_empty, optional_name, required, store};

impl Wire for DrillOptions {
    type Form = api::DrillTerms;

    fn to_wire(&self) -> api::DrillTerms {
        api::DrillTerms {
            own_messages_only: self.own_messages_only,
            max_gap_ms: self.max_gap.to_wire(),
            hold_ms: self.hold.to_wire(),
        }
    }

    fn from_wire(form: api::DrillTerms) -> Result<Self, WireError> {
        Ok(Self {
            own_messages_only: form.own_messages_only,
            max_gap: Wire::from_wire(form.max_gap_ms)?,
            hold: Wire::from_wire(form.hold_ms)?,
        })
    }
}

impl Wire for DrillSchedule {
    type Form = api::DrillSchedule;

    fn to_wire(&self) -> api::DrillSchedule {
        api::DrillSchedule {
            every_ms: self.every.to_wire(),
            blackout: self.blackout.iter().map(ToString::to_string).collect(),
            terms: Some(self.options.to_wire()),
        }
    }

    fn from_wire(form: api::DrillSchedule) -> Result<Self, WireError> {
        let blackout: Result<_, _> = form.blackout.iter().map(|window| window.parse()).collect();
        Ok(Self {
            every: Wire::from_wire(form.every_ms)?,
            blackout: blackout.map_err(|_| WireError::Field("a blackout window"))?,
            options: Wire::from_wire(form.terms.unwrap_or_default())?,
        })
    }
}

impl Wire for DrillRound {
    type Form = api::DrillRound;

    fn to_wire(&self) -> api::DrillRound {
        let (from, to) = (self.from.to_string(), self.to.to_string());
        api::DrillRound { site: name_or_empty(self.site.as_ref()), from, to, tally: None }
    }

    fn from_wire(form: api::DrillRound) -> Result<Self, WireError> {
        Ok(Self { site: optional_name(form.site), from: form.from.into(), to: form.to.into() })
    }
}

impl Wire for RoundCounts {
    type Form = api::DrillTally;

    fn to_wire(&self) -> api::DrillTally {
        let Self { confirmed, confirmed_away, lost, duplicated, stranded, longest_gap, .. } = *self;
        let (longest_gap_ms, plot) = (longest_gap.to_wire(), self.timeline.to_wire());
        api::DrillTally {
            confirmed,
            confirmed_away,
            lost,
            duplicated,
            stranded,
            longest_gap_ms,
            plot,
        }
    }

    fn from_wire(form: api::DrillTally) -> Result<Self, WireError> {
        let api::DrillTally { confirmed, confirmed_away, lost, duplicated, stranded, .. } = form;
        let (longest_gap, timeline) =
            (Wire::from_wire(form.longest_gap_ms)?, Wire::from_wire(form.plot)?);
        Ok(Self { confirmed, confirmed_away, lost, duplicated, stranded, longest_gap, timeline })
    }
}

crate::primitives::wire_struct!(ConfirmTimeline as api::DrillPlot: step_ms, home, away, moves_ms);

impl Wire for Drill {
    type Form = store::Drill;

    fn to_wire(&self) -> store::Drill {
        store::Drill {
            id: self.id,
            order: Some(self.attribution.to_wire()),
            terms: Some(self.options.to_wire()),
            rounds: self.rounds.to_wire(),
            moves: self.moves,
            aborted: self.abort_cause.clone(),
        }
    }

    fn from_wire(form: store::Drill) -> Result<Self, WireError> {
        Ok(Self {
            id: form.id,
            attribution: required(form.order, "a drill's attribution")?,
            options: required(form.terms, "a drill's configuration")?,
            rounds: Wire::from_wire(form.rounds)?,
            moves: form.moves,
            abort_cause: form.aborted,
        })
    }
}

impl Wire for DrillCommand {
    type Form = store::DrillOrder;

    fn to_wire(&self) -> store::DrillOrder {
        let (id, step) = match self.step.clone() {
            DrillStep::Start { options, force } => {
                (0, Step::Start(Start { terms: Some(options.to_wire()), force }))
            }
            DrillStep::StartScheduled => (0, Step::StartScheduled(Nothing {})),
            DrillStep::Abort => (0, Step::Abort(Nothing {})),
            DrillStep::Move { id, moves } => (id, Step::Move(moves)),
            DrillStep::GiveUp { id, cause } => (id, Step::GiveUp(cause)),
            DrillStep::Finish { id, counts } => {
                (id, Step::Finish(Tallies { tallies: counts.to_wire() }))
            }
        };
        store::DrillOrder { pair: self.pair.to_string(), id, step: Some(step) }
    }

    fn from_wire(store::DrillOrder { pair, id, step }: Self::Form) -> Result<Self, WireError> {
        let step = match step.ok_or(WireError::Field("a drill's step"))? {
            Step::Start(Start { terms, force }) => {
                DrillStep::Start { options: required(terms, "a drill's configuration")?, force }
            }
            Step::StartScheduled(_) => DrillStep::StartScheduled,
            Step::Abort(_) => DrillStep::Abort,
            Step::Move(moves) => DrillStep::Move { id, moves },
            Step::GiveUp(cause) => DrillStep::GiveUp { id, cause },
            Step::Finish(form) => DrillStep::Finish { id, counts: Wire::from_wire(form.tallies)? },
        };
        Ok(Self { pair: pair.into(), step })
    }
}

impl Wire for DrillReport {
    type Form = api::DrillReport;

    fn to_wire(&self) -> api::DrillReport {
        let rounds = (self.rounds.iter()).map(|(round, counts)| api::DrillRound {
            tally: Some(counts.to_wire()),
            ..round.to_wire()
        });
        api::DrillReport {
            id: self.id,
            order: Some(self.attribution.to_wire()),
            passed: self.failures.is_empty(),
            failures: self.failures.clone(),
            own_messages_only: self.own_messages_only,
            max_gap_ms: self.max_gap.to_wire(),
            total: Some(self.total().to_wire()),
            rounds: rounds.collect(),
        }
    }

    fn from_wire(form: api::DrillReport) -> Result<Self, WireError> {
        let rounds = form.rounds.into_iter().map(|round| {
            let counts = required(round.tally.clone(), "a drill round's result")?;
            Ok((Wire::from_wire(round)?, counts))
        });
        Ok(Self {
            id: form.id,
            attribution: required(form.order, "a drill's attribution")?,
            own_messages_only: form.own_messages_only,
            max_gap: Wire::from_wire(form.max_gap_ms)?,
            rounds: rounds.collect::<Result<_, WireError>>()?,
            failures: form.failures,
        })
    }
}
