//! A real Prometheus finds and scrapes the chart's pods, by the configuration that is shipped.

use std::collections::BTreeMap;

use axum::extract::Query;
use serde_json::{Value, json};
use tandem_lab::{Lab, Layout, Process, eventually};

use super::chart::{Pod, install};
use super::{ROOT, read};
use crate::support::*;

/// Serves as much of the Kubernetes API as lists pods, and returns its URL.
async fn list_pods(lab: &Lab, pods: &[Pod]) -> String {
    let pods = Vec::from_iter(pods.iter().map(|pod| {
        let containers = &pod.template["spec"]["containers"];
        json!({
            "metadata": { "name": pod.name, "namespace": "mq", "labels": pod.template["metadata"]["labels"] },
            "spec": { "containers": [{ "name": containers[0]["name"], "ports": containers[0]["ports"] }] },
            "status": { "podIP": pod.host.ip, "phase": "Running" },
        })
    }));
    let list = async move |Query(query): Query<BTreeMap<String, String>>| {
        if query.contains_key("watch") {
            std::future::pending::<()>().await;
        }
        let wanted = |selector: &str| query.get(selector).and_then(|it| it.split_once('='));
        let items = pods.iter().filter(|pod| {
            let metadata = &pod["metadata"];
            wanted("fieldSelector").is_none_or(|(_, name)| metadata["name"] == name)
                && wanted("labelSelector")
                    .is_none_or(|(label, value)| metadata["labels"][label] == value)
        });
        let list = json!({ "kind": "PodList", "apiVersion": "v1", "items": Vec::from_iter(items) });
        ([("content-type", "application/json")], list.to_string())
    };
    let listener = tokio::net::TcpListener::bind((lab.host().ip, 0)).await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let router = axum::Router::new().route("/api/v1/pods", axum::routing::get(list));
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}

#[tokio::test]
async fn every_pod_is_scraped_and_the_metrics_keep_their_own_site() {
    let lab = lab();
    let (plane, pods) = install(&lab, Layout::RECOMMENDED).await;
    let api = format!("configs: [{{ api_server: '{}',", list_pods(&lab, &pods).await);
    let shipped = read("deploy/monitoring/prometheus.yaml").replace("configs: [{", &api);
    let config =
        lab.write("prometheus.yaml", shipped + "global: { scrape_interval: 2s }\n").unwrap();
    lab.write("alerts.yaml", read("deploy/monitoring/alerts.yaml")).unwrap();
    std::fs::copy(plane.dir.join("ca.pem"), lab.dir().join("ca.pem")).unwrap();
    let host = lab.host();
    let mut command = host.command(format!("{ROOT}/.tools/prometheus-server/bin/prometheus"));
    command.args([
        format!("--config.file={config}"),
        format!("--storage.tsdb.path={}", lab.dir().join("tsdb").display()),
        format!("--web.listen-address={}:21900", host.ip),
    ]);
    let mut prometheus = Process::spawn(command, &lab.dir().join("prometheus.log")).unwrap();
    prometheus.wait_for_output("Server is ready").await.unwrap();

    let http = tandem_lab::http_client([]).unwrap();
    for (query, count) in [
        (r#"up{job="tandem-node"} == 1"#, 5),
        (r#"sum by (site) (up{job="tandem-proxy"}) == 2"#, 2),
        ("up", 9),
        (r#"tandem_cluster_health{instance="dc1-1",node_site="dc1",site="dc2",health="down"}"#, 2),
    ] {
        let url = format!("http://{}:21900/api/v1/query", host.ip);
        let url = reqwest::Url::parse_with_params(&url, [("query", query)]).unwrap();
        let check = async || {
            let answer: Value =
                serde_json::from_str(&http.get(url.clone()).send().await?.text().await?)?;
            anyhow::ensure!(
                answer["data"]["result"].as_array().map(Vec::len) == Some(count),
                "{answer}"
            );
            Ok(())
        };
        eventually(query, check).await.unwrap();
    }
}
