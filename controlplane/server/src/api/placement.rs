//! `tandem.v1.Placement`: where routes are, and moving them.

use std::collections::BTreeMap;

use tandem_core::base::PairName;
use tandem_core::fleet::MoveCommand;
use tandem_core::state::Command;
use tandem_core::tokens::Right;
use tandem_proto::v1::{self as api, placement_server};
use tandem_wire::{Wire, optional_name};
use tonic::{Request, Response};

use super::auth::authorize;
use super::service::{ApiResult, ApiService};
use super::validate::{ROWS, check_given_names, check_name, refuse};
use super::{change, inspect};

#[tonic::async_trait]
impl placement_server::Placement for ApiService {
    async fn start_move(
        &self,
        request: Request<api::StartMoveRequest>,
    ) -> ApiResult<api::StartMoveResponse> {
        let ((caller, request), _permit) =
            (authorize(request, Right::Operate)?, self.slow_changes.enter()?);
        let api::StartMoveRequest { options, route, to, from, force } = request;
        check_name("route", &route)?;
        check_name("to", &to)?;
        check_given_names([("from", &from)])?;
        change::prepare(&self.node).await?;
        let (loads, _) = self.node.loads(|pair| pair.as_str() == to).await;
        let command = MoveCommand::Start {
            route: route.into(),
            from: optional_name(from),
            to: to.into(),
            force,
            loads,
        };
        let outcome = self.commit(caller, options, Command::Move(command)).await?;
        Ok(Response::new(api::StartMoveResponse { outcome }))
    }

    async fn cancel_move(
        &self,
        request: Request<api::CancelMoveRequest>,
    ) -> ApiResult<api::CancelMoveResponse> {
        let (caller, request) = authorize(request, Right::Operate)?;
        check_name("route", &request.route)?;
        let command = MoveCommand::Cancel(request.route.into());
        let outcome = self.commit(caller, request.options, Command::Move(command)).await?;
        Ok(Response::new(api::CancelMoveResponse { outcome }))
    }

    async fn list_moves(
        &self,
        request: Request<api::ListMovesRequest>,
    ) -> ApiResult<api::ListMovesResponse> {
        let (_permit, api::ListMovesRequest { route, pair, given_up }) =
            self.read(request, Right::Read)?;
        check_given_names([("route", &route), ("pair", &pair)])?;
        let (quorum, mut progress) =
            tokio::join!(self.node.consensus.catch_up(), self.node.move_progress());
        let given_up = if given_up { self.node.given_up_moves() } else { Vec::new() };
        let state = self.node.store.state();
        let named =
            (!route.is_empty()).then(|| state.fleet().route(&route)).transpose().map_err(refuse)?;
        let moves = state.fleet().moves().iter().filter(|(name, moving)| {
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
            order: Some(moving.started_by.to_wire()),
            forced: moving.forced,
            cancelled: moving.is_rollback,
        });
        let pairs = named.map(|route| route.spec.pairs.to_wire()).unwrap_or_default();
        Ok(Response::new(api::ListMovesResponse {
            moves: moves.collect(),
            quorum,
            pairs,
            given_up,
        }))
    }

    async fn drain_pair(
        &self,
        request: Request<api::DrainPairRequest>,
    ) -> ApiResult<api::DrainPairResponse> {
        let ((caller, request), _permit) =
            (authorize(request, Right::Operate)?, self.slow_changes.enter()?);
        let api::DrainPairRequest { options, pair, to, force } = request;
        check_name("pair", &pair)?;
        check_given_names([("to", &to)])?;
        change::prepare(&self.node).await?;
        let (loads, _) = self.node.loads(|other| other.as_str() != pair).await;
        let command = MoveCommand::Drain { pair: pair.into(), to: optional_name(to), force, loads };
        let outcome = self.commit(caller, options, Command::Move(command)).await?;
        Ok(Response::new(api::DrainPairResponse { outcome }))
    }

    async fn open_pair(
        &self,
        request: Request<api::OpenPairRequest>,
    ) -> ApiResult<api::OpenPairResponse> {
        let (caller, request) = authorize(request, Right::Operate)?;
        check_name("pair", &request.pair)?;
        let command = MoveCommand::Open(request.pair.into());
        let outcome = self.commit(caller, request.options, Command::Move(command)).await?;
        Ok(Response::new(api::OpenPairResponse { outcome }))
    }

    async fn list_pairs(
        &self,
        request: Request<api::ListPairsRequest>,
    ) -> ApiResult<api::ListPairsResponse> {
        let (_, _permit) = (authorize(request, Right::Read)?, self.broker_reads.enter()?);
        inspect::check_has_key(&self.node)?;
        let quorum = self.node.consensus.catch_up().await;
        let (loads, actual) = self.node.loads(|_| true).await;
        let state = self.node.store.state();
        let mut routes: BTreeMap<&PairName, u64> = BTreeMap::new();
        for pair in state.fleet().routes().values().flat_map(|route| route.spec.pairs.keys()) {
            *routes.entry(pair).or_default() += 1;
        }
        // A pair's capacity and promised rates are known even if its load could not be read.
        let unread = state.fleet().pairs().keys().map(|name| (name.clone(), Default::default()));
        let known = unread.chain(loads.clone()).collect();
        let pairs = state.fleet().pairs().keys().filter_map(|name| {
            let room = state.fleet().headroom(name, &known).ok()?;
            Some(api::PairRoom {
                name: name.to_string(),
                route_count: routes.get(name).copied().unwrap_or_default(),
                closed: state.fleet().closed_pairs().contains(name),
                capacity: room.capacity,
                promised: room.promised,
                measured: loads.get(name).map(|load| load.rate),
                taken: room.taken,
                hot: room.is_hot(),
            })
        });
        let suggestions =
            state.fleet().suggest_moves(&loads, &actual).into_iter().map(|one| api::Suggestion {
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
