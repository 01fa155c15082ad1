//! Tokens and their roles.

use std::collections::BTreeSet;

use tandem_client::Connection;
use tandem_lab::{ControlPlane, Layout, Process, call_raw, eventually};
use tandem_proto::v1::access_client::AccessClient;
use tandem_proto::v1::admin_client::AdminClient;
use tandem_proto::v1::brokers_client::BrokersClient;
use tandem_proto::v1::placement_client::PlacementClient;
use tandem_proto::v1::routing_client::RoutingClient;
use tandem_proto::v1::*;
use tonic::Code;

use crate::support::*;

async fn token(testbed: &BrokerlessTestbed, role: &str) -> String {
    let covered = if role == "requester" { " --app shop" } else { "" };
    let created = testbed
        .plane
        .json_line(&format!("token create a-{role} --role {role}{covered}"))
        .await
        .unwrap();
    created["token"].as_str().unwrap().to_owned()
}

async fn context(testbed: &BrokerlessTestbed, role: &str) -> String {
    let (address, ca, token) = (
        testbed.plane.nodes[0].address(),
        testbed.plane.dir.join("ca.pem"),
        token(testbed, role).await,
    );
    testbed
        .lab
        .write(
            &format!("{role}.toml"),
            format!("endpoints = [{address:?}]\nca = {ca:?}\ntoken = {token:?}\n"),
        )
        .unwrap()
}

const FOLLOW: &str = "resolve find_routes watch describe_queue";
const REPORT: &str = "report lease check_key share check_broker";
const PROXY_ROCKETMQ: &str = "announce get_queue_progress";
const READ: &str = "status explain list_events export check get_balance get_backlog list_edges list_moves list_pairs list_brokers plan_broker";
const REVIEW: &str =
    "list_applications list_requests list_keys get_usage describe_access get_own_token sign_out";
const REQUEST: &str = "create_application request_access issue_key revoke_key";
const OPERATE: &str = "switch move_backlog recover_backlog set_maintenance set_freeze start_drill abort_drill rebalance reset delete_application approve plan_approval reject withdraw set_limit start_move cancel_move drain_pair open_pair add_broker drain_broker retire_broker relocate_broker cancel_broker";
const ADMINISTER: &str = "apply detach sync set_route delete_route create_token revoke_token list_tokens change_node backup restore plan_restore recover set_webhook use_seal_key";
/// What an application's key may call.
pub(crate) const KEY: [&str; 2] = [FOLLOW, REPORT];

/// Returns each service and method of the .proto files.
fn all_calls() -> Vec<(String, String)> {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../proto/tandem/v1"));
    let (mut calls, mut service) = (Vec::new(), String::new());
    for text in files.unwrap().map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()) {
        for line in text.lines() {
            match line.trim().split([' ', '(']).collect::<Vec<_>>()[..] {
                ["service", name, ..] => service = name.to_owned(),
                ["rpc", name, ..] => calls.push((service.clone(), name.to_owned())),
                _ => {}
            }
        }
    }
    calls
}

/// Makes every call of the API with `bearer`, and checks that exactly the `expected` ones are allowed.
pub(crate) async fn assert_may_call(plane: &ControlPlane, bearer: &str, expected: &[&str]) {
    let connection = plane.connect_as(0, bearer).await.unwrap();
    let (mut routing, mut admin) =
        (RoutingClient::new(connection.clone()), AdminClient::new(connection.clone()));
    let mut brokers = BrokersClient::new(connection.clone());
    let (mut access, mut placement) =
        (AccessClient::new(connection.clone()), PlacementClient::new(connection));
    let (mut allowed, mut made) = (BTreeSet::new(), 0);
    macro_rules! call {
        ($client:ident: $($method:ident $request:ident),+) => {$(
            made += 1;
            if !$client.$method($request::default()).await.is_err_and(|status| status.code() == Code::PermissionDenied) {
                allowed.insert(stringify!($method));
            }
        )+};
    }
    call!(routing: resolve ResolveRequest, find_routes FindRoutesRequest, watch WatchRequest, report ReportRequest);
    call!(routing: lease LeaseRequest, check_key CheckKeyRequest, share ShareRequest, describe_queue DescribeQueueRequest);
    call!(admin: plan_restore PlanRestoreRequest);
    call!(routing: check_broker CheckBrokerRequest, announce AnnounceRequest);
    call!(routing: get_queue_progress GetQueueProgressRequest);
    call!(admin: status StatusRequest, explain ExplainRequest, list_events ListEventsRequest, export ExportRequest);
    call!(admin: check CheckRequest, get_balance GetBalanceRequest, list_edges ListEdgesRequest);
    call!(admin: switch SwitchRequest, set_maintenance SetMaintenanceRequest, set_freeze SetFreezeRequest);
    call!(admin: start_drill StartDrillRequest, abort_drill AbortDrillRequest, rebalance RebalanceRequest, reset ResetRequest);
    call!(admin: sync SyncRequest, get_backlog GetBacklogRequest, move_backlog MoveBacklogRequest, recover_backlog RecoverBacklogRequest);
    call!(admin: apply ApplyRequest, detach DetachRequest, set_route SetRouteRequest, delete_route DeleteRouteRequest);
    call!(admin: create_token CreateTokenRequest, revoke_token RevokeTokenRequest, list_tokens ListTokensRequest);
    call!(admin: get_own_token GetOwnTokenRequest, sign_out SignOutRequest, use_seal_key UseSealKeyRequest);
    call!(admin: change_node ChangeNodeRequest, backup BackupRequest, restore RestoreRequest, recover RecoverRequest);
    call!(access: create_application CreateApplicationRequest, delete_application DeleteApplicationRequest);
    call!(access: list_applications ListApplicationsRequest, request_access RequestAccessRequest, list_requests ListRequestsRequest);
    call!(access: approve ApproveRequest, reject RejectRequest, withdraw WithdrawRequest, set_webhook SetWebhookRequest);
    call!(access: issue_key IssueKeyRequest, revoke_key RevokeKeyRequest, list_keys ListKeysRequest);
    call!(access: set_limit SetLimitRequest, get_usage GetUsageRequest, describe_access DescribeAccessRequest, plan_approval PlanApprovalRequest);
    call!(placement: start_move StartMoveRequest, cancel_move CancelMoveRequest, list_moves ListMovesRequest);
    call!(placement: drain_pair DrainPairRequest, open_pair OpenPairRequest, list_pairs ListPairsRequest);
    call!(brokers: list_brokers ListBrokersRequest, plan_broker PlanBrokerRequest, add_broker AddBrokerRequest, drain_broker DrainBrokerRequest);
    call!(brokers: retire_broker RetireBrokerRequest, relocate_broker RelocateBrokerRequest, cancel_broker CancelBrokerRequest);
    assert_eq!(allowed, expected.iter().flat_map(|calls| calls.split(' ')).collect());

    assert_eq!(made, all_calls().len(), "a call is missing from this table");

    // A request that cannot be decoded shows that the role is checked before the request is decoded.
    let connection = plane.connect_as(0, bearer).await.unwrap();
    let mut decoded = BTreeSet::new();
    for (service, method) in all_calls() {
        let path = format!("{service}/{method}");
        let refusal = call_raw(&connection, &path, vec![0xff].into()).await.unwrap_err();
        if refusal.code() != Code::PermissionDenied {
            assert_contains(refusal.message(), &["decode"]);
            decoded.insert(method.to_lowercase());
        }
    }
    assert_eq!(decoded, allowed.iter().map(|name| name.replace('_', "")).collect());
}

#[tokio::test]
async fn each_role_may_make_its_own_calls_and_no_others() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let all = [FOLLOW, REPORT, PROXY_ROCKETMQ, READ, REVIEW, REQUEST, OPERATE, ADMINISTER];
    for (role, expected) in [
        ("edge", &[FOLLOW, REPORT, PROXY_ROCKETMQ][..]),
        ("requester", &[REVIEW, REQUEST]),
        ("viewer", &[FOLLOW, READ, REVIEW]),
        ("operator", &all[..7]),
        ("admin", &all),
    ] {
        assert_may_call(&testbed.plane, &token(&testbed, role).await, expected).await;
    }
}

#[tokio::test]
async fn the_history_names_the_token_and_revoking_it_ends_its_streams() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let operator = context(&testbed, "operator").await;
    let watch = testbed.plane.command(&[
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
    let mut watch = Process::spawn(watch, &testbed.lab.dir().join("watch.log")).unwrap();
    watch.wait_for_output(r#""publish":[{"cluster":"a""#).await.unwrap();
    testbed
        .plane
        .ok(&["switch", "main", "--to", "b", "--force", "--context", &operator])
        .await
        .unwrap();
    watch.wait_for_output(r#""publish":[{"cluster":"b""#).await.unwrap();
    assert_eq!(watch.output().lines().count(), 2, "a line at the start, and one per change");
    let events = testbed.plane.json(&["events", "--route", "orders", "-n", "1"]).await.unwrap();
    assert_eq!(events["events"][0]["actor"], "a-operator");

    testbed.plane.ok(&["token", "revoke", "a-operator"]).await.unwrap();
    assert!(!watch.wait_for_exit().await.unwrap().success());
    assert_contains(watch.output(), &["has been revoked"]);
    assert_contains(
        testbed.plane.refused(&["status", "--context", &operator]).await.unwrap(),
        &["has been revoked"],
    );
    assert!(!testbed.plane.ok(&["token", "list"]).await.unwrap().contains("a-operator"));
}

async fn list_edges(connection: &Connection) -> Code {
    let answer = AdminClient::new(connection.clone()).list_edges(ListEdgesRequest::default()).await;
    answer.map_or_else(|status| status.code(), |_| Code::Ok)
}

fn console_client(plane: &ControlPlane) -> reqwest::Client {
    let _ = tandem_server::tls_provider().install_default();
    let ca = reqwest::Certificate::from_pem(&std::fs::read(plane.dir.join("ca.pem")).unwrap());
    let builder = reqwest::Client::builder().no_proxy().tls_certs_only([ca.unwrap()]);
    builder.redirect(reqwest::redirect::Policy::none()).build().unwrap()
}

fn sign_in(
    http: &reqwest::Client,
    node: &tandem_lab::Node,
    token: &str,
) -> reqwest::RequestBuilder {
    http.post(node.url("/sign-in"))
        .header("origin", node.url(""))
        .header("content-type", "application/x-www-form-urlencoded")
        .body(format!("token={token}"))
}

/// Makes a token while a follower is frozen. A call, a sign-in and a cookie with that token then wait in
/// the follower's sockets, and are read before it can have stored the token. Returns their outcomes.
async fn show_a_new_token_to_a_follower(plane: &mut ControlPlane) -> (Code, u16, u16) {
    let leader = plane.leader_index().await.unwrap();
    let (follower, name) = (1 - leader, format!("t{}", rand::random::<u64>()));
    let (admin, caller) =
        (plane.connect(leader).await.unwrap(), plane.connect_as(follower, &name).await.unwrap());
    let (form, pages) = (console_client(plane), console_client(plane));
    for http in [&form, &pages] {
        let answer = http.get(plane.nodes[follower].url("/healthz")).send().await.unwrap();
        answer.bytes().await.unwrap();
    }

    plane.nodes[follower].process().unwrap().freeze();
    let request = CreateTokenRequest {
        name: name.clone(),
        role: Role::Viewer.into(),
        secret_sha256: tandem_server::token_hash(&name).to_vec(),
        ..Default::default()
    };
    AdminClient::new(admin).create_token(request).await.unwrap();
    let signed_in = sign_in(&form, &plane.nodes[leader], &name).send().await.unwrap();
    let cookie = signed_in.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap();
    let node = &mut plane.nodes[follower];
    let (call, form, page, ()) = tokio::join!(
        list_edges(&caller),
        sign_in(&form, node, &name).send(),
        pages.get(node.url("/routes")).header("cookie", cookie).send(),
        async {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            node.process().unwrap().thaw();
        }
    );
    (call, form.unwrap().status().as_u16(), page.unwrap().status().as_u16())
}

#[tokio::test]
async fn a_node_that_lags_takes_a_new_token_and_one_without_a_quorum_does_not_call_it_wrong() {
    let lab = lab();
    let mut plane = ControlPlane::start(&lab, Layout::SMALL).await.unwrap();
    for _ in 0..5 {
        let outcomes = eventually("the follower keeps its quorum while it is frozen", async || {
            let outcomes = show_a_new_token_to_a_follower(&mut plane).await;
            anyhow::ensure!(outcomes.0 != Code::Unavailable && outcomes.1 != 503, "{outcomes:?}");
            Ok(outcomes)
        });
        assert_eq!(outcomes.await.unwrap(), (Code::Ok, 303, 200));
    }

    let (unauthorized, http) =
        (plane.connect_as(0, "wrong").await.unwrap(), console_client(&plane));
    let flood = futures::future::join_all((0..500).map(|_| list_edges(&unauthorized))).await;
    assert_eq!(flood, [Code::Unauthenticated; 500]);
    assert_eq!(sign_in(&http, &plane.nodes[0], "wrong").send().await.unwrap().status(), 403);

    plane.nodes[1..].iter_mut().for_each(|node| node.process().unwrap().kill());
    assert_eq!(list_edges(&unauthorized).await, Code::Unavailable);
    assert_eq!(sign_in(&http, &plane.nodes[0], "wrong").send().await.unwrap().status(), 503);
}
