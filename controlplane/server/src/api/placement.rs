//! `tandem.v1.Placement`: where routes are, and moving them.

use std::collections::BTreeMap;

use tandem_core::access::Right;
use tandem_core::command::Command;
use tandem_core::moves::MoveOrder;
use tandem_core::names::PairName;
use tandem_proto::v1::{self as api, placement_server};
use tandem_wire::{Wire, optional_name};
use tonic::{Request, Response};

use super::auth::authorize;
use super::desk::{Answer, Desk};
use super::{ROWS, change, check_given_names, check_name, inspect, refuse};

#[tonic::async_trait]
impl placement_server::Placement for Desk {
    async fn start_move(
        &self,
        request: Request<api::StartMoveRequest>,
    ) -> Answer<api::StartMoveResponse> {
        let ((caller, request), _permit) =
            (authorize(request, Right::Operate)?, self.errands.enter()?);
        let api::StartMoveRequest { options, route, to, from, force } = request;
        check_name("route", &route)?;
        check_name("to", &to)?;
        check_given_names([("from", &from)])?;
        change::prepare(&self.node).await?;
        let (loads, _) = self.node.loads(|pair| pair.as_str() == to).await;
        let order = MoveOrder::Start {
            route: route.into(),
            from: optional_name(from),
            to: to.into(),
            force,
            loads,
        };
        let outcome = self.commit(caller, options, Command::Move(order)).await?;
        Ok(Response::new(api::StartMoveResponse { outcome }))
    }

    async fn cancel_move(
        &self,
        request: Request<api::CancelMoveRequest>,
    ) -> Answer<api::CancelMoveResponse> {
        let (caller, request) = authorize(request, Right::Operate)?;
        check_name("route", &request.route)?;
        let order = MoveOrder::Cancel(request.route.into());
        let outcome = self.commit(caller, request.options, Command::Move(order)).await?;
        Ok(Response::new(api::CancelMoveResponse { outcome }))
    }

    async fn list_moves(
        &self,
        request: Request<api::ListMovesRequest>,
    ) -> Answer<api::ListMovesResponse> {
        let (_permit, api::ListMovesRequest { route, pair }) = self.read(request, Right::Read)?;
        check_given_names([("route", &route), ("pair", &pair)])?;
        let (quorum, mut progress) =
            tokio::join!(self.node.consensus.catch_up(), self.node.progress());
        let state = self.node.store.state();
        let named = (!route.is_empty()).then(|| state.route(&route)).transpose().map_err(refuse)?;
        let moves = state.moves.iter().filter(|(name, moving)| {
            let is_on_pair =
                [&moving.before, &moving.goal].iter().any(|end| end.contains_key(pair.as_str()));
            (route.is_empty() || route == name.as_str()) && (pair.is_empty() || is_on_pair)
        });
        let moves = moves.take(ROWS).map(|(name, moving)| api::Move {
            route: name.to_string(),
            from: moving.before.to_wire(),
            to: moving.goal.to_wire(),
            phase: moving.phase.to_wire(),
            waiting_for: progress.remove(name.as_str()).unwrap_or_default(),
            order: Some(moving.order.to_wire()),
            forced: moving.forced,
            cancelled: moving.is_way_back,
        });
        let pairs = named.map(|route| route.spec.pairs.to_wire()).unwrap_or_default();
        Ok(Response::new(api::ListMovesResponse { moves: moves.collect(), quorum, pairs }))
    }

    async fn drain_pair(
        &self,
        request: Request<api::DrainPairRequest>,
    ) -> Answer<api::DrainPairResponse> {
        let ((caller, request), _permit) =
            (authorize(request, Right::Operate)?, self.errands.enter()?);
        let api::DrainPairRequest { options, pair, to, force } = request;
        check_name("pair", &pair)?;
        check_given_names([("to", &to)])?;
        change::prepare(&self.node).await?;
        let (loads, _) = self.node.loads(|other| other.as_str() != pair).await;
        let order = MoveOrder::Drain { pair: pair.into(), to: optional_name(to), force, loads };
        let outcome = self.commit(caller, options, Command::Move(order)).await?;
        Ok(Response::new(api::DrainPairResponse { outcome }))
    }

    async fn open_pair(
        &self,
        request: Request<api::OpenPairRequest>,
    ) -> Answer<api::OpenPairResponse> {
        let (caller, request) = authorize(request, Right::Operate)?;
        check_name("pair", &request.pair)?;
        let order = MoveOrder::Open(request.pair.into());
        let outcome = self.commit(caller, request.options, Command::Move(order)).await?;
        Ok(Response::new(api::OpenPairResponse { outcome }))
    }

    async fn list_pairs(
        &self,
        request: Request<api::ListPairsRequest>,
    ) -> Answer<api::ListPairsResponse> {
        let (_, _permit) = (authorize(request, Right::Read)?, self.looks.enter()?);
        inspect::check_has_key(&self.node)?;
        let quorum = self.node.consensus.catch_up().await;
        let (loads, actual) = self.node.loads(|_| true).await;
        let state = self.node.store.state();
        let mut routes: BTreeMap<&PairName, u64> = BTreeMap::new();
        for pair in state.routes.values().flat_map(|route| route.spec.pairs.keys()) {
            *routes.entry(pair).or_default() += 1;
        }
        // What is stated and promised is known even where the load is not.
        let unread = state.pairs.keys().map(|name| (name.clone(), Default::default()));
        let known = unread.chain(loads.clone()).collect();
        let pairs = state.pairs.keys().filter_map(|name| {
            let room = state.room(name, &known).ok()?;
            Some(api::PairRoom {
                name: name.to_string(),
                route_count: routes.get(name).copied().unwrap_or_default(),
                closed: state.apps.closed.contains(name),
                capacity: room.capacity,
                promised: room.promised,
                measured: loads.get(name).map(|load| load.rate),
                taken: room.taken,
                hot: room.is_hot(),
            })
        });
        let suggestions = state.suggest(&loads, &actual).into_iter().map(|one| api::Suggestion {
            route: one.route.to_string(),
            from: one.from.to_string(),
            to: one.to.to_string(),
            rate: one.rate,
        });
        Ok(Response::new(api::ListPairsResponse {
            pairs: pairs.collect(),
            quorum,
            suggestions: suggestions.collect(),
        }))
    }
}
