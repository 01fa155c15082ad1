//! `tandem-client`, against real nodes.

use anyhow::{Context, ensure};
use tandem_client::{Client, Error, RouteWatch};
use tandem_lab::{Layout, WAIT_LIMIT, eventually};
use tandem_proto::v1::routing_client::RoutingClient;
use tandem_proto::v1::{ResolveRequest, WatchRequest};

use crate::support::*;

pub(crate) async fn wait_for_publish_target(route: &mut RouteWatch, cluster: &str) {
    while route.current().is_none_or(|directions| directions.publish[0].cluster != cluster) {
        let _ = tokio::time::timeout(WAIT_LIMIT, route.next()).await.unwrap();
    }
}

async fn wait_for_followed_node(client: &Client, site: &str) -> String {
    eventually("the client follows a node of that site", async || {
        let node = client.node().context("it follows none")?;
        ensure!(node.starts_with(site), "it follows {node}");
        Ok(node)
    })
    .await
    .unwrap()
}

#[tokio::test]
async fn prefers_its_own_site_leaves_silent_and_dead_nodes_and_comes_back() {
    let mut testbed = BrokerlessTestbed::start(Layout::RECOMMENDED).await;
    let client = Client::builder(testbed.plane.context("proxy").unwrap(), "dc2").start().unwrap();
    let mut orders = client.watch("orders");
    wait_for_publish_target(&mut orders, "b").await;

    let silent = wait_for_followed_node(&client, "dc2").await;
    testbed.plane.node(&silent).unwrap().process().unwrap().freeze();
    testbed.force_switch("a").await;
    wait_for_publish_target(&mut orders, "a").await;

    let dead = wait_for_followed_node(&client, "dc2").await;
    assert_ne!(dead, silent);
    testbed.plane.node(&dead).unwrap().process().unwrap().kill();
    wait_for_followed_node(&client, "dc1").await;
    testbed.force_switch("b").await;
    wait_for_publish_target(&mut orders, "b").await;

    testbed.plane.node(&silent).unwrap().process().unwrap().thaw();
    assert_eq!(wait_for_followed_node(&client, "dc2").await, silent);
}

#[tokio::test]
async fn keeps_its_directions_with_no_control_plane_and_across_a_restart() {
    let mut testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let (context, cache) =
        (testbed.plane.context("proxy").unwrap(), testbed.lab.dir().join("edge/cache"));
    let start = || Client::builder(context.clone(), "dc1").cache_file(&cache).start().unwrap();
    testbed.force_switch("b").await;
    let client = start();
    let mut orders = client.watch("orders");
    let live = orders.next().await.unwrap();
    eventually("the cache is written", async || Ok(cache.metadata()?)).await.unwrap();

    testbed.plane.nodes[0].process().unwrap().kill();
    let kept = orders.next().await.unwrap();
    assert_eq!((&kept.publish, kept.revision, kept.quorum), (&live.publish, live.revision, false));
    drop(client);
    assert_eq!(orders.next().await, Err(Error::Closed));

    let client = start();
    assert_eq!(client.watch("orders").current(), Some(kept));
    assert!(matches!(client.watch("never-seen").next().await, Err(Error::Unreachable(_))));

    let mut bytes = std::fs::read(&cache).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(&cache, bytes).unwrap();
    assert_eq!(start().watch("orders").current(), None, "a damaged cache is not served");
}

#[tokio::test]
async fn says_why_there_are_no_directions_and_keeps_watching() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let start = |site: &str| {
        Client::builder(testbed.plane.context("proxy").unwrap(), site)
            .report_as("test")
            .start()
            .unwrap()
    };
    let lost = start("dc9");
    assert!(
        matches!(lost.watch("orders").next().await, Err(Error::Refused(why)) if why.contains("dc9"))
    );

    let client = start("dc1");
    let mut later = client.watch("later");
    assert_eq!(later.next().await, Err(Error::UnknownRoute("later".into())));
    set_route(&testbed.connect(0).await, "later", 1).await;
    assert_eq!(later.next().await.unwrap().route, "later");

    later.count_published(7);
    client.report_trouble("a", "reset");
    let reported = eventually("the report arrives", async || {
        let (_, metrics) = testbed.plane.https(&testbed.plane.nodes[0], "/metrics").await.unwrap();
        ensure!(
            metrics.contains(r#"direction="published"} 7"#)
                && metrics.contains("tandem_edge_troubles_total{"),
            "{metrics}"
        );
        Ok(())
    });
    reported.await.unwrap();
}

#[tokio::test]
async fn a_pairs_change_is_spelled_out_once_and_gives_each_route_its_own_directions() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let (connection, routes) = (testbed.connect(0).await, [("r1", 1), ("r2", 2), ("r3", 1)]);
    for (route, weight) in routes {
        set_route(&connection, route, weight).await;
    }
    let mut routing = RoutingClient::new(connection);
    for (accepts_similar, expected) in [(false, (3, 0)), (true, (2, 1))] {
        let (site, routes) = ("dc1".into(), routes.map(|(route, _)| route.into()).into());
        let request = WatchRequest { site, routes, accepts_similar, ..Default::default() };
        let mut stream = routing.watch(request).await.unwrap().into_inner();
        let first = stream.message().await.unwrap().unwrap();
        assert_eq!((first.directions.len(), first.similar.len()), expected);
    }

    let client = Client::builder(testbed.plane.context("proxy").unwrap(), "dc1").start().unwrap();
    let watches = routes.map(|(route, _)| (route, client.watch(route)));
    testbed.force_switch("b").await;
    for (route, mut watch) in watches {
        wait_for_publish_target(&mut watch, "b").await;
        let request = ResolveRequest { route: route.into(), site: "dc1".into(), up_to_date: false };
        eventually("the watch has what the node resolves", async || {
            let resolved = routing.resolve(request.clone()).await?.into_inner().directions;
            ensure!(
                watch.current().as_deref() == resolved.as_ref(),
                "it has {:?}",
                watch.current()
            );
            Ok(())
        })
        .await
        .unwrap();
    }
}
