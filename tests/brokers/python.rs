//! The example of a client that follows the directions by itself: `examples/python/watch.py`.

use std::io::Write;

use tandem_lab::{Layout, PASSWORD, Process, Testbed, USERNAME};

use super::{QUICK_RETURN, release};
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn the_python_client_outlasts_a_frozen_node_and_a_frozen_cluster_in_either_mode() {
    let mut testbed = Testbed::start(lab(), Layout::RECOMMENDED, release(), [1, 1]).await.unwrap();
    testbed.apply(QUICK_RETURN).await.unwrap();
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let (mut python, (input, mut lines)) = (
        testbed.lab.host().command(root.join(".tools/python/bin/python")),
        std::io::pipe().unwrap(),
    );
    python.arg(root.join("examples/python/watch.py")).arg(testbed.plane.dir.join("proxy.toml"));
    python.args(["orders", "dc1", "jobs"]).stdin(input);
    python.env("RABBIT_USER", USERNAME).env("RABBIT_PASSWORD", PASSWORD);
    let mut python = Process::spawn(python, &testbed.lab.dir().join("python.log")).unwrap();
    let mut goes_through = async |line: &str, cluster: &str| {
        python.wait_for_output(&format!("publish to ['{cluster}']")).await.unwrap();
        writeln!(lines, "{line}").unwrap();
        python.wait_for_output(&format!("{cluster} confirmed {line}")).await.unwrap();
        python.wait_for_output(&format!("{cluster} delivered {line}")).await.unwrap();
    };
    goes_through("first", "a").await;

    // The client follows the first node in its context.
    testbed.plane.nodes[0].process().unwrap().freeze();
    testbed.a.brokers[0].process().unwrap().freeze();
    goes_through("second", "b").await;

    testbed.plane.nodes[0].process().unwrap().thaw();
    testbed.a.brokers[0].process().unwrap().thaw();
    testbed.wait_until_settled().await.unwrap();
    let fleet = testbed.write_fleet("mode = \"single-active\"").unwrap();
    testbed.plane.ok(&["apply", "-f", &fleet]).await.unwrap();
    testbed.plane.ok(&["switch", "main", "--to", "b", "--force"]).await.unwrap();
    let is_open = |directions: &serde_json::Value| directions["publish"][0]["cluster"] == "b";
    testbed.plane.until(&["route", "get", "orders", "--site", "dc1"], is_open).await.unwrap();
    goes_through("third", "b").await;
}
