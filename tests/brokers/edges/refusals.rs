//! A client that is turned away is told why, and harms no other.

use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tandem_lab::{Proxy, Stand, eventually, fleet_file};

use super::{QUICK_RETURN, proxy};
use crate::support::*;
use crate::wire::{Login, USUAL, Wire};

async fn refusal(proxy: &Proxy, login: Login<'_>) -> String {
    Wire::dial(&proxy.address()).await.log_in(login).await.err().unwrap_or("it was let in".into())
}

pub(super) async fn of_logins(stand: &Stand, any: &Proxy) {
    assert_has(
        refusal(any, Login { vhost: "nowhere", ..USUAL }).await,
        &["530 ", "\"nowhere\" not found"],
    );
    assert_has(refusal(any, Login { password: "hunter2", ..USUAL }).await, &["403 ACCESS_REFUSED"]);
    assert!(!any.process.output().contains("hunter2"));

    stand.plane.ok(&["route", "set", "billing", "--pair", "main"]).await.unwrap();
    let until_told = async |text: &str| {
        let check = async || {
            let refusal = refusal(any, USUAL).await;
            anyhow::ensure!(refusal.contains(text), refusal);
            Ok(())
        };
        eventually("the proxy knows the routes", check).await.unwrap();
    };
    until_told("is ambiguous; give one of these routes as the vhost: billing, orders").await;
    assert_eq!(refusal(any, Login { vhost: "billing", ..USUAL }).await, "it was let in");
    let bound = proxy(stand, "dc1", &["--route", "orders"]).await;
    assert_eq!(refusal(&bound, USUAL).await, "it was let in");
    assert_has(
        refusal(&bound, Login { vhost: "billing", ..USUAL }).await,
        &["serves route orders"],
    );
    stand.plane.ok(&["route", "delete", "billing"]).await.unwrap();
    until_told("it was let in").await;
}

pub(super) async fn of_bad_clients(stand: &Stand) {
    let proxy = proxy(stand, "dc1", &["--max-connections", "7"]).await;
    let open =
        async |login: Login<'_>| Wire::dial(&proxy.address()).await.log_in(login).await.unwrap();
    let mut good = open(USUAL).await;
    let mut early = Wire::dial(&proxy.address()).await;
    early.greet().await;
    let cases: [(&[u8], &str); 4] = [
        (b"\x09\x00\x01\x00\x00\x00\x00\xCE", "501 FRAME_ERROR - there is no frame of type 9"),
        (b"\x01\x00\x01\x7f\xff\xff\xff", "501 FRAME_ERROR - a frame of 2147483647 bytes"),
        (b"\x01\x00\x01\x00\x00\x00\x02\xff\xff\xCE", "502 SYNTAX_ERROR"),
        (b"\x03\x00\x01\x00\x00\x00\x01x\xCE", "505 UNEXPECTED_FRAME"),
    ];
    let mut bad = Vec::new();
    for _ in cases {
        bad.push(open(USUAL).await);
    }
    let mut last = open(USUAL).await;
    assert_has(refusal(&proxy, USUAL).await, &["530 ", "limit of 7 connections"]);

    early.write(cases[0].0).await;
    assert_has(early.closed().await, &[cases[0].1]);
    for (mut wire, (bytes, expected)) in bad.into_iter().zip(cases) {
        wire.write(bytes).await;
        assert_has(wire.closed().await, &[expected]);
    }
    let silent = async || {
        Wire::dial(&proxy.address())
            .await
            .log_in(Login { heartbeat: 1, ..USUAL })
            .await
            .map_err(anyhow::Error::msg)
    };
    assert_has(
        eventually("there is room", silent).await.unwrap().closed().await,
        &["320 ", "missed its heartbeats"],
    );

    for wire in [&mut good, &mut last] {
        wire.publish(1).await;
        wire.confirmed().await;
    }
    assert_has(
        proxy.http("/metrics").await.unwrap(),
        &["tandem_proxy_closed_total{code=\"501\"} 3"],
    );
    assert_eq!(proxy.http("/readyz").await.unwrap(), "ready\n");
}

/// On a's own address, so that its certificate serves the proxy too.
pub(super) async fn of_all_but_tls(stand: &Stand) {
    let (broker, pem) = (&stand.a.brokers[0], stand.a.certificate.display().to_string());
    let plain = fleet_file(&[&stand.a, &stand.b], QUICK_RETURN);
    let secure = plain.replace(&broker.amqp(), &broker.tls_urls().0).replacen(
        "kind",
        &format!("ca_file = {pem:?}\nkind"),
        1,
    );
    let apply = async |fleet: &str| {
        stand
            .plane
            .ok(&["apply", "-f", &stand.lab.write("fleet.toml", fleet).unwrap()])
            .await
            .unwrap()
    };
    apply(&secure).await;
    stand.settled().await.unwrap();

    let key = stand.a.certificate.with_extension("key").display().to_string();
    let flags = ["--tls-cert", &pem, "--tls-key", &key, "--broker-ca", &pem];
    let proxy =
        Proxy::start(&stand.lab, &stand.plane, broker.host.clone(), "dc1", &flags).await.unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_file_iter(&pem).unwrap().flatten());
    let config = rustls::ClientConfig::builder_with_provider(tandem_relay::crypto())
        .with_safe_default_protocol_versions();
    let connector = tokio_rustls::TlsConnector::from(Arc::new(
        config.unwrap().with_root_certificates(roots).with_no_client_auth(),
    ));
    let socket = tokio::net::TcpStream::connect(proxy.address()).await.unwrap();
    let stream = connector.connect(ServerName::from(broker.host.ip), socket).await.unwrap();
    let mut wire = Wire::on(stream).log_in(USUAL).await.unwrap();
    let goes_to_a = async || {
        wire.publish(300_000).await;
        wire.confirmed().await;
        let all = proxy.connections().await?;
        anyhow::ensure!(all[0]["publishes_to"][0] == "a", "it lists {all:?}");
        Ok(())
    };
    eventually("it publishes over TLS", goes_to_a).await.unwrap();
    apply(&plain).await;
    stand.settled().await.unwrap();
}
