//! Shows what waits on each cluster, and how much of it has a copy.

use std::time::Duration;

use serde_json::{Value, json};
use tandem_core::spec::CopyMode;
use tandem_proto::v1 as api;
use tandem_wire::Wire;

use crate::output::table;

fn mode(it: &api::QueueProtection) -> String {
    CopyMode::from_wire(it.copy).unwrap_or_default().to_string()
}

fn describe_recovery(it: &api::BacklogRecovery) -> String {
    let api::BacklogRecovery { to, recovered, removed, repeated, .. } = it;
    let mut text = match it.state.as_str() {
        "recovering" => format!("{recovered} of its messages have been recovered on {to} so far"),
        "returning" => format!(
            "{removed} of the {recovered} messages that were recovered on {to} have been taken out of it so far"
        ),
        "cancelled" => format!("its recovery was cancelled after {recovered} messages"),
        _ => format!("{recovered} of its messages were recovered on {to}"),
    };
    if *repeated > 0 {
        text += &format!(", and {repeated} of them may have been delivered twice");
    }
    if it.detail.is_empty() { text } else { format!("{text}; waiting: {}", it.detail) }
}

fn protection_json(it: &api::QueueProtection) -> Value {
    json!({
        "copy": mode(it),
        "exchanges": it.exchanges,
        "copies": it.copies,
        "uncopied": it.uncopied,
        "uncopied_at_least": it.uncopied_at_least,
        "stage": Some(&it.stage).filter(|it| !it.is_empty()),
    })
}

fn state(it: &api::BacklogMove) -> &'static str {
    match (it.done, it.cancelled) {
        (true, _) => "done",
        (_, true) => "cancelled",
        _ => "running",
    }
}

fn describe_move(it: &api::BacklogMove) -> String {
    let detail = match (it.detail.as_str(), it.done) {
        ("", _) => String::new(),
        (left, true) => format!("; not moved: {left}"),
        (cause, false) => format!("; waiting: {cause}"),
    };
    format!("the move to {} is {}, and has moved {} messages{detail}", it.to, state(it), it.moved)
}

pub(crate) fn summary(backlog: &api::ClusterBacklog) -> String {
    let api::ClusterBacklog { cluster, error, messages, .. } = backlog;
    let age = humantime::format_duration(Duration::from_secs(backlog.age_ms / 1_000));
    let mut line = match (error.as_str(), backlog.read_unix_ms) {
        ("", _) => format!("{cluster} holds {messages} messages"),
        (error, Some(_)) => format!(
            "{cluster} held {messages} messages {age} ago, and cannot be read now ({error})"
        ),
        (error, None) => format!("what {cluster} holds is unknown ({error})"),
    };
    if backlog.uncounted_queues > 0 {
        line += &format!("; what {} more queues hold is unknown", backlog.uncounted_queues);
    }
    if backlog.unlisted_queues > 0 {
        line += &format!("; its {} shortest queues are not listed", backlog.unlisted_queues);
    }
    if !backlog.no_copies.is_empty() {
        line += &format!("; no copies can be made of its messages: {}", backlog.no_copies);
    }
    let operations = backlog
        .r#move
        .iter()
        .map(describe_move)
        .chain(backlog.recovery.iter().map(describe_recovery));
    operations.fold(line, |line, it| format!("{line}; {it}"))
}

pub(crate) fn to_json(backlog: &api::ClusterBacklog) -> Value {
    let queues = backlog
        .queues
        .iter()
        .map(|it| json!({ "vhost": it.vhost, "queue": it.queue, "messages": it.messages, "protection": it.protection.as_ref().map(protection_json) }));
    let latest = backlog.r#move.as_ref().map(
        |it| json!({ "to": it.to, "state": state(it), "moved": it.moved, "detail": it.detail }),
    );
    json!({
        "cluster": backlog.cluster,
        "live": backlog.error.is_empty(),
        "error": Some(&backlog.error).filter(|it| !it.is_empty()),
        "age_ms": backlog.read_unix_ms.map(|_| backlog.age_ms),
        "messages": backlog.read_unix_ms.map(|_| backlog.messages),
        "queues": queues.collect::<Value>(),
        "uncounted_queues": backlog.uncounted_queues,
        "unlisted_queues": backlog.unlisted_queues,
        "move": latest,
        "recovery": backlog.recovery.as_ref().map(|it| json!({
            "to": it.to, "state": it.state, "recovered": it.recovered, "removed": it.removed, "repeated": it.repeated,
            "detail": it.detail,
        })),
        "no_copies": Some(&backlog.no_copies).filter(|it| !it.is_empty()),
        "copy_lag_ms": backlog.copy_lag_ms,
    })
}

/// Returns the cells that name a queue on a cluster, and say how many messages it holds.
fn cells(backlog: &api::ClusterBacklog, it: &api::QueueBacklog) -> [String; 4] {
    let stale = if backlog.error.is_empty() { "" } else { " (last known)" };
    let count = it.messages.map_or("unknown".to_owned(), |count| format!("{count}{stale}"));
    let [vhost, queue] = [&it.vhost, &it.queue].map(|name| name.escape_debug().to_string());
    [vhost, queue, backlog.cluster.clone(), count]
}

pub(crate) fn queues_table(clusters: &[api::ClusterBacklog]) -> String {
    let mut rows =
        Vec::from_iter(clusters.iter().flat_map(|all| all.queues.iter().map(|it| cells(all, it))));
    rows.sort();
    table(["VHOST", "QUEUE", "CLUSTER", "MESSAGES"], rows)
}

/// Returns the table of the protected queues, if there are any.
pub(crate) fn copies_table(clusters: &[api::ClusterBacklog]) -> Option<String> {
    let queues = clusters.iter().flat_map(|all| all.queues.iter().map(move |it| (all, it)));
    let rows = queues.filter_map(|(backlog, it)| {
        let ([vhost, queue, cluster, messages], protection) =
            (cells(backlog, it), it.protection.as_ref()?);
        let copies = protection.copies.map_or("unknown".to_owned(), |count| count.to_string());
        let uncopied = match (protection.uncopied, protection.uncopied_at_least) {
            (Some(count), _) => count.to_string(),
            (None, 0) => "unknown".to_owned(),
            (None, least) => format!("{least} or more"),
        };
        let lag = backlog.copy_lag_ms.map_or("-".to_owned(), |ms| format!("{ms} ms"));
        Some([vhost, queue, cluster, mode(protection), messages, copies, uncopied, lag])
    });
    let mut rows = Vec::from_iter(rows);
    rows.sort();
    let heading = [
        "VHOST",
        "PROTECTED QUEUE",
        "CLUSTER",
        "COPY",
        "MESSAGES",
        "COPIES",
        "WITHOUT A COPY",
        "LAG",
    ];
    (!rows.is_empty()).then(|| table(heading, rows))
}
