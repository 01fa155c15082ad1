//! Exchange federation gives each site one copy, whatever way a message takes.

use std::cell::Cell;

use lapin::ExchangeKind;
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};

use super::*;

/// Asks the management API, since a connection of this test's own would be a direct client.
async fn each_site_has(stand: &Stand, queue: &str, count: u32) {
    let (brokers, path) =
        ([&stand.a.brokers[0], &stand.b.brokers[0]], format!("queues/%2F/{queue}"));
    for broker in brokers {
        shows(broker, &path, |queue| queue["messages"] == count).await;
    }
    // A second copy would be on its way.
    a_whole_pass(stand).await;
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

async fn a_temporary_queue_hears_both_sites(stand: &Stand, proxies: &[Proxy; 2]) {
    let connection = listen(&proxies[0].address(), "passing.replies", "passing.reply").await;
    for proxy in proxies {
        send(&open(&proxy.address()).await.1, "passing.replies", "passing.reply", 5).await;
    }
    shows(&stand.a.brokers[0], "queues/%2F/passing.reply", |queue| queue["messages"] == 10).await;
    connection.close(200, "".into()).await.unwrap();
}

/// From its first message on, and while its links start.
async fn a_new_exchange_gives_each_site_one_copy(stand: &Stand, proxy: &Proxy) {
    let ((_connection, channel), none) = (open(&proxy.address()).await, Default::default);
    let (name, queue) = (|| "fresh".into(), || "inbox.fresh".into());
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    channel.exchange_declare(name(), ExchangeKind::Fanout, durable, none()).await.unwrap();
    channel.queue_declare(queue(), QueueDeclareOptions::durable(), none()).await.unwrap();
    channel.queue_bind(queue(), name(), "".into(), Default::default(), none()).await.unwrap();
    let (is_linked, brokers) = (Cell::new(false), [&stand.a.brokers[0], &stand.b.brokers[0]]);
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
            links_only(broker, &["delay", "event", "fresh"]).await;
        }
        a_whole_pass(stand).await;
        a_whole_pass(stand).await;
        is_linked.set(true);
    };
    each_site_has(stand, "inbox.fresh", tokio::join!(publishing, linking).0).await;
    channel.queue_delete(queue(), Default::default()).await.unwrap();
    channel.exchange_delete(name(), Default::default()).await.unwrap();
}

/// As when a broker has stored a policy, and was hung up on before it started the links.
async fn a_link_that_never_started_is_started(stand: &Stand) {
    let broker = &stand.a.brokers[0];
    let forget = r#"Name = rabbit_misc:r(<<"/">>, exchange, <<"event">>),
        {ok, X} = rabbit_exchange:lookup(Name),
        rabbit_federation_exchange_link_sup_sup:stop_child(X),
        rabbit_federation_status:remove_exchange_or_queue(Name)."#;
    broker.ctl(&["eval", forget]).await.unwrap();
    links_only(broker, &["delay", "event"]).await;
    a_whole_pass(stand).await;
    stand.ready().await.unwrap();
}

/// As MassTransit's temporary endpoints do. Then a client in each site, which leave together.
async fn exchanges_that_come_and_go_leave_nothing(stand: &Stand, proxy: &Proxy) {
    let (a, b) = (stand.a.brokers[0].name(), stand.b.brokers[0].name());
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
    tokio::time::timeout(tandem_lab::PATIENCE, connections).await.unwrap();
    for cluster in [&stand.a, &stand.b] {
        let (broker, is_gone) =
            (&cluster.brokers[0], |all: &Value| !all.to_string().contains("passing."));
        shows(broker, "queues/%2F?disable_stats=true&columns=name", is_gone).await;
        shows(broker, "exchanges/%2F?disable_stats=true&columns=name", is_gone).await;
    }
    stand.ready().await.unwrap();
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

    let proxies = [proxy(&stand, "dc1").await, proxy(&stand, "dc2").await];
    let proxy = &proxies[0];
    let (_connection, channel) = open(&proxy.address()).await;
    for exchange in ["delay", "event", "endpoint"] {
        send(&channel, exchange, "k", 100).await;
    }
    each_site_has(&stand, "due", 100).await;
    each_site_has(&stand, "inbox", 200).await;
    holds(&[a, b], "strays", 0).await;
    a_temporary_queue_hears_both_sites(&stand, &proxies).await;
    exchanges_that_come_and_go_leave_nothing(&stand, proxy).await;
    a_new_exchange_gives_each_site_one_copy(&stand, proxy).await;
    a_link_that_never_started_is_started(&stand).await;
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
