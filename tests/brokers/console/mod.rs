//! The console, in a real browser.

mod browser;

use browser::Browser;
use tandem_lab::{Alarm, Application, ControlPlane, Key, Lab, Layout, Proxy, Queue, Testbed};

use tandem_proto::v1::admin_client::AdminClient;
use tandem_proto::v1::{DrillTerms, StartDrillRequest};

use super::{QUICK_RETURN, release};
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
    /// An application on b whose consumer has stopped.
    backlog: Option<Application>,
    browser: Browser,
    testbed: Testbed,
}

async fn set_up(lab: Lab) -> Console {
    let testbed = Testbed::start(lab, Layout::RECOMMENDED, release(), [1, 1]).await.unwrap();
    testbed.apply(QUICK_RETURN).await.unwrap();
    Console { backlog: None, browser: Browser::start(&testbed.lab).await, testbed }
}

/// Leaves the browser on the overview, signed in as the operator `ann`.
async fn only_a_known_token_signs_in(console: &Console) {
    let Console { browser, testbed, .. } = console;
    let url = testbed.plane.nodes[0].url("/");
    browser.go_to(&url).await;
    browser.fill("main form", &[("token", "wrong")]).await;
    browser.wait_for_text(&["the token is not known"]).await;
    browser.sign_in(&url, &token(&testbed.plane, "ann --role operator").await).await;
}

async fn the_overview_follows_a_failover_without_a_reload(console: &Console) {
    let Console { browser, testbed, .. } = console;
    browser
        .wait_for_text(&[
            "dc1 publishes to a",
            "★ leader",
            "witness",
            "✓ link up",
            "✓ ready to fail over",
        ])
        .await;
    browser.run("window.isSamePage = true").await.unwrap();
    testbed.a.brokers[0].raise(Alarm::Memory).await.unwrap();
    browser.wait_for_text(&["dc1 publishes to b", "✕ blocked", "memory alarm"]).await;
    browser.screenshot("overview").await;
    testbed.a.brokers[0].clear(Alarm::Memory).await.unwrap();
    browser.wait_for_text(&["dc1 publishes to a", "✓ ready to fail over"]).await;
    assert_eq!(browser.run("return window.isSamePage").await.unwrap(), true);
}

async fn every_metric_of_the_dashboard_and_the_alerts_is_exported(console: &mut Console) {
    let testbed = &console.testbed;
    let backlog = Application::with_client(&testbed.b.brokers[0].amqp(), &Queue::new("quorum"))
        .await
        .unwrap();
    backlog.set_consuming(false);
    let counted = async || {
        let (_, metrics) = testbed.plane.https(&testbed.plane.nodes[0], "/metrics").await?;
        anyhow::ensure!(
            metrics.lines().any(|line| line.starts_with("tandem_cluster_backlog{cluster=\"b\"}")
                && !line.ends_with(" 0"))
        );
        Ok(())
    };
    tandem_lab::eventually("the backlog is known", counted).await.unwrap();
    crate::deploy::assert_metrics_are_exported(testbed).await;
    console.backlog = Some(backlog);
}

async fn a_dead_cluster_is_shown_with_its_last_backlog(console: &mut Console) {
    let Console { browser, testbed, .. } = console;
    testbed.b.brokers[0].process().unwrap().kill();
    testbed.plane.wait_for_health("b", "down").await.unwrap();
    browser.open("/readiness", "b is down; last known backlog: ").await;
    assert!(!browser.wait_for_text(&["✕ blocks"]).await.contains("backlog: 0 "));
    browser.screenshot("readiness").await;
}

async fn a_node_without_a_quorum_says_so_and_goes_on_reporting(console: &mut Console) {
    let Console { browser, testbed, .. } = console;
    browser.open("/", "Overview").await;
    testbed.plane.nodes[2..].iter_mut().for_each(|node| node.process().unwrap().kill());
    browser.wait_for_text(&["No quorum: dc1-1", "dc2-1 ✕ unreachable", "dc2 publishes to a"]).await;
    browser.screenshot("no-quorum").await;
    testbed.a.brokers[0].process().unwrap().kill();
    browser.wait_for_text(&["a in dc1: ✕ down", "a is down"]).await;
    let (_, metrics) = testbed.plane.https(&testbed.plane.nodes[0], "/metrics").await.unwrap();
    assert_contains(metrics, &[r#"tandem_cluster_health{cluster="a",site="dc1",health="down"} 1"#]);
    testbed.plane.nodes[0].process().unwrap().kill();
    browser.wait_for_text(&["dc1-1 does not answer"]).await;
}

/// Submits `form` on the page of orders. Checks that the preview shows `effect` and changes nothing, and then
/// confirms it.
async fn submit_command(console: &Console, form: &str, fields: &[(&str, &str)], effect: &str) {
    let Console { browser, testbed, .. } = console;
    browser.open("/orders", "Each order shows its effect first").await;
    browser.screenshot("orders").await;
    if !matches!(fields, [("verb", _)]) {
        testbed.wait_until_ready().await.unwrap();
    }
    let recorded = async || {
        testbed
            .plane
            .json_line("events -n 1000")
            .await
            .unwrap()
            .to_string()
            .matches("\"ann\"")
            .count()
    };
    let before = recorded().await;
    browser.fill(form, fields).await;
    browser.wait_for_text(&["Nothing has changed yet", effect]).await;
    browser.screenshot("preview").await;
    assert_eq!(recorded().await, before);
    browser.press("#confirm").await;
    browser.wait_for_text(&["Done"]).await;
    assert!(recorded().await > before);
}

async fn a_drill_is_run_and_another_aborted(console: &Console) {
    let Console { browser, testbed, .. } = console;
    submit_command(console, "#drill", &[], "started drill").await;
    testbed.plane.until(&["status"], |status| status["pairs"][0]["drill"].is_null()).await.unwrap();
    browser.open("/drills", "✓ passed").await;
    browser.press("main a").await;
    browser
        .wait_for_text(&[
            "dc1: from a to b, and back",
            "a is taken away",
            "a is given back",
            "0 lost",
        ])
        .await;
    browser.screenshot("drill").await;

    // Start a drill that lasts until it is aborted.
    let terms =
        Some(DrillTerms { own_messages_only: true, hold_ms: Some(300_000), ..Default::default() });
    let request = StartDrillRequest { pair: "main".into(), terms, force: true, options: None };
    AdminClient::new(connect(testbed).await).start_drill(request).await.unwrap();
    browser.open("/operations", "1 of 4 moves made").await;
    submit_command(console, "#drill", &[("verb", "abort")], "abort").await;
    browser.open("/operations", "None is under way").await;
}

async fn a_switch_is_previewed_and_confirmed(console: &Console) {
    let testbed = &console.testbed;
    submit_command(
        console,
        "#switch",
        &[("to", "b"), ("reason", MARKUP)],
        "publishers of main in dc1 moved from a to b",
    )
    .await;
    testbed.plane.wait_for_target("dc1", "b").await.unwrap();
    submit_command(console, "#switch", &[], "moved from b to a").await;
}

async fn maintenance_is_refused_for_the_last_usable_cluster(console: &Console) {
    let Console { browser, testbed, .. } = console;
    submit_command(console, "#maintenance", &[], "started maintenance of cluster a").await;
    browser.open("/orders", "Orders").await;
    browser.fill("#maintenance", &[("cluster", "b")]).await;
    browser.wait_for_text(&["Refused", "no usable cluster"]).await;
    submit_command(console, "#maintenance", &[("verb", "end")], "ended maintenance").await;
    testbed.wait_until_settled().await.unwrap();
}

async fn automation_is_frozen_and_resumed(console: &Console) {
    submit_command(console, "#freeze", &[], "froze automation for every pair").await;
    submit_command(console, "#freeze", &[("verb", "resume")], "resumed automation").await;
}

async fn the_history_shows_markup_as_text(console: &Console) {
    let browser = &console.browser;
    browser.open("/events", MARKUP).await;
    browser.screenshot("events").await;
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
    assert!(!browser.wait_for_text(&["many/50", "many/59"]).await.contains("orders"));
    browser.screenshot("routes").await;
    browser.press("main table a").await;
    browser.wait_for_text(&["Route many/50", "dc1 sees a, in dc1, healthy"]).await;
}

async fn access_is_requested_approved_used_and_limited(console: &Console) {
    let Console { browser, testbed, .. } = console;
    browser.open("/access", "Request access").await;
    browser.fill("#create", &[("application", "shop")]).await;
    browser.wait_for_text(&["Done"]).await;
    for topic in ["sales", "spam"] {
        browser.open("/access", "Request access").await;
        browser
            .fill(
                "#request",
                &[
                    ("topic", topic),
                    ("queues", &format!("{topic}.q")),
                    ("producers", "shop"),
                    ("consumers", "shop"),
                    ("rate", "10"),
                ],
            )
            .await;
        browser.wait_for_text(&["Done"]).await;
    }
    for (form, result) in [("#reject-2", "rejected"), ("#approve-1", "approved")] {
        browser.open("/access", "Requests").await;
        browser.screenshot("access").await;
        // Enter in the field beside Approve does nothing.
        browser.press("#approve-1 [name=reason]").await;
        browser.fill(form, &[("reason", MARKUP)]).await;
        browser.wait_for_text(&["Done", result]).await;
    }

    browser.open("/topics", "sales").await;
    browser.press("details summary").await;
    browser.press("button[value=issue]").await;
    let text = browser.wait_for_text(&["It is not shown again"]).await;
    let after = |label: &str| {
        text.lines().skip_while(|line| !line.starts_with(label)).nth(1).unwrap().to_owned()
    };
    let key = Key {
        app: "shop".into(),
        topic: "sales".into(),
        user: after("Topic key"),
        secret: after("Secret key"),
    };
    browser.reload().await;
    assert!(!browser.wait_for_text(&["shown only once"]).await.contains(&key.secret));
    let proxy =
        Proxy::start(&testbed.lab, &testbed.plane, testbed.lab.host(), "dc1", &[]).await.unwrap();
    let application = Application::with_key(&proxy.address(), &key).await.unwrap();
    application.wait_for_confirms().await.unwrap();
    testbed.plane.until(&["usage"], |usage| usage.to_string().contains(&proxy.name)).await.unwrap();

    browser.open("/topics", &format!("{} in dc1", proxy.name)).await;
    browser.press("details + details summary").await;
    browser.screenshot("topics").await;
    browser.fill("details + details form", &[("rate", "500")]).await;
    browser.wait_for_text(&["Done", "500"]).await;
    browser.open("/topics", "500 a second").await;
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
    access_is_requested_approved_used_and_limited after only_a_known_token_signs_in;
    other_origins_and_lesser_roles_are_refused;
    every_metric_of_the_dashboard_and_the_alerts_is_exported
        after the_overview_follows_a_failover_without_a_reload,
            a_drill_is_run_and_another_aborted,
            routes_are_searched_and_paged,
            access_is_requested_approved_used_and_limited;
    a_dead_cluster_is_shown_with_its_last_backlog
        after every_metric_of_the_dashboard_and_the_alerts_is_exported;
    a_node_without_a_quorum_says_so_and_goes_on_reporting
        after a_dead_cluster_is_shown_with_its_last_backlog;
}
