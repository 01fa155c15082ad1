//! Rate limits. How closely one holds is for the benchmark.

use std::time::Instant;

use tandem_lab::{Application, Flood, eventually};

use super::*;

pub(super) async fn a_limit_slows_and_stops_only_its_application(fixture: &TwoPairs) {
    let (plane, proxy) = (&fixture.testbed.plane, fixture.proxy.address());
    let (loud, calm) = (
        plane.create_topic("loud", "main").await.unwrap(),
        plane.create_topic("calm", "main").await.unwrap(),
    );
    fixture.json_line("limit set --app loud --rate 100").await;
    let began = Instant::now();
    let floods = [
        Flood::through(&proxy, &loud).await.unwrap(),
        Flood::with_sdk(plane, "dc2", &loud).await.unwrap(),
    ];
    let total = || floods.iter().map(Flood::confirmed).sum::<u64>();
    for flood in &floods {
        flood.wait_for_confirms(100).await.unwrap();
    }
    // A slow machine only lowers the count, so this upper bound is safe to assert.
    assert!(
        total() as f64 <= 110.0 * began.elapsed().as_secs_f64() + 25.0,
        "{} in {:?}",
        total(),
        began.elapsed()
    );
    let usage = fixture
        .until("usage --topic loud", |usage| usage["grants"][0]["instances"][1].is_object())
        .await;
    assert_eq!(
        [&usage["grants"][0]["limit"]["rate"], &usage["grants"][0]["promised_rate"]],
        [100, 100]
    );

    fixture.json_line("limit stop --app loud").await;
    let neighbour = Application::with_key(&proxy, &calm).await.unwrap();
    eventually("only the neighbour's messages flow", async || {
        let before = total();
        neighbour.wait_for_confirms().await?;
        anyhow::ensure!(total() == before, "the stopped one's do too");
        Ok(())
    })
    .await
    .unwrap();
    eventually("the brokers stop it too", async || {
        let (_connection, channel) = loud.connect(&fixture.testbed.a.brokers[0].name()).await?;
        publish(&channel, "loud", "nowhere").await.err().ok_or(anyhow::anyhow!("they do not"))
    })
    .await
    .unwrap();
    fixture.json_line("limit resume --app loud").await;
    fixture.json_line("limit set --app loud --rate 1 --warn-only").await;
    for flood in &floods {
        flood.wait_for_confirms(200).await.unwrap();
    }
    fixture
        .until("events --route loud", |history| history.to_string().contains("over its limit of 1"))
        .await;
    fixture.json_line("limit stop --app loud").await;
    neighbour.finish().await.unwrap();
}
