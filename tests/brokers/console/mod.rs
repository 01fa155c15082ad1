//! The console, in a real browser.

mod access;
mod incidents;
mod orders;

use tandem_lab::{ControlPlane, Key, Lab, Layout, Proxy, Testbed};

use self::{access::*, incidents::*, orders::*};
use super::{QUICK_RETURN, release};
use crate::browser::Browser;
use crate::support::*;

/// Markup that would show if it were not kept as text.
const MARKUP: &str = "<b>\"bold\"</b><script>alert(1)</script>";

async fn connect(testbed: &Testbed) -> tandem_client::Connection {
    testbed.plane.connect(0).await.unwrap()
}

async fn token(plane: &ControlPlane, flags: &str) -> String {
    plane.json_line(&format!("token create {flags}")).await.unwrap()["token"]
        .as_str()
        .unwrap()
        .to_owned()
}

struct Console {
    /// The key of the application `shop` to the topic `sales`, with a proxy, once a scene has issued it.
    shop: Option<(Key, Proxy)>,
    browser: Browser,
    testbed: Testbed,
}

async fn set_up(lab: Lab) -> Console {
    let testbed = Testbed::start(lab, Layout::RECOMMENDED, release(), [1, 1]).await.unwrap();
    testbed.apply(QUICK_RETURN).await.unwrap();
    Console { shop: None, browser: Browser::start(&testbed.lab).await, testbed }
}

/// The link that was opened is kept. Leaves the browser on the overview, signed in as the operator `ann`.
async fn only_a_known_token_signs_in(console: &Console) {
    let Console { browser, testbed, .. } = console;
    browser.go_to(&testbed.plane.nodes[0].url("/routes?q=ord")).await;
    browser.fill("main form", &[("token", "wrong")]).await;
    browser.wait_for_text(&["the token is not known"]).await;
    browser.inspect("sign-in").await;
    browser
        .fill("main form", &[("token", &token(&testbed.plane, "ann --role operator").await)])
        .await;
    browser.wait_for_text(&["Sign out", "1 to 1 of 1"]).await;
    assert_eq!(
        browser.run("return location.pathname + location.search").await.unwrap(),
        "/routes?q=ord"
    );
    browser.open("/", "Overview").await;
}

async fn the_history_shows_markup_as_text(console: &Console) {
    let browser = &console.browser;
    browser.open("/events", MARKUP).await;
    browser.inspect("events").await;
    browser.fill("main form", &[("q", "BOLD")]).await;
    assert!(!browser.wait_for_text(&[MARKUP, "1 to 1 of 1"]).await.contains("drill"));
}

async fn routes_are_searched_and_paged(console: &Console) {
    let Console { browser, testbed, .. } = console;
    let connection = connect(testbed).await;
    for i in 0..60 {
        set_route(&connection, &format!("many/{i:02}"), 1).await;
    }
    browser.open("/routes", "Routes").await;
    browser.fill("main form", &[("q", "MANY/")]).await;
    browser.press("a[rel=next][href*=MANY]").await;
    assert!(
        !browser.wait_for_text(&["many/50", "many/59", "51 to 60 of 60"]).await.contains("orders")
    );
    browser.inspect("routes").await;
    browser.press("a[rel=prev]").await;
    browser.wait_for_text(&["1 to 50 of 60"]).await;
    browser.press("main table a").await;
    browser.wait_for_text(&["Route many/00", "dc1 sees a, in dc1, healthy"]).await;
    browser.inspect("route").await;
}

async fn other_origins_and_lesser_roles_are_refused(console: &Console) {
    let plane = &console.testbed.plane;
    let ca =
        reqwest::Certificate::from_pem(&std::fs::read(plane.dir.join("ca.pem")).unwrap()).unwrap();
    let http = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([ca])
        .redirect(reqwest::redirect::Policy::none())
        .build()
        .unwrap();
    let post = async |node: usize, path: &str, origin: &str, cookie: &str, form: String| {
        let request = http
            .post(plane.nodes[node].url(path))
            .header("content-type", "application/x-www-form-urlencoded");
        request.header("origin", origin).header("cookie", cookie).body(form).send().await.unwrap()
    };
    let own = plane.nodes[1].url("");
    let mut cookies = Vec::new();
    for flags in ["bo --role operator", "cy --role viewer"] {
        let answer = post(
            0,
            "/sign-in",
            &plane.nodes[0].url(""),
            "",
            format!("token={}", token(plane, flags).await),
        )
        .await;
        assert_contains(
            answer.headers()["content-security-policy"].to_str().unwrap(),
            &["default-src 'none'"],
        );
        let cookie = answer.headers()["set-cookie"].to_str().unwrap();
        assert_contains(cookie, &["Secure", "HttpOnly", "SameSite=Strict"]);
        cookies.push(cookie.split(';').next().unwrap().to_owned());
    }
    let resume = async |origin: &str, cookie: &str| {
        post(1, "/orders/confirm", origin, cookie, "verb=resume".into()).await.status().as_u16()
    };
    let form = format!("token={}&next=//elsewhere.example", token(plane, "di --role viewer").await);
    assert_eq!(post(1, "/sign-in", &own, "", form).await.headers()["location"], "/");
    assert_eq!(resume(&own, &cookies[0]).await, 200);
    assert_eq!(resume("https://elsewhere.example", &cookies[0]).await, 403);
    assert_eq!(resume(&own, &cookies[1]).await, 403);
    assert_eq!(post(1, "/sign-out", &own, &cookies[1], String::new()).await.status(), 303);
    assert_eq!(resume(&own, &cookies[1]).await, 303);
    plane
        .json_line(&format!("token revoke bo --endpoint {}", plane.nodes[1].address()))
        .await
        .unwrap();
    assert_eq!(resume(&own, &cookies[0]).await, 303);
    assert_eq!(plane.https(&plane.nodes[4], "/sign-in").await.unwrap().0, 404);
}

scenes! {
    mod pages;
    set_up: set_up;
    only_a_known_token_signs_in;
    the_overview_follows_a_failover_without_a_reload after only_a_known_token_signs_in;
    a_drill_is_run_and_another_aborted after only_a_known_token_signs_in;
    a_switch_is_previewed_and_confirmed after only_a_known_token_signs_in;
    maintenance_is_refused_for_the_last_usable_cluster after only_a_known_token_signs_in;
    automation_is_frozen_and_resumed after only_a_known_token_signs_in;
    the_history_shows_markup_as_text after a_switch_is_previewed_and_confirmed;
    routes_are_searched_and_paged after only_a_known_token_signs_in;
    drift_is_shown_with_both_values_and_mended;
    access_is_requested_reviewed_and_approved after only_a_known_token_signs_in;
    a_key_comes_with_programs_that_run after access_is_requested_reviewed_and_approved;
    use_is_counted_and_limited after a_key_comes_with_programs_that_run;
    access_is_stopped_revoked_and_withdrawn after use_is_counted_and_limited;
    other_origins_and_lesser_roles_are_refused;
    every_metric_of_the_dashboard_and_the_alerts_is_exported
        after the_overview_follows_a_failover_without_a_reload,
            a_drill_is_run_and_another_aborted,
            routes_are_searched_and_paged,
            use_is_counted_and_limited;
    a_dead_cluster_is_shown_with_its_last_backlog
        after every_metric_of_the_dashboard_and_the_alerts_is_exported;
    a_node_without_a_quorum_says_so_and_goes_on_reporting
        after a_dead_cluster_is_shown_with_its_last_backlog;
}
