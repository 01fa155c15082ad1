//! Runs what the Helm chart renders, with the tests in the place of a kubelet.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tandem_lab::{ControlPlane, Host, Lab, Layout, Process, eventually};
use tokio::net::TcpStream;

use super::{documents, ok, run};
use crate::support::*;

const HELM: &str = ".tools/helm/bin/helm";

pub(super) struct Pod {
    pub(super) name: String,
    pub(super) template: Value,
    pub(super) host: Host,
    root: PathBuf,
    process: Process,
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn render(site: &str) -> Vec<Value> {
    let chart = format!("deploy/helm/tandem -f deploy/examples/{site}.yaml --set nodes.port=21400");
    ok(&format!("{HELM} lint --strict {chart}"));
    documents(&ok(&format!("{HELM} template {site} {chart}")))
}

/// Copies under `root` what the pod's container mounts. A node's Secret is the folder that `tandem init`
/// wrote for it.
fn mount(plane: &ControlPlane, spec: &Value, pod: &str, root: &Path) {
    for mount in list(&spec["containers"][0]["volumeMounts"]) {
        let at = root.join(text(&mount["mountPath"]).trim_start_matches('/'));
        std::fs::create_dir_all(&at).unwrap();
        let Some(volume) = list(&spec["volumes"]).find(|it| it["name"] == mount["name"]) else {
            continue;
        };
        let folder = mount["subPathExpr"].as_str().unwrap_or_default().replace("$(POD)", pod);
        let secrets = list(&volume["projected"]["sources"]).map(|source| &source["secret"]);
        for secret in secrets.chain([&volume["secret"]]) {
            let from = plane
                .dir
                .join(secret["name"].as_str().or(secret["secretName"].as_str()).unwrap_or(""));
            for item in list(&secret["items"]) {
                if let Ok(path) = Path::new(text(&item["path"])).strip_prefix(&folder) {
                    std::fs::create_dir_all(at.join(path).parent().unwrap()).unwrap();
                    std::fs::copy(from.join(text(&item["key"])), at.join(path)).unwrap();
                }
            }
        }
        for file in ["proxy.toml", "ca.pem"]
            .iter()
            .filter(|_| volume["secret"]["secretName"] == "tandem-proxy")
        {
            std::fs::copy(plane.dir.join(file), at.join(file)).unwrap();
        }
    }
}

impl Pod {
    fn start(lab: &Lab, plane: &ControlPlane, template: &Value, name: String) -> Self {
        let node = plane.nodes.iter().find(|node| node.name == name);
        let host = node.map_or_else(|| lab.host(), |node| node.host.clone());
        let root = lab.dir().join(format!("pod-{name}"));
        mount(plane, &template["spec"], &name, &root);
        let args = list(&template["spec"]["containers"][0]["args"]).map(|arg| {
            let arg = text(arg).replace("$(POD)", &name).replace("0.0.0.0", &host.ip.to_string());
            arg.replace("=/", &format!("={}/", root.display()))
        });
        let mut command = host.command(TANDEM);
        command.args(args);
        let process = Process::spawn(command, &root.with_extension("log")).unwrap();
        Self { name, template: template.clone(), host, root, process }
    }

    fn port(&self, name: &Value) -> &Value {
        let mut ports = list(&self.template["spec"]["containers"][0]["ports"]);
        &ports.find(|port| port["name"] == *name).unwrap()["containerPort"]
    }

    /// Waits until its readiness probe gets that status.
    async fn probes(&self, plane: &ControlPlane, status: u16) {
        let probe = &self.template["spec"]["containers"][0]["readinessProbe"]["httpGet"];
        let (scheme, port) =
            (probe["scheme"].as_str().unwrap_or("http"), self.port(&probe["port"]));
        let url = format!("{scheme}://{}:{port}{}", self.host.ip, text(&probe["path"]));
        let ca = reqwest::Certificate::from_pem(&std::fs::read(plane.dir.join("ca.pem")).unwrap());
        let http = tandem_lab::http_client([ca.unwrap()]).unwrap();
        let check = async || {
            let got = http.get(&url).send().await?.status();
            anyhow::ensure!(got == status, "it gives {got}");
            Ok(())
        };
        eventually(&url, check).await.unwrap();
    }
}

/// Starts each site's pods, waits until all are ready, and applies a fleet.
pub(super) async fn install(lab: &Lab, layout: Layout) -> (ControlPlane, Vec<Pod>) {
    let (plane, mut pods) = (ControlPlane::init(lab, layout).await.unwrap(), Vec::new());
    let sites = ["dc1", "dc2", "dc3"].into_iter().take(if layout.2 { 3 } else { 2 });
    for set in sites.flat_map(render).filter(|it| it["kind"] == "StatefulSet") {
        let [first, count] = [&set["spec"]["ordinals"]["start"], &set["spec"]["replicas"]]
            .map(|it| it.as_u64().unwrap());
        let names =
            (first..first + count).map(|n| format!("{}-{n}", text(&set["metadata"]["name"])));
        pods.extend(names.map(|name| Pod::start(lab, &plane, &set["spec"]["template"], name)));
    }
    assert_eq!(pods.len(), plane.nodes.len() + 4);
    for pod in &pods {
        pod.probes(&plane, 200).await;
    }
    plane
        .ok(&["apply", "-f", &lab.write("fleet.toml", brokerless_fleet(lab)).unwrap()])
        .await
        .unwrap();
    plane.until(&["status"], |status| status.to_string().contains("dc2-proxy-2")).await.unwrap();
    (plane, pods)
}

/// Runs the hook of an upgrade of `site`, and returns whether the upgrade may go on.
fn may_upgrade(lab: &Lab, plane: &ControlPlane, site: &str) -> bool {
    let job = render(site).into_iter().find(|it| it["kind"] == "Job").unwrap();
    let (spec, root) = (
        &job["spec"]["template"]["spec"],
        lab.dir().join(format!("hook-{}", rand::random::<u64>())),
    );
    mount(plane, spec, "hook", &root);
    let words = list(&spec["containers"][0]["command"]).map(|word| {
        let word = text(word).replace("/etc/", &format!("{}/etc/", root.display()));
        plane
            .nodes
            .iter()
            .fold(word, |word, node| word.replace(&node.name, &node.host.ip.to_string()))
    });
    let words = Vec::from_iter(words);
    std::process::Command::new(&words[0]).args(&words[1..]).output().unwrap().status.success()
}

fn take(pods: &mut Vec<Pod>, name: &str) -> Pod {
    pods.remove(pods.iter().position(|pod| pod.name == name).unwrap())
}

#[test]
fn by_default_nothing_is_exposed_and_no_pod_waits_for_anothers_secret() {
    let lone = run(&format!("{HELM} template deploy/helm/tandem --set site=dc1,proxies.count=1"));
    assert_contains(lone.1, &["at least 2"]);
    let all = documents(&ok(&format!("{HELM} template deploy/helm/tandem --set site=dc1")));
    for service in all.iter().filter(|it| it["kind"] == "Service") {
        assert_eq!(service["spec"]["type"].as_str().unwrap_or("ClusterIP"), "ClusterIP");
    }
    let set = |name: &str| {
        &all.iter()
            .find(|it| it["kind"] == "StatefulSet" && it["metadata"]["name"] == name)
            .unwrap()["spec"]
    };
    let sources = &set("dc1")["template"]["spec"]["volumes"][0]["projected"]["sources"];
    assert_eq!(Vec::from_iter(list(sources).map(|it| &it["secret"]["optional"])), [true, true]);
    assert_eq!(set("dc1-proxy")["podManagementPolicy"], "OrderedReady");
}

#[tokio::test]
async fn a_rollout_refuses_no_client_and_stops_before_it_costs_the_quorum() {
    let lab = lab();
    let (plane, mut pods) = install(&lab, Layout(2, 2, false)).await;
    let files = std::fs::read_dir(pods[0].root.join("etc/tandem")).unwrap();
    assert!(
        files.map(|file| file.unwrap().path()).all(|path| path.is_file()),
        "it has another's folder"
    );

    let mut proxy = take(&mut pods, "dc1-proxy-2");
    proxy.process.ask_to_stop();
    proxy.probes(&plane, 503).await;
    TcpStream::connect(format!("{}:{}", proxy.host.ip, proxy.port(&"clients".into())))
        .await
        .unwrap();

    let becomes = async |allowed: bool| {
        let check = async || {
            anyhow::ensure!(may_upgrade(&lab, &plane, "dc1") == allowed, "it does not");
            Ok(())
        };
        eventually(&format!("the hook gives {allowed}"), check).await.unwrap();
    };
    becomes(true).await;
    let far = take(&mut pods, "dc2-1").template.clone();
    becomes(false).await;

    // dc1-2 restarts with its data, but with no majority to rejoin.
    drop(take(&mut pods, "dc2-2"));
    let Pod { name, template, process, .. } = take(&mut pods, "dc1-2");
    drop(process);
    let again = Pod::start(&lab, &plane, &template, name);
    let address = plane.nodes[1].address();
    plane
        .until(&["route", "get", "orders", "--site=dc1", "--endpoint", &address], |_| true)
        .await
        .unwrap();
    assert_eq!(plane.https(&plane.nodes[1], "/readyz").await.unwrap().0, 503);
    let _other = Pod::start(&lab, &plane, &far, "dc2-1".into());
    again.probes(&plane, 200).await;
    assert!(proxy.process.wait_for_exit().await.unwrap().success());
}
