//! The example of a client of one's own.

use std::io::Write;

use tandem_lab::{Layout, PASSWORD, Process, Stand, USERNAME};

use super::{QUICK_RETURN, release};
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn the_python_client_outlasts_a_frozen_node_and_a_frozen_cluster_in_either_mode() {
    let mut stand = Stand::start(lab(), Layout::RECOMMENDED, release(), [1, 1]).await.unwrap();
    stand.apply(QUICK_RETURN).await.unwrap();
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let (mut python, (input, mut lines)) =
        (stand.lab.host().command(root.join(".tools/python/bin/python")), std::io::pipe().unwrap());
    python.arg(root.join("examples/python/watch.py")).arg(stand.plane.dir.join("proxy.toml"));
    python.args(["orders", "dc1", "jobs"]).stdin(input);
    python.env("RABBIT_USER", USERNAME).env("RABBIT_PASSWORD", PASSWORD);
    let mut python = Process::spawn(python, &stand.lab.dir().join("python.log")).unwrap();
    let mut goes_through = async |line: &str, cluster: &str| {
        python.prints(&format!("publish to ['{cluster}']")).await.unwrap();
        writeln!(lines, "{line}").unwrap();
        python.prints(&format!("{cluster} confirmed {line}")).await.unwrap();
        python.prints(&format!("{cluster} delivered {line}")).await.unwrap();
    };
    goes_through("first", "a").await;

    // It follows the first node in its context.
    stand.plane.nodes[0].process().unwrap().freeze();
    stand.a.brokers[0].process().unwrap().freeze();
    goes_through("second", "b").await;

    stand.plane.nodes[0].process().unwrap().thaw();
    stand.a.brokers[0].process().unwrap().thaw();
    stand.settled().await.unwrap();
    let fleet = stand.write_fleet("mode = \"single-active\"").unwrap();
    stand.plane.ok(&["apply", "-f", &fleet]).await.unwrap();
    stand.plane.ok(&["switch", "main", "--to", "b", "--force"]).await.unwrap();
    let is_open = |directions: &serde_json::Value| directions["publish"][0]["cluster"] == "b";
    stand.plane.until(&["route", "get", "orders", "--site", "dc1"], is_open).await.unwrap();
    goes_through("third", "b").await;
}
