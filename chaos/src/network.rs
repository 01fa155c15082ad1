//! Hosts in network namespaces, with this process as the router between them.
//!
//! The process first moves into network and mount namespaces of its own. So no rule, device or
//! mount touches the machine, and all of them go when the process does.

use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};

use crate::{Host, Lab, Process, eventually};

const INSIDE: &str = "TANDEM_LAB_ISOLATED";
const ROUTER: &str = "10.77.0.254";

/// Runs a program to its end. Each word of `line` is one argument.
pub fn system(line: &str) -> anyhow::Result<()> {
    let mut words = line.split_whitespace();
    let program = words.next().context("an empty command")?;
    let output = Command::new(program)
        .args(words)
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// Executes this program again in namespaces of its own, and sets up routing there. Call it first in `main`.
pub fn isolate() -> anyhow::Result<()> {
    if std::env::var_os(INSIDE).is_none() {
        ensure!(
            rustix::process::geteuid().is_root(),
            "network namespaces need root, with iproute2 and nftables: run it with sudo"
        );
        let mut again = Command::new("unshare");
        again
            .args(["--net", "--mount"])
            .arg(std::env::current_exe()?)
            .args(std::env::args_os().skip(1));
        return Err(again.env(INSIDE, "1").exec()).context("cannot run unshare");
    }
    std::fs::create_dir_all("/run/netns")?;
    system("mount -t tmpfs lab /run/netns")?;
    system("ip link set lo up")?;
    std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
    system("nft add table ip lab")?;
    system("nft add chain ip lab cuts { type filter hook forward priority 0 ; }")
}

/// Makes the namespace of host `number`, and returns its name and address.
pub(crate) fn add_host(number: u8) -> anyhow::Result<(String, Ipv4Addr)> {
    let (name, ip) = (format!("host{number}"), Ipv4Addr::new(10, 77, 0, number));
    for command in [
        format!("netns add {name}"),
        format!("link add {name} up type veth peer name eth0 netns {name}"),
        format!("address add {ROUTER}/32 dev {name}"),
        format!("-n {name} link set lo up"),
        format!("-n {name} link set eth0 up"),
        format!("-n {name} address add {ip}/32 dev eth0"),
        format!("-n {name} route add default via {ROUTER} dev eth0 onlink"),
        format!("route add {ip}/32 dev {name}"),
    ] {
        system(&format!("ip {command}"))?;
    }
    Ok((name, ip))
}

/// Silently drops every packet from an address in `from` to an address in `to`.
pub fn cut_one_way(from: &[Ipv4Addr], to: &[Ipv4Addr]) -> anyhow::Result<()> {
    system(&format!("nft add rule ip lab cuts {} drop", between(from, to)))
}

fn between(from: &[Ipv4Addr], to: &[Ipv4Addr]) -> String {
    let set = |ips: &[Ipv4Addr]| ips.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    format!("ip saddr {{ {} }} ip daddr {{ {} }}", set(from), set(to))
}

/// Like [`cut_one_way`], in both directions.
pub fn cut(some: &[Ipv4Addr], others: &[Ipv4Addr]) -> anyhow::Result<()> {
    cut_one_way(some, others).and_then(|()| cut_one_way(others, some))
}

/// Ends every cut.
pub fn heal() -> anyhow::Result<()> {
    system("nft flush chain ip lab cuts")
}

/// Delays every packet between sites, until this value is dropped.
///
/// Not every kernel has netem. So such packets are routed out of one tap device and in at another,
/// with wirefilter between the two.
pub struct SlowLink {
    _processes: [Process; 2],
}

impl SlowLink {
    /// Starts the delay. `sites` has the addresses of each site.
    pub async fn start(
        lab: &Lab,
        sites: &[Vec<Ipv4Addr>],
        round_trip: Duration,
    ) -> anyhow::Result<Self> {
        const EXIT: &str = "02:00:00:00:77:01";
        for command in [
            "tuntap add slow-in mode tap",
            "tuntap add slow-out mode tap",
            "link set slow-in up",
            &format!("link set slow-out address {EXIT} up"),
            &format!("neighbour add 10.77.1.1 lladdr {EXIT} dev slow-in"),
            "route add default via 10.77.1.1 dev slow-in onlink table 7",
            "rule add fwmark 7 table 7",
        ] {
            system(&format!("ip {command}"))?;
        }
        for device in ["all", "slow-out"] {
            std::fs::write(format!("/proc/sys/net/ipv4/conf/{device}/rp_filter"), "0")?;
        }
        let socket = lab.dir().join(format!("slow-{}", rand::random::<u32>()));
        let spawn = |program: &str, args: &[&str]| {
            let mut command = Host { ip: Ipv4Addr::LOCALHOST, namespace: None }.command(program);
            // Each of these programs exits when its standard input closes.
            command.args(args).stdin(std::process::Stdio::piped());
            Process::spawn(command, &lab.dir().join("slow-link.log"))
        };
        let path = socket.display().to_string();
        let hub = spawn("vde_switch", &["--hub", "--tap", "slow-in", "--sock", &path])?;
        eventually("the hub listens", async || Ok(socket.join("ctl").metadata()?)).await?;
        let delay = (round_trip / 2).as_millis().to_string();
        let filter = spawn("wirefilter", &["-v", &format!("{path}:tap://slow-out"), "-d", &delay])?;
        let this = Self { _processes: [hub, filter] };
        eventually("the filter is attached", async || {
            let link = Command::new("ip").args(["link", "show", "slow-out"]).output()?;
            ensure!(String::from_utf8(link.stdout)?.contains("LOWER_UP"), "it has no carrier");
            Ok(())
        })
        .await?;
        system("nft add chain ip lab slow { type filter hook prerouting priority -150 ; }")?;
        for from in sites {
            let others = sites.iter().filter(|site| *site != from).flatten();
            let crossing = between(from, &others.copied().collect::<Vec<_>>());
            system(&format!(
                "nft add rule ip lab slow iifname != slow-out {crossing} meta mark set 7"
            ))?;
        }
        Ok(this)
    }
}

impl Drop for SlowLink {
    fn drop(&mut self) {
        for command in [
            "nft flush chain ip lab slow",
            "ip rule del fwmark 7",
            "ip link del slow-in",
            "ip link del slow-out",
        ] {
            let _ = system(command);
        }
    }
}
