//! The shipped units under a real systemd, installed as the manual says. Each host is a container of
//! `systemd-nspawn` that shares this machine's `/usr` and its loopback addresses.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tandem_lab::{Application, Lab, Layout, Node, Process, Queue, Release, Testbed, eventually};

use crate::cgroup::Cgroup;

const UNITS: [(&str, &str); 2] = [
    ("tandem-node", include_str!("../../../../../deploy/systemd/tandem-node.service")),
    ("tandem-proxy", include_str!("../../../../../deploy/systemd/tandem-proxy.service")),
];
const PROXY_PORT: u16 = 21_600;
const INSTALL_NODE: &str = "useradd --system tandem
    install -D -o tandem -m 400 -t /etc/tandem/node /plane/$NODE/*.*
    systemctl enable --now tandem-node";
const INSTALL_PROXY: &str = "useradd --system tandem-proxy
    install -D -o tandem-proxy -m 400 -t /etc/tandem/proxy /plane/proxy.toml /plane/ca.pem
    echo \"FLAGS=--site $SITE --listen $ADDRESS\" >/etc/tandem/proxy/flags
    systemctl enable --now tandem-proxy";

struct Container {
    nspawn: Process,
    variables: [(&'static str, String); 3],
    _cgroup: Cgroup,
}

fn write_root(root: &Path) -> std::io::Result<()> {
    let units = root.join("etc/systemd/system");
    [&units, &root.join("usr")].into_iter().try_for_each(std::fs::create_dir_all)?;
    for name in ["bin", "lib", "lib64", "sbin"] {
        std::os::unix::fs::symlink(format!("usr/{name}"), root.join(name))?;
    }
    std::fs::copy("/etc/os-release", root.join("etc/os-release"))?;
    std::fs::write(root.join("etc/machine-id"), format!("{:032x}\n", rand::random::<u128>()))?;
    std::fs::write(root.join("etc/passwd"), "root:x:0:0::/:/bin/sh\n")?;
    std::fs::write(root.join("etc/group"), "root:x:0:\n")?;
    UNITS
        .iter()
        .try_for_each(|(name, unit)| std::fs::write(units.join(format!("{name}.service")), unit))
}

impl Container {
    async fn boot(lab: &Lab, plane: &Path, node: &Node) -> anyhow::Result<Self> {
        let root = lab.dir().join(format!("{}-{:x}", node.name, rand::random::<u32>()));
        write_root(&root)?;
        let cgroup = Cgroup::new(&["systemd", "unified"])?;
        let join: String =
            cgroup.procs_files().map(|file| format!("echo $$ >{}; ", file.display())).collect();
        let mut command = Command::new("sh");
        command.args(["-ec", &format!("{join}exec \"$@\""), "sh", "systemd-nspawn", "--quiet"]);
        command.args(["--register=no", "--keep-unit", "--link-journal=no", "--console=pipe"]);
        command.args([
            "--resolv-conf=off",
            "--timezone=off",
            "--bind-ro=/usr",
            "--tmpfs=/usr/local/bin",
        ]);
        command.args([
            format!("--bind-ro={}:/usr/local/bin/tandem", lab.tandem.canonicalize()?.display()),
            format!("--bind-ro={}:/plane", plane.display()),
            format!("--directory={}", root.display()),
        ]);
        command
            .args(["/lib/systemd/systemd", "--unit=basic.target"])
            .stdin(std::process::Stdio::null());
        let address = format!("{}:{PROXY_PORT}", node.host.ip);
        let this = Self {
            nspawn: Process::spawn(command, &root.with_extension("log"))?,
            variables: [
                ("NODE", node.name.clone()),
                ("SITE", node.site.clone()),
                ("ADDRESS", address),
            ],
            _cgroup: cgroup,
        };
        eventually("systemd has started", async || {
            this.run("systemctl is-active basic.target").await
        })
        .await?;
        Ok(this)
    }

    /// Returns the process id of the container's systemd.
    fn init(&self) -> anyhow::Result<i32> {
        let id = self.nspawn.id();
        let children = std::fs::read_to_string(format!("/proc/{id}/task/{id}/children"))?;
        let init = children.split_whitespace().next().with_context(|| self.nspawn.output())?;
        // Until it has become systemd, the child may still be in this machine's namespaces.
        let is_systemd = std::fs::read_to_string(format!("/proc/{init}/comm"))? == "systemd\n";
        ensure!(is_systemd, "it is starting");
        Ok(init.parse()?)
    }

    /// Runs a shell script as root in the container, and returns its output.
    async fn run(&self, script: &str) -> anyhow::Result<String> {
        let init = &self.init()?.to_string();
        let mut command = tokio::process::Command::new("nsenter");
        command.args(["--target", init, "--all", "sh", "-ec", script]).envs(self.variables.clone());
        let output = command.env("PATH", "/usr/sbin:/usr/bin").output().await?;
        ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Fails if systemd has had to start a unit again.
    async fn check(&self) -> anyhow::Result<()> {
        let restarts =
            self.run("systemctl show --value -p NRestarts tandem-node tandem-proxy").await?;
        let journal = self.run("journalctl --no-pager --lines=8 _PID=1").await?;
        ensure!(
            restarts.split_whitespace().all(|count| count == "0"),
            "a unit has failed:\n{journal}"
        );
        Ok(())
    }
}

/// Killing nspawn would leave the container running. Killing the container's systemd ends all in it, and
/// nspawn then cleans up.
impl Drop for Container {
    fn drop(&mut self) {
        if let Some(init) = self.init().ok().and_then(Pid::from_raw)
            && kill_process(init, Signal::KILL).is_ok()
        {
            while self.nspawn.is_running() {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        }
    }
}

async fn wait_until_all_ready(testbed: &Testbed) -> anyhow::Result<()> {
    for node in &testbed.plane.nodes {
        eventually(&format!("{} is ready", node.name), async || {
            let (status, text) = testbed.plane.https(node, "/readyz").await?;
            ensure!(status == 200, "{text}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn exercise(testbed: &mut Testbed, hosts: &[Container]) -> anyhow::Result<Value> {
    wait_until_all_ready(testbed).await?;
    testbed.apply("").await?;
    let proxy = format!("amqp://{}:{PROXY_PORT}", testbed.plane.nodes[0].host.ip);
    let connect = async || Application::with_client(&proxy, &Queue::new("classic")).await;
    let application = eventually("the proxy takes a client", connect).await?;
    application.wait_for_confirms().await?;
    testbed.a.brokers[0].process()?.freeze();
    testbed.plane.wait_for_target("dc1", "b").await?;
    application.wait_for_confirms().await?;
    testbed.a.brokers[0].process()?.thaw();
    testbed
        .plane
        .ok(&["backup", "-f", &testbed.lab.dir().join("backup").to_string_lossy()])
        .await?;
    for host in hosts {
        host.check().await?;
        host.run("systemctl restart tandem-node").await?;
        wait_until_all_ready(testbed).await?;
    }
    let counts = application.finish().await?;
    hosts[0]
        .run("systemctl restart tandem-proxy; test -s /var/lib/tandem-proxy/directions")
        .await?;
    eventually("the proxy takes a client again", connect).await?.wait_for_confirms().await?;
    let notes = "a quorum, a failover, a backup and a restart of each unit";
    Ok(json!({ "confirmed": counts.confirmed, "lost": counts.lost, "notes": notes }))
}

pub(super) async fn run(lab: Lab, release: Release) -> anyhow::Result<Value> {
    let mut testbed = Testbed::start(lab, Layout::SMALL, release, [1, 1]).await?;
    let mut hosts = Vec::new();
    for node in &mut testbed.plane.nodes {
        node.process()?.kill();
    }
    for node in &testbed.plane.nodes {
        let host = Container::boot(&testbed.lab, &testbed.plane.dir, node).await?;
        host.run(INSTALL_NODE).await?;
        if node.site != "dc3" {
            host.run(INSTALL_PROXY).await?;
        }
        hosts.push(host);
    }
    let result = exercise(&mut testbed, &hosts).await;
    // A failed unit is reported first, since it explains whatever else has failed.
    for host in &hosts {
        host.check().await?;
    }
    result
}
