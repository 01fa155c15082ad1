//! RocketMQ's brokers.

use std::time::Duration;

use serde_json::{Value, json};
use tandem_core::verdict::BrokerState;
use tandem_proto::v1::{BrokerStatus, BrokerWay, ListBrokersResponse, PlanBrokerResponse, Remain};

use super::{bullets, name, order_json, time, word};
use crate::output::{Output, table};

pub(crate) fn stage(broker: &BrokerStatus) -> &str {
    broker.rocketmq.as_ref().map_or("", |it| &it.stage)
}

fn state(broker: &BrokerStatus) -> Option<String> {
    broker.finding.as_ref().map(|finding| word::<BrokerState>(finding.state))
}

fn about(millis: u64) -> String {
    format!("about {}", humantime::format_duration(Duration::from_secs(millis.div_ceil(1000))))
}

fn json(broker: &BrokerStatus) -> Value {
    let (more, progress) =
        (broker.rocketmq.clone().unwrap_or_default(), broker.progress.clone().unwrap_or_default());
    let remains = progress.remains.iter().map(|one| json!({ "what": one.what, "count": one.count, "waiver": name(&one.waiver), "needs_waiver": one.needs_waiver }));
    json!({
        "cluster": broker.cluster,
        "name": broker.name,
        "alias": more.alias,
        "master": broker.master,
        "host": broker.host,
        "slaves": more.slaves,
        "state": state(broker),
        "stage": more.stage,
        "successor": name(&more.successor),
        "operation": name(&broker.operation),
        "order": order_json(&broker.order),
        "cancelled": broker.cancelled,
        "waivers": broker.waivers,
        "discard_at": time(broker.discard_unix_ms),
        "given_up": broker.given_up,
        "waiting_for": name(&progress.waiting_for),
        "remains": remains.collect::<Vec<_>>(),
        "estimate_ms": progress.estimate_ms,
    })
}

fn remain(Remain { what, count, waiver, needs_waiver }: &Remain) -> String {
    let count = if *count == 0 { String::new() } else { format!("{count} ") };
    let waiver = if *needs_waiver { format!(" (needs --waive {waiver})") } else { String::new() };
    format!("{count}{what}{waiver}")
}

/// What changes often comes after a semicolon.
pub(crate) fn progress(broker: &BrokerStatus) -> String {
    let (progress, mut text) = (
        broker.progress.clone().unwrap_or_default(),
        format!("{} is {}", broker.name, stage(broker)),
    );
    text.extend(name(&progress.waiting_for).map(|what| format!(", waiting for {what}")));
    text.extend(
        progress
            .estimate_ms
            .filter(|left| *left > 0)
            .map(|left| format!("; {} to go", about(left))),
    );
    let mut remains: Vec<&Remain> = progress.remains.iter().collect();
    remains.sort_by_key(|remain| !remain.needs_waiver);
    let remains: Vec<String> = remains.into_iter().map(remain).collect();
    text.extend((!remains.is_empty()).then(|| format!("; left: {}", tandem_core::some(&remains))));
    text.extend(
        (!broker.given_up.is_empty())
            .then(|| format!("; given up: {}", tandem_core::some(&broker.given_up))),
    );
    text
}

pub(crate) fn print_one(broker: &BrokerStatus, out: Output) -> anyhow::Result<()> {
    out.print(json(broker), format!("{}, at {}.", progress(broker), broker.master))
}

pub(crate) fn print(answer: &ListBrokersResponse, out: Output) -> anyhow::Result<()> {
    let rows = answer.brokers.iter().map(|broker| {
        let more = broker.rocketmq.clone().unwrap_or_default();
        [
            broker.cluster.clone(),
            broker.name.clone(),
            broker.master.clone(),
            more.slaves.join(" "),
            state(broker).unwrap_or_default(),
            more.stage,
            more.successor,
        ]
    });
    let mut text =
        table(["CLUSTER", "BROKER", "MASTER", "SLAVES", "STATE", "STAGE", "SENDS GO TO"], rows);
    let busy = answer.brokers.iter().filter(|broker| !broker.operation.is_empty());
    let notes: Vec<String> = busy
        .map(|broker| format!("in {}, {}", broker.cluster, progress(broker)))
        .chain(answer.warnings.clone())
        .collect();
    text.extend((!notes.is_empty()).then(|| format!("\n\nNotes:\n{}", bullets(&notes))));
    let brokers: Vec<Value> = answer.brokers.iter().map(json).collect();
    out.print(
        json!({ "brokers": brokers, "warnings": answer.warnings, "quorum": answer.quorum }),
        text,
    )
}

pub(crate) fn print_plan(plan: &PlanBrokerResponse, out: Output) -> anyhow::Result<()> {
    let way = |title: &str, way: &Option<BrokerWay>| {
        let BrokerWay { estimate_ms, obstacle, drawbacks } = way.clone().unwrap_or_default();
        let verdict = name(&obstacle).map_or_else(
            || estimate_ms.map_or("no end in sight".to_owned(), about),
            |why| format!("refused, since {why}"),
        );
        let text = format!("{title}: {verdict}\n{}", bullets(&drawbacks)).trim_end().to_owned();
        (
            json!({ "estimate_ms": estimate_ms, "obstacle": name(&obstacle), "drawbacks": drawbacks }),
            text,
        )
    };
    let (drain, relocate) = (way("Drain", &plan.drain), way("Relocate", &plan.relocate));
    let PlanBrokerResponse { reason, backlog, consume_rate, disk_bytes, .. } = plan;
    let recommended = name(&plan.recommended);
    let text = format!(
        "Backlog: {backlog} messages, read at {consume_rate:.0} a second. Disk: {} MB.\n{}\n{}\nRecommended: {}, since {reason}.",
        disk_bytes.div_ceil(1_000_000),
        drain.1,
        relocate.1,
        recommended.unwrap_or("neither"),
    );
    out.print(json!({ "recommended": recommended, "reason": reason, "drain": drain.0, "relocate": relocate.0, "backlog": backlog, "consume_rate": consume_rate, "disk_bytes": disk_bytes }), text)
}
