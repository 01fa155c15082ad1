//! Exchange federation gives each site one copy, whatever way a message takes.

use std::cell::Cell;

use lapin::ExchangeKind;
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};

use super::*;

/// Checks that `queue` has exactly `count` messages on each cluster. It asks the management API, since a
/// connection of this test's own would count as a direct client.
async fn assert_each_site_has(testbed: &Testbed, queue: &str, count: u32) {
    let (brokers, path) =
        ([&testbed.a.brokers[0], &testbed.b.brokers[0]], format!("queues/%2F/{queue}"));
    for broker in brokers {
        wait_for_api(broker, &path, |queue| queue["messages"] == count).await;
    }
    // Give a second copy time to arrive.
    wait_for_full_pass(testbed).await;
    for broker in brokers {
        assert_eq!(broker.get(&path).await.unwrap()["messages"], count, "in {queue}");
    }
}

/// Declares an auto-delete exchange, and binds an exclusive queue to it by the queue's name.
async fn listen(address: &str, exchange: &str, queue: &str) -> lapin::Connection {
    let passing = ExchangeDeclareOptions { auto_delete: true, ..Default::default() };
    let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
    let ((connection, channel), none) = (open(address).await, lapin::types::FieldTable::default);
    channel.exchange_declare(exchange.into(), ExchangeKind::Direct, passing, none()).await.unwrap();
    channel.queue_declare(queue.into(), exclusive, none()).await.unwrap();
    let bind =
        channel.queue_bind(queue.into(), exchange.into(), queue.into(), Default::default(), none());
    bind.await.unwrap();
    connection
}

async fn a_temporary_queue_hears_both_sites(fixture: &Federated) {
    let ProxiedPair { testbed, proxies } = &fixture.pair;
    let connection = listen(&proxies[0].address(), "passing.replies", "passing.reply").await;
    for proxy in proxies {
        send(&open(&proxy.address()).await.1, "passing.replies", "passing.reply", 5).await;
    }
    wait_for_api(&testbed.a.brokers[0], "queues/%2F/passing.reply", |queue| {
        queue["messages"] == 10
    })
    .await;
    connection.close(200, "".into()).await.unwrap();
}

/// Each site must get one copy from the exchange's first message on, and while its links start.
async fn a_new_exchange_gives_each_site_one_copy(fixture: &Federated) {
    let (testbed, proxy) = (&fixture.pair.testbed, &fixture.pair.proxies[0]);
    let ((_connection, channel), none) = (open(&proxy.address()).await, Default::default);
    let (name, queue) = (|| "fresh".into(), || "inbox.fresh".into());
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    channel.exchange_declare(name(), ExchangeKind::Fanout, durable, none()).await.unwrap();
    channel.queue_declare(queue(), QueueDeclareOptions::durable(), none()).await.unwrap();
    channel.queue_bind(queue(), name(), "".into(), Default::default(), none()).await.unwrap();
    let (is_linked, brokers) = (Cell::new(false), [&testbed.a.brokers[0], &testbed.b.brokers[0]]);
    let publishing = async {
        let mut sent = 0;
        while !is_linked.get() {
            send(&channel, "fresh", "", 1).await;
            sent += 1;
        }
        sent
    };
    let linking = async {
        for broker in brokers {
            wait_for_links(broker, &["delay", "event", "fresh"]).await;
        }
        wait_for_full_pass(testbed).await;
        wait_for_full_pass(testbed).await;
        is_linked.set(true);
    };
    assert_each_site_has(testbed, "inbox.fresh", tokio::join!(publishing, linking).0).await;
    channel.queue_delete(queue(), Default::default()).await.unwrap();
    channel.exchange_delete(name(), Default::default()).await.unwrap();
}

/// Imitates a broker that stored a policy, and whose caller disconnected before it started the links.
async fn a_link_that_never_started_is_started(fixture: &Federated) {
    let testbed = &fixture.pair.testbed;
    let broker = &testbed.a.brokers[0];
    let forget = r#"Name = rabbit_misc:r(<<"/">>, exchange, <<"event">>),
        {ok, X} = rabbit_exchange:lookup(Name),
        rabbit_federation_exchange_link_sup_sup:stop_child(X),
        rabbit_federation_status:remove_exchange_or_queue(Name)."#;
    broker.ctl(&["eval", forget]).await.unwrap();
    wait_for_links(broker, &["delay", "event"]).await;
    wait_for_full_pass(testbed).await;
    testbed.wait_until_ready().await.unwrap();
}

/// First one client at a time, as MassTransit's temporary endpoints do. Then a client in each site, both
/// leaving together.
async fn exchanges_that_come_and_go_leave_nothing(fixture: &Federated) {
    let (testbed, proxy) = (&fixture.pair.testbed, &fixture.pair.proxies[0]);
    let (a, b) = (testbed.a.brokers[0].name(), testbed.b.brokers[0].name());
    let connections = async {
        for (times, addresses) in [(0..100, vec![proxy.address()]), (100..150, vec![a, b])] {
            for time in times {
                let (exchange, mut all) = (format!("passing.{time}"), Vec::new());
                for (i, address) in addresses.iter().enumerate() {
                    all.push(listen(address, &exchange, &format!("{exchange}.{i}")).await);
                }
                tokio::time::sleep(std::time::Duration::from_millis(time * 7 % 50)).await;
                let closing = all.iter().map(|connection| connection.close(200, "".into()));
                futures::future::try_join_all(closing).await.unwrap();
            }
        }
    };
    tokio::time::timeout(tandem_lab::WAIT_LIMIT, connections).await.unwrap();
    for cluster in [&testbed.a, &testbed.b] {
        let (broker, is_gone) =
            (&cluster.brokers[0], |all: &Value| !all.to_string().contains("passing."));
        wait_for_api(broker, "queues/%2F?disable_stats=true&columns=name", is_gone).await;
        wait_for_api(broker, "exchanges/%2F?disable_stats=true&columns=name", is_gone).await;
    }
    testbed.wait_until_ready().await.unwrap();
}

/// A pair with exchange federation.
struct Federated {
    /// A client of the proxy in dc1.
    proxied: (lapin::Connection, lapin::Channel),
    /// A direct client of a, once a scene has connected it.
    direct: Option<(lapin::Connection, lapin::Channel)>,
    /// The definitions of a before the fleet was applied.
    original_definitions: Value,
    pair: ProxiedPair,
}

async fn set_up(lab: Lab) -> Federated {
    let testbed = Testbed::start(lab, Layout::SMALL, release(), [1, 1]).await.unwrap();
    let (a, b) = (&testbed.a.brokers[0], &testbed.b.brokers[0]);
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
    let original_definitions = all_definitions(a).await;
    testbed.apply(&format!("{QUICK_RETURN}\nfederation = \"exchange\"")).await.unwrap();
    for broker in [a, b] {
        wait_for_links(broker, &["delay", "event"]).await;
        for exchange in ["delay", "event"] {
            let path = format!("exchanges/%2F/{exchange}/bindings/source");
            wait_for_api(broker, &path, |bindings| bindings.to_string().contains("federation: "))
                .await;
        }
    }

    let pair = ProxiedPair::start(testbed).await;
    let proxied = open(&pair.proxies[0].address()).await;
    Federated { proxied, direct: None, original_definitions, pair }
}

async fn each_site_gets_one_copy_through_chains_of_exchanges(fixture: &Federated) {
    let (testbed, [a, b]) = (&fixture.pair.testbed, fixture.pair.brokers());
    for exchange in ["delay", "event", "endpoint"] {
        send(&fixture.proxied.1, exchange, "k", 100).await;
    }
    assert_each_site_has(testbed, "due", 100).await;
    assert_each_site_has(testbed, "inbox", 200).await;
    wait_for_depth(&[a, b], "strays", 0).await;
}

async fn a_direct_publisher_to_an_unlinked_exchange_is_an_obstacle(fixture: &mut Federated) {
    let testbed = &fixture.pair.testbed;
    let direct = open(&testbed.a.brokers[0].name()).await;
    send(&direct.1, "endpoint", "k", 1).await;
    wait_for_obstacle(testbed, r#"exchange \"endpoint\" in \"/\", by direct clients"#).await;
    fixture.direct = Some(direct);
}

async fn a_links_queue_drops_nothing_while_the_other_cluster_is_stopped(fixture: &mut Federated) {
    let (testbed, direct) = (&mut fixture.pair.testbed, fixture.direct.as_ref().unwrap());
    // The link's queue outlasts a clean stop, and the user's limit of ten does not apply to it.
    testbed.b.brokers[0].process().unwrap().terminate().await.unwrap();
    send(&direct.1, "event", "k", 300).await;
    testbed.b.brokers[0].start().await.unwrap();
    // The messages that b held before its restart were not persistent, and are gone.
    wait_for_depth(&[&testbed.b.brokers[0]], "inbox", 300).await;
}

async fn removing_the_pair_leaves_nothing_on_the_brokers(fixture: &Federated) {
    let (testbed, [a, b]) = (&fixture.pair.testbed, fixture.pair.brokers());
    testbed
        .plane
        .ok(&["apply", "--prune", "-f", &testbed.lab.write("none.toml", "# nothing").unwrap()])
        .await
        .unwrap();
    let is_clean =
        |all: &Value| all.to_string().contains("has taken what it no longer uses off a, b");
    testbed.plane.until(&["events"], is_clean).await.unwrap();
    assert_eq!(all_definitions(a).await, fixture.original_definitions);
    let left = all_definitions(b).await.to_string();
    assert!(!left.contains("tandem.") && !left.contains("federation"), "{left}");
}

scenes! {
    mod exchange_links;
    set_up: set_up;
    each_site_gets_one_copy_through_chains_of_exchanges;
    a_temporary_queue_hears_both_sites;
    exchanges_that_come_and_go_leave_nothing;
    a_new_exchange_gives_each_site_one_copy;
    a_link_that_never_started_is_started;
    a_direct_publisher_to_an_unlinked_exchange_is_an_obstacle;
    a_links_queue_drops_nothing_while_the_other_cluster_is_stopped
        after a_direct_publisher_to_an_unlinked_exchange_is_an_obstacle;
    removing_the_pair_leaves_nothing_on_the_brokers;
}
