//! Hosts in network namespaces, with this process as the router between them.
//!
//! The process first moves into network and mount namespaces of its own. So no rule, device or
//! mount touches the machine, and all of them go when the process does.

use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, ensure};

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

/// Starts this program again in namespaces of its own, unless that has been done.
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

/// Makes the namespace of host `number`, and gives its name and address.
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

/// Silently drops what goes from any of `from` to any of `to`.
pub fn cut_one_way(from: &[Ipv4Addr], to: &[Ipv4Addr]) -> anyhow::Result<()> {
    let set = |ips: &[Ipv4Addr]| ips.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    system(&format!(
        "nft add rule ip lab cuts ip saddr {{ {} }} ip daddr {{ {} }} drop",
        set(from),
        set(to)
    ))
}

/// The same, both ways.
pub fn cut(some: &[Ipv4Addr], others: &[Ipv4Addr]) -> anyhow::Result<()> {
    cut_one_way(some, others).and_then(|()| cut_one_way(others, some))
}

/// Ends every cut.
pub fn heal() -> anyhow::Result<()> {
    system("nft flush chain ip lab cuts")
}
