//! Orders are previewed, confirmed, and shown while they last.

use tandem_proto::v1::admin_client::AdminClient;
use tandem_proto::v1::{DrillTerms, StartDrillRequest};

use super::*;

/// Submits `form` on the page of orders. Checks that the preview shows `effect` and changes nothing, and then
/// confirms it.
async fn submit_command(console: &Console, form: &str, fields: &[(&str, &str)], effect: &str) {
    let Console { browser, testbed, .. } = console;
    browser.open("/orders", "Each order shows its effect first").await;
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
    assert_eq!(recorded().await, before);
    browser.press("#confirm").await;
    browser.wait_for_text(&["Done"]).await;
    assert!(recorded().await > before);
}

pub(super) async fn a_drill_is_run_and_another_aborted(console: &Console) {
    let Console { browser, testbed, .. } = console;
    submit_command(console, "#drill", &[], "started drill").await;
    testbed.plane.until(&["status"], |status| status["pairs"][0]["drill"].is_null()).await.unwrap();
    browser.open("/drills", "✓ passed").await;
    browser.inspect("drills").await;
    browser.press("main a").await;
    browser
        .wait_for_text(&[
            "dc1: from a to b, and back",
            "a is taken away",
            "a is given back",
            "0 lost",
        ])
        .await;
    browser.inspect("drill").await;

    // Start a drill that lasts until it is aborted.
    let terms =
        Some(DrillTerms { own_messages_only: true, hold_ms: Some(300_000), ..Default::default() });
    let request = StartDrillRequest { pair: "main".into(), terms, force: true, options: None };
    AdminClient::new(connect(testbed).await).start_drill(request).await.unwrap();
    browser.open("/operations", "1 of 4 moves made").await;
    browser.open("/", "! drill running").await;
    assert_contains(browser.text_of("#wrong").await, &["of main is running"]);
    submit_command(console, "#drill", &[("verb", "abort")], "abort").await;
    browser.open("/operations", "None is under way").await;
}

pub(super) async fn a_switch_is_previewed_and_confirmed(console: &Console) {
    let Console { browser, testbed, .. } = console;
    browser.open("/orders", "Orders").await;
    browser.inspect("orders").await;
    browser.tick("#switch").await;
    browser.fill("#switch", &[("to", "b")]).await;
    browser.wait_for_text(&["This is forced"]).await;
    browser.inspect("preview").await;
    submit_command(
        console,
        "#switch",
        &[("to", "b"), ("reason", MARKUP)],
        "publishers of main in dc1 moved from a to b",
    )
    .await;
    testbed.plane.wait_for_target("dc1", "b").await.unwrap();
    browser.open("/", "dc1 is switched to b by hand").await;
    submit_command(console, "#switch", &[], "return to their own cluster").await;
    testbed.plane.wait_for_target("dc1", "a").await.unwrap();
}

pub(super) async fn maintenance_is_refused_for_the_last_usable_cluster(console: &Console) {
    let Console { browser, testbed, .. } = console;
    submit_command(console, "#maintenance", &[], "started maintenance of cluster a").await;
    browser.open("/", "a is in maintenance").await;
    assert_contains(browser.text_of(".pair .grid").await, &["a in dc1: ! in maintenance"]);
    assert_contains(browser.text_of("#left").await, &["tandem maintenance end a"]);
    browser.open("/orders", "Orders").await;
    browser.fill("#maintenance", &[("cluster", "b")]).await;
    assert!(!browser.wait_for_text(&["Refused", "no usable cluster"]).await.contains("--force"));
    browser.inspect("refusal").await;
    browser.press("#force").await;
    browser.wait_for_text(&["Nothing has changed yet", "may be left with no cluster"]).await;
    submit_command(console, "#maintenance", &[("verb", "end")], "ended maintenance").await;
    testbed.wait_until_settled().await.unwrap();
}

pub(super) async fn automation_is_frozen_and_resumed(console: &Console) {
    submit_command(console, "#freeze", &[], "froze automation for every pair").await;
    let plane = &console.testbed.plane;
    plane.ok(&["freeze", "main"]).await.unwrap();
    assert_contains(plane.ok(&["unfreeze", "main"]).await.unwrap(), &["stays frozen"]);
    plane.ok(&["freeze", "main"]).await.unwrap();
    submit_command(console, "#freeze", &[("verb", "resume")], "resumed automation for main").await;
    console.testbed.wait_until_ready().await.unwrap();
}
