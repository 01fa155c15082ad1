//! Clients that have two proxies as their name servers. This is a scene of the group in `clients`.

use anyhow::ensure;
use tandem_lab::eventually;

use super::clients::Pair;
use super::*;

/// Waits until the routes of `proxy` also lead to `peer`.
async fn wait_for_peer(proxy: &Proxy, peer: &Proxy) {
    let offered = eventually("the proxy offers its peer", async || {
        let route = call(&proxy.address(), request(code::ROUTE, "topic=shared")).await.body;
        ensure!(String::from_utf8_lossy(&route).contains(&peer.address()));
        Ok(())
    });
    offered.await.unwrap();
}

pub(super) async fn producers_outlive_a_proxy_that_is_stopped_or_killed(pair: &mut Pair) {
    pair.switch_to(&pair.a).await;
    let mut other = start_proxy(&pair.lab, &pair.plane).await;
    wait_for_peer(&pair.proxy, &other).await;
    wait_for_peer(&other, &pair.proxy).await;

    let name_servers = format!("{};{}", pair.proxy.address(), other.address());
    let mut load = Load::start(
        &pair.lab,
        Client::Remoting5,
        &name_servers,
        "shared",
        "plain,async,transaction",
    )
    .unwrap();
    load.wait_for_confirms().await.unwrap();
    let members = super::clients::members(&pair.a.brokers[0], "shared-readers").await.unwrap();
    assert_eq!(members.as_array().unwrap().len(), 1, "{members}");

    // The client has chosen one of the two at random, so each is killed in turn.
    for proxy in [&mut other, &mut pair.proxy] {
        proxy.process.kill();
        let before = load.counts().confirmed;
        load.until("sends go on", |counts| counts.confirmed >= before + 30).await.unwrap();
        proxy.restart().await.unwrap();
    }
    wait_for_peer(&other, &pair.proxy).await;
    assert!(other.process.terminate().await.unwrap().success());
    load.wait_for_confirms().await.unwrap();
    assert_nothing_is_lost(&mut load).await;
}
