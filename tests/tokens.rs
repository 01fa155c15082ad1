//! Tokens and their roles.

use tandem_lab::Process;
use tandem_proto::v1::admin_client::AdminClient;
use tandem_proto::v1::routing_client::RoutingClient;
use tandem_proto::v1::*;
use tonic::Code;

use crate::support::*;

async fn context(idle: &Idle, role: &str) -> String {
    let token =
        idle.plane.json(&["token", "create", &format!("a-{role}"), "--role", role]).await.unwrap()
            ["token"]
            .clone();
    let (address, ca) = (idle.plane.nodes[0].address(), idle.plane.dir.join("ca.pem"));
    idle.lab
        .write(
            &format!("{role}.toml"),
            format!("endpoints = [{address:?}]\nca = {ca:?}\ntoken = {token}\n"),
        )
        .unwrap()
}

#[tokio::test]
async fn each_role_may_make_its_own_calls_and_no_others() {
    let idle = Idle::start(LONE).await;
    let viewer =
        "resolve find_routes watch status explain list_events export check get_balance list_edges";
    let operator = "resolve find_routes watch report lease status explain list_events export check get_balance list_edges switch set_maintenance set_freeze start_drill abort_drill rebalance reset";
    let admin = format!(
        "{operator} apply set_route delete_route create_token revoke_token list_tokens change_node backup restore recover"
    );
    for (role, expected) in [
        ("edge", "resolve find_routes watch report lease"),
        ("viewer", viewer),
        ("operator", operator),
        ("admin", &admin),
    ] {
        let context = tandem_client::Context::load(context(&idle, role).await).unwrap();
        let connection = context.connect(&context.endpoints()[0]).await.unwrap();
        let (mut routing, mut admin) =
            (RoutingClient::new(connection.clone()), AdminClient::new(connection));
        let mut allowed = Vec::new();
        macro_rules! call {
            ($client:ident: $($method:ident $request:ident),+) => {$(
                if !$client.$method($request::default()).await.is_err_and(|status| status.code() == Code::PermissionDenied) {
                    allowed.push(stringify!($method));
                }
            )+};
        }
        call!(routing: resolve ResolveRequest, find_routes FindRoutesRequest, watch WatchRequest, report ReportRequest, lease LeaseRequest);
        call!(admin: status StatusRequest, explain ExplainRequest, list_events ListEventsRequest, export ExportRequest);
        call!(admin: check CheckRequest, get_balance GetBalanceRequest, list_edges ListEdgesRequest);
        call!(admin: switch SwitchRequest, set_maintenance SetMaintenanceRequest, set_freeze SetFreezeRequest);
        call!(admin: start_drill StartDrillRequest, abort_drill AbortDrillRequest, rebalance RebalanceRequest, reset ResetRequest);
        call!(admin: apply ApplyRequest, set_route SetRouteRequest, delete_route DeleteRouteRequest);
        call!(admin: create_token CreateTokenRequest, revoke_token RevokeTokenRequest, list_tokens ListTokensRequest);
        call!(admin: change_node ChangeNodeRequest, backup BackupRequest, restore RestoreRequest, recover RecoverRequest);
        assert_eq!(allowed.join(" "), expected, "{role}");
    }
}

#[tokio::test]
async fn the_history_names_the_token_and_revoking_it_ends_its_streams() {
    let idle = Idle::start(LONE).await;
    let operator = context(&idle, "operator").await;
    let watch = idle.plane.command(&[
        "route",
        "watch",
        "orders",
        "--site",
        "dc1",
        "-o",
        "json",
        "--context",
        &operator,
    ]);
    let mut watch = Process::spawn(watch, &idle.lab.dir().join("watch.log")).unwrap();
    watch.prints(r#""publish":[{"cluster":"a""#).await.unwrap();
    idle.plane
        .ok(&["switch", "main", "--to", "b", "--force", "--context", &operator])
        .await
        .unwrap();
    watch.prints(r#""publish":[{"cluster":"b""#).await.unwrap();
    assert_eq!(watch.output().lines().count(), 2, "a line at the start, and one per change");
    let events = idle.plane.json(&["events", "--route", "orders", "-n", "1"]).await.unwrap();
    assert_eq!(events["events"][0]["actor"], "a-operator");

    idle.plane.ok(&["token", "revoke", "a-operator"]).await.unwrap();
    assert!(!watch.ended().await.unwrap().success());
    assert_has(watch.output(), &["has been revoked"]);
    assert_has(
        idle.plane.refused(&["status", "--context", &operator]).await.unwrap(),
        &["has been revoked"],
    );
    assert!(!idle.plane.ok(&["token", "list"]).await.unwrap().contains("a-operator"));
}
