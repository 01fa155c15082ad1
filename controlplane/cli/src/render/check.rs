//! Renders the findings of `tandem check`, and a pair's federation links.

use serde_json::{Value, json};
use tandem_core::fleet::LinkState;
use tandem_proto::v1::{CheckResponse, Link};

use super::fields::{enum_name, if_set};

pub(crate) fn links_json(links: &[Link]) -> Vec<Value> {
    let links = links.iter().map(|Link { from, to, state, detail, dropped, dropped_unknown }| {
        json!({
            "from": from,
            "to": to,
            "state": enum_name::<LinkState>(*state),
            "detail": detail,
            "dropped": (!dropped_unknown).then_some(dropped),
            "dropped_at_least": dropped,
        })
    });
    links.collect()
}

pub(crate) fn json(checks: &[(String, CheckResponse)]) -> Value {
    let pairs = checks.iter().map(|(pair, check)| {
        let findings = check.findings.iter().map(|finding| {
            json!({
                "kind": finding.kind,
                "cluster": if_set(&finding.cluster),
                "blocking": finding.blocking,
                "message": finding.message,
                "remedy": finding.remedy,
            })
        });
        let (links, findings) = (links_json(&check.links), findings.collect::<Vec<_>>());
        json!({ "name": pair, "ready": check.ready, "links": links, "findings": findings })
    });
    json!({ "pairs": pairs.collect::<Vec<_>>() })
}

pub(crate) fn text(checks: &[(String, CheckResponse)]) -> String {
    let pairs = checks.iter().map(|(pair, check)| {
        let shown = check.findings.iter().filter(|it| !(it.blocking && check.only_lacks_standby));
        let findings = shown.map(|finding| {
            let weight = if finding.blocking { "BLOCKS" } else { "advice" };
            format!("\n  {weight}  {}\n          -> {}", finding.message, finding.remedy)
        });
        let verdict = match (check.ready, check.only_lacks_standby) {
            (true, _) => "ready",
            (_, true) => "in order, but has no standby and so cannot fail over",
            _ => "NOT READY",
        };
        format!("{pair} is {verdict}.{}", findings.collect::<String>())
    });
    let text = pairs.collect::<Vec<_>>().join("\n\n");
    if text.is_empty() { "There are no pairs.".to_owned() } else { text }
}
