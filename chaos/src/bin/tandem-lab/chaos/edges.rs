//! A client of the proxy, and an application on the SDK. No fault may show them an error.

use anyhow::Context;
use tandem_lab::{Application, Host, Proxy, Queue, Testbed, connect};

/// The two applications and the proxy, all in dc1.
pub(super) struct Edges {
    applications: [Application; 2],
    _proxy: Proxy,
}

impl Edges {
    pub(super) async fn start(testbed: &Testbed, host: &Host) -> anyhow::Result<Self> {
        let flags = ["--route", "orders"];
        let proxy = Proxy::start(&testbed.lab, &testbed.plane, host.clone(), "dc1", &flags).await?;
        let (endpoint, context) = (proxy.amqp(), testbed.plane.context("proxy")?);
        let start = host.runtime()?.spawn(async move {
            let [one, other] = ["quorum"; 2].map(Queue::new);
            connect(&endpoint, &other.name, "quorum").await?;
            tokio::try_join!(
                Application::with_client(&endpoint, &one),
                Application::with_sdk(context, "dc1", &other)
            )
        });
        Ok(Self { applications: start.await??.into(), _proxy: proxy })
    }

    /// Checks that neither application saw an error or lost a message. Returns a note of their longest gaps.
    pub(super) async fn finish(self) -> anyhow::Result<String> {
        let mut gaps = Vec::new();
        for (application, name) in self.applications.into_iter().zip(["proxy", "SDK"]) {
            application.wait_for_confirms().await.context(name)?;
            let counts = application.finish().await.context(name)?;
            gaps.push(format!("{name} gap {} ms", counts.longest_gap.as_millis()));
        }
        Ok(gaps.join(", "))
    }
}
