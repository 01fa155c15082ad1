//! Numbered routes, and the calls about them.

use tandem_proto::v1::{ResolveRequest, Route, SetRouteRequest};

use super::grpc::Call;

pub(super) const WATCH: &str = "/tandem.v1.Routing/Watch";

pub(super) fn name(route: usize) -> String {
    format!("route-{route:06}")
}

/// Returns the fleet file's tables for `count` routes. `pair` gives the pair of each.
pub(super) fn tables(count: usize, pair: impl Fn(usize) -> String) -> String {
    (0..count)
        .map(|i| format!("[[route]]\nname = {:?}\npairs = {{ {} = 100 }}\n", name(i), pair(i)))
        .collect()
}

pub(super) fn resolve(route: usize) -> Call {
    let request = ResolveRequest { route: name(route), site: "dc1".into(), up_to_date: false };
    Call::new("/tandem.v1.Routing/Resolve", &request)
}

pub(super) fn set(route: usize, pair: &str, weight: u32) -> Call {
    let route =
        Route { name: name(route), pairs: [(pair.to_owned(), weight)].into(), ..Route::default() };
    Call::new("/tandem.v1.Admin/SetRoute", &SetRouteRequest { route: Some(route), options: None })
}
