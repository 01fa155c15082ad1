//! What can be checked of `deploy/` without a container engine.

mod chart;
mod prometheus;

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use serde::Deserialize;
use serde_json::Value;
use tandem_lab::{Application, ControlPlane, Layout, Process, Proxy, Queue, Testbed, eventually};

use crate::support::*;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn read(path: &str) -> String {
    std::fs::read_to_string(format!("{ROOT}/{path}")).unwrap()
}

/// Runs a line in the repository, and returns whether it succeeded, and all that it printed.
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
        assert_contains(
            runbook.split("\n## ").find(|section| anchor(section) == link).unwrap(),
            &[name],
        );
        assert_contains(&tests, &[name]);
    }
}

/// Checks that each metric that the dashboard or an alert uses is exported, and that no label has the name of
/// a route, application or proxy. Some metrics exist only with real brokers, so a scene of the console calls
/// this.
pub(crate) async fn assert_metrics_are_exported(testbed: &Testbed) {
    let proxy = Proxy::start(
        &testbed.lab,
        &testbed.plane,
        testbed.lab.host(),
        "dc1",
        &["--route", "orders"],
    )
    .await
    .unwrap();
    let application =
        Application::with_client(&proxy.amqp(), &Queue::new("classic")).await.unwrap();
    application.wait_for_confirms().await.unwrap();
    let dashboard: Value = serde_json::from_str(&read("deploy/monitoring/dashboard.json")).unwrap();
    let used = format!("{dashboard}{}", read("deploy/monitoring/alerts.yaml"));
    let names = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.filter(|word| word.starts_with("tandem_")).map(str::to_owned).collect()
    };
    assert!(names(&used).len() > 10);
    let has_all = async || {
        let mut exported = proxy.http("/metrics").await?;
        for node in &testbed.plane.nodes {
            exported += &testbed.plane.https(node, "/metrics").await?.1;
        }
        let samples =
            Vec::from_iter(exported.lines().filter(|line| !line.starts_with('#'))).join("\n");
        let missing = &names(&used) - &names(&samples);
        anyhow::ensure!(missing.is_empty(), "these are not: {missing:?}");
        Ok(samples)
    };
    let samples = tandem_lab::eventually("every metric is exported", has_all).await.unwrap();
    // By now there are routes named many/N, a topic and an application.
    assert!(
        ["many/", "sales", "shop", &proxy.name].iter().all(|name| !samples.contains(name)),
        "{samples}"
    );
}

#[tokio::test]
async fn the_commands_and_the_fleet_of_the_compose_file_are_valid() {
    let services = documents(&read("deploy/compose/compose.yaml"))[0]["services"].clone();
    let builders = services.as_object().unwrap().values().filter(|it| it["build"].is_object());
    assert!(builders.count() == 1 && services["dc1-1"]["<<"]["build"].is_null());
    let commands =
        services.as_object().unwrap().values().filter_map(|service| service["command"].as_array());
    let lines: Vec<String> = commands
        .map(|words| words.iter().map(|word| word.as_str().unwrap()).collect::<Vec<_>>().join(" "))
        .collect();
    assert_eq!(lines.iter().filter(|line| line.starts_with("proxy")).count(), 4);
    let lab = lab();
    for line in lines {
        // No host can be reached, so each command is checked only as far as its flags and files.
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
    let (plane, ip) =
        (ControlPlane::start(&lab, Layout(1, 1, false)).await.unwrap(), lab.host().ip);
    let fleet = read("deploy/compose/fleet.toml")
        .replace("rabbit-a", &ip.to_string())
        .replace("rabbit-b", &lab.host().ip.to_string());
    plane.ok(&["apply", "-f", &lab.write("fleet.toml", fleet).unwrap()]).await.unwrap();
}

#[tokio::test]
async fn nodes_run_with_certificates_from_an_outside_ca_under_a_host_name() {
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
