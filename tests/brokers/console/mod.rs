//! The console, in a real browser.

mod browser;

use browser::Browser;
use tandem_lab::{Alarm, Application, Key, Layout, Plane, Proxy, Queue, Stand};

use tandem_proto::v1::admin_client::AdminClient;
use tandem_proto::v1::{DrillTerms, StartDrillRequest};

use super::{QUICK_RETURN, release};
use crate::support::*;

/// Markup that would show if it were not kept as text.
const MARKUP: &str = "<b>\"bold\"</b><script>alert(1)</script>";

async fn connect(stand: &Stand) -> tandem_client::Connection {
    stand.plane.connect(0).await.unwrap()
}

async fn token(plane: &Plane, flags: &str) -> String {
    plane.say(&format!("token create {flags}")).await.unwrap()["token"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn an_incident_can_be_followed_and_acted_on() {
    let mut stand = Stand::start(lab(), Layout::RECOMMENDED, release(), [1, 1]).await.unwrap();
    stand.apply(QUICK_RETURN).await.unwrap();
    let (browser, url) = (Browser::start(&stand.lab).await, stand.plane.nodes[0].url("/"));
    browser.go_to(&url).await;
    browser.fill("main form", &[("token", "wrong")]).await;
    browser.shows(&["the token is not known"]).await;
    browser.sign_in(&url, &token(&stand.plane, "ann --role operator").await).await;

    browser
        .shows(&["dc1 publishes to a", "★ leader", "witness", "✓ link up", "✓ ready to fail over"])
        .await;
    browser.run("window.isSamePage = true").await.unwrap();
    stand.a.brokers[0].raise(Alarm::Memory).await.unwrap();
    browser.shows(&["dc1 publishes to b", "✕ blocked", "memory alarm"]).await;
    browser.photograph("overview").await;
    stand.a.brokers[0].clear(Alarm::Memory).await.unwrap();
    browser.shows(&["dc1 publishes to a", "✓ ready to fail over"]).await;
    assert_eq!(browser.run("return window.isSamePage").await.unwrap(), true);

    orders(&browser, &stand).await;
    routes(&browser, &stand).await;
    portal(&browser, &stand).await;
    other_sites_and_lesser_roles_are_refused(&stand.plane).await;

    let backlog =
        Application::with_client(&stand.b.brokers[0].amqp(), &Queue::new("quorum")).await.unwrap();
    backlog.set_consuming(false);
    let counted = async || {
        let (_, metrics) = stand.plane.https(&stand.plane.nodes[0], "/metrics").await?;
        anyhow::ensure!(
            metrics.lines().any(|line| line.starts_with("tandem_cluster_backlog{cluster=\"b\"}")
                && !line.ends_with(" 0"))
        );
        Ok(())
    };
    tandem_lab::eventually("the backlog is known", counted).await.unwrap();
    crate::deploy::assert_metrics_are_exported(&stand).await;
    stand.b.brokers[0].process().unwrap().kill();
    stand.plane.sees("b", "down").await.unwrap();
    browser.open("/readiness", "b is down; last known backlog: ").await;
    assert!(!browser.shows(&["✕ blocks"]).await.contains("backlog: 0 "));
    browser.photograph("readiness").await;

    browser.open("/", "Overview").await;
    stand.plane.nodes[2..].iter_mut().for_each(|node| node.process().unwrap().kill());
    browser.shows(&["No quorum: dc1-1", "dc2-1 ✕ unreachable", "dc2 publishes to a"]).await;
    browser.photograph("no-quorum").await;
    stand.a.brokers[0].process().unwrap().kill();
    browser.shows(&["a in dc1: ✕ down", "a is down"]).await;
    let (_, metrics) = stand.plane.https(&stand.plane.nodes[0], "/metrics").await.unwrap();
    assert_has(metrics, &[r#"tandem_cluster_health{cluster="a",site="dc1",health="down"} 1"#]);
    stand.plane.nodes[0].process().unwrap().kill();
    browser.shows(&["dc1-1 does not answer"]).await;
}

async fn orders(browser: &Browser, stand: &Stand) {
    let give = async |form: &str, fields: &[(&str, &str)], effect: &str| {
        browser.open("/orders", "Each order shows its effect first").await;
        browser.photograph("orders").await;
        if !matches!(fields, [("verb", _)]) {
            stand.ready().await.unwrap();
        }
        let recorded = async || {
            stand.plane.say("events -n 1000").await.unwrap().to_string().matches("\"ann\"").count()
        };
        let before = recorded().await;
        browser.fill(form, fields).await;
        browser.shows(&["Nothing has changed yet", effect]).await;
        browser.photograph("preview").await;
        assert_eq!(recorded().await, before);
        browser.press("#confirm").await;
        browser.shows(&["Done"]).await;
        assert!(recorded().await > before);
    };
    give("#drill", &[], "started drill").await;
    stand.plane.until(&["status"], |status| status["pairs"][0]["drill"].is_null()).await.unwrap();
    browser.open("/drills", "✓ passed").await;
    browser.press("main a").await;
    browser
        .shows(&["dc1: from a to b, and back", "a is taken away", "a is given back", "0 lost"])
        .await;
    browser.photograph("drill").await;

    // One that lasts until it is aborted.
    let terms =
        Some(DrillTerms { own_messages_only: true, hold_ms: Some(300_000), ..Default::default() });
    let request = StartDrillRequest { pair: "main".into(), terms, force: true, options: None };
    AdminClient::new(connect(stand).await).start_drill(request).await.unwrap();
    browser.open("/operations", "1 of 4 moves made").await;
    give("#drill", &[("verb", "abort")], "abort").await;
    browser.open("/operations", "None is under way").await;

    give(
        "#switch",
        &[("to", "b"), ("reason", MARKUP)],
        "publishers of main in dc1 moved from a to b",
    )
    .await;
    stand.plane.publishes_to("dc1", "b").await.unwrap();
    give("#switch", &[], "moved from b to a").await;
    give("#maintenance", &[], "started maintenance of cluster a").await;
    browser.open("/orders", "Orders").await;
    browser.fill("#maintenance", &[("cluster", "b")]).await;
    browser.shows(&["Refused", "no usable cluster"]).await;
    give("#maintenance", &[("verb", "end")], "ended maintenance").await;
    stand.settled().await.unwrap();
    give("#freeze", &[], "froze automation for every pair").await;
    give("#freeze", &[("verb", "resume")], "resumed automation").await;
    browser.open("/events", MARKUP).await;
    browser.photograph("events").await;
}

async fn routes(browser: &Browser, stand: &Stand) {
    let connection = connect(stand).await;
    for i in 0..60 {
        set_route(&connection, &format!("many/{i:02}"), 1).await;
    }
    browser.open("/routes", "Routes").await;
    browser.fill("main form", &[("q", "MANY/")]).await;
    browser.press("a[rel=next][href*=MANY]").await;
    assert!(!browser.shows(&["many/50", "many/59"]).await.contains("orders"));
    browser.photograph("routes").await;
    browser.press("main table a").await;
    browser.shows(&["Route many/50", "dc1 sees a, in dc1, healthy"]).await;
}

async fn portal(browser: &Browser, stand: &Stand) {
    browser.open("/access", "Request access").await;
    browser.fill("#create", &[("application", "shop")]).await;
    browser.shows(&["Done"]).await;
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
        browser.shows(&["Done"]).await;
    }
    for (form, result) in [("#reject-2", "rejected"), ("#approve-1", "approved")] {
        browser.open("/access", "Requests").await;
        browser.photograph("access").await;
        // Enter in the field beside Approve does nothing.
        browser.press("#approve-1 [name=reason]").await;
        browser.fill(form, &[("reason", MARKUP)]).await;
        browser.shows(&["Done", result]).await;
    }

    browser.open("/topics", "sales").await;
    browser.press("details summary").await;
    browser.press("button[value=issue]").await;
    let text = browser.shows(&["It is not shown again"]).await;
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
    assert!(!browser.shows(&["shown only once"]).await.contains(&key.secret));
    let proxy = Proxy::start(&stand.lab, &stand.plane, stand.lab.host(), "dc1", &[]).await.unwrap();
    let application = Application::with_key(&proxy.address(), &key).await.unwrap();
    application.flows().await.unwrap();
    stand.plane.until(&["usage"], |usage| usage.to_string().contains(&proxy.name)).await.unwrap();

    browser.open("/topics", &format!("{} in dc1", proxy.name)).await;
    browser.press("details + details summary").await;
    browser.photograph("topics").await;
    browser.fill("details + details form", &[("rate", "500")]).await;
    browser.shows(&["Done", "500"]).await;
    browser.open("/topics", "500 a second").await;
}

async fn other_sites_and_lesser_roles_are_refused(plane: &Plane) {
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
        assert_has(
            answer.headers()["content-security-policy"].to_str().unwrap(),
            &["default-src 'none'"],
        );
        let cookie = answer.headers()["set-cookie"].to_str().unwrap();
        assert_has(cookie, &["Secure", "HttpOnly", "SameSite=Strict"]);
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
    plane.say(&format!("token revoke bo --endpoint {}", plane.nodes[1].address())).await.unwrap();
    assert_eq!(resume(&own, &cookies[0]).await, 303);
    assert_eq!(plane.https(&plane.nodes[4], "/sign-in").await.unwrap().0, 404);
}
