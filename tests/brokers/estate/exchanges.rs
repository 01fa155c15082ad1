//! Exchange federation gives each site one copy, whatever way a message takes.

use super::*;

async fn each_site_has(stand: &Stand, queue: &str, count: u32) {
    let brokers = [&stand.a.brokers[0], &stand.b.brokers[0]];
    for broker in brokers {
        holds(&[broker], queue, count).await;
    }
    // A second copy would be on its way.
    a_whole_pass(stand).await;
    for broker in brokers {
        assert_eq!(depth(broker, queue).await.unwrap(), count, "in {queue}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_site_gets_one_copy_and_a_links_queue_drops_none() {
    let mut stand = Stand::start(lab(), Layout::SMALL, release(), [1, 1]).await.unwrap();
    let (a, b) = (&stand.a.brokers[0], &stand.b.brokers[0]);
    delay_chain(a).await;
    // As MassTransit has it: Publish goes to `event`, and Send to `endpoint`.
    declare(a, "inbox", "classic", json!({})).await;
    bind(a, ("endpoint", "fanout"), "q/inbox", "").await;
    bind(a, ("event", "fanout"), "e/endpoint", "").await;
    let limit =
        json!({ "max-length": 10, "overflow": "reject-publish", "alternate-exchange": "unrouted" });
    put(a, "policies/%2F/all", json!({ "pattern": "^(?!inbox|waiting|due)", "definition": limit }))
        .await;
    declare(a, "strays", "classic", json!({})).await;
    bind(a, ("unrouted", "fanout"), "q/strays", "").await;
    let fresh = all_definitions(a).await;
    stand.apply(&format!("{QUICK_RETURN}\nfederation = \"exchange\"")).await.unwrap();
    for broker in [a, b] {
        links_only(broker, &["delay", "event"]).await;
        for exchange in ["delay", "event"] {
            let path = format!("exchanges/%2F/{exchange}/bindings/source");
            shows(broker, &path, |bindings| bindings.to_string().contains("federation: ")).await;
        }
    }

    let proxy = proxy(&stand, "dc1").await;
    let (_connection, channel) = open(&proxy.address()).await;
    for exchange in ["delay", "event", "endpoint"] {
        send(&channel, exchange, "k", 100).await;
    }
    each_site_has(&stand, "due", 100).await;
    each_site_has(&stand, "inbox", 200).await;
    holds(&[a, b], "strays", 0).await;
    let direct = open(&a.name()).await;
    send(&direct.1, "endpoint", "k", 1).await;
    not_ready(&stand, r#"exchange \"endpoint\" in \"/\", by direct clients"#).await;

    // The link's queue outlasts a clean stop, and the user's limit of ten does not apply to it.
    stand.b.brokers[0].process().unwrap().terminate().await.unwrap();
    send(&direct.1, "event", "k", 300).await;
    stand.b.brokers[0].start().await.unwrap();
    let (a, b) = (&stand.a.brokers[0], &stand.b.brokers[0]);
    // What was on b was not persistent.
    holds(&[b], "inbox", 300).await;

    stand
        .plane
        .ok(&["apply", "--prune", "-f", &stand.lab.write("none.toml", "# nothing").unwrap()])
        .await
        .unwrap();
    let is_clean =
        |all: &Value| all.to_string().contains("has taken what it no longer uses off a, b");
    stand.plane.until(&["events"], is_clean).await.unwrap();
    assert_eq!(all_definitions(a).await, fresh);
    let left = all_definitions(b).await.to_string();
    assert!(!left.contains("tandem.") && !left.contains("federation"), "{left}");
}
