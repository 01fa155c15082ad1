//! An application's team gets access and connects, and an operator takes the access away again.

use std::path::Path;

use tandem_lab::{Application, WAIT_LIMIT, eventually};
use tokio::process::Command;

use super::*;

async fn request(browser: &Browser, topic: &str, application: &str, rate: &str) {
    browser.open("/access", "Request access").await;
    let queue = format!("{topic}.q");
    let fields = [
        ("topic", topic),
        ("queues", &queue),
        ("producers", application),
        ("consumers", application),
        ("rate", rate),
    ];
    browser.fill("#request", &fields).await;
    browser.wait_for_text(&["Done"]).await;
}

/// Opens a request, checks that it shows `effects`, and approves or rejects it.
async fn decide(browser: &Browser, id: u32, verb: &str, effects: &[&str]) {
    browser.open("/access", "Requests").await;
    browser.press(&format!("#review-{id}")).await;
    browser.wait_for_text(effects).await;
    // Enter in the field beside Approve does nothing.
    browser.press("#approve [name=reason]").await;
    browser.fill(&format!("#{verb}"), &[("reason", MARKUP)]).await;
    browser.wait_for_text(&["Done", verb]).await;
}

async fn open_shop(browser: &Browser) {
    browser.open("/applications", "shop").await;
    browser.press("a[href='/application?name=shop']").await;
    browser.wait_for_text(&["Keys in force"]).await;
}

/// Afterwards `shop` may use the topics `mail` and `sales`.
pub(super) async fn access_is_requested_reviewed_and_approved(console: &Console) {
    let Console { browser, testbed, .. } = console;
    browser.open("/applications", "New application").await;
    browser.fill("#create", &[("application", "shop")]).await;
    browser.wait_for_text(&["Done"]).await;
    testbed.plane.json_line("app create till --owner payments").await.unwrap();
    for (topic, application, rate) in
        [("sales", "shop", "500"), ("sales", "till", "600"), ("mail", "shop", "1")]
    {
        request(browser, topic, application, rate).await;
    }
    browser.open("/access", "1 to 3 of 3").await;
    browser.inspect("access").await;
    let first = [
        "sales is a new topic",
        "may publish to sales, and read sales.q",
        "on main",
        "which would make 1100",
    ];
    decide(browser, 1, "approve", &first).await;

    let second = [
        "published by shop (owned by ann)",
        "till (owned by payments) may",
        "1100 messages a second, instead of 500",
    ];
    assert_contains(
        testbed.plane.ok(&["access", "approve", "2", "--dry-run"]).await.unwrap(),
        &second,
    );
    browser.go_to(&testbed.plane.nodes[0].url("/request?id=2")).await;
    browser.inspect("request").await;
    decide(browser, 2, "reject", &second).await;
    decide(browser, 3, "approve", &["mail is a new topic"]).await;
    browser.open("/applications", "1 to 2 of 2").await;
    browser.fill("main form[role=search]", &[("q", "AYMEN")]).await;
    browser.wait_for_text(&["till", "1 to 1 of 1"]).await;
    browser.inspect("applications").await;
}

pub(super) async fn a_key_comes_with_programs_that_run(console: &mut Console) {
    let Console { browser, testbed: Testbed { lab, plane, .. }, .. } = &console;
    let proxy = Proxy::start(lab, plane, lab.host(), "dc1", &[]).await.unwrap();
    plane
        .until(&["key", "guide", "--app", "shop", "--topic", "sales"], |it| {
            it["proxies"][0].is_object()
        })
        .await
        .unwrap();
    open_shop(browser).await;
    browser.press("form:has([name=topic][value=sales]) button[value=issue]").await;
    browser
        .wait_for_text(&["It is not shown again", &proxy.address(), "sales.q reaches sales.q"])
        .await;
    let (user, secret) =
        (browser.text_of("#key dd").await, browser.text_of("#key dd:last-child").await);
    browser.inspect("key").await;

    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let save = async |kind: &str, file: &str| {
        lab.write(file, browser.text_of(&format!("#{kind} code")).await).unwrap()
    };
    let mut python = Command::new(root.join(".tools/python/bin/python"));
    python.arg(save("python", "hello.py").await);
    let mut spring = Command::new(root.join("tests/clients/run"));
    spring.args(["java", &save("spring", "Hello.java").await]);
    // Cargo has built this program as an example.
    let example = std::fs::read_to_string(root.join("dataplane/sdk/examples/hello.rs")).unwrap();
    assert_eq!(
        example.split_once("\n\n").unwrap().1.trim(),
        browser.text_of("#sdk code").await.trim()
    );
    save("sdk-context", "tandem.toml").await;
    std::fs::copy(plane.dir.join("ca.pem"), lab.dir().join("ca.pem")).unwrap();
    let sdk = Command::new(Path::new(TANDEM).with_file_name("examples").join("hello"));
    for mut program in [python, spring, sdk] {
        let run = program
            .env("TANDEM_SECRET_KEY", &secret)
            .current_dir(lab.dir())
            .kill_on_drop(true)
            .output();
        let output = tokio::time::timeout(WAIT_LIMIT, run).await.unwrap().unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_contains(String::from_utf8(output.stdout).unwrap(), &["sent", "got hello"]);
    }

    browser.reload().await;
    assert!(!browser.wait_for_text(&["shown only once"]).await.contains(&secret));
    console.shop = Some((Key { app: "shop".into(), topic: "sales".into(), user, secret }, proxy));
}

pub(super) async fn use_is_counted_and_limited(console: &Console) {
    let (Console { browser, testbed, .. }, (key, proxy)) =
        (console, console.shop.as_ref().unwrap());
    let (_connection, channel) = key.connect(&proxy.address()).await.unwrap();
    for _ in 0..3 {
        let sent = channel.basic_publish(
            "sales".into(),
            "guessed".into(),
            Default::default(),
            b"",
            Default::default(),
        );
        assert!(sent.await.unwrap().await.unwrap().is_ack());
    }
    let application = Application::with_key(&proxy.address(), key).await.unwrap();
    application.wait_for_confirms().await.unwrap();
    testbed
        .plane
        .until(&["usage", "--search", "ALE"], |usage| usage["grants"][0]["unroutable"] == 3)
        .await
        .unwrap();

    browser.open("/topics", &format!("{} in dc1", proxy.name)).await;
    browser.fill("main form[role=search]", &[("q", "ALE")]).await;
    browser.wait_for_text(&["3 messages reached no queue", "1 to 1 of 1"]).await;
    browser.press("details summary").await;
    browser.inspect("topics").await;
    browser.fill("details form", &[("rate", "700")]).await;
    browser.wait_for_text(&["Done", "700"]).await;
    browser.open("/topics", "700 a second").await;
    application.finish().await.unwrap();
}

pub(super) async fn access_is_stopped_revoked_and_withdrawn(console: &Console) {
    let (Console { browser, testbed, .. }, (key, proxy)) =
        (console, console.shop.as_ref().unwrap());
    let other = testbed.plane.key("issue", "shop", "mail").await.unwrap();
    let (connection, _channel) = other.connect(&proxy.address()).await.unwrap();
    let act = async |within: &str, verb: &str, results: &[&str]| {
        let form = format!("{within} form:has(button[value={verb}])");
        open_shop(browser).await;
        if within != "#whole" {
            browser.press(&format!("{within} summary")).await;
        }
        if !["stop", "start"].contains(&verb) {
            browser.tick(&form).await;
        }
        browser.press(&format!("{form} button[value={verb}]")).await;
        browser.wait_for_text(&[&["Done"], results].concat()).await
    };
    act("#whole", "stop", &[]).await;
    open_shop(browser).await;
    browser.wait_for_text(&["stopped on 2 of 2 topics"]).await;
    browser.inspect("application").await;
    browser.open("/", "Publishing is stopped for shop").await;
    act("#whole", "start", &[]).await;

    let left = [
        "shop can still use mail, sales with its other keys",
        "✕ revoked",
        "✓ in force",
        "used within the last minute",
    ];
    act(".key:has([value=sales])", "revoke", &left).await;
    let is_refused =
        async || key.connect(&proxy.address()).await.err().ok_or(anyhow::anyhow!("it works"));
    eventually("the key is refused", is_refused).await.unwrap();
    act(".withdraw:has([value=sales])", "withdraw", &[]).await;
    assert_eq!(
        testbed.plane.json_line("usage --topic sales").await.unwrap()["grants"],
        serde_json::json!([])
    );
    act("#whole", "revoke-all", &["shop has no key in force"]).await;
    let is_closed = async || {
        (!connection.status().connected()).then_some(()).ok_or(anyhow::anyhow!("it is open"))
    };
    eventually("its connection is closed", is_closed).await.unwrap();
}
