//! `tandem-client`, against real nodes.

use anyhow::{Context, ensure};
use tandem_client::{Client, Error, RouteWatch};
use tandem_lab::{Layout, PATIENCE, eventually};

use crate::support::*;

pub(crate) async fn directed_to(route: &mut RouteWatch, cluster: &str) {
    while route.current().is_none_or(|directions| directions.publish[0].cluster != cluster) {
        let _ = tokio::time::timeout(PATIENCE, route.next()).await.unwrap();
    }
}

async fn follows(client: &Client, site: &str) -> String {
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
    let mut idle = Idle::start(Layout::RECOMMENDED).await;
    let client = Client::builder(idle.plane.context("proxy").unwrap(), "dc2").start().unwrap();
    let mut orders = client.watch("orders");
    directed_to(&mut orders, "b").await;

    let silent = follows(&client, "dc2").await;
    idle.plane.node(&silent).unwrap().process().unwrap().freeze();
    idle.force("a").await;
    directed_to(&mut orders, "a").await;

    let dead = follows(&client, "dc2").await;
    assert_ne!(dead, silent);
    idle.plane.node(&dead).unwrap().process().unwrap().kill();
    follows(&client, "dc1").await;
    idle.force("b").await;
    directed_to(&mut orders, "b").await;

    idle.plane.node(&silent).unwrap().process().unwrap().thaw();
    assert_eq!(follows(&client, "dc2").await, silent);
}

#[tokio::test]
async fn keeps_its_directions_with_no_control_plane_and_across_a_restart() {
    let mut idle = Idle::start(LONE).await;
    let (context, cache) =
        (idle.plane.context("proxy").unwrap(), idle.lab.dir().join("edge/cache"));
    let start = || Client::builder(context.clone(), "dc1").cache_file(&cache).start().unwrap();
    idle.force("b").await;
    let client = start();
    let mut orders = client.watch("orders");
    let live = orders.next().await.unwrap();
    eventually("the cache is written", async || Ok(cache.metadata()?)).await.unwrap();

    idle.plane.nodes[0].process().unwrap().kill();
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
    let idle = Idle::start(LONE).await;
    let start = |site: &str| {
        Client::builder(idle.plane.context("proxy").unwrap(), site)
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
    set_route(&idle.connect(0).await, "later", 1).await;
    assert_eq!(later.next().await.unwrap().route, "later");

    later.count_published(7);
    client.report_trouble("a", "reset");
    let reported = eventually("the report arrives", async || {
        let (_, metrics) = idle.plane.https(&idle.plane.nodes[0], "/metrics").await.unwrap();
        ensure!(
            metrics.contains(r#"direction="published"} 7"#)
                && metrics.contains("tandem_edge_troubles_total{"),
            "{metrics}"
        );
        Ok(())
    });
    reported.await.unwrap();
}
