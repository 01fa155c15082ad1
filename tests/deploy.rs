//! What can be checked of `deploy/` without a container engine.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use serde::Deserialize;
use serde_json::Value;
use tandem_lab::{Application, Host, Lab, Layout, Plane, Process, Proxy, Queue, Stand, eventually};

use crate::support::*;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn read(path: &str) -> String {
    std::fs::read_to_string(format!("{ROOT}/{path}")).unwrap()
}

/// Runs a line in the repository, and gives whether it succeeded, and all that it printed.
fn run(line: &str) -> (bool, String) {
    let mut words = line.split(' ');
    let program = words.next().unwrap().replace(".tools", &format!("{ROOT}/.tools"));
    let output = Command::new(program)
        .args(words)
        .current_dir(ROOT)
        .env("KUBECONFIG", "/dev/null")
        .output()
        .unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn ok(line: &str) -> String {
    let (ok, output) = run(line);
    assert!(ok, "{line}: {output}");
    output
}

fn documents(yaml: &str) -> Vec<Value> {
    serde_norway::Deserializer::from_str(yaml)
        .map(|document| Value::deserialize(document).unwrap())
        .collect()
}

#[test]
fn the_units_are_valid_and_confined() {
    let lab = lab();
    for name in ["tandem-node.service", "tandem-proxy.service"] {
        let unit = lab
            .write(
                name,
                read(&format!("deploy/systemd/{name}")).replace("/usr/local/bin/tandem", TANDEM),
            )
            .unwrap();
        assert_eq!(ok(&format!("systemd-analyze verify --recursive-errors=no {unit}")), "");
        ok(&format!("systemd-analyze security --offline=true --threshold=20 {unit}"));
    }
}

#[test]
fn each_alert_fires_and_has_its_place_in_the_runbook() {
    ok(".tools/prometheus/usr/bin/promtool test rules deploy/monitoring/alerts_test.yaml");
    let (rules, tests, runbook) = (
        documents(&read("deploy/monitoring/alerts.yaml")),
        read("deploy/monitoring/alerts_test.yaml"),
        read("docs/runbook.md"),
    );
    for rule in rules[0]["groups"][0]["rules"].as_array().unwrap() {
        let (name, link) =
            (rule["alert"].as_str().unwrap(), rule["annotations"]["runbook"].as_str().unwrap());
        let anchor = |section: &&str| {
            format!(
                "docs/runbook.md#{}",
                section.lines().next().unwrap().to_lowercase().replace(' ', "-")
            )
        };
        assert_has(
            runbook.split("\n## ").find(|section| anchor(section) == link).unwrap(),
            &[name],
        );
        assert_has(&tests, &[name]);
    }
}

/// Some exist only with real brokers, so this is part of a test that has those.
pub(crate) async fn assert_metrics_are_exported(stand: &Stand) {
    let proxy =
        Proxy::start(&stand.lab, &stand.plane, stand.lab.host(), "dc1", &["--route", "orders"])
            .await
            .unwrap();
    let application =
        Application::with_client(&proxy.amqp(), &Queue::new("classic")).await.unwrap();
    application.flows().await.unwrap();
    let mut exported = proxy.http("/metrics").await.unwrap();
    for node in &stand.plane.nodes {
        exported += &stand.plane.https(node, "/metrics").await.unwrap().1;
    }
    let dashboard: Value = serde_json::from_str(&read("deploy/monitoring/dashboard.json")).unwrap();
    let used = format!("{dashboard}{}", read("deploy/monitoring/alerts.yaml"));
    let names = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.filter(|word| word.starts_with("tandem_")).map(str::to_owned).collect()
    };
    let samples: String = exported
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| format!("{line}\n"))
        .collect();
    assert!(names(&used).len() > 10);
    assert_eq!(names(&used).difference(&names(&samples)).collect::<Vec<_>>(), [""; 0]);
    // By now there are routes named many/N, a topic and an application.
    assert!(
        ["many/", "sales", "shop", &proxy.name].iter().all(|name| !samples.contains(name)),
        "{samples}"
    );
}

/// Does a kubelet's part for one pod: mounts its Secrets, and starts its container on `host`.
fn start_pod(lab: &Lab, plane: &Plane, set: &Value, pod: &str, host: &Host) -> Process {
    let (spec, root) = (&set["spec"]["template"]["spec"], lab.dir().join(format!("pod-{pod}")));
    let mounts = spec["containers"][0]["volumeMounts"].as_array().unwrap();
    let mount = |name: &str| {
        format!(
            "{}{}",
            root.display(),
            mounts.iter().find(|mount| mount["name"] == name).unwrap()["mountPath"]
                .as_str()
                .unwrap()
        )
    };
    let place = |from: &Path, to: &str| {
        let to = Path::new(&mount("files")).join(to);
        std::fs::create_dir_all(to.parent().unwrap()).unwrap();
        std::fs::copy(from, to).unwrap();
    };
    std::fs::create_dir_all(mount(
        set["spec"]["volumeClaimTemplates"][0]["metadata"]["name"].as_str().unwrap(),
    ))
    .unwrap();
    for secret in spec["volumes"][0]["projected"]["sources"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|source| &source["secret"])
    {
        for item in secret["items"].as_array().unwrap() {
            place(
                &plane
                    .dir
                    .join(secret["name"].as_str().unwrap())
                    .join(item["key"].as_str().unwrap()),
                item["path"].as_str().unwrap(),
            );
        }
    }
    if spec["volumes"][0]["secret"].is_object() {
        ["proxy.toml", "ca.pem"].into_iter().for_each(|file| place(&plane.dir.join(file), file));
    }
    let args = spec["containers"][0]["args"].as_array().unwrap().iter().map(|arg| {
        arg.as_str()
            .unwrap()
            .replace("$(POD)", pod)
            .replace("=/", &format!("={}/", root.display()))
            .replace("0.0.0.0", &host.ip.to_string())
    });
    let mut command = host.command(TANDEM);
    command.args(args);
    Process::spawn(command, &root.with_extension("log")).unwrap()
}

async fn is_ready(plane: &Plane, set: &Value, host: &Host) {
    let container = &set["spec"]["template"]["spec"]["containers"][0];
    let probe = &container["readinessProbe"]["httpGet"];
    let port = &container["ports"]
        .as_array()
        .unwrap()
        .iter()
        .find(|port| port["name"] == probe["port"])
        .unwrap()["containerPort"];
    let url = format!(
        "{}://{}:{port}{}",
        probe["scheme"].as_str().unwrap_or("http"),
        host.ip,
        probe["path"].as_str().unwrap()
    );
    let http = tandem_lab::http_client([reqwest::Certificate::from_pem(
        &std::fs::read(plane.dir.join("ca.pem")).unwrap(),
    )
    .unwrap()])
    .unwrap();
    eventually(&url, async || Ok(http.get(&url).send().await?.error_for_status()?)).await.unwrap();
}

#[tokio::test]
async fn what_the_chart_renders_for_each_example_forms_a_control_plane() {
    const HELM: &str = ".tools/helm/bin/helm";
    assert_has(
        run(&format!("{HELM} template deploy/helm/tandem --set site=dc1,proxies.count=1")).1,
        &["at least 2"],
    );
    for (layout, sites) in
        [(Layout::RECOMMENDED, &["dc1", "dc2", "dc3"][..]), (Layout(2, 2, false), &["dc1", "dc2"])]
    {
        let lab = lab();
        let (plane, mut pods) = (Plane::init(&lab, layout).await.unwrap(), Vec::new());
        for site in sites {
            let chart =
                format!("deploy/helm/tandem -f deploy/examples/{site}.yaml --set nodes.port=21400");
            ok(&format!("{HELM} lint --strict {chart}"));
            for set in documents(&ok(&format!("{HELM} template {site} {chart}")))
                .into_iter()
                .filter(|it| it["kind"] == "StatefulSet")
            {
                for n in 0..set["spec"]["replicas"].as_u64().unwrap() {
                    let pod = format!(
                        "{}-{}",
                        set["metadata"]["name"].as_str().unwrap(),
                        n + set["spec"]["ordinals"]["start"].as_u64().unwrap()
                    );
                    let host = plane
                        .nodes
                        .iter()
                        .find(|node| node.name == pod)
                        .map_or_else(|| lab.host(), |node| node.host.clone());
                    pods.push((start_pod(&lab, &plane, &set, &pod, &host), set.clone(), host));
                }
            }
        }
        assert_eq!(pods.len(), plane.nodes.len() + 4);
        for (_, set, host) in &pods {
            is_ready(&plane, set, host).await;
        }
        plane
            .ok(&["apply", "-f", &lab.write("fleet.toml", idle_fleet(&lab)).unwrap()])
            .await
            .unwrap();
        plane
            .until(&["status"], |status| status.to_string().contains("dc2-proxy-2"))
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn the_commands_and_the_fleet_of_the_compose_file_are_valid() {
    let services = documents(&read("deploy/compose/compose.yaml"))[0]["services"].clone();
    let commands =
        services.as_object().unwrap().values().filter_map(|service| service["command"].as_array());
    let lines: Vec<String> = commands
        .map(|words| words.iter().map(|word| word.as_str().unwrap()).collect::<Vec<_>>().join(" "))
        .collect();
    assert_eq!(lines.iter().filter(|line| line.starts_with("proxy")).count(), 4);
    let lab = lab();
    for line in lines {
        // With no host to reach, each can get only as far as its files.
        let line = line
            .rsplit("|| tandem ")
            .next()
            .unwrap()
            .replace("plane", &lab.dir().join("plane").to_string_lossy());
        match line.split(' ').collect::<Vec<_>>().as_slice() {
            ["init", ..] => _ = ok(&format!("{TANDEM} {line}")),
            ["serve" | "proxy", _, file, ..] => assert!(
                Path::new(file).exists() && run(&format!("{TANDEM} {line} --help")).0,
                "{line}"
            ),
            _ => assert_eq!(line, "apply -f /fleet.toml"),
        }
    }
    let (plane, ip) = (Plane::start(&lab, Layout(1, 1, false)).await.unwrap(), lab.host().ip);
    let fleet = read("deploy/compose/fleet.toml")
        .replace("rabbit-a", &ip.to_string())
        .replace("rabbit-b", &lab.host().ip.to_string());
    plane.ok(&["apply", "-f", &lab.write("fleet.toml", fleet).unwrap()]).await.unwrap();
}

#[tokio::test]
async fn nodes_run_with_a_company_s_certificates_under_a_host_name() {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
    let lab = lab();
    let params = |name: &str, names: &[&str]| {
        let mut params =
            CertificateParams::new(names.iter().map(ToString::to_string).collect::<Vec<_>>())
                .unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca =
            if names.is_empty() { IsCa::Ca(BasicConstraints::Unconstrained) } else { IsCa::NoCa };
        params
    };
    let root =
        CertifiedIssuer::self_signed(params("Root", &[]), KeyPair::generate().unwrap()).unwrap();
    let issuer =
        CertifiedIssuer::signed_by(params("Issuing", &[]), KeyPair::generate().unwrap(), &root)
            .unwrap();
    let (dir, first) = (lab.dir().display(), rand::random_range(22_000..31_000));
    ok(&format!(
        "{TANDEM} init --dir {dir} --site dc1=localhost:{first} --site dc2=localhost:{}",
        first + 1
    ));
    lab.write("ca.pem", root.pem()).unwrap();
    let _nodes = [("dc1-1", first), ("dc2-1", first + 1)].map(|(name, port)| {
        let key = KeyPair::generate().unwrap();
        let chain = params(name, &[name, "localhost"]).signed_by(&key, &issuer).unwrap().pem()
            + &issuer.pem();
        for (file, text) in
            [("ca.pem", root.pem()), ("node.pem", chain), ("node.key", key.serialize_pem())]
        {
            lab.write(&format!("{name}/{file}"), text).unwrap();
        }
        let mut command = lab.host().command(TANDEM);
        command.args([
            "serve",
            &format!("--config={dir}/{name}/node.toml"),
            &format!("--listen=127.0.0.1:{port}"),
        ]);
        Process::spawn(command, &lab.dir().join(format!("{name}.log"))).unwrap()
    });
    let change = async || {
        Some(run(&format!("{TANDEM} --context {dir}/admin.toml freeze")))
            .filter(|(ok, _)| *ok)
            .ok_or(anyhow::anyhow!("it fails"))
    };
    eventually("a change is taken", change).await.unwrap();
}
