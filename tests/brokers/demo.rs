//! What `make demo` runs.

use tandem_lab::{Lab, Process};

use crate::support::*;

/// Starts `tandem-lab` with a `TMPDIR` of its own. Its child processes inherit that, and can be found by it.
fn start(lab: &Lab, what: &str) -> Process {
    std::fs::create_dir(lab.dir().join("tmp")).unwrap();
    let mut command = lab.host().command(std::path::Path::new(TANDEM).with_file_name("tandem-lab"));
    command.args(["--tandem", TANDEM, what]).env("TMPDIR", lab.dir().join("tmp"));
    Process::spawn(command, &lab.dir().join("demo.log")).unwrap()
}

fn processes(lab: &Lab) -> usize {
    let marker = format!("TMPDIR={}", lab.dir().join("tmp").display());
    let environments = std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| std::fs::read(entry.ok()?.path().join("environ")).ok());
    environments
        .filter(|environment| String::from_utf8_lossy(environment).contains(&marker))
        .count()
}

fn assert_nothing_is_left(lab: &Lab) {
    assert_eq!((processes(lab), std::fs::read_dir(lab.dir().join("tmp")).unwrap().count()), (0, 0));
}

#[tokio::test]
async fn the_demo_shows_a_failover_and_a_recovery_and_leaves_nothing_behind() {
    let lab = lab();
    let mut demo = start(&lab, "demo");
    demo.wait_for_output("The alarm clears").await.unwrap();
    assert!(demo.wait_for_exit().await.unwrap().success(), "{}", demo.output());
    assert_contains(
        demo.output(),
        &[
            "moved from a to b",
            "moved from b to a",
            "messages of a have been recovered",
            "Longest gap between confirms: ",
            "Lost: 0",
        ],
    );
    assert_nothing_is_left(&lab);
}

#[tokio::test]
async fn the_playground_works_as_it_says_and_leaves_nothing_behind_when_stopped() {
    let lab = lab();
    let mut play = start(&lab, "play");
    play.wait_for_output("RabbitMQ's own pages").await.unwrap();
    assert!(processes(&lab) > 7);
    let source = play.output().lines().find(|line| line.contains("source ")).unwrap().to_owned();
    let script = format!(
        "{source} && ctl_a set_vm_memory_high_watermark absolute 1MB && until tandem explain orders | grep 'Why: a is blocked'; do :; done"
    );
    let mut shell = lab.host().command("bash");
    shell.args(["-c", &script]);
    let mut shell = Process::spawn(shell, &lab.dir().join("shell.log")).unwrap();
    shell.wait_for_output("a is blocked").await.unwrap();

    assert!(play.terminate().await.unwrap().success());
    assert_nothing_is_left(&lab);
}
