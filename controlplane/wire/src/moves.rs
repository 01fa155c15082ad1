//! Moves of routes between pairs.

use tandem_core::moves::{Move, MoveOrder, Phase};

use crate::plain::{wire_struct, wire_word};
use crate::store::move_order::Order as Stored;
use crate::{Wire, WireError, store};

wire_struct!(Move as store::Move: before, goal, phase, since, forced, is_way_back; order);

wire_word!(Phase, "a move's phase");

impl Wire for MoveOrder {
    type Form = store::MoveOrder;

    fn to_wire(&self) -> store::MoveOrder {
        let order = match self {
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
            Self::Advance(all) => {
                let all = all.iter().map(|(route, since, cause)| store::Advance {
                    route: route.to_wire(),
                    since: *since,
                    cause: cause.clone(),
                });
                Stored::Advance(store::Advances { all: all.collect() })
            }
        };
        store::MoveOrder { order: Some(order) }
    }

    fn from_wire(form: store::MoveOrder) -> Result<Self, WireError> {
        Ok(match form.order.ok_or(WireError::Field("an order"))? {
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
                let all = form.all.into_iter().map(|one| (one.route.into(), one.since, one.cause));
                Self::Advance(all.collect())
            }
        })
    }
}
