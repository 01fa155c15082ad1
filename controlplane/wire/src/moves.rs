//! Converts the moves of routes between pairs, and the commands that control them.

use tandem_core::fleet::{Move, MoveCommand, MovePhase};

use crate::primitives::{wire_string_enum, wire_struct};
use crate::store::move_order::Order as Stored;
use crate::{Wire, WireError, store};

wire_struct!(Move as store::Move: before, goal, phase, since, forced, is_rollback = is_way_back; started_by = order);

wire_string_enum!(MovePhase, "a move's phase");

impl Wire for MoveCommand {
    type Form = store::MoveOrder;

    fn to_wire(&self) -> store::MoveOrder {
        let command = match self {
            Self::Start { route, from, to, force, loads } => Stored::Start(store::StartMove {
                route: route.to_wire(),
                from: from.to_wire(),
                to: to.to_wire(),
                force: *force,
                loads: loads.to_wire(),
            }),
            Self::Drain { pair, to, force, loads } => Stored::Drain(store::DrainPair {
                pair: pair.to_wire(),
                to: to.to_wire(),
                force: *force,
                loads: loads.to_wire(),
            }),
            Self::Open(pair) => Stored::Open(pair.to_wire()),
            Self::Cancel(route) => Stored::Cancel(route.to_wire()),
            Self::Advance(advances) => {
                let all = advances.iter().map(|(route, since, cause)| store::Advance {
                    route: route.to_wire(),
                    since: *since,
                    cause: cause.clone(),
                });
                Stored::Advance(store::Advances { all: all.collect() })
            }
        };
        store::MoveOrder { order: Some(command) }
    }

    fn from_wire(form: store::MoveOrder) -> Result<Self, WireError> {
        Ok(match form.order.ok_or(WireError::Field("a move command"))? {
            Stored::Start(store::StartMove { route, from, to, force, loads }) => Self::Start {
                route: route.into(),
                from: from.map(Into::into),
                to: to.into(),
                force,
                loads: Wire::from_wire(loads)?,
            },
            Stored::Drain(store::DrainPair { pair, to, force, loads }) => Self::Drain {
                pair: pair.into(),
                to: to.map(Into::into),
                force,
                loads: Wire::from_wire(loads)?,
            },
            Stored::Open(pair) => Self::Open(pair.into()),
            Stored::Cancel(route) => Self::Cancel(route.into()),
            Stored::Advance(form) => {
                let advances = form
                    .all
                    .into_iter()
                    .map(|advance| (advance.route.into(), advance.since, advance.cause));
                Self::Advance(advances.collect())
            }
        })
    }
}
