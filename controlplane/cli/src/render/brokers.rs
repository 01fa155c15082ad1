//! Renders RocketMQ brokers, and the progress of operations on them.

use std::time::Duration;

use serde_json::{Value, json};
use tandem_core::health::BrokerState;
use tandem_proto::v1::{BrokerStatus, BrokerWay, ListBrokersResponse, PlanBrokerResponse, Remain};

use super::fields::{attribution_json, bullets, enum_name, if_set, time};
use crate::output::{Output, table};

pub(crate) fn stage(broker: &BrokerStatus) -> &str {
    broker.rocketmq.as_ref().map_or("", |it| &it.stage)
}

fn state(broker: &BrokerStatus) -> Option<String> {
    broker.finding.as_ref().map(|finding| enum_name::<BrokerState>(finding.state))
}

fn about(millis: u64) -> String {
    format!("about {}", humantime::format_duration(Duration::from_secs(millis.div_ceil(1000))))
}

fn json(broker: &BrokerStatus) -> Value {
    let (more, progress) =
        (broker.rocketmq.clone().unwrap_or_default(), broker.progress.clone().unwrap_or_default());
    let remainders = progress.remains.iter().map(|one| json!({ "what": one.what, "count": one.count, "waiver": if_set(&one.waiver), "needs_waiver": one.needs_waiver }));
    json!({
        "cluster": broker.cluster,
        "name": broker.name,
        "alias": more.alias,
        "master": broker.master,
        "host": broker.host,
        "slaves": more.slaves,
        "state": state(broker),
        "stage": more.stage,
        "successor": if_set(&more.successor),
        "ordered_topics": more.ordered_topics,
        "operation": if_set(&broker.operation),
        "order": attribution_json(&broker.order),
        "cancelled": broker.cancelled,
        "waivers": broker.waivers,
        "discard_at": time(broker.discard_unix_ms),
        "given_up": broker.given_up,
        "waiting_for": if_set(&progress.waiting_for),
        "remains": remainders.collect::<Vec<_>>(),
        "estimate_ms": progress.estimate_ms,
    })
}

fn remainder_text(Remain { what, count, waiver, needs_waiver }: &Remain) -> String {
    let count = if *count == 0 { String::new() } else { format!("{count} ") };
    let waiver = if *needs_waiver { format!(" (needs --waive {waiver})") } else { String::new() };
    format!("{count}{what}{waiver}")
}

/// Returns one line on a broker's operation. The parts that change often come after the first semicolon.
pub(crate) fn progress(broker: &BrokerStatus) -> String {
    let (progress, mut text) = (
        broker.progress.clone().unwrap_or_default(),
        format!("{} is {}", broker.name, stage(broker)),
    );
    text.extend(if_set(&progress.waiting_for).map(|what| format!(", waiting for {what}")));
    text.extend(
        progress
            .estimate_ms
            .filter(|left| *left > 0)
            .map(|left| format!("; {} to go", about(left))),
    );
    let mut remainders: Vec<&Remain> = progress.remains.iter().collect();
    remainders.sort_by_key(|remainder| !remainder.needs_waiver);
    let remainders: Vec<String> = remainders.into_iter().map(remainder_text).collect();
    text.extend(
        (!remainders.is_empty())
            .then(|| format!("; left: {}", tandem_core::base::short_list(&remainders))),
    );
    text.extend(
        (!broker.given_up.is_empty())
            .then(|| format!("; given up: {}", tandem_core::base::short_list(&broker.given_up))),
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
        let verdict = if_set(&obstacle).map_or_else(
            || estimate_ms.map_or("no end in sight".to_owned(), about),
            |why| format!("refused, since {why}"),
        );
        let text = format!("{title}: {verdict}\n{}", bullets(&drawbacks)).trim_end().to_owned();
        (
            json!({ "estimate_ms": estimate_ms, "obstacle": if_set(&obstacle), "drawbacks": drawbacks }),
            text,
        )
    };
    let (drain, relocate) = (way("Drain", &plan.drain), way("Relocate", &plan.relocate));
    let PlanBrokerResponse { reason, backlog, consume_rate, disk_bytes, .. } = plan;
    let recommended = if_set(&plan.recommended);
    let text = format!(
        "Backlog: {backlog} messages, read at {consume_rate:.0} a second. Disk: {} MB.\n{}\n{}\nRecommended: {}, since {reason}.",
        disk_bytes.div_ceil(1_000_000),
        drain.1,
        relocate.1,
        recommended.unwrap_or("neither"),
    );
    out.print(json!({ "recommended": recommended, "reason": reason, "drain": drain.0, "relocate": relocate.0, "backlog": backlog, "consume_rate": consume_rate, "disk_bytes": disk_bytes }), text)
}
