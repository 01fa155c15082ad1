//! Renders the outcome of a change.

use serde_json::{Value, json};
use tandem_core::base::{Word, parse_word};
use tandem_core::history::EventKind;
use tandem_core::spec::{Action, FieldChange};
use tandem_proto::v1::{BrokerChange, Change, Outcome};

use crate::output::Output;

pub(crate) fn print(outcome: &Outcome, out: Output) -> anyhow::Result<()> {
    print_plan(outcome, None, out)
}

/// Prints an outcome. For a dry run, `dry_run` holds the changes that would be made on the brokers.
pub(crate) fn print_plan(
    outcome: &Outcome,
    dry_run: Option<&[BrokerChange]>,
    out: Output,
) -> anyhow::Result<()> {
    let (on_brokers, dry_run) = (dry_run.unwrap_or_default(), dry_run.is_some());
    let broker_changes = on_brokers
        .iter()
        .map(|change| json!({ "cluster": change.cluster, "description": change.description }));
    let warnings = outcome
        .warnings
        .iter()
        .map(|warning| json!({ "field": warning.field, "message": warning.message }));
    let changed = !outcome.changes.is_empty() || !outcome.events.is_empty();
    let json = json!({
        "changed": changed,
        "dry_run": dry_run,
        "repeated": outcome.repeated,
        "revision": outcome.revision,
        "changes": outcome.changes.iter().map(change_json).collect::<Vec<_>>(),
        "broker_changes": broker_changes.collect::<Vec<_>>(),
        "warnings": warnings.collect::<Vec<_>>(),
        "events": super::events::json(&outcome.events),
    });

    let mut lines: Vec<String> = outcome.changes.iter().flat_map(change_lines).collect();
    let consequences = outcome.events.iter().filter(|event| event.kind != EventKind::Fleet.word());
    lines.extend(consequences.map(|event| event.message.clone()));
    lines.extend(
        on_brokers.iter().map(|change| format!("on {}: {}", change.cluster, change.description)),
    );
    let verdict = match (outcome.repeated, changed || !on_brokers.is_empty(), dry_run) {
        (true, ..) => "Already done under this request id",
        (_, false, _) => "No changes",
        (_, true, true) => "Dry run: nothing was changed",
        (_, true, false) => "Done",
    };
    lines.push(format!("{verdict}. Revision {}.", outcome.revision));
    out.print(json, lines.join("\n"))
}

fn change_json(change: &Change) -> Value {
    let fields = change
        .fields
        .iter()
        .map(|field| json!({ "field": field.field, "from": field.from, "to": field.to }));
    json!({ "action": change.action, "kind": change.kind, "name": change.name, "fields": fields.collect::<Vec<_>>() })
}

fn change_lines(change: &Change) -> impl Iterator<Item = String> {
    let sign = match parse_word(&change.action) {
        Ok(Action::Add) => '+',
        Ok(Action::Remove) => '-',
        Ok(Action::Change) | Err(_) => '~',
    };
    let fields = change.fields.iter().cloned().map(|field| FieldChange {
        field: field.field,
        from: field.from,
        to: field.to,
    });
    std::iter::once(format!("{sign} {} {}", change.kind, change.name))
        .chain(fields.map(|field| format!("    {field}")))
}
